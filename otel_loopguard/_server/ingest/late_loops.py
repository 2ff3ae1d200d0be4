"""Tells the guard what late parents show about one trace's loops."""

from collections.abc import Iterable
from typing import Any

from ..._core.decision import Action
from ..._core.loops.adoption import LoopAdopted, LoopTakenOver
from ..._core.loops.arrivals import AwaitedParent
from ..._core.loops.facts import CallsMade, Ending, IdentitySeen, LoopClosed, UsageReported
from ..._core.loops.identity import NOBODY, Identity
from ..._core.loops.reference import Address, LoopRef
from ..._core.steps import Usage
from ..._guard.core import GuardCore
from ..._sources.recordings.ordering import MISSING_ROOT_ID
from ..._sources.recordings.span import RecordedSpan
from ..._sources.values import to_label


class LateLoops:
    def __init__(self, guard: GuardCore, trace_id: int) -> None:
        self._guard, self._trace_id = guard, trace_id

    def trace_loop(self, started_ns: int) -> LoopRef:
        """The trace's own loop. It stays open until the root span comes, unless that ended after `started_ns`."""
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
        if loop.outer is not None:
            self._move(loop, loop.outer, time_ns)
        self._guard.record([LoopTakenOver(loop, time_ns)])

    def describe(self, loop: LoopRef, time_ns: int, **changes: Any) -> None:
        if known := self._guard.find_loop(loop):
            self._guard.record([LoopTakenOver(known.ref.replace(**changes), time_ns)])

    def identify(self, loop: LoopRef, identity: Identity, time_ns: int) -> LoopRef:
        """A late span may be the first to say whom a loop's work was for. Returns the loop as it is now."""
        if identity == NOBODY or (known := self._guard.find_loop(loop)) is None:
            return loop
        is_news = identity != known.identity and len(identity.accounts) >= len(known.identity.accounts)
        if is_news and not known.identity.user_id:
            self._guard.record([IdentitySeen(known.ref, time_ns, identity=identity)])
        return known.ref

    def adopt(self, loop: LoopRef, inside: list[AwaitedParent], time_ns: int, latest: Iterable[CallsMade] = ()) -> None:
        """Finished loops become inner ones. A provisional one was this loop all along, so it hands over and ends."""
        children: list[tuple[LoopRef, AwaitedParent | None]] = [(each.loop, each) for each in inside if each.loop]
        children += [(child, None) for each in inside for child in each.finished]
        # The outermost go first, since their totals include those of the loops inside them.
        for child, own in sorted(children, key=lambda pair: len(self._addresses_around(pair[0]))):
            if own is None:
                self._move(child, loop, time_ns)
            elif known := self._guard.find_loop(child):
                action, finding, _ = known.state.verdict
                calls = tuple(fact for fact in latest if fact.loop.id == child.id)
                stop = finding if action is Action.STOP else None
                self._move(child, loop, time_ns, scores=own.scores, calls=calls, stop=stop)
                self.close(child, time_ns)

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
        for loop in reversed(list(tree.loops.values())):
            if loop.is_open and (own is None or loop.ref.id != own.id):
                self.close(loop.ref, root.end_ns, ending)
        trace_closed = LoopClosed(tree.root.ref, root.end_ns, root.span_id, ending=ending)
        self._guard.record([trace_closed])
        if own is not None:
            # A trace answers for the loop that ended last, and that loop's end can open the trace's own.
            self.close(own, root.end_ns, ending)
            self._guard.record([trace_closed])

    def close_request(self, last: RecordedSpan) -> None:
        """The trace has nothing more open in the process that sent this, though it may send that another request."""
        if tree := self._guard.store.get(self._trace_id):
            self._guard.record([LoopClosed(tree.root.ref, last.end_ns, ending=_ending(last), may_resume=True)])

    def _move(self, child: LoopRef, into: LoopRef, time_ns: int, **handed_over: Any) -> None:
        known, have_counted = self._guard.find_loop(child), self._addresses_around(child)
        if known is None or any(each.address == child.address for each in into.outwards()):
            return
        if handed_over or into.address not in have_counted:
            state = known.state
            usage = Usage(state.input_tokens, state.output_tokens, state.cached_tokens, cost_usd=state.cost_usd)
            usage.estimated_tokens, usage.estimated_cost_usd = state.estimated_tokens, state.estimated_cost_usd
            totals = UsageReported(known.ref, time_ns, usage=usage, steps=state.steps, tool_calls=state.tool_calls)
            self._guard.record([LoopAdopted(into, time_ns, child=totals, have_counted=have_counted, **handed_over)])

    def _addresses_around(self, loop: LoopRef) -> set[Address]:
        """Its own too. Each is looked up, because a loop that has been adopted is no longer where it began."""
        addresses: set[Address] = set()
        ref: LoopRef | None = loop
        while ref is not None and ref.address not in addresses:
            addresses.add(ref.address)
            known = None if ref.kind == "joined" else self._guard.find_loop(ref)
            ref = (known.ref if known else ref).outer
        return addresses


def _ending(span: RecordedSpan) -> Ending:
    return "completed" if span.status.is_ok else "failed"
