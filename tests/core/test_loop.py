"""`loop()`."""

import asyncio
import gc
import json
import subprocess
import sys
import weakref

import numpy
import pytest
from opentelemetry import context
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF
from opentelemetry.trace import StatusCode, get_current_span

from otel_loopguard import Budget, LoopGuardProcessor, Policy, PolicyError, loop, should_stop, stop


def run_through(errors, **options):
    with loop("work", **options) as run:
        for attempt in run:
            attempt.report(error_signal=errors[attempt.number - 1], output=f"draft {attempt.number}")
    return run


def test_it_ends_on_the_verdict_and_keeps_the_best_output(rig):
    run = run_through([10, 1] * 9)
    assert (run.best_output, run.decision.reason, run.decision.rollback) == ("draft 2", "oscillating", True)
    [root], attempts = rig.exported("work"), rig.exported("attempt")
    assert [span.parent.span_id for span in attempts] == [root.context.span_id] * 7
    assert should_stop(run.trace_id)


def test_async_loops_run_side_by_side(rig):
    async def work(errors):
        async with loop("work") as run:
            async for attempt in run:
                await asyncio.sleep(0)
                attempt.report(error_signal=errors[attempt.number - 1])
        return run.decision.reason

    async def both():
        with rig.span():
            return await asyncio.gather(work([3] * 9), work(range(9, -1, -1)))

    assert asyncio.run(both()) == ["stalled", "target_met"]


def test_break_leaves_the_context_clean_and_counts_the_attempt(rig, caplog):
    before = context.get_current()
    with loop("work") as run:
        inside = get_current_span()
        for attempt in run:
            attempt.report(error_signal=4, output="only")
            break
        assert get_current_span() is inside
        assert (run.best_output, run.decision.totals.iterations) == ("only", 1)
    assert context.get_current() == before
    assert not caplog.records


def test_break_in_an_async_loop_leaves_the_context_clean(rig, caplog):
    async def work():
        async with loop("work") as run:
            inside = get_current_span()
            async for _ in run:
                break
            assert get_current_span() is inside
        return get_current_span().get_span_context().is_valid

    assert not asyncio.run(work())
    assert not caplog.records


def test_an_exception_passes_through_and_marks_both_spans(rig):
    before = context.get_current()

    def fail():
        with loop("work") as run:
            for _ in run:
                raise KeyError("gone")

    with pytest.raises(KeyError):
        fail()
    assert context.get_current() == before
    assert [span.status.status_code for span in rig.exporter.get_finished_spans()] == [StatusCode.ERROR] * 2


def test_only_the_best_output_is_kept(rig):
    class Output:
        pass

    outputs = []
    with loop("work") as run:
        for attempt, error in zip(run, [5, 2, 3, 3], strict=False):
            output = Output()
            outputs.append(weakref.ref(output))
            attempt.report(error_signal=error, output=output)
    del output
    gc.collect()
    assert [each() is not None for each in outputs] == [False, True, False, False]


def test_it_stops_when_the_trace_is_not_sampled(make_rig):
    rig = make_rig(provider_options={"sampler": ALWAYS_OFF})
    with loop("outer") as outer:
        for attempt in outer:
            assert run_through([3] * 9).decision.reason == "stalled"
            assert not should_stop()
            attempt.report(error_signal=3 - attempt.number)
    assert (outer.decision.reason, outer.decision.totals.iterations) == ("target_met", 3)
    assert not rig.exporter.get_finished_spans()


