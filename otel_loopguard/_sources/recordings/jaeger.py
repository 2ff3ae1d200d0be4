"""Jaeger's JSON download as spans."""

from collections.abc import Iterator
from typing import Any

from opentelemetry.sdk.trace import Event
from opentelemetry.trace import Status, StatusCode

from ..._core import names
from ..values import parse_json, to_text
from .json_fields import Object, id_in, integer_in, objects_in, read_each, text_in
from .span import RecordedSpan, make_status

_MICROSECOND = 1000
# Jaeger has no lists, and keeps them as JSON text. The guard reads these as lists.
_LIST_KEYS = (names.ERROR_SIGNAL, names.SCORE, "gen_ai.response.finish_reasons")


def iterate_jaeger_trace(trace: Object) -> Iterator[RecordedSpan]:
    return read_each(trace, "spans", lambda span: (_read_span(span),))


def _read_span(span: Object) -> RecordedSpan:
    trace_id, start_ns = id_in(span, "traceID", 16), integer_in(span, "startTime") * _MICROSECOND
    tags = _tags(span, "tags")
    for key in _LIST_KEYS:
        if isinstance(items := parse_json(tags.get(key)), list):
            tags[key] = tuple(items)
    return RecordedSpan(
        text_in(span, "operationName"),
        trace_id,
        id_in(span, "spanID", 8),
        _parent_id(span, trace_id),
        start_ns,
        start_ns and start_ns + integer_in(span, "duration") * _MICROSECOND,
        attributes=tags,
        events=tuple(_event(log) for log in objects_in(span, "logs")),
        status=_status(tags),
        scope=(to_text(tags.get("otel.scope.name") or tags.get("otel.library.name")) or "", ""),
        dropped_attributes=integer_in(tags, "otel.dropped_attributes_count"),
        has_remote_parent=tags.get("span.kind") in ("server", "consumer"),
    )


def _parent_id(span: Object, trace_id: int) -> int:
    """FOLLOWS_FROM is what OpenTelemetry calls a link."""
    for reference in objects_in(span, "references"):
        if reference.get("refType") == "CHILD_OF" and id_in(reference, "traceID", 16) in (0, trace_id):
            return id_in(reference, "spanID", 8)
    return id_in(span, "parentSpanID", 8)


def _tags(parent: Object, key: str) -> dict[str, Any]:
    return {text_in(tag, "key"): _value(tag.get("value")) for tag in objects_in(parent, key)}


def _value(value: object) -> object:
    return to_text(value) if isinstance(value, list | dict) else value


def _event(log: Object) -> Event:
    fields = _tags(log, "fields")
    return Event(to_text(fields.pop("event", None)) or "", fields, integer_in(log, "timestamp") * _MICROSECOND)


def _status(tags: dict[str, Any]) -> Status:
    # A span that came by way of Zipkin has its message in place of `true`.
    error = tags.get("error")
    is_error = tags.get("otel.status_code") == "ERROR" or error is True or error == "true"
    message = tags.get("otel.status_description") or (None if error is True or error == "true" else error)
    return make_status((StatusCode.ERROR if is_error else StatusCode.UNSET).value, to_text(message) or "")
