"""The facts of a span that made a model call or tool calls. Text is parsed, measured and priced here, under no lock."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import SpanKind

from ..._core.fingerprints import (
    CallPrint,
    fingerprint_call,
    fingerprint_message,
    fingerprint_round,
    fingerprint_thought,
)
from ..._core.loops.blind_spots import BlindSpot
from ..._core.loops.facts import BlindSpotSeen, CallsMade, Fact, ModelCallMoved, ModelReply, Request, RoundMade
from ..._core.loops.open_step import MAX_CALLS_IN_A_STEP
from ..._core.loops.reference import LoopRef
from ..._core.steps import ToolCall, Usage
from ..messages.parsing import Message
from ..values import Attributes
from . import blind_spots, duplicates
from .call_usage import CallUsage
from .calls import ModelCall
from .duplicates import SeenCall, has_content
from .membership import LoopResolver
from .open_spans import OpenSpan
from .reading import Reading
from .requested_calls import LastReply, quoted_calls

# Retries beyond these count as steps, so that `max_steps` ends a loop whose model never answers.
_UNCOUNTED_FAILURES = 10


class CallFacts:
    """Of one ended span."""

    def __init__(
        self,
        span: OpenSpan,
        ended: ReadableSpan,
        attributes: Attributes,
        reading: Reading,
        resolver: LoopResolver,
        has_journal: bool,
    ) -> None:
        self._span, self._ended, self._reading = span, ended, reading
        self._resolver, self._has_journal = resolver, has_journal
        self._scope = scope.name if (scope := ended.instrumentation_scope) else ""
        self._ended_ns = ended.end_time or 0
        self._started_ns = (reading.model and reading.model.started_ns) or ended.start_time or self._ended_ns
        self._inside = span.contains
        self._turn = reading.turn
        self._facts: list[Fact] = []
        self.usage = CallUsage(span, ended, attributes, self._scope)
        self._spots: list[BlindSpot] = self.usage.spots

    def make(self) -> list[Fact]:
        reading, facts = self._reading, self._facts
        if reading.model is None:
            (self._add_retrieval if reading.kind == "retrieval" else self._add_tool)(reading.tools[0])
        elif reading.kind == "agent":
            self._add_agent(reading.model)
        elif reading.kind == "usage":
            self._add_usage(reading.model)
        elif reading.model.gave_nothing and self._is_only_a_model_call():
            self._add_failure(reading.model)
        else:
            self._add_model(reading.model)
        if facts and (reading.round or self._spots):
            about = facts[-1].loop, self._ended_ns, self._span.id
            if reading.round is not None and not reading.is_iteration:
                facts.append(RoundMade(*about, round=fingerprint_round(reading.round, about[0].policy)))
            facts += [BlindSpotSeen(*about, spot=spot) for spot in self._spots]
        return facts

    # Tool calls.

    def _add_tool(self, call: ToolCall) -> None:
        span = self._span
        span.contains = (self._inside & duplicates.PAST_A_BOUNDARY) | duplicates.TOOL
        span.trace.last_tool_ns = self._ended_ns
        seen = SeenCall((self._scope,), call.started_ns, call.ended_ns)
        seen.keep_tool(call)
        earlier = duplicates.earlier_report(span, seen, wraps_a_call=bool(self._inside & duplicates.TOOL))
        if earlier is None:
            seen.loop = self._locate()
            self._add_tool_calls(seen.loop, [call])
            return
        duplicates.mark_loop_inside(span.parent)
        if not earlier.has_content and earlier.tool is not None and earlier.loop is not None:
            call = duplicates.merged(call, earlier.tool)
            earlier.keep_tool(call)
            self._add_tool_calls(earlier.loop, [call], is_fuller_report=True)

    def _add_retrieval(self, call: ToolCall) -> None:
        """A retrieval counts as a tool call, unless it is part of one or does not show what it found."""
        span = self._span
        if self._inside & duplicates.RETRIEVAL or not has_content(call):
            return
        span.contains |= duplicates.RETRIEVAL
        last = self._last_reply(self._resolver.place_of_work(span, "question").loop)
        if last is None or not (last.requested or last.wants_tools):
            self._emit(self._locate(), tools=[call], are_unrequested=True)

    def _add_tool_calls(self, loop: LoopRef, calls: Sequence[ToolCall], *, is_fuller_report: bool = False) -> None:
        if last := self._last_reply(loop):
            for call in calls:
                last.add_tool_span(call, is_first_report=not is_fuller_report)
        self._emit(loop, tools=calls, is_fuller_report=is_fuller_report)

    # Model calls.

    def _add_agent(self, model: ModelCall) -> None:
        """An agent's span sums up its model calls, and some sum up earlier runs too. A remote one has only its sum."""
        inside, seen = self._span.usage, self._seen(model)
        if inside is not None and inside.tokens == inside.estimated_tokens > 0:
            self._add_summary(model)
        elif not (self._inside & duplicates.ANY_USAGE or self._span.trace.first_hand):
            is_alone = self._ended.kind is SpanKind.CLIENT or self._inside & duplicates.MODEL
            # Otherwise its model calls may have been counted, under another parent.
            if is_alone or not duplicates.overlaps_a_model_call(self._span, seen):
                self._add_usage(model)

    def _add_usage(self, model: ModelCall, *, has_failed: bool = False) -> None:
        """Tokens that are no step."""
        if self._inside & duplicates.ANY_USAGE:
            self._add_summary(model)
            return
        seen, earlier = self._seen(model), None
        is_estimated = has_failed and self.usage.was_cut_off() and self._locate().limits_usage
        if is_estimated or (model.usage and (model.usage.tokens or not has_failed)):
            self._span.contains |= duplicates.ANY_USAGE
            earlier = duplicates.earlier_report(self._span, seen, wraps_a_call=False)
        if earlier is None and (model.usage or has_failed):
            seen.usage, loop = None, self._locate()
            usage = self.usage.of_call(model, seen, loop, may_estimate=is_estimated)
            self._emit(loop, usage=usage, has_failed=has_failed)

    def _add_summary(self, model: ModelCall) -> None:
        # Asking for the loop of a mere repeat must not make its agent's span a loop.
        loop = self._resolver.place_of_work(self._span, "question").loop
        if usage := self.usage.of_summary(model, loop):
            self._emit(self._locate(), usage=usage)

    def _seen(self, model: ModelCall) -> SeenCall:
        about = (self._scope,), self._started_ns, self._ended_ns
        return SeenCall(*about, None, model.usage, model.has_content, response_id=model.response_id)

    def _is_only_a_model_call(self) -> bool:
        has_work_inside = self._inside & (duplicates.MODEL | duplicates.TOOL)
        return not (has_work_inside or self._reading.tools or self._reading.is_iteration or self._span.loop)

    def _add_failure(self, model: ModelCall) -> None:
        """A call that got no reply is no step. As one, it would part the steps that a repeat is made of."""
        loop = self._resolver.find(self._locate())
        if loop is not None and loop.failed_calls >= _UNCOUNTED_FAILURES:
            self._add_model(model)
        else:
            self._add_usage(model, has_failed=True)

    def _add_model(self, model: ModelCall) -> None:
        span, inside = self._span, self._inside
        seen = self._seen(model)
        # The span of an attempt or a loop sums up all that is inside it, and any other only the model calls.
        sums_up = self._reading.is_iteration or span.loop is not None
        counted_usage = inside & (duplicates.ANY_USAGE if sums_up else duplicates.MODEL_USAGE)
        wraps_a_call = inside & duplicates.MODEL or (sums_up and counted_usage)
        inner = duplicates.last_model_inside(span) if wraps_a_call else None
        if sums_up or inside & duplicates.TOOL:
            earlier = None
        elif wraps_a_call:
            earlier = inner
        else:
            earlier = duplicates.report_of_response(span, seen)
            earlier = earlier or duplicates.earlier_report(span, seen, wraps_a_call=False)

        if earlier is not None:
            holds_more = span.usage and span.usage.tokens > (earlier.usage.tokens if earlier.usage else 0)
            self._add_further_report(model, earlier, sums_up=bool(counted_usage and holds_more))
        elif not wraps_a_call:
            seen.loop, seen.usage = self._locate(), None
            usage = self.usage.of_call(model, seen, seen.loop, may_estimate=bool(model.model) or not sums_up)
            self._add_step(model, seen.loop, usage, new_usage=usage)
        elif counted_usage:
            self._add_summary(model)
        elif model.usage:
            seen.loop, seen.usage = self._locate(), None
            self._emit(seen.loop, usage=self.usage.of_call(model, seen, seen.loop, may_estimate=False))
        span.contains |= duplicates.MODEL | (duplicates.USAGE if model.usage or seen.usage else 0)
        self._add_reported_tools(inner.ended_ns if inner else self._started_ns)
        if not self._facts:
            duplicates.mark_loop_inside(span.parent)

    def _add_further_report(self, model: ModelCall, earlier: SeenCall, *, sums_up: bool) -> None:
        """Another span has reported this call. Add what only this one knows."""
        # Asking for the loop of a mere repeat must not make its agent's span a loop.
        loop = self._resolver.place_of_work(self._span, "question").loop
        if earlier.loop is not None and _is_inside(loop, earlier.loop):
            # The client's instrumentor did not know of the framework's spans, and this one does.
            self._facts.append(ModelCallMoved(earlier.loop, self._ended_ns, usage=earlier.usage))
            earlier.loop, earlier.has_content = self._locate(), model.has_content
            self.usage.of_call(model, earlier, earlier.loop, may_estimate=True)
            self._add_step(model, earlier.loop, earlier.usage, new_usage=earlier.usage)
            return
        loop = earlier.loop or loop
        if sums_up:
            new_usage = self.usage.of_summary(model, loop)
        else:
            new_usage = self.usage.of_call(model, earlier, loop, may_estimate=model.has_content)
        if model.has_content and not earlier.has_content:
            earlier.has_content = True
            self._add_step(model, loop, earlier.usage, new_usage=new_usage, is_fuller_report=True)
        elif new_usage:
            self._emit(loop, usage=new_usage, is_fuller_report=True)

    def _add_step(
        self,
        model: ModelCall,
        loop: LoopRef,
        usage: Usage | None,
        *,
        new_usage: Usage | None,
        is_fuller_report: bool = False,
    ) -> None:
        if self._ended.parent is None and loop.kind == "trace" and (model.requested or model.wants_tools):
            self._spots.append(blind_spots.NO_ENCLOSING_SPAN)
        last = self._last_reply(loop)
        thought = fingerprint_thought(
            model.thought,
            loop.policy,
            calls_tools=bool(model.requested or model.wants_tools or (last and last.has_tool_spans)),
            hit_token_cap=model.hit_token_cap,
            for_journal=self._has_journal,
        )
        reply = ModelReply(
            thought,
            usage,
            self._started_ns,
            self._started_ns if self._reading.tools else self._ended_ns,
            len(model.requested),
            model.wants_tools,
            self._read_request(model, loop),
            bool(self._inside & duplicates.TOOL),
        )
        is_blind = not model.has_content and self._ended.status.is_ok
        self._emit(
            loop,
            model=reply,
            usage=new_usage,
            is_blind=is_blind,
            is_fuller_report=is_fuller_report,
            has_failed=model.gave_nothing,
        )
        if model.server_calls:
            calls = [replace(call, started_ns=self._ended_ns, ended_ns=self._ended_ns) for call in model.server_calls]
            self._emit(loop, tools=calls[:MAX_CALLS_IN_A_STEP], are_unrequested=True)

    def _add_reported_tools(self, started_ns: int) -> None:
        """Calls that were reported by hand, unless they have spans too. They get all the time that no model used."""
        if self._reading.tools and not self._inside & duplicates.TOOL:
            calls = [replace(call, started_ns=started_ns, ended_ns=self._ended_ns) for call in self._reading.tools]
            self._add_tool_calls(self._locate(), calls)

    def _read_request(self, model: ModelCall, loop: LoopRef) -> Request | None:
        trace, last = self._span.trace, self._last_reply(loop)
        messages = model.read_input() if last is None or last.needs_next_request else []
        unreported: tuple[CallPrint, ...] = ()
        # A report without content leaves the last reply in place, for a fuller one that may follow.
        if model.has_content or messages or last is None or not last.requested:
            requested = model.requested[:MAX_CALLS_IN_A_STEP]
            trace.requests[loop.address] = LastReply(requested, model.wants_tools, self._ended_ns, trace.last_tool_ns)
            if last is not None and last.requested:
                unreported = self._calls_in_messages(last, messages, loop)
            elif last is None and (loop.kind == "joined" or loop.is_provisional):
                unreported = self._fingerprints(quoted_calls(messages, self._started_ns), loop)
        if not messages and not unreported:
            return None
        newest = messages[-1] if messages else Message()
        return Request(newest.position, fingerprint_message(newest.text) if newest.role == "user" else None, unreported)

    def _calls_in_messages(self, last: LastReply, request: list[Message], loop: LoopRef) -> tuple[CallPrint, ...]:
        """The last reply's calls that had no span. Those whose span lacked content are completed here."""
        if last.has_tool_spans:
            if last.incomplete and (calls := last.completed(last.answered_calls(request, self._started_ns))):
                self._emit(loop, tools=calls, is_fuller_report=True)
            return ()
        if self._span.trace.last_tool_ns != last.tool_before_ns:
            return ()  # their spans belong to another loop
        calls = last.answered_calls(request, self._started_ns)
        # A readable request with no results at all is another conversation: the call was a structured answer.
        is_answered = not request or any(message.results or message.unparsed for message in request)
        if is_answered and not all(map(has_content, calls)) and loop.policy.detectors:
            is_shown = any(result is not None for message in request for _, result in message.results)
            is_unmatched = is_shown and all(call.arguments is not None for call in calls)
            self._spots.append(blind_spots.UNMATCHED_RESULT if is_unmatched else blind_spots.no_content(self._scope))
        return self._fingerprints(calls, loop)

    def _fingerprints(self, calls: Sequence[ToolCall], loop: LoopRef) -> tuple[CallPrint, ...]:
        return tuple([fingerprint_call(call, loop.policy, for_journal=self._has_journal) for call in calls])

    def _locate(self) -> LoopRef:
        place = self._resolver.place_of_work(self._span, "iteration" if self._reading.is_iteration else "call")
        self._span.trace.last_call_loop, self._turn = place.loop, self._turn or place.turn
        return place.loop

    def _last_reply(self, loop: LoopRef) -> LastReply | None:
        return self._span.trace.requests.get(loop.address)

    def _emit(
        self,
        loop: LoopRef,
        *,
        model: ModelReply | None = None,
        tools: Sequence[ToolCall] = (),
        usage: Usage | None = None,
        is_blind: bool = False,
        is_fuller_report: bool = False,
        are_unrequested: bool = False,
        has_failed: bool = False,
    ) -> None:
        reading, lacks_content = self._reading, None
        # Nothing makes a provider show what its own tools returned, so that is no blind spot with a cure.
        if (is_blind or not (are_unrequested or all(map(has_content, tools)))) and loop.policy.detectors:
            lacks_content = reading.blind_spots[0] if reading.blind_spots else blind_spots.no_content(self._scope)
        self._facts.append(
            CallsMade(
                loop,
                self._ended_ns,
                self._span.id,
                model,
                self._fingerprints(tools, loop),
                usage,
                is_fuller_report,
                are_unrequested,
                lacks_content,
                self._turn,
                reading.worker,
                self._has_journal,
                self._span.task_began_ns,
                has_failed=has_failed,
            )
        )


def _is_inside(loop: LoopRef, outer: LoopRef) -> bool:
    # Two instrumentors can each give one agent a span, and those have one name.
    return loop.name != outer.name and any(each.address == outer.address for each in loop.outwards())
