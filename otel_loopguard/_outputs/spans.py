"""Writes the state onto spans, and makes a short span for each warning and stop."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from opentelemetry import trace as trace_api
from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, Span
from opentelemetry.trace import NonRecordingSpan, SpanContext, TraceFlags, TracerProvider, set_span_in_context

from .. import _names as names
from .._engine.decision import Action, State
from .._faults import Problems
from .._locks import is_in_finaliser
from .._loops.events import Decided, IterationEnded, LoopEnded, Refused
from .publisher import Listeners

_NO_PROVIDER = (
    "Warnings and stops get no span of their own, because there is no global tracer provider. "
    "Pass yours: LoopGuardProcessor(tracer_provider=provider)."
)
# Without an attribute under gen_ai, the Langfuse SDK does not export a span.
_AGENT_NAME = "gen_ai.agent.name"
_TOOL_NAME = "gen_ai.tool.name"
_SAMPLED = TraceFlags(TraceFlags.SAMPLED)
_STATE_NAMES = {state: state.value for state in State}
_MAX_EVIDENCE = 32
_MAX_HANDED_OFF = 64


FindSpan = Callable[[int, int | None], ReadableSpan | None]
"""By trace id and span id."""


class SpanWriter:
    """From SDK 1.46.1 a span is still writable while it ends. Before that, its loop's span is written to."""

    def __init__(self, tracer_provider: TracerProvider | None, problems: Problems) -> None:
        self._provider, self._problems = tracer_provider, problems
        self.find_span: FindSpan = lambda trace_id, span_id: None
        """A span processor sets this."""
        self._hand_off_slots = threading.BoundedSemaphore(_MAX_HANDED_OFF)

    def listeners(self) -> Listeners:
        return {
            IterationEnded: self._write_state,
            Decided: self._write_decision,
            LoopEnded: self._write_outcome,
            Refused: self._write_refusal,
        }

    def _writable(self, event: IterationEnded | Decided | LoopEnded | Refused, span_id: int | None) -> Span | None:
        if span_id != event.span_id and is_in_finaliser():
            return None  # the thread may have been interrupted while it held that span's lock
        span: Any = self.find_span(event.loop.trace_id, span_id)
        return span if hasattr(span, "is_recording") and span.is_recording() else None

    def _write_state(self, event: IterationEnded) -> None:
        """Each attribute costs 5% of a span, so steady progress gets the state alone."""
        if event.score is None:
            return
        state, gain, has_changed = _STATE_NAMES[event.state], event.gain, event.state is not event.state_before
        attributes: dict[str, Any] = {names.STATE: state}
        if gain is not None and (gain >= 1 or has_changed):
            attributes[names.GAIN] = gain
        if holder := self._writable(event, event.span_id):
            if event.verdict.finding is not None:
                holder.set_attributes(
                    {names.ACTION: event.verdict.action.value, names.REASON: str(event.verdict.reason)}
                )
        elif has_changed and (holder := self._writable(event, event.loop.span_id)):
            attributes |= {names.ITERATION: event.number, names.VALUE: event.score.value}
        if holder is not None:
            holder.add_event(names.STATE_EVENT, attributes, event.time_ns)
            holder.set_attribute(names.STATE, state)

    def _write_outcome(self, event: LoopEnded) -> None:
        if _takes_outcome(event) and (own := self._writable(event, event.span_id)):
            own.set_attributes(_outcome(event))

    def _write_refusal(self, event: Refused) -> None:
        if own := self._writable(event, event.span_id):
            mode = "enforce" if event.is_enforced else "observe"
            attributes = {_TOOL_NAME: event.tool, names.REASON: event.reason, names.MODE: mode}
            own.add_event(names.REFUSAL_EVENT, attributes, event.time_ns)

    def _write_decision(self, event: Decided) -> None:
        if event.decision.action is Action.CONTINUE:
            return
        loop, decision, attributes = event.loop, event.decision, _decision_attributes(event)
        own, loop_span = self._writable(event, event.span_id), self._writable(event, loop.span_id)
        if own is not None:
            own.set_attributes({names.ACTION: decision.action.value, names.REASON: str(decision.reason)})
        if (holder := own or loop_span) is not None:
            holder.add_event(names.DECISION_EVENT, attributes, event.time_ns)
        if loop_span is not None and decision.action is Action.STOP:
            loop_span.set_attributes(_outcome(event))
        parent = self.find_span(loop.trace_id, event.span_id) or loop_span
        # A verdict that is made on Redis's reply comes after its span is gone.
        ids = parent.context if parent else SpanContext(loop.trace_id, event.span_id or 0, False, _SAMPLED)
        if ids.is_valid and ids.trace_flags.sampled:
            self._add_span(ids, {**attributes, _AGENT_NAME: loop.title}, event.time_ns)

    def _add_span(self, parent: SpanContext, attributes: dict[str, Any], time_ns: int) -> None:
        provider = self._provider or trace_api.get_tracer_provider()
        if type(provider) is trace_api.ProxyTracerProvider:
            self._problems.warn(_NO_PROVIDER)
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

        if not (is_in_finaliser() or _is_on_processor_pool()):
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


def _takes_outcome(event: LoopEnded) -> bool:
    if event.loop.kind == "trace":
        # This is the host's own root span, which is left alone unless there is a verdict.
        return event.decision.reason is not None
    return not event.was_only_work


def _outcome(event: Decided | LoopEnded) -> dict[str, Any]:
    decision = event.decision
    attributes: dict[str, Any] = {names.ACTION: decision.action.value, names.LOOP_DEPTH: event.depth}
    if decision.loop_name is not None:
        attributes[names.LOOP_NAME] = decision.loop_name
    if decision.reason is not None:
        attributes[names.REASON], attributes[names.LOOP_ID] = str(decision.reason), decision.loop_id
        attributes[names.MODE] = "enforce" if decision.enforced else "observe"
    if decision.best_iteration is not None:
        attributes[names.STATE], attributes[names.BEST_VALUE] = decision.state.value, decision.best_value
        attributes[names.BEST_ITERATION] = decision.best_iteration
    if decision.best_output_ref is not None:
        attributes[names.BEST_OUTPUT_REF] = decision.best_output_ref
    return attributes


def _decision_attributes(event: Decided) -> dict[str, Any]:
    decision = event.decision
    evidence = list(decision.evidence.items())[:_MAX_EVIDENCE]
    return {
        **_outcome(event),
        names.STATE: decision.state.value,
        names.MESSAGE: decision.message,
        names.ITERATION: decision.totals.iterations,
        names.STEP: decision.totals.steps,
        names.ROLLBACK: decision.rollback,
        **{f"{names.EVIDENCE_PREFIX}{key}": value for key, value in evidence},
    }
