# Sourced by each suite's `run`, from the repository's root. Everything is installed under .envs/.
set -euo pipefail

export DO_NOT_TRACK=1
UV="$PWD/.venv/bin/uv"

# python_env NAME REQUIREMENT...: .envs/NAME, with this project, pytest and the requirements.
python_env() {
  local env=".envs/$1"
  shift
  [ -x "$env/bin/python" ] || "$UV" venv --quiet --python "${ENV_PYTHON:-.venv/bin/python}" "$env"
  "$UV" pip install --quiet --python "$env" --editable . "pytest>=8" pytest-timeout "$@"
}

# conda_env NAME PACKAGE...: programs from conda-forge, in .envs/NAME/bin.
conda_env() {
  local env="$PWD/.envs/$1"
  shift
  [ -f "$env/.packages" ] && [ "$(cat "$env/.packages")" = "$*" ] && return
  command -v micromamba >/dev/null || {
    echo "This suite installs $* from conda-forge, and needs micromamba on PATH." >&2
    exit 1
  }
  rm -rf "$env"
  micromamba create --quiet --yes --prefix "$env" --override-channels --channel conda-forge "$@"
  echo "$*" >"$env/.packages"
}

# system_program PROGRAM PACKAGE...: Debian's packages, unless the program is already on PATH.
system_program() {
  local program="$1"
  shift
  command -v "$program" >/dev/null && return
  command -v apt-get >/dev/null && [ "$(id -u)" = 0 ] || {
    echo "This suite needs $program on PATH. Install it (Debian: apt-get install $*)." >&2
    exit 1
  }
  # Suites may run side by side, and apt cannot.
  flock "${TMPDIR:-/tmp}/loopguard-apt.lock" \
    sh -c 'apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq -y "$@" >/dev/null' apt "$@"
}

# agent_clis: Claude Code, Codex and Gemini CLI, in $AGENT_CLIS. They are large, so only WITH_AGENT_CLIS=1 installs them.
agent_clis() {
  [ -n "${WITH_AGENT_CLIS:-}" ] || return 0
  mkdir -p .envs
  flock .envs/agent-clis.lock npm install --prefix .envs/agent-clis --silent --no-audit --no-fund \
    --no-update-notifier @anthropic-ai/claude-code @openai/codex @google/gemini-cli
  export AGENT_CLIS="$PWD/.envs/agent-clis/node_modules/.bin"
}
