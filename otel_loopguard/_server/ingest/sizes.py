"""Estimates of the memory that a span takes."""

from __future__ import annotations

from ..._recordings.span import RecordedSpan

# What CPython spends besides the text itself.
_SPAN_BYTES, _VALUE_BYTES = 1500, 120


def size_of_span(span: RecordedSpan) -> int:
    size = _SPAN_BYTES + len(span.name) + len(span.status.description or "") + size_of_value(span.values)
    return size + sum(size_of_value(dict(event.attributes or {})) for event in span.events)


def size_of_value(value: object) -> int:
    if isinstance(value, str | bytes):
        return _VALUE_BYTES + len(value)
    if isinstance(value, dict):
        return _VALUE_BYTES + sum(map(len, value)) + sum(map(size_of_value, value.values()))
    return _VALUE_BYTES + (sum(map(size_of_value, value)) if isinstance(value, tuple | list) else 0)
