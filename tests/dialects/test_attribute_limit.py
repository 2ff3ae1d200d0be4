"""Spans on which a long chat, written as several attributes for each message, leaves no room for the rest."""

import json

import pytest

from otel_loopguard import decision

HISTORY = {f"llm.input_messages.{n}.message.role": "user" for n in range(200)}
CALL = "llm.output_messages.0.message.tool_calls.0.tool_call."


def chat(tracer, step, *, is_history_first):
    request = {"messages": [{"role": "tool", "tool_call_id": f"call_{step - 1}", "content": "No results."}]}
    reply = {f"{CALL}id": f"call_{step}", f"{CALL}function.name": "search", f"{CALL}function.arguments": "{}"}
    rest = {"input.value": json.dumps(request), "llm.token_count.prompt": 900, "llm.token_count.completion": 100}
    with tracer.start_as_current_span("chat") as span:
        span.set_attributes(HISTORY if is_history_first else {})
        for key, value in {"openinference.span.kind": "LLM", **reply, **rest}.items():
            span.set_attribute(key, value)
        span.set_attributes({} if is_history_first else HISTORY)


# Some versions of the SDK drop the oldest attributes, and others the newest.
@pytest.mark.parametrize("is_history_first", [True, False])
def test_the_guard_sees_all_and_the_export_keeps_its_limit(rig, is_history_first):
    tracer = rig.provider.get_tracer("openinference.instrumentation.openai")
    with rig.span():
        for step in range(6):
            chat(tracer, step, is_history_first=is_history_first)
        verdict = decision()
    assert (verdict.reason, verdict.totals.tokens, verdict.blind_spots) == ("tool_repeat", 6000, ())
    assert {len(span.attributes) for span in rig.exported("chat")} == {128}
