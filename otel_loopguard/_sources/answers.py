"""Answers `should_stop` and `decision`, and carries out `stop` and `reset`."""

from __future__ import annotations

import re
from dataclasses import replace
from time import time_ns

from opentelemetry import context as otel_context
from opentelemetry.baggage import get_baggage
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import get_current_span

from .. import _names as names
from .._engine.decision import ADVICE_PREFIX, Action, Decision, Finding
from .._engine.guard import Guard
from .._registry.events import BlindSpotFound
from .._registry.records import Loop, Marks, Node, Trace
from . import blind_spots, duplicates
from .blind_spots import BlindSpot
from .membership import joined_id, marks_of
from .span_tree import place_of_ended
from .tracker import Tracker
from .update import Update
from .values import to_label

TraceId = int | str | None

UNRECORDED_SPAN_KEY = otel_context.create_key("loopguard-unrecorded-span")
"""In the context: the trace id and node of a span of ours that the SDK does not record."""

_HEX_ID = re.compile(r"(?:0x)?[0-9a-f]{1,32}", re.IGNORECASE)


def parse_trace_id(trace_id: int | str) -> int:
    if isinstance(trace_id, str):
        if not _HEX_ID.fullmatch(trace_id.strip()):
            raise ValueError(
                f"{trace_id[:80]!r} is not a trace id, which is up to 32 hex digits. "
                "For a loopguard.id, pass loop_id=..."
            )
        return int(trace_id, 16)
    if isinstance(trace_id, bool) or not isinstance(trace_id, int):
        raise TypeError(
            f"a trace id is an int or a hex string, not a {type(trace_id).__name__}. "
            "Pass span.get_span_context().trace_id."
        )
    if not 0 <= trace_id < 1 << 128:
        raise ValueError(f"{trace_id} is not a trace id, which is a whole number of at most 128 bits")
    return trace_id


def current_trace_id() -> int:
    trace_id = get_current_span().get_span_context().trace_id
    if not trace_id and isinstance(unrecorded := otel_context.get_value(UNRECORDED_SPAN_KEY), tuple):
        return int(unrecorded[0])
    return trace_id


def current_node(trace: Trace | None) -> Node | None:
    """The caller's place in the trace, if it has one."""
    if trace is None:
        return None
    span = get_current_span()
    context = span.get_span_context()
    node = (trace.nodes.get(context.span_id) or place_of_ended(trace, span)) if context.trace_id == trace.key else None
    if node is None and isinstance(unrecorded := otel_context.get_value(UNRECORDED_SPAN_KEY), tuple):
        return unrecorded[1] if unrecorded[0] == trace.key else None
    return node


class Answers:
    """The four calls of the public API, on one tracker's registry."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker, self._registry = tracker, tracker.registry
        self._traces, self._alerts = tracker.registry.traces, tracker.registry.alerts

    def should_stop(self, trace_id: TraceId = None, loop_id: str | None = None) -> bool:
        if type(trace_id) is int and loop_id is None and not self._alerts:
            trace = self._traces.get(trace_id)
            if trace is not None and not trace.is_alert:
                return False
        trace = self._find(trace_id, loop_id)
        if trace is not None and not trace.is_alert and not self._alerts:
            return False
        with self._registry.lock:
            loop, _ = self._subject(trace, by_id=loop_id is not None)
            return stop_over(loop, trace) is not None

    def decision(self, trace_id: TraceId = None, loop_id: str | None = None) -> Decision:
        trace = self._find(trace_id, loop_id)
        with self._registry.lock:
            loop, is_own = self._subject(trace, by_id=loop_id is not None)
            if loop is not None and is_own:
                return own_decision(loop, trace)
            if trace is None:
                return Decision()
            blank = Decision(observed=True, trace_id=f"{trace.key:032x}")
            stop = stop_over(loop, trace)
            return blank if stop is None else overruled(blank, stop)

    def decision_of(self, loop: Loop, trace: Trace | None) -> Decision:
        with self._registry.lock:
            return own_decision(loop, trace)

    def is_stopped(self, loop: Loop, trace: Trace | None) -> bool:
        return stop_over(loop, trace) is not None

    def stop(self, trace_id: TraceId = None, loop_id: str | None = None) -> None:
        registry, key = self._registry, self._key(trace_id, loop_id, "stop")
        with registry.lock:
            trace = self._traces.get(key) or registry.add(key)
            update = Update(registry, trace, self._tracker, time_ns())
            whole = update.locator.whole()
            inner = [loop for loop in trace.open_loops if loop is not whole and loop.is_open]
            for loop in (*inner, whole):
                loop.guard.stop_by_hand()
                update.announce(loop, cause=inner[0] if inner else None)
            registry.touch(trace)
        (trace.root.owner if trace.root else whole.owner).publish(update.events)

    def reset(self, trace_id: TraceId = None, loop_id: str | None = None) -> None:
        registry, key = self._registry, self._key(trace_id, loop_id, "reset")
        with registry.lock:
            trace = self._traces.get(key)
            if trace is None or (trace.root is None and trace.loop is None):
                return
            update = Update(registry, trace, self._tracker, time_ns())
            whole = update.locator.whole()
            for loop in trace.loops():
                loop.restart(loop.guard.policy, update.now_ns)
                update.announce(loop)
                if loop.kind == "joined" and loop.guard.policy.budget.max_seconds is None:
                    self._alerts.discard(loop.id)
            registry.touch(trace)
        whole.owner.publish(update.events)

    def _key(self, trace_id: TraceId, loop_id: str | None, verb: str) -> int | str:
        if trace_id is not None and loop_id is not None:
            raise TypeError(f"{verb}() takes a trace id or loop_id=..., not both")
        key = (
            to_label(loop_id)
            if loop_id is not None
            else parse_trace_id(current_trace_id() if trace_id is None else trace_id)
        )
        if not key:
            raise ValueError(f"{verb}() has no trace to act on. Pass a trace id, or call it inside a span.")
        return key

    def _find(self, trace_id: TraceId, loop_id: str | None) -> Trace | None:
        if loop_id is not None:
            return self._traces.get(to_label(loop_id) or "")
        key = current_trace_id() if trace_id is None else parse_trace_id(trace_id)
        trace = self._traces.get(key)
        if trace is None and trace_id is None and (from_baggage := to_label(get_baggage(names.ID))):
            return self._traces.get(from_baggage)
        if trace is None and (spot := _why_unseen(key)):
            self._tracker.publish([BlindSpotFound(None, time_ns(), *spot)])
        return trace

    def _subject(self, trace: Trace | None, *, by_id: bool) -> tuple[Loop | None, bool]:
        """The loop to answer for. False with it means that it only encloses one of which nothing is known yet."""
        if trace is None:
            return None, False
        if by_id or isinstance(trace.key, str):
            return trace.loop, True
        node = current_node(trace)
        loop, is_own = self._loop_around(node)
        if loop is not None:
            return loop, is_own
        if not is_own or (node is not None and trace.loop is not None and trace.loop.is_open):
            return trace.loop, is_own
        return _gravest(trace), True

    def _loop_around(self, node: Node | None) -> tuple[Loop | None, bool]:
        """The nearest loop but the trace's, and whether no span on the way to it begins another."""
        is_own = True
        while node is not None:
            marks = marks_of(node)
            loop_id = joined_id(node, marks)
            if loop := node.loop or (self._registry.joined(loop_id) if loop_id else None):
                return loop, is_own
            if loop_id or begins_a_loop(node, marks):
                is_own = False
            node = node.parent
        return None, is_own


