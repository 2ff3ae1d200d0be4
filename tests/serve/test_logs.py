"""Content and evaluations that come as log events, and traces that only a conversation's id joins."""

import base64
import gc
import json

import pytest
from google.protobuf.json_format import MessageToDict
from opentelemetry.proto.logs.v1.logs_pb2 import LogsData

from otel_loopguard import Policy
from otel_loopguard._core.loops.facts import OutcomeSeen
from tests.replay.recordings import protobuf, replayed
from tests.serve.scenes import AGENT, JSON, PROTOBUF, Scene, Server, lines_of

CHAT = {"gen_ai.operation.name": "chat"}
CALL = {"type": "tool_call", "id": "1", "name": "search", "arguments": {"q": "a"}}
RESULT = {"type": "tool_call_response", "id": "1", "response": "The same page."}
CONTENT = {
    "event.name": "gen_ai.client.inference.operation.details",
    "gen_ai.input.messages": json.dumps([{"role": "tool", "parts": [RESULT]}]),
    "gen_ai.output.messages": json.dumps([{"role": "assistant", "parts": [CALL]}]),
}


def send_log(server, span, attributes, *, as_json=False):
    logs = LogsData()
    records = logs.resource_logs.add().scope_logs.add().log_records
    record = records.add(trace_id=span.trace_id.to_bytes(16, "big"), span_id=span.span_id.to_bytes(8, "big"))
    for key, value in attributes.items():
        record.attributes.add(key=key).value.string_value = value
    records.add().body.string_value = "A line of the application's own."
    body = logs.SerializeToString()
    if as_json:
        body = json.dumps(MessageToDict(logs))
        for raw in (record.trace_id, record.span_id):
            body = body.replace(base64.b64encode(raw).decode(), raw.hex())
    assert server.http.post("/v1/logs", content=body, headers=JSON if as_json else PROTOBUF).status_code == 200


@pytest.mark.parametrize("as_json", [False, True])
@pytest.mark.parametrize("first", ["logs", "each span"])
def test_content_counts_whether_it_comes_before_or_just_after_its_span(first, as_json):
    server, scene = Server(), Scene()
    spans = [scene.leaf(CHAT, parent=99) for _ in range(8)]
    for span in spans:
        server.send([span] if first == "each span" else [])
        send_log(server, span, CONTENT, as_json=as_json)
        server.send([span])
    last = server.ask()
    assert (last["reason"], last["should_stop"], last["totals"]["steps"]) == ("tool_repeat", True, 8)


def test_a_damaged_body_is_refused():
    assert Server().http.post("/v1/logs", content=b"\x0a\xff", headers=PROTOBUF).status_code == 400


def test_an_evaluation_gives_a_finished_loop_its_outcome(journal):
    server, scene = Server(Policy(success_evaluation="solved"), journal=journal), Scene()
    with scene.span(AGENT):
        scene.chat()
    server.send(scene.spans)
    result = {"gen_ai.evaluation.name": "solved", "gen_ai.evaluation.score.label": "fail"}
    send_log(server, scene.spans[-1], {"event.name": "gen_ai.evaluation.result", **result})
    assert [line["success"] for line in lines_of(journal) if "success" in line] == [False]


def test_evaluations_that_come_without_spans_do_not_pile_up():
    server, scene = Server(Policy(success_evaluation="solved")), Scene()
    with scene.span(AGENT):
        scene.chat()
    server.send(scene.spans)
    result = {"gen_ai.evaluation.name": "solved", "gen_ai.evaluation.score.label": "pass"}
    held = []
    for _ in range(2):
        for _ in range(10):
            send_log(server, scene.spans[-1], {"event.name": "gen_ai.evaluation.result", **result})
        gc.collect()
        held.append(sum(type(each) is OutcomeSeen for each in gc.get_objects()))
    assert held[1] <= held[0]


def test_calls_in_traces_of_their_own_are_one_loop_by_their_conversation():
    spans, about = [], {"gen_ai.conversation.id": "session", "gen_ai.agent.name": "gemini-cli"}
    for step in range(6):
        model, tools = (Scene(2 * step + n, 10**18 + (2 * step + n) * 10**9) for n in (1, 2))
        model.leaf({"gen_ai.operation.name": "llm_call", "gen_ai.usage.input_tokens": 100, **about})
        with tools.span({"gen_ai.operation.name": "schedule_tool_calls", **about}):
            tools.tool()
        spans += model.spans + tools.spans
    last = Server().one_by_one(spans, "session")[-1]
    assert (last["reason"], last["loop_name"], last["totals"]["input_tokens"]) == ("tool_repeat", "gemini-cli", 600)
    assert replayed(protobuf(spans))[-1]["reason"] == "tool_repeat"


def test_a_turn_that_pauses_for_a_person_keeps_its_history_in_the_next_trace():
    server, spans = Server(), []
    for trace_id in range(1, 8):
        scene = Scene(trace_id, 10**18 + trace_id * 10**9)
        with scene.span(AGENT | {"gen_ai.conversation.id": "chat"}):
            scene.tool("a")
            scene.leaf(CHAT | CONTENT)
        server.send(scene.spans)
        spans += scene.spans
    reasons = [trace["reason"] for trace in replayed(protobuf(spans))]
    assert "tool_repeat" in reasons
    assert [server.ask(trace_id)["reason"] for trace_id in range(1, 8)] == reasons
