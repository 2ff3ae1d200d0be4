"""Strands: `Agent(model, tools=tools, hooks=[LoopGuardHooks(on_stop="answer")])`."""

import copy
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from strands import hooks
from strands.agent import AgentResult
from strands.middleware import InvokeModelContext, InvokeModelStage, ModelStopReason
from strands.types.content import Message

from .._core.decision import Decision, LoopStopped
from .._core.loops.claims import Turn
from ._hook import Hook, current_stop
from ._host import contained, off_the_event_loop
from ._memory import ByObject
from ._tool_choice import can_force_a_tool, no_tool
from ._tools import Permit, check_tool, turn_of
from ._verdict import METADATA_KEY, Verdict, stop_in
from ._words import OnStop, with_note

__all__ = ["LoopGuardHooks", "stop_decision"]

_CURE = "Call LoopGuardInstrumentor().instrument() before the first agent is made."


@dataclass
class _Run:
    """An agent serves one at a time."""

    verdict: Verdict = field(default_factory=Verdict)
    permits: dict[str, Permit] = field(default_factory=dict)


_runs: ByObject[_Run] = ByObject()
# By invocation context. Runs that are given one `invocation_state` share what is in it.
_stops: ByObject[Decision] = ByObject()


class LoopGuardHooks(hooks.HookProvider):
    """Asks the guard before each model call and each tool call.

    Args:
        on_stop: "answer", "ask", "raise", or a function from the decision to the text that ends the run.
    """

    def __init__(self, *, on_stop: OnStop = None) -> None:
        # It raises after the run, since the event loop would wrap the exception in one of its own.
        self._hook = Hook(on_stop, _CURE, pauses_before="model", raise_stop=lambda stop: None)

    def register_hooks(self, registry: hooks.HookRegistry, **kwargs: Any) -> None:
        registry.add_callback(hooks.BeforeModelCallEvent, partial(off_the_event_loop, self._before_model))
        registry.add_callback(hooks.AfterToolsEvent, partial(off_the_event_loop, self._after_tools))
        registry.add_callback(hooks.BeforeToolCallEvent, partial(off_the_event_loop, _before_tool))
        registry.add_callback(hooks.AfterToolCallEvent, _after_tool)
        registry.add_callback(hooks.AfterInvocationEvent, self._after_run)

    def _before_model(self, event: hooks.BeforeModelCallEvent) -> None:
        agent = event.agent
        # The run goes on as a new loop, perhaps from a stored session, which knows of no stop.
        question = agent.state.get(METADATA_KEY)
        if question is None:
            has_called = any("toolResult" in block for message in agent.messages[-1:] for block in message["content"])
            verdict = self._hook.before_model(has_called=has_called)
            if verdict.ending == "ask":
                agent.state.set(METADATA_KEY, question := verdict.question)
        if question is not None:
            # An interrupt keeps its reply by name until the run ends.
            reply = event.interrupt(f"loopguard-{len(agent.messages)}", question)
            verdict = self._hook.after_reply(question, reply)
            agent.state.delete(METADATA_KEY)
        if verdict.note:
            with contained():
                _add_note(agent.messages[-1], verdict.note)
                if sessions := agent._session_manager:  # which has stored the message without the note
                    sessions.redact_latest_message(agent.messages[-1], agent)
        _run_of(agent).verdict = verdict

    def _after_run(self, event: hooks.AfterInvocationEvent) -> None:
        run = _run_of(event.agent)
        verdict, permits = run.verdict, run.permits
        run.verdict, run.permits = Verdict(), {}
        with contained():
            _stops.set(event.invocation_context, verdict.stop)
            if verdict.stop and event.result:
                event.result.state.update(verdict.metadata)
            if event.result and event.result.interrupts:  # the calls that wait are checked again
                for permit in permits.values():
                    permit.check.release()
        if verdict.stop and self._hook.on_stop == "raise":
            raise LoopStopped(verdict.stop)

    def _after_tools(self, event: hooks.AfterToolsEvent) -> None:
        """Only from here can a run that should give a structured output end its turn without one."""
        if event.end_turn or self._hook.on_stop in ("answer", "ask") or current_stop() is None:
            return
        if (verdict := self._hook.before_model(has_called=True)).ending:
            event.end_turn, _run_of(event.agent).verdict = verdict.closing, verdict


