"""The OpenAI Agents SDK: `Agent(name, model=LoopGuardModel("gpt-4o-mini", on_stop="answer"))`.

It wraps the model, because the SDK's hooks can end a run only by raising, and `tool_use_behavior` misses handoffs.
"""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, aclosing, nullcontext
from dataclasses import replace
from time import time
from typing import Any

from agents import (
    AgentOutputSchemaBase,
    AgentsException,
    FunctionTool,
    ItemHelpers,
    Model,
    ModelResponse,
    ModelSettings,
    MultiProvider,
    Tool,
    ToolGuardrailFunctionOutput,
    ToolInputGuardrail,
    ToolInputGuardrailData,
    Usage,
)
from agents.items import TResponseInputItem, TResponseOutputItem, TResponseStreamEvent
from agents.models import get_default_model_settings
from agents.models.fake_id import FAKE_RESPONSES_ID
from agents.result import RunResultBase
from openai.types.responses import (
    Response,
    ResponseCompletedEvent,
    ResponseOutputMessage,
    ResponseOutputText,
    ResponseTextDeltaEvent,
)

from .._core.decision import Decision
from .._guard.guard import Guard
from .._guard.policy_file import PolicySource
from .._sources.messages.parsing import RequestedCall
from ._hook import Hook, OnStop, Pause, check_tool
from ._host import contained, guard_for, may_fail
from ._memory import ByObject
from ._openai_agents_notes import keep_notes, turn_on, with_notes
from ._openai_agents_run import add_response, request_of, run_for_call, run_for_request
from ._run import Run
from ._verdict import Ending, Permit, Verdict, closing_message

__all__ = ["LoopGuardModel", "stop_decision"]

_Input = str | list[TResponseInputItem]

# Beside an output item: on it, the decision would be sent to the provider with the history.
_stops: ByObject[Decision] = ByObject()
_permits: ByObject[tuple[Run | None, Permit]] = ByObject()


class _StoppedError(AgentsException):
    def __init__(self, decision: Decision) -> None:
        super().__init__(decision)
        self.decision = decision

    def __str__(self) -> str:
        return closing_message(self.decision)