def test_it_stops_with_no_provider_and_loads_nothing_heavy():
    program = """
import sys
from otel_loopguard import loop, should_stop
heavy = {"typer", "rich", "starlette", "redis", "grpc", "requests", "genai_prices"} & set(sys.modules)
with loop("work") as run:
    for attempt in run:
        attempt.report(error_signal=3)
    print(run.decision.reason, should_stop(), heavy)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert (result.stdout, result.stderr) == ("stalled True set()\n", "")


def test_with_a_provider_that_it_was_not_given_it_says_so_and_leaves_the_hosts_trace_whole(caplog):
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(LoopGuardProcessor())
    with provider.get_tracer("host").start_as_current_span("request") as request, loop("work") as run:
        for attempt in run:
            assert get_current_span() is request
            attempt.report(error_signal=3)
    provider.shutdown()
    assert run.decision.reason == "stalled"
    assert caplog.text.count("loop() has no tracer provider") == 1


def test_attempts_that_report_nothing_still_reach_the_limit(rig):
    with loop("work", policy=Policy(budget=Budget(max_iterations=3))) as run:
        assert [attempt.number for attempt in run] == [1, 2, 3]
    assert run.decision.reason == "max_iterations"


def test_in_observe_mode_only_the_target_and_the_limit_end_it(make_rig):
    make_rig(Policy(mode="observe", budget=Budget(max_iterations=20)))
    assert run_through([3] * 9 + [0]).best_output == "draft 10"
    assert run_through([3] * 30).decision.totals.iterations == 20


def test_the_brake_ends_it(rig):
    with loop("work") as run:
        for _ in run:
            stop(run.trace_id)
    assert (run.decision.reason, run.decision.totals.iterations) == ("manual", 1)


@pytest.mark.parametrize("value", [numpy.int64(2), numpy.float32(2), {"a", "b"}, [ValueError(), None], "2"])
def test_report_takes_what_the_sdk_would_drop(rig, value):
    assert run_through([value, 2], target=2).decision.best_iteration == 1


def test_a_hand_written_agent_is_guarded_and_its_content_stays_off_the_spans(rig):
    with loop("agent") as run:
        for attempt in run:
            attempt.report(thought="secret plan", input_tokens=100, output_tokens=5, cost_usd=0.25)
            attempt.report(tool="search", arguments={"query": "secret"}, result="secret result")
    assert (run.decision.reason, run.decision.totals.steps, run.decision.totals.tool_calls) == ("tool_repeat", 5, 5)
    assert (run.decision.totals.tokens, run.decision.totals.cost_usd) == (525, 1.25)
    assert "secret" not in json.dumps([span.to_json() for span in rig.exporter.get_finished_spans()])


def test_a_call_that_is_both_reported_and_instrumented_counts_once(rig):
    with loop("agent") as run:
        for attempt in run:
            rig.step("search", "{}", "nothing new")
            attempt.report(tool="search", arguments={}, result="nothing new", input_tokens=100, output_tokens=10)
    totals = run.decision.totals
    assert (run.decision.reason, totals.steps, totals.tool_calls, totals.tokens) == ("tool_repeat", 5, 5, 550)


class Opaque:
    __slots__ = ()


@pytest.mark.parametrize(
    "arguments", [lambda n: {(n, n): 1}, lambda n: Opaque(), lambda n: None, lambda n: {"path": "[REDACTED]"}]
)
def test_arguments_that_cannot_be_told_apart_are_unknown_and_not_equal(rig, arguments):
    with loop("agent", policy=Policy(budget=Budget(max_iterations=12))) as run:
        for attempt in run:
            attempt.report(tool="save", arguments=arguments(attempt.number), result="ok")
    assert run.decision.reason == "max_iterations"


def test_a_score_on_a_span_inside_the_attempt_is_the_attempts(rig):
    with loop("work") as run:
        for attempt in run:
            rig.iteration([5, 2][attempt.number - 1] if attempt.number < 3 else 2)
            attempt.report(output=attempt.number)
    assert (run.best_output, run.decision.reason, run.decision.totals.iterations) == (2, "stalled", 7)


def test_misuse_gets_a_clear_error(rig):
    with pytest.raises(PolicyError, match="needs a name"):
        loop("")
    with pytest.raises(PolicyError, match="target"):
        loop("work", target="high")
    with pytest.raises(RuntimeError, match="inside the block"):
        next(iter(loop("work")))
    with pytest.raises(RuntimeError, match="already run"), run_through([0]):
        pass
    with loop("work") as run, pytest.raises(TypeError, match="tool="):
        next(iter(run)).report(result="orphan")


def test_a_stop_that_is_given_an_exception_as_its_message_has_its_text():
    with loop("work") as run:
        run.stop("failed", ValueError("no disk"))
    assert run.decision.message == "no disk"
