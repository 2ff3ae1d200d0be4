"""Tells the claims which turn a run is in and how its calls went, under a policy that has `max_identical_calls`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..._core.loops.answers import find_loop
from ..._core.loops.claim_places import conversation_loop, places_of, turn_facts
from ..._core.loops.claims import CallOutcome, Turn
from ..._core.loops.facts import CallsMade, Fact, LimitedCallEnded, ModelReply
from ..._core.loops.store import Recorder
from ..._core.steps import ToolCall
from ..call_keys import limited_call, limits_calls, outcome_of_failure

if TYPE_CHECKING:  # the hook of coding agents has no time to import it
    from opentelemetry.sdk.trace import ReadableSpan


def note_claims(
    recorder: Recorder,
    facts: list[Fact],
    conversation: str | None = None,
    calls: Sequence[ToolCall] = (),
    span: ReadableSpan | None = None,
) -> None:
    """Follows the recording of these facts. `calls` has the text of their tool calls."""
    for fact in facts:
        if not (isinstance(fact, CallsMade) and limits_calls(fact.loop.policy)):
            continue
        notes = _turn_notes(recorder, fact, fact.model, conversation) if fact.model else []
        for call, made in zip(calls, fact.tools, strict=False):
            if call.name == made.name and not made.was_refused:
                notes += _call_notes(recorder, fact, call, _outcome(call, span), conversation)
        for note in notes:
            recorder.record([note])


def _turn_notes(recorder: Recorder, fact: CallsMade, model: ModelReply, conversation: str | None) -> list[Fact]:
    """A run that begins with the user's message is in that message's turn. So is a retry of it."""
    loop, request = find_loop(recorder.store.get, fact.loop), model.request
    if loop is None or loop.own_steps > 1 or (request is None and loop.state.tool_calls):
        return []
    if request is None:
        label = f"trace {fact.loop.trace_id:x}"
    elif request.message and not request.message.is_advice:
        label = f"message {request.messages} {request.message.key}{request.follows}"
    else:
        label = ""
    return turn_facts(recorder.store.get, fact.loop, fact.time_ns, Turn(conversation, label))


def _call_notes(
    recorder: Recorder, fact: CallsMade, call: ToolCall, outcome: CallOutcome, conversation: str | None
) -> list[Fact]:
    tool, find = fact.loop.policy.tools.get(call.name), recorder.store.get
    if tool is None or tool.max_identical_calls is None or call.arguments is None:
        return []
    limited = limited_call(call.name, call.arguments, fact.loop.policy)._replace(conversation=conversation)
    places = places_of(find, fact.loop, limited)
    keeper = find_loop(find, places[0][0])
    claims = keeper.limited_calls.of_call(limited.key) if keeper else []
    if fact.is_fuller_report and claims and claims[-1].reported_by:
        return []
    if claims and (key := claims[-1].conversation) and not places[1:]:  # only the caller of the check knew it
        places.append((conversation_loop(key, fact.loop), limited))
    times, limit = (call.started_ns, call.ended_ns), tool.max_identical_calls
    return [
        LimitedCallEnded(loop, fact.time_ns, fact.span_id, call=each, times=times, outcome=outcome, limit=limit)
        for loop, each in places
    ]


def _outcome(call: ToolCall, span: ReadableSpan | None) -> CallOutcome:
    if not call.is_error:
        return "unknown" if call.result is None else "done"  # a span that is cancelled has no error status
    if span is None:
        return outcome_of_failure(call.result)
    raised = [event.attributes.get("exception.type") for event in span.events if event.attributes]
    return outcome_of_failure([raised, (span.attributes or {}).get("error.type"), span.status.description, call.result])
