"""The parents that a trace awaits, as one export changes them."""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field

from ..._core.loops.arrivals import AwaitedParent
from ..._core.loops.reference import LoopRef
from ..._sources.recordings.nodes import SpanNode

_MAX_AWAITED = 256
MAX_KEPT = 64
"""Of a parent's scores, and of its finished loops."""


@dataclass(slots=True)
class Inheritance:
    """What a span that has come at last takes from the work inside it."""

    takes_over: LoopRef | None = None
    adopts: list[AwaitedParent] = field(default_factory=list)

    @property
    def loops(self) -> list[LoopRef]:
        adopted = (loop for each in self.adopts for loop in (each.loop, *each.finished))
        return list(filter(None, (self.takes_over, *adopted)))


class Parents:
    def __init__(self, known: Mapping[int, AwaitedParent]) -> None:
        self.awaited = dict(known)
        self.changes: dict[int, AwaitedParent | None] = {}
        self.inheritances: dict[int, Inheritance] = {}
        """By span id."""
        self.merged: list[tuple[LoopRef, AwaitedParent]] = []
        """Loops that turn out to have one parent: the one that goes on, and the work of the other."""

    def edit(self, span_id: int) -> AwaitedParent:
        if (parent := self.changes.get(span_id)) is None:
            parent = self.changes[span_id] = self.awaited[span_id] = copy(self.awaited.get(span_id) or AwaitedParent())
        return parent

    def remove(self, span_id: int) -> AwaitedParent:
        self.changes[span_id] = None
        return copy(self.awaited.pop(span_id))

    def arrive(self, path: list[SpanNode], levels: int) -> AwaitedParent:
        """The first of `path` has come, with those above it. What none of them takes awaits the last one's parent.

        That is `levels` above the first. Returns what was known of the first.
        """
        known = self.remove(path[0].span.span_id)
        left = copy(known)
        for node in path:
            self._offer(left, node)
        left.depth += levels if left.depth else 0
        left.contains, left.usage = 0, None  # these go up as the spans are played
        self._merge(left, self.edit(path[-1].parent_id))
        return known

    def forget_oldest(self) -> list[LoopRef]:
        """Parents that were lost would pile up. Returns the loops that nothing is awaited for any more."""
        forgotten = [self.remove(span_id).loop for span_id in list(self.awaited)[:-_MAX_AWAITED]]
        return [
            loop for loop in forgotten if loop and not any(_is_same(each.loop, loop) for each in self.awaited.values())
        ]

    def _offer(self, left: AwaitedParent, node: SpanNode) -> None:
        marks, own = node.marks, _owned_loop(left)
        takes_over = own is not None and not marks.loop_id and (marks.name or (marks.agent and not left.scores))
        if not (takes_over or marks.name or marks.loop_id):
            return
        inheritance = self.inheritances.setdefault(node.span.span_id, Inheritance())
        if takes_over and inheritance.takes_over is None:
            inheritance.takes_over = own
            inheritance.adopts.append(AwaitedParent(finished=left.finished))
        else:
            inheritance.adopts.append(AwaitedParent(own, finished=left.finished, scores=left.scores if own else ()))
        for span_id in [span_id for span_id, each in self.awaited.items() if own and _is_same(each.loop, own)]:
            self.edit(span_id).loop = None
        left.loop, left.finished, left.scores, left.works, left.depth = None, (), (), 0, 0

    def _merge(self, left: AwaitedParent, into: AwaitedParent) -> None:
        own = _owned_loop(left)
        if left.loop is not None and (into.loop is None or (own and into.role != "owner")):
            into.loop, into.role = left.loop, "wrapper" if left.role == "doubtful" else left.role
        elif own is not None and into.loop is not None and own.id != into.loop.id:
            if any(each.id == own.id for each in into.loop.outwards()):
                self.merged.append((own, AwaitedParent(into.loop, scores=into.scores)))
                into.loop = own
            else:
                self.merged.append((into.loop, AwaitedParent(own, scores=left.scores)))
        into.finished = (into.finished + left.finished)[-MAX_KEPT:]
        into.scores = (into.scores + left.scores)[-MAX_KEPT:]
        into.works, into.depth = into.works + left.works, max(into.depth, left.depth)
        note_latest(into, left.started_ns, left.ended_ns)


def note_latest(parent: AwaitedParent, started_ns: int, ended_ns: int) -> None:
    if ended_ns > parent.ended_ns:
        parent.started_ns, parent.ended_ns = started_ns, ended_ns


def _owned_loop(parent: AwaitedParent) -> LoopRef | None:
    return parent.loop if parent.role == "owner" and parent.loop and parent.loop.is_provisional else None


def _is_same(loop: LoopRef | None, other: LoopRef) -> bool:
    return loop is not None and loop.id == other.id
