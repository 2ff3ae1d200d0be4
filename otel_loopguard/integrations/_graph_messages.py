"""What the LangChain middleware and the LangGraph router both do with messages and tool calls."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Annotated, Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolCall, ToolMessage, convert_to_messages
from langgraph.prebuilt.tool_node import ToolCallRequest
from langgraph.types import interrupt
from pydantic import AfterValidator

from .._core.decision import Decision
from .._core.loops.claims import Turn
from .._guard.guard import Guard
from ._graph_run import graph_run, in_run, requested
from ._hook import read_reply
from ._host import off_the_event_loop
from ._tool_choice import no_tool
from ._tools import Permit, check_tool, turn_of
from ._verdict import METADATA_KEY, Verdict, stop_in
from ._words import NOT_RUN, with_note

MESSAGES = "messages"
IS_FOLLOWED = "loopguard_is_followed"
"""In the metadata beside a stop: a node of the application's adds its own answer after this message."""


def stop_decision(state: object) -> Decision | None:
    """The decision that ended or paused the run which returned this state. None if the run ended by itself."""
    if stop := stop_in(*(pause.value for pause in field_of(state, "__interrupt__") or ())):
        return stop
    history = field_of(state, MESSAGES) or []
    is_answered = False
    for message in reversed(history):
        metadata = field_of(message, "response_metadata")
        if stop := stop_in(metadata):
            return stop if not is_answered or metadata.get(IS_FOLLOWED) else None
        role = field_of(message, "role") or field_of(message, "type")
        if role in ("human", "user") or field_of(message, "tool_calls"):
            return None
        is_answered |= role in ("ai", "assistant")
    return None if history else stop_in({METADATA_KEY: field_of(state, METADATA_KEY)})


def wait_for_reply(question: object) -> object:
    """LangGraph keeps a reply for good once it has passed the schema, so a wrong one must be refused there."""

    def check(reply: object) -> object:
        read_reply(reply)
        return reply

    schema: Any = Annotated[Any, AfterValidator(check)]
    return interrupt(question, response_schema=schema)


def field_of(state: object, name: str) -> Any:
    return state.get(name) if isinstance(state, Mapping) else getattr(state, name, None)


def pending_calls(history: Sequence[object]) -> list[ToolCall]:
    """The tool calls that still wait for their results."""
    answered = set()
    for message in reversed(history):
        if not isinstance(message, ToolMessage):
            calls = message.tool_calls if isinstance(message, AIMessage) else []
            return [call for call in calls if call["id"] not in answered]
        answered.add(message.tool_call_id)
    return []


def ends_with_result(history: Sequence[object]) -> bool:
    return bool(history) and isinstance(history[-1], ToolMessage)


def noted(history: Sequence[Any], note: str) -> list[Any]:
    """A copy with the note at the end of the last tool result or user message, or else as a message of its own."""
    last = history[-1] if history else None
    if isinstance(last, ToolMessage | HumanMessage):
        return [*history[:-1], last.model_copy(update={"content": with_note(last.content, note)})]
    return [*history, HumanMessage(note)]


def no_tool_of(model: object) -> Any:
    return no_tool(getattr(model, "_llm_type", ""))


def not_run(history: Sequence[object]) -> list[BaseMessage]:
    """Providers refuse a history in which a call has no result."""
    return [_refusal(call, NOT_RUN) for call in pending_calls(history)]


def closing(verdict: Verdict) -> AIMessage:
    return AIMessage(verdict.closing, response_metadata=verdict.metadata)


class ChecksTools:
    """The two wrappers that a middleware has, and that a `ToolNode` takes."""

    def __init__(self, guard: Guard | None) -> None:
        self._guard = guard

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Any]) -> Any:
        permit, in_its_run = self._check(request)
        with permit, in_its_run:
            return _result(request, permit, None if permit.refusal else handler(request))

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[Any]]
    ) -> Any:
        permit, in_its_run = await off_the_event_loop(self._check, request, guard=self._guard)
        with permit, in_its_run:
            return _result(request, permit, None if permit.refusal else await handler(request))

    def _check(self, request: ToolCallRequest) -> tuple[Permit, AbstractContextManager[None]]:
        call, tool = request.tool_call, request.tool
        with in_run(self._guard):
            permit = check_tool(
                call["name"], call["args"], lambda: tool and tool.tool_call_schema, lambda: _turn(request)
            )
        if run := graph_run(self._guard):
            run.expect(requested(call))
        return permit, run.around_tool() if run else nullcontext()


def _turn(request: ToolCallRequest) -> Turn:
    history = request.state if isinstance(request.state, list) else field_of(request.state, MESSAGES)
    talk = (each for each in convert_to_messages(history or ()) if not field_of(each, "tool_calls"))
    thread = request.runtime.config.get("configurable", {}).get("thread_id")
    return turn_of(thread, ((each.type, each.text) for each in talk))


def _result(request: ToolCallRequest, permit: Permit, result: object) -> object:
    if permit.refusal:
        return _refusal(request.tool_call, permit.refusal)
    if isinstance(result, ToolMessage) and result.status == "error":
        permit.fail(result.text)
    return result


def _refusal(call: ToolCall, text: str) -> ToolMessage:
    return ToolMessage(text, tool_call_id=call["id"], name=call["name"], status="error")
