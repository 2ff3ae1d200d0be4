import contextlib
import gzip
import json
import random
import socket

import pytest
from google.rpc.status_pb2 import Status
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from otel_loopguard import Decision
from otel_loopguard._server import bodies, hosting
from otel_loopguard._sources.recordings import ordering
from tests.replay.recordings import as_json, command, otlp, protobuf, raw_span, request_of
from tests.serve.scenes import JSON, PROTOBUF, STALL, Scene, Server

FORMATS = [(PROTOBUF, protobuf), (JSON, lambda spans: as_json(otlp(spans)))]
GZIP = {"content-encoding": "gzip"}
ASK = f"/v1/decisions/{1:032x}"


@pytest.fixture
def client():
    return Server().http


def send(client, spans):
    assert client.post("/v1/traces", content=protobuf(spans), headers=PROTOBUF).status_code == 200


def message_in(reply):
    is_json = reply.headers["content-type"] == "application/json"
    return reply.json()["message"] if is_json else Status.FromString(reply.content).message


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize(("headers", "encode"), FORMATS)
def test_the_verdict_is_current_when_the_request_is_answered(client, headers, encode, is_packed):
    body = encode(Scene().errors(*STALL, parent=99))
    options = {"content": gzip.compress(body), "headers": headers | GZIP} if is_packed else {"content": body}
    reply = client.post("/v1/traces", **{"headers": headers, **options})
    assert (reply.status_code, reply.headers["content-type"]) == (200, headers["content-type"])
    assert reply.content == (b"{}" if headers is JSON else b"")
    answer = client.get(ASK)
    assert (answer.json()["should_stop"], answer.json()["reason"]) == (True, "stalled")
    assert answer.json().keys() == Decision().to_dict().keys()
    assert answer.headers["cache-control"] == "no-store"


@pytest.mark.parametrize(("content_type", "body"), [("application/x-protobuf", b""), ("Application/JSON; a=b", b"{}")])
def test_an_empty_request_succeeds(client, content_type, body):
    assert client.post("/v1/traces", content=body, headers={"content-type": content_type}).status_code == 200


def test_an_unknown_trace_is_not_observed_and_nor_is_one_without_a_loop(client):
    assert client.get(ASK).json() == Decision().to_dict()
    send(client, [Scene().leaf()])
    assert client.get(ASK).json() == Decision().to_dict()


def test_a_loop_id_can_be_asked_for(client):
    send(client, Scene().errors(0, parent=99, id="a job/7"))
    assert client.get("/v1/decisions", params={"loop_id": "a job/7"}).json()["reason"] == "target_met"
    assert not client.get(ASK, params={"loop_id": "another"}).json()["observed"]


@pytest.mark.parametrize("path", ["/not-hex", "/" + "f" * 33, "/" + "0" * 32, "", "?loop_id="])
def test_a_bad_id_is_refused_with_the_cure(client, path):
    reply = client.get("/v1/decisions" + path)
    assert reply.status_code == 400
    assert "loop_id=" in message_in(reply)


