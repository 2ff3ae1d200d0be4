"""What is remembered of each span: its place in its trace. It is remembered for as long as the host keeps the span."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Protocol
from weakref import ref

from msgspec import Struct
from opentelemetry.baggage import get_all as get_baggage
from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import SpanContext, get_current_span

from ..._core import names
from ..._core.loops.reference import Address, LoopRef
from ..._core.loops.store import Recorder
from ..._core.steps import Usage
from ..values import Attributes
from .reading import IDENTITY_KEYS, NO_MARKS, Marks, Report, attributes_of, read_identity, read_outline

_REMEMBERED_CANCELLED = 1000
_LONG_CHAIN = 32
_KEPT_AT_EACH_END = 8


class Owner(Protocol):
    """The tracker whose settings and outputs apply to a span."""

    recorder: Recorder
    is_configured: bool

    def judge(self, span: OpenSpan, ended: ReadableSpan, attributes: Attributes) -> None: ...

    def open_loop(self, span: OpenSpan) -> None: ...

    def abandon(self, span: OpenSpan) -> None: ...


class OpenTrace(Struct, eq=False):
    """What the spans of one trace share, while any is open."""

    id: int
    roots: dict[int, OpenSpan] = {}
    """The open spans that have no parent in this process."""
    recent_calls: list[Any] = []
    replies: dict[Address, Any] = {}
    """For each loop, its last model call."""
    first_hand: tuple[Any, ...] = ()
    """The latest calls that were reported with no span."""
    last_call_loop: LoopRef | None = None
    last_tool_ns: int = 0
    has_identity: bool = False

    __repr__ = object.__repr__

    @property
    def root(self) -> OpenSpan | None:
        return next(iter(self.roots.copy().values()), None)


class OpenSpan(Struct, eq=False):
    table: SpanTable
    key: tuple[int, int]
    id: int
    parent: OpenSpan | None
    trace: OpenTrace
    owner: Owner
    task_began_ns: int = 0
    """When the root span around it began, if that span's parent is in another process."""
    depth: int = 0
    """At least as many as the spans around it."""
    span: Callable[[], ReadableSpan | None] = lambda: None
    """A weak reference."""
    baggage: Any = None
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

    def stop_watching(self, attributes: Attributes, *, has_overflowed: bool) -> Attributes:
        """Returns the attributes, with those that did not fit on the span."""
        self.if_lost = None
        if self.written:
            attributes = self.written | attributes if has_overflowed else attributes
            self.written.clear()
        return attributes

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

    def forget(self, _: object = None) -> None:
        if not self.is_ended:
            self.table.lost.append(self)
        elif self.table.spans.get(self.key) is self:
            self.table.spans.pop(self.key, None)


class SpanTable:
    """It takes no lock: each change is one operation on a dict."""

    def __init__(self) -> None:
        self.spans: dict[tuple[int, int], OpenSpan] = {}
        self.traces: dict[int, OpenTrace] = {}
        """Those with an open root span."""
        self.lost: deque[OpenSpan] = deque()
        """Collected without being ended. The collector says so before it runs the finalisers, which may yet end one."""
        self.cancelled: deque[tuple[int, int]] = deque(maxlen=_REMEMBERED_CANCELLED)
        """Lost model calls that have been counted. An event loop may still close the generator that holds one."""
        self.loop_quota_keys: set[str | None] = set()
        """The `per` of each quota that a `loop()` or a hook has brought in a policy of its own."""

    def find(self, ids: SpanContext) -> OpenSpan | None:
        return self.spans.get(ids[:2])

    def find_span(self, trace_id: int, span_id: int | None) -> ReadableSpan | None:
        known = self.spans.get((trace_id, span_id or 0))
        return known.span() if known else None

    def add(
        self, span: ReadableSpan, key: tuple[int, int], context: Context, owner: Owner, *, is_new: bool = True
    ) -> OpenSpan:
        """`is_new` says that the span is just starting, in this context."""
        ids = span.parent
        parent = ids and (self.spans.get(ids[:2]) or self._find_parent(ids, context, owner))
        if parent:
            added = OpenSpan(self, key, key[1], parent, parent.trace, owner, parent.task_began_ns, parent.depth + 1)
            if parent.is_ended:
                skip_ended_parents(added)
            if added.depth > _LONG_CHAIN:
                _shorten_chain(added)
        else:
            if is_new and ids is None and key[0] not in self.traces:
                owner.recorder.store.forget(key[0])  # a seeded random generator gives a new trace the id of an old one
            trace = self.traces.setdefault(key[0], OpenTrace(key[0]))
            began_ns = (span.start_time or 0) if ids and ids.is_remote else 0
            added = trace.roots[key[1]] = OpenSpan(self, key, key[1], None, trace, owner, began_ns)
        if len(context) > (1 if ids else 0):  # it holds more than the parent
            added.baggage = get_baggage(context) or None
        added.span = ref(span, added.forget)
        self.spans[key] = added
        return added

    def close_root(self, root: OpenSpan) -> bool:
        """Whether that was the trace's last open root span."""
        trace = root.trace
        trace.roots.pop(root.id, None)
        if not trace.roots and self.traces.get(trace.id) is trace:
            self.traces.pop(trace.id, None)
        return not trace.roots

    def _find_parent(self, ids: SpanContext, context: Context, owner: Owner) -> OpenSpan | None:
        """A parent that started before the processor was added, or that the host has let go."""
        if ids.is_remote:
            return None
        span = get_current_span(context)
        if isinstance(span, ReadableSpan) and span.context.span_id == ids.span_id and span.end_time is None:
            parent = self.add(span, ids[:2], Context(), owner, is_new=False)
            parent.baggage = get_baggage(context) or None
            return parent
        trace = self.traces.get(ids.trace_id)
        return trace.root if trace else None


def _shorten_chain(span: OpenSpan) -> None:
    """Spans can each start inside the last, for ever. Of the ended loops, it keeps the nearest and the outermost."""
    for each in span.outwards():
        skip_ended_parents(each)
    inside_ended = [each for each in span.outwards() if each.parent and each.parent.is_ended]
    for each in reversed(inside_ended[_KEPT_AT_EACH_END:-_KEPT_AT_EACH_END]):
        _skip_parent(each)
    span.depth = len(list(span.outwards()))


def skip_ended_parents(span: OpenSpan) -> None:
    while (parent := span.parent) and parent.is_ended and parent.parent and not (parent.loop or parent.marks.loop_id):
        _skip_parent(span)


def _skip_parent(span: OpenSpan) -> None:
    if (parent := span.parent) and parent.parent:
        span.parent, span.quota_keys = parent.parent, (parent.quota_keys or {}) | (span.quota_keys or {})
        span.identity = span.identity or parent.identity


process_spans = SpanTable()
"""Shared by all processors, so that two on one provider count a span once."""
