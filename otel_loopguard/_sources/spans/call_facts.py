"""The facts of a span that made a model call or tool calls. Text is parsed, measured and priced here, under no lock."""

from collections.abc import Sequence
from dataclasses import replace

from msgspec import Struct
from opentelemetry.trace import SpanKind

from ..._core.fingerprints import (
    CallPrint,
    fingerprint_call,
    fingerprint_message,
    fingerprint_round,
    fingerprint_thought,
)
from ..._core.loops.answers import find_loop
from ..._core.loops.blind_spots import BlindSpot
from ..._core.loops.facts import BlindSpotSeen, CallsMade, Fact, ModelCallMoved, ModelReply, Request, RoundMade
from ..._core.loops.open_step import MAX_CALLS_IN_A_STEP
from ..._core.loops.reference import LoopRef
from ..._core.steps import ToolCall, Usage
from ..messages.parsing import Message
from . import blind_spots, duplicates
from .call_usage import CallUsage, was_cut_off
from .calls import ModelCall
from .duplicates import SeenCall, has_content
from .membership import place_of_work
from .open_spans import OpenSpan
from .reading import Reading
from .requested_calls import LastReply, keep_reply, quoted_calls

# Retries beyond these count as steps, so that `max_steps` ends a loop whose model never answers.
_UNCOUNTED_FAILURES = 10


