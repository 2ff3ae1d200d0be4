"""The facts of a span that made a model call or tool calls. Text is parsed, measured and priced here, under no lock."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from opentelemetry.sdk.trace import ReadableSpan

from .._engine.measuring import measure_call
from .._engine.steps import ToolCall, Usage
from .._loops.blind_spots import NO_USAGE, BlindSpot
from .._loops.facts import BlindSpotSeen, CallsMade, Fact, ModelCallMoved, ModelReply, Request, RoundMade
from .._loops.reference import LoopRef
from .._loops.steps import MAX_CALLS_IN_A_STEP
from .._loops.tree import limits_usage
from . import blind_spots, duplicates
from .calls import ModelCall
from .duplicates import SeenCall
from .membership import LoopResolver
from .messages import Message, RequestedCall
from .open_spans import OpenSpan
from .pricing import Catalogue, cost_of
from .reading import Reading


class CallFacts:
    """Of one ended span."""

    def __init__(
        self, span: OpenSpan, ended: ReadableSpan, reading: Reading, resolver: LoopResolver, catalogue: Catalogue | None
    ) -> None:
        self._span, self._ended, self._reading = span, ended, reading
        self._resolver, self._catalogue = resolver, catalogue
        self._scope = scope.name if (scope := ended.instrumentation_scope) else ""
        self._started_ns, self._ended_ns = ended.start_time or ended.end_time or 0, ended.end_time or 0
        self._spots: list[BlindSpot] = []

    def __iter__(self) -> Iterator[Fact]:
        model = self._reading.model
        facts = self._of_tool(self._reading.tools[0]) if model is None else self._of_model(model)
        yield from facts
        if facts:
            about = facts[-1].loop, self._ended_ns, self._span.id
            if self._reading.round is not None and not self._reading.is_iteration:
                yield RoundMade(*about, round=self._reading.round)
            yield from (BlindSpotSeen(*about, spot=spot) for spot in self._spots)

    def _of_tool(self, call: ToolCall) -> list[Fact]:
        span = self._span
        wraps_a_call = bool(span.contains & duplicates.TOOL)
        span.contains = (span.contains & duplicates.PAST_A_BOUNDARY) | duplicates.TOOL
        span.trace.last_tool_ns = self._ended_ns
        seen = SeenCall((self._scope,), call.started_ns, call.ended_ns)
        _remember(seen, call)
        earlier = duplicates.earlier_report(span, seen, wraps_a_call=wraps_a_call)
        if earlier is None:
            seen.loop, turn = self._locate()
            span.trace.requests.pop(seen.loop.address, None)
            return [self._calls(seen.loop, turn=turn, tools=(call,))]
        duplicates.mark_loop_inside(span.parent)
        if earlier.has_content or earlier.tool is None or earlier.loop is None:
            return []
        known = earlier.tool
        call = replace(
            call,
            arguments=known.arguments if call.arguments is None else call.arguments,
            result=known.result if call.result is None else call.result,
            is_error=call.is_error or known.is_error,
        )
        _remember(earlier, call)
        return [self._calls(earlier.loop, tools=(call,), is_fuller_report=True)]

    def _of_model(self, model: ModelCall) -> list[Fact]:
        span, reading, inside = self._span, self._reading, self._span.contains
        # A call that was reported by hand may have a span of its own too.
        tools = () if inside & duplicates.TOOL else reading.tools
        seen = SeenCall((self._scope,), self._started_ns, self._ended_ns, None, model.usage, model.has_content)
        earlier, is_counted, usage_is_counted = self._earlier_model(seen)
        is_fuller = earlier is not None and model.has_content and not earlier.has_content
        if earlier is None and is_counted and usage_is_counted and not tools:
            duplicates.mark_loop_inside(span.parent)
            return []
        facts: list[Fact] = []
        loop, turn = self._locate(is_repeat=is_counted and usage_is_counted and not tools and not is_fuller)
        if earlier is not None and earlier.loop is not None and _is_inside(loop, earlier.loop):
            # The client's instrumentor did not know of the framework's spans, and this one does.
            loop, turn = self._locate()
            facts.append(ModelCallMoved(earlier.loop, self._ended_ns, usage=earlier.usage))
            model.usage = model.usage or earlier.usage
            is_counted = usage_is_counted = is_fuller = False
        elif is_counted and usage_is_counted and not tools and not is_fuller:
            duplicates.mark_loop_inside(span.parent)
            return []
        usage = None if usage_is_counted else self._priced(model, loop)
        known = earlier or seen
        known.loop, known.usage = loop, usage or known.usage
        known.has_content |= model.has_content
        is_step = not reading.is_embedding and (is_fuller or not is_counted)
        reply = (
            self._reply(model, known.usage, loop, encloses_tools=bool(inside & duplicates.TOOL)) if is_step else None
        )
        if tools:
            # How an attempt's time was shared out is unknown, so the tool gets all that no model span used.
            inner = duplicates.last_model_inside(span, self._started_ns) if is_counted else None
            started_ns = inner.ended_ns if inner else self._started_ns
            tools = tuple(replace(call, started_ns=started_ns, ended_ns=self._ended_ns) for call in tools)
            span.trace.requests.pop(loop.address, None)
        is_fuller_report = is_fuller and not tools
        return [*facts, self._calls(loop, turn, reply, tools, usage, is_fuller_report=is_fuller_report)]

    def _earlier_model(self, seen: SeenCall) -> tuple[SeenCall | None, bool, bool]:
        """Another span's report of this call; whether the call is counted already; and whether its usage is."""
        span, reading, inside = self._span, self._reading, self._span.contains
        span.contains |= (0 if reading.is_embedding else duplicates.MODEL) | (duplicates.USAGE if seen.usage else 0)
        if reading.is_iteration or span.loop is not None:
            is_counted = bool(inside & (duplicates.MODEL | duplicates.ANY_USAGE))
            return None, is_counted, is_counted and (seen.usage is None or bool(inside & duplicates.ANY_USAGE))
        if inside & duplicates.MODEL:
            earlier = None if inside & duplicates.TOOL else duplicates.last_model_inside(span, seen.started_ns)
            return earlier, True, seen.usage is None or bool(inside & duplicates.MODEL_USAGE)
        earlier = duplicates.earlier_report(span, seen, wraps_a_call=False)
        return earlier, earlier is not None, earlier is not None and (bool(earlier.usage) or seen.usage is None)

    def _locate(self, *, is_repeat: bool = False) -> tuple[LoopRef, str | None]:
        """The call's loop and turn. Looking for the loop of a repeat does not make its agent's span a loop."""
        purpose = "iteration" if self._reading.is_iteration else "question" if is_repeat else "call"
        place = self._resolver.place_of_work(self._span, purpose)  # type: ignore[arg-type]
        if not is_repeat:
            self._span.trace.last_call_loop = place.loop
        return place.loop, self._reading.turn or place.turn

    def _calls(
        self,
        loop: LoopRef,
        turn: str | None = None,
        model: ModelReply | None = None,
        tools: tuple[ToolCall, ...] = (),
        usage: Usage | None = None,
        *,
        is_fuller_report: bool = False,
    ) -> CallsMade:
        reading, lacks_content = self._reading, None
        if tools:
            is_blind = any(call.arguments is None or call.result is None for call in tools)
        else:
            is_blind = bool(model and reading.model and not reading.model.has_content and self._ended.status.is_ok)
        if is_blind and loop.policy.detectors:
            lacks_content = reading.blind_spots[0] if reading.blind_spots else blind_spots.no_content(self._scope)
        return CallsMade(
            loop,
            self._ended_ns,
            self._span.id,
            model=model,
            tools=tuple(measure_call(call, loop.policy) for call in tools),
            usage=usage,
            is_fuller_report=is_fuller_report,
            lacks_content=lacks_content,
            turn=turn,
            worker=reading.worker,
        )

    def _reply(self, model: ModelCall, usage: Usage | None, loop: LoopRef, *, encloses_tools: bool) -> ModelReply:
        if self._ended.parent is None and loop.kind == "trace" and (model.requested or model.wants_tools):
            self._spots.append(blind_spots.NO_ENCLOSING_SPAN)
        return ModelReply(
            model.thought,
            usage,
            self._started_ns,
            self._started_ns if self._reading.tools else self._ended_ns,
            len(model.requested),
            model.wants_tools,
            model.hit_token_cap,
            self._request(model, loop),
            encloses_tools,
        )

    def _request(self, model: ModelCall, loop: LoopRef) -> Request | None:
        """Requests are long, so one is read only if it can say something that no tool span has."""
        trace, address = self._span.trace, loop.address
        follows_a_tool = address not in trace.requests and trace.last_tool_ns > loop.started_ns
        requested, asked_ns = trace.requests.get(address, ((), 0))
        if model.has_content or not requested:
            trace.requests[address] = model.requested[:MAX_CALLS_IN_A_STEP], self._ended_ns
        if follows_a_tool or not (messages := model.read_input()):
            return None
        calls = _with_results(requested, messages, asked_ns, self._started_ns) if trace.last_tool_ns < asked_ns else ()
        user_text = messages[-1].text if messages[-1].role == "user" else None
        return Request(len(messages), user_text, tuple(measure_call(call, loop.policy) for call in calls))

    def _priced(self, model: ModelCall, loop: LoopRef) -> Usage | None:
        usage = model.usage
        if usage is None or not usage.output_tokens:
            if self._ended.dropped_attributes:
                self._spots.append(blind_spots.ATTRIBUTES_DROPPED)
            elif usage is None and self._ended.status.is_ok and limits_usage(loop):
                self._spots.append(NO_USAGE)
        if usage is None or usage.cost_usd is not None:
            return usage
        cost = cost_of(model.model, usage, loop.policy.prices, self._catalogue, model.provider) if model.model else None
        if cost is None and any(each.policy.budget.max_cost_usd for each in loop.outwards()):
            self._spots.append(blind_spots.no_price(model.model))
        return usage if cost is None else replace(usage, cost_usd=cost)


def _remember(seen: SeenCall, call: ToolCall) -> None:
    seen.has_content = call.arguments is not None and call.result is not None
    seen.tool = ToolCall(call.name) if seen.has_content else call


def _is_inside(loop: LoopRef, outer: LoopRef) -> bool:
    return loop.address != outer.address and any(each.address == outer.address for each in loop.outwards())


def _with_results(
    requested: list[RequestedCall], messages: list[Message], started_ns: int, ended_ns: int
) -> Iterator[ToolCall]:
    results = [result for message in messages for result in message.results]
    by_id = dict(results)
    for index, each in enumerate(requested, -len(requested)):
        by_position = results[index][1] if len(results) >= len(requested) else None
        result = by_position if each.id is None else by_id.get(each.id)
        yield ToolCall(each.name, each.arguments, result, False, started_ns, ended_ns)
