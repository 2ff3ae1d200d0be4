"""Microsoft Agent Framework: `Agent(client, tools=tools, middleware=loopguard_middleware(on_stop="answer"))`."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import agent_framework as framework
from agent_framework import ChatResponse, ChatResponseUpdate, Content, Message
from agent_framework.observability import OBSERVABILITY_SETTINGS
from pydantic import BaseModel

from .._core.decision import Decision
from .._own_span import OwnSpan
from ._hook import Hook
from ._host import attached, contained, current_processor, off_the_event_loop
from ._tools import acheck_tool, report_content, tell_turn, turn_of
from ._verdict import Verdict, stop_in
from ._words import OnStop, with_note

__all__ = ["loopguard_middleware", "stop_decision"]

_CURE = "Call LoopGuardInstrumentor().instrument(), and leave ENABLE_INSTRUMENTATION on."

_Next = Callable[[], Awaitable[None]]


def loopguard_middleware(*, on_stop: OnStop = None) -> list[framework.ChatMiddleware | framework.FunctionMiddleware]:
    """Middleware that asks the guard before each model call and each tool call.

    Args:
        on_stop: "answer", "ask", "raise", or a function from the decision to the text that ends the run.
    """
    hook = Hook(on_stop, _CURE, pauses_before="tool")
    return [_BeforeModel(hook), _BeforeTool(hook)]


def stop_decision(response: framework.AgentResponse[Any]) -> Decision | None:
    """The decision that ended or paused this run. None if the run ended by itself."""
    return stop_in(*(each.additional_properties for message in response.messages[-1:] for each in message.contents))


class _BeforeModel(framework.ChatMiddleware):
    def __init__(self, hook: Hook) -> None:
        self._hook = hook

    async def process(self, context: framework.ChatContext, call_next: _Next) -> None:
        has_called = any(each.type == "function_result" for last in context.messages[-1:] for each in last.contents)
        talk = (each for each in context.messages if all(part.type != "function_call" for part in each.contents))
        tell_turn(lambda: turn_of(context.session and context.session.session_id, ((m.role, m.text) for m in talk)))
        verdict = await off_the_event_loop(self._hook.before_model, has_called=has_called)
        if verdict.note:
            with contained():
                _add_note(context.messages[-1], verdict.note)
        if verdict.ending is None:
            return await call_next()
        answer: Any = None
        if verdict.ending == "answer":
            context.options = {**(context.options or {}), "tool_choice": "none"}
            with verdict.model_call():
                await call_next()
                answer = context.result
        if context.stream:
            updates = _last_updates(answer, verdict)
            output_type = (context.options or {}).get("response_format")
            join = partial(ChatResponse.from_updates, output_format_type=output_type)
            context.result = framework.ResponseStream(updates, finalizer=join)
        else:
            context.result = _answer_or_closing(answer, verdict)
        return None


class _BeforeTool(framework.FunctionMiddleware):
    def __init__(self, hook: Hook) -> None:
        self._hook = hook

    async def process(self, context: framework.FunctionInvocationContext, call_next: _Next) -> None:
        name, given = context.function.name, context.arguments
        arguments = given.model_dump() if isinstance(given, BaseModel) else dict(given)
        is_approved = "approval_response" in context.metadata
        if pause := await off_the_event_loop(self._hook.pause_before_tool, is_approved=is_approved):
            call_id, occurrence = context.metadata["call_id"], context.metadata.get("function_call_occurrence_id")
            call = Content.from_function_call(call_id, name, arguments=arguments, id=occurrence)
            context.result = Content.from_function_approval_request(
                occurrence or call_id, call, additional_properties=pause.question
            )
            raise framework.MiddlewareTermination("loopguard asks a person")
        session = context.session and context.session.session_id
        permit = await acheck_tool(name, arguments, context.function.parameters, lambda: turn_of(session))
        lacks_content = current_processor() and not OBSERVABILITY_SETTINGS.SENSITIVE_DATA_ENABLED
        with permit, _reported(name, arguments, context) if lacks_content else nullcontext():
            if permit.refusal:
                context.result = permit.refusal
            else:
                await call_next()


@contextmanager
def _reported(name: str, arguments: object, context: framework.FunctionInvocationContext) -> Iterator[None]:
    """The framework's span of the call ends before its result comes here. Ours is around it, and the two count once."""
    span, failure = None, None
    with contained():
        span = OwnSpan("loopguard.tool")
    with attached(span.context if span else None):
        try:
            yield
            report_content(name, arguments, _text_of(context.result))
        except Exception as error:
            report_content(name, arguments, repr(failure := error))
            raise
        finally:
            if span:
                span.end(failure)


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
        with verdict.model_call():
            has_text = False
            async for update in answer:
                update.contents = [content for content in update.contents if content.type != "function_call"]
                has_text |= bool(update.text.strip())
                yield update
            is_answered = has_text
    last = Content.from_text("" if is_answered else verdict.closing, additional_properties=verdict.metadata)
    yield ChatResponseUpdate(contents=[last], role="assistant", finish_reason="stop")
