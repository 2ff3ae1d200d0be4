"""Writes the state onto spans, and makes a short span for each warning and stop."""

from __future__ import annotations

import sys
import threading
from collections.abc import Sequence
from types import FrameType
from typing import Any

from opentelemetry import trace as trace_api
from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, Span
from opentelemetry.trace import NonRecordingSpan, SpanContext, TracerProvider, set_span_in_context

from .. import _names as names
from .._engine.decision import Action, Decision, State
from .._faults import Notices
from .._registry.events import Decided, Event, IterationEnded, LoopEnded
from .._registry.records import Loop

_NO_PROVIDER = (
    "Warnings and stops get no span of their own, because there is no global tracer provider. "
    "Pass yours: LoopGuardProcessor(tracer_provider=provider)."
)
# Without an attribute under gen_ai, the Langfuse SDK does not export a span.
_AGENT_NAME = "gen_ai.agent.name"
_MAX_EVIDENCE = 32
_MAX_HANDED_OFF = 64


class SpanWriter:
    def __init__(self, tracer_provider: TracerProvider | None, notices: Notices) -> None:
        self._provider, self._notices = tracer_provider, notices
        self._hand_off_slots = threading.BoundedSemaphore(_MAX_HANDED_OFF)

    def write(self, events: Sequence[Event], span: ReadableSpan | None) -> None:
        """`span` caused the events. From SDK 1.46.1 it is still writable while it ends."""
        own: Any = span if span is not None and hasattr(span, "is_recording") and span.is_recording() else None
        for event in events:
            if type(event) is IterationEnded:
                if event.score is not None:
                    write_state(
                        event.loop,
                        span,
                        event.state,
                        event.state_before,
                        event.number,
                        event.score.value,
                        event.gain,
                        event.time_ns,
                    )
            elif type(event) is Decided:
                if event.decision.action is not Action.CONTINUE:
                    self._write_decision(event, span, own)
            elif type(event) is LoopEnded and own is not None and own.end_time and _takes_outcome(event.loop, own):
                own.set_attributes(_outcome(event.loop))

    def _write_decision(self, event: Decided, span: ReadableSpan | None, own: Span | None) -> None:
        loop, decision = event.loop, event.decision
        attributes = _decision_attributes(loop, decision)
        loop_span = _open_span_of(loop)
        if own is not None:
            own.set_attributes({names.ACTION: decision.action.value, names.REASON: str(decision.reason)})
        if (holder := own or loop_span) is not None:
            holder.add_event(names.DECISION_EVENT, attributes, event.time_ns)
        if loop_span is not None and decision.action is Action.STOP:
            loop_span.set_attributes(_outcome(loop))
        parent = span or loop_span
        if parent is not None and parent.context.trace_flags.sampled:
            self._add_span(parent.context, {**attributes, _AGENT_NAME: loop.title}, event.time_ns)

    def _add_span(self, parent: SpanContext, attributes: dict[str, Any], time_ns: int) -> None:
        provider = self._provider or trace_api.get_tracer_provider()
        if isinstance(provider, trace_api.ProxyTracerProvider):
            self._notices.warn(_NO_PROVIDER)
            return

        def add() -> None:
            context = set_span_in_context(NonRecordingSpan(parent), Context())
            tracer = provider.get_tracer(names.SCOPE)
            tracer.start_span(names.DECISION_SPAN, context, attributes=attributes, start_time=time_ns).end(time_ns)

        def add_and_free_slot() -> None:
            try:
                add()
            finally:
                self._hand_off_slots.release()

        if not _is_on_processor_pool():
            add()
        elif self._hand_off_slots.acquire(blocking=False):
            threading.Thread(target=add_and_free_slot, name="loopguard-decision", daemon=True).start()


def _is_on_processor_pool() -> bool:
    """Whether ConcurrentMultiSpanProcessor called the hook. Starting a span from its pool can deadlock it."""
    frame: FrameType | None = sys._getframe()
    is_in_hook = False
    while frame is not None:
        module, function = frame.f_globals.get("__name__"), frame.f_code.co_name
        is_in_hook |= function in ("on_start", "on_end", "_on_ending")
        if module == Span.__module__:
            return False
        if module == "concurrent.futures.thread":
            return is_in_hook
        frame = frame.f_back
    return False


def write_state(
    loop: Loop, span: Any, state: State, before: State | None, number: int, value: float, gain: float | None, at_ns: int
) -> None:
    """Show a classified iteration. Each attribute costs 5% of a span, so steady progress gets the state alone."""
    text = state._value_
    attributes: dict[str, Any]
    if hasattr(span, "add_event"):  # only the hook that may write is given the span itself
        is_routine = gain is None or (gain < 1 and state is before)
        attributes = {names.STATE: text} if is_routine else {names.STATE: text, names.GAIN: gain}
        span.add_event(names.STATE_EVENT, attributes, at_ns)
        span.set_attribute(names.STATE, text)
        if (finding := loop.guard.finding) is not None:
            span.set_attributes({names.ACTION: loop.guard.action.value, names.REASON: str(finding.reason)})
    elif state is not before and (holder := _open_span_of(loop)):
        attributes = {names.STATE: text, names.ITERATION: number, names.VALUE: value}
        holder.add_event(names.STATE_EVENT, attributes if gain is None else {**attributes, names.GAIN: gain}, at_ns)
        holder.set_attribute(names.STATE, text)


def _open_span_of(loop: Loop) -> Span | None:
    span = loop.anchor.span() if loop.anchor else None
    return span if isinstance(span, Span) and span.is_recording() else None


def _takes_outcome(loop: Loop, span: Span) -> bool:
    if loop.kind == "trace":
        # This is the host's own root span, which is left alone unless there is a verdict.
        return loop.guard.finding is not None and (span.parent is None or span.parent.is_remote)
    return loop.kind == "joined" or loop.id == f"{span.context.span_id:016x}"


def _outcome(loop: Loop) -> dict[str, Any]:
    guard, trajectory = loop.guard, loop.guard.trajectory
    depth = sum([each.is_started for each in loop.outwards()]) - 1 if loop.outer else 0
    attributes: dict[str, Any] = {names.ACTION: guard.action._value_, names.LOOP_DEPTH: depth}
    if loop.name is not None:
        attributes[names.LOOP_NAME] = loop.name
    if guard.finding is not None:
        attributes[names.REASON], attributes[names.LOOP_ID] = str(guard.finding.reason), loop.id
        attributes[names.MODE] = "enforce" if guard.is_stopped else str(guard.policy.mode)
    if trajectory is not None:
        attributes[names.STATE], attributes[names.BEST_VALUE] = guard.state._value_, trajectory.best_value
        attributes[names.BEST_ITERATION] = trajectory.best_iteration
        if trajectory.best_output_ref is not None:
            attributes[names.BEST_OUTPUT_REF] = trajectory.best_output_ref
    return attributes


def _decision_attributes(loop: Loop, decision: Decision) -> dict[str, Any]:
    evidence = list(decision.evidence.items())[:_MAX_EVIDENCE]
    return {
        **_outcome(loop),
        names.ACTION: decision.action.value,
        names.REASON: str(decision.reason),
        names.MODE: "enforce" if decision.enforced else "observe",
        names.LOOP_ID: loop.id,
        names.STATE: decision.state.value,
        names.MESSAGE: decision.message,
        names.ITERATION: decision.totals.iterations,
        names.STEP: decision.totals.steps,
        names.ROLLBACK: decision.rollback,
        **{f"{names.EVIDENCE_PREFIX}{key}": value for key, value in evidence},
    }
