"""Keeps the loops in this process's memory in line with their logs, and announces each shared verdict only once.

To announce a verdict, a process appends a proposal: an entry whose id is the same in every process that would. The
server keeps the first, and its writer tells its outputs. That entry also makes a stop final.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from time import time_ns
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from ..._engine.budget import Grant
from ..._engine.decision import Action, Reason
from ..._engine.state import GO_ON, LoopState, Verdict
from ..._loops.answers import find_loop
from ..._loops.events import Decided, Event, IterationEnded, LoopEnded, UsageAdded
from ..._loops.facts import MANUAL_STOP, Fact, LoopRestored, ResumeRequested, StopRequested
from ..._loops.loop import Loop
from ..._loops.reference import Key, LoopRef
from ..._loops.tree import LoopTree
from ..memory import MemoryStore
from .cached_log import CachedLog
from .client import LogClient
from .entries import Entry, encode_remote_parent, encode_verdict, entry_id, id_in_log, with_settings_of
from .log import TREND_REASONS, save_with_verdict
from .logged_tree import LoggedLoop, LoggedTree
from .recorder import QuotaStopped
from .syncer import ConnectionState

_ITERATION_KEYS = ("iterations", "trajectory", "is_last_scored")
_VERDICT_KEYS = ("action", "finding", "is_stopped", "warning")


class _Queued(NamedTuple):
    """How far the log has been told of a local loop. What came later must outlast a restore."""

    iterations: int
    verdict: Verdict


@dataclass(slots=True)
class _Following:
    is_judged_here: bool | None = None
    """None until the log has shown which."""
    queued_iterations: int = 0
    queued_verdict: Verdict = GO_ON
    span_id: int | None = None
    """Of its latest work, to be the parent of a verdict's span."""
    source: tuple[int, str] | None = None
    """The epoch, and the log's loop, that its counts are from."""
    lift_id: str = ""
    is_lifted: bool = False
    """Its next verdict comes of a reset or a resume, and every process that has the loop reports it."""
    restored: object = None
    held: list[Any] = field(default_factory=list)
    """A `Decided` that a restore gave, and the `LoopEnded` that came of it."""
    proposed: list[Any] = field(default_factory=list)
    proposal_id: str = ""

    @property
    def queued(self) -> _Queued:
        return _Queued(self.queued_iterations, self.queued_verdict)

    def move_to(self, epoch: int, source_id: str, lift: Entry | None, started_ns: int) -> tuple[bool, Entry | None]:
        """Returns whether the loop must start afresh, and the lift if it is news to the loop."""
        old_epoch, old_id = self.source or (started_ns, source_id)
        is_news = lift is not None and lift.id != self.lift_id and (bool(self.source) or lift.time_ns >= started_ns)
        self.source, self.lift_id = (
            (max(epoch, old_epoch) if self.source else epoch, source_id),
            lift.id if lift else "",
        )
        lift = lift if is_news else None
        # After a reset or an expiry, and when a worker goes on to another of the coordinator's loops.
        is_restart = epoch > old_epoch or source_id != old_id or (lift is not None and lift.kind == "restart")
        self.is_lifted = is_restart or is_news
        return is_restart, lift


