"""Calls that the application's tools do not make: the provider's own, and retrievals."""

import json

import pytest

from otel_loopguard import decision

ANSWER = "The refund policy is not on any page that I could find just now."


def genai_server_call(call_id, query, found):
    return [
        {"type": "server_tool_call", "id": call_id, "name": "web_search", "server_tool_call": {"query": query}},
        {"type": "server_tool_call_response", "id": call_id, "server_tool_call_response": {"found": found}},
    ]


def anthropic_server_call(call_id, query, found):
    return [
        {"type": "server_tool_use", "id": call_id, "name": "web_search", "input": {"query": query}},
        {"type": "web_search_tool_result", "tool_use_id": call_id, "content": [{"title": found}]},
    ]


def chat(rig, parts, request=None):
    reply = json.dumps([{"role": "assistant", "parts": parts}])
    rig.chat(**{"gen_ai.output.messages": reply, "gen_ai.input.messages": request and json.dumps(request)})


@pytest.mark.parametrize("shape", [genai_server_call, anthropic_server_call])
@pytest.mark.parametrize(("results", "reason"), [("aaaaaa", "tool_repeat"), ("abcdef", None)])
def test_a_providers_own_calls_are_tool_calls(rig, shape, results, reason):
    with rig.span():
        for step, found in enumerate(results):
            chat(rig, shape(f"s{step}", "refunds", found))
        verdict = decision()
    assert (verdict.reason, verdict.totals.steps, verdict.totals.tool_calls) == (reason, 6, 6)
    assert verdict.blind_spots == ()


def test_a_reply_can_have_the_providers_calls_and_ask_for_the_applications(rig):
    request = []
    with rig.span():
        for step in range(3):
            asked = {"type": "tool_call", "id": f"c{step}", "name": "save", "arguments": {"n": step}}
            chat(rig, [*genai_server_call(f"s{step}", step, step), asked], request)
            request = [{"role": "tool", "parts": [{"type": "tool_call_response", "id": f"c{step}", "response": "ok"}]}]
        assert (decision().totals.steps, decision().totals.tool_calls) == (3, 5)


def genai_retrieval(query, document):
    documents = json.dumps([{"id": document, "score": 0.5}])
    operation = {"gen_ai.operation.name": "retrieval"}
    return operation | {"gen_ai.retrieval.query.text": query, "gen_ai.retrieval.documents": documents}


def openinference_retrieval(query, document):
    kind = {"openinference.span.kind": "RETRIEVER"}
    return kind | {"input.value": query, "retrieval.documents.0.document.content": document}


@pytest.mark.parametrize("shape", [genai_retrieval, openinference_retrieval])
@pytest.mark.parametrize(
    ("documents", "reason", "calls"), [("aaaaaa", "tool_repeat", 6), ("abcdef", None, 6), ([None] * 6, None, 0)]
)
def test_a_retrieval_that_shows_what_it_found_is_a_tool_call(rig, shape, documents, reason, calls):
    with rig.span():
        for step, document in enumerate(documents):
            rig.chat(f"Try {step}.")
            rig.timed("retrieval", shape("refunds", document))
        verdict = decision()
    assert (verdict.reason, verdict.totals.steps, verdict.totals.tool_calls) == (reason, 6, calls)
    assert verdict.blind_spots == ()


def test_a_retrieval_inside_a_tool_or_another_retrieval_is_not_one_more_call(rig):
    with rig.span():
        with rig.span("outer", genai_retrieval("refunds", "a")):
            rig.timed("inner", genai_retrieval("refunds", "a"))
        chat(rig, [{"type": "tool_call", "id": "c", "name": "search", "arguments": {}}])
        rig.timed("retrieval", genai_retrieval("returns", "b"))
        rig.tool("search", "{}", "b")
        assert decision().totals.tool_calls == 2


@pytest.mark.parametrize("is_retrieval", [True, False])
def test_a_chat_that_looks_the_same_thing_up_in_each_turn_is_left_alone(rig, is_retrieval):
    request, answer = [], {"type": "text", "content": ANSWER}
    with rig.span():
        for turn in range(10):
            request.append({"role": "user", "content": f"Please look again, for try {turn}."})
            if is_retrieval:
                rig.timed("retrieval", genai_retrieval("refunds", "a"))
            chat(rig, [answer] if is_retrieval else [*genai_server_call(f"s{turn}", "refunds", "a"), answer], request)
            request.append({"role": "assistant", "content": ANSWER})
    assert rig.decisions == []
