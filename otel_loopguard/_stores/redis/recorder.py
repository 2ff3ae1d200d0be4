"""Turns one tracker's events into entries. It runs inside span hooks, so it only queues them."""

from __future__ import annotations

from itertools import groupby
from typing import Any

from ..._engine.guard import Guard
from ..._engine.policy import Policy
from ..._engine.steps import Usage
from ..._registry.events import Decided, Event, IterationEnded, LoopEnded, LoopStarted, UsageAdded
from ..._registry.records import Loop, Node, Trace
from ..._sources.membership import marks_of
from ..._sources.tracker import Tracker
from .entries import LINK, WHOLE, Entry, Key, Kind, entry_id, rules_of
from .guard import SharedGuard
from .ledger import Verdict, dump_verdict
from .mirror import copy_counts, id_in_log, is_from_the_log
from .replica import Replica
from .syncer import Syncer

_NO_USAGE = Usage()


def key_of(loop: Loop) -> Key:
    return loop.id if loop.kind == "joined" else loop.trace_id


def remote_parent(node: Node | None) -> list[Any] | None:
    """For a span under a parent in another process, its `Entry.via`."""
    while node is not None and node.parent is not None:
        node = node.parent
    span = node.span() if node else None
    if span is None or span.parent is None:
        return None
    return [f"{span.parent.span_id:016x}", span.start_time or 0]


