"""Brings a loop in memory into line with its log, and announces each shared verdict in one process only.

To announce a verdict, a process appends an entry whose id is the same in every process that would. The server keeps
the first, and its writer tells its outputs. That entry also makes a stop final.
"""

from __future__ import annotations

import threading
import weakref
from dataclasses import replace
from operator import attrgetter
from time import time_ns
from typing import TYPE_CHECKING

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan

from ..._engine.decision import Action
from ..._engine.guard import Guard
from ..._registry.events import Decided, Event
from ..._registry.memory import Registry
from ..._registry.records import Loop, Trace
from ..._sources.update import Update
from .entries import WHOLE, Entry, entry_id
from .fold import SharedLoop
from .guard import SharedGuard
from .ledger import GO_ON, Ledger, Verdict, dump_verdict
from .replica import Replica
from .snapshot import copy_trajectory
from .view import Subject, View

if TYPE_CHECKING:
    from .syncer import Syncer

_USAGE = ("steps", "tool_calls", "input_tokens", "output_tokens", "cached_tokens", "cost_usd", "started_ns")
_JUDGING = attrgetter("mode", "budget", "convergence")
_NO_RESOURCE = Resource.get_empty()
_publishing = threading.local()


def id_in_log(loop: Loop) -> str:
    return WHOLE if loop.kind in ("trace", "joined") else loop.id


def registry_of(loop: Loop) -> Registry:
    registry: Registry = loop.owner.registry  # type: ignore[attr-defined]
    return registry


def is_from_the_log(event: Event) -> bool:
    return any(event is each for each in getattr(_publishing, "events", ()))


def is_superseded(root_ns: int | None, ledger: Ledger) -> bool:
    """Whether the log is that of another trace with the same id."""
    return root_ns is not None and ledger.root_ns not in (None, root_ns)


def mirror(syncer: Syncer, view: View, replica: Replica, loop: Loop) -> None:
    """Call it with no lock held."""
    with registry_of(loop).lock, syncer.lock:
        events = _Mirror(syncer, view, replica, loop).run() if isinstance(loop.guard, SharedGuard) else []
    if events:
        context = getattr(loop.guard, "context", None)
        cause = ReadableSpan("", context, resource=_NO_RESOURCE) if context else None
        _publishing.events = events
        try:
            loop.owner.publish(events, cause)
        finally:
            _publishing.events = ()


def copy_counts(source: Guard, guard: SharedGuard, *, with_iterations: bool) -> None:
    for name in _USAGE:
        setattr(guard, name, getattr(source, name))
    guard.latest_ns = max(guard.latest_ns, source.latest_ns)
    if with_iterations:
        best = guard.trajectory.best_iteration if guard.trajectory else 0
        if source.trajectory and source.trajectory.best_iteration > best:
            guard.release_history()  # measured progress outranks whatever the detectors suspect
        guard.trajectory = source.trajectory and copy_trajectory(source.trajectory)
        guard.iterations = guard.shared_through = source.iterations
        guard.state, guard._is_last_scored = source.state, source._is_last_scored


