"""Pydantic AI: `Agent(model, capabilities=[LoopGuardCapability(on_stop="answer")])`."""

from __future__ import annotations

import copy
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic_ai import (
    AgentRunResult,
    ApprovalRequired,
    DeferredToolRequests,
    ModelResponse,
    RunContext,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering, Instrumentation, WrapModelRequestHandler
from pydantic_ai.exceptions import RunCancelled
from pydantic_ai.models import ModelRequestContext
from pydantic_ai.result import StreamedRunResult

from .._core.decision import Decision
from .._core.loops.claims import Turn
from ._hook import Hook, OnStop, Pause
from ._host import contained, report_failed_answer
from ._limits import turn_of
from ._tool_choice import can_force_a_tool
from ._verdict import Ending, Verdict, closing_message, stop_in, with_note

__all__ = ["LoopGuardCapability", "stop_decision"]

_CURE = "Call Agent.instrument_all()."


@dataclass
class LoopGuardCapability(AbstractCapability[Any]):
    """Asks the guard before each model call and each tool call.

    Where a stopped run ends with text that cannot be its output, it raises `RunCancelled`.

    Args:
        on_stop: "answer", "ask", or a function from the decision to the text that ends the run.
    """

    on_stop: OnStop = field(default=None, kw_only=True)

    _hook = Hook(None, _CURE)  # for a subclass that does not call `__post_init__`
    _verdict = Verdict()

    def __post_init__(self) -> None:
        self._hook = Hook(self.on_stop, _CURE, Pause.BEFORE_TOOL)

    def get_ordering(self) -> CapabilityOrdering:
        # Inside the instrumentation, a call that is not made would still get a span, and count as a step.
        return CapabilityOrdering(position="outermost", wraps=[Instrumentation])

    async def for_run(self, ctx: RunContext[Any]) -> LoopGuardCapability:
        return copy.copy(self)  # each run has its own verdict

    async def wrap_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, handler: WrapModelRequestHandler
    ) -> ModelResponse:
        has_results = any(isinstance(part, ToolReturnPart) for part in request_context.messages[-1].parts[-1:])
        verdict = self._verdict = self._hook.before_model(has_called=ctx.run_step > 1 or has_results)
        if verdict.note:
            with contained():
                # The history and the request may each have their own copy.
                parts = _noted(ctx.messages[-1].parts, verdict.note)
                ctx.messages[-1].parts = request_context.messages[-1].parts = parts
        if verdict.ending is None:
            return await handler(request_context)
        if verdict.ending is Ending.ANSWER:
            # On the request, since `run_stream` puts the response in the history before it comes back here.
            ctx.messages[-1].metadata = {**(ctx.messages[-1].metadata or {}), **verdict.metadata}
            response = await handler(request_context)
            if _is_answer(response, request_context):
                return response
        return _close(ctx, request_context, verdict)

    async def on_model_request_error(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, error: Exception
    ) -> ModelResponse:
        if self._verdict.ending is None:
            raise error
        report_failed_answer(error)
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
        permit = self._hook.before_tool(
            call.tool_name,
            args,
            lambda: tool_def.parameters_json_schema,
            lambda: _turn(ctx),
            is_approved=ctx.tool_call_approved,
        )
        if permit.pause:
            raise ApprovalRequired(permit.pause.question)
        with permit:
            return permit.refusal or await handler(args)


def stop_decision(result: AgentRunResult[Any] | StreamedRunResult[Any, Any] | RunCancelled) -> Decision | None:
    """The decision that ended or paused this run. None if the run ended by itself."""
    if isinstance(waiting := getattr(result, "output", None), DeferredToolRequests):
        return next(filter(None, map(stop_in, waiting.metadata.values())), None)
    return next(filter(None, (stop_in(message.metadata) for message in reversed(result.new_messages()))), None)


def _turn(ctx: RunContext[Any]) -> Turn:
    talk = (part for each in ctx.messages if not getattr(each, "tool_calls", None) for part in each.parts)
    said = (part for part in talk if isinstance(part, UserPromptPart | TextPart))
    return turn_of(
        ctx.conversation_id, (("ai" if isinstance(part, TextPart) else "user", part.content) for part in said)
    )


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
    ids: dict[str, Any] = {"run_id": ctx.run_id, "conversation_id": ctx.conversation_id}
    response = ModelResponse([TextPart(verdict.closing)], metadata=verdict.metadata, finish_reason="stop", **ids)
    parameters = request_context.model_request_parameters
    takes_text = parameters.allow_text_output and parameters.output_object is None
    was_refused = any(
        isinstance(each, ModelResponse) and each.run_id == ctx.run_id and stop_in(each.metadata)
        for each in ctx.messages[-2:]
    )
    if verdict.stop and (was_refused or not takes_text):
        _cancel(ctx, closing_message(verdict.stop))
    return response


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
