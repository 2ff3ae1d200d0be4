"""The OpenAI Agents SDK: `Agent(name, model=LoopGuardModel("gpt-4o-mini", on_stop="answer"))`.

It wraps the model, because the SDK's hooks can end a run only by raising, and `tool_use_behavior` misses handoffs.
"""

import copy
import functools
import inspect
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, nullcontext
from dataclasses import replace
from time import time
from typing import Any

import agents
from agents.items import TResponseStreamEvent
from agents.models import get_default_model_settings
from agents.models.fake_id import FAKE_RESPONSES_ID
from agents.result import RunResultBase
from openai.types import responses

from .._core.decision import Decision
from .._guard.guard import Guard
from .._guard.policy_file import PolicySource
from .._guard.reporter import Reply
from .._sources.call_keys import limits_calls
from .._sources.spans.first_hand import FirstHandCall
from .._sources.usage import provider_usage
from .._sources.values import to_text
from ._hook import Hook
from ._host import contained, guard_for, off_the_event_loop
from ._memory import ByObject
from ._openai_agents_notes import keep_notes, keep_turn, with_notes
from ._openai_agents_runs import invocation_for_request, invocations, requested
from ._openai_agents_tools import add_guardrail
from ._words import OnStop, closing_message

__all__ = ["LoopGuardModel", "stop_decision"]

# Beside an output item: on it, the decision would be sent to the provider with the history.
_stops: ByObject[Decision] = ByObject()


class _StoppedError(agents.AgentsException):
    def __str__(self) -> str:
        return closing_message(self.args[0])


class LoopGuardModel(agents.Model):
    """Asks the guard before each model call, and adds an input guardrail that asks it to each function tool.

    Where a stopped run ends with text that cannot be its output, it raises `AgentsException`.

    Args:
        model: A model, or a name for the SDK's default provider.
        on_stop: "answer", "ask", "raise", or a function from the decision to the text that ends the run.
        policy: A `Policy` or the path of one. With neither this nor `guard`, the processor's applies, if there is one.
    """

    def __init__(
        self,
        model: str | agents.Model,
        *,
        on_stop: OnStop = None,
        policy: PolicySource = None,
        guard: Guard | None = None,
    ) -> None:
        if not isinstance(model, str | agents.Model):
            raise TypeError(f"LoopGuardModel wraps a model's name or an agents.Model, not {model!r}")
        self._given, self._hook, self._guard = model, Hook(on_stop, pauses_before="tool"), guard_for(policy, guard)

    @functools.cached_property
    def _wrapped(self) -> Any:
        # Not before the first call: an agent is often made before the client is set up.
        return agents.MultiProvider().get_model(self._given) if isinstance(self._given, str) else self._given

    async def get_response(self, *args: Any, **kwargs: Any) -> agents.ModelResponse:
        step = await off_the_event_loop(_Step, self, *args, guard=self._guard, **kwargs)
        if step.verdict.calls_model:
            with step.verdict.model_call(), step.run.model_call(step.reply) as call:
                response: agents.ModelResponse = await self._wrapped.get_response(*step.args, **step.kwargs)
                if await step.accept(call, response):
                    return response
        return agents.ModelResponse(output=[step.close()], usage=agents.Usage(), response_id=None)

    async def stream_response(self, *args: Any, **kwargs: Any) -> AsyncIterator[TResponseStreamEvent]:
        step, is_accepted = await off_the_event_loop(_Step, self, *args, guard=self._guard, **kwargs), False
        if step.verdict.calls_model:
            with step.verdict.model_call(), step.run.model_call(step.reply) as call:
                events = self._wrapped.stream_response(*step.args, **step.kwargs)
                # A stream ends its span when it is closed, which must not be left to the garbage collector.
                async with aclosing(events) if hasattr(events, "aclose") else nullcontext():
                    async for event in events:
                        is_last = isinstance(event, responses.ResponseCompletedEvent)
                        if not is_last or (is_accepted := await step.accept(call, event.response)):
                            yield event
        if step.verdict.ending and not is_accepted:
            for event in _events_of(step.close()):
                yield event

    async def _cleanup_on_run_end(self, owner: object) -> None:
        with contained():
            if invocation := invocations.get(owner):
                invocation.end()
        if "_wrapped" in vars(self):
            await self._wrapped._cleanup_on_run_end(owner)

    def _reports_dispatch(self, *, stream: bool) -> bool:
        """Not passed on: the runner would wait for this object's report, and the wrapped model gives only its own."""
        return False

    def __getattr__(self, name: str) -> Any:
        """The runner also looks for attributes that only some models have."""
        if name.startswith("__") or name in ("_given", "_wrapped"):
            raise AttributeError(name)
        return getattr(self._wrapped, name)


