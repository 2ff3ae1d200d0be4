import gzip
import json
import random

import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import TracesData
from opentelemetry.sdk.trace import SpanLimits
from opentelemetry.trace import NonRecordingSpan, SpanContext, SpanKind, StatusCode, TraceFlags, set_span_in_context

from otel_loopguard._sources.recordings import errors, json_stream
from otel_loopguard._sources.recordings.errors import RecordingError, TooLargeError
from otel_loopguard._sources.recordings.files import gunzip
from otel_loopguard._sources.recordings.otlp_json import spans_from_json
from otel_loopguard._sources.recordings.otlp_protobuf import spans_from_protobuf
from tests.replay.recordings import (
    as_json,
    command,
    console,
    finished,
    jaeger,
    json_lines,
    json_of,
    langfuse,
    length_prefixed,
    otlp,
    protobuf,
    raw_span,
    replayed,
    request_of,
    run_stuck_agent,
    spans_of,
    tempo,
)
from tests.support.rig import AGENT, SHARED_DATA, needs_shared_data

FORMATS = {
    "otlp json": lambda spans: as_json(otlp(spans)),
    "indented, after a blank line": lambda spans: b"\n" + as_json(otlp(spans), indent=2),
    "json lines": json_lines,
    "crlf and blank lines": lambda spans: json_lines(spans).replace(b"\n", b"\r\n\r\n"),
    "beside other signals": lambda spans: b'{"resourceMetrics":[]}\n{}\n' + json_lines(spans),
    "a list of requests": lambda spans: as_json([otlp([span]) for span in spans]),
    "byte order marks": lambda spans: b"".join(json.dumps(otlp([span])).encode("utf-8-sig") for span in spans),
    "utf-16": lambda spans: json.dumps(otlp(spans)).encode("utf-16"),
    "utf-16 without a mark": lambda spans: ("\n" + json.dumps(otlp(spans))).encode("utf-16-le"),
    "protobuf": protobuf,
    "protobuf end to end": lambda spans: b"".join(protobuf([span]) for span in spans),
    "the collector's protobuf": length_prefixed,
    "the collector's, after an empty request": lambda spans: bytes(4) + length_prefixed(spans),
    "jaeger": lambda spans: as_json(jaeger(spans)),
    "jaeger, a trace a line": lambda spans: b"\n".join(as_json(trace) for trace in jaeger(spans)["data"]),
    "jaeger v3": lambda spans: as_json({"result": otlp(spans)}),
    "tempo": lambda spans: as_json(tempo(spans)),
    "tempo v2": lambda spans: as_json({"trace": otlp(spans), "metrics": {}}),
    "console": console,
    "console, among other output": lambda spans: b'Hi {"a": 1}\n\xff' + b"[1/2] {\n".join(console([s]) for s in spans),
    "console, from powershell": lambda spans: console(spans).decode().replace("\n", "\r\n").encode("utf-16"),
    "langfuse": lambda spans: b"".join(as_json(each, indent=2) for each in langfuse(spans)),
    "langfuse 4": lambda spans: as_json([{"observations": each["observations"]} for each in langfuse(spans, True)]),
    "langfuse's api": lambda spans: as_json([each["trace"] for each in langfuse(spans)]),
    "langfuse's observations": lambda spans: as_json({"data": [o for t in langfuse(spans) for o in t["observations"]]}),
    "gzip": lambda spans: gzip.compress(protobuf(spans)),
    "gzip members": lambda spans: b"".join(gzip.compress(json_lines([span])) for span in spans),
}


@pytest.mark.parametrize("write", FORMATS.values(), ids=FORMATS)
def test_every_format_gives_the_same_verdicts_in_any_order(rig, write):
    run_stuck_agent(rig)
    with rig.named("fix"):
        for failing in (["a", "b", "c"], ["a"], []):
            rig.timed("attempt", {"loopguard.error_signal": failing}, is_error=len(failing) == 1)
    spans = finished(rig)
    random.Random(0).shuffle(spans)

    agent, scored = sorted(replayed(write(spans)), key=lambda trace: -trace["steps"])

    assert agent["trace_id"] == f"{rig.exported('chat')[0].context.trace_id:032x}"
    assert (agent["action"], agent["reason"]) == ("stop", "tool_repeat")
    assert (agent["tool_calls"], agent["input_tokens"], agent["output_tokens"]) == (8, 800, 80)
    assert (scored["action"], scored["reason"]) == ("stop", "target_met")
    iterations = [(each["value"], each["status"]) for each in scored["loops"][0]["timeline"][:3]]
    assert iterations == [(3, "success"), (1, "failed"), (0, "success")]