class Follower:
    """`judges`, `start_from_log` and `listen` are for span hooks."""

    def __init__(self, memory: MemoryStore, client: LogClient) -> None:
        self._memory, self._client = memory, client
        self._loops: WeakKeyDictionary[Loop, _Following] = WeakKeyDictionary()
        self._restores: deque[Sequence[Event]] = deque()
        self._announcing: set[int] = set()
        self._forked_ns = 0

    def judges(self, loop: Loop) -> bool:
        """Whether this process has all of the loop. If not, only the log can judge its trend and limits."""
        if (following := self._loops.get(loop)) and following.is_judged_here is not None:
            return following.is_judged_here
        return not may_be_shared(loop.ref) and loop.ref.started_ns >= self._forked_ns

    def start_from_log(self, ref: LoopRef, counts: LoopState) -> None:
        """So that the first span of a worker who has asked already gets its true number and state."""
        ref, saved = replace(ref, outer=None, span_id=None), save_with_verdict(counts, GO_ON)
        restored = LoopRestored(ref, ref.started_ns, saved=saved, is_open=False, limits_apply=False)
        self._memory.apply([restored], lambda events: None)
        if loop := find_loop(self._memory.find, ref):
            self._following(loop).queued_iterations = saved["iterations"]

    def listen(self, event: Event) -> None:
        if id(event) in self._announcing:
            return
        self._client.record(event)
        if isinstance(event, Decided) and event.verdict.reason == Reason.QUOTA:
            if event.verdict.action is Action.STOP and (loop := find_loop(self._memory.find, event.loop)):
                self._client.record(QuotaStopped(event, loop.identity.accounts))
            return
        if isinstance(event, IterationEnded | UsageAdded):
            for ref in event.loop.outwards():
                if loop := find_loop(self._memory.find, ref):
                    self._following(loop).span_id = event.span_id
        if isinstance(event, IterationEnded | Decided) and (loop := find_loop(self._memory.find, event.loop)):
            following = self._following(loop)
            following.queued_verdict = event.verdict
            if isinstance(event, IterationEnded):
                following.queued_iterations = max(following.queued_iterations, event.number)

    def has_open_loop(self, key: Key) -> bool:
        tree = self._memory.find(key)
        return tree is not None and any(loop.is_open for loop in list(tree.loops.values()))

    def after_fork(self) -> None:
        """Parent and child now each see a part of the loops that were open."""
        self._forked_ns = time_ns()
        for following in list(self._loops.values()):
            following.held, following.proposed = [], []

    def catch_up(self, key: Key, state: ConnectionState) -> None:
        tree, publish = self._memory.find(key), self._memory.publisher_of(key)
        if tree is None or publish is None:
            return
        with self._client.lock:
            cached = self._client.log(key)
            if is_superseded(tree, cached):
                events = self._go_on_alone(tree, cached)
            else:
                events = self._follow(tree, cached, state)
        from_the_log = {id(event) for event in events if isinstance(event, Decided)}
        self._announcing |= from_the_log
        try:
            publish(events)
        finally:
            self._announcing -= from_the_log

    def _following(self, loop: Loop) -> _Following:
        return self._loops.get(loop) or self._loops.setdefault(loop, _Following())

    def _go_on_alone(self, tree: LoopTree, cached: CachedLog) -> list[Event]:
        """A newer trace has this one's id, and its log. Only `stop()` is meant for both."""
        events: list[Event] = []
        for loop in list(tree.loops.values()):
            self._following(loop).is_judged_here = True
        if cached.with_pending.logged.root.is_braked and tree.root.has_span:
            stop = StopRequested(tree.root.ref, time_ns(), finding=MANUAL_STOP)
            self._memory.update(tree.key, lambda _: [stop], events.extend)
        return events

    def _follow(self, tree: LoopTree, cached: CachedLog, state: ConnectionState) -> list[Event]:
        logged = (cached.confirmed if state is ConnectionState.UP else cached.with_pending).logged
        queued, alone = {}, (None, self._client.writer)
        for loop in list(tree.loops.values()):
            source = logged.loops.get(id_in_log(loop.ref))
            if not self.judges(loop) or (source is not None and source.writer not in alone):
                queued[loop] = self._following(loop).queued
        if not queued:
            return []
        self._client.write_queued()
        if facts := [(loop, fact) for loop in queued for fact in self._facts_for(loop, tree, cached, state)]:
            self._memory.update(
                tree.key,
                lambda _: [self._with_newer_work(fact, loop, queued[loop]) for loop, fact in facts],
                self._restores.append,
            )
        events = self._hold_verdicts()
        for loop in queued:
            events += self._settle(loop, cached, is_current=state is ConnectionState.UP and not cached.is_unusable)
        return events

    def _facts_for(self, loop: Loop, tree: LoopTree, cached: CachedLog, state: ConnectionState) -> Iterator[Fact]:
        """What the log has to tell the loop, if anything is new."""
        ref, following, log = loop.ref, self._following(loop), cached.with_pending
        source = _source_of(loop, tree, log.logged)
        counted = log.logged.counts(source) if source else None
        following.is_judged_here = counted is None  # then the log has dropped it, to make room
        if source is None or counted is None:
            return
        epoch, lift = max(log.epoch, cached.expired_ns), log.last_lift(source.id)
        is_restart, new_lift = following.move_to(epoch, source.id, lift, loop.state.started_ns)
        if log.is_empty and not is_restart:
            return
        if new_lift is not None and new_lift.kind == "resume":
            yield ResumeRequested(ref, new_lift.time_ns, grant=Grant(**new_lift.data))
        counts = LoopState(ref.policy, time_ns()) if log.is_empty else counted.state
        verdict = self._verdict(cached, source, state, is_hosted=source.id != id_in_log(ref))
        # The detectors here can lift their own warning, and no other.
        is_own = log.announcement(source.id).writer == self._client.writer and verdict.reason not in TREND_REASONS
        saved = save_with_verdict(counts, verdict, is_from_detectors=is_own)
        restored = counts.policy, saved, following.queued_iterations
        if restored == following.restored and not following.is_lifted:
            return
        following.restored = restored
        yield LoopRestored(
            replace(ref, policy=with_settings_of(counts.policy, loop.state.policy)) if source.rank else ref,
            max(counts.latest_ns, epoch, *(each.time_ns for each in (*log.window[-1:], *log.lifts[-1:]))),
            following.span_id,
            saved=saved,
            is_open=counted.is_open and ref.root_ns is not None,
            limits_apply=counted.limits_apply,
            is_restart=is_restart,
        )

    def _verdict(self, cached: CachedLog, source: LoggedLoop, state: ConnectionState, *, is_hosted: bool) -> Verdict:
        """A worker in another process's loop has no local loops for those around it, so it takes their stops too."""
        logged = cached.with_pending.logged
        verdicts = [
            self._client.verdict(cached, each, counted.state, state)
            for each in (logged.outwards(source) if is_hosted else [source])
            if (counted := logged.counts(each))
        ]
        return next((verdict for verdict in verdicts if verdict.is_stopped), verdicts[0])

    def _with_newer_work(self, fact: Fact, loop: Loop, queued: _Queued) -> Fact:
        """Runs while nothing else can change the tree."""
        if not isinstance(fact, LoopRestored):
            return fact
        following, state, saved = self._following(loop), loop.state, dict(fact.saved)
        is_ahead = state.iterations > queued.iterations and not fact.is_restart
        has_own_verdict = state.verdict.action is Action.STOP or not state.verdict.says_the_same_as(queued.verdict)
        keeps_verdict = has_own_verdict and saved["action"] != Action.STOP and not following.is_lifted
        if is_ahead or keeps_verdict:
            own = state.to_dict()
            saved |= {key: own[key] for key in _ITERATION_KEYS * is_ahead + _VERDICT_KEYS * keeps_verdict}
            following.restored = None
        if not is_ahead:
            following.queued_iterations = saved["iterations"]
        if not keeps_verdict:
            following.queued_verdict = LoopState.from_dict(state.policy, saved).verdict
        return replace(fact, saved=saved)

    def _hold_verdicts(self) -> list[Event]:
        """Returns the other events of the restores."""
        others: list[Event] = []
        while self._restores:
            for event in self._restores.popleft():
                loop = find_loop(self._memory.find, event.loop) if isinstance(event, Decided | LoopEnded) else None
                if loop is None:
                    others.append(event)
                elif isinstance(event, Decided):
                    following = self._following(loop)
                    others += following.held[1:]
                    following.held = [event]
                else:
                    self._following(loop).held.append(event)
        return others

    def _settle(self, loop: Loop, cached: CachedLog, *, is_current: bool) -> list[Event]:
        """Propose a verdict that is held. Returns the events that may now go out."""
        following, log, writer = self._following(loop), cached.with_pending, self._client.writer
        if following.source is None or (following.proposed and is_current and following.proposal_id in cached.pending):
            return []
        source_id, events = following.source[1], []
        said = log.announcement(source_id)
        proposed, following.proposed = following.proposed, []
        if (said.id, said.writer) == (following.proposal_id, writer):
            events += proposed
        elif not following.held:
            following.held = proposed
        if not following.held:
            return events
        held, following.held = following.held, []
        verdict, proposal_id = held[0].verdict, entry_id("claim", log.epoch, source_id, said.id)  # as version 1 has it
        if verdict.action is Action.CONTINUE and following.is_lifted:
            return events + held
        is_said = (
            verdict.says_the_same_as(said.verdict) or said.verdict.is_stopped or proposal_id == following.proposal_id
        )
        is_ours = source_id == id_in_log(loop.ref) and (loop.ref.kind != "trace" or log.logged.tree.root.is_started)
        if is_said or not is_ours or not verdict.says_the_same_as(loop.state.verdict):
            return events + held[1:]
        following.proposed, following.proposal_id = held, proposal_id
        data = encode_verdict(verdict, held[0].decision.totals.iterations)
        proposed_ns = max(time_ns(), log.lifted_ns(source_id))
        self._client.add(
            cached.key, Entry("verdict", proposal_id, proposed_ns, writer, source_id, data, epoch=log.epoch)
        )
        return events if is_current else events + self._settle(loop, cached, is_current=False)


def may_be_shared(loop: LoopRef) -> bool:
    """Whether other processes may have had work in the loop before this one saw it."""
    return loop.kind == "joined" or (loop.kind == "trace" and loop.root_ns is None)


def is_superseded(tree: LoopTree, cached: CachedLog) -> bool:
    """Whether the log is that of a newer trace with the same id."""
    root_ns = tree.root.ref.root_ns
    return root_ns is not None and (cached.confirmed.root_ns or 0) > root_ns


def _source_of(loop: Loop, tree: LoopTree, logged: LoggedTree) -> LoggedLoop | None:
    """A worker's trace stands for the named loop, in another process, that its work belongs to."""
    host = None
    if loop.ref.kind == "trace" and loop.ref.root_ns is None:
        has_named_loop = any(each.kind == "named" for each in list(tree.listed.values()))
        host = logged.host(encode_remote_parent(loop.ref), of_named_loop=has_named_loop)
    return host or logged.loops.get(id_in_log(loop.ref))
