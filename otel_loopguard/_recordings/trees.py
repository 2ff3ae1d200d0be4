"""Puts recorded spans back into trees, and mends what a recording can lack."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from .. import _names as names
from .._sources.reading import ITERATION_KEYS
from .span import RecordedSpan

ROUNDING_NS = 2000
"""Jaeger keeps a start and a duration, each in microseconds."""


class PlaceholderSpan(RecordedSpan):
    """Takes the place of a parent that the recording lacks, such as a root that never ended."""


@dataclass(slots=True, eq=False)
class SpanTree:
    span: RecordedSpan
    children: list[SpanTree] = field(default_factory=list)


def build_trees(spans: Iterable[RecordedSpan]) -> list[SpanTree]:
    """The roots of all traces. Each span is in a tree once, however often it was recorded."""
    traces: dict[int, list[RecordedSpan]] = defaultdict(list)
    for span in spans:
        traces[span.trace_id].append(span)
    return [root for trace in traces.values() for root in _build_trace(trace)]


def walk(roots: list[SpanTree]) -> Iterator[SpanTree]:
    """Parents before their children."""
    pending = list(roots)
    while pending:
        tree = pending.pop()
        yield tree
        pending += tree.children


def _build_trace(spans: list[RecordedSpan]) -> list[SpanTree]:
    # An id can have several spans, because a seeded random generator gives each run the same ids.
    by_id: dict[int, list[SpanTree]] = defaultdict(list)
    trees = []
    for span in sorted(spans, key=lambda span: span.start_ns):
        same_id = by_id[span.span_id]
        if not same_id or span.start_ns - same_id[-1].span.start_ns > ROUNDING_NS:
            same_id.append(SpanTree(span))
            trees.append(same_id[-1])
        elif len(span.attributes or ()) > len(same_id[-1].span.attributes or ()):
            same_id[-1].span = span
    roots, orphans = [], []
    for tree in trees:
        if not tree.span.parent_id:
            roots.append(tree)
        elif tree.span.parent_id in by_id:
            _latest_before(by_id[tree.span.parent_id], tree).children.append(tree)
        else:
            orphans.append(tree)
    orphans += _break_cycles(trees, roots + orphans)
    if orphans:
        roots = roots or [_placeholder(orphans, _unused_id(by_id, orphans[0].span.parent_id))]
        for orphan in _group_orphans(orphans, by_id):
            _latest_before(roots, orphan).children.append(orphan)
    return roots


def _latest_before(candidates: list[SpanTree], child: SpanTree) -> SpanTree:
    index = bisect_right(candidates, child.span.start_ns, key=lambda tree: tree.span.start_ns)
    return candidates[max(0, index - 1)]


def _break_cycles(trees: list[SpanTree], tops: list[SpanTree]) -> list[SpanTree]:
    """Cut loose spans that are their own ancestors, and return them."""
    reached = set(walk(tops))
    if len(reached) == len(trees):
        return []
    parents = {child: tree for tree in trees for child in tree.children}
    loose = []
    for tree in trees:
        if tree not in reached:
            while tree not in reached:
                reached.add(tree)
                tree = parents[tree]
            parents[tree].children.remove(tree)
            loose.append(tree)
            reached.update(walk([tree]))
    return loose


def _group_orphans(orphans: list[SpanTree], by_id: dict[int, list[SpanTree]]) -> list[SpanTree]:
    """When a process dies in an inner loop, two loops lose their spans. Their scores must not be mixed."""
    by_parent: dict[int, list[SpanTree]] = defaultdict(list)
    for orphan in orphans:
        by_parent[orphan.span.parent_id].append(orphan)
    tops, has_loop = [], False
    for parent_id, siblings in by_parent.items():
        iterations = sum(_is_local_iteration(each.span) for each in siblings)
        if has_loop and iterations > 1 and parent_id not in by_id:
            tops.append(_placeholder(siblings, parent_id, loop_name=f"missing span {parent_id:016x}"))
            tops[-1].children = siblings
        else:
            tops += siblings
        has_loop |= iterations > 0
    return tops


def _is_local_iteration(span: RecordedSpan) -> bool:
    attributes = span.attributes or {}
    is_remote = span.parent is not None and span.parent.is_remote
    return not is_remote and names.ID not in attributes and not ITERATION_KEYS.isdisjoint(attributes)


def _unused_id(by_id: dict[int, list[SpanTree]], span_id: int) -> int:
    while span_id in by_id:
        span_id = span_id % (2**64 - 1) + 1
    return span_id


def _placeholder(children: list[SpanTree], span_id: int, loop_name: str | None = None) -> SpanTree:
    spans = [child.span for child in children]
    start_ns, end_ns = min(span.start_ns for span in spans), max(span.end_ns for span in spans)
    attributes = {names.NAME: loop_name} if loop_name else {}
    return SpanTree(
        PlaceholderSpan("missing span", spans[0].trace_id, span_id, 0, start_ns, end_ns, attributes=attributes)
    )
