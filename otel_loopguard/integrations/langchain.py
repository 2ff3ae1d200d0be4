"""LangChain: `create_agent(model, tools, middleware=[LoopGuardMiddleware(on_stop="answer")])`."""

from __future__ import annotations

import copy
from collections.abc import Awaitable, Callable
from typing import Annotated, Any

from langchain.agents.middleware import AgentMiddleware, AgentState, ModelRequest, ModelResponse, hook_config
from langchain.agents.middleware.types import ExtendedModelResponse, PrivateStateAttr
from langchain_core.messages import AIMessage
from langgraph.prebuilt.tool_node import ToolCallRequest
from langgraph.runtime import Runtime
from langgraph.types import Command
from typing_extensions import NotRequired

from .._guard.guard import Guard
from .._guard.policy_file import PolicySource
from ._graph_messages import (
    MESSAGES,
    acall_tool,
    call_tool,
    closing,
    ends_with_result,
    no_tool_of,
    not_run,
    noted,
    stop_decision,
    wait_for_reply,
)
from ._graph_run import CURE, in_run
from ._hook import Hook, OnStop, Pause, current_stop
from ._host import contained, guard_for, may_fail
from ._verdict import Ending, Verdict

__all__ = ["LoopGuardMiddleware", "stop_decision"]

_QUESTION = "loopguard_question"

_Response = ModelResponse[Any] | ExtendedModelResponse[Any]


class _AskingState(AgentState[Any]):
    # In the state, since the run goes on as a new loop, perhaps in another process, which knows of no stop.
    loopguard_question: NotRequired[Annotated[dict[str, Any] | None, PrivateStateAttr]]


class LoopGuardMiddleware(AgentMiddleware[AgentState[Any], Any, Any]):
    """Asks the guard before each model call and each tool call.

    Args:
        on_stop: "answer", "ask", "raise", or a function from the decision to the text that ends the run.
        policy: A `Policy` or the path of one. With neither this nor `guard`, the processor's applies, if there is one.
    """

    def __init__(self, *, on_stop: OnStop = None, policy: PolicySource = None, guard: Guard | None = None) -> None:
        self._hook = Hook(on_stop, CURE, Pause.BEFORE_MODEL, guard_for(policy, guard))
        if on_stop == "ask":
            self.state_schema = _AskingState

    _hook = Hook(None, CURE)  # for a subclass that does not call `__init__`

    @hook_config(can_jump_to=["end"])
    def before_model(self, state: AgentState[Any], runtime: Runtime[Any]) -> dict[str, Any] | None:
        return self._update(state)

    # Under OpenLLMetry, `ainvoke` skips middleware that has only the synchronous method.
    @hook_config(can_jump_to=["end"])
    async def abefore_model(self, state: AgentState[Any], runtime: Runtime[Any]) -> dict[str, Any] | None:
        return self._update(state)

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> _Response:
        verdict, request, update = self._prepare(request)
        if verdict.ending is None:
            return _with_update(handler(request), update)
        response = None
        if verdict.ending is Ending.ANSWER:
            with may_fail():
                response = handler(request)
        return _with_update(_answer_or_closing(verdict, request, response), update)

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]]
    ) -> _Response:
        verdict, request, update = self._prepare(request)
        if verdict.ending is None:
            return _with_update(await handler(request), update)
        response = None
        if verdict.ending is Ending.ANSWER:
            with may_fail():
                response = await handler(request)
        return _with_update(_answer_or_closing(verdict, request, response), update)

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Any]) -> Any:
        return call_tool(request, handler, self._hook.guard)

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[Any]]
    ) -> Any:
        return await acall_tool(request, handler, self._hook.guard)

    def _update(self, state: AgentState[Any]) -> dict[str, Any] | None:
        """Store advice. End the run here if no call is to follow, before other middleware makes one of its own."""
        with contained(), in_run(self._hook.guard, state["messages"]):
            history = state["messages"]
            has_called = ends_with_result(history)
            if has_called and self._hook.on_stop == "answer" and current_stop():
                return None
            has_replies = any(isinstance(message, AIMessage) for message in history)
            verdict = self._hook.before_model(has_called=has_called, has_replies=has_replies)
            if verdict.ending is Ending.CLOSE:
                return {MESSAGES: [*not_run(history), closing(verdict)], "jump_to": "end"}
            if verdict.ending is Ending.ASK:
                return {_QUESTION: verdict.question}
            if state.get(_QUESTION):  # a new message has come in place of a reply
                return {_QUESTION: None}
            if verdict.note:
                return {MESSAGES: noted(history, verdict.note)[-1:]}
        return None

    def _prepare(self, request: ModelRequest[Any]) -> tuple[Verdict, ModelRequest[Any], dict[str, Any]]:
        """The verdict, the request to make, and what to change in the state."""
        verdict, history = Verdict(), request.state["messages"]
        update: dict[str, Any] = {}
        with in_run(self._hook.guard, history):
            if question := request.state.get(_QUESTION):
                verdict, update[_QUESTION] = self._hook.after_reply(question, wait_for_reply(question)), None
            elif current_stop():
                verdict = self._hook.before_model(has_called=ends_with_result(history))
        if verdict.note:
            update[MESSAGES] = noted(history, verdict.note)[-1:]
            request = request.override(messages=noted(request.messages, verdict.note))
        if verdict.ending:
            update["jump_to"] = "end"
            with contained():
                request = _forbidding_tools(request)
        return verdict, request, update


def _forbidding_tools(request: ModelRequest[Any]) -> ModelRequest[Any]:
    if request.response_format is None:
        return request.override(tool_choice=no_tool_of(request.model))

    def bind_tools(tools: list[Any], tool_choice: Any = None, **options: Any) -> Any:
        """With an output type, LangChain ignores the request's choice, and may add tools that carry the output."""
        outputs = tools[len(request.tools) :]
        if len(outputs) <= 1:
            tool_choice = outputs[0].name if outputs else no_tool_of(request.model)
        return request.model.bind_tools(tools, tool_choice=tool_choice, **options)

    model = copy.copy(request.model)
    vars(model)["bind_tools"] = bind_tools
    return request.override(model=model)


def _answer_or_closing(
    verdict: Verdict, request: ModelRequest[Any], response: ModelResponse[Any] | None
) -> ModelResponse[Any]:
    if response and response.result and isinstance(reply := response.result[0], AIMessage):
        is_text = request.response_format is None and reply.text.strip() and not reply.tool_calls
        is_structured = response.structured_response is not None and len(reply.tool_calls) <= 1
        if is_text or is_structured:
            reply.response_metadata.update(verdict.metadata)
            return response
    return ModelResponse([closing(verdict)])


def _with_update(response: ModelResponse[Any], update: dict[str, Any]) -> _Response:
    return ExtendedModelResponse(response, Command(update=update)) if update else response
