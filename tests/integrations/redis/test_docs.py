"""The code of docs/distributed.md runs, and prints what its comments say."""

import os
import re
import shlex
import subprocess
import sys

import pytest
import redis

from otel_loopguard import Policy, Quota
from tests.support.rig import ROOT

PAGE = (ROOT / "docs" / "distributed.md").read_text()


@pytest.fixture
def url(redis_server):
    """Of a user with the documented permissions and no others, in a database that must be selected."""
    (rules,) = re.findall(r"^ACL SETUSER .*", PAGE, re.MULTILINE)
    redis_server.client.execute_command(*rules.split())
    yield redis_server.url.replace("//", "//loopguard:PASSWORD@") + "/3"
    # A library may try to name itself, and goes on if it cannot.
    refused = {each["object"] for each in redis_server.client.acl_log()}
    assert not [name for name in refused if not name.startswith("client")]


def key_names(redis_server):
    with redis.Redis.from_url(redis_server.url + "/3", decode_responses=True) as database:
        return set(database.scan_iter())


def run(url, *arguments):
    # A loaded machine can miss the usual deadline, and the examples would then rightly go on alone.
    environment = {**os.environ, "LOOPGUARD_REDIS_URL": url + "?socket_timeout=20"}
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, check=True)


@pytest.mark.parametrize("code", re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL), ids=["trace context", "id"])
def test_an_example(code, redis_server, url, tmp_path):
    (program := tmp_path / "example.py").write_text(code)
    result = run(url, program)
    assert (result.stdout.splitlines(), result.stderr) == (re.findall(r"print\(.*# (.*)", code), "")
    assert key_names(redis_server)


def test_the_commands_and_the_keys(make_process, redis_server, url):
    rig = make_process(Policy(quotas=[Quota(per="user.id", window="day", max_cost_usd=5)]), url=url)
    with rig.span("request", {"user.id": "ada"}):
        rig.chat(**{"gen_ai.usage.cost": 2.5})
    assert rig.guard.force_flush()
    for command in re.findall(r"^loopguard (.*)", PAGE, re.MULTILINE):
        assert run(url, "-m", "otel_loopguard", *shlex.split(command, comments=True)).stdout

    def without_times(names):
        return {re.sub(r"\d{10}-\d{10}", "", name) for name in names}

    documented = without_times(re.findall(r"^    (loopguard:v\S+)", PAGE, re.MULTILINE))
    assert len(documented) == 3
    assert documented <= without_times(key_names(redis_server))
