"""OTLP protobuf as spans."""

from collections.abc import Iterable, Iterator
from typing import Any

from google.protobuf.message import DecodeError
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status, TracesData
from opentelemetry.sdk.trace import Event

from .errors import MAX_VALUE_DEPTH, TOO_DEEP, RecordingError
from .span import RecordedSpan

_KNOWS_IF_REMOTE, _IS_REMOTE = 0x100, 0x200  # in a span's flags, of its parent
_KINDS = {number: name.removeprefix("SPAN_KIND_") for name, number in Span.SpanKind.items()}


def spans_from_protobuf(body: bytes) -> list[RecordedSpan]:
    """The spans of one `ExportTraceServiceRequest`. Raises `RecordingError`, and nothing else."""
    try:
        message = TracesData.FromString(body)  # the same on the wire as the request
    except (DecodeError, RecursionError, UnicodeDecodeError):
        raise RecordingError(
            f"not OTLP protobuf of traces: it is cut short, damaged, or nested over {MAX_VALUE_DEPTH} levels deep"
        ) from None
    return list(iterate_message(message))


def iterate_message(message: TracesData) -> Iterator[RecordedSpan]:
    for group_index, group in enumerate(message.resource_spans):
        for scope_index, scoped in enumerate(group.scope_spans):
            for index, span in enumerate(scoped.spans):
                try:
                    yield _read_span(span, scoped.scope.name)
                except RecordingError as error:
                    raise error.at(f"resource_spans[{group_index}].scope_spans[{scope_index}].spans[{index}]") from None


def _read_span(span: Span, scope: str) -> RecordedSpan:
    return RecordedSpan(
        span.name,
        read_id(span.trace_id, 16, "trace_id"),
        read_id(span.span_id, 8, "span_id"),
        read_id(span.parent_span_id, 8, "parent_span_id"),
        span.start_time_unix_nano,
        span.end_time_unix_nano,
        attributes=read_attributes(span.attributes),
        events=tuple(Event(each.name, read_attributes(each.attributes), each.time_unix_nano) for each in span.events),
        error=span.status.message if span.status.code == Status.STATUS_CODE_ERROR else None,
        kind=_KINDS.get(span.kind, ""),
        scope=scope,
        dropped_attributes=span.dropped_attributes_count,
        has_remote_parent=bool(span.flags & _IS_REMOTE) if span.flags & _KNOWS_IF_REMOTE else None,
    )


def read_id(raw: bytes, size: int, field: str) -> int:
    if raw and len(raw) != size:
        raise RecordingError(f"{field} has {len(raw)} bytes, and must have {size}")
    return int.from_bytes(raw, "big")


def read_attributes(pairs: Iterable[KeyValue], depth: int = 0) -> dict[str, Any]:
    return {pair.key: read_value(pair.value, depth) for pair in pairs}


def read_value(value: AnyValue, depth: int) -> Any:
    if depth > MAX_VALUE_DEPTH:
        raise RecordingError(TOO_DEEP)
    kind = value.WhichOneof("value")
    if kind == "array_value":
        return tuple(read_value(each, depth + 1) for each in value.array_value.values)
    if kind == "kvlist_value":
        return read_attributes(value.kvlist_value.values, depth + 1)
    return None if kind is None else getattr(value, kind)
