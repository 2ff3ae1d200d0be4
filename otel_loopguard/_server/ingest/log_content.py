"""Content that comes as log events. Logs and spans are batched apart, so either may come first."""

from collections import OrderedDict

from ..._sources.recordings.otlp_logs import LogEvent
from ..._sources.recordings.span import RecordedSpan
from ..._sources.spans.log_events import add_content
from ..._sources.values import Attributes

# What CPython spends besides the text itself.
_EVENT_BYTES = 1000


class LogContent:
    """Keeps the latest, also once its span has come, as more of the span's events may follow."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._by_span: OrderedDict[tuple[int, int], tuple[Attributes, set[object], int]] = OrderedDict()
        self._total_bytes = 0

    def add(self, event: LogEvent) -> None:
        key = event.trace_id, event.span_id
        found, seen, size = self._by_span.pop(key, ({}, set(), 0))
        text = repr(event)
        name = hash(text)
        if name not in seen:  # an exporter sends a batch again when it misses the reply
            seen.add(name)
            add_content(found, event.name, event.attributes, event.body)
            added = _EVENT_BYTES + len(text)
            size, self._total_bytes = size + added, self._total_bytes + added
        self._by_span[key] = found, seen, size
        while self._total_bytes > self._max_bytes:
            self._total_bytes -= self._by_span.popitem(last=False)[1][2]

    def added_to(self, span: RecordedSpan) -> RecordedSpan:
        entry = self._by_span.get((span.trace_id, span.span_id))
        return span if entry is None else span.copy(attributes=span.values | entry[0])
