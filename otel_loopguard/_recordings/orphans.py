"""The one rule for spans whose parent is missing, because it has not ended yet or was lost.

Their work belongs to the trace's loop, unless it shows that its missing parent is a loop of its own.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from .. import _names as names
from .._sources.dialects import genai
from .nodes import Position, SpanNode
from .span import RecordedSpan

PLACEHOLDER_NAME = "missing span"
_MILLISECOND_NS = 1_000_000


class PlaceholderSpan(RecordedSpan):
    """Takes the place of a parent that is missing."""


class Orphans(NamedTuple):
    """The spans under one missing parent. The counts are of the work that no loop among them has taken."""

    first: Position
    last: Position
    started_ns: int
    calls: int = 0
    iterations: int = 0
    name: str = ""
    """The `loopguard.name` on the iterations."""

    @classmethod
    def of(cls, node: SpanNode) -> Orphans:
        is_loose = node.marks.loop_id is None and not node.span.has_remote_parent
        is_call, is_iteration = is_loose and node.is_call, is_loose and node.is_iteration
        name = (is_iteration and node.marks.name) or ""
        return cls(node.position, node.position, node.span.start_ns, is_call, is_iteration, name)

    def under(self, node: SpanNode) -> Orphans:
        """What is left of them as seen from outside a span that they are in."""
        if node.marks.name or node.marks.loop_id or node.span.has_remote_parent:
            return Orphans(self.first, self.last, self.started_ns)
        return self._replace(calls=0) if node.marks.agent else self

    def joined_by(self, other: Orphans | None) -> Orphans:
        if other is None:
            return self
        return Orphans(
            min(self.first, other.first),
            max(self.last, other.last),
            min(self.started_ns, other.started_ns),
            self.calls + other.calls,
            self.iterations + other.iterations,
            max(self.name, other.name),
        )


def group_orphans(by_parent: Mapping[int, Orphans]) -> dict[int, dict[str, str]]:
    """The missing parents that must be loops, each with the attributes for its placeholder.

    Calls are an agent's when there are several, and they ran at the same time as work under another parent.
    Iterations are a loop's when they follow another parent's, and are several, overlap those, or differ in name.
    """
    if len(by_parent) < 2:
        return {}
    working = [(each.started_ns, key, each) for key, each in by_parent.items() if each.calls or each.iterations]
    ordered = {parent_id: each for _, parent_id, each in sorted(working) if parent_id}
    loops = {
        parent_id: {genai.OPERATION: "invoke_agent", "gen_ai.agent.name": _title(parent_id)}
        for parent_id in _overlapping(ordered)
        if ordered[parent_id].calls > 1 and not ordered[parent_id].iterations
    }
    scored = {parent_id: each for parent_id, each in ordered.items() if each.iterations}
    first_id, overlapping = next(iter(scored), 0), _overlapping(scored)
    apart = [
        parent_id
        for parent_id, each in list(scored.items())[1:]
        if each.iterations > 1 or parent_id in overlapping or each.name != scored[first_id].name
    ]
    for parent_id in [first_id, *apart] if apart else ():
        loops[parent_id] = {names.NAME: scored[parent_id].name or _title(parent_id)}
    return loops


def _title(parent_id: int) -> str:
    return f"{PLACEHOLDER_NAME} {parent_id:016x}"


def _overlapping(ordered: Mapping[int, Orphans]) -> set[int]:
    found: set[int] = set()
    latest_id, latest_ns = 0, 0.0
    for parent_id, each in ordered.items():
        # JavaScript's SDK rounds a start down to the millisecond.
        slack_ns = 0 if each.started_ns % _MILLISECOND_NS else _MILLISECOND_NS
        if each.started_ns + slack_ns < latest_ns:
            found |= {parent_id, latest_id}
        if each.last[0] > latest_ns:
            latest_id, latest_ns = parent_id, each.last[0]
    return found
