"""Plays recorded spans through the tracker that live spans go through."""

from collections.abc import Iterable

from opentelemetry.context import Context

from ..spans.open_spans import OpenTrace
from ..spans.tracker import Tracker
from .nodes import SpanNode
from .ordering import RecordedTrace
from .orphans import PlaceholderSpan
from .span import RecordedSpan

NO_CONTEXT = Context()


class Player:
    """Give it a trace's spans in the order of their positions. Each is started when it, or the first in it, ends."""

    def __init__(self, tracker: Tracker, trace: RecordedTrace) -> None:
        self.tracker, self.trace = tracker, trace
        self._open: dict[int, RecordedSpan] = {}
        """By span id. The tracker holds them weakly."""

    def play(self, node: SpanNode) -> None:
        self._open_around(node, self.trace.around(node))
        started = self._open[node.span.span_id]
        self._end(node.span if isinstance(started, PlaceholderSpan) else started)

    def abandon(self) -> None:
        """End the loops of the placeholders, when no more spans will come."""
        for span_id in reversed(self._open):
            if known := self.tracker.spans.spans.pop((self.trace.id, span_id), None):
                self.tracker.abandon(known)
        self._open.clear()

    def _open_around(self, node: SpanNode, around: Iterable[RecordedSpan], outermost_id: int = 0) -> None:
        """`around` has the innermost first. The last goes under `outermost_id`, which the tracker must have."""
        if node.span.span_id in self._open:
            return
        waiting, parent_id = [node.span], outermost_id
        for span in around:
            if span.span_id in self._open:
                parent_id = span.span_id
                break
            waiting.append(span)
        first_ns = min((span.start_ns for span in waiting if span.has_start), default=node.span.start_ns)
        for span in reversed(waiting):
            stays_remote = not parent_id and span.has_remote_parent
            is_in_place = span.has_start and (span.parent_id == parent_id or stays_remote)
            started = (
                span if is_in_place else span.copy(parent_id=None if stays_remote else parent_id, start_ns=first_ns)
            )
            self._open[span.span_id], parent_id = started, span.span_id
            self._start(started)

    def _start(self, span: RecordedSpan) -> None:
        # The tracker takes the root of a trace that it does not have for a new run, and forgets the trace's tree.
        if self.trace.id not in self.tracker.spans.traces:
            self.tracker.spans.traces[self.trace.id] = OpenTrace(self.trace.id)
        self.tracker.start(span, NO_CONTEXT)

    def _end(self, span: RecordedSpan) -> None:
        self.tracker.end(span)
        self.tracker.spans.spans.pop((self.trace.id, span.span_id), None)
        del self._open[span.span_id]
