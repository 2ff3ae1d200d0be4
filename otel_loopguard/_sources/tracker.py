"""Follows spans from start to end. Every entrance, live or recorded, feeds one of these."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from time import time_ns
from typing import Any
from weakref import ref

from opentelemetry.baggage import get_baggage, set_baggage
from opentelemetry.context import Context, get_current
from opentelemetry.sdk.trace import ReadableSpan

from .. import _names as names
from .._engine.guard import Guard
from .._engine.policy import Policy
from .._faults import Notices
from .._registry.events import BlindSpotFound, Event, FaultContained
from .._registry.memory import MAX_OPEN_SPANS, Registry
from .._registry.records import Loop, Node, Tally, Trace
from . import duplicates
from .call_intake import add_call
from .closing import close_span
from .iteration_intake import add_iteration
from .pricing import load_catalogue
from .reading import ITERATION_KEYS, RELEVANT_KEYS, Reading, attributes_of, read_span
from .score_lane import ShowState, lane_for
from .span_tree import register, remember_ended
from .truncation import LengthLimit
from .update import Update
from .values import Attributes

# Where a context keeps its baggage. Looking for it there is cheaper than get_baggage().
(_BAGGAGE_KEY,) = set_baggage(names.ID, "", Context())
_node_if_made = dict.get

Sink = Callable[[Sequence[Event], ReadableSpan | None], None]
"""Takes what happened, and the span whose start or end caused it. The registry's lock is not held."""