class _Mirror:
    def __init__(self, syncer: Syncer, view: View, replica: Replica, loop: Loop) -> None:
        self._syncer, self._view, self._replica, self._loop = syncer, view, replica, loop
        self._ledger = view.ledger(replica)

    @property
    def _guard(self) -> SharedGuard:
        assert isinstance(self._loop.guard, SharedGuard)
        return self._loop.guard

    def run(self) -> list[Event]:
        loop, registry = self._loop, registry_of(self._loop)
        trace = registry.traces.get(loop.trace_id) or registry.traces.get(loop.id) or Trace(loop.trace_id)
        update = Update(registry, trace, loop.owner, time_ns())
        if is_superseded(self._guard.root_ns, self._ledger):
            self._go_on_alone(update)
            return update.events
        subject = self._subject(trace)
        self._bind(subject.loop if subject else None, update)
        if subject is None:
            self._guard.follows_log &= id_in_log(loop) == WHOLE  # an inner loop has been dropped to make room
            return update.events
        guard, shared = self._guard, subject.loop
        guard.follows_log |= shared.writer not in (None, self._syncer.writer)
        if not guard.follows_log:
            return update.events
        self._copy(subject)
        if shared.is_open and guard.root_ns is not None and not loop.is_started and not trace.is_finished:
            loop.anchor = trace.root  # the coordinator's, so that it ends with the root span
            update.locator.start(loop, guard.started_ns)
        verdict = self._view.verdict(subject)
        if shared.id == id_in_log(loop):
            self._show(verdict, subject)
            is_settled = self._announce(verdict, subject, update)
        else:  # a worker in another process's named loop, which announces its own verdicts
            stop = None if verdict.is_stopped else self._view.stop_over(subject)
            self._show(Verdict(Action.STOP, stop, True) if stop else verdict, subject)
            is_settled = True
        update.locator.watch(loop)
        has_no_span = loop.anchor is None if loop.kind == "joined" else loop.kind == "trace" and trace.is_finished
        if is_settled and guard.is_stopped and has_no_span:
            update.end(loop, "completed")
        return update.events

    def _go_on_alone(self, update: Update) -> None:
        """A newer trace has this one's id, and its log. Only the brake is meant for both."""
        guard, whole = self._guard, self._view.whole(self._replica.key)
        guard.follows_log = False
        if whole and whole.loop.is_braked and update.trace.loop is self._loop and not update.trace.is_finished:
            guard.stop_by_hand()
            update.announce(self._loop)

    def _subject(self, trace: Trace) -> Subject | None:
        guard, fold = self._guard, self._ledger.fold
        host = None
        if self._loop.kind == "trace" and guard.root_ns is None:
            host = fold.host(guard.via, of_named_loop=any(each.kind == "named" for each in trace.open_loops))
        shared = host or fold.loops.get(id_in_log(self._loop))
        return Subject(self._replica.key, self._ledger, shared) if shared else None

    def _bind(self, shared: SharedLoop | None, update: Update) -> None:
        """Start afresh after a reset or an expiry, and when a worker goes on to another of the coordinator's loops."""
        loop, old, epoch = self._loop, self._guard, self._ledger.epoch
        binding = epoch, shared.id if shared else id_in_log(loop)
        if old.bound_to == binding or (shared is None and (old.bound_to is None or old.bound_to[0] == epoch)):
            return
        if old.bound_to is not None or old.started_ns < epoch:
            loop.restart(old.policy, shared.guard.started_ns if shared else update.now_ns)
            new = self._guard
            new.follows_log, new.root_ns, new.via, new.context = True, old.root_ns, old.via, old.context
            if loop.kind == "joined" and old.policy.budget.max_seconds is None:
                update.registry.alerts.discard(loop.id)
            if loop.is_started:
                update.announce(loop)
        self._guard.bound_to = binding

    def _copy(self, subject: Subject) -> None:
        guard, source = self._guard, subject.loop.guard
        own, rules = guard.policy, source.policy
        if subject.loop.rank and _JUDGING(own) != _JUDGING(rules):
            guard.policy = replace(own, mode=rules.mode, budget=rules.budget, convergence=rules.convergence)
        # An iteration that is on its way to the server must not vanish from the loop meanwhile.
        is_ahead = guard.iterations > guard.shared_through or (
            self._view.is_current(self._replica) and self._replica.has_pending_iteration
        )
        used = guard.input_tokens + guard.output_tokens, guard.cost_usd or 0.0
        copy_counts(source, guard, with_iterations=not is_ahead)
        # What others used is not this process's next iteration's.
        self._loop.tokens_before += guard.input_tokens + guard.output_tokens - used[0]
        self._loop.cost_before += (guard.cost_usd or 0.0) - used[1]

    def _show(self, verdict: Verdict, subject: Subject) -> None:
        guard = self._guard
        if verdict.action is Action.STOP:
            guard.action, guard.finding, guard.is_stopped = verdict
        elif guard.action is Action.STOP:
            return  # a detector's stop, which the log has yet to get
        else:
            is_own_detector = (
                not verdict.is_a_trend and self._ledger.announcement(subject.loop.id).writer == self._syncer.writer
            )
            guard._convergence_warning = None if is_own_detector else verdict.finding
            guard._show_warning()
            if guard.finding is not guard._convergence_warning:
                return
            verdict = GO_ON if is_own_detector else verdict
        self._loop.announced = verdict.summary

    def _announce(self, verdict: Verdict, subject: Subject, update: Update) -> bool:
        """Whether the verdict has been announced, by this process or another."""
        replica, shared, writer = self._replica, subject.loop, self._syncer.writer
        told = self._ledger.announcement(shared.id)
        if claim := replica.claims.get(shared.id):
            claim_id, claimant = claim
            if claimant() not in (self._loop, None) or (claim_id in replica.pending and told.id != claim_id):
                return False
            del replica.claims[shared.id]
            if (told.id, told.writer) == (claim_id, writer):
                self._tell_outputs(update)
        if verdict.summary == told.verdict.summary or told.verdict.is_stopped or self._view.only_wraps(subject):
            return True
        if self._guard.iterations <= self._guard.shared_through:
            claim_id = entry_id("claim", self._ledger.epoch, shared.id, told.id)
            data = dump_verdict(verdict, shared.guard.iterations)
            entry = Entry("verdict", claim_id, time_ns(), writer, shared.id, data, epoch=self._ledger.epoch)
            replica.claims[shared.id] = claim_id, weakref.ref(self._loop)
            self._syncer.add(replica, entry)
        return False

    def _tell_outputs(self, update: Update) -> None:
        loop = self._loop
        if not loop.is_started:
            loop.anchor = update.trace.root if loop.kind == "trace" else None
            update.locator.start(loop, loop.guard.started_ns)
        update.events.append(Decided(loop, update.now_ns, loop.decision()))
