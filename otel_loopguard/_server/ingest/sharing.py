"""Shares the tracker's work through Redis, and answers for traces that other processes hold.

A log counts each span once, in the loop where it was first seen, and cannot take that back. So while one replica has
had all of a trace, its tracker's verdict counts, and it writes that verdict down whenever the log would give another.
Once a second writer or an operator has a hand in the trace, and for every `loopguard.id`, the log's verdict counts.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from time import monotonic
from typing import Any

from ..._engine.decision import Decision, Reason
from ..._registry.events import Decided, IterationEnded, LoopStarted, StepEnded, UsageAdded
from ..._registry.memory import Registry
from ..._sources.tracker import Tracker
from ..._stores.redis.answers import SharedAnswers
from ..._stores.redis.entries import Entry, Key, Kind, entry_id
from ..._stores.redis.ledger import Ledger
from ..._stores.redis.mirror import id_in_log
from ..._stores.redis.recorder import Recorder, key_of
from ..._stores.redis.replica import Replica
from ..._stores.redis.view import Reach
from .herald import LoopEvent
from .kept import KeptTrace, Shared

_ANSWER: Kind = "answer"
# An exporter waits off its agent's path, so it can wait longer than a question.
_PUBLISH_SECONDS = 1.0
# The log works these out for itself, from the work of every writer.
_LEFT_TO_THE_LOG = frozenset(
    {Reason.TARGET_MET, Reason.STALLED, Reason.OSCILLATING, Reason.DIVERGING}
    | {reason for reason in Reason if reason.startswith("max_")}
)


class Sharing:
    """Only `decision` and `publish` may be called while another thread plays spans."""

    def __init__(self, tracker: Tracker, url: str) -> None:
        # A tracker of its own, because SharedAnswers would have this one's guards follow the log.
        idle = Tracker(
            tracker.policy, Registry(expiry_seconds=tracker.registry.expiry_seconds), lambda events, span: None
        )
        self._log = SharedAnswers(idle, url, lambda component, message: tracker.notices.warn(message))
        self._syncer, self._registry = self._log.syncer, tracker.registry
        self._recorder = Recorder(tracker, self._syncer, judges_inline=False)
        self._changed: set[Key] = set()

    def record(self, event: LoopEvent, shared: Shared) -> None:
        loop = event.loop
        keys = tuple(dict.fromkeys(map(key_of, loop.outwards())))
        if isinstance(event, StepEnded) or (isinstance(event, Decided) and event.decision.reason in _LEFT_TO_THE_LOG):
            return
        if isinstance(event, IterationEnded | UsageAdded):
            fact = hash((type(event), event.span_id, keys))
        else:
            verdict = (event.decision.action, event.decision.reason) if isinstance(event, Decided) else None
            fact = hash((type(event), loop.id, event.time_ns, verdict, isinstance(event, LoopStarted) and loop.name))
        if fact not in shared.facts:
            shared.facts.add(fact)
            self._changed.update(keys)
            self._recorder.listen(event)

    def take_changed_keys(self) -> set[Key]:
        changed, self._changed = self._changed, set()
        return changed

    def vouch(self, trace: KeptTrace, own: Decision) -> None:
        """Put the tracker's decision in the trace's log, if the log gives another."""
        syncer = self._syncer
        with syncer.lock:
            replica = self._recorder.replica(trace.id)
            if trace.layout.has_root:
                self._end_stand_ins(trace, replica)
            if not trace.shared.has_diverged:
                view = syncer.view(Reach.DOWN)  # which counts what is still to be sent
                subject = view.in_trace(trace.id, None, is_inside=False)
                if subject is not None and _gist(view.decision(subject)) == _gist(own):
                    return
            trace.shared.has_diverged = True
            data = self._answer(own)
            own_id = entry_id(_ANSWER, syncer.writer, monotonic())
            syncer.add(replica, Entry(_ANSWER, own_id, trace.cohort.last_played[0], syncer.writer, data=data))
        self._changed.add(trace.id)

    def publish(self, keys: Iterable[Key]) -> None:
        with self._syncer.lock:
            replicas = [self._recorder.replica(key) for key in keys]
        self._syncer.refresh(replicas, deadline=monotonic() + _PUBLISH_SECONDS)

    def epoch_of(self, key: Key) -> int:
        with self._syncer.lock:
            replica = self._syncer.replicas.get(key)
            return replica.confirmed.epoch if replica else 0

    def decision(self, key: Key, own: Decision) -> dict[str, Any]:
        if isinstance(key, str):
            return self._of_loop(key, own).to_dict()
        shared = self._log.decision(key)
        with self._syncer.lock:
            ledger = self._recorder.replica(key).hopeful
            writers = {loop.writer for loop in ledger.fold.loops.values()} - {None}
            is_ours = own.observed and writers <= {self._syncer.writer}
            answer = self._answer(own) if is_ours else _latest_answer(ledger, writers)
        if answer is None:
            return shared.to_dict()
        if not answer["is_joined"]:
            return dict(answer["decision"])
        loop_id = answer["decision"]["loop_id"]
        joined = shared if shared.loop_id == loop_id else self._log.decision(loop_id=loop_id)
        return replace(joined, trace_id=f"{key:032x}", blind_spots=own.blind_spots).to_dict()

    def close(self) -> None:
        self._log.close()

    def _end_stand_ins(self, trace: KeptTrace, replica: Replica) -> None:
        """The log has loops that the tracker has since taken back. Open, they would keep its key for a day."""
        held = self._registry.traces.get(trace.id)
        running = {id_in_log(loop) for loop in held.open_loops if loop.kind != "joined"} if held else set()
        time_ns, writer = trace.cohort.last_played[0] + 1, self._syncer.writer
        for loop in list(replica.hopeful.fold.loops.values()):
            if loop.is_open and loop.writer == writer and loop.kind != "joined" and loop.id not in running:
                self._syncer.add(replica, Entry("end", entry_id("end", loop.id, time_ns), time_ns, writer, loop.id))

    def _of_loop(self, loop_id: str, own: Decision) -> Decision:
        shared = self._log.decision(loop_id=loop_id)
        return replace(shared, trace_id=own.trace_id, blind_spots=own.blind_spots) if shared.observed else own

    def _answer(self, own: Decision) -> dict[str, Any]:
        return {"decision": own.to_dict(), "is_joined": self._registry.joined(own.loop_id or "") is not None}


def _latest_answer(ledger: Ledger, writers: set[str | None]) -> Any:
    """That of the one process that has had all of the trace."""
    answers = (entry.data for entry in reversed(ledger.window) if entry.kind == _ANSWER and writers <= {entry.writer})
    return next(answers, None)


def _gist(decision: Decision) -> Decision:
    return replace(decision, blind_spots=(), trace_id=None, totals=replace(decision.totals, seconds=0.0))
