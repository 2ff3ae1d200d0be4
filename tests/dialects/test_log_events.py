"""Content that comes as log events, through the real logs SDK."""

import inspect
import json

import pytest
from opentelemetry.context import get_current
from opentelemetry.trace import use_span

from otel_loopguard import LoopGuardLogProcessor, Policy, decision

try:
    from opentelemetry.logs import LogRecord
    from opentelemetry.sdk.logs import LoggerProvider
except ImportError:
    from opentelemetry._logs import LogRecord
    from opentelemetry.sdk._logs import LoggerProvider

HAS_EVENT_NAMES = "event_name" in inspect.signature(LogRecord).parameters
CHAT = {"gen_ai.operation.name": "chat", "gen_ai.usage.input_tokens": 100}


@pytest.fixture
def emit():
    provider = LoggerProvider(shutdown_on_exit=False)
    provider.add_log_record_processor(LoopGuardLogProcessor())
    if HAS_EVENT_NAMES:
        logger = provider.get_logger("instrumentor")
        yield lambda name, **fields: logger.emit(LogRecord(event_name=name, context=get_current(), **fields))
    else:  # older SDKs have an API of their own for events
        from opentelemetry._events import Event
        from opentelemetry.sdk._events import EventLoggerProvider

        events = EventLoggerProvider(provider).get_event_logger("instrumentor")
        yield lambda name, **fields: events.emit(
            Event(name or fields.get("attributes", {}).get("event.name"), **fields)
        )
    assert provider.force_flush()
    provider.shutdown()


def one_event_for_a_call(emit, step, result):
    answer = {"type": "tool_call_response", "id": f"c{step - 1}", "response": result}
    call = {"type": "tool_call", "id": f"c{step}", "name": "search", "arguments": {"query": "refund"}}
    messages = {
        "gen_ai.input.messages": [{"role": "tool", "parts": [answer]}],
        "gen_ai.output.messages": [{"role": "assistant", "parts": [call]}],
    }
    if not HAS_EVENT_NAMES:  # nor can such an SDK's attributes hold objects
        messages = {key: json.dumps(value) for key, value in messages.items()}
    emit("gen_ai.client.inference.operation.details", attributes=messages)


def one_event_for_each_message(emit, step, result):
    call = {"id": f"c{step}", "type": "function", "function": {"name": "search", "arguments": '{"query": "refund"}'}}
    emit("gen_ai.user.message", body={"content": "Refunds?"})
    emit("gen_ai.tool.message", body={"id": f"c{step - 1}", "content": result})
    emit(None, attributes={"event.name": "gen_ai.choice"}, body={"index": 0, "message": {"tool_calls": [call]}})


@pytest.mark.parametrize("events", [one_event_for_a_call, one_event_for_each_message])
@pytest.mark.parametrize(("results", "reason"), [("aaaaaaa", "tool_repeat"), ("abcdefg", None)])
def test_events_give_a_model_span_its_content(rig, emit, events, results, reason):
    with rig.span():
        for step, result in enumerate(results):
            with rig.span("chat", CHAT):
                events(emit, step, result)
        assert (decision().reason, decision().totals.tool_calls, decision().blind_spots) == (reason, 6, ())
    assert not any("refund" in span.to_json() for span in rig.exported("chat"))


@pytest.mark.parametrize("body", [None, "text", 7, {"message": 7}, {"content": {"parts": 7}}])
def test_other_records_change_nothing(rig, emit, body):
    emit("gen_ai.choice", body=body)
    with rig.span():
        with rig.span("chat", CHAT):
            for name in (None, "app.started", "gen_ai.choice", "gen_ai.user.message"):
                emit(name, body=body)
        assert (decision().totals.steps, decision().totals.tool_calls) == (1, 0)


def test_an_evaluation_after_the_run_is_its_outcome(make_rig, emit, tmp_path):
    rig = make_rig(Policy(success_evaluation="correct"), journal=tmp_path / "loops.jsonl")
    with rig.agent() as span:
        rig.chat()
    result = {"gen_ai.evaluation.name": "correct", "gen_ai.evaluation.score.label": "fail"}
    with use_span(span):
        emit("gen_ai.evaluation.result", attributes=result)
    rig.guard.force_flush()
    assert json.loads((tmp_path / "loops.jsonl").read_text().splitlines()[-1])["success"] is False


@pytest.mark.parametrize(
    ("threshold", "values", "outcomes"),
    [(None, [1, 0.2], [True, False]), (None, [4, 1, 0], []), (4, [1, 4], [False, True])],
)
def test_an_evaluation_outside_0_to_1_needs_a_threshold(make_rig, tmp_path, caplog, threshold, values, outcomes):
    policy, journal = tmp_path / "policy.toml", tmp_path / "loops.jsonl"
    policy.write_text(
        f"success_evaluation = '{tmp_path}'\n" + (f"success_threshold = {threshold}" if threshold else "")
    )
    rig = make_rig(policy, journal=journal)
    for value in values:
        with rig.agent() as span:
            rig.chat()
            result = {"gen_ai.evaluation.name": str(tmp_path), "gen_ai.evaluation.score.value": value}
            span.add_event("gen_ai.evaluation.result", result)
    rig.guard.force_flush()
    lines = map(json.loads, journal.read_text().splitlines())
    assert [line["success"] for line in lines if line.get("success") is not None] == outcomes
    assert caplog.text.count("Set success_threshold") == (0 if outcomes else 1)
