"""Puts a trace's spans in the order in which a live processor would have seen them end, however they come."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from operator import attrgetter

from .._engine.policy import Policy
from .errors import TooLargeError
from .nodes import FIRST, LAST, Position, SpanNode
from .orphans import PLACEHOLDER_NAME, Home, Orphans, PlaceholderSpan, find_homes
from .span import RecordedSpan

MAX_SPAN_DEPTH = 2000
MISSING_ROOT_ID = 2**64 - 1
_MAX_OLD_PARENTS = 2000


class RecordedTrace:
    """The spans of one trace so far. What it says depends only on which have come, and not on their order."""

    def __init__(self, trace_id: int, policy: Policy, earliest_ns: float = 0) -> None:
        self.id, self.policy = trace_id, policy
        self.nodes: dict[int, SpanNode] = {}
        self.earliest_ns = earliest_ns
        """Spans that ended before this have been let go. One that comes now is put after them."""
        self.has_lost_children = False
        """A span came after those inside it were let go, so it cannot be their loop."""
        self._roots: list[SpanNode] = []
        self._orphans: dict[int, Orphans] = {}
        """By the id of the missing parent. Under 0 are the roots."""
        self._homes: dict[int, Home] = {}
        self._arrivals = 0

    @property
    def root(self) -> SpanNode | None:
        """Several spans without a parent are taken as siblings."""
        return self._roots[0] if len(self._roots) == 1 else None

    def add(self, spans: Sequence[RecordedSpan]) -> Position:
        """Returns the first position at which anything has changed. Call `check_depth` first."""
        new = self._unknown(spans)
        self._end_placeholder(new)
        changed = [LAST, *self._take_fuller_reports(new)]
        nodes = [self._node(span) for span in new.values()]
        for node in sorted(nodes, key=attrgetter("span.start_ns")):
            changed += self._add(node)
        before, self._homes = self._homes, find_homes(self._orphans, self.nodes if self.root else None)
        for parent_id in self._orphans.keys() & (before.keys() | self._homes.keys()):
            if before.get(parent_id) != self._homes.get(parent_id):
                changed.append(self._orphans[parent_id].first)
        if (root := self.root) and root.holds_a_loop:
            for parent_id, orphans in self._orphans.items():
                was_at = root.position
                changed += [was_at] if parent_id and root.wait_for(orphans.last) else []
        return min(changed)

    def in_order(self, since: Position = FIRST) -> list[SpanNode]:
        played = [node for node in self.nodes.values() if node.position >= since and node.is_played]
        return sorted(played, key=attrgetter("position"))

    def around(self, node: SpanNode) -> Iterator[RecordedSpan]:
        """The spans that are open when this one ends, innermost first, with placeholders for missing ones."""
        top, parent_id = node, node.parent_id
        while parent_id in self.nodes or parent_id in self._homes:
            if parent := self.nodes.get(parent_id):
                top, parent_id = parent, parent.parent_id
                if parent.is_played and parent.position > node.position and not parent.ended_before(node):
                    yield parent.span
                continue
            adopter_id, attributes = self._homes[parent_id]
            if attributes:
                yield PlaceholderSpan(PLACEHOLDER_NAME, self.id, parent_id, 0, 0, 0, attributes=attributes)
            parent_id = adopter_id
        root = self.root
        if top is root and top.position >= node.position:
            return
        if root is not None and root.position > node.position:
            yield root.span
        elif not (top.span.has_remote_parent and top.position >= node.position):
            yield PlaceholderSpan(PLACEHOLDER_NAME, self.id, MISSING_ROOT_ID, 0, 0, 0)

    def is_rerun_by(self, span: RecordedSpan) -> bool:
        known = self.nodes.get(span.span_id)
        return known is not None and span.is_rerun_of(known.span)

    def let_go(self, before_ns: float) -> list[RecordedSpan]:
        """Returns the spans that ended before that time."""
        self.earliest_ns = max(self.earliest_ns, before_ns)
        gone = [span_id for span_id, node in self.nodes.items() if node.position[0] < before_ns]
        self._orphans = dict(sorted(self._orphans.items(), key=lambda item: item[1].last)[-_MAX_OLD_PARENTS:])
        return [self.nodes.pop(span_id).span for span_id in gone]

    def _unknown(self, spans: Sequence[RecordedSpan]) -> dict[int, RecordedSpan]:
        """Of two reports of one span, the fuller counts."""
        new: dict[int, RecordedSpan] = {}
        for span in spans:
            node = self.nodes.get(span.span_id)
            known = new.get(span.span_id) or (node.span if node else None)
            if known is None or _fullness(span) > _fullness(known):
                new[span.span_id] = span
        return new

    def _node(self, span: RecordedSpan) -> SpanNode:
        self._arrivals += 1
        return SpanNode(span, self.policy, self._arrivals, self.earliest_ns)

    def _take_fuller_reports(self, new: dict[int, RecordedSpan]) -> list[Position]:
        """Leaves in `new` what is still to be added. That is every span, if a report changes the trace's shape."""
        fuller = [self._node(new.pop(span_id)) for span_id in self.nodes.keys() & new.keys()]
        if self.earliest_ns or all(node.has_the_place_of(self.nodes[node.span.span_id]) for node in fuller):
            for node in fuller:
                self.nodes[node.span.span_id].span = node.span
            return [(node.span.start_ns,) for node in fuller]
        new |= {node.span.span_id: node.span for node in (*self.nodes.values(), *fuller)}
        self.nodes, self._orphans, self._roots = {}, {}, []
        return [FIRST]

    def _add(self, node: SpanNode) -> list[Position]:
        """Returns the positions that it has changed."""
        span = node.span
        inside = self._orphans.pop(span.span_id, None)
        if inside is not None and inside.first[0] < self.earliest_ns and node.is_played and span.parent_id:
            self.has_lost_children |= not node.is_work
            node.is_played = node.is_work
        if not span.parent_id:
            self._roots.append(node)
        changed = [min(each.first for each in self._orphans.values())] if not span.parent_id and self._orphans else []
        if inside is not None:
            node.wait_for(inside.last)
        work = inside and inside.under(node)
        if node.is_played:
            work = Orphans.of(node).joined_by(work)
        # A plain span changes nothing, unless it leads its children to another that is played.
        matters = node.is_played or span.span_id in self._homes
        self._skip_ended_parents(node)
        parent_id = node.parent_id
        while work is not None and (parent := self.nodes.get(parent_id)):
            was_at = parent.position
            if parent.wait_for(work.last):
                changed.append(was_at)
                work = work._replace(last=parent.position)
            work, parent_id, matters = work.under(parent), parent.parent_id, matters or parent.is_played
        self.nodes[span.span_id] = node
        if work is not None:
            self._orphans[parent_id] = work.joined_by(self._orphans.get(parent_id))
            changed += [work.first] if matters or parent_id in self._homes else []
        return changed

    def _end_placeholder(self, new: dict[int, RecordedSpan]) -> None:
        """A root that comes after its children were let go cannot take the place of its placeholder, so it ends it."""
        root = next((span for span in new.values() if not span.parent_id), None)
        if root and not self._roots and any(each.first[0] < self.earliest_ns for each in self._orphans.values()):
            ids, times = (self.id, MISSING_ROOT_ID, 0), (root.start_ns, root.end_ns)
            new[root.span_id] = root.copy(parent_id=MISSING_ROOT_ID)
            new[MISSING_ROOT_ID] = PlaceholderSpan(PLACEHOLDER_NAME, *ids, *times, status=root.status)

    def _skip_ended_parents(self, node: SpanNode) -> None:
        """This keeps a chain of spans, each the child of the last, short. It also cuts a ring of spans."""
        while (parent := self.nodes.get(node.parent_id)) and parent.parent_id:
            if parent.is_played and not parent.ended_before(node):
                break
            node.parent_id = parent.parent_id
        top_id = node.parent_id
        while parent := self.nodes.get(top_id):
            top_id = parent.parent_id
        if top_id == node.span.span_id:
            node.parent_id = 0


