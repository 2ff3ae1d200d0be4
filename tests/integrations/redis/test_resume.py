"""A stop is lifted, and more is granted, from another process."""

import pytest

from otel_loopguard import Budget, Policy, loop
from tests.integrations.redis.tasks import hand_out, verdicts
from tests.support.redis_server import wait_until
from tests.support.rig import trace_id


def steps_until_stopped(rig):
    for number in range(1, 30):
        rig.step("search")
        if rig.guard.should_stop():
            return number
    return None


def iterations_until_stopped(*workers):
    for number in range(30):
        worker = workers[number % len(workers)]
        if worker.guard.should_stop(loop_id="job"):
            return number
        worker.iteration(5, id="job")
        assert worker.guard.force_flush()
    return None


@pytest.mark.parametrize("is_own_process", [True, False])
def test_the_detectors_start_again_and_the_totals_stay(make_process, is_own_process):
    operator, agent = make_process(), make_process()
    with agent.span() as root, agent.agent():
        assert steps_until_stopped(agent) == 5
        assert not (agent if is_own_process else operator).guard.resume(trace_id(root)).should_stop
        assert (agent.guard.should_stop(), agent.guard.decision().totals.steps) == (False, 5)
        assert steps_until_stopped(agent) == 5
        assert make_process().guard.decision(trace_id(root)).reason == "tool_repeat"
    assert [action for action, _ in verdicts(agent, operator)] == ["warn", "stop"] * 2


def test_a_shared_trend_gets_new_patience_and_each_stop_is_announced_once(rig, make_process):
    assert iterations_until_stopped(rig) == 6
    rig.guard.resume(loop_id="job")
    in_one_process = iterations_until_stopped(rig)
    rig.guard.reset(loop_id="job")
    workers = make_process(), make_process()
    assert iterations_until_stopped(*workers) == 6
    resumed = make_process().guard.resume(loop_id="job")
    assert (resumed.action, resumed.totals.iterations, resumed.best_iteration) == ("continue", 6, 1)
    assert iterations_until_stopped(*workers) == in_one_process > 0
    assert sorted(action for action, _ in verdicts(*workers)) == ["stop", "stop", "warn", "warn"]


def test_a_budget_holds_unless_more_is_granted(make_process):
    operator, agent = make_process(), make_process(Policy(budget=Budget(max_steps=2), detectors=[]))
    with agent.span() as root, agent.agent():
        assert steps_until_stopped(agent) == 2
        assert operator.guard.resume(trace_id(root)).reason == agent.guard.decision().reason == "max_steps"
        operator.guard.resume(trace_id(root), extra_steps=3)
        assert not agent.guard.should_stop()
        assert steps_until_stopped(agent) == 3
        assert agent.guard.decision().evidence["limit"] == 5


def test_loop_goes_on_with_its_workers(make_process):
    operator, worker, _ = make_process(), make_process(), make_process()
    with loop("fix", policy=Policy(budget=Budget(max_iterations=2))) as run:
        assert [attempt.number for attempt in run] == [1, 2]
        operator.guard.resume(run.trace_id, extra_iterations=2)
        assert not run.decision.should_stop
        hand_out(worker, 3)
        assert [attempt.number for attempt in run] == [4]


def test_a_stop_by_hand_is_lifted(make_process):
    operator, agent = make_process(Policy(mode="observe")), make_process()
    with agent.span() as root, agent.named("work", id="job"):
        agent.iteration(5)
        assert agent.guard.force_flush()
        for _ in range(2):
            operator.guard.stop(trace_id(root))
            assert agent.guard.should_stop()
            operator.guard.resume(trace_id(root))
            assert (agent.guard.should_stop(), agent.guard.decision().totals.iterations) == (False, 1)


def test_a_grant_holds_in_every_process(make_process):
    policy = Policy(budget=Budget(max_iterations=3))
    unaware, worker = make_process(policy), make_process(policy)
    assert iterations_until_stopped(unaware, worker) == 3
    assert unaware.guard.should_stop(loop_id="job")
    worker.guard.resume(loop_id="job", extra_iterations=20)
    assert not worker.guard.should_stop(loop_id="job")
    assert not unaware.guard.should_stop(loop_id="job")
    while not worker.guard.should_stop(loop_id="job"):
        worker.iteration(0.9 ** worker.guard.decision(loop_id="job").totals.iterations, id="job")
    assert make_process().guard.decision(loop_id="job").evidence == {"used": 23, "limit": 23}


def test_in_an_outage_it_acts_here_at_once_and_elsewhere_later(make_process, redis_server):
    rig = make_process()
    assert iterations_until_stopped(rig) == 6
    redis_server.kill()
    assert not rig.guard.resume(loop_id="job").should_stop
    redis_server.start()
    wait_until(rig.guard.force_flush)
    decision = make_process().guard.decision(loop_id="job")
    assert (decision.action, decision.totals.iterations) == ("continue", 6)


def test_a_loops_own_reason_holds_everywhere_in_observe_mode(make_process):
    rig = make_process(Policy(mode="observe"))
    with loop("fix", loop_id="job") as run:
        run.stop("needs_human")
    assert rig.guard.force_flush()
    decision = make_process().guard.decision(loop_id="job")
    assert (decision.reason, decision.should_stop) == ("needs_human", True)
    assert verdicts(rig) == [("stop", "needs_human")]


def test_a_loops_own_stop_is_saved_whatever_its_message(make_process):
    rig = make_process()
    with loop("fix", loop_id="job") as run:
        run.stop("needs_human", "caf\udce9 " * 100_000)
    assert rig.guard.force_flush()
    decision = make_process().guard.decision(loop_id="job")
    assert (decision.reason, decision.message[:3]) == ("needs_human", "caf")
    assert len(decision.message) < 10_000


def test_the_functions_take_the_ids_that_decisions_give(make_process):
    operator, agent = make_process(), make_process()
    with agent.span() as root, agent.named("outer"):
        with agent.named("inner"):
            agent.iteration(3)
            inner = agent.guard.decision().loop_id
            assert operator.guard.decision(loop_id=f"{trace_id(root):032x}").loop_id == inner
            operator.guard.stop(loop_id=inner)
            assert agent.guard.decision().reason == operator.guard.decision(loop_id=inner).reason == "manual"
            operator.guard.reset(loop_id=inner)
            assert (agent.guard.should_stop(), agent.guard.decision().totals.iterations) == (False, 0)
            agent.guard.stop(loop_id=inner)
            assert operator.guard.should_stop(loop_id=inner)
        assert not agent.guard.should_stop()
