"""Several spans can report one call. It counts once, with the best that each of them says."""

import json
import uuid

import pytest
from opentelemetry.baggage import set_baggage
from opentelemetry.context import attach, detach
from opentelemetry.trace import set_span_in_context

from otel_loopguard import decision

CHAT = {"gen_ai.operation.name": "chat", "gen_ai.usage.input_tokens": 100}


def tool(name, **content):
    given = {f"gen_ai.tool.call.{key}": value for key, value in content.items()}
    return {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name, **given}


def outcome():
    verdict = decision()
    return verdict.reason, verdict.totals.steps, verdict.totals.tool_calls, verdict.totals.input_tokens


@pytest.fixture
def library(rig):
    return rig.provider.get_tracer("library")


@pytest.mark.parametrize("outer_name", ["search", "help_search", "look_up"])
def test_a_librarys_tool_span_without_content_blinds_nothing(rig, library, outer_name):
    with rig.span():
        for _ in range(6):
            rig.tracer.start_span("chat", attributes=CHAT).end()
            with rig.span("outer", tool(outer_name, arguments="{}", result="No results found.")):
                library.start_span("inner", attributes=tool("search")).end()
        assert outcome() == ("tool_repeat", 6, 6, 600)
        assert decision().blind_spots == ()


def test_parallel_calls_are_each_matched_with_their_own_inner_span(rig, library):
    with rig.span():
        for _ in range(6):
            rig.tracer.start_span("chat", attributes=CHAT).end()
            outers = [rig.tracer.start_span("o", attributes=tool("read", arguments=n, result=n)) for n in "ab"]
            for inner in [
                library.start_span("i", set_span_in_context(each), attributes=tool("read")) for each in outers
            ]:
                inner.end()
            for each in outers:
                each.end()
        assert outcome() == ("tool_repeat", 6, 12, 600)
        assert decision().blind_spots == ()


def test_a_tool_that_calls_another_is_two_calls(rig, library):
    with rig.span():
        with rig.span("outer", tool("report", arguments="{}", result="Done.")):
            library.start_span("inner", attributes=tool("read", arguments="{}", result="Text.")).end()
        assert decision().totals.tool_calls == 2


def test_two_instrumentors_of_a_quick_tool_need_hardly_overlap(rig, library):
    with rig.span():
        start, search = rig.clock, tool("search", arguments="{}", result="Nothing.")
        rig.timed("first", search, seconds=0.002)
        rig.clock = start + 1_900_000
        rig.timed("second", search, seconds=0.002, tracer=library)
        assert decision().totals.tool_calls == 1


def test_the_cost_comes_from_whichever_report_has_it(rig, library):
    with rig.span():
        with rig.span("outer", CHAT | {"gen_ai.usage.cost": 0.5}):
            library.start_span("inner", attributes=CHAT).end()
        assert (decision().totals.input_tokens, decision().totals.cost_usd) == (100, 0.5)


def test_an_agent_gets_the_tokens_of_a_client_span_that_lies_outside_it(rig, library):
    with rig.span() as root, rig.agent():
        for _ in range(3):
            with rig.span("framework's chat", CHAT):
                library.start_span("client's chat", set_span_in_context(root), attributes=CHAT).end()
        assert (decision().loop_name, *outcome()) == ("helper", None, 3, 0, 300)


def test_a_workflow_that_repeats_its_agents_totals_adds_nothing(rig):
    with rig.named("work"):
        with rig.span("workflow", CHAT | {"gen_ai.operation.name": "invoke_workflow"}), rig.agent():
            rig.tracer.start_span("chat", attributes=CHAT).end()
        assert decision().totals.input_tokens == 100


def converse(rig, result, between=lambda: None, steps=6):
    messages = []
    for step in range(steps):
        reply = {"role": "assistant", "parts": [{"type": "tool_call", "id": f"c{step}", "name": "f", "arguments": {}}]}
        content = {"gen_ai.input.messages": json.dumps(messages), "gen_ai.output.messages": json.dumps([reply])}
        rig.tracer.start_span("chat", attributes=CHAT | content).end()
        between()
        answer = {"type": "tool_call_response", "id": f"c{step}", "response": result}
        messages += [reply, {"role": "tool", "parts": [answer]}]


def test_messages_complete_a_tool_span_without_content(rig, library):
    with rig.span():
        converse(rig, "No results found.", lambda: library.start_span("mcp", attributes=tool("f")).end())
        assert (*outcome(), *decision().blind_spots) == ("tool_repeat", 6, 6, 600)


def test_results_that_the_messages_leave_out_are_a_blind_spot(rig):
    with rig.span():
        converse(rig, None)
        assert (decision().reason, decision().blind_spots) == (None, ("no_content",))


def test_times_in_milliseconds_count_no_call_twice(rig):
    def tool_that_seems_to_end_before_its_model_call():
        span = rig.tracer.start_span("f", attributes=tool("f", arguments="{}", result="Same."), start_time=rig.clock)
        span.end(rig.clock + 1)

    with rig.span():
        converse(rig, "Same.", tool_that_seems_to_end_before_its_model_call)
        assert outcome() == ("tool_repeat", 6, 6, 600)


@pytest.mark.parametrize("has_tool_spans", [True, False])
def test_a_loop_whose_calls_are_each_a_trace(rig, has_tool_spans):
    def between():
        if has_tool_spans:
            rig.tracer.start_span("f", attributes=tool("f", arguments="{}", result="Same.")).end()

    loop_id = f"job-{uuid.uuid4()}"
    token = attach(set_baggage("loopguard.id", loop_id))
    converse(rig, "Same.", between, steps=4)
    detach(token)
    verdict = decision(loop_id=loop_id)
    assert (verdict.reason, verdict.totals.steps, verdict.totals.tool_calls) == ("tool_repeat", 4, 3 + has_tool_spans)
