"""Each snippet as a new user would run it: after the set-up, as a program of its own."""

import subprocess
import sys
from importlib.metadata import version

import pytest

from tests.integrations.frameworks.snippets import SNIPPETS

NEED_SDK_1_45 = {"Strands", "CrewAI", "Google ADK"}
HAS_SDK_1_45 = version("opentelemetry-sdk").startswith("1.45.")
TITLES = [title for title in SNIPPETS if title != "Set-up" and (title in NEED_SDK_1_45) is HAS_SDK_1_45]


@pytest.mark.parametrize("title", TITLES)
def test_the_snippet_runs(title, server, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")  # or that SDK sends its own traces to OpenAI
    program = tmp_path / "app.py"
    program.write_text(f"{SNIPPETS['Set-up']}\n{SNIPPETS[title]}")
    done = subprocess.run([sys.executable, program], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "refused a connection" not in done.stderr
    assert "Traceback" not in done.stderr
    if title != "Sampling":
        assert done.stdout.endswith("tool_repeat 1600\n")
        assert server.untagged.advice_counts[:4] == [0, 0, 0, 1]
