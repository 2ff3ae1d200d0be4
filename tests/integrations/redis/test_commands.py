"""`loopguard stop`, `reset`, `resume` and `quotas`, through Redis."""

import json

import pytest
from typer.testing import CliRunner

from otel_loopguard import Budget, Policy, Quota
from otel_loopguard._commands.app import app
from tests.integrations.redis.tasks import verdicts
from tests.support.rig import trace_id


@pytest.fixture
def loopguard(redis_server):
    def run(*arguments, status=0):
        result = CliRunner().invoke(app, arguments, env={"LOOPGUARD_REDIS_URL": redis_server.url, "COLUMNS": "120"})
        assert result.exit_code == status, result.output
        return result

    return run


@pytest.mark.parametrize("digits", [16, 8])
@pytest.mark.parametrize("option", [["--loop-id"], []], ids=["as --loop-id", "as TRACE_ID"])
def test_an_agents_printed_id_reaches_that_loop_alone(make_process, loopguard, option, digits):
    rig = make_process()
    with rig.span(), rig.named("supervisor"):
        with rig.agent():
            rig.step("search")
            own = rig.guard.decision().loop_id
            name = [*option, own[:digits]]
            assert loopguard("stop", *name).output == f"Stopped loop {own}.\n"
            assert rig.guard.decision().reason == "manual"
            assert loopguard("resume", *name).output == f"Resumed loop {own}.\n"
            assert (rig.guard.should_stop(), rig.guard.decision().totals.steps) == (False, 1)
            assert json.loads(loopguard("reset", *name, "--json").stdout)["totals"]["steps"] == 0
            assert rig.guard.decision().totals.steps == 0
        assert (rig.guard.should_stop(), rig.guard.decision().totals.steps) == (False, 1)
    assert verdicts(rig) == [("stop", "manual")]


@pytest.mark.parametrize("digits", [32, 8])
def test_a_trace_id_works_as_a_loop_id(make_process, loopguard, digits):
    rig = make_process()
    with rig.span() as root:
        rig.iteration(5)
        own = rig.guard.decision().loop_id
        assert loopguard("stop", "--loop-id", own[:digits]).output == f"Stopped trace {trace_id(root):032x}.\n"
        assert rig.guard.should_stop()


def test_a_loopguard_id_that_looks_like_a_printed_one_is_taken_as_it_is(make_process, loopguard):
    rig = make_process()
    loopguard("stop", "--loop-id", "00000000deadbeef")
    assert rig.guard.should_stop(loop_id="00000000deadbeef")


def test_a_stop_that_reached_no_loop_says_so(make_process, loopguard):
    for _ in range(2):
        result = loopguard("stop", "--loop-id", "job")
        assert result.stdout == "No loop was stopped: loop job was not found.\n"
        assert "knows nothing of loop job" in result.stderr
    rig = make_process()
    assert rig.guard.should_stop(loop_id="job")
    loopguard("resume", "--loop-id", "job")
    assert not rig.guard.should_stop(loop_id="job")
    finished = rig.run_errors([3, 0])
    assert rig.guard.force_flush()
    assert loopguard("stop", finished.trace_id).stdout.startswith("No loop was running in trace")


def test_resume_says_when_a_budget_still_holds(make_process, loopguard):
    rig = make_process(Policy(budget=Budget(max_tokens=100)))
    with rig.named("work", id="job"):
        rig.chat()
        assert rig.guard.should_stop()
        assert "Loop job is still stopped. The loop has used 110" in loopguard("resume", "--loop-id", "job").stdout
        assert loopguard("resume", "--loop-id", "job", "--extra-tokens", "50").stdout == "Resumed loop job.\n"
        assert not rig.guard.should_stop()
    assert "extra_tokens must be" in loopguard("resume", "--loop-id", "job", "--extra-tokens", "-1", status=2).stderr


def test_quotas_shows_who_has_used_what_and_resume_grants_more(make_process, loopguard):
    assert "No use of a quota" in loopguard("quotas").stdout
    rig = make_process(Policy(quotas=[Quota(per="user.id", max_tokens=220)]))
    with rig.span("request", {"user.id": "\x1b[31m[bold]"}):
        rig.chat()
    with rig.span("request", {"user.id": "ada"}) as root, rig.agent():
        rig.chat(), rig.chat()
        assert rig.guard.should_stop()
        lines = [line.split() for line in loopguard("quotas").stdout.splitlines()]
        assert lines[1:] == [
            ["user.id", "ada", "220", "tokens", "220", "tokens", "100%", "never"],
            ["user.id", "\\x1b[31m[bold]", "110", "tokens", "220", "tokens", "50%", "never"],
        ]
        assert "is still stopped. The quota" in loopguard("resume", f"{trace_id(root):032x}").stdout
        loopguard("resume", f"{trace_id(root):032x}", "--extra-tokens", "30")
        assert not rig.guard.should_stop()
    loopguard("resume", "--quota", "user.id", "--key", "ada", "--extra-tokens", "50")
    row = json.loads(loopguard("quotas", "--key", "ada", "--json").stdout)
    assert (row["used"], row["limit"], row["steps"]) == (220, 300, 2)
    assert "has used nothing" in loopguard("resume", "--quota", "user.id", "--extra-steps", "1", status=2).stderr


def test_a_long_loopguard_id_reaches_its_loop(make_process, loopguard):
    rig, long_id = make_process(), "job-" * 100
    loopguard("stop", "--loop-id", long_id)
    assert rig.guard.should_stop(loop_id=long_id)
