"""Tells the guard what late parents show about one trace's loops."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ..._engine.decision import Action
from ..._engine.steps import Usage
from ..._guard.core import GuardCore
from ..._loops.adoption import LoopAdopted, LoopTakenOver
from ..._loops.arrivals import AwaitedParent
from ..._loops.facts import CallsMade, Ending, LoopClosed
from ..._loops.loop import Loop
from ..._loops.reference import LoopRef
from ..._recordings.ordering import MISSING_ROOT_ID
from ..._recordings.span import RecordedSpan
from ..._sources.values import to_label


class LateLoops:
    def __init__(self, guard: GuardCore, trace_id: int) -> None:
        self._guard, self._trace_id = guard, trace_id

    def trace_loop(self, started_ns: int) -> LoopRef:
        """It is held open until its root comes, unless that has ended since this time."""
        tree = self._guard.store.get(self._trace_id)
        loop = tree.root.ref if tree else LoopRef.of_tree(self._trace_id, self._guard.policy, started_ns)
        is_over = tree and tree.arrivals and not tree.root.has_span and started_ns < tree.arrivals.latest_ns
        span_id = None if is_over else MISSING_ROOT_ID
        is_current = loop.span_id == span_id and loop.policy is self._guard.policy and tree and tree.root.has_span
        return loop if is_current else loop.replace(span_id=span_id, policy=self._guard.policy)

    def for_tracker(self, loop: LoopRef) -> LoopRef:
        """The tracker takes it for the trace, which has no name and the top-level policy. The tree keeps its own."""
        if loop.name is None and loop.policy is self._guard.policy:
            return loop
        return loop.replace(name=None, policy=self._guard.policy)

    def take_over(self, loop: LoopRef, time_ns: int) -> None:
        """`loop` has the id of a provisional one, and the rest from its own span."""
        if (known := self._guard.find_loop(loop)) is None:
            return
        if loop.outer is not None and _can_move(known, loop.outer):
            self._guard.record([_adopted(loop.outer, known, time_ns)])
        self._guard.record([LoopTakenOver(loop, time_ns)])

    def describe(self, loop: LoopRef, time_ns: int, **changes: Any) -> None:
        if known := self._guard.find_loop(loop):
            self._guard.record([LoopTakenOver(known.ref.replace(**changes), time_ns)])

    def adopt(self, loop: LoopRef, inside: AwaitedParent, time_ns: int, latest: Iterable[CallsMade] = ()) -> None:
        """The finished loops are inner ones. The provisional one was this loop all along, so it ends."""
        for child in filter(None, map(self._guard.find_loop, inside.finished)):
            if _can_move(child, loop):
                self._guard.record([_adopted(loop, child, time_ns)])
        if inside.loop is not None and (own := self._guard.find_loop(inside.loop)) and not _is_inside(loop, own.ref):
            action, finding, _ = own.state.verdict
            stop = finding if action is Action.STOP else None
            calls = tuple(fact for fact in latest if fact.loop.id == own.ref.id)
            self._guard.record([_adopted(loop, own, time_ns, scores=inside.scores, stop=stop, calls=calls)])
            self.close(inside.loop, time_ns)

    def close(self, loop: LoopRef | None, time_ns: int, ending: Ending = "completed") -> None:
        """Only a provisional loop. Any other has a process that will close it."""
        if loop is not None and loop.is_provisional:
            self._guard.record([LoopClosed(loop, time_ns, ending=ending)])

    def close_trace(self, root: RecordedSpan, inside: AwaitedParent | None) -> None:
        if (tree := self._guard.store.get(self._trace_id)) is None:
            return
        own, ending = inside.loop if inside else None, _ending(root)
        if own is not None and (known := self._guard.find_loop(own)) and known.ref.name is None:
            self.describe(own, root.end_ns, title=to_label(root.name) or known.ref.title)
        # The root's own loop ends last, which makes it the one that the trace answers for.
        others = [loop.ref for loop in reversed(list(tree.loops.values())) if not own or loop.ref.id != own.id]
        for loop in (*others, own):
            self.close(loop, root.end_ns, ending)
        self._guard.record([LoopClosed(tree.root.ref, root.end_ns, root.span_id, ending=ending)])

    def close_request(self, last: RecordedSpan) -> None:
        """The trace has nothing more open in the process that sent this, though it may send that another request."""
        if tree := self._guard.store.get(self._trace_id):
            self._guard.record([LoopClosed(tree.root.ref, last.end_ns, ending=_ending(last), may_resume=True)])


def _can_move(child: Loop, into: LoopRef) -> bool:
    return not _is_inside(child.ref, into) and not _is_inside(into, child.ref)


def _is_inside(loop: LoopRef, outer: LoopRef) -> bool:
    return any(each.address == outer.address for each in loop.outwards())


def _adopted(loop: LoopRef, child: Loop, time_ns: int, **more: Any) -> LoopAdopted:
    state = child.state
    usage = Usage(state.input_tokens, state.output_tokens, state.cached_tokens, cost_usd=state.cost_usd)
    return LoopAdopted(
        loop, time_ns, child=child.ref, usage=usage, steps=state.steps, tool_calls=state.tool_calls, **more
    )


def _ending(span: RecordedSpan) -> Ending:
    return "completed" if span.status.is_ok else "failed"
