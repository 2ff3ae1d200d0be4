"""Microsoft Agent Framework: `Agent(client, tools=tools, middleware=loopguard_middleware(on_stop="answer"))`."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

from agent_framework import (
    AgentResponse,
    ChatContext,
    ChatMiddleware,
    ChatResponse,
    ChatResponseUpdate,
    Content,
    FunctionInvocationContext,
    FunctionMiddleware,
    Message,
    MiddlewareTermination,
    ResponseStream,
)
from agent_framework.observability import OBSERVABILITY_SETTINGS
from pydantic import BaseModel

from .._core.decision import Decision
from ._hook import Hook, OnStop, Pause, tell_turn
from ._host import contained, may_fail
from ._limits import turn_of
from ._tool_content import report_content, tool_span
from ._verdict import Ending, Verdict, stop_in, with_note

__all__ = ["loopguard_middleware", "stop_decision"]

_CURE = "Call LoopGuardInstrumentor().instrument(), and leave ENABLE_INSTRUMENTATION on."

_Next = Callable[[], Awaitable[None]]


def loopguard_middleware(*, on_stop: OnStop = None) -> list[ChatMiddleware | FunctionMiddleware]:
    """Middleware that asks the guard before each model call and each tool call.

    Args:
        on_stop: "answer", "ask", "raise", or a function from the decision to the text that ends the run.
    """
    hook = Hook(on_stop, _CURE, Pause.BEFORE_TOOL)
    return [_BeforeModel(hook), _BeforeTool(hook)]


def stop_decision(response: AgentResponse[Any]) -> Decision | None:
    """The decision that ended or paused this run. None if the run ended by itself."""
    contents = (content for message in response.messages[-1:] for content in message.contents)
    return next(filter(None, (stop_in(content.additional_properties) for content in contents)), None)


class _BeforeModel(ChatMiddleware):
    def __init__(self, hook: Hook) -> None:
        self._hook = hook

    async def process(self, context: ChatContext, call_next: _Next) -> None:
        has_called = any(each.type == "function_result" for last in context.messages[-1:] for each in last.contents)
        talk = (each for each in context.messages if all(part.type != "function_call" for part in each.contents))
        tell_turn(lambda: turn_of(context.session and context.session.session_id, ((m.role, m.text) for m in talk)))
        verdict = self._hook.before_model(has_called=has_called)
        if verdict.note:
            with contained():
                _add_note(context.messages[-1], verdict.note)
        if verdict.ending is None:
            return await call_next()
        answer: Any = None
        if verdict.ending is Ending.ANSWER:
            context.options = {**(context.options or {}), "tool_choice": "none"}
            with may_fail():
                await call_next()
                answer = context.result
        if context.stream:
            updates = _last_updates(answer, verdict)
            output_type = (context.options or {}).get("response_format")
            join = partial(ChatResponse.from_updates, output_format_type=output_type)
            context.result = ResponseStream(updates, finalizer=join)
        else:
            context.result = _answer_or_closing(answer, verdict)
        return None


class _BeforeTool(FunctionMiddleware):
    def __init__(self, hook: Hook) -> None:
        self._hook = hook

    async def process(self, context: FunctionInvocationContext, call_next: _Next) -> None:
        name, given = context.function.name, context.arguments
        arguments = given.model_dump() if isinstance(given, BaseModel) else dict(given)
        permit = self._hook.before_tool(
            name,
            arguments,
            context.function.parameters,
            lambda: turn_of(context.session and context.session.session_id, ()),
            is_approved="approval_response" in context.metadata,
        )
        if permit.pause:
            call_id, occurrence = context.metadata["call_id"], context.metadata.get("function_call_occurrence_id")
            call = Content.from_function_call(call_id, name, arguments=arguments, id=occurrence)
            context.result = Content.from_function_approval_request(
                occurrence or call_id, call, additional_properties=permit.pause.question
            )
            raise MiddlewareTermination("loopguard asks a person")
        lacks_content = not OBSERVABILITY_SETTINGS.SENSITIVE_DATA_ENABLED
        with permit, tool_span(name, arguments) if lacks_content else nullcontext():
            if permit.refusal:
                context.result = permit.refusal
            else:
                await call_next()
            if lacks_content:
                report_content(name, arguments, _text_of(context.result))


def _text_of(result: Any) -> object:
    is_contents = isinstance(result, list) and all(isinstance(each, Content) for each in result)
    return "\n".join(each.text or str(each.to_dict()) for each in result) if is_contents else result


def _add_note(message: Message, note: str) -> None:
    """In place, since the response and the session hold the same result."""
    result = [each for each in message.contents if each.type == "function_result"][-1]
    result.result = with_note(result.result, note)
    result.items = [Content.from_text(result.result), *(item for item in result.items or () if item.type != "text")]


def _answer_or_closing(response: ChatResponse[Any] | None, verdict: Verdict) -> ChatResponse[Any]:
    contents = [content for message in response.messages for content in message.contents] if response else []
    if response is None or not response.text.strip() or any(each.type == "function_call" for each in contents):
        response = ChatResponse(messages=[Message("assistant", [verdict.closing])], finish_reason="stop")
    response.messages[-1].contents[-1].additional_properties.update(verdict.metadata)
    return response


async def _last_updates(
    answer: AsyncIterator[ChatResponseUpdate] | None, verdict: Verdict
) -> AsyncIterator[ChatResponseUpdate]:
    is_answered = False
    if answer is not None:
        with may_fail():
            has_text = False
            async for update in answer:
                update.contents = [content for content in update.contents if content.type != "function_call"]
                has_text |= bool(update.text.strip())
                yield update
            is_answered = has_text
    last = Content.from_text("" if is_answered else verdict.closing, additional_properties=verdict.metadata)
    yield ChatResponseUpdate(contents=[last], role="assistant", finish_reason="stop")
