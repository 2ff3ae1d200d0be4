"""The rule for recorded spans whose parent is missing, because it never ended or was lost.

They go under the span that held them in time, if the trace has ended and that span is plain to see; or else under the
trace. There their work joins the loop, unless it shows that its missing parent is a loop of its own.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ..._core import names
from ..spans.dialects import genai
from .nodes import Position, SpanNode, latest_start
from .span import RecordedSpan

PLACEHOLDER_NAME = "missing span"


class PlaceholderSpan(RecordedSpan):
    """Takes the place of a parent that is missing."""


@dataclass(slots=True)
class _Orphans:
    """The spans under one missing parent. The counts are of the work that no loop among them has taken."""

    last: Position = ()
    started_ns: float = math.inf
    calls: int = 0
    iterations: int = 0
    name: str = ""
    """The `loopguard.name` on the iterations."""

    def add(self, node: SpanNode, *above: SpanNode) -> None:
        self.last, self.started_ns = max(self.last, node.position), min(self.started_ns, node.span.start_ns)
        is_apart = any(each.marks.loop_id or each.span.has_remote_parent for each in (node, *above))
        if is_apart or any(each.marks.name for each in above):
            return
        self.calls += node.is_call and not any(each.marks.agent for each in above)
        if node.is_iteration:
            self.iterations, self.name = self.iterations + 1, max(self.name, node.marks.name or "")


class Home(NamedTuple):
    """Where the spans of one missing parent go, if that is not right under the trace."""

    adopter_id: int
    placeholder: dict[str, str] | None
    """The attributes for a span in between, if the missing parent must be a loop."""


def find_homes(paths: Iterable[list[SpanNode]], ended_trace: Mapping[int, SpanNode] | None) -> dict[int, Home]:
    """By missing parent. Each path is a span that is played, and those above it.

    While a trace runs, a span that held them in time may only be their parent's sibling.
    """
    by_parent: dict[int, _Orphans] = defaultdict(_Orphans)
    for path in paths:
        by_parent[path[-1].parent_id].add(*path)
    adopters = _find_adopters(by_parent, ended_trace) if ended_trace and len(by_parent) > 1 else {}
    by_adopter: dict[int, dict[int, _Orphans]] = {}
    for parent_id, orphans in by_parent.items():
        by_adopter.setdefault(adopters.get(parent_id, 0), {})[parent_id] = orphans
    loops = {key: each for siblings in by_adopter.values() for key, each in _find_loops(siblings).items()}
    return {key: Home(adopters.get(key, 0), loops.get(key)) for key in adopters.keys() | loops.keys()}


def _find_adopters(by_parent: Mapping[int, _Orphans], nodes: Mapping[int, SpanNode]) -> dict[int, int]:
    """Go inwards through the spans that held them in time, and stop where two ran side by side."""
    waiting = [node for node in nodes.values() if node.is_played and node.parent_id and not node.is_call]
    waiting.sort(key=lambda node: -node.span.start_ns)
    begun: list[SpanNode] = []
    adopters: dict[int, int] = {}
    for parent_id, orphans in sorted(by_parent.items(), key=lambda item: (item[1].started_ns, -item[1].last[0])):
        while waiting and waiting[-1].span.start_ns <= orphans.started_ns:
            begun.append(waiting.pop())
        begun = [node for node in begun if node.position[0] >= orphans.started_ns]
        holders = {node.span.span_id: node for node in begun if node.position > orphans.last} if parent_id else {}
        inside: dict[int, list[int]] = {}
        for span_id, node in holders.items():
            outer_id = node.parent_id
            while outer_id and outer_id not in holders:
                outer_id = nodes[outer_id].parent_id if outer_id in nodes else adopters.get(outer_id, 0)
            inside.setdefault(outer_id, []).append(span_id)
        while len(inner := inside.get(adopters.get(parent_id, 0), [])) == 1:
            adopters[parent_id] = inner[0]
    return adopters


def _find_loops(by_parent: Mapping[int, _Orphans]) -> dict[int, dict[str, str]]:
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


def _overlapping(ordered: Mapping[int, _Orphans]) -> set[int]:
    found: set[int] = set()
    latest_id, latest_ns = 0, 0.0
    for parent_id, each in ordered.items():
        if latest_start(each.started_ns) < latest_ns:
            found |= {parent_id, latest_id}
        if each.last[0] > latest_ns:
            latest_id, latest_ns = parent_id, each.last[0]
    return found
