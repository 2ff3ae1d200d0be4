"""The four calls of the public API, for loops that several processes share."""

from __future__ import annotations

import secrets
from dataclasses import dataclass, replace
from time import time_ns
from typing import Any

from opentelemetry.baggage import get_baggage
from opentelemetry.trace import get_current_span

from ... import _names as names
from ..._engine.decision import Decision, Finding
from ..._registry.events import Event, ReportProblem
from ..._registry.records import Loop, Node, Trace
from ..._sources.answers import (
    Answers,
    TraceId,
    begins_a_loop,
    current_node,
    current_trace_id,
    overruled,
    parse_trace_id,
    stop_over,
)
from ..._sources.membership import joined_id, marks_of
from ..._sources.tracker import Tracker
from ..._sources.update import Update
from ..._sources.values import to_label
from .entries import LINK, Entry, Key, Kind
from .guard import SharedGuard
from .mirror import is_superseded
from .recorder import Recorder, remote_parent
from .replica import Replica
from .syncer import Syncer
from .view import Reach, Subject, View, linked_ids


@dataclass(slots=True)
class _Place:
    """Where a question comes from, and so which loop it is about."""

    trace_id: int = 0
    trace: Trace | None = None
    is_inside: bool = False
    via: Any = None
    loop: Loop | None = None
    """The nearest named or agent loop, which is always this process's own."""
    loop_id: str | None = None
    """The nearest `loopguard.id`, if that is nearer."""
    is_own: bool = True
    """False in a span that begins a loop of which nothing is known yet."""