@pytest.mark.parametrize(
    "parse", [lambda s: spans_from_protobuf(protobuf(s)), lambda s: spans_from_json(json_lines(s))]
)
def test_a_body_keeps_all_that_the_guard_reads(make_rig, parse):
    rig = make_rig(provider_options={"span_limits": SpanLimits(max_span_attributes=6)})
    values = {"first": 0, "text": "é", "count": -(2**62), "share": 0.5, "flag": False, "list": (1, 2)}
    caller = set_span_in_context(NonRecordingSpan(SpanContext(7, 9, True, TraceFlags(1))))
    with rig.span("work", {**values, "one too many": 1}, context=caller) as span:
        span.add_event("note", {"a": "b"}, 5)
        span.set_status(StatusCode.ERROR, "broken")

    (read,) = parse(finished(rig))

    assert (read.name, read.trace_id, read.span_id, read.parent_id) == ("work", 7, span.context.span_id, 9)
    assert (read.start_time, read.end_time, read.parent.is_remote) == (span.start_time, span.end_time, True)
    assert (dict(read.attributes), read.dropped_attributes) == (dict(span.attributes), 1)
    assert [(event.name, event.attributes, event.timestamp) for event in read.events] == [("note", {"a": "b"}, 5)]
    assert (read.status.status_code, read.status.description) == (StatusCode.ERROR, "broken")
    assert read.instrumentation_scope.name == "tests"


@pytest.mark.parametrize("name", ["otlp json", "protobuf", "jaeger", "tempo", "console"])
def test_a_remote_agents_tokens_count_beside_a_local_model_call_as_they_do_live(rig, name):
    used = {"gen_ai.usage.input_tokens": 100, "gen_ai.usage.output_tokens": 10}
    with rig.agent():
        remote = rig.tracer.start_span("remote", kind=SpanKind.CLIENT, attributes=AGENT | used)
        rig.tracer.start_span("chat", attributes={"gen_ai.operation.name": "chat", **used}).end()
        remote.end()
        assert rig.guard.decision().totals.input_tokens == 200
    assert replayed(FORMATS[name](finished(rig)))[0]["input_tokens"] == 200


def test_grafana_writes_times_as_floats_and_maps_as_text():
    span = raw_span(1) | {"startTimeUnixNano": 1.8e18, "parentSpanId": "0" * 16}
    span["attributes"] = [{"key": "map", "value": {"stringValue": {"a": 1}}}, {"key": "n", "value": {"intValue": 1e30}}]
    (read,) = spans_from_json(request_of([span]))
    assert (read.start_ns, read.parent, dict(read.attributes)) == (18 * 10**17, None, {"map": '{"a": 1}', "n": 1e30})


def test_what_javascript_and_python_write_beyond_the_standard_is_read():
    values = {"half": {"stringValue": "é\ud83d"}, "big": {"intValue": 10**19}, "top": {"doubleValue": float("inf")}}
    span = raw_span(1) | {"attributes": [{"key": key, "value": value} for key, value in values.items()], "new": 1}
    (read,) = spans_from_json(request_of([span]))
    assert dict(read.attributes) == {"half": "é?", "big": 1e19, "top": float("inf")}


def test_jaeger_logs_are_events_and_links_are_not_parents(rig):
    with rig.span() as span:
        span.add_event("gen_ai.choice", {"message": "hi"})
    document = jaeger(finished(rig))
    document["data"][0]["spans"][0]["references"] = [{"refType": "FOLLOWS_FROM", "traceID": "1", "spanID": "2"}]
    (read,) = spans_of(as_json(document))
    assert (read.parent, read.events[0].name, read.events[0].attributes) == (None, "gen_ai.choice", {"message": "hi"})


@pytest.mark.parametrize("tokens", [100, "100"])
def test_langfuse_counts_a_call_once_under_generations_that_only_wrap_it(tokens):
    def observation(name, parent, second, kind="GENERATION", **more):
        times = {"startTime": f"2030-01-01T00:00:{second[0]:02}.5Z", "endTime": f"2030-01-01T00:00:{second[1]:02}.5Z"}
        return {"id": name, "parentObservationId": parent, "type": kind, "name": name, **times, **more}

    paid = {"usageDetails": {"input": tokens, "output": 5, "total": 105}, "costDetails": {"input": 0.2, "total": 0.25}}
    observations = [
        observation("handler", None, (0, 9), usageDetails={}, costDetails={}),
        observation("stream", "handler", (1, 8), usageDetails={"total": 0}),
        observation("first", "stream", (2, 3), **paid),
        observation("search", "stream", (4, 5), "TOOL"),
        observation("second", "stream", (6, 7), **paid),
    ]
    trace_id = "0f8fad5b-d9cb-469f-a165-70867728950e"
    (trace,) = replayed(as_json({"trace": {"id": trace_id, "userId": "ann"}, "observations": observations}))
    assert trace["trace_id"] == trace_id.replace("-", "")
    assert [trace[key] for key in ("steps", "tool_calls", "input_tokens", "cost_usd")] == [2, 1, 200, 0.5]


