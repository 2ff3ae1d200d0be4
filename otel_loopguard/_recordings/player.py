"""Plays recorded spans through the tracker that live spans go through."""

from __future__ import annotations

from opentelemetry.context import Context

from .._loops.store import Recorder
from .._sources.tracker import Tracker
from .nodes import SpanNode
from .ordering import RecordedTrace
from .orphans import PlaceholderSpan
from .span import RecordedSpan

_NO_CONTEXT = Context()


class Player:
    """Give it spans in the order of their positions. Each is started when it, or the first span in it, ends."""

    def __init__(self, recorder: Recorder) -> None:
        self.tracker = Tracker(recorder)
        self._open: dict[int, dict[int, RecordedSpan]] = {}
        """By trace id and span id. The tracker holds them weakly."""

    def play(self, trace: RecordedTrace, node: SpanNode) -> None:
        self.tracker.recorder.policy = trace.policy
        opened = self._open.setdefault(trace.id, {})
        if node.span.span_id not in opened:
            self._start(trace, node, opened)
        span = opened.pop(node.span.span_id)
        self.tracker.end(node.span if isinstance(span, PlaceholderSpan) else span)
        self.tracker.spans.spans.pop((trace.id, span.span_id), None)
        if not opened:
            del self._open[trace.id]

    def awaits_spans(self, trace_id: int) -> bool:
        return trace_id in self._open

    def abandon(self, trace_id: int) -> None:
        """End the loops of the placeholders, when no more spans will come."""
        for span_id in reversed(self._open.get(trace_id, {})):
            if known := self.tracker.spans.spans.pop((trace_id, span_id), None):
                self.tracker.abandon(known)
        self._open.pop(trace_id, None)

    def _start(self, trace: RecordedTrace, node: SpanNode, opened: dict[int, RecordedSpan]) -> None:
        waiting, parent_id = [node.span], 0
        for span in trace.around(node):
            if span.span_id in opened:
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
            opened[span.span_id], parent_id = started, span.span_id
            self.tracker.start(started, _NO_CONTEXT)