class CallFacts(Struct):
    """Of one ended span."""

    span: OpenSpan
    reading: Reading
    facts: list[Fact]
    """`make` adds to these."""
    inside: int
    """`span.contains`, before its own call is added."""
    turn: str | None
    has_journal: bool
    spots: list[BlindSpot] = []

    def make(self) -> None:
        reading, model = self.reading, self.reading.model
        if model is None:
            (self._add_retrieval if reading.kind == "retrieval" else self._add_tool)(reading.tools[0])
        else:
            call = CallUsage(self.span, reading, model, self.spots)
            times = model.started_ns or reading.started_ns, reading.ended_ns
            seen = SeenCall((reading.scope,), *times, None, model.usage, model.has_content, model.response_id)
            if reading.kind == "agent":
                self._add_agent(call, seen)
            elif reading.kind == "usage":
                self._add_usage(call, seen)
            elif model.has_failed and self._is_no_step(model):
                self._add_usage(call, seen, has_failed=True)
            else:
                self._add_model(call, seen)
        if (reading.round or self.spots) and self.facts:
            about = self.facts[-1].loop, reading.ended_ns, self.span.id
            if reading.round is not None and not reading.is_iteration:
                self.facts.append(RoundMade(*about, round=fingerprint_round(reading.round, about[0].policy)))
            self.facts += [BlindSpotSeen(*about, spot=spot) for spot in self.spots]

    # Tool calls.

    def _add_tool(self, call: ToolCall) -> None:
        span = self.span
        span.contains = (self.inside & duplicates.PAST_A_BOUNDARY) | duplicates.TOOL
        span.trace.last_tool_ns = self.reading.ended_ns
        seen = SeenCall((self.reading.scope,), call.started_ns, call.ended_ns)
        seen.keep_tool(call)
        earlier = duplicates.earlier_report(span, seen, wraps_a_call=bool(self.inside & duplicates.TOOL))
        if earlier is None:
            seen.loop = self._locate()
            self._add_tool_calls(seen.loop, [call])
            return
        duplicates.mark_loop_inside(span.parent)
        if earlier.incomplete is not None and earlier.loop is not None:
            call = duplicates.merged(call, earlier.incomplete)
            earlier.keep_tool(call)
            self._add_tool_calls(earlier.loop, [call], is_fuller_report=True)

    def _add_retrieval(self, call: ToolCall) -> None:
        """A retrieval counts as a tool call, unless it is part of one or does not show what it found."""
        if self.inside & duplicates.RETRIEVAL or not has_content(call):
            return
        self.span.contains |= duplicates.RETRIEVAL
        last = self.span.trace.replies.get(self._loop_around().address)
        if last is None or not (last.requested or last.wants_tools):
            self._emit(self._locate(), tools=[call], are_unrequested=True)

    def _add_tool_calls(self, loop: LoopRef, calls: Sequence[ToolCall], *, is_fuller_report: bool = False) -> None:
        if last := self.span.trace.replies.get(loop.address):
            for call in calls:
                last.add_tool_span(call, is_first_report=not is_fuller_report)
        self._emit(loop, tools=calls, is_fuller_report=is_fuller_report)

    # Model calls.

    def _add_agent(self, call: CallUsage, seen: SeenCall) -> None:
        """An agent's span sums up its model calls, and some sum up earlier runs too. A remote one has only its sum."""
        inside = self.span.usage
        if inside is not None and inside.tokens == inside.estimated_tokens > 0:
            self._add_summary(call)
        elif not (self.inside & duplicates.ANY_USAGE or self.span.trace.first_hand):
            is_alone = self.reading.span.kind is SpanKind.CLIENT or self.inside & duplicates.MODEL
            # Otherwise its model calls may have been counted, under another parent.
            if is_alone or not duplicates.overlaps_a_model_call(self.span, seen):
                self._add_usage(call, seen)

    def _add_usage(self, call: CallUsage, seen: SeenCall, *, has_failed: bool = False) -> None:
        """Tokens that are no step."""
        if self.inside & duplicates.ANY_USAGE:
            self._add_summary(call)
            return
        stated, earlier = call.model.usage, None
        is_estimated = has_failed and was_cut_off(self.reading) and self._locate().limits_usage
        if is_estimated or (stated and (stated.tokens or not has_failed)):
            self.span.contains |= duplicates.ANY_USAGE
            earlier = duplicates.earlier_report(self.span, seen)
        if earlier is None and (stated or has_failed):
            seen.usage, loop = None, self._locate()
            self._emit(loop, usage=call.of_call(seen, loop, may_estimate=is_estimated), has_failed=has_failed)

    def _add_summary(self, call: CallUsage) -> None:
        if usage := call.of_summary(self._loop_around()):
            self._emit(self._locate(), usage=usage)

    def _is_no_step(self, model: ModelCall) -> bool:
        """A call that got no reply is no step. As one, it would part the steps that a repeat is made of."""
        has_other_work = self.inside & (duplicates.MODEL | duplicates.TOOL) or self.reading.tools
        if has_other_work or self.reading.is_iteration or self.span.loop or not model.gave_nothing:
            return False
        loop = find_loop(self.span.owner.recorder.store.get, self._locate())
        return loop is None or loop.failed_calls < _UNCOUNTED_FAILURES

    def _add_model(self, call: CallUsage, seen: SeenCall) -> None:
        span, inside, model = self.span, self.inside, call.model
        # The span of an attempt or a loop sums up all that is inside it, and any other only the model calls.
        sums_up = self.reading.is_iteration or span.loop is not None
        counted_usage = inside & (duplicates.ANY_USAGE if sums_up else duplicates.MODEL_USAGE)
        wraps_a_call = inside & duplicates.MODEL or (sums_up and counted_usage)
        inner = duplicates.last_model_inside(span) if wraps_a_call else None
        if sums_up or inside & duplicates.TOOL:
            earlier = None
        elif wraps_a_call:
            earlier = inner
        else:
            earlier = duplicates.report_of_response(span, seen) if seen.response_id else None
            earlier = earlier or duplicates.earlier_report(span, seen)

        if earlier is not None:
            holds_more = span.usage and span.usage.tokens > (earlier.usage.tokens if earlier.usage else 0)
            self._add_further_report(call, earlier, sums_up=bool(counted_usage and holds_more))
        elif not wraps_a_call:
            seen.loop, seen.usage = self._locate(), None
            usage = call.of_call(seen, seen.loop, may_estimate=bool(model.model) or not sums_up)
            self._add_step(model, seen.loop, usage, usage)
        elif counted_usage:
            self._add_summary(call)
        elif model.usage:
            seen.loop, seen.usage = self._locate(), None
            self._emit(seen.loop, usage=call.of_call(seen, seen.loop, may_estimate=False))
        span.contains |= duplicates.MODEL | (duplicates.USAGE if model.usage or seen.usage else 0)
        if self.reading.tools and not inside & duplicates.TOOL:
            # Calls that were reported by hand, and have no spans, get all the time that no model used.
            started_ns = inner.ended_ns if inner else seen.started_ns
            calls = [replace(each, started_ns=started_ns, ended_ns=seen.ended_ns) for each in self.reading.tools]
            self._add_tool_calls(self._locate(), calls)
        if not self.facts:
            duplicates.mark_loop_inside(span.parent)

    def _add_further_report(self, call: CallUsage, earlier: SeenCall, *, sums_up: bool) -> None:
        """Another span has reported this call. Add what only this one knows."""
        model, loop = call.model, self._loop_around()
        if earlier.loop is not None and _is_inside(loop, earlier.loop):
            # The client's instrumentor did not know of the framework's spans, and this one does.
            self.facts.append(ModelCallMoved(earlier.loop, self.reading.ended_ns, usage=earlier.usage))
            earlier.loop, earlier.has_content = self._locate(), model.has_content
            call.of_call(earlier, earlier.loop, may_estimate=True)
            self._add_step(model, earlier.loop, earlier.usage, earlier.usage)
            return
        loop = earlier.loop or loop
        new_usage = call.of_summary(loop) if sums_up else call.of_call(earlier, loop, may_estimate=model.has_content)
        if model.has_content and not earlier.has_content:
            earlier.has_content = True
            self._add_step(model, loop, earlier.usage, new_usage, is_fuller_report=True)
        elif new_usage:
            self._emit(loop, usage=new_usage, is_fuller_report=True)

    def _add_step(
        self, model: ModelCall, loop: LoopRef, usage: Usage | None, new: Usage | None, *, is_fuller_report: bool = False
    ) -> None:
        """`new` is the part of the call's usage that no other report had."""
        reading, last, calls_tools = self.reading, self.span.trace.replies.get(loop.address), model.calls_tools
        if calls_tools and loop.kind == "trace" and reading.span.parent is None:
            self.spots.append(blind_spots.NO_ENCLOSING_SPAN)
        thought = fingerprint_thought(
            model.thought,
            loop.policy,
            calls_tools=calls_tools or (last is not None and last.has_tool_spans),
            hit_token_cap=model.hit_token_cap,
            for_journal=self.has_journal,
        )
        started_ns, ended_ns = model.started_ns or reading.started_ns, reading.ended_ns
        reply = ModelReply(
            thought,
            usage,
            started_ns,
            started_ns if reading.tools else ended_ns,
            len(model.requested),
            model.wants_tools,
            self._read_request(model, loop, last, started_ns),
            bool(self.inside & duplicates.TOOL),
        )
        has_failed = model.has_failed and model.gave_nothing
        self._emit(loop, model=reply, usage=new, is_fuller_report=is_fuller_report, has_failed=has_failed)
        if model.server_calls:
            calls = [replace(call, started_ns=ended_ns, ended_ns=ended_ns) for call in model.server_calls]
            self._emit(loop, tools=calls[:MAX_CALLS_IN_A_STEP], are_unrequested=True)

    def _read_request(self, model: ModelCall, loop: LoopRef, last: LastReply | None, started_ns: int) -> Request | None:
        # Requests are long, so one is read only if it can say something that no tool span has.
        messages = model.read_input() if last is None or not last.has_tool_spans or last.incomplete else []
        # A report without content leaves the last reply in place, for a fuller one that may follow.
        if not (model.has_content or messages) and last is not None and last.requested:
            return None
        keep_reply(self.span.trace, loop, model, self.reading.ended_ns)
        unreported: Sequence[ToolCall] = ()
        if last is not None and last.requested:
            unreported = self._calls_in_messages(last, messages, loop, started_ns)
        elif last is None and (loop.kind == "joined" or loop.is_provisional):
            unreported = quoted_calls(messages, started_ns)
        if not messages and not unreported:
            return None
        newest = messages[-1] if messages else Message()
        message = fingerprint_message(newest.text) if newest.role == "user" else None
        return Request(newest.position, message, self._fingerprints(unreported, loop))

    def _calls_in_messages(self, last: LastReply, request: list[Message], loop: LoopRef, at_ns: int) -> list[ToolCall]:
        """The last reply's calls that had no span. Those whose span lacked content are completed here."""
        if last.has_tool_spans:
            if last.incomplete and (calls := last.completed(last.answered_calls(request, at_ns))):
                self._emit(loop, tools=calls, is_fuller_report=True)
            return []
        if self.span.trace.last_tool_ns != last.tool_before_ns:
            return []  # their spans belong to another loop
        calls = last.answered_calls(request, at_ns)
        # A readable request with no results at all is another conversation: the call was a structured answer.
        is_answered = not request or any(message.results or message.unparsed for message in request)
        if is_answered and not all(map(has_content, calls)) and loop.policy.detectors:
            is_shown = any(result is not None for message in request for _, result in message.results)
            is_unmatched = is_shown and all(call.arguments is not None for call in calls)
            no_content = blind_spots.no_content(self.reading.scope)
            self.spots.append(blind_spots.UNMATCHED_RESULT if is_unmatched else no_content)
        return calls

    def _fingerprints(self, calls: Sequence[ToolCall], loop: LoopRef) -> tuple[CallPrint, ...]:
        return tuple([fingerprint_call(call, loop.policy, for_journal=self.has_journal) for call in calls])

    def _locate(self) -> LoopRef:
        """The loop that the call is counted in."""
        place = place_of_work(self.span, "iteration" if self.reading.is_iteration else "call")
        self.span.trace.last_call_loop, self.turn = place.loop, self.turn or place.turn
        return place.loop

    def _loop_around(self) -> LoopRef:
        """Asking for the loop of a mere repeat must not make its agent's span a loop."""
        return place_of_work(self.span, "question").loop

    def _emit(
        self,
        loop: LoopRef,
        *,
        model: ModelReply | None = None,
        tools: Sequence[ToolCall] = (),
        usage: Usage | None = None,
        is_fuller_report: bool = False,
        are_unrequested: bool = False,
        has_failed: bool = False,
    ) -> None:
        reading, lacks_content = self.reading, None
        if tools:
            # Nothing makes a provider show what its own tools returned, so that is no blind spot with a cure.
            is_blind = not (are_unrequested or all(map(has_content, tools)))
        else:
            is_blind = bool(model and reading.model and not (reading.model.has_content or reading.has_failed))
        if is_blind and loop.policy.detectors:
            lacks_content = reading.blind_spots[0] if reading.blind_spots else blind_spots.no_content(reading.scope)
        self.facts.append(
            CallsMade(
                loop,
                reading.ended_ns,
                self.span.id,
                model,
                self._fingerprints(tools, loop) if tools else (),
                usage,
                is_fuller_report,
                are_unrequested,
                lacks_content,
                self.turn,
                reading.worker,
                self.has_journal,
                self.span.task_began_ns,
                has_failed=has_failed,
            )
        )


def _is_inside(loop: LoopRef, outer: LoopRef) -> bool:
    # Two instrumentors can each give one agent a span, and those have one name.
    return loop.name != outer.name and any(each.address == outer.address for each in loop.outwards())