def _fullness(span: RecordedSpan) -> tuple[int, int]:
    """Log events add messages to a list one at a time."""
    return len(span.values), sum(len(value) for value in span.values.values() if isinstance(value, list))


def with_times(spans: Sequence[RecordedSpan], default_ns: int = 0) -> list[RecordedSpan]:
    """One trace's spans. One that has no times is put where the span before it in the list ended."""
    time_ns = next((span.start_ns for span in spans if span.has_end), default_ns)
    timed = []
    for span in spans:
        timed.append(span if span.has_end or not time_ns else span.copy(end_ns=time_ns))
        time_ns = timed[-1].end_ns if time_ns else 0
    return timed


def check_depth(spans: Sequence[RecordedSpan]) -> None:
    """Raises `TooLargeError`. Each span costs as much as the number of spans that are open around it."""
    if len(spans) <= MAX_SPAN_DEPTH:
        return
    by_id, depths = {span.span_id: span for span in spans}, dict[int, int]()
    for span in spans:
        path: dict[int, None] = {}
        each: RecordedSpan | None = span
        while each is not None and each.span_id not in depths and each.span_id not in path:
            path[each.span_id] = None
            parent = by_id.get(each.parent_id)
            each = parent if parent is not None and each.start_ns <= parent.end_ns else None
        outside = depths.get(each.span_id, 0) if each else 0
        depths.update((span_id, outside + depth) for depth, span_id in enumerate(reversed(path), 1))
        if depths[span.span_id] > MAX_SPAN_DEPTH:
            raise TooLargeError(
                f"trace {span.trace_id:032x}: its spans are nested past the limit of {MAX_SPAN_DEPTH:,} levels"
            )
