"""What makes each framework emit spans, by its module. Model clients come last: a framework imports them too."""

from __future__ import annotations


def _openinference(package: str, instrumentor: str) -> str:
    return f"install openinference-instrumentation-{package}, and call {instrumentor}Instrumentor().instrument()"


_ITS_OWN = "it makes spans by itself, on the global provider: call trace.set_tracer_provider(provider) first"

HOW_TO_INSTRUMENT = {
    "pydantic_ai": "call Agent.instrument_all()",
    "crewai": _openinference("crewai", "CrewAI") + ", and likewise for the model's client",
    "langchain_core": _openinference("langchain", "LangChain"),
    "agents.run": _openinference("openai-agents", "OpenAIAgents"),
    "smolagents": _openinference("smolagents", "Smolagents"),
    "llama_index.core": _openinference("llama-index", "LlamaIndex"),
    "haystack": _openinference("haystack", "Haystack") + " after importing your components",
    "agno": _openinference("agno", "Agno"),
    "dspy": _openinference("dspy", "DSPy"),
    "strands": _ITS_OWN,
    "google.adk": _ITS_OWN,
    "agent_framework": _ITS_OWN,
    "autogen_core": _ITS_OWN,
    "openai": _openinference("openai", "OpenAI"),
    "anthropic": _openinference("anthropic", "Anthropic"),
}