def test_langfuse_4_has_a_list_as_text_and_the_user_on_each_observation():
    metadata = {"attributes.loopguard.name": "fix", "attributes.loopguard.error_signal": '["test_a","test_b"]'}
    times = {"startTime": "2030-01-01T00:00:00.000Z", "endTime": "2030-01-01T00:00:01.000Z"}
    observation = {"id": "1", "traceId": "2", "type": "SPAN", "userId": "ann", "metadata": metadata, **times}
    (trace,) = replayed(as_json({"data": [observation], "meta": {}}))
    (loop,) = trace["loops"]
    assert (loop["timeline"][0]["value"], loop["user_id"]) == (2, "ann")


def test_a_console_span_that_another_thread_printed_into_is_skipped(rig):
    rig.run_errors([3, 2, 1])
    first, *rest = finished(rig)
    broken = console([first]).replace(b'    "kind"', b'Retrying...\n    "kind"')
    result = command("replay", "--json", "-", stdin=broken + console(rest))
    assert (json_of(result)[0]["iterations"], "mixed up with other output" in result.stderr) == (2, True)


def nested(depth):
    value = {"intValue": 1}
    for _ in range(depth):
        value = {"kvlistValue": {"values": [{"key": "k", "value": value}]}}
    return request_of([raw_span(1) | {"attributes": [{"key": "deep", "value": value}]}])


def nested_protobuf(depth):
    request = TracesData()
    span = request.resource_spans.add().scope_spans.add().spans.add(trace_id=b"t" * 16, span_id=b"s" * 8)
    value = span.attributes.add(key="deep").value
    for _ in range(depth):
        value = value.kvlist_value.values.add(key="k").value
    value.int_value = 1
    return request.SerializeToString()


GOOD = request_of([raw_span(1)])
BROKEN = {
    "line 2, column 20: not valid JSON: it is cut short": b'\n{"resourceSpans": [',
    "line 2, column 12: not valid JSON": GOOD + b'\n{"resource"' + GOOD + b"\n" + GOOD,
    "line 1, column 19: not valid JSON: Expecting value": b'{"resourceSpans": oops}',
    "line 2: spanId must be 16 hex digits, not 'xyz'": (
        GOOD + b"\n" + request_of([raw_span(1), raw_span(2) | {"spanId": "xyz"}])
    ),
    "spans[0]: the span has no trace id": request_of([raw_span(1, trace_id=0)]),
    "line 1: not OTLP JSON: endTimeUnixNano": request_of([raw_span(1) | {"endTimeUnixNano": "soon"}]),
    "line 1: not OTLP JSON: resourceSpans": b'{"resourceSpans": "none"}',
    "write resourceSpans, not resource_spans": b'{"resource_spans": []}',
    "line 1: it is neither JSON nor protobuf": b"name,value\n",
    "neither protobuf nor valid UTF-8. Save JSON as UTF-8": b'{"\xe9": 1}',
    "line 1: this JSON (with the keys 'spans') is in no format": b'{"spans": []}',
    "this is a journal": b'{"timestamp": "2030-01-01T00:00:00Z", "event": "loop_start", "loopId": "a"}',
    "the gzip data is cut short": gzip.compress(GOOD)[:-12],
    "the gzip data is damaged": gzip.compress(GOOD)[:-8] + bytes(8),
    "packed with zip": b"PK\x03\x04...",
    "Turn off the file exporter's compression": b"\0\0\0\x09\x28\xb5\x2f\xfd.....",
    "byte 4: the protobuf message is cut short by 98 bytes": b"\x0a\x02\x12\x00\x0a\x64\x12\x00",
    "byte 0: not OTLP protobuf of traces": b"\0\0\0\x03\x0a\x7f\x00",
    "trace_id has 1 bytes, and must have 16": b"\x0a\x07\x12\x05\x12\x03\x0a\x01\x01",
    "spans[0]: it is nested too deeply": nested(31),
    "line 1: it is nested too deeply": b"[" * 1_000_000,
    "it is neither JSON nor protobuf": bytes(1000),
    "There are no spans in": b"",
}


@pytest.mark.parametrize(("message", "data"), BROKEN.items(), ids=list(BROKEN))
def test_a_broken_file_gets_its_name_the_position_and_the_cause(tmp_path, message, data):
    (path := tmp_path / "broken.bin").write_bytes(data)
    result = command("replay", "--json", path)
    assert (result.exit_code, result.stdout) == (2, "")
    assert str(path) in result.stderr
    assert message in result.stderr


