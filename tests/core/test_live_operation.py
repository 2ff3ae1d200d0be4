"""A policy that changes while the process runs, and an asynchronous `on_decision`."""

import asyncio
import os
import threading

import pytest
from opentelemetry.sdk.trace import TracerProvider

from otel_loopguard import Budget, Policy, PolicyError, decision, loop, should_stop
from otel_loopguard.integrations.instrumentor import LoopGuardInstrumentor
from tests.support.rig import wait_for


def test_a_file_is_read_again_and_a_broken_one_changes_nothing(make_rig, tmp_path, caplog):
    path = tmp_path / "policy.toml"
    path.write_text("budget.max_iterations = 3")
    rig = make_rig(path)
    path.write_text("budget.max_iterations = 2")
    wait_for(lambda: rig.guard.policy.budget.max_iterations == 2)
    path.write_text("budget.max_iteration = 9")
    wait_for(lambda: "last good policy" in caplog.text)
    assert rig.run_errors(range(9, 0, -1)).totals.iterations == 2
    path.write_text("budget.max_iterations = 4")
    wait_for(lambda: rig.guard.policy.budget.max_iterations == 4)
    assert caplog.text.count("Did you mean 'max_iterations'") == 1


def test_an_empty_file_replaces_no_policy(make_rig, tmp_path, caplog):
    path = tmp_path / "policy.toml"
    path.write_text("budget.max_iterations = 3")
    rig = make_rig(path)
    path.write_text("")
    wait_for(lambda: "has no settings" in caplog.text)
    path.write_text("# Made by a program that then failed\n")
    with pytest.raises(PolicyError, match="write version = 1"):
        rig.guard.set_policy(path)
    assert rig.guard.policy.budget.max_iterations == 3
    path.write_text("version = 1")
    wait_for(lambda: rig.guard.policy.budget == Budget())


def test_an_empty_file_at_the_start_is_the_defaults_and_says_so(make_rig, tmp_path, caplog):
    (tmp_path / "policy.toml").touch()
    assert make_rig(tmp_path / "policy.toml").guard.policy == Policy()
    assert "has no settings" in caplog.text


def test_when_auto_loaded_each_wrong_setting_gives_way_to_its_default(monkeypatch, tmp_path, caplog):
    def stalled():
        with loop("work") as run:
            for attempt in run:
                attempt.report(error_signal=3)
                if attempt.number == 8:
                    break
        return run.decision

    path = tmp_path / "policy.toml"
    path.write_text("budget.max_iteration = 2")
    settings = {
        "POLICY": path,
        "WEBHOOK_URL": "x",
        "JOURNAL": tmp_path / "no" / "j",
        "REDIS_URL": "x",
        "MODE": "observe",
    }
    for name, value in settings.items():
        monkeypatch.setenv(f"LOOPGUARD_{name}", str(value))
    provider = TracerProvider(shutdown_on_exit=False)
    with pytest.raises(PolicyError):
        LoopGuardInstrumentor().instrument(tracer_provider=provider)
    LoopGuardInstrumentor().instrument(tracer_provider=provider, skip_dep_check=True)
    try:
        assert caplog.text.count("uses its default") == 4
        assert (stalled().reason, stalled().enforced) == ("stalled", False)
        monkeypatch.delenv("LOOPGUARD_WEBHOOK_URL")
        path.write_text("budget.max_iterations = 2")
        wait_for(lambda: stalled().reason == "max_iterations")
    finally:
        LoopGuardInstrumentor().uninstrument()


def test_a_policy_from_a_pipe_is_not_read_again(make_rig):
    reading, writing = os.pipe()
    os.write(writing, b"budget.max_steps = 7")
    os.close(writing)
    before = set(threading.enumerate())
    rig = make_rig(f"/dev/fd/{reading}")
    os.close(reading)
    assert rig.guard.policy.budget.max_steps == 7
    assert "loopguard-policy" not in {thread.name for thread in set(threading.enumerate()) - before}


def test_running_loops_keep_their_policy_and_new_ones_under_the_same_root_do_not(make_rig):
    rig = make_rig(Policy(budget=Budget(max_steps=3), detectors=[]))
    with rig.named("worker", id="policy-worker"), rig.span():
        rig.chat()
        rig.guard.set_policy(Policy(budget=Budget(max_steps=1)))
        assert not should_stop()
    with rig.span():
        rig.guard.set_policy(Policy(budget=Budget(max_steps=9)))
        with rig.agent():
            rig.chat()
            assert not should_stop()
        rig.guard.set_policy(Policy(budget=Budget(max_steps=1)))
        with rig.agent():
            rig.chat()
            assert decision().reason == "max_steps"


def test_a_wrong_policy_from_code_changes_nothing(rig, tmp_path):
    with pytest.raises(PolicyError, match="missing"):
        rig.guard.set_policy(tmp_path / "missing.toml")
    assert rig.guard.policy == Policy()


@pytest.mark.parametrize("where", ["no event loop", "the event loop", "a worker thread"])
def test_an_async_callback_is_run(make_rig, where):
    actions = []

    async def on_decision(verdict):
        await asyncio.sleep(0)
        actions.append(verdict.action)

    async def main():
        rig = make_rig(on_decision=on_decision)
        if where == "a worker thread":
            await asyncio.to_thread(rig.run_errors, [0])
        else:
            rig.run_errors([0])
        for _ in range(5):
            await asyncio.sleep(0)

    if where == "no event loop":
        make_rig(on_decision=on_decision).run_errors([0])
    else:
        asyncio.run(main())
    wait_for(lambda: actions)
    assert actions == ["stop"]


def test_an_async_callback_is_run_while_another_thread_is_still_importing_asyncio(make_rig, monkeypatch):
    actions = []

    async def on_decision(verdict):
        actions.append(verdict.action)

    rig = make_rig(on_decision=on_decision)
    monkeypatch.delattr(asyncio, "get_running_loop")
    rig.run_errors([0])
    wait_for(lambda: actions)
    assert actions == ["stop"]


def test_a_slow_callback_does_not_fail_the_hosts_flush(make_rig):
    flushed = threading.Event()

    async def on_decision(verdict):
        flushed.wait()

    rig = make_rig(on_decision=on_decision)
    rig.run_errors([0])
    assert rig.guard.force_flush(600_000)  # longer than the test may take
    flushed.set()


def test_an_unenforced_share_is_stopped_only_by_budgets(make_rig):
    make_rig(Policy(unenforced_share=1, budget=Budget(max_iterations=9)))
    with loop("work") as run:
        for attempt in run:
            attempt.report(error_signal=3)
            if attempt.number == 8:
                assert (run.decision.reason, run.decision.enforced) == ("stalled", False)
    assert (run.decision.reason, run.decision.should_stop) == ("max_iterations", True)
