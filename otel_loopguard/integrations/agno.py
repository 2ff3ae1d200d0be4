"""Agno: `add_loopguard(agent, on_stop="answer")`, for an `Agent` or a `Team`."""

import copy
import functools
import inspect
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

from agno.agent import Agent
from agno.models.message import Message
from agno.models.response import ModelResponse
from agno.run.agent import RunOutput
from agno.run.team import TeamRunOutput
from agno.team import Team
from agno.tools.function import FunctionCall

from .._core.decision import Decision
from .._core.loops.claims import Turn
from ._hook import Hook
from ._host import contained, off_the_event_loop
from ._memory import ByObject
from ._raising import raise_later, raising
from ._tools import Permit, check_tool, tell_turn, turn_of
from ._verdict import METADATA_KEY, Verdict, stop_in
from ._words import OnStop, with_note

__all__ = ["add_loopguard", "stop_decision"]

_RUNS = ("run", "arun", "continue_run", "acontinue_run")
_CURE = "Call AgnoInstrumentor().instrument(), from openinference.instrumentation.agno."

_Agent = TypeVar("_Agent", bound=Agent | Team)

# The output of the run that each reply belongs to. It holds the reply, so the reference is weak.
_outputs: ByObject[weakref.ref[Any]] = ByObject()
# Whether each reply's calls wait for a person. Agno asks that on the event loop, so `arun` finds it out before.
_pauses: ByObject[bool] = ByObject()


def add_loopguard(agent: _Agent, *, on_stop: OnStop = None) -> _Agent:
    """Make the agent ask the guard before each model call and each tool call, and return it.

    Agno has no hook before a model call, so the agent gets a guarded copy of its model.

    Args:
        on_stop: "answer", "ask", "raise", or a function from the decision to the text that ends the run.
    """
    if agent.model is None:
        raise ValueError("add_loopguard needs an agent that has its model: Agent(model=...)")
    kind = type(agent.model)
    model: Any = object.__new__(kind if issubclass(kind, _GuardedModel) else _guarded(kind))
    vars(model).update(vars(agent.model))
    model._loopguard = Hook(on_stop, _CURE, pauses_before="tool", raise_stop=raise_later)
    agent.model = model
    if on_stop == "raise":  # Agno turns an exception in a run into the run's status
        vars(agent).update({name: raising(getattr(agent, name)) for name in _RUNS})
    return agent


def stop_decision(output: RunOutput | TeamRunOutput) -> Decision | None:
    """The decision that ended or paused this run. None if the run ended by itself."""
    return stop_in(output.metadata)


@functools.cache
def _guarded(kind: type) -> type:
    return type(kind.__name__, (_GuardedModel, kind), {"__module__": kind.__module__})


def _hooked(call: FunctionCall, *, must_wait: bool = False, approved_in: Hook | None = None) -> FunctionCall:
    """Not in the agent's `tool_hooks`, which would replace a tool's own."""
    with contained():
        function = call.function = copy.copy(call.function)
        hook = functools.partial(_call_tool, function.entrypoint, approved_in)
        function.tool_hooks = [*(function.tool_hooks or ()), hook]
        if must_wait:
            function.requires_confirmation = True
    return call


def _call_tool(
    entrypoint: Any,
    approved_in: Hook | None,
    function_name: str,
    function_call: Callable[..., Any],
    arguments: dict[str, Any],
    run_context: Any,
) -> Any:
    """Under `arun`, Agno awaits what a hook returns."""
    session = run_context and run_context.session_id

    def check() -> Permit:
        if approved_in is not None:
            approved_in.pause_before_tool(is_approved=True)
        return check_tool(function_name, arguments, lambda: entrypoint, lambda: turn_of(session))

    if inspect.iscoroutinefunction(function_call):
        return _acall_tool(check, function_call, arguments)
    permit = check()
    with permit:
        return permit.refusal or function_call(**arguments)


async def _acall_tool(check: Callable[[], Permit], call: Callable[..., Awaitable[Any]], arguments: Any) -> Any:
    permit = await off_the_event_loop(check)
    with permit:
        return permit.refusal or await call(**arguments)


