"""A policy that changes while the process runs, and an asynchronous `on_decision`."""

import asyncio
import os
import threading
import time

import pytest

from otel_loopguard import Budget, Policy, PolicyError, decision, loop, should_stop


def wait_for(condition):
    while not condition():  # the test's time-out ends a hang
        time.sleep(0.02)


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
    assert rig.guard.force_flush()
    assert actions == ["stop"]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_its_parents_callback(make_rig):
    forked = threading.Event()

    async def on_decision(verdict):
        forked.wait()

    rig = make_rig(on_decision=on_decision)
    rig.run_errors([0])
    if (child := os.fork()) == 0:
        os._exit(0 if rig.guard.force_flush() else 1)
    forked.set()
    assert os.waitpid(child, 0)[1] == 0


def test_an_unenforced_share_is_stopped_only_by_budgets(make_rig):
    make_rig(Policy(unenforced_share=1, budget=Budget(max_iterations=9)))
    with loop("work") as run:
        for attempt in run:
            attempt.report(error_signal=3)
            if attempt.number == 8:
                assert (run.decision.reason, run.decision.enforced) == ("stalled", False)
    assert (run.decision.reason, run.decision.should_stop) == ("max_iterations", True)
