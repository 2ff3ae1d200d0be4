"""A verdict depends on the facts alone: not on an output, a read, the caller's context or the store's other traffic."""

import asyncio
import contextvars
import gc
import threading

import pytest
from opentelemetry.trace import get_current_span

from otel_loopguard import Budget, LoopGuardProcessor, Policy, PolicyError, decision, loop, reset, should_stop
from tests.support.rig import trace_id


@pytest.mark.parametrize("has_journal", [False, True])
def test_an_agent_whose_error_keeps_falling_is_left_alone(make_rig, tmp_path, has_journal):
    rig = make_rig(journal=tmp_path / "journal.jsonl" if has_journal else None)
    with rig.agent():
        for number in range(20):
            rig.step("work")
            rig.iteration(100 * 0.8**number)
            assert not should_stop()


def test_a_read_loses_no_outer_budget(make_rig):
    rig = make_rig(Policy(detectors=[], loops={"chat": Policy(budget=Budget(max_tokens=500))}))
    with rig.span(), rig.named("chat", id="read-chat"):
        decision()
        with rig.named("task", id="read-task"):
            for _ in range(5):
                assert not should_stop()
                rig.chat()
            assert decision().reason == "max_tokens"


def test_a_name_on_iterations_that_are_scored_late_makes_one_loop(rig):
    with rig.span():
        while not should_stop():
            with rig.named("fix") as attempt:
                attempt.set_attribute("loopguard.error_signal", 3)
        assert (decision().loop_name, decision().reason, decision().totals.iterations) == ("fix", "stalled", 6)
    assert rig.total("loopguard.loops.ended") == 1


def test_the_best_output_survives_a_reset(rig):
    with loop("work") as run:
        for count, attempt in zip((1, 2), run, strict=False):
            if count == 2:
                reset(run.trace_id)
            attempt.report(error_signal=9 if count == 1 else 1, output=count)
    assert run.best_output == 2


def test_a_loop_in_a_generator_ends_though_each_turn_has_another_context(rig, caplog):
    def chunks():
        with loop("work") as run:
            for attempt in run:
                attempt.report(error_signal=5)
                yield attempt.number
        yield run.decision.reason

    async def stream():
        source = chunks()
        return [await asyncio.to_thread(next, source) for _ in range(7)]

    assert asyncio.run(stream()) == [1, 2, 3, 4, 5, 6, "stalled"]
    [root] = rig.exported("work")
    assert {span.parent.span_id for span in rig.exported("attempt")} == {root.context.span_id}
    assert not caplog.records


def test_attempts_are_their_own_loops_although_another_is_current(rig):
    with loop("first") as first, loop("second") as second:
        for attempt in first:
            attempt.report(error_signal=5)
    assert (first.decision.reason, second.decision.totals.iterations) == ("stalled", 0)
    assert not get_current_span().get_span_context().is_valid


def test_short_joined_loops_do_not_push_out_a_running_one(make_rig):
    rig = make_rig(max_loops=20)
    with rig.named("long"):
        for error in range(1000, 950, -1):
            rig.iteration(error)
            for job in range(3):
                contextvars.Context().run(rig.iteration, 3, id=f"short-{error}-{job}")
        assert decision().reason == "max_iterations"


def test_a_loop_counts_its_own_attempts_when_it_is_evicted(make_rig, caplog):
    rig = make_rig(Policy(budget=Budget(max_iterations=6)), max_loops=2)
    crowd, numbers = [], []
    with loop("work") as run:
        for attempt in run:
            numbers.append(attempt.number)
            attempt.report(error_signal=100 - attempt.number)
            for _ in range(3):
                crowd.append(contextvars.Context().run(rig.tracer.start_span, "x", attributes={"loopguard.name": "x"}))
    assert (numbers, run.decision.reason) == ([1, 2, 3, 4, 5, 6], "max_iterations")
    assert caplog.text.count("Raise max_loops") == 1


def test_a_slow_detector_holds_up_no_other_trace(make_rig):
    inside, leave = threading.Event(), threading.Event()
    slow = make_rig(Policy(detectors=[lambda history: (inside.set(), leave.wait())[0]]))
    thread = threading.Thread(target=slow.chat)
    thread.start()
    inside.wait()
    assert make_rig().run_errors([3] * 9).reason == "stalled"
    leave.set()
    thread.join()


def test_a_span_that_a_finaliser_ends_inside_the_guard_is_counted(make_rig):
    rig = make_rig(Policy(detectors=[lambda history: (gc.collect(), None)[1]]))

    class Reply:
        def __init__(self):
            self.cycle = self
            self.span = rig.tracer.start_span("chat", attributes={"gen_ai.usage.input_tokens": 7})

        def __del__(self):
            self.span.end()

    with rig.named("work"):
        Reply()
        rig.chat()
        assert decision().totals.input_tokens == 107


def test_a_span_that_ends_while_a_detector_holds_its_loop_does_not_wait_and_is_not_lost(make_rig):
    inside, leave = threading.Event(), threading.Event()
    rig = make_rig(Policy(detectors=[lambda history: (inside.set(), leave.wait())[0]]))
    with rig.named("work") as root:
        thread = threading.Thread(target=contextvars.copy_context().run, args=(rig.chat,))
        thread.start()
        inside.wait()
        rig.iteration(0)
        leave.set()
        thread.join()
    assert decision(trace_id(root)).reason == "target_met"


def test_a_constructor_that_raises_changes_nothing(rig, tmp_path):
    threads = set(threading.enumerate())
    with pytest.raises(PolicyError, match="journal"):
        LoopGuardProcessor(Policy(mode="observe"), max_loops=2, journal=tmp_path / "no" / "folder")
    first, *_ = [rig.run_errors([0]) for _ in range(5)]
    assert should_stop(first.trace_id)
    assert set(threading.enumerate()) <= threads


def test_an_exit_that_a_signal_handler_raises_in_a_hook_gets_through(make_rig):
    class TimeIsUp(BaseException):
        pass

    alarms = [TimeIsUp()]

    def interrupted(history):
        if alarms:
            raise alarms.pop()

    rig = make_rig(Policy(detectors=[interrupted]))
    with rig.span():
        with pytest.raises(TimeIsUp):
            rig.chat()
        rig.iteration(0)
        assert decision().reason == "target_met"


def test_a_run_ends_its_own_loop_for_its_own_reason(make_rig):
    rig = make_rig(Policy(mode="observe"))
    with rig.span(), loop("sibling") as sibling:
        with loop("work") as run:
            for _ in run:
                run.stop("needs_human", "A person must choose.")
        assert (run.decision.reason, run.decision.message) == ("needs_human", "A person must choose.")
        assert not sibling.decision.should_stop
