"""Pydantic AI: `Agent(model, capabilities=[LoopGuardCapability(on_stop="answer")])`."""

from __future__ import annotations

import copy
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from opentelemetry.trace import get_current_span
from pydantic_ai import AgentRunResult, ApprovalRequired, DeferredToolRequests, ModelResponse, RunContext
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering, Instrumentation, WrapModelRequestHandler
from pydantic_ai.exceptions import RunCancelled
from pydantic_ai.messages import RetryPromptPart, TextPart, ToolCallPart, ToolReturnPart, UserPromptPart
from pydantic_ai.models import ModelRequestContext
from pydantic_ai.result import StreamedRunResult

from .._core.decision import Decision
from .._core.loops.claims import Turn
from .._guard.guard import Guard
from .._guard.policy_file import PolicySource
from .._guard.reporter import Reply
from .._sources.messages.parsing import RequestedCall
from .._sources.usage import make_usage
from .._sources.values import to_text
from ._hook import Hook
from ._host import contained, guard_for, off_the_event_loop
from ._run import Run, agent_span
from ._tool_choice import can_force_a_tool
from ._tools import acheck_tool, turn_of
from ._verdict import Verdict, stop_in
from ._words import OnStop, closing_message, with_note

__all__ = ["LoopGuardCapability", "stop_decision"]


@dataclass
class LoopGuardCapability(AbstractCapability[Any]):
    """Asks the guard before each model call and each tool call.

    Where a stopped run ends with text that cannot be its output, it raises `RunCancelled`.

    Args:
        on_stop: "answer", "ask", "raise", or a function from the decision to the text that ends the run.
        policy: A `Policy` or the path of one. With neither this nor `guard`, the processor's applies, if there is one.
    """

    on_stop: OnStop = field(default=None, kw_only=True)
    policy: PolicySource = field(default=None, kw_only=True)
    guard: Guard | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        self._hook, self._guard = Hook(self.on_stop, pauses_before="tool"), guard_for(self.policy, self.guard)
        self._verdict = Verdict()
        self._run: Run | None = None

    def get_ordering(self) -> CapabilityOrdering:
        # Inside the instrumentation, a call that is not made would still get a span, and count as a step.
        return CapabilityOrdering(position="outermost", wraps=[Instrumentation])

    async def for_run(self, ctx: RunContext[Any]) -> LoopGuardCapability:
        return copy.copy(self)  # each run has its own verdict

    async def wrap_run(self, ctx: RunContext[Any], *, handler: Any) -> Any:
        self._span_around = get_current_span()
        try:
            return await handler()
        finally:
            with contained():
                if self._run:
                    self._run.end()

    def _run_of(self, ctx: RunContext[Any]) -> Run:
        """Not before a call is the instrumentation's span there, if it makes one."""
        if self._run is None:
            span = None if get_current_span() is self._span_around else agent_span("pydantic")
            self._run = Run(self._guard, (ctx.agent and ctx.agent.name) or "agent", span, ctx.conversation_id)
        return self._run

    async def wrap_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, handler: WrapModelRequestHandler
    ) -> ModelResponse:
        has_results = any(isinstance(part, ToolReturnPart) for part in request_context.messages[-1].parts[-1:])
        run = self._run_of(ctx)
        for part in ctx.messages[-1].parts:
            if isinstance(part, ToolReturnPart):
                run.add_result(part.tool_call_id, part.model_response_str(), is_error=part.outcome != "success")
            elif isinstance(part, RetryPromptPart):
                run.add_result(part.tool_call_id, part.model_response(), is_error=True)
        has_called = ctx.run_step > 1 or has_results
        with run.inside():
            verdict = self._verdict = await off_the_event_loop(self._hook.before_model, has_called=has_called)
        if verdict.note:
            with contained():
                # The history and the request may each have their own copy.
                parts = _noted(ctx.messages[-1].parts, verdict.note)
                ctx.messages[-1].parts = request_context.messages[-1].parts = parts
        if verdict.ending == "answer":
            # On the request, since `run_stream` puts the response in the history before it comes back here.
            ctx.messages[-1].metadata = {**(ctx.messages[-1].metadata or {}), **verdict.metadata}
        if verdict.calls_model:
            reply = Reply(model=request_context.model.model_name, read_request=lambda: request_context.messages)
            with run.model_call(reply) as call:
                response = await handler(request_context)
            if stop_in(response.metadata):  # the closing message, after an error
                call.end()
            else:
                run.add_reply(call, lambda: _completed(reply, request_context, response))
            if not verdict.ending or _is_answer(response, request_context):
                return response
        return _close(ctx, request_context, verdict)

    async def on_model_request_error(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, error: Exception
    ) -> ModelResponse:
        with self._verdict.model_call():
            raise error
        return _close(ctx, request_context, self._verdict)

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        if self._verdict.ending is None:
            return request_context
        choice = "none" if _keeps_tools_if_forbidden(request_context) else "auto"
        settings: Any = {**(request_context.model_settings or {}), "tool_choice": choice}
        return replace(request_context, model_settings=settings)

    async def wrap_tool_execute(
        self, ctx: RunContext[Any], *, call: ToolCallPart, tool_def: Any, args: Any, handler: Any
    ) -> Any:
        run = self._run_of(ctx)
        with run.inside():
            if pause := await off_the_event_loop(self._hook.pause_before_tool, is_approved=ctx.tool_call_approved):
                raise ApprovalRequired(pause.question)
            permit = await acheck_tool(
                call.tool_name, args, lambda: tool_def.parameters_json_schema, lambda: _turn(ctx)
            )
        run.expect(_requested(call))
        with permit, run.around_tool():
            return permit.refusal or await handler(args)


