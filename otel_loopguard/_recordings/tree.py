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


class StandIn(RecordedSpan):
    """Takes the place of a parent that the recording lacks, such as a root that never ended."""


@dataclass(slots=True, eq=False)
class Branch:
    span: RecordedSpan
    children: list[Branch] = field(default_factory=list)


def plant(spans: Iterable[RecordedSpan]) -> list[Branch]:
    """The roots of all traces. Each span is in a tree once, however often it was recorded."""
    traces: dict[int, list[RecordedSpan]] = defaultdict(list)
    for span in spans:
        traces[span.trace_id].append(span)
    return [root for trace in traces.values() for root in _plant_trace(trace)]


def walk(roots: list[Branch]) -> Iterator[Branch]:
    """Parents before their children."""
    pending = list(roots)
    while pending:
        branch = pending.pop()
        yield branch
        pending += branch.children


def _plant_trace(spans: list[RecordedSpan]) -> list[Branch]:
    # An id can have several spans, because a seeded random generator gives each run the same ids.
    by_id: dict[int, list[Branch]] = defaultdict(list)
    branches = []
    for span in sorted(spans, key=lambda span: span.start_ns):
        namesakes = by_id[span.span_id]
        if not namesakes or span.start_ns - namesakes[-1].span.start_ns > ROUNDING_NS:
            namesakes.append(Branch(span))
            branches.append(namesakes[-1])
        elif len(span.attributes or ()) > len(namesakes[-1].span.attributes or ()):
            namesakes[-1].span = span
    roots, orphans = [], []
    for branch in branches:
        if not branch.span.parent_id:
            roots.append(branch)
        elif branch.span.parent_id in by_id:
            _latest_before(by_id[branch.span.parent_id], branch).children.append(branch)
        else:
            orphans.append(branch)
    orphans += _break_cycles(branches, roots + orphans)
    if orphans:
        roots = roots or [_stand_in(orphans, _unused_id(by_id, orphans[0].span.parent_id))]
        for orphan in _keep_loops_apart(orphans, by_id):
            _latest_before(roots, orphan).children.append(orphan)
    return roots


def _latest_before(candidates: list[Branch], child: Branch) -> Branch:
    index = bisect_right(candidates, child.span.start_ns, key=lambda branch: branch.span.start_ns)
    return candidates[max(0, index - 1)]


def _break_cycles(branches: list[Branch], tops: list[Branch]) -> list[Branch]:
    """Cut loose spans that are their own ancestors, and return them."""
    reached = set(walk(tops))
    if len(reached) == len(branches):
        return []
    parents = {child: branch for branch in branches for child in branch.children}
    loose = []
    for branch in branches:
        if branch not in reached:
            while branch not in reached:
                reached.add(branch)
                branch = parents[branch]
            parents[branch].children.remove(branch)
            loose.append(branch)
            reached.update(walk([branch]))
    return loose


def _keep_loops_apart(orphans: list[Branch], by_id: dict[int, list[Branch]]) -> list[Branch]:
    """When a process dies in an inner loop, two loops lose their spans. Their scores must not be mixed."""
    families: dict[int, list[Branch]] = defaultdict(list)
    for orphan in orphans:
        families[orphan.span.parent_id].append(orphan)
    tops, has_loop = [], False
    for parent_id, family in families.items():
        iterations = sum(_is_local_iteration(each.span) for each in family)
        if has_loop and iterations > 1 and parent_id not in by_id:
            tops.append(_stand_in(family, parent_id, loop_name=f"missing span {parent_id:016x}"))
            tops[-1].children = family
        else:
            tops += family
        has_loop |= iterations > 0
    return tops


def _is_local_iteration(span: RecordedSpan) -> bool:
    attributes = span.attributes or {}
    is_remote = span.parent is not None and span.parent.is_remote
    return not is_remote and names.ID not in attributes and not ITERATION_KEYS.isdisjoint(attributes)


def _unused_id(by_id: dict[int, list[Branch]], span_id: int) -> int:
    while span_id in by_id:
        span_id = span_id % (2**64 - 1) + 1
    return span_id


def _stand_in(children: list[Branch], span_id: int, loop_name: str | None = None) -> Branch:
    spans = [child.span for child in children]
    start_ns, end_ns = min(span.start_ns for span in spans), max(span.end_ns for span in spans)
    attributes = {names.NAME: loop_name} if loop_name else {}
    return Branch(StandIn("missing span", spans[0].trace_id, span_id, 0, start_ns, end_ns, attributes=attributes))
