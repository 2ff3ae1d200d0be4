"""Runs Claude Code, Codex and Gemini CLI against a scripted model, with an empty environment and their own home."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

needs_agent_clis = pytest.mark.skipif("AGENT_CLIS" not in os.environ, reason="WITH_AGENT_CLIS=1 installs them")

_GEMINI_SETTINGS = {
    "security": {"auth": {"selectedType": "gemini-api-key"}},
    "privacy": {"usageStatisticsEnabled": False},
    "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
    "model": {"disableLoopDetection": True},
    "tools": {"useRipgrep": False},
}
_CODEX_SETTINGS = """
model = "gpt-5.1"
model_provider = "scripted"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"
features.plugins = false
model_providers.scripted = {{name = "scripted", base_url = "{url}/v1", wire_api = "responses"}}
"""


def run_gemini(home, model_url, *options, **variables):
    (settings := home / ".gemini" / "settings.json").parent.mkdir(exist_ok=True)
    settings.write_text(json.dumps(_GEMINI_SETTINGS | json.loads(settings.read_text() if settings.exists() else "{}")))
    variables |= {"GEMINI_API_KEY": "none", "GOOGLE_GEMINI_BASE_URL": model_url, "GEMINI_CLI_TRUST_WORKSPACE": "true"}
    options += ("--model", "gemini-2.5-pro", "--allowed-tools", "run_shell_command", "--prompt", "Find it.")
    return _run("gemini", options, home, isolated(home, model_url) | variables)


def run_claude(home, model_url, *options, **variables):
    options += ("--model", "claude-sonnet-4-5", "--allowedTools", "Bash(echo:*),Bash(ls:*)", "--print", "Find it.")
    return _run("claude", options, home, claude_environment(home, model_url) | variables)


def run_codex(home, model_url, *options):
    (home / ".codex").mkdir(exist_ok=True)
    (home / ".codex" / "config.toml").write_text(_CODEX_SETTINGS.format(url=model_url))
    return _run("codex", ("exec", "--skip-git-repo-check", *options, "Find it."), home, isolated(home, model_url))


def claude_environment(home, model_url):
    own = {
        "ANTHROPIC_API_KEY": "none",
        "ANTHROPIC_BASE_URL": model_url,
        "CLAUDE_CODE_TMPDIR": str(home),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
    return isolated(home, model_url) | own


def isolated(home, model_url):
    return {
        "HOME": str(home),
        "PATH": os.pathsep.join([str(Path(shutil.which("node") or "/bin/node").parent), "/usr/bin", "/bin"]),
        # Anything else that it might fetch goes to the scripted model, which refuses it.
        **dict.fromkeys(("HTTPS_PROXY", "HTTP_PROXY"), model_url),
        "NO_PROXY": "127.0.0.1",
        "METADATA_SERVER_DETECTION": "none",
    }


def _run(program, arguments, home, environment):
    (work := home / "work").mkdir(exist_ok=True)
    options = {"capture_output": True, "text": True, "stdin": subprocess.DEVNULL, "timeout": 300}
    return subprocess.run([Path(os.environ["AGENT_CLIS"]) / program, *arguments], cwd=work, env=environment, **options)
