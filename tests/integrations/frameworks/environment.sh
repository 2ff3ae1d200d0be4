# Keeps the frameworks from reporting home or downloading anything. offline/ refuses what still tries.
export PYTHONPATH="$PWD/tests/integrations/frameworks/offline"
export CREWAI_DISABLE_TELEMETRY=true CREWAI_DISABLE_TRACKING=true CREWAI_DISABLE_VERSION_CHECK=true
export CREWAI_TRACING_ENABLED=false CREWAI_TESTING=true ANONYMIZED_TELEMETRY=false AGNO_TELEMETRY=false AGENT_FRAMEWORK_USER_AGENT_DISABLED=true
export LANGSMITH_TRACING=false LANGCHAIN_TRACING_V2=false
export LITELLM_LOCAL_MODEL_COST_MAP=True LITELLM_TELEMETRY=False
export HF_HUB_OFFLINE=1 HF_HUB_DISABLE_TELEMETRY=1 AWS_EC2_METADATA_DISABLED=true
export NO_PROXY='*' no_proxy='*'
# Many tests start a program, which would otherwise compile its framework each time.
unset PYTHONDONTWRITEBYTECODE
export PYTHONPYCACHEPREFIX="$PWD/.envs/frameworks-bytecode"
# CrewAI keeps a database and settings there.
export XDG_DATA_HOME="$PWD/.envs/frameworks-data"