class LoopGuardModel(Model):
    """Asks the guard before each model call, and adds an input guardrail that asks it to each function tool.

    Where a stopped run ends with text that cannot be its output, it raises `AgentsException`.

    Args:
        model: A model, or a name for the SDK's default provider.
        on_stop: "answer", "ask", "raise", or a function from the decision to the text that ends the run.
        policy: A `Policy` or the path of one. With neither this nor `guard`, the processor's applies, if there is one.
    """

    def __init__(
        self, model: str | Model, *, on_stop: OnStop = None, policy: PolicySource = None, guard: Guard | None = None
    ) -> None:
        if not isinstance(model, str | Model):
            raise TypeError(f"LoopGuardModel wraps a model's name or an agents.Model, not {model!r}")
        self._given, self._hook = model, Hook(on_stop, "", Pause.BEFORE_TOOL, guard_for(policy, guard))

    @functools.cached_property
    def _wrapped(self) -> Model:
        # Not before the first call: an agent is often made before the client is set up.
        return MultiProvider().get_model(self._given) if isinstance(self._given, str) else self._given

    async def get_response(
        self,
        system_instructions: str | None,
        input: _Input,  # noqa: A002
        model_settings: ModelSettings,
        tools: list[Tool],
        output_schema: AgentOutputSchemaBase | None,
        *args: Any,
        **kwargs: Any,
    ) -> ModelResponse:
        run, verdict, notes, request = self._prepare(input, model_settings, tools, output_schema, *args)
        if verdict.ending is None:
            response = await self._response(run, system_instructions, *request, **kwargs)
            keep_notes(response.output, notes)
            self._pause_if_stopped(run, response.output, tools)
            return response
        if verdict.ending is Ending.ANSWER:
            with may_fail():
                response = await self._response(run, system_instructions, *request, **kwargs)
                if _accept_answer(response.output, output_schema, verdict):
                    keep_notes(response.output, notes)
                    return response
        run.end()
        return ModelResponse(output=[_closing(verdict, output_schema)], usage=Usage(), response_id=None)

    async def stream_response(
        self,
        system_instructions: str | None,
        input: _Input,  # noqa: A002
        model_settings: ModelSettings,
        tools: list[Tool],
        output_schema: AgentOutputSchemaBase | None,
        *args: Any,
        **kwargs: Any,
    ) -> AsyncIterator[TResponseStreamEvent]:
        run, verdict, notes, request = self._prepare(input, model_settings, tools, output_schema, *args)
        if verdict.ending is None:
            output: list[TResponseOutputItem] = []
            async with aclosing(self._stream(run, system_instructions, *request, **kwargs)) as events:
                async for event in events:
                    if isinstance(event, ResponseCompletedEvent):
                        keep_notes(output := event.response.output, notes)
                    yield event
            self._pause_if_stopped(run, output, tools)
            return
        is_answered = False
        if verdict.ending is Ending.ANSWER:
            with may_fail():
                async with aclosing(self._stream(run, system_instructions, *request, **kwargs)) as events:
                    async for event in events:
                        if isinstance(event, ResponseCompletedEvent):
                            keep_notes(event.response.output, notes)
                            is_answered = _accept_answer(event.response.output, output_schema, verdict)
                        if is_answered or not isinstance(event, ResponseCompletedEvent):
                            yield event
        run.end()
        for event in [] if is_answered else _events_of(_closing(verdict, output_schema)):
            yield event

    async def _response(self, run: Run, system: str | None, items: _Input, *args: Any, **kwargs: Any) -> ModelResponse:
        with run.model_call(request := request_of(items, self._wrapped)) as call:
            response = await self._wrapped.get_response(system, items, *args, **kwargs)
        add_response(run, call, response, request, items, kwargs.get("conversation_id"))
        return response

    async def _stream(
        self, run: Run, system: str | None, items: _Input, *args: Any, **kwargs: Any
    ) -> AsyncGenerator[TResponseStreamEvent, None]:
        with run.model_call(request := request_of(items, self._wrapped)) as call:
            async with _closed_after(self._wrapped.stream_response(system, items, *args, **kwargs)) as events:
                async for event in events:
                    if isinstance(event, ResponseCompletedEvent):
                        add_response(run, call, event.response, request, items, kwargs.get("conversation_id"))
                    yield event

    def _prepare(
        self, items: _Input, settings: ModelSettings, tools: list[Tool], *rest: Any
    ) -> tuple[Run, Verdict, dict[str, str], tuple[Any, ...]]:
        """The run, the verdict, its note by the id of the last call, and the arguments for the wrapped model."""
        last: Any = items[-1] if isinstance(items, list) and items else None
        run = run_for_request(self._hook.guard, items)
        with run.inside():
            verdict = self._hook.before_model(has_called=isinstance(last, dict) and "call_id" in last)
        notes = {last["call_id"]: verdict.note} if verdict.note else {}
        settings = self._or_defaults(settings)
        with contained():
            _add_guardrail(tools)
            items = items if isinstance(items, str) else with_notes(items, notes)
        if verdict.ending:
            settings = replace(settings, tool_choice="none")
        return run, verdict, notes, (items, settings, tools, *rest)

    def _pause_if_stopped(self, run: Run, output: list[TResponseOutputItem], tools: list[Tool]) -> None:
        """The runner looks this response's calls up in the same list, which it makes anew for each turn."""
        with contained(), run.inside():
            if any(item.type == "function_call" for item in output) and (pause := self._hook.pause_before_tool()):
                _stops.set(output[-1], pause.stop)
                tools[:] = map(_needing_approval, tools)

    def _or_defaults(self, settings: ModelSettings) -> ModelSettings:
        """The SDK gives a model's default settings, such as its reasoning effort, only to an agent that names it."""
        if not isinstance(self._given, str):
            return settings
        # The runner has added its prompt cache key by now.
        is_unset = replace(settings, extra_args=None) == ModelSettings()
        return get_default_model_settings(self._given).resolve(settings) if is_unset else settings

    def _reports_dispatch(self, *, stream: bool) -> bool:
        """Not passed on: the runner would wait for this object's report, and the wrapped model gives only its own."""
        return False

    def __getattr__(self, name: str) -> Any:
        """The runner also looks for attributes that only some models have."""
        if name.startswith("__") or name in ("_given", "_wrapped"):
            raise AttributeError(name)
        return getattr(self._wrapped, name)


def _passing_on(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self._wrapped, name)(*args, **kwargs)


# `Model` has a default for each of its methods, which `__getattr__` would never be asked for.
for _name, _method in vars(Model).items():
    if inspect.isfunction(_method) and not _name.startswith("__") and _name not in vars(LoopGuardModel):
        setattr(LoopGuardModel, _name, _passing_on(_name))


