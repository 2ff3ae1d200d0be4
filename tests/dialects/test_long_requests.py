"""Results that show only in a request which is too long to parse."""

import json

import pytest

from otel_loopguard import decision


def genai(calls):
    asked = [{"type": "tool_call", "id": id_, "name": "read", "arguments": {"n": n}} for id_, n, _ in calls]
    answers = [{"type": "tool_call_response", "id": id_, "response": result} for id_, _, result in calls]
    return {"role": "assistant", "parts": asked}, [{"role": "tool", "parts": answers}]


def openai_with_ids_last(calls):
    asked = [{"id": id_, "function": {"name": "read", "arguments": json.dumps({"n": n})}} for id_, n, _ in calls]
    answers = [{"content": json.dumps(result), "role": "tool", "tool_call_id": id_} for id_, _, result in calls]
    return {"content": None, "role": "assistant", "tool_calls": asked}, answers


def gemini_without_ids(calls):
    asked = [{"function_call": {"name": f"read{n}", "args": {}}} for _, n, _ in calls]
    answers = [{"function_response": {"name": f"read{n}", "response": {"rows": result}}} for _, n, result in calls]
    return {"parts": asked, "role": "model"}, [{"parts": answers, "role": "user"}]


def rows(count, middle):
    """They look a little like messages, and only the middle one can differ."""
    row = {"role": "admin", "content": "x" * 70}
    return [*[row] * (count // 2), {"role": "user", "content": middle}, *[row] * (count // 2)]


@pytest.mark.parametrize("shape", [genai, openai_with_ids_last, gemini_without_ids])
@pytest.mark.parametrize(("count", "parallel"), [(400, 1), (400, 2), (3000, 1), (3000, 2)])
@pytest.mark.parametrize("is_stuck", [True, False])
def test_a_long_result_is_compared_in_full(rig, shape, count, parallel, is_stuck):
    messages = [{"role": "user", "content": "Read them."}]
    with rig.span():
        for step in range(7):
            changing = "same" if is_stuck else "abcdefg"[step]
            calls = [(f"call_{step}_{n}", n, rows(count, "other" if n else changing)) for n in range(parallel)]
            reply, answers = shape(calls)
            request = json.dumps({"messages": messages, "tools": [{"type": "function", "description": "Reads."}]})
            rig.chat(**{"gen_ai.input.messages": request, "gen_ai.output.messages": json.dumps([reply])})
            messages += [reply, *answers]
        verdict = decision()
    assert (verdict.action, verdict.blind_spots) == ("stop" if is_stuck else "continue", ())
    assert verdict.totals.tool_calls == 6 * parallel


def test_the_same_short_answer_is_a_new_turn_however_long_the_conversation(rig):
    reply, messages = "Here is the next card. Say when you want another one of them.", []
    with rig.span():
        for _ in range(150):
            messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": "next"}]
        for _ in range(12):
            messages += messages[-2:]
            rig.chat(reply, **{"gen_ai.input.messages": json.dumps(messages)})
        assert decision().reason is None