def stop_decision(result: AgentRunResult[Any] | StreamedRunResult[Any, Any] | RunCancelled) -> Decision | None:
    """The decision that ended or paused this run. None if the run ended by itself."""
    if isinstance(waiting := getattr(result, "output", None), DeferredToolRequests):
        return stop_in(*waiting.metadata.values())
    return stop_in(*(message.metadata for message in reversed(result.new_messages())))


def _requested(call: ToolCallPart) -> RequestedCall:
    return RequestedCall(call.tool_call_id, call.tool_name, call.args_as_json_str())


def _completed(reply: Reply, request: ModelRequestContext, response: ModelResponse) -> Reply:
    reply.text, reply.calls = response.text or "", [_requested(call) for call in response.tool_calls]
    reply.model, reply.provider = response.model_name, response.provider_name
    reply.hit_token_cap, reply.position = response.finish_reason == "length", len(request.messages)
    if (used := response.usage).total_tokens:
        reply.usage = make_usage(used.input_tokens, used.output_tokens, used.cache_read_tokens, used.cache_write_tokens)
    if (parts := request.messages[-1].parts) and isinstance(parts[-1], UserPromptPart):
        reply.prompt = to_text(parts[-1].content)
    return reply


def _turn(ctx: RunContext[Any]) -> Turn:
    roles = {"user-prompt": "user", "text": "assistant"}
    talk: Any = (part for each in ctx.messages if not getattr(each, "tool_calls", None) for part in each.parts)
    said = ((roles[part.part_kind], part.content) for part in talk if part.part_kind in roles)
    return turn_of(ctx.conversation_id, said)


def _noted(given: Sequence[Any], note: str) -> list[Any]:
    parts = list(given)
    for index, part in reversed(list(enumerate(parts))):
        if isinstance(part, ToolReturnPart):
            text = with_note(part.model_response_str(wrap_if_error=False), note)
            content: Any = [text, *part.files] if part.files else text
            parts[index] = replace(part, content=content)
            return parts
    return [*parts, UserPromptPart(note)]


def _keeps_tools_if_forbidden(request_context: ModelRequestContext) -> bool:
    """Output tools are never forbidden. Unless it can force the one there is, Pydantic AI takes the others away."""
    model = request_context.model
    _, parameters = model.prepare_request(request_context.model_settings, request_context.model_request_parameters)
    is_forced = len(parameters.output_tools) == 1 and not parameters.allow_text_output
    return not parameters.output_tools or (is_forced and can_force_a_tool(model.model_name))


def _is_answer(response: ModelResponse, request_context: ModelRequestContext) -> bool:
    output_tools = {tool.name for tool in request_context.model_request_parameters.output_tools}
    called = {call.tool_name for call in response.tool_calls}
    return called <= output_tools and bool(called or (response.text or "").strip())


def _close(ctx: RunContext[Any], request_context: ModelRequestContext, verdict: Verdict) -> ModelResponse:
    parameters = request_context.model_request_parameters
    takes_text = parameters.allow_text_output and parameters.output_object is None
    latest = (each for each in ctx.messages[-2:] if isinstance(each, ModelResponse) and each.run_id == ctx.run_id)
    was_refused = stop_in(*(each.metadata for each in latest))
    if verdict.stop and (was_refused or not takes_text):
        _cancel(ctx, closing_message(verdict.stop))
    ids: dict[str, Any] = {"run_id": ctx.run_id, "conversation_id": ctx.conversation_id}
    return ModelResponse([TextPart(verdict.closing)], metadata=verdict.metadata, finish_reason="stop", **ids)


def _cancel(ctx: RunContext[Any], why: str) -> None:
    """`cancel` takes no reason. The exception is made where the run ends, and only this clean-up comes after that."""
    with contained():
        cancellation = vars(ctx)["_cancellation"]
        clean_up = cancellation.release_issued

        def say_why() -> None:
            if isinstance(error := sys.exc_info()[1], RunCancelled):
                error.message, error.args = why, (why,)
            clean_up()

        cancellation.release_issued = say_why
    ctx.cancel()
