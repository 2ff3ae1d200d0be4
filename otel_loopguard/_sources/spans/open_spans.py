"""What is remembered of each span: its place in its trace. It is remembered for as long as the host keeps the span."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Protocol
from weakref import ref

from msgspec import Struct
from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import SpanContext, get_current_span

from ..._core import names
from ..._core.loops.reference import Address, LoopRef
from ..._core.loops.store import Recorder
from ..._core.steps import Usage
from ..values import Attributes
from .marks import NO_MARKS, Marks, Report
from .reading import IDENTITY_KEYS, attributes_of, read_identity, read_outline


class Owner(Protocol):
    """The tracker whose settings and outputs apply to a span."""

    recorder: Recorder
    is_configured: bool

    def judge(self, span: OpenSpan, ended: ReadableSpan, attributes: Attributes) -> None: ...

    def open_loop(self, span: OpenSpan) -> None: ...

    def abandon(self, span: OpenSpan) -> None: ...


class OpenTrace:
    """What the spans of one trace share, while any is open."""

    __slots__ = (
        "first_hand",
        "has_identity",
        "id",
        "last_call_loop",
        "last_tool_ns",
        "recent_calls",
        "requests",
        "roots",
    )

    def __init__(self, trace_id: int) -> None:
        self.id = trace_id
        self.roots: dict[int, OpenSpan] = {}
        """The open spans that have no parent in this process."""
        self.recent_calls: list[Any] = []
        self.requests: dict[Address, Any] = {}
        """For each loop, its last model call."""
        self.first_hand: tuple[Any, ...] = ()
        """The latest calls that were reported with no span."""
        self.last_call_loop: LoopRef | None = None
        self.last_tool_ns = 0
        self.has_identity = False

    @property
    def root(self) -> OpenSpan | None:
        return next(iter(self.roots.copy().values()), None)


class OpenSpan(Struct, eq=False):
    table: SpanTable
    key: tuple[int, int]
    id: int
    parent: OpenSpan | None
    trace: OpenTrace
    baggage: Any
    owner: Owner
    span: Callable[[], ReadableSpan | None] = lambda: None
    """A weak reference."""
    is_ended: bool = False
    contains: int = 0
    """What has ended inside it, as the bits in `duplicates`."""
    usage: Usage | None = None
    """What it has used, with the spans that have ended inside it."""
    report: Report | None = None
    loop: LoopRef | None = None
    """The loop that the span is, once a tree has been told of it."""
    trace_loop: LoopRef | None = None
    """Of a root span: its trace as a loop."""
    marks: Marks = NO_MARKS
    """As they were last read."""
    identity: tuple[str | None, str | None] | None = None
    """The user and the conversation that its own attributes name."""
    written: Attributes | None = None
    """All that was written to a span that may reach the attribute limit."""
    quota_keys: Attributes | None = None
    """Kept when it ends, for work inside it that goes on for longer."""
    if_lost: Callable[[], ReadableSpan] | None = None
    """For what may be a model call: gives the span as it stands, should the host drop it without ending it."""
    _marks_stamp: object = None

    __repr__ = object.__repr__

    def add_usage(self, usage: Usage) -> None:
        self.usage = usage if self.usage is None else self.usage.plus(usage)

    @property
    def task_began_ns(self) -> int:
        """When the root span around it began, if that span's parent is in another process."""
        top = self
        while top.parent is not None:
            top = top.parent
        root = top.span()
        return (root.start_time or 0) if root and root.parent and root.parent.is_remote else 0

    def read_marks(self) -> Marks:
        """Read when a span inside needs them, not when this one starts: most frameworks set them later."""
        span = None if self.is_ended else self.span()
        if span is not None:
            attributes = attributes_of(span)
            if self.report is not None:
                attributes |= self.report.attributes
            # A name, an id or a kind is set once, which shows in the count. Only these two are changed later.
            stamp = len(attributes), attributes.get(names.TARGET), attributes.get(names.TURN)
            if stamp != self._marks_stamp:
                self._marks_stamp = stamp
                self.set_marks(read_outline(span.name, attributes)[1], attributes)
        return self.marks

    def set_marks(self, marks: Marks, attributes: Attributes) -> None:
        self.marks = marks
        if not IDENTITY_KEYS.isdisjoint(attributes):
            self.identity, self.trace.has_identity = read_identity(attributes), True

    def read_attributes(self) -> Attributes:
        span = self.span()
        own = (self.quota_keys or {}) | (attributes_of(span) if span else {})
        return own | self.report.attributes if self.report else own

    def outwards(self) -> Iterator[OpenSpan]:
        span: OpenSpan | None = self
        while span is not None:
            yield span
            span = span.parent

    def forget(self, _: object) -> None:
        table, key = self.table, self.key
        if table.spans.get(key) is self:
            table.spans.pop(key, None)
        if not self.is_ended and (self.loop is not None or self.parent is None or self.if_lost):
            table.lost.append(self)


class SpanTable:
    """It takes no lock: each change is one operation on a dict."""

    def __init__(self) -> None:
        self.spans: dict[tuple[int, int], OpenSpan] = {}
        self.traces: dict[int, OpenTrace] = {}
        """Those with an open root span."""
        self.lost: deque[OpenSpan] = deque()
        """Roots, loops and model calls that were collected without being ended."""

    def find(self, ids: SpanContext) -> OpenSpan | None:
        return self.spans.get(ids[:2])

    def find_span(self, trace_id: int, span_id: int | None) -> ReadableSpan | None:
        known = self.spans.get((trace_id, span_id or 0))
        return known.span() if known else None

    def add(
        self,
        span: ReadableSpan,
        key: tuple[int, int],
        ids: SpanContext | None,
        context: Context,
        baggage: Any,
        owner: Owner,
    ) -> OpenSpan:
        """`ids` are those of the span's parent."""
        parent = ids and (self.spans.get(ids[:2]) or self._find_parent(ids, context, baggage, owner))
        # Skipping what has ended keeps a chain of spans, each the child of the last, from growing.
        quota_keys = None
        while parent is not None and parent.is_ended and parent.parent is not None and not _begins_a_loop(parent):
            quota_keys = (parent.quota_keys or {}) | (quota_keys or {})
            parent = parent.parent
        trace = parent.trace if parent else self.traces.get(key[0]) or OpenTrace(key[0])
        added = self.spans[key] = OpenSpan(self, key, key[1], parent, trace, baggage, owner)
        added.span, added.quota_keys = ref(span, added.forget), quota_keys
        if parent is None:
            trace.roots[key[1]] = added
            self.traces[key[0]] = trace
        return added

    def close_root(self, root: OpenSpan) -> bool:
        """Whether that was the trace's last open root span."""
        trace = root.trace
        trace.roots.pop(root.id, None)
        if not trace.roots and self.traces.get(trace.id) is trace:
            self.traces.pop(trace.id, None)
        return not trace.roots

    def _find_parent(self, ids: SpanContext, context: Context, baggage: Any, owner: Owner) -> OpenSpan | None:
        """A parent that started before the processor was added, or that the host has let go."""
        if ids.is_remote:
            return None
        span = get_current_span(context)
        if isinstance(span, ReadableSpan) and span.context.span_id == ids.span_id and span.end_time is None:
            return self.add(span, ids[:2], span.parent, Context(), baggage, owner)
        trace = self.traces.get(ids.trace_id)
        return trace.root if trace else None


def _begins_a_loop(span: OpenSpan) -> bool:
    return span.loop is not None or span.marks.loop_id is not None


process_spans = SpanTable()
"""Shared by all processors, so that two on one provider count a span once."""
