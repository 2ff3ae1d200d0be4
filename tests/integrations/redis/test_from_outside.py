"""Asking about, stopping and resetting a loop from another process, and trace ids that are used again."""

import random

import pytest
from opentelemetry import context

from otel_loopguard import Budget, Policy, loop
from tests.integrations.redis.tasks import hand_out, verdicts
from tests.support.rig import trace_id


def test_from_outside_an_open_loops_stop_counts_and_else_the_last_to_end(make_process):
    agent, outsider = make_process(), make_process()

    def is_stopped():
        assert agent.guard.force_flush()
        return outsider.guard.should_stop(f"{trace_id(root):032x}")

    with agent.span() as root:
        with agent.agent():
            while not agent.guard.should_stop():
                agent.step("search")
            assert is_stopped()
        assert is_stopped()
        with agent.named("second"):
            assert not is_stopped()
            agent.iteration(3)
        assert not is_stopped()
    assert outsider.guard.decision(trace_id(root)).loop_name == "second"


def test_stop_and_reset_work_from_any_process(make_process):
    operator, agent = make_process(), make_process()
    with agent.span() as root, agent.named("work"):
        agent.iteration(5)
        assert not agent.guard.should_stop()
        operator.guard.stop(trace_id(root))
        assert agent.guard.decision().reason == "manual"
        operator.guard.reset(trace_id(root))
        assert not agent.guard.should_stop()
        assert agent.guard.decision().totals.iterations == 0
        agent.iteration(0)
        assert agent.guard.decision().reason == operator.guard.decision(trace_id(root)).reason == "target_met"
        agent.guard.reset(trace_id(root))
        assert not agent.guard.should_stop()
        assert not operator.guard.should_stop(trace_id(root))
    assert verdicts(agent, operator) == [("stop", "manual"), ("stop", "target_met")]


def test_stop_and_reset_by_loop_id(make_process):
    operator, worker = make_process(), make_process()
    operator.guard.stop(loop_id="a {strange} id ✓")
    with loop("fix", loop_id="a {strange} id ✓") as run:
        assert list(run) == []
    assert run.decision.reason == "manual"
    operator.guard.reset(loop_id="a {strange} id ✓")
    assert not worker.guard.should_stop(loop_id="a {strange} id ✓")
    assert not run.decision.should_stop


def test_stopping_a_trace_stops_the_joined_loop_that_is_open_in_it(make_process):
    operator, worker = make_process(), make_process()
    with worker.named("work", id="job") as root:
        worker.iteration(5)
        assert worker.guard.force_flush()
        operator.guard.stop(trace_id(root))
        assert worker.guard.should_stop()
    assert make_process().guard.decision(loop_id="job").reason == "manual"
    assert verdicts(worker) == [("stop", "manual")]


def test_a_time_limit_is_seen_from_another_process(make_process):
    agent = make_process(Policy(budget=Budget(max_seconds=60)))
    with agent.span("work", {"loopguard.name": "work"}, start_time=agent.clock - 61 * 10**9) as root:
        assert agent.guard.force_flush()
        assert make_process().guard.decision(trace_id(root)).reason == "max_seconds"


@pytest.mark.parametrize("is_same_process", [True, False])
def test_a_new_root_with_an_old_trace_id_starts_afresh(make_process, is_same_process):
    worker, coordinator, ids = make_process(), make_process(), set()
    for _ in range(3):
        coordinator = coordinator if is_same_process else make_process()
        random.seed(42)
        with coordinator.span() as root:
            errors = iter([4, 2, 0])
            while not coordinator.guard.should_stop():
                hand_out(worker, next(errors))
            assert coordinator.guard.decision().totals.iterations == 3
        assert coordinator.guard.force_flush()
        ids.add(trace_id(root))
    random.seed()
    assert len(ids) == 1


def test_two_seeded_runs_at_once_do_not_mix(make_process):
    first, second = make_process(), make_process()
    random.seed(42)
    with first.span() as root:
        first.iteration(5)
        assert not first.guard.should_stop()
        random.seed(42)
        with second.span(context=context.Context()) as other:
            second.iteration(0)
            assert second.guard.should_stop()
        first.iteration(4)
        assert trace_id(root) == trace_id(other)
        assert (first.guard.should_stop(), first.guard.decision().totals.iterations) == (False, 2)
    random.seed()
