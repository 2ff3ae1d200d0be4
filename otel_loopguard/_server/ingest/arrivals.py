"""A received span, cut down to what the guard needs."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from ..._recordings.span import RecordedSpan
from ..._registry.records import Marks
from ..._replay.player import is_decision_span
from ..._sources.reading import RELEVANT_KEYS, Reading, attributes_of, read_span

_EVENTS_READ = ("gen_ai.", "exception")
_MAX_PLAIN_NAME = 200
# What CPython spends besides the text itself.
_SPAN_BYTES = 1200
_VALUE_BYTES = 120


@dataclass(slots=True)
class Arrival:
    span: RecordedSpan
    attribute_count: int
    """As it was sent. Of two reports of one span, the fuller counts."""
    size_bytes: int
    is_telling: bool = False
    """False for a span that matters only as a link between others."""
    is_iteration: bool = False
    is_call: bool = False
    marks: Marks | None = None

    @property
    def loop_id(self) -> str | None:
        return self.marks.loop_id if self.marks else None


def by_trace(spans: Iterable[RecordedSpan]) -> dict[int, list[Arrival]]:
    traces: dict[int, list[Arrival]] = {}
    for span in spans:
        if not is_decision_span(span):
            traces.setdefault(span.trace_id, []).append(_arrival(span))
    return traces


def _arrival(span: RecordedSpan) -> Arrival:
    attributes, reading, is_telling = attributes_of(span), Reading(), False
    if not RELEVANT_KEYS.isdisjoint(attributes):
        try:
            read_span(span, attributes, None, reading)
        except Exception:
            is_telling = True  # the tracker reads it again, and reports the fault
    is_call = reading.model is not None or bool(reading.tools)
    is_telling |= is_call or reading.is_iteration or reading.marks is not None or reading.turn is not None
    events = tuple(event for event in span.events if event.name.startswith(_EVENTS_READ)) if is_telling else ()
    reduced = RecordedSpan(
        span.name if is_telling else span.name[:_MAX_PLAIN_NAME],
        span.trace_id,
        span.span_id,
        span.parent_id,
        span.start_ns,
        span.end_ns,
        attributes=attributes if is_telling else None,
        events=events,
        status=span.status,
        scope=span.instrumentation_scope if is_telling else None,
        dropped_attributes=span.dropped_attributes,
        has_remote_parent=has_remote_parent(span),
    )
    size = _SPAN_BYTES + len(reduced.name) + len(span.status.description or "")
    if is_telling:
        size += _size_of(attributes) + sum(_size_of(dict(event.attributes or {})) for event in events)
    return Arrival(reduced, len(attributes), size, is_telling, reading.is_iteration, is_call, reading.marks)


def has_remote_parent(span: RecordedSpan) -> bool:
    return span.parent is not None and span.parent.is_remote


def _size_of(value: object) -> int:
    if isinstance(value, str | bytes):
        return _VALUE_BYTES + len(value)
    if isinstance(value, dict):
        return _VALUE_BYTES + sum(map(len, value)) + sum(map(_size_of, value.values()))
    return _VALUE_BYTES + (sum(map(_size_of, value)) if isinstance(value, tuple) else 0)
