"""docs/tutorial.md, with OpenAI's client and the scripted model that ships with the examples."""

import os
import re
import subprocess
import sys

import pytest

from tests.support.rig import ROOT

PAGE = (ROOT / "docs" / "tutorial.md").read_text(encoding="utf-8")


@pytest.fixture
def base_url():
    (script,) = re.findall(r"^python (\S+) &", PAGE, re.MULTILINE)
    with subprocess.Popen([sys.executable, ROOT / script, "0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.terminate()


def test_the_tutorial(tmp_path, base_url):
    (exported,) = re.findall(r"^export (.*)", PAGE, re.MULTILINE)
    variables = dict(each.split("=") for each in exported.split())
    environment = {**os.environ, **variables, "OPENAI_BASE_URL": base_url, "no_proxy": "127.0.0.1"}

    def run(*arguments):
        command = [sys.executable, *arguments]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True)

    (program,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    (tmp_path / "agent.py").write_text(program, encoding="utf-8")
    for command, output in re.findall(r"```console\n\$ python (.*?)\n(.*?)```", PAGE, re.DOTALL):
        result = run(*command.split())
        assert (result.stdout, result.stderr) == (output, "")

    commands = re.findall(r"^loopguard (.*)", PAGE, re.MULTILINE)
    status, report = (run("-m", "otel_loopguard", *each.split()).stdout for each in commands)
    assert "tool_repeat" in status
    assert "2 loops" in report
