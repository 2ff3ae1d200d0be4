"""Content that comes as log events. Logs and spans are batched apart, so either may come first."""

from __future__ import annotations

from collections import OrderedDict

from ..._recordings.otlp_logs import LogEvent
from ..._recordings.span import RecordedSpan
from ..._sources.log_events import add_content
from ..._sources.values import Attributes
from .sizes import size_of_value

MAX_WAITING_BYTES = 64 * 2**20


class LogContent:
    """Keeps the latest, also once its span has come, as more of the span's events may follow."""

    def __init__(self) -> None:
        self._by_span: OrderedDict[tuple[int, int], tuple[Attributes, set[object], int]] = OrderedDict()
        self._total_bytes = 0

    def add(self, event: LogEvent) -> None:
        key = event.trace_id, event.span_id
        found, seen, size = self._by_span.pop(key, ({}, set(), 0))
        name = hash(repr(event))
        if name not in seen:  # an exporter sends a batch again when it misses the reply
            seen.add(name)
            add_content(found, event.name, event.attributes, event.body)
            added = size_of_value(event.attributes) + size_of_value(event.body)
            size, self._total_bytes = size + added, self._total_bytes + added
        self._by_span[key] = found, seen, size
        while self._total_bytes > MAX_WAITING_BYTES:
            self._total_bytes -= self._by_span.popitem(last=False)[1][2]

    def added_to(self, span: RecordedSpan) -> RecordedSpan:
        entry = self._by_span.get((span.trace_id, span.span_id))
        return span if entry is None else span.copy(attributes=span.values | entry[0])
