"""`resume()`, and the ids that commands take."""

import contextvars
import time

import pytest

from otel_loopguard import Budget, Policy, PolicyError, decision, loop, reset, resume, should_stop, stop
from tests.support.rig import trace_id


def steps_until_stopped(rig):
    for number in range(1, 30):
        rig.step("search")
        if should_stop():
            return number
    return None


def test_it_starts_the_detectors_again_and_keeps_the_totals(rig):
    with rig.agent():
        assert steps_until_stopped(rig) == 5
        assert (resume().action, decision().totals.steps) == ("continue", 5)
        assert steps_until_stopped(rig) == 5
        assert decision().totals.steps == 10
    assert [each.action for each in rig.decisions] == ["warn", "stop"] * 2


def test_it_keeps_the_best_iteration_and_renews_patience(rig):
    with rig.named("work") as root:
        for error in [9, 2, 3, 3, 3, 3, 3]:
            rig.iteration(error)
        contextvars.Context().run(resume, trace_id(root))
        rig.iteration(3)
        assert (should_stop(), decision().best_iteration, decision().totals.iterations) == (False, 2, 8)


def test_a_budget_holds_unless_more_is_granted(make_rig):
    rig = make_rig(Policy(budget=Budget(max_steps=2), detectors=[]))
    with rig.span(), rig.agent():
        assert steps_until_stopped(rig) == 2
        assert resume().reason == "max_steps"
        assert not resume(extra_steps=3).should_stop
        assert steps_until_stopped(rig) == 3
        assert decision().evidence["limit"] == 5


def test_extra_time_counts_from_now(make_rig):
    rig = make_rig(Policy(budget=Budget(max_seconds=60)))
    with rig.span(attributes={"loopguard.name": "work"}, start_time=time.time_ns() - 3600 * 10**9):
        assert decision().reason == "max_seconds"
        assert not resume(extra_seconds=60).should_stop


def test_a_loop_goes_on_with_more_iterations(rig):
    with loop("work", policy=Policy(budget=Budget(max_iterations=2))) as run:
        assert [attempt.number for attempt in run] == [1, 2]
        resume(run.trace_id, extra_iterations=1)
        assert [attempt.number for attempt in run] == [3]


def test_it_lifts_a_stop_by_hand_and_that_of_a_joined_loop(rig):
    for _ in range(6):
        rig.iteration(3, id="resumed-job")
    assert (resume(loop_id="resumed-job").action, decision(loop_id="resumed-job").totals.iterations) == ("continue", 6)
    with rig.span() as root, rig.named("work"):
        stop()
        assert not resume(trace_id(root)).should_stop


def test_from_inside_it_leaves_a_stopped_sibling_alone(rig):
    with rig.span():
        with rig.agent("first"):
            steps_until_stopped(rig)
            first = decision().loop_id
        with rig.agent("second"):
            steps_until_stopped(rig)
            assert not resume().should_stop
    assert should_stop(loop_id=first)


def test_the_id_in_a_decision_works_in_every_command(rig):
    with rig.span() as root, rig.named("outer"):
        with rig.named("inner"):
            rig.iteration(3)
            inner = decision().loop_id
            stop(loop_id=inner)
            assert (should_stop(), should_stop(loop_id=inner)) == (True, True)
            assert resume(loop_id=inner).totals.iterations == 1
            reset(loop_id=inner)
            assert decision(loop_id=inner).totals.iterations == 0
            stop(loop_id=inner)
        assert not should_stop()
        stop(loop_id=f"{trace_id(root):032x}")
        assert should_stop()


def test_a_wrong_extra_is_refused(rig):
    with rig.span(), pytest.raises(PolicyError, match="extra_steps must be a whole number"):
        resume(extra_steps=-1)