class Tracker:
    """`start` and `end` never raise. Several trackers can share a registry, and each span is counted by one."""

    def __init__(
        self,
        policy: Policy,
        registry: Registry,
        sink: Sink,
        *,
        is_configured: bool = True,
        tally_for: Callable[[str | None], Tally] = lambda name: Tally(),
    ) -> None:
        self.policy, self.registry, self.tally_for = policy, registry, tally_for
        self.is_configured = is_configured
        """Of two trackers on one provider, one with settings of its own wins over one with the defaults."""
        self.wants_detail = self._opens_loops_at_once = True
        self.make_guard: Callable[[Loop, Policy, int], Guard] = self._make_guard
        self.notices = Notices()
        self._sink = sink
        self._show_state: ShowState | None = None
        self._traces = registry.traces
        self._catalogue = load_catalogue()
        self._length_limit = LengthLimit()
        self._detector_faults: list[Exception] = []

    def drop_detail(self, show_state: ShowState) -> None:
        """Nothing listens for single iterations and steps, so make no events of the usual ones."""
        self.wants_detail, self._show_state = False, show_state
        self._opens_loops_at_once = any(each.budget.max_seconds for each in self.policy.loops.values())

    # These two run for every span of the host. So they index SpanContext, which is a tuple, in place of calling
    # its properties, and do in line what a helper would cost a call for.

    def start(self, span: Any, parent_context: Context | None = None) -> None:
        try:
            context, parent = span.context, span.parent
            trace = self._traces.get(context[0])
            if trace is not None and parent is not None:
                nodes, span_id = trace.nodes, context[1]
                if (
                    _BAGGAGE_KEY not in (get_current() if parent_context is None else parent_context)
                    # A named loop opens with its first child, unless an answer or an output can depend on it sooner.
                    and not ((trace.is_alert or self._opens_loops_at_once) and names.NAME in attributes_of(span))
                    and (parent_node := _node_if_made(nodes, parent[1]) or self._make_parent(trace, parent[1]))
                    and span_id not in nodes
                    and span_id not in (leaves := nodes.leaves)
                    and len(leaves) < MAX_OPEN_SPANS
                ):
                    leaves[span_id] = (ref(span), parent_node, self)
                    return
            self._start_node(trace, span, parent_context)
        except Exception as error:
            self.fault("span hook", error)

    def end(self, span: Any) -> None:
        try:
            context = span.context
            trace = self._traces.get(context[0])
            leaf = None if trace is None else trace.nodes.leaves.pop(context[1], None)
            if leaf is None or trace is None:
                self._end_node(trace, span)
                return
            attributes = span.attributes.copy()
            parent = leaf[1]
            if parent.lane is not None and parent.lane.add(trace, parent, span, attributes):
                return
            if RELEVANT_KEYS.isdisjoint(attributes):
                if not trace.nodes:
                    self._release(trace)
            else:
                node = Node(leaf[0], context[1], parent, None, leaf[2])
                node.is_ended = True
                leaf[2].judge(trace, node, span, attributes)
                if node.marks is not None:
                    with self.registry.lock:
                        remember_ended(trace, node)
        except Exception as error:
            self.fault("span hook", error)

    def _make_parent(self, trace: Trace, span_id: int) -> Node | None:
        node = trace.nodes.get(span_id)
        span = node.span() if node else None
        if node is not None and span is not None:
            node.owner.open_loop_if_named(trace, node, span)
        return node

    def _start_node(self, trace: Trace | None, span: ReadableSpan, parent_context: Context | None) -> None:
        context, parent = span.context, span.parent
        if trace is not None and (known := trace.nodes.get(context.span_id)) and self._share(trace, known, span):
            return
        parent_node = trace.nodes.get(parent.span_id) if trace and parent else None
        node = Node(ref(span), context.span_id, parent_node, get_baggage(names.ID, parent_context), self)
        with self.registry.lock:
            trace = register(self.registry, node, context.trace_id, parent, parent_context)
        self.registry.report_abandoned()
        self.open_loop_if_named(trace, node, span)

    def _end_node(self, trace: Trace | None, span: ReadableSpan) -> None:
        node = trace.nodes.get(span.context.span_id) if trace else None
        if trace is None or node is None:
            self._end_unstarted(span)
            return
        try:
            if not node.is_ended:
                node.is_ended = True
                attributes = attributes_of(span)
                if (
                    node.loop
                    or node.report
                    or (node.is_root and trace.loop)
                    or not RELEVANT_KEYS.isdisjoint(attributes)
                ):
                    node.owner.judge(trace, node, span, attributes)
                elif node.is_root:
                    with self.registry.lock:
                        trace.close_root()
                elif node.contains:
                    duplicates.pass_to_parent(node)
        finally:
            node.hooks -= 1
            if node.hooks <= 0:
                if trace.loop is not None:
                    with self.registry.lock:
                        remember_ended(trace, node)
                trace.nodes.pop(node.span_id, None)
                if not trace.nodes:
                    self._release(trace)

    def _release(self, trace: Trace) -> None:
        with self.registry.lock:
            self.registry.release(trace)

    def open_loop_if_named(self, trace: Trace, node: Node, span: ReadableSpan) -> None:
        attributes = attributes_of(span)
        if names.NAME in attributes and ITERATION_KEYS.isdisjoint(attributes):
            self.open_loop(trace, node, span)

    def open_loop(self, trace: Trace, node: Node, span: ReadableSpan) -> None:
        with self.registry.lock:
            update = Update(self.registry, trace, self, span.start_time or time_ns())
            update.locator.open_loop(node)
            self.registry.touch(trace)
        self.publish(update.events, span)

    def publish(self, events: Sequence[Event], span: ReadableSpan | None = None) -> None:
        for event in events:
            if type(event) is BlindSpotFound:
                self.notices.warn(event.message)
        self._sink(events, span)
        self.registry.report_abandoned()
        while self._detector_faults:
            self.fault("detector", self._detector_faults.pop())

    def detector_fault(self, error: Exception) -> None:
        """Called under the lock, so it is reported with the next events."""
        self._detector_faults.append(error)

    def fault(self, component: str, error: Exception) -> None:
        self.notices.fault(component, error)
        self._sink([FaultContained(component)], None)

    def _make_guard(self, loop: Loop, policy: Policy, started_ns: int) -> Guard:
        return Guard(policy, started_ns, self.detector_fault)

    def _share(self, trace: Trace, node: Node, span: ReadableSpan) -> bool:
        """Whether another processor on the same provider has just seen this span start."""
        if node.span() is not span:
            return False  # a seeded random generator has made the same ids again
        node.hooks += 1
        if node.owner is not self and (self.is_configured or not node.owner.is_configured):
            node.owner = self
            trace.is_alert |= self.policy.budget.max_seconds is not None
            if node.loop is not None:
                with self.registry.lock:
                    update = Update(self.registry, trace, self, time_ns())
                    update.locator.take_over(node)
                self.publish(update.events, span)
        return True

    def _end_unstarted(self, span: ReadableSpan) -> None:
        context = span.context
        trace = self._traces.get(context.trace_id)
        is_repeat = trace is not None and trace.last_unstarted == context.span_id
        if not is_repeat and not attributes_of(span).keys().isdisjoint(RELEVANT_KEYS):
            self.start(span, Context())
            self._traces[context.trace_id].last_unstarted = context.span_id
            self.end(span)

    def judge(self, trace: Trace, node: Node, span: ReadableSpan, attributes: Attributes) -> None:
        reading = self._read(node, span, attributes)
        node.marks, parent = reading.marks, node.parent
        is_call = reading.model or reading.tools
        with self.registry.lock:
            update = Update(self.registry, trace, self, span.end_time or time_ns())
            try:
                if is_call:
                    add_call(update, node, span, reading, self._catalogue)
                if reading.is_iteration:
                    loop = add_iteration(update, node, span, attributes, reading)
                    if self._show_state is not None and parent is not None:
                        parent.lane = lane_for(self.registry, loop, parent, reading, self._show_state)
            finally:
                if node.is_root or node.loop or (reading.turn and not is_call):
                    close_span(update, node, span, reading)
                if trace.loop is not None:
                    self.registry.touch(trace)
        if node.contains:
            duplicates.pass_to_parent(node)
        if update.events or self._detector_faults:
            self.publish(update.events, span)

    def _read(self, node: Node, span: ReadableSpan, attributes: Attributes) -> Reading:
        reading, parent = Reading(), node.parent
        if node.report is not None:
            attributes.update(node.report.attributes)
        try:
            read_span(span, attributes, node.report, reading)
            if reading.tools or (reading.model and not reading.model.has_content):
                self._length_limit.forget_cut_text(attributes, reading)
        except Exception as error:
            self.fault("span reader", error)
        if parent and parent.report and parent.report.speaks_for_tools and node.report is None:
            reading.tools = ()
        if node.loop is not None and node.loop.kind == "named" and span.parent is None:
            reading.is_iteration = False  # the loop's final result: there is no outer loop for it to belong to
        if node.contains & duplicates.ITERATION and not (reading.score or reading.round or reading.blind_spots):
            reading.is_iteration = False  # an attempt that was scored by a span inside it
        return reading
