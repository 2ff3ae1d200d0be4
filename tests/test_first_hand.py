"""A call that is reported first-hand counts once, whatever spans it also has."""

import time

import pytest

from otel_loopguard._core.steps import ToolCall, Usage
from otel_loopguard._guard.reporter import Caller, Reply, Reporter
from otel_loopguard._sources.messages.parsing import RequestedCall

MODEL = {"gen_ai.operation.name": "chat", "gen_ai.usage.input_tokens": 100, "gen_ai.usage.output_tokens": 10}
TOOL = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "search"}
REPLY = Reply("Next.", [RequestedCall("call_1", "search", "{}")], Usage(100, 10))


def add_result(reporter, result):
    call = reporter.fingerprint(ToolCall("search", "{}", result))
    reporter.record([reporter.results_fact([call], time.time_ns(), 0)])


@pytest.mark.parametrize("has_own_loop", [False, True])
@pytest.mark.parametrize("span_is", ["inside", "around"])
def test_spans_of_reported_calls_are_passed_over_and_others_count(rig, span_is, has_own_loop):
    with rig.named("work"):
        caller = Caller(rig.guard._core)
        reporter = Reporter(caller.core, caller.joined_loop() if has_own_loop else caller.loop)
        for number in range(3):
            if span_is == "inside":
                call = caller.begin_call()
                with rig.span("chat", MODEL):
                    pass
                reporter.add_reply(REPLY, call)
            else:
                with rig.span("chat", MODEL):
                    reporter.add_reply(REPLY, Caller(caller.core).begin_call())
            with rig.span("search", TOOL):
                pass
            add_result(reporter, f"page {number}")
        with rig.span("chat", MODEL):
            pass
        totals = rig.guard.decision().totals
    assert (totals.steps, totals.tool_calls, totals.tokens) == (4, 3, 440)


def test_a_stuck_loop_is_stopped_with_no_span(rig):
    caller = Caller(rig.guard._core)
    reporter = Reporter(caller.core, caller.joined_loop())
    for _ in range(8):
        reporter.add_reply(REPLY, caller.begin_call())
        add_result(reporter, "nothing")
    assert reporter.decision().should_stop
    assert [decision.action for decision in rig.decisions] == ["warn", "stop"]