class _GuardedModel:
    """Goes before a model's class. Agno passes these methods their arguments by name."""

    _loopguard: Hook

    def invoke(self, **request: Any) -> Any:
        if (verdict := self._prepare(request)).calls_model:
            with verdict.model_call():
                return _answer_or_closing(verdict, self._unguarded.invoke(**request))
        return _closing(verdict)

    async def ainvoke(self, **request: Any) -> Any:
        if (verdict := await off_the_event_loop(self._prepare, request)).calls_model:
            with verdict.model_call():
                response = _answer_or_closing(verdict, await self._unguarded.ainvoke(**request))
                await self._look_for_a_pause(request, has_calls=bool(response.tool_calls))
                return response
        return _closing(verdict)

    def invoke_stream(self, **request: Any) -> Iterator[Any]:
        if (verdict := self._prepare(request)).calls_model:
            with verdict.model_call():
                has_text = False
                for delta in self._unguarded.invoke_stream(**request):
                    has_text |= bool(delta.content)
                    yield replace(delta, tool_calls=[]) if verdict.ending else delta
                if has_text or not verdict.ending:
                    return
        yield _closing(verdict)

    async def ainvoke_stream(self, **request: Any) -> AsyncIterator[Any]:
        if (verdict := await off_the_event_loop(self._prepare, request)).calls_model:
            with verdict.model_call():
                has_text = has_calls = False
                async for delta in self._unguarded.ainvoke_stream(**request):
                    has_text, has_calls = has_text or bool(delta.content), has_calls or bool(delta.tool_calls)
                    yield replace(delta, tool_calls=[]) if verdict.ending else delta
                await self._look_for_a_pause(request, has_calls=has_calls and not verdict.ending)
                if has_text or not verdict.ending:
                    return
        yield _closing(verdict)

    def get_function_calls_to_run(self, assistant_message: Message, *args: Any, **kwargs: Any) -> Any:
        calls = self._unguarded.get_function_calls_to_run(assistant_message, *args, **kwargs)
        if (must_wait := _pauses.get(assistant_message)) is None:
            must_wait = self._pause(assistant_message)
        return [_hooked(call, must_wait=must_wait) for call in calls]

    def get_function_call_to_run_from_tool_execution(self, *args: Any, **kwargs: Any) -> Any:
        """For a call that has waited for a person."""
        call = self._unguarded.get_function_call_to_run_from_tool_execution(*args, **kwargs)
        return _hooked(call, approved_in=self._loopguard)

    @property
    def _unguarded(self) -> Any:
        return super()

    async def _look_for_a_pause(self, request: dict[str, Any], *, has_calls: bool) -> None:
        if has_calls and self._loopguard.on_stop == "ask":
            reply = request.get("assistant_message")
            _pauses.set(reply, await off_the_event_loop(self._pause, reply))

    def _pause(self, reply: object) -> bool:
        if pause := self._loopguard.pause_before_tool():
            output = _outputs.get(reply)
            _record(output and output(), pause)
        return pause is not None

    def _prepare(self, request: dict[str, Any]) -> Verdict:
        """Changes the request in place."""
        with contained():
            messages: list[Message] = request["messages"]
            call_id, output = messages and messages[-1].tool_call_id, request.get("run_response")
            # A call that names no tool gets its result without waiting, so a result alone is no reply.
            denied = [each.tool_call_id for each in (output and output.tools) or () if each.confirmed is False]
            verdict = self._loopguard.before_model(has_called=bool(call_id), is_denied=call_id in denied)
            if output is not None:
                _outputs.set(request.get("assistant_message"), weakref.ref(output))
                _record(output, verdict)
                tell_turn(lambda: Turn(output.session_id, output.run_id))  # a run goes on under its id after a pause
            if verdict.note:
                _add_note(messages[-1], verdict.note)
            if verdict.ending:
                request["tool_choice"] = "none"
            return verdict
        return Verdict()


def _record(output: Any, verdict: Verdict) -> None:
    if output is not None and (verdict.ending or METADATA_KEY in (output.metadata or {})):
        # A new dictionary, since the agent's own may be shared with its runs.
        others = {key: value for key, value in (output.metadata or {}).items() if key != METADATA_KEY}
        output.metadata = {**others, **verdict.metadata} if verdict.ending else others


def _add_note(result: Message, note: str) -> None:
    result.content = with_note(result.content, note)
    result.compressed_content = result.compressed_content and with_note(result.compressed_content, note)


def _answer_or_closing(verdict: Verdict, response: ModelResponse) -> ModelResponse:
    is_answer = not response.tool_calls and (response.parsed or str(response.content or "").strip())
    return response if is_answer or not verdict.ending else _closing(verdict)


def _closing(verdict: Verdict) -> ModelResponse:
    return ModelResponse(role="assistant", content=verdict.closing)
