"""Jaeger's JSON download as spans."""

from collections.abc import Iterator
from typing import Any

from opentelemetry.sdk.trace import Event

from ..._core import names
from ..values import parse_json, to_text
from .json_fields import Object, id_in, integer_in, objects_in, read_each, text_in
from .span import RecordedSpan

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
        error=_error(tags),
        scope=to_text(tags.get("otel.scope.name") or tags.get("otel.library.name")) or "",
        dropped_attributes=integer_in(tags, "otel.dropped_attributes_count"),
        kind=str(tags.get("span.kind")).upper(),
    )


def _parent_id(span: Object, trace_id: int) -> int:
    """FOLLOWS_FROM is what OpenTelemetry calls a link."""
    for reference in objects_in(span, "references"):
        if reference.get("refType") == "CHILD_OF" and id_in(reference, "traceID", 16) in (0, trace_id):
            return id_in(reference, "spanID", 8)
    return id_in(span, "parentSpanID", 8)


def _tags(parent: Object, key: str) -> dict[str, Any]:
    tags = {text_in(tag, "key"): tag.get("value") for tag in objects_in(parent, key)}
    return {name: to_text(value) if isinstance(value, list | dict) else value for name, value in tags.items()}


def _event(log: Object) -> Event:
    fields = _tags(log, "fields")
    return Event(to_text(fields.pop("event", None)) or "", fields, integer_in(log, "timestamp") * _MICROSECOND)


def _error(tags: dict[str, Any]) -> str | None:
    message, mark = to_text(tags.get("otel.status_description")), tags.get("error")
    if mark is True or mark == "true":
        return message or ""
    # A span that came by way of Zipkin has its message in place of `true`.
    return (message or to_text(mark) or "") if tags.get("otel.status_code") == "ERROR" else None
