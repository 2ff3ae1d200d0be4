"""The order in which a live processor would have seen recorded spans start and end."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from operator import itemgetter

from .. import _names as names
from .._sources.reading import RELEVANT_KEYS, Reading, attributes_of, read_span
from .._sources.values import to_number
from .errors import TooLargeError
from .span import RecordedSpan
from .trees import ROUNDING_NS, SpanTree, build_trees, walk

MAX_SPAN_DEPTH = 2000

_Times = dict[SpanTree, tuple[int, int]]


def in_time_order(spans: Iterable[RecordedSpan]) -> list[tuple[bool, RecordedSpan]]:
    """Each span's start (False) and end (True), for whole traces. At one instant, a parent is outermost.

    Raises `TooLargeError` for spans that are nested too deeply.
    """
    roots = build_trees(spans)
    times = _times(roots)
    _lift_late_starters(roots, times)
    # A walk round the trees gives the order among equal times, which the stable sort then keeps.
    moments: list[tuple[int, bool, RecordedSpan]] = []
    pending = [(False, 1, root) for root in sorted(roots, key=_sibling_order)[::-1]]
    while pending:
        is_end, depth, tree = pending.pop()
        moments.append((times[tree][is_end], is_end, tree.span))
        if is_end:
            continue
        if depth > MAX_SPAN_DEPTH:
            raise TooLargeError(
                f"trace {tree.span.trace_id:032x}: its spans are nested past the limit of {MAX_SPAN_DEPTH:,} levels"
            )
        pending.append((True, depth, tree))
        tree.children.sort(key=_sibling_order)
        for child in reversed(tree.children):
            if child.span.parent_id != tree.span.span_id:
                child.span = child.span.under(tree.span.span_id)
            pending.append((False, depth + 1, child))
    moments.sort(key=itemgetter(0))
    return [(is_end, span) for _, is_end, span in moments]


def _sibling_order(tree: SpanTree) -> tuple[int, int, float]:
    """Where all of this is equal, the order of the file decides."""
    span = tree.span
    attempt = (span.attributes or {}).get(names.ATTEMPT)
    return span.start_ns, span.end_ns, 0 if attempt is None else to_number(attempt) or 0


def _times(roots: list[SpanTree]) -> _Times:
    """When each span is to start and end. Clocks differ, so a parent's times may not cover its children's."""
    times: _Times = {}
    latest: dict[SpanTree, int] = {}
    tops = set(roots)
    for tree in reversed(list(walk(roots))):
        start_ns, end_ns = tree.span.start_ns, tree.span.end_ns
        latest_ns = end_ns
        for child in tree.children:
            child_start_ns, child_end_ns = times[child]
            start_ns, latest_ns = min(start_ns, child_start_ns), max(latest_ns, latest.pop(child))
            if child_start_ns <= tree.span.end_ns and end_ns < child_end_ns <= tree.span.end_ns + ROUNDING_NS:
                end_ns = child_end_ns
        if latest_ns > end_ns and _holds_a_loop(tree.span, is_root=tree in tops):
            end_ns = latest_ns
        times[tree], latest[tree] = (start_ns, end_ns), latest_ns
    return times


def _holds_a_loop(span: RecordedSpan, *, is_root: bool) -> bool:
    """Such a span waits for all that is inside it. An iteration or a call cannot: its end is its turn."""
    attributes, reading = attributes_of(span), Reading()
    if not RELEVANT_KEYS.isdisjoint(attributes):
        with suppress(Exception):  # the tracker reads it again, and reports the fault
            read_span(span, attributes, None, reading)
    is_work = reading.is_iteration or reading.model is not None or bool(reading.tools)
    return not is_work and (is_root or reading.marks is not None)


def _lift_late_starters(roots: list[SpanTree], times: _Times) -> None:
    """Hand a span that starts after its parent's end to the nearest ancestor that is still open."""
    parents: dict[SpanTree, SpanTree] = {}
    for tree in list(walk(roots)):
        children, tree.children = tree.children, []
        for child in children:
            parent = tree
            while times[parent][1] < times[child][0] and parent in parents:
                parent = parents[parent]
            parents[child] = parent
            parent.children.append(child)
