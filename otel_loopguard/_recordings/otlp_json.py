"""OTLP JSON as spans, and Tempo's JSON, which is the same under older names."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import Status

from .._sources.values import to_text
from .errors import RecordingError
from .json_fields import (
    Object,
    bytes_in,
    decode_at,
    float_in,
    id_in,
    integer_in,
    line_at,
    object_in,
    objects_in,
    read_each,
    text_in,
    wrong_type,
)
from .span import MAX_VALUE_DEPTH, TOO_DEEP, RecordedSpan, make_resource, make_status, says_parent_is_remote

GROUP_KEYS = ("resourceSpans", "batches")
_SCOPE_KEYS = ("scopeSpans", "instrumentationLibrarySpans")
_STATUS_CODES = {"STATUS_CODE_UNSET": 0, "STATUS_CODE_OK": 1, "STATUS_CODE_ERROR": 2}


def spans_from_json(body: bytes) -> list[RecordedSpan]:
    """The spans of one `ExportTraceServiceRequest`. Raises `RecordingError`, and nothing else."""
    try:
        text = body.decode("utf-8-sig").strip()
    except UnicodeDecodeError as error:
        raise RecordingError(f"byte {error.start} is not valid UTF-8") from None
    request, end = decode_at(text, 0)
    if end < len(text):
        raise RecordingError("not valid JSON: more follows the request").at(line_at(text, end))
    if type(request) is not dict:
        raise wrong_type("the request", "an object", request)
    return list(iterate_otlp(request))


def iterate_otlp(request: Object) -> Iterator[RecordedSpan]:
    if "resource_spans" in request:
        raise RecordingError("OTLP JSON has its keys in lowerCamelCase: write resourceSpans, not resource_spans")
    for key in GROUP_KEYS:
        yield from read_each(request, key, _read_group)


def _read_group(group: Object) -> Iterator[RecordedSpan]:
    resource = make_resource(_attributes(object_in(group, "resource")))

    def read_scoped(scoped: Object) -> Iterator[RecordedSpan]:
        library = object_in(scoped, "scope") or object_in(scoped, "instrumentationLibrary")
        scope = InstrumentationScope(text_in(library, "name"), text_in(library, "version") or None)
        return read_each(scoped, "spans", lambda span: (_read_span(span, scope, resource),))

    for key in _SCOPE_KEYS:
        yield from read_each(group, key, read_scoped)


def _read_span(span: Object, scope: InstrumentationScope, resource: Resource) -> RecordedSpan:
    return RecordedSpan(
        text_in(span, "name"),
        id_in(span, "traceId", 16),
        id_in(span, "spanId", 8),
        id_in(span, "parentSpanId", 8),
        integer_in(span, "startTimeUnixNano"),
        integer_in(span, "endTimeUnixNano"),
        attributes=_attributes(span),
        events=tuple(
            Event(text_in(event, "name"), _attributes(event), integer_in(event, "timeUnixNano"))
            for event in objects_in(span, "events")
        ),
        status=_status(object_in(span, "status")),
        scope=scope,
        resource=resource,
        dropped_attributes=integer_in(span, "droppedAttributesCount"),
        has_remote_parent=says_parent_is_remote(integer_in(span, "flags")),
    )


def _status(status: Object) -> Status:
    code = status.get("code")
    number = _STATUS_CODES[code] if type(code) is str and code in _STATUS_CODES else integer_in(status, "code")
    return make_status(number, text_in(status, "message"))


def _attributes(parent: Object, key: str = "attributes", depth: int = 0) -> dict[str, Any]:
    attributes = {}
    for pair in objects_in(parent, key):
        name = text_in(pair, "key")
        try:
            attributes[name] = _value(object_in(pair, "value"), depth)
        except RecordingError as error:
            raise (error if depth else error.at(f"attribute {name[:80]!r}")) from None
    return attributes


def _value(value: Object, depth: int) -> Any:
    if depth > MAX_VALUE_DEPTH:
        raise RecordingError(TOO_DEEP)
    if value.get("stringValue") is not None:
        # Grafana's download has a map under this key, and any float without a fraction under the next.
        return to_text(value["stringValue"]) if type(value["stringValue"]) is dict else text_in(value, "stringValue")
    if value.get("intValue") is not None:
        return value["intValue"] if type(value["intValue"]) is float else integer_in(value, "intValue", -(2**63))
    if value.get("doubleValue") is not None:
        return float_in(value, "doubleValue")
    if (flag := value.get("boolValue")) is not None:
        if type(flag) is not bool:
            raise wrong_type("boolValue", "true or false", flag)
        return flag
    if value.get("arrayValue") is not None:
        return tuple(_value(each, depth + 1) for each in objects_in(object_in(value, "arrayValue"), "values"))
    if value.get("kvlistValue") is not None:
        return _attributes(object_in(value, "kvlistValue"), "values", depth + 1)
    return None if value.get("bytesValue") is None else bytes_in(value, "bytesValue")