def stop_decision(result: RunResultBase | AgentsException) -> Decision | None:
    """The decision that ended or paused this run. None if the run ended by itself."""
    if isinstance(result, AgentsException):
        return result.decision if isinstance(result, _StoppedError) else None
    items = (item for response in result.raw_responses[-1:] for item in response.output)
    return next(filter(None, map(_stops.get, items)), None)


def _before_tool(data: ToolInputGuardrailData) -> ToolGuardrailFunctionOutput:
    context, name = data.context, data.context.tool_name
    schemas = (
        each.params_json_schema for each in data.agent.tools if isinstance(each, FunctionTool) and each.name == name
    )
    models = (getattr(context.run_config, "model", None), data.agent.model)
    hook = next((each._hook for each in models if isinstance(each, LoopGuardModel)), None)
    run = run_for_call(hook.guard, context.tool_call_id) if hook else None
    with run.inside() if run else nullcontext():
        permit = check_tool(
            name, context.tool_arguments, lambda: next(schemas, None), lambda: turn_on(context.tool_call)
        )
    if run:
        run.expect(RequestedCall(context.tool_call_id, name, context.tool_arguments))
    if permit.refusal:
        return ToolGuardrailFunctionOutput.reject_content(permit.refusal)
    _permits.set(context.tool_call, (run, permit))
    return ToolGuardrailFunctionOutput.allow()


def _after_error(go_on: Callable[..., None], tool: Tool, error: Exception, arguments: str, context: Any) -> None:
    run, permit = _permits.get(context.tool_call) or (None, Permit())
    permit.fail(error)
    if run:
        run.add_result(context.tool_call_id, repr(error), is_error=True)
    go_on(tool, error, arguments, context)


_GUARDRAIL: ToolInputGuardrail[Any] = ToolInputGuardrail(_before_tool, name="loopguard")


def _add_guardrail(tools: list[Tool]) -> None:
    """Last, so that a call which another guardrail rejects does not count."""
    for tool in tools:
        if isinstance(tool, FunctionTool) and _GUARDRAIL not in (others := tool.tool_input_guardrails or []):
            tool.tool_input_guardrails = [*others, _GUARDRAIL]
            # Nothing public shows a tool's exception: the model and the guardrails get only a fixed text.
            if handle := getattr(tool.on_invoke_tool, "_on_handled_error", None):
                vars(tool.on_invoke_tool)["_on_handled_error"] = functools.partial(_after_error, handle)


def _needing_approval(tool: Tool) -> Tool:
    if isinstance(tool, FunctionTool):
        tool = copy.copy(tool)
        tool.needs_approval = True
    return tool


def _accept_answer(output: list[TResponseOutputItem], schema: AgentOutputSchemaBase | None, verdict: Verdict) -> bool:
    text = ItemHelpers.extract_last_text(output[-1]) if output else None
    if not text or not text.strip() or any(item.type not in ("message", "reasoning") for item in output):
        return False
    if schema is not None and not schema.is_plain_text():
        schema.validate_json(text)
    _stops.set(output[-1], verdict.stop)
    return True


def _closing(verdict: Verdict, schema: AgentOutputSchemaBase | None) -> ResponseOutputMessage:
    if verdict.stop and schema is not None and not schema.is_plain_text():
        raise _StoppedError(verdict.stop)
    text = ResponseOutputText(type="output_text", text=verdict.closing, annotations=[])
    message = ResponseOutputMessage(
        id=FAKE_RESPONSES_ID, type="message", role="assistant", status="completed", content=[text]
    )
    _stops.set(message, verdict.stop)
    return message


def _events_of(closing: ResponseOutputMessage) -> list[TResponseStreamEvent]:
    delta = ResponseTextDeltaEvent(
        type="response.output_text.delta",
        delta=ItemHelpers.extract_last_content(closing),
        item_id=closing.id,
        output_index=0,
        content_index=0,
        logprobs=[],
        sequence_number=0,
    )
    # It has no id, since no provider could continue from it.
    response = Response.model_construct(object="response", created_at=time(), status="completed", output=[])
    response.output.append(closing)
    return [delta, ResponseCompletedEvent(type="response.completed", response=response, sequence_number=1)]


def _closed_after(stream: Any) -> AbstractAsyncContextManager[AsyncIterator[TResponseStreamEvent]]:
    """A model's stream ends its span when it is closed, which must not be left to the garbage collector."""
    return aclosing(stream) if hasattr(stream, "aclose") else nullcontext(stream)