def stop_decision(result: AgentResult) -> Decision | None:
    """The decision that ended or paused this run. None if the run ended by itself."""
    return stop_in(*(each.reason for each in result.interrupts or ())) or _stops.get(result.invocation_context)


def _run_of(agent: Any) -> _Run:
    if (run := _runs.get(agent)) is None:
        _runs.set(agent, run := _Run())
        agent.add_middleware(InvokeModelStage, _call_model)
    return run


async def _call_model(context: InvokeModelContext, call: Any) -> AsyncGenerator[Any, None]:
    verdict, answer = _run_of(context.agent).verdict, None
    outputs = [spec["name"] for spec in context.tool_specs if _is_output_tool(context.agent, spec["name"])]
    if verdict.calls_model:
        with verdict.model_call():
            async with aclosing(call(_forbidding_tools(context, outputs) if verdict.ending else context)) as events:
                async for event in events:
                    if not (verdict.ending and isinstance(event, ModelStopReason)):
                        yield event
                    elif _is_answer(event.message, set(outputs)):
                        answer = event
    if verdict.ending:
        yield answer or ModelStopReason(
            # After "end_turn", Strands would insist on the structured output, and then raise.
            "stop_sequence" if outputs else "end_turn",
            {"role": "assistant", "content": [{"text": verdict.closing}]},
            {"inputTokens": 0, "outputTokens": 0, "totalTokens": 0},
            {"latencyMs": 0},
        )


def _forbidding_tools(context: InvokeModelContext, outputs: list[str]) -> InvokeModelContext:
    """Strands has no choice that forbids tools, but its OpenAI and Anthropic models send their `params` as they are."""
    model: Any = context.model
    if outputs:
        choice: Any = {"tool": {"name": outputs[0]}}
        return context.replace(tool_choice=choice) if can_force_a_tool(model.get_config().get("model_id")) else context
    if not {kind.__name__ for kind in type(model).__mro__} & {"OpenAIModel", "AnthropicModel"}:
        return context
    model = copy.copy(model)
    params = {**(model.config.get("params") or {}), "tool_choice": no_tool(type(model).__name__)}
    model.config = {**model.config, "params": params}
    return context.replace(model=model, tool_choice=None)


def _is_answer(message: Message, output_tools: set[str]) -> bool:
    called = {block["toolUse"]["name"] for block in message["content"] if "toolUse" in block}
    return called <= output_tools and bool(called or any(block.get("text", "").strip() for block in message["content"]))


def _is_output_tool(agent: Any, name: str) -> bool:
    return getattr(agent.tool_registry.dynamic_tools.get(name), "tool_type", None) == "structured_output"


def _add_note(message: Message, note: str) -> None:
    results = [block["toolResult"] for block in message["content"] if "toolResult" in block]
    blocks: list[Any] = results[-1]["content"] if results else message["content"]
    if blocks and "text" in blocks[-1]:
        blocks[-1] = {**blocks[-1], "text": with_note(blocks[-1]["text"], note)}
    else:
        blocks.append({"text": note})


def _before_tool(event: hooks.BeforeToolCallEvent[Any]) -> None:
    with contained():
        call, tool, permits = event.tool_use, event.selected_tool, _run_of(event.agent).permits
        # It has a permit already if the hook was added twice.
        if event.cancel_tool or call["toolUseId"] in permits or _is_output_tool(event.agent, call["name"]):
            return
        schema = (tool.tool_spec.get("inputSchema") or {}).get("json") if tool else None
        permit = check_tool(call["name"], call["input"], lambda: schema, lambda: _turn(event.agent))
        permits[call["toolUseId"]], event.cancel_tool = permit, permit.refusal or False


def _turn(agent: Any) -> Turn:
    talk = (each for each in agent.messages if not any("toolUse" in block for block in each["content"]))
    said = ((each["role"], "".join(block.get("text", "") for block in each["content"])) for each in talk)
    return turn_of(agent.session_id, said)


def _after_tool(event: hooks.AfterToolCallEvent[Any]) -> None:
    with contained():
        permit = _run_of(event.agent).permits.pop(event.tool_use["toolUseId"], None)
        if permit and event.result["status"] == "error":
            permit.fail(event.exception or event.result["content"])