class SharedAnswers(Answers):
    """Also an `Output`: give `listen` each of the tracker's events. Make it before the tracker sees a span.

    Args:
        server: A URL, or the `syncer` of another `SharedAnswers`, whose thread and connection it then shares.
        judges_inline: False leaves every verdict but a detector's to the log, in which a span counts once.
            It is for a tracker that may be fed a span twice, or only a part of any loop.
    """

    def __init__(
        self, tracker: Tracker, server: str | Syncer, report_problem: ReportProblem, *, judges_inline: bool = True
    ) -> None:
        super().__init__(tracker)
        self.syncer = server if isinstance(server, Syncer) else Syncer(server, report_problem)
        self._recorder = Recorder(tracker, self.syncer, judges_inline=judges_inline)
        tracker.make_guard = self._recorder.make_guard

    def listen(self, event: Event) -> None:
        self._recorder.listen(event)

    def flush(self, timeout_seconds: float) -> bool:
        return self.syncer.flush(timeout_seconds)

    def close(self) -> None:
        self.syncer.close()

    def should_stop(self, trace_id: TraceId = None, loop_id: str | None = None) -> bool:
        place = self._place(trace_id, loop_id)
        view = self._read(place)
        with self._registry.lock, self.syncer.lock:
            if view and (subject := self._shared_subject(place, view)):
                return self._stop_over(subject, place, view) is not None
        return super().should_stop(trace_id, loop_id)

    def decision(self, trace_id: TraceId = None, loop_id: str | None = None) -> Decision:
        place = self._place(trace_id, loop_id)
        view = self._read(place)
        with self._registry.lock, self.syncer.lock:
            if view and (subject := self._shared_subject(place, view)):
                decision = self._with_local_facts(view.decision(subject), place) if place.is_own else _blank(place)
                stop = None if decision.should_stop else self._stop_over(subject, place, view)
                return decision if stop is None else overruled(decision, stop)
        return super().decision(trace_id, loop_id)

    def decision_of(self, loop: Loop, trace: Trace | None) -> Decision:
        self._read_around(loop, trace)
        return super().decision_of(loop, trace)

    def is_stopped(self, loop: Loop, trace: Trace | None) -> bool:
        self._read_around(loop, trace)
        return super().is_stopped(loop, trace)

    def stop(self, trace_id: TraceId = None, loop_id: str | None = None) -> None:
        if self.syncer.is_closed:
            super().stop(trace_id, loop_id)
        else:
            self.command("brake", self._key(trace_id, loop_id, "stop"))

    def reset(self, trace_id: TraceId = None, loop_id: str | None = None) -> None:
        if self.syncer.is_closed:
            super().reset(trace_id, loop_id)
        else:
            self.command("reset", key := self._key(trace_id, loop_id, "reset"))
            if self._is_superseded(key):
                super().reset(trace_id, loop_id)

    def command(self, kind: Kind, key: Key) -> bool:
        """Stop or reset a key's loops, and say whether the server has confirmed it. If not, it is sent later."""
        deadline = self.syncer.deadline()
        replicas = self._follow(_Place(key, self._traces.get(key)) if isinstance(key, int) else _Place(loop_id=key))
        self._append(kind, replicas[:1])
        reach = self.syncer.refresh(replicas, deadline=deadline)
        with self.syncer.lock:
            ledger = self.syncer.view(reach).ledger(replicas[0])
            links = [link for link in linked_ids(ledger) if kind == "reset" or ledger.fold.loops[LINK + link].is_open]
            joined = [self._recorder.replica(link) for link in links]
        if joined:
            self._append(kind, joined)
            reach = self.syncer.refresh(joined, deadline=deadline)
        return reach is Reach.CURRENT and not any(replica.is_unusable for replica in (*replicas, *joined))

    def _is_superseded(self, key: Key) -> bool:
        with self._registry.lock, self.syncer.lock:
            trace, replica = self._traces.get(key), self.syncer.replicas.get(key)
            guard = trace.loop.guard if trace and trace.loop else None
            return isinstance(guard, SharedGuard) and bool(replica and is_superseded(guard.root_ns, replica.hopeful))

    def _append(self, kind: Kind, replicas: list[Replica]) -> None:
        with self.syncer.lock:
            for replica in replicas:
                self.syncer.add(replica, Entry(kind, secrets.token_hex(8), time_ns(), self.syncer.writer))

    def _place(self, trace_id: TraceId, loop_id: str | None) -> _Place:
        if loop_id is not None:
            return _Place(loop_id=to_label(loop_id))
        current = current_trace_id()
        key = current if trace_id is None else parse_trace_id(trace_id)
        place = _Place(key, self._traces.get(key), is_inside=key == current)
        with self._registry.lock:
            node = current_node(place.trace)
            if node is not None:
                place.via = remote_parent(node)
                _climb(place, node)
        if place.is_inside and node is None and (context := get_current_span().get_span_context()).is_remote:
            place.via = [f"{context.span_id:016x}", time_ns()]
        if place.is_inside and place.loop is None and place.loop_id is None:
            place.loop_id = to_label(get_baggage(names.ID))
        return place

    def _follow(self, place: _Place) -> list[Replica]:
        """The logs that bear on a question, the trace's first."""
        recorder, trace = self._recorder, place.trace
        with self._registry.lock, self.syncer.lock:
            replicas = [recorder.replica(place.trace_id)] if place.trace_id else []
            loops = [*(place.loop.outwards() if place.loop else ())]
            if place.loop_id:
                replicas.append(recorder.replica(place.loop_id))
                loops += joined.outwards() if (joined := self._registry.joined(place.loop_id)) else ()
            if trace is not None:
                self._describe_root(trace, place.via)
                if place.loop and place.loop.kind == "named" and place.loop.anchor:
                    recorder.describe(place.loop, place.loop.anchor, time_ns())  # its target may be new
                loops += [trace.loop] if trace.loop else []
                loops += () if place.loop or place.loop_id else trace.loops()
            return list(dict.fromkeys([*replicas, *map(recorder.follow, loops)]))

    def _describe_root(self, trace: Trace, via: Any) -> None:
        """A coordinator may have no work of its own, and still its policy and target are the loop's."""
        root = trace.root
        if root is None or trace.is_finished:
            return
        if trace.loop is None:
            Update(self._registry, trace, root.owner, time_ns()).locator.whole()
        if trace.loop is not None and isinstance(guard := trace.loop.guard, SharedGuard):
            guard.via = via if guard.root_ns is None and via is not None else guard.via
            if guard.context is None and (span := root.span()):
                guard.context = span.context
            if guard.root_ns is not None or marks_of(root).target is not None:
                self._recorder.describe(trace.loop, root, time_ns())

    def _read(self, place: _Place) -> View | None:
        """None after `close`, when the loops in memory go on alone."""
        if self.syncer.is_closed:
            return None
        replicas = self._follow(place)
        with_links = place.loop is None and place.loop_id is None
        return self.syncer.view(self.syncer.refresh(replicas, with_links=with_links) if replicas else Reach.CURRENT)

    def _read_around(self, loop: Loop, trace: Trace | None) -> None:
        self._read(_Place(int(trace.key) if trace else 0, trace, loop=loop))

    def _shared_subject(self, place: _Place, view: View) -> Subject | None:
        """None when the loops in memory have the whole answer."""
        if place.loop_id is not None:
            return view.whole(place.loop_id) or self._outer_of_new_loop(place, view)
        if place.loop is not None:
            return None
        whole = view.whole(place.trace_id)
        if whole is None:
            return None
        guard = place.trace.loop.guard if place.trace and place.trace.loop else None
        if place.trace and isinstance(guard, SharedGuard) and guard.root_ns is not None:
            is_all_local = not guard.follows_log and all(
                loop.writer in (None, self.syncer.writer) and loop.kind != "joined"
                for loop in whole.ledger.fold.loops.values()
            )
            if not place.trace.is_finished if is_superseded(guard.root_ns, whole.ledger) else is_all_local:
                return None
        if not place.is_own:
            return whole._replace(loop=whole.ledger.fold.host(place.via) or whole.loop)
        return view.in_trace(place.trace_id, place.via, is_inside=place.is_inside)

    def _outer_of_new_loop(self, place: _Place, view: View) -> Subject | None:
        place.is_own = False
        return view.whole(place.trace_id)

    def _stop_over(self, subject: Subject, place: _Place, view: View) -> Finding | None:
        if stop := view.stop_over(subject):
            return stop
        if isinstance(subject.key, str) and (whole := view.whole(place.trace_id)):
            verdict = view.verdict(whole)
            stop = verdict.finding if verdict.is_stopped else None
        if place.loop_id is not None:
            joined = self._registry.joined(place.loop_id)
            outer = place.loop or (joined.outer if joined else None)
            stop = stop or (stop_over(outer, place.trace) if outer else None)
        return stop

    def _with_local_facts(self, decision: Decision, place: _Place) -> Decision:
        loops = [self._registry.joined(decision.loop_id or ""), *(place.trace.loops() if place.trace else ())]
        local = next((loop for loop in loops if loop and loop.id == decision.loop_id), None)
        trace_id = place.trace_id or (local.trace_id if local else 0)
        return replace(
            decision, blind_spots=local.blind_spots if local else (), trace_id=f"{trace_id:032x}" if trace_id else None
        )


def _climb(place: _Place, node: Node | None) -> None:
    """Find the loops around the caller's span."""
    while node is not None:
        marks = marks_of(node)
        if node.loop is not None and node.loop.kind != "joined":
            place.loop = node.loop
            return
        if place.loop_id is None:
            place.loop_id = node.loop.id if node.loop else joined_id(node, marks)
            place.is_own &= place.loop_id is not None or not begins_a_loop(node, marks)
        node = node.parent


def _blank(place: _Place) -> Decision:
    return Decision(observed=True, trace_id=f"{place.trace_id:032x}" if place.trace_id else None)
