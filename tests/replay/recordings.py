"""Writes the SDK's spans in each format that replay reads, and runs the commands on them."""

import base64
import io
import json
import struct
from contextlib import contextmanager
from datetime import datetime, timezone

from google.protobuf.json_format import MessageToDict
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.trace import StatusCode, use_span
from typer.testing import CliRunner

from otel_loopguard._commands.app import app
from otel_loopguard._sources.recordings.files import Input, iterate_spans

T0 = 1_800_000_000 * 10**9


def protobuf(spans):
    return encode_spans(spans).SerializeToString()


def length_prefixed(spans):
    return b"".join(struct.pack(">I", len(body)) + body for body in (protobuf([span]) for span in spans))


def otlp(spans):
    request = MessageToDict(encode_spans(spans), use_integers_for_enums=True)
    for span in spans_in(request):
        for key in span.keys() & {"traceId", "spanId", "parentSpanId"}:
            span[key] = base64.b64decode(span[key]).hex()
    return request


def spans_in(request):
    return [span for group in request["resourceSpans"] for scoped in group["scopeSpans"] for span in scoped["spans"]]


def tempo(spans):
    """With base64 ids, enums by name, and the keys from before OTLP 1.0."""
    return {
        "batches": [
            {
                "resource": group["resource"],
                "instrumentationLibrarySpans": [
                    {"instrumentationLibrary": scoped["scope"], "spans": scoped["spans"]}
                    for scoped in group["scopeSpans"]
                ],
            }
            for group in MessageToDict(encode_spans(spans))["resourceSpans"]
        ]
    }


def jaeger(spans):
    def tags(values):
        return [
            {"key": key, "value": json.dumps(value) if isinstance(value, tuple) else value}
            for key, value in values.items()
        ]

    traces = {}
    for span in spans:
        trace_id = f"{span.context.trace_id:x}"
        extra = {"otel.scope.name": span.instrumentation_scope.name, "span.kind": span.kind.name.lower()}
        if span.status.status_code is StatusCode.ERROR:
            extra |= {"error": True, "otel.status_description": span.status.description}
        parent = span.parent and {"refType": "CHILD_OF", "traceID": trace_id, "spanID": f"{span.parent.span_id:x}"}
        traces.setdefault(trace_id, []).append(
            {
                "traceID": trace_id,
                "spanID": f"{span.context.span_id:x}",
                "operationName": span.name,
                "references": [parent] if parent else [],
                "startTime": span.start_time // 1000,
                "duration": (span.end_time - span.start_time) // 1000,
                "tags": tags({**span.attributes, **extra}),
                "logs": [
                    {"timestamp": event.timestamp // 1000, "fields": tags({"event": event.name, **event.attributes})}
                    for event in span.events
                ],
            }
        )
    return {"data": [{"traceID": trace_id, "spans": each} for trace_id, each in traces.items()], "errors": None}


def console(spans):
    return "".join(span.to_json() + "\n" for span in spans).encode()


def langfuse(spans, is_version_4=False):
    """A download for each trace. Values are JSON text, and what has no field is in the metadata."""

    def time(time_ns):
        return datetime.fromtimestamp(time_ns // 1000 / 1e6, timezone.utc).isoformat().replace("+00:00", "Z")

    def observation(span):
        values = span.attributes
        kind = {"chat": "GENERATION", "execute_tool": "TOOL", "invoke_agent": "AGENT"}
        sent = values.get("gen_ai.input.messages") or values.get("gen_ai.tool.call.arguments")
        got = values.get("gen_ai.output.messages") or values.get("gen_ai.tool.call.result")
        kept = {key: value for key, value in values.items() if "loopguard" in key}
        flat = {f"attributes.{key}": each if isinstance(each, str) else json.dumps(each) for key, each in kept.items()}
        return {
            "id": f"{span.context.span_id:016x}",
            "traceId": f"{span.context.trace_id:032x}",
            "parentObservationId": span.parent and f"{span.parent.span_id:016x}",
            "type": kind.get(values.get("gen_ai.operation.name"), "SPAN"),
            "name": values.get("gen_ai.tool.name", span.name),
            "startTime": time(span.start_time),
            "endTime": time(span.end_time),
            "level": "DEFAULT" if span.status.is_ok else "ERROR",
            "input": sent and json.dumps(sent),
            "output": got and json.dumps(got),
            "usageDetails": {key: values.get(f"gen_ai.usage.{key}_tokens", 0) for key in ("input", "output")},
            "metadata": flat if is_version_4 else json.dumps({"attributes": kept}),
        }

    traces = {}
    for each in map(observation, spans):
        traces.setdefault(each["traceId"], []).append(each)
    return [{"trace": {"id": key, "observations": each}, "observations": each} for key, each in traces.items()]


def as_json(value, **options):
    return json.dumps(value, **options).encode()


def json_lines(spans):
    return b"".join(as_json(otlp([span])) + b"\n" for span in spans)


def raw_span(span_id, parent_id=0, start=0, end=None, trace_id=1, name="span", **attributes):
    """For recordings that no SDK would make on request. Attributes are ours, without `loopguard.`."""
    kinds = {str: "stringValue", int: "intValue", float: "doubleValue"}
    return {
        "traceId": f"{trace_id:032x}",
        "spanId": f"{span_id:016x}",
        "parentSpanId": f"{parent_id:016x}" if parent_id else "",
        "name": name,
        "startTimeUnixNano": str(T0 + start),
        "endTimeUnixNano": str(T0 + (start if end is None else end)),
        "attributes": [
            {"key": f"loopguard.{key.removeprefix('loop_')}", "value": {kinds[type(value)]: value}}
            for key, value in attributes.items()
        ],
    }


def request_of(raw_spans):
    return as_json({"resourceSpans": [{"scopeSpans": [{"spans": list(raw_spans)}]}]})


def spans_of(data, warn=print):
    return list(iterate_spans(Input(io.BytesIO(data)), warn))


def command(*arguments, stdin=None):
    return CliRunner().invoke(app, [str(each) for each in arguments], input=stdin, catch_exceptions=False)


def json_of(result):
    assert result.exit_code == 0, result.output
    return [json.loads(line) for line in result.stdout.splitlines()]


def replayed(data, *options):
    return json_of(command("replay", "--json", *options, "-", stdin=data))


def finished(rig):
    return list(rig.exporter.get_finished_spans())


@contextmanager
def on_the_clock(rig, name, attributes):
    """An enclosing span whose times agree with those of the rig's calls."""
    span = rig.tracer.start_span(name, attributes=attributes, start_time=rig.clock)
    with use_span(span):
        yield span
    rig.clock += 1000
    span.end(rig.clock)


def run_stuck_agent(rig, steps=8):
    with rig.agent():
        for _ in range(steps):
            rig.step("search", {"query": "secret"}, "private words")