class Recorder:
    def __init__(self, tracker: Tracker, syncer: Syncer, *, judges_inline: bool) -> None:
        self._registry, self._syncer, self._judges_inline = tracker.registry, syncer, judges_inline

    def make_guard(self, loop: Loop, policy: Policy, started_ns: int) -> Guard:
        guard = SharedGuard(loop, policy, started_ns, self._syncer)
        trace = None if loop.kind == "joined" else self._registry.traces.get(loop.trace_id)
        guard.root_ns = _root_ns(trace)
        if loop.kind == "trace":
            guard.via = remote_parent(trace.root if trace else None)
        # Other processes may have had iterations of these, and of a loop that was open at a fork.
        is_partial = guard.root_ns is None and id_in_log(loop) == WHOLE
        guard.follows_log = is_partial or started_ns < self._syncer.forked_ns or not self._judges_inline
        if is_partial:
            self._start_from_log(loop, guard)
        return guard

    def listen(self, event: Event) -> None:
        if self._syncer.is_closed:
            return
        if type(event) is IterationEnded:
            self._iteration(event)
        elif type(event) is UsageAdded:
            self._usage(event)
        elif type(event) is LoopStarted:
            self.describe(event.loop, event.loop.anchor, event.time_ns)
        elif type(event) is Decided and not is_from_the_log(event):
            self._verdict(event)
        elif type(event) is LoopEnded and (event.ending != "abandoned" or id_in_log(event.loop) != WHOLE):
            self._end(event)

    def follow(self, loop: Loop) -> Replica:
        """Have the loop kept in line with its log."""
        replica = self.replica(key_of(loop))
        replica.loops.add(loop)
        return replica

    def replica(self, key: Key) -> Replica:
        return self._syncer.replica(key, self._registry.expiry_seconds)

    def describe(self, loop: Loop, node: Node | None, time_ns: int) -> None:
        """Put the loop and those around it in their logs, unless they are there as they are now."""
        with self._registry.lock, self._syncer.lock:
            trace = self._registry.traces.get(loop.trace_id)
            loops = [*loop.outwards(), *([trace.loop] if trace and trace.loop else [])]
            for each in dict.fromkeys(reversed(loops)):
                self._open(each, trace, node)
            for each in loops:
                if each.kind == "joined" and trace and trace.loop:
                    self._link(each, trace.loop, time_ns)

    def _start_from_log(self, loop: Loop, guard: SharedGuard) -> None:
        """So that the first span of a worker who has asked already gets its true number and state."""
        with self._syncer.lock:
            if replica := self._syncer.replicas.get(key_of(loop)):
                fold = replica.hopeful.fold
                if shared := fold.host(guard.via) or fold.loops.get(WHOLE):
                    copy_counts(shared.guard, guard, with_iterations=True)
                    guard.input_tokens = guard.output_tokens = 0  # or they would count as that span's
                    guard.cost_usd = None

    def _open(self, loop: Loop, trace: Trace | None, node: Node | None) -> None:
        replica, guard, own_id = self.follow(loop), loop.guard, id_in_log(loop)
        root_ns = getattr(guard, "root_ns", None)
        anchor = trace.root if trace and trace.loop is loop else loop.anchor
        before = replica.described.get(own_id)
        target = marks_of(anchor).target if anchor else before and before[0][2]
        rank = 1 + (root_ns is not None or (loop.kind == "joined" and anchor is not None)) + 2 * bool(loop.name)
        # A policy that was copied from the log is not this process's to describe again.
        known = root_ns, loop.name, target
        if before and before[0] == known and before[1] >= rank:
            return
        if loop.kind == "trace" and root_ns is not None:
            if before and before[0][0] != root_ns:
                replica.described.clear()
            self._add(replica, loop, "root", root_ns, (root_ns,))
        replica.note_described(own_id, known, rank)
        outer = None if loop.kind == "joined" else loop.outer
        outer_id = outer and (LINK + outer.id if outer.kind == "joined" else id_in_log(outer))
        lends_steps = loop.kind == "agent" and outer is not None and guard.policy is outer.guard.policy
        data = [loop.kind, loop.name, rules_of(guard.policy), target, rank, outer_id, lends_steps]
        same_as = (data, root_ns) if own_id == WHOLE else (data, guard.started_ns)
        via = None if own_id == WHOLE else remote_parent(loop.anchor or node)
        self._add(replica, loop, "open", guard.started_ns, same_as, data, via)

    def _link(self, joined: Loop, whole: Loop, time_ns: int) -> None:
        replica, link = self.follow(whole), LINK + joined.id
        if link not in replica.described:
            replica.note_described(link, (), 0)
            data = ["joined", joined.name, "{}", None, 1, None, False]
            self._add(replica, whole, "open", time_ns, (time_ns,), data, loop_id=link)

    def _iteration(self, event: IterationEnded) -> None:
        loop, score = event.loop, event.score
        data = score and [score.value, score.higher_is_better, score.target, score.output_ref]
        with self._registry.lock, self._syncer.lock:
            via = self._note_work(event, replica := self.follow(loop))
            self._add(replica, loop, "iteration", event.time_ns, (event.span_id, event.time_ns), data, via)
            if isinstance(loop.guard, SharedGuard):
                loop.guard.shared_through = max(loop.guard.shared_through, event.number)

    def _usage(self, event: UsageAdded) -> None:
        usage = event.usage or _NO_USAGE
        tokens = usage.input_tokens, usage.output_tokens, usage.cached_tokens
        with self._registry.lock, self._syncer.lock:
            via = self._note_work(event, self.follow(event.loop))
            # A log adds it to the loops around, as far as they are its own.
            for hop, (_, (loop, *_)) in enumerate(groupby(event.loop.outwards(), key_of)):
                identity = event.span_id, event.time_ns, hop
                # A joined loop has a step limit of its own, which its trace's must not undercut.
                steps = 0 if hop and loop.kind == "trace" else event.steps
                data = [steps, event.tool_calls, *tokens, usage.cost_usd]
                self._add(self.follow(loop), loop, "usage", event.time_ns, identity, data, None if hop else via)

    def _note_work(self, event: IterationEnded | UsageAdded, replica: Replica) -> Any:
        loop, node = event.loop, event.node
        # A joined loop may have moved to another trace since it started.
        if id_in_log(loop) not in replica.described or any(each.kind == "joined" for each in loop.outwards()):
            self.describe(loop, node, event.time_ns)
        span = node.span() if node else None
        via = None if loop.kind == "joined" else remote_parent(node)
        for each in loop.outwards():
            if isinstance(guard := each.guard, SharedGuard):
                guard.context = span.context if span else guard.context
                if each.kind == "trace":
                    guard.via = via
                    guard.follows_log |= via is not None
        return via if loop.kind == "trace" else None

    def _verdict(self, event: Decided) -> None:
        loop, decision = event.loop, event.decision
        verdict = Verdict.of(decision)
        data = dump_verdict(verdict, decision.totals.iterations)
        via = getattr(loop.guard, "via", None)
        with self._syncer.lock:
            self._add(self.follow(loop), loop, "verdict", event.time_ns, (event.time_ns, data[:3]), data, via)

    def _end(self, event: LoopEnded) -> None:
        loop, time_ns = event.loop, event.time_ns
        with self._registry.lock, self._syncer.lock:
            replica = self.follow(loop)
            self._add(replica, loop, "end", time_ns, (time_ns,))
            trace = self._registry.traces.get(loop.trace_id)
            if loop.kind == "joined" and trace and trace.loop:
                replica = self.follow(trace.loop)
                if replica.described.pop(LINK + loop.id, None):
                    self._add(replica, trace.loop, "end", time_ns, (time_ns,), loop_id=LINK + loop.id)

    def _add(
        self,
        replica: Replica,
        loop: Loop,
        kind: Kind,
        time_ns: int,
        identity: tuple[Any, ...],
        data: Any = None,
        via: Any = None,
        *,
        loop_id: str | None = None,
    ) -> None:
        loop_id = id_in_log(loop) if loop_id is None else loop_id
        guard = loop.guard
        root_ns, binding = (guard.root_ns, guard.bound_to) if isinstance(guard, SharedGuard) else (None, None)
        # A span that is fed again may land in another loop of its trace, and must still count once.
        is_work = kind in ("iteration", "usage")
        own_id = entry_id(kind, None if is_work else loop_id, *identity)
        entry = Entry(kind, own_id, time_ns, self._syncer.writer, loop_id, data, root_ns, via, binding and binding[0])
        self._syncer.add(replica, entry)


def _root_ns(trace: Trace | None) -> int | None:
    """When the trace began, if it began in this process."""
    if trace is None:
        return None
    if trace.loop is not None and isinstance(trace.loop.guard, SharedGuard):
        return trace.loop.guard.root_ns
    span = trace.root.span() if trace.root else None
    return span.start_time if span is not None and span.parent is None else None
