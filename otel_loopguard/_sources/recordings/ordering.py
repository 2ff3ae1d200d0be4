"""Puts a trace's spans in the order in which a live processor would have seen them end."""

from collections.abc import Container, Iterator, Sequence
from functools import cached_property
from operator import attrgetter

from ..._core.policy import Policy
from .errors import TooLargeError
from .nodes import SpanNode
from .orphans import PLACEHOLDER_NAME, Home, PlaceholderSpan, find_homes
from .span import RecordedSpan

MAX_SPAN_DEPTH = 2000
MISSING_ROOT_ID = 2**64 - 1


class RecordedTrace:
    """Some or all spans of one trace. What it says does not depend on their order."""

    def __init__(self, spans: Sequence[RecordedSpan], policy: Policy, also_play: Container[int] = ()) -> None:
        """`also_play` has the ids of spans that matter although they say nothing. Raises `TooLargeError`."""
        _check_depth(spans)
        self.id = spans[0].trace_id
        self.nodes: dict[int, SpanNode] = {}
        fullest: dict[int, RecordedSpan] = {}
        for span in spans:
            if span.span_id not in fullest or len(span.values) > len(fullest[span.span_id].values):
                fullest[span.span_id] = span
        nodes = [SpanNode(span, policy, n, span.span_id in also_play) for n, span in enumerate(fullest.values())]
        for node in sorted(nodes, key=attrgetter("span.start_ns")):
            self._skip_ended_parents(node)
            self.nodes[node.span.span_id] = node
        self.roots = [node for node in self.nodes.values() if not node.span.parent_id]
        self.root = self.roots[0] if len(self.roots) == 1 else None
        """Several spans without a parent are taken as siblings."""
        self._played = [node for node in self.nodes.values() if node.is_played]
        for node in self._played:
            self._hold_open_around(node)

    def in_order(self) -> list[SpanNode]:
        return sorted(self._played, key=attrgetter("position"))

    def outwards(self, node: SpanNode) -> list[SpanNode]:
        """The span, and those above it as far as they are here."""
        path = [node]
        while parent := self.nodes.get(path[-1].parent_id):
            path.append(parent)
        return path

    def around(self, node: SpanNode) -> Iterator[RecordedSpan]:
        """The spans that are open when this one ends, innermost first, with placeholders for missing ones."""
        top, parent_id = node, node.parent_id
        while parent_id in self.nodes or (parent_id and parent_id in self._homes):
            if parent := self.nodes.get(parent_id):
                top, parent_id = parent, parent.parent_id
                if parent.is_open_around(node):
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

    @cached_property
    def _homes(self) -> dict[int, Home]:
        return find_homes(map(self.outwards, self._played), self.nodes if self.root else None)

    def _hold_open_around(self, node: SpanNode) -> None:
        path, last = self.outwards(node), node.position
        if path[-1].parent_id and self.root and self.root.holds_a_loop:
            path.append(self.root)
        for outer in path[1:]:
            if outer.wait_for(last):
                last = outer.position

    def _skip_ended_parents(self, node: SpanNode) -> None:
        """This keeps a chain of spans, each the child of the last, short. It also cuts a ring of spans."""
        while (parent := self.nodes.get(node.parent_id)) and parent.parent_id:
            if parent.is_played and not parent.ended_before(node):
                break
            node.parent_id = parent.parent_id
        if self.outwards(node)[-1].parent_id == node.span.span_id:
            node.parent_id = 0


def with_times(spans: Sequence[RecordedSpan], default_ns: int = 0) -> list[RecordedSpan]:
    """One trace's spans. One that has no times is put where the span before it in the list ended."""
    time_ns = next((span.start_ns for span in spans if span.has_end), default_ns)
    timed = []
    for span in spans:
        timed.append(span if span.has_end or not time_ns else span.copy(end_ns=time_ns))
        time_ns = timed[-1].end_ns if time_ns else 0
    return timed


def _check_depth(spans: Sequence[RecordedSpan]) -> None:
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
