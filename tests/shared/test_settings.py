"""Wrong Redis settings raise at construction, and the commands fail loudly. None of this needs a server."""

import socket
import sys
import traceback

import pytest
from typer.testing import CliRunner

from otel_loopguard import LoopGuardProcessor, PolicyError
from otel_loopguard._commands.app import app

WRONG_URLS = [
    "127.0.0.1:6379",
    "http://:hunter2@127.0.0.1",
    "redis://",
    "redis://:hunter2@127.0.0.1:port",
    "redis://:hunter2@127.0.0.1:99999",
    "redis://:hunter2@127.0.0.1/first",
    "redis://:hunter2/x@127.0.0.1",
    "redis://:123#hunter2@127.0.0.1",
    "redis://:hunter2@127.0.0.1?socket_timeout=soon",
    "redis://:hunter2@127.0.0.1?no_such_option=1",
    "redis://:hunter2@127.0.0.1?decode_responses=True",
    "unix://",
    6379,
]


@pytest.fixture
def refusing_url():
    """A port of our own on which nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"redis://:hunter2@127.0.0.1:{reserved.getsockname()[1]}"


@pytest.mark.parametrize("url", WRONG_URLS)
def test_a_wrong_url_raises_without_repeating_the_password(url):
    with pytest.raises(PolicyError, match="must look like redis://") as raised:
        LoopGuardProcessor(redis_url=url)
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize("url", ["redis://127.0.0.1", "rediss://me:a%2Fb@127.0.0.1:1/3", "unix:///no/such.sock?db=2"])
def test_construction_does_not_connect(url, monkeypatch):
    monkeypatch.setattr(socket, "socket", lambda *args: pytest.fail("it opened a socket"))
    guard = LoopGuardProcessor(redis_url=url)
    assert guard.force_flush()
    guard.shutdown()


def test_the_missing_extra_is_named(monkeypatch, refusing_url):
    monkeypatch.setitem(sys.modules, "redis", None)
    monkeypatch.setenv("LOOPGUARD_REDIS_URL", refusing_url)
    with pytest.raises(PolicyError, match=r"otel-loopguard\[redis\]"):
        LoopGuardProcessor()


@pytest.mark.parametrize("prefix", ["a b", "a{b}", "é", "x" * 101])
def test_a_wrong_prefix_raises(monkeypatch, refusing_url, prefix):
    monkeypatch.setenv("LOOPGUARD_REDIS_PREFIX", prefix)
    with pytest.raises(PolicyError, match="LOOPGUARD_REDIS_PREFIX"):
        LoopGuardProcessor(redis_url=refusing_url)


def test_a_loop_stops_with_no_server_and_goes_on_being_judged_after_shutdown(make_rig, refusing_url, caplog):
    rig = make_rig(redis_url=refusing_url)
    assert rig.run_errors([5] * 20).reason == "stalled"
    rig.iteration(5, id="before-and-after-shutdown")
    rig.guard.shutdown()
    rig.iteration(0, id="before-and-after-shutdown")
    assert rig.guard.decision(loop_id="before-and-after-shutdown").reason == "target_met"
    assert caplog.text.count("cannot be used") == 1
    assert "hunter2" not in caplog.text


@pytest.mark.parametrize("command", ["stop", "reset", "resume"])
@pytest.mark.parametrize(
    ("arguments", "url", "cause"),
    [
        (["abc"], None, "LOOPGUARD_REDIS_URL is not set"),
        (["abc"], "redis://:hunter2@127.0.0.1:port", "must look like"),
        (["abc"], "refusing", "nothing was changed"),
        (["--loop-id", "job"], "refusing", "nothing was changed"),
        (["abc", "--redis-url", "redis://:hunter2@127.0.0.1:port"], "refusing", "must look like"),
        ([], "refusing", "one of the two"),
        (["abc", "--loop-id", "job"], "refusing", "one of the two"),
        (["job-7"], "refusing", "use --loop-id"),
        (["0" * 32], "refusing", "names no loop"),
        (["--loop-id", ""], "refusing", "names no loop"),
    ],
)
def test_the_commands_fail_loudly(command, arguments, url, cause, refusing_url):
    environment = {"LOOPGUARD_REDIS_URL": refusing_url if url == "refusing" else url}
    result = CliRunner().invoke(app, [command, *arguments], env=environment)
    assert result.exit_code == 2
    assert cause in result.output
    assert "hunter2" not in result.output