def stop_decision(result: RunResultBase | agents.AgentsException) -> Decision | None:
    """The decision that ended or paused this run. None if the run ended by itself."""
    if isinstance(result, agents.AgentsException):
        return result.args[0] if isinstance(result, _StoppedError) else None
    items = (item for response in result.raw_responses[-1:] for item in response.output)
    return next(filter(None, map(_stops.get, items)), None)


class _Step:
    """One call of the model, whose arguments it takes. Making it asks the guard."""

    def __init__(
        self,
        model: LoopGuardModel,
        system_instructions: str | None,
        input: Any,  # noqa: A002
        model_settings: agents.ModelSettings,
        tools: list[agents.Tool],
        output_schema: agents.AgentOutputSchemaBase | None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        self._hook, self._tools = model._hook, tools
        self._schema = output_schema if output_schema and not output_schema.is_plain_text() else None
        self._items = [{"role": "user", "content": input}] if isinstance(input, str) else input
        last = self._items[-1] if self._items and isinstance(self._items[-1], dict) else {}
        self._invocation = invocation_for_request(model._guard, self._items)
        self.run, self._notes = self._invocation.run, self._invocation.notes
        with self.run.inside():
            self.verdict = self._hook.before_model(has_called="call_id" in last)
        if self.verdict.note:
            self._notes[last["call_id"]] = self.verdict.note
        sent, settings = input, _or_defaults(model_settings, model._given)
        with contained():
            add_guardrail(tools)
            sent = input if isinstance(input, str) else with_notes(input, self._notes)
        if self.verdict.ending:
            settings = replace(settings, tool_choice="none")
        self.args, self.kwargs = (system_instructions, sent, settings, tools, output_schema, *args), kwargs
        name = getattr(model._wrapped, "model", None) if self.verdict.calls_model else None
        self.reply = Reply(model=name and str(name), position=len(self._items), read_request=lambda: sent)
        self.reply.prompt = to_text(last.get("content")) if last.get("role") == "user" else None

    async def accept(self, call: FirstHandCall, response: Any) -> bool:
        """Count the response. Returns False if it should be a final answer, and is none."""
        output = response.output
        with contained():
            self._count(call, response)
            keep_notes(output, self._notes)
        self._invocation.notes = {}
        if not self.verdict.ending:
            if self._hook.on_stop == "ask":
                await off_the_event_loop(self._pause_if_stopped, output, guard=self.run.processor)
            return True
        text = agents.ItemHelpers.extract_last_text(output[-1]) if output else None
        if not text or not text.strip() or any(item.type not in ("message", "reasoning") for item in output):
            return False
        if self._schema:
            self._schema.validate_json(text)
        _stops.set(output[-1], self.verdict.stop)
        return True

    def close(self) -> responses.ResponseOutputMessage:
        self._invocation.waits_for_tools = False
        if self._schema:
            raise _StoppedError(self.verdict.stop)
        text = responses.ResponseOutputText(type="output_text", text=self.verdict.closing, annotations=[])
        message = responses.ResponseOutputMessage(
            id=FAKE_RESPONSES_ID, type="message", role="assistant", status="completed", content=[text]
        )
        _stops.set(message, self.verdict.stop)
        return message

    def _count(self, call: FirstHandCall, response: Any) -> None:
        reply, used, output = self.reply, response.usage, [item.model_dump() for item in response.output]
        reply.calls = [requested(item) for item in output if "call_id" in item]
        said = (part for item in output if item["type"] == "message" for part in item["content"])
        reply.text = "".join(part.get("text") or "" for part in said)
        if used and used.total_tokens:
            reply.usage = provider_usage({**vars(used), "input_tokens_details": used.input_tokens_details.model_dump()})
        self.run.add_reply(call, lambda: reply)
        self._invocation.runs_by_call.update({each.id: self.run for each in reply.calls})
        self._invocation.waits_for_tools = bool(reply.calls)
        if limits_calls(self.run.processor.policy):
            group = getattr(agents.get_current_trace(), "group_id", None)
            keep_turn(response.output, self._items, self.kwargs.get("conversation_id") or group)

    def _pause_if_stopped(self, output: list[Any]) -> None:
        """The runner looks this response's calls up in the same list of tools, which it makes anew for each turn."""
        with contained(), self.run.inside():
            # A handoff is a function call too, but cannot wait.
            can_wait = {tool.name for tool in self._tools if isinstance(tool, agents.FunctionTool)}
            called = {item.name for item in output if item.type == "function_call"}
            if called & can_wait and (pause := self._hook.pause_before_tool()):
                _stops.set(output[-1], pause.stop)
                self._tools[:] = map(_needing_approval, self._tools)


def _or_defaults(settings: agents.ModelSettings, model: object) -> agents.ModelSettings:
    """The SDK gives a model's default settings, such as its reasoning effort, only to an agent that names it."""
    is_unset = replace(settings, extra_args=None) == agents.ModelSettings()  # the runner has added its cache key
    return get_default_model_settings(model).resolve(settings) if is_unset and isinstance(model, str) else settings


def _needing_approval(tool: agents.Tool) -> agents.Tool:
    if isinstance(tool, agents.FunctionTool):
        tool = copy.copy(tool)
        tool.needs_approval = True
    return tool


def _events_of(closing: responses.ResponseOutputMessage) -> list[TResponseStreamEvent]:
    place: Any = {"item_id": closing.id, "output_index": 0, "content_index": 0, "sequence_number": 0}
    text = agents.ItemHelpers.extract_last_content(closing)
    delta = responses.ResponseTextDeltaEvent(type="response.output_text.delta", delta=text, logprobs=[], **place)
    # It has no id, since no provider could continue from it.
    response = responses.Response.model_construct(object="response", created_at=time(), status="completed", output=[])
    response.output.append(closing)
    return [delta, responses.ResponseCompletedEvent(type="response.completed", response=response, sequence_number=1)]


def _passing_on(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self._wrapped, name)(*args, **kwargs)


# `Model` has a default for each of its methods, which `__getattr__` would never be asked for.
for _name, _method in vars(agents.Model).items():
    if inspect.isfunction(_method) and not _name.startswith("__") and _name not in vars(LoopGuardModel):
        setattr(LoopGuardModel, _name, _passing_on(_name))

_get_all_tools = agents.Agent.get_all_tools


@functools.wraps(_get_all_tools)
async def _get_guarded_tools(agent: Any, *args: Any, **kwargs: Any) -> list[agents.Tool]:
    """A run that is resumed makes its approved calls before any call of the model, and there is no hook for that."""
    tools = await _get_all_tools(agent, *args, **kwargs)
    if isinstance(agent.model, LoopGuardModel):
        with contained():
            add_guardrail(tools)
    return tools


agents.Agent.get_all_tools = _get_guarded_tools  # type: ignore[method-assign, assignment]