def begins_a_loop(node: Node, marks: Marks) -> bool:
    """Whether a span that has no loop yet will be an agent's, or a named one."""
    is_new_agent = marks.agent is not None and not node.contains & duplicates.LOOP
    return is_new_agent or (marks.name is not None and node.baggage_id is None)


def own_decision(loop: Loop, trace: Trace | None) -> Decision:
    """The loop's own decision, unless the clock or an outer loop has stopped it. Needs the lock."""
    while loop.scored_outside and loop.outer is not None and loop.guard.action is Action.CONTINUE:
        loop = loop.outer
    decision = loop.decision()
    stop = None if decision.should_stop else stop_over(loop, trace)
    return decision if stop is None else overruled(decision, stop)


def _gravest(trace: Trace) -> Loop | None:
    """What a caller outside every loop is asking about."""
    # A joined loop that ended in another trace is still listed here.
    loops = [loop for loop in trace.open_loops if loop.is_open or loop.guard.is_stopped]
    if not loops:
        return trace.last_ended or next(iter(trace.open_loops), trace.loop)
    return max(
        reversed(loops),
        key=lambda loop: (
            stop_over(loop, trace) is not None,
            GRAVITY[loop.guard.action],
            loop.kind != "agent",
        ),
    )


GRAVITY = {Action.CONTINUE: 0, Action.WARN: 1, Action.STOP: 2}


def stop_over(loop: Loop | None, trace: Trace | None) -> Finding | None:
    """The enforced stop of this loop or of one around it, counting a deadline that has passed unnoticed."""
    if loop is None:
        return _overdue_trace(trace)
    around: Loop | None = loop
    while around is not None:
        guard = around.guard
        if guard.is_stopped:
            return guard.finding
        if guard.policy.budget.max_seconds is not None and guard.policy.mode == "enforce":
            is_running = around.is_open or (around.limits_apply and not around.is_started and loop.is_open)
            if is_running and (finding := guard.overtime(time_ns())):
                return finding
        around = around.outer if around.kind != "joined" or _is_around_now(around.outer, trace) else None
    whole = trace.loop if trace else None
    return whole.guard.finding if whole is not None and whole.guard.is_stopped else None


def _is_around_now(outer: Loop | None, trace: Trace | None) -> bool:
    """A joined loop outlives the loop that was around it in an earlier trace."""
    return (
        outer is not None
        and outer.is_open
        and (trace is None or isinstance(trace.key, str) or outer.trace_id == trace.key)
    )


def _overdue_trace(trace: Trace | None) -> Finding | None:
    """The time limit of a trace in which nothing has ended yet."""
    root = trace.root if trace else None
    span = root.span() if root and not root.is_ended else None
    if root is None or span is None or span.start_time is None or root.owner.policy.mode != "enforce":
        return None
    return Guard(root.owner.policy, span.start_time, root.owner.detector_fault).overtime(time_ns())


def overruled(decision: Decision, stop: Finding) -> Decision:
    return replace(
        decision,
        action=Action.STOP,
        enforced=True,
        reason=stop.reason,
        message=stop.message,
        advice=stop.advice and ADVICE_PREFIX + stop.advice,
        evidence=dict(stop.evidence),
    )


def _why_unseen(trace_id: int) -> BlindSpot | None:
    span = get_current_span()
    if not trace_id:
        return blind_spots.NO_TRACE
    if span.get_span_context().trace_id != trace_id or span.get_span_context().is_remote:
        return None
    if span.is_recording():
        return blind_spots.NO_PROCESSOR
    return None if isinstance(span, ReadableSpan) else blind_spots.NOT_SAMPLED
