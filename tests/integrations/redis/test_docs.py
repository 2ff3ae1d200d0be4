"""The code of docs/distributed.md runs, and prints what its comments say."""

import os
import re
import shlex
import subprocess
import sys

import pytest

from tests.support.rig import ROOT

PAGE = (ROOT / "docs" / "distributed.md").read_text()
# A loaded machine can miss the real deadline, and the examples would then rightly go on alone.
PATIENCE = "from otel_loopguard._stores.redis import syncer\nsyncer.WAIT_SECONDS = 20\n"


def run(url, *arguments):
    environment = {**os.environ, "LOOPGUARD_REDIS_URL": url}
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, check=True)


@pytest.mark.parametrize("code", re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL), ids=["trace context", "id"])
def test_an_example(code, redis_server, tmp_path):
    (program := tmp_path / "example.py").write_text(PATIENCE + code)
    result = run(redis_server.url, program)
    assert (result.stdout.splitlines(), result.stderr) == (re.findall(r"print\(.*# (.*)", code), "")
    assert redis_server.key_names()


def test_the_commands_with_the_documented_permissions(redis_server):
    rules = re.search(r"needs `(\S+)` and `(.*?)`", PAGE)
    redis_server.client.execute_command("ACL", "SETUSER", "guard", "on", ">pass", rules[1], *rules[2].split())
    for command in re.findall(r"^loopguard (.*)", PAGE, re.MULTILINE):
        assert run(
            redis_server.url.replace("//", "//guard:pass@"), "-m", "otel_loopguard", *shlex.split(command)
        ).stdout
    assert redis_server.key_names() == sorted(re.findall(r"^    (loopguard:v1\S+)", PAGE, re.MULTILINE))