@pytest.mark.parametrize(
    ("headers", "body", "status", "cause"),
    [
        ({}, b"{}", 415, "Content-Type"),
        ({"content-type": "text/plain"}, b"{}", 415, "text/plain"),
        (PROTOBUF | {"content-encoding": "zstd"}, b"", 415, "zstd"),
        (PROTOBUF, b"\x0a\xff", 400, "not OTLP protobuf"),
        (PROTOBUF | GZIP, b"plain text", 400, "gzip"),
        (JSON, b'{"resourceSpans": [', 400, "cut short"),
        (JSON, request_of([raw_span(1, error_signal=0), {"traceId": "xyz"}]), 400, "traceId must be 32 hex digits"),
        (JSON, b" " * (2**20 + 1), 413, "1 MiB"),
        (PROTOBUF | GZIP, gzip.compress(bytes(2**20 + 1)), 413, "--max-body-mb"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_whole_with_its_cause(client, headers, body, status, cause):
    reply = client.post("/v1/traces", content=body, headers=headers)
    is_protobuf = headers.get("content-type") == "application/x-protobuf"
    assert (reply.status_code, reply.headers["content-type"]) == (
        status,
        (PROTOBUF if is_protobuf else JSON)["content-type"],
    )
    assert cause in message_in(reply)
    assert not client.get(ASK).json()["observed"]


def test_a_sender_is_asked_to_retry_when_there_is_no_room(client, monkeypatch):
    monkeypatch.setattr(bodies, "_WAITING_BODIES", 0)
    reply = client.post("/v1/traces", content=b"{}", headers=JSON)
    assert (reply.status_code, reply.headers["retry-after"]) == (503, "1")


@pytest.mark.parametrize("limit", ["_SILENCE_SECONDS", "_BODY_SECONDS"])
def test_senders_that_stall_in_mid_upload_give_back_their_room(client, monkeypatch, limit):
    monkeypatch.setattr(bodies, limit, 0.3)
    head = f"POST /v1/traces HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: {2**20}"
    with hosting.serving(client.app, hosting.bind("127.0.0.1", 0)) as url, contextlib.ExitStack() as stack:
        address = "127.0.0.1", int(url.rpartition(":")[2])
        stalled = [stack.enter_context(socket.create_connection(address, timeout=30)) for _ in range(8)]
        for each in stalled:
            each.sendall(f"{head}\r\n\r\n".encode() + b" " * (2**20 - 1))
        assert {each.recv(12) for each in stalled} == {b"HTTP/1.1 408"}
        monkeypatch.undo()
        assert client.post("/v1/traces", content=b"{}" + b" " * 1000, headers=JSON).status_code == 200


def test_refused_bodies_do_not_use_up_the_room_for_waiting_ones(client):
    for _ in range(12):
        assert client.post("/v1/traces", content=b"?" * 2**20, headers=JSON).status_code == 400


@pytest.mark.parametrize(("headers", "encode"), FORMATS)
def test_a_trace_that_is_nested_too_deeply_is_a_partial_success(client, monkeypatch, headers, encode):
    monkeypatch.setattr(ordering, "MAX_SPAN_DEPTH", 5)
    deep = Scene(2)
    with contextlib.ExitStack() as stack:
        for _ in range(7):
            stack.enter_context(deep.span(error_signal=4))
    reply = client.post("/v1/traces", content=encode([*deep.spans, *Scene().errors(0, parent=99)]), headers=headers)
    assert reply.status_code == 200
    if headers is JSON:
        assert reply.json()["partialSuccess"]["rejectedSpans"] == "7"
    else:
        partial = ExportTraceServiceResponse.FromString(reply.content).partial_success
        assert (partial.rejected_spans, "nested" in partial.error_message) == (7, True)
    assert client.get(ASK).json()["should_stop"]


def test_a_token_guards_every_data_route():
    client = Server(token="s3cret").http
    for headers, status in (({}, 401), ({"authorization": "Bearer s3cret"}, 200)):
        assert client.post("/v1/traces", content=b"{}", headers=JSON | headers).status_code == status
        assert client.get(ASK, headers=headers).status_code == status
        assert client.get("/v1/decisions?loop_id=job", headers=headers).status_code == status
    assert client.get("/healthz").status_code == 200


def test_a_missing_token_is_refused_with_a_status_in_the_requests_format():
    client = Server(token="s3cret").http
    reply = client.post("/v1/traces", content=b"", headers=PROTOBUF)
    status = Status.FromString(reply.content)
    assert (reply.headers["www-authenticate"], status.code, "token" in status.message) == ("Bearer", 16, True)
    assert client.get(ASK).json() == {"code": 16, "message": status.message}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--host", "192.0.2.1"], "needs a token"),
        (["--policy", "missing.toml"], "missing.toml"),
        (["--journal", "no/such/folder/journal.jsonl"], "Cannot write the journal"),
        (["--redis-url", "localhost"], "redis"),
        (["--port", "70000"], "--port"),
    ],
)
def test_a_wrong_setting_ends_the_command(options, cause):
    result = command("serve", *options)
    assert (result.exit_code, cause in result.stderr) == (2, True), result.stderr


def strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


@pytest.mark.parametrize(("headers", "encode"), FORMATS)
def test_damaged_bodies_are_taken_or_refused(client, headers, encode):
    scene, chance, statuses = Scene(), random.Random(7), set()
    with scene.span(name="work"), scene.span(error_signal=3.5):
        scene.chat()
        scene.tool()
    for _ in range(150):
        body = bytearray(encode(scene.spans))
        for _ in range(chance.randint(1, 3)):
            body[chance.randrange(len(body))] = chance.choice([chance.randrange(256), chance.choice(body)])
        statuses.add(client.post("/v1/traces", content=bytes(body), headers=headers).status_code)
    assert statuses == {200, 400}
    assert strict_json(client.get(ASK).text)["observed"]


ATTRIBUTES = {
    "error_signal": st.sampled_from([0, 4, -1, 1e308, 5e-324, "many"]),
    "score": st.sampled_from([-1e308, 1e308]),
    "target": st.sampled_from([1, "x"]),
    "loop_name": st.sampled_from(["a", "\ud800", ""]),
    "loop_id": st.sampled_from(["a", "b", 7]),
    "turn": st.sampled_from(["a", "b"]),
}
SPANS = st.builds(
    lambda ids, times, trace_id, attributes: raw_span(*ids, *times, trace_id, **dict(attributes)),
    st.tuples(st.integers(1, 6), st.integers(0, 7)),
    st.tuples(*[st.sampled_from([0, 1, 5000, 10**9, 10**19])] * 2),
    st.integers(1, 2),
    st.lists(st.one_of([st.tuples(st.just(key), values) for key, values in ATTRIBUTES.items()]), max_size=3),
)


@settings(derandomize=True, max_examples=60, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(batches=st.lists(st.lists(SPANS, max_size=5), max_size=6))
def test_no_tangle_of_spans_is_a_fault(batches):
    """Rings, several roots, reused ids and clocks that run backwards."""
    with Server.running:
        client = Server().http
        for batch in batches:
            assert client.post("/v1/traces", content=request_of(batch), headers=JSON).content == b"{}"
        for path in (ASK, "/v1/decisions/2", "/v1/decisions?loop_id=a"):
            assert strict_json(client.get(path).text)["action"] in ("continue", "warn", "stop")