@pytest.mark.parametrize("index", [0, 2, 4])
@pytest.mark.parametrize("keys", [["startTimeUnixNano"], ["startTimeUnixNano", "endTimeUnixNano"]])
@pytest.mark.parametrize("root_id", [9, 8])
def test_a_null_time_is_not_the_year_1970(tmp_path, index, keys, root_id):
    spans = [*(raw_span(n, 9, n * 10**9, error_signal=9 - n) for n in range(1, 5)), raw_span(root_id, 7, 0, 5 * 10**9)]
    spans[-1] |= {"parentSpanId": ""} if root_id == 9 else {}
    spans[index] |= dict.fromkeys(keys)
    (policy := tmp_path / "policy.toml").write_text("[budget]\nmax_seconds = 60\n")
    result = command("replay", "--json", "--policy", policy, "-", stdin=request_of(spans))
    (loop,) = json_of(result)[0]["loops"]
    assert (loop["action"], [each["value"] for each in loop["timeline"]]) == ("continue", [8, 7, 6, 5])
    assert all(0 <= each["seconds"] <= 5 for each in loop["timeline"])
    assert "has spans without times (1)" in result.stderr


def test_a_path_that_is_no_file_is_named(tmp_path):
    assert "missing: cannot read the file" in command("replay", tmp_path / "missing").stderr
    assert "it is a directory" in command("replay", tmp_path).stderr


def test_a_value_may_be_nested_up_to_the_limit_in_both_encodings():
    (span,) = spans_from_json(nested(30))
    assert spans_from_protobuf(nested_protobuf(30))[0].attributes == span.attributes
    for depth in (31, 60):
        with pytest.raises(RecordingError, match="nested"):
            spans_from_protobuf(nested_protobuf(depth))


@pytest.mark.parametrize("write", [json_lines, length_prefixed])
def test_a_torn_last_record_is_skipped_with_a_warning(rig, write):
    rig.run_errors([3, 2], name="é")
    *whole, last = finished(rig)
    record = write([last]).replace(rb"\u00e9", "é".encode()).removesuffix(b"\n")
    for length in range(1, len(record)):
        warnings = []
        assert len(spans_of(write(whole) + record[:length], warnings.append)) == 2
        assert "cut short, and was skipped" in warnings[0]
    result = command("replay", "--json", "-", stdin=write(whole) + record[:-5])
    assert (json_of(result)[0]["iterations"], "was skipped" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    "name", ["json lines", "indented, after a blank line", "utf-16", "byte order marks", "console"]
)
def test_where_a_read_ends_changes_nothing(rig, monkeypatch, name):
    run_stuck_agent(rig, steps=2)
    data = FORMATS[name](finished(rig))
    wanted = [span.to_json() for span in spans_of(data)]
    for size in (1, 7, 1000):
        monkeypatch.setattr(json_stream, "CHUNK_BYTES", size)
        assert [span.to_json() for span in spans_of(data)] == wanted


def test_the_size_limits_are_for_one_document_and_not_for_the_file(monkeypatch):
    monkeypatch.setattr(errors, "MAX_PART_BYTES", 1 << 20)
    assert len(spans_of((GOOD + b" " * 100_000 + b"\n") * 40)) == 40
    assert "larger than the limit of 1 MiB" in command("replay", "-", stdin=gzip.compress(b"[" + b" " * 2**23)).stderr
    monkeypatch.setattr(json_stream, "MAX_JSON_BRACKETS", 99)
    assert "limit of 99 objects and lists" in command("replay", "-", stdin=b"{}" * 100).stderr


def test_gunzip_allows_exactly_its_limit():
    assert gunzip(gzip.compress(b"12345"), 5) == b"12345"
    with pytest.raises(TooLargeError):
        gunzip(gzip.compress(b"123") * 2, 5)


@needs_shared_data
def test_captures_of_real_frameworks_replay_the_same_when_shuffled():
    for path in sorted((SHARED_DATA / "captures").glob("*-stuck.json.gz")):
        request = json.loads(gzip.decompress(path.read_bytes()))
        for group in request["resourceSpans"]:
            for scoped in group["scopeSpans"]:
                random.Random(0).shuffle(scoped["spans"])
        assert replayed(as_json(request)) == json_of(command("replay", "--json", path)), path.name


@needs_shared_data
def test_a_real_jaeger_download_is_healthy_and_private_formats_are_refused():
    for path in (SHARED_DATA / "otel_traces").iterdir():
        result = command("replay", "--json", path)
        if path.name.startswith("agentevals"):
            assert all(trace["action"] == "continue" and trace["input_tokens"] for trace in json_of(result))
        else:
            assert (result.exit_code, "is in no format that is known" in result.stderr) == (2, True)
