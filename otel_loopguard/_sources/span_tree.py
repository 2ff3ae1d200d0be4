"""How a span joins its trace's tree. Call these with the registry's lock held."""

from __future__ import annotations

import weakref

from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import SpanContext, get_current_span

from .._registry.memory import MAX_OPEN_SPANS, Registry
from .._registry.records import Node, Trace

_REMEMBERED_ENDED = 32


def register(
    registry: Registry, node: Node, trace_id: int, parent: SpanContext | None, context: Context | None
) -> Trace:
    """Add a span that is more than a leaf."""
    trace = registry.traces.get(trace_id)
    # A seeded random generator gives a new trace the id of an old one.
    if trace is None or (parent is None and _is_over(trace)):
        trace = registry.add(trace_id)
    if node.parent is None and parent is not None and not parent.is_remote:
        node.parent = _recover_parent(trace, node, parent, context)
    # Skipping what has ended keeps a chain of spans, each the child of the last, from growing.
    while node.parent and node.parent.is_ended and not (node.parent.marks or node.parent.loop):
        node.parent = node.parent.parent
    if len(trace.nodes.leaves) >= MAX_OPEN_SPANS:
        for span_id in list(trace.nodes.leaves)[: MAX_OPEN_SPANS // 10]:
            trace.nodes.leaves.pop(span_id, None)
    if len(trace.nodes) >= MAX_OPEN_SPANS:
        _drop_oldest_spans(trace)
    _add(trace, node)
    return trace


def _add(trace: Trace, node: Node) -> None:
    trace.nodes[node.span_id] = node
    if node.parent is None:
        node.is_root, trace.is_finished = True, False
        trace.open_roots += 1
        if trace.open_roots == 1:
            trace.root = node
        trace.is_alert |= node.owner.policy.budget.max_seconds is not None


def _recover_parent(trace: Trace, child: Node, parent: SpanContext, context: Context | None) -> Node | None:
    """A parent that has ended, or that started before the processor was added."""
    span = get_current_span(context)
    open_root = None if trace.is_finished else trace.root
    if not isinstance(span, ReadableSpan) or span.context.span_id != parent.span_id:
        return open_root
    if span.end_time is not None:
        return place_of_ended(trace, span) or open_root
    grandparent = trace.nodes.get(span.parent.span_id) if span.parent else None
    node = Node(weakref.ref(span), parent.span_id, grandparent, None, child.owner)
    _add(trace, node)
    return node


def remember_ended(trace: Trace, node: Node) -> None:
    """A task that was started inside a span can outlive it. Plain spans are kept only as the way to their loop."""
    place: Node | None = node
    while place is not None and place.is_ended and not (place.loop or place.marks or place.baggage_id):
        place = place.parent
    if place is not None:
        ended = trace.ended = trace.ended or {}
        ended[node.span_id] = place
        if len(ended) > _REMEMBERED_ENDED:
            ended.pop(next(iter(ended)), None)


def place_of_ended(trace: Trace, span: object) -> Node | None:
    if not isinstance(span, ReadableSpan) or span.end_time is None:
        return None
    ended, parent = trace.ended or {}, span.parent
    return ended.get(span.context.span_id) or (
        trace.nodes.get(parent.span_id) or ended.get(parent.span_id) if parent else None
    )


def _is_over(trace: Trace) -> bool:
    return trace.root is not None and (trace.is_finished or trace.root.span() is None)


def _drop_oldest_spans(trace: Trace) -> None:
    """Make room in a trace whose spans are never ended: a tenth at once, and loops' own spans last."""
    by_need = sorted(dict(trace.nodes).values(), key=lambda node: (node.is_root, node.loop is not None))
    for node in by_need[: MAX_OPEN_SPANS // 10]:
        trace.nodes.pop(node.span_id, None)
