"""LangChain: `create_agent(model, tools, middleware=[LoopGuardMiddleware(on_stop="answer")])`."""

import copy
from collections.abc import Awaitable, Callable
from typing import Annotated, Any

from langchain.agents.middleware import AgentMiddleware, AgentState, ModelRequest, ModelResponse, hook_config
from langchain.agents.middleware.types import ExtendedModelResponse, PrivateStateAttr
from langchain_core.messages import AIMessage
from langgraph.runtime import Runtime
from langgraph.types import Command
from typing_extensions import NotRequired

from .._guard.guard import Guard
from .._guard.policy_file import PolicySource
from . import _graph_messages as graph
from ._graph_messages import MESSAGES, stop_decision
from ._graph_run import CURE, in_run
from ._hook import Hook, current_stop
from ._host import contained, guard_for, off_the_event_loop
from ._verdict import Verdict
from ._words import OnStop

__all__ = ["LoopGuardMiddleware", "stop_decision"]

_QUESTION = "loopguard_question"

_Response = ModelResponse[Any] | ExtendedModelResponse[Any]


class _AskingState(AgentState[Any]):
    # In the state, since the run goes on as a new loop, perhaps in another process, which knows of no stop.
    loopguard_question: NotRequired[Annotated[dict[str, Any] | None, PrivateStateAttr]]


class LoopGuardMiddleware(graph.ChecksTools, AgentMiddleware[AgentState[Any], Any, Any]):
    """Asks the guard before each model call and each tool call.

    Args:
        on_stop: "answer", "ask", "raise", or a function from the decision to the text that ends the run.
        policy: A `Policy` or the path of one. With neither this nor `guard`, the processor's applies, if there is one.
    """

    def __init__(self, *, on_stop: OnStop = None, policy: PolicySource = None, guard: Guard | None = None) -> None:
        self._hook, self._guard = Hook(on_stop, CURE, pauses_before="model"), guard_for(policy, guard)
        if on_stop == "ask":
            self.state_schema = _AskingState

    @hook_config(can_jump_to=["end"])
    def before_model(self, state: AgentState[Any], runtime: Runtime[Any]) -> dict[str, Any] | None:
        return self._update(state)

    # Under OpenLLMetry, `ainvoke` skips middleware that has only the synchronous method.
    @hook_config(can_jump_to=["end"])
    async def abefore_model(self, state: AgentState[Any], runtime: Runtime[Any]) -> dict[str, Any] | None:
        return await off_the_event_loop(self._update, state, guard=self._guard)

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> _Response:
        verdict, request, update = self._prepare(request)
        response = None
        if verdict.calls_model:
            with verdict.model_call():
                response = handler(request)
        return _finished(verdict, request, response, update)

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]]
    ) -> _Response:
        verdict, request, update = await off_the_event_loop(self._prepare, request, guard=self._guard)
        response = None
        if verdict.calls_model:
            with verdict.model_call():
                response = await handler(request)
        return _finished(verdict, request, response, update)

    def _update(self, state: AgentState[Any]) -> dict[str, Any] | None:
        """Store advice. End the run here if no call is to follow, before other middleware makes one of its own."""
        with contained(), in_run(self._guard, state["messages"]):
            history = state["messages"]
            has_called = graph.ends_with_result(history)
            if has_called and self._hook.on_stop == "answer" and current_stop():
                return None
            has_replies = any(isinstance(message, AIMessage) for message in history)
            verdict = self._hook.before_model(has_called=has_called, has_replies=has_replies)
            if verdict.ending == "close":
                return {MESSAGES: [*graph.not_run(history), graph.closing(verdict)], "jump_to": "end"}
            if verdict.ending == "ask":
                return {_QUESTION: verdict.question}
            if state.get(_QUESTION):  # a new message has come in place of a reply
                return {_QUESTION: None}
            if verdict.note:
                return {MESSAGES: graph.noted(history, verdict.note)[-1:]}
        return None

    def _prepare(self, request: ModelRequest[Any]) -> tuple[Verdict, ModelRequest[Any], dict[str, Any]]:
        """The verdict, the request to make, and what to change in the state."""
        verdict, history = Verdict(), request.state["messages"]
        update: dict[str, Any] = {}
        with in_run(self._guard, history):
            if question := request.state.get(_QUESTION):
                verdict, update[_QUESTION] = self._hook.after_reply(question, graph.wait_for_reply(question)), None
            elif current_stop():
                verdict = self._hook.before_model(has_called=graph.ends_with_result(history))
        if verdict.note:
            update[MESSAGES] = graph.noted(history, verdict.note)[-1:]
            request = request.override(messages=graph.noted(request.messages, verdict.note))
        if verdict.ending:
            update["jump_to"] = "end"
            with contained():
                request = _forbidding_tools(request)
        return verdict, request, update


def _forbidding_tools(request: ModelRequest[Any]) -> ModelRequest[Any]:
    if request.response_format is None:
        return request.override(tool_choice=graph.no_tool_of(request.model))

    def bind_tools(tools: list[Any], tool_choice: Any = None, **options: Any) -> Any:
        """With an output type, LangChain ignores the request's choice, and may add tools that carry the output."""
        outputs = tools[len(request.tools) :]
        if len(outputs) <= 1:
            tool_choice = outputs[0].name if outputs else graph.no_tool_of(request.model)
        return request.model.bind_tools(tools, tool_choice=tool_choice, **options)

    model = copy.copy(request.model)
    vars(model)["bind_tools"] = bind_tools
    return request.override(model=model)


def _finished(verdict: Verdict, request: ModelRequest[Any], response: Any, update: dict[str, Any]) -> _Response:
    if verdict.ending and response and _is_answer(request, response):
        response.result[0].response_metadata.update(verdict.metadata)
    elif verdict.ending:
        response = ModelResponse([graph.closing(verdict)])
    return ExtendedModelResponse(response, Command(update=update)) if update else response


def _is_answer(request: ModelRequest[Any], response: ModelResponse[Any]) -> bool:
    if not (response.result and isinstance(reply := response.result[0], AIMessage)):
        return False
    is_text = request.response_format is None and bool(reply.text.strip()) and not reply.tool_calls
    return is_text or (response.structured_response is not None and len(reply.tool_calls) <= 1)
