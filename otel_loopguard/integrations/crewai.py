"""CrewAI: call `register_loopguard_hooks(on_stop="answer")` once, before the agents are made."""

import copy
from contextvars import ContextVar
from typing import Any

from crewai import Agent, Task, hooks
from crewai.hooks import HookAborted, LLMCallHookContext, ToolCallHookContext

from .._core.decision import Decision, LoopStopped
from .._core.loops.claims import Turn
from ._hook import Hook, current_stop
from ._host import contained
from ._memory import ByObject
from ._tools import Permit, check_tool, turn_of
from ._words import NOT_RUN, OnStop, closing_message, with_note

__all__ = ["register_loopguard_hooks", "stop_decision"]

_CURE = "Call CrewAIInstrumentor().instrument(), from openinference.instrumentation.crewai."

_hook = Hook("answer", _CURE)
# By task or agent. CrewAI's outputs have no place for a decision.
_stops: ByObject[Decision] = ByObject()
# From the hook before a tool to the one after it.
_permit: ContextVar[Permit | None] = ContextVar("loopguard_permit", default=None)


def register_loopguard_hooks(*, on_stop: OnStop = None) -> None:
    """Ask the guard before each model call and each tool call.

    CrewAI's hooks are global, so this guards every agent. A second call changes only `on_stop`.

    Args:
        on_stop: "answer", which is the default here, "raise", or a function that gives the task's last text.
    """
    global _hook
    _hook = Hook(on_stop or "answer", _CURE, raise_stop=_raise)
    if _before_model not in hooks.get_before_llm_call_hooks():
        hooks.register_before_llm_call_hook(_before_model)
    if _before_tool not in hooks.get_before_tool_call_hooks():
        hooks.register_before_tool_call_hook(_before_tool)
    if _after_tool not in hooks.get_after_tool_call_hooks():
        hooks.register_after_tool_call_hook(_after_tool)


def stop_decision(task: Task | Agent) -> Decision | None:
    """The decision that ended the last run of this task, or this agent's last `kickoff`. None if it ended by itself."""
    return _stops.get(task)


class _Aborted(LoopStopped, HookAborted):
    """CrewAI runs a task again after any other exception."""


def _raise(stop: Decision) -> None:
    raise _Aborted(stop)


def _before_model(context: LLMCallHookContext) -> None:
    if context.executor is None:  # a call outside the agent's loop, such as that for the final answer
        return
    stop = current_stop()
    _stops.set(context.task or context.agent, stop)
    if stop and _hook.on_stop == "raise":
        _raise(stop)
    if stop and stop.reason == "quota" and not context.iterations:
        raise HookAborted(closing_message(stop))  # the one way to leave a call out
    with contained():
        if stop:
            _end_after_this_step(context.executor)
        note = stop.advice if stop else _hook.before_model(has_called=context.iterations > 0).note
        if note:
            context.messages[:] = _noted(context.messages, note)


def _before_tool(context: ToolCallHookContext) -> bool | None:
    permit, tool = Permit(NOT_RUN), context.tool
    if current_stop() is None:
        name, arguments = context.tool_name, context.tool_input
        permit = check_tool(name, arguments, lambda: tool and tool.args_schema, lambda: _turn(context.crew))
    _permit.set(permit)
    return False if permit.refusal else None


def _turn(crew: Any) -> Turn | None:
    """A crew's tasks, and their retries, are one turn. Its inputs show in their descriptions."""
    return turn_of(None, [("user", [task.description for task in crew.tasks])]) if crew else None


def _after_tool(context: ToolCallHookContext) -> str | None:
    permit = _permit.get() or Permit()
    _permit.set(None)
    with contained():
        # CrewAI gives the hook its own words for the failure, and no flag.
        if str(context.tool_result).startswith(("Error executing tool", "Tool execution blocked by hook")):
            permit.fail(context.tool_result)
        if stop := current_stop():
            _stops.set(context.task or context.agent, stop)
            executor = getattr(context.agent, "agent_executor", None)
            if executor is not None and context.task is not None and executor.task is context.task:
                _end_after_this_step(executor)
    return permit.refusal


def _end_after_this_step(executor: Any) -> None:
    # The count starts again with each task. Lowering `max_iter` would also end the agent's later tasks.
    executor.iterations = max(executor.iterations, executor.max_iter)
    if not isinstance(executor.llm, _LastCall):
        executor.llm = _LastCall(executor)


class _LastCall:
    """Takes the model's place for the one call that CrewAI makes, without tools, when the iterations are used up."""

    def __init__(self, executor: Any) -> None:
        self._executor, self._llm = executor, executor.llm

    def call(self, messages: list[Any], **options: Any) -> Any:
        self._executor.llm = self._llm
        if current_stop() is None:  # the task ended without that call, and this is the next one
            return self._llm.call(messages, **options)
        verdict = _hook.before_model(has_called=True)
        if verdict.ending == "answer" and verdict.note:
            with verdict.model_call():
                messages[:] = _noted(messages, verdict.note)
                tools = getattr(self._executor, "_openai_tools", None) or None
                llm = _forbidding_tools(self._llm) if tools else self._llm
                answer = llm.call(messages, **{**options, "tools": tools})
                if isinstance(answer, str) and answer.strip():
                    return answer
        return verdict.closing

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_llm"), name)


def _forbidding_tools(llm: Any) -> Any:
    """CrewAI has no setting for it, but OpenAI's client lets `extra_body` overrule the rest of a request."""
    if getattr(llm, "provider", None) != "openai":
        return llm
    llm, others = copy.copy(llm), llm.additional_params
    llm.additional_params = {**others, "extra_body": {**others.get("extra_body", {}), "tool_choice": "none"}}
    return llm


def _noted(messages: list[Any], note: str) -> list[Any]:
    """CrewAI follows tool results with prompts of its own."""
    index = len(messages) - 1
    for earlier in reversed(range(len(messages))):
        if messages[earlier]["role"] != "user":
            index = earlier if messages[earlier]["role"] == "tool" else index
            break
    if messages[index]["role"] == "assistant":
        return [*messages, {"role": "user", "content": note}]
    noted = {**messages[index], "content": with_note(messages[index]["content"], note)}
    return [*messages[:index], noted, *messages[index + 1 :]]
