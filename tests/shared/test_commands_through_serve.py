"""`loopguard stop`, `reset`, `resume` and `quotas`, with the address of a real `loopguard serve`."""

import json
import socket

import pytest
from typer.testing import CliRunner

from otel_loopguard._commands.app import app
from tests.integrations.serve.replica import Replica
from tests.replay.recordings import finished
from tests.support.rig import trace_id


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    policy = tmp_path_factory.mktemp("serve") / "policy.toml"
    policy.write_text('[[quotas]]\nper = "user.id"\nmax_tokens = 1000\n')
    replica = Replica("--policy", policy, token="right-token")
    yield replica
    replica.close()


def loopguard(url, *arguments, token="right-token", status=0):
    environment = {"LOOPGUARD_SERVE_URL": url, "LOOPGUARD_TOKEN": token, "NO_PROXY": "*"}
    result = CliRunner().invoke(app, arguments, env=environment)
    assert result.exit_code == status, result.output
    return result.output


def test_each_command_reaches_the_server(server, rig):
    with rig.span("request", {"user.id": "ada"}) as root, rig.agent():
        rig.chat(**{"user.id": "ada"})
        server.send(finished(rig))
    key, name = trace_id(root), f"{trace_id(root):032x}"
    assert loopguard(server.url, "stop", name) == f"Stopped trace {name}.\n"
    assert server.ask(key)["reason"] == "manual"
    resumed = json.loads(loopguard(server.url, "resume", "--loop-id", name, "--extra-steps", "2", "--json"))
    assert (resumed["should_stop"], resumed["totals"]["steps"]) == (False, 1)
    loopguard(None, "reset", name, "--serve-url", server.url + "/")
    assert server.ask(key)["totals"]["steps"] == 0
    loopguard(server.url, "resume", "--quota", "user.id", "--key", "ada", "--extra-tokens", "500")
    row = json.loads(loopguard(server.url, "quotas", "--json"))
    assert (row["key"], row["used"], row["limit"]) == ("ada", 110, 1500)


def test_an_unknown_loop_and_a_wrong_token_are_errors(server):
    assert "answered 404" in loopguard(server.url, "stop", "--loop-id", "nothing", status=2)
    for token in ("wrong-token", None):
        assert "wants its token" in loopguard(server.url, "quotas", token=token, status=2)
    assert "cannot be sent" in loopguard(server.url, "quotas", token="a\nb", status=2)


def test_a_wrong_address_is_an_error():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        said = loopguard(f"http://me:hunter2@{address}", "stop", "abc", status=2)
        assert ("did not answer" in said, "hunter2" in said) == (True, False)
        assert "must look like" in loopguard(address, "stop", "abc", status=2)
        both = ["--serve-url", f"http://{address}", "--redis-url", f"redis://{address}"]
        assert "not both" in loopguard(None, "quotas", *both, status=2)
