"""Writes a loop's state, warnings and stops onto the host's spans."""

from collections.abc import Callable
from typing import Any

from opentelemetry.sdk.trace import ReadableSpan, Span

from .._core import names
from .._core.decision import Action, State
from .._core.loops.events import Decided, IterationEnded, LoopEnded, Refused
from .._system.locks import is_in_finaliser
from .publisher import Listeners

_TOOL_NAME = "gen_ai.tool.name"
_STATE_NAMES = {state: state.value for state in State}

FindSpan = Callable[[int, int | None], ReadableSpan | None]
"""By trace id and span id."""


class SpanWriter:
    """From SDK 1.46.1 a span is still writable while it ends. Before that, its loop's span is written to."""

    def __init__(self, find_span: FindSpan) -> None:
        self._find_span = find_span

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
        span: Any = self._find_span(event.loop.trace_id, span_id)
        return span if hasattr(span, "is_recording") and span.is_recording() else None

    def _write_state(self, event: IterationEnded) -> None:
        """An attribute adds 5% to the cost of a span, so only the state is written while progress is steady."""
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
        loop, decision, attributes = event.loop, event.decision, decision_attributes(event)
        own, loop_span = self._writable(event, event.span_id), self._writable(event, loop.span_id)
        if own is not None:
            own.set_attributes({names.ACTION: decision.action.value, names.REASON: str(decision.reason)})
        if (holder := own or loop_span) is not None:
            holder.add_event(names.DECISION_EVENT, attributes, event.time_ns)
        if loop_span is not None and decision.action is Action.STOP:
            loop_span.set_attributes(_outcome(event))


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


def decision_attributes(event: Decided) -> dict[str, Any]:
    decision = event.decision
    return {
        **_outcome(event),
        names.STATE: decision.state.value,
        names.MESSAGE: decision.message,
        names.ITERATION: decision.totals.iterations,
        names.STEP: decision.totals.steps,
        names.ROLLBACK: decision.rollback,
        **{f"{names.EVIDENCE_PREFIX}{key}": value for key, value in decision.evidence.items()},
    }
