"""smolagents: `add_loopguard(agent, on_stop="answer")`, for a `ToolCallingAgent` or a `CodeAgent`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

from smolagents.agents import ActionOutput, MultiStepAgent, ToolCallingAgent
from smolagents.memory import ActionStep
from smolagents.utils import AgentMaxStepsError

from .._core.decision import Decision
from ._hook import Hook, current_stop
from ._host import contained
from ._raising import raise_later, raising
from ._tools import check_tool
from ._words import OnStop, with_note

__all__ = ["LoopGuardCallback", "add_loopguard", "stop_decision"]

_CURE = "Call SmolagentsInstrumentor().instrument(), from openinference.instrumentation.smolagents."
_DECISION = "_loopguard_decision"
_PLAIN_TEXT = " Write plain text, with no code and no call to final_answer."

_Agent = TypeVar("_Agent", bound=MultiStepAgent)


def add_loopguard(agent: _Agent, *, on_stop: OnStop = None) -> _Agent:
    """Make the agent ask the guard before each step and each tool call, and return it.

    Args:
        on_stop: "answer", "raise", or a function from the decision to the text that ends the run.
    """
    callback = LoopGuardCallback(on_stop=on_stop)
    agent.step_callbacks.register(ActionStep, callback)
    callback._guard(agent)
    if on_stop == "raise":  # an exception in a step would leave the instrumentor's span open
        vars(agent)["run"] = raising(agent.run)
    return agent


class LoopGuardCallback:
    """For `step_callbacks`. It does what `add_loopguard` does, but not until an agent's first step is over."""

    def __init__(self, *, on_stop: OnStop = None) -> None:
        self._hook = Hook(on_stop, _CURE, raise_stop=raise_later)

    def __call__(self, step: object, agent: MultiStepAgent) -> None:
        with contained():
            self._guard(agent)
            if isinstance(step, ActionStep) and isinstance(step.error, AgentMaxStepsError):
                setattr(step, _DECISION, current_stop())

    def _guard(self, agent: MultiStepAgent) -> None:
        """`interrupt()` raises and leaves the run's span open, and there is no hook before a step or a tool."""
        vars(agent)["_step_stream"] = partial(_take_step, agent, self._hook)
        if hasattr(agent, "execute_tool_call"):
            vars(agent)["execute_tool_call"] = partial(_execute_tool_call, agent)


def stop_decision(agent: MultiStepAgent) -> Decision | None:
    """The decision that ended this agent's last run. None if the run ended by itself."""
    return getattr(agent.memory.steps[-1], _DECISION, None) if agent.memory.steps else None


def _take_step(agent: MultiStepAgent, hook: Hook, step: ActionStep) -> Iterator[Any]:
    verdict = hook.before_model(has_called=step.step_number > 1)
    last = next((each for each in reversed(agent.memory.steps) if isinstance(each, ActionStep)), None)
    if verdict.note and last:
        last.observations = with_note(last.observations, verdict.note + (_PLAIN_TEXT if verdict.ending else ""))
    if verdict.ending is None:
        _guard_code_tools(agent)
        yield from type(agent)._step_stream(agent, step)
        return
    answer = None
    if verdict.calls_model:
        with verdict.model_call():
            answer = _final_answer(agent, step)
    step.model_output = step.action_output = answer or verdict.closing
    setattr(step, _DECISION, verdict.stop)
    yield ActionOutput(output=step.action_output, is_final_answer=True)


def _final_answer(agent: MultiStepAgent, step: ActionStep) -> str | None:
    """Not by `provide_final_answer`, which sends another system prompt and no tools."""
    options: dict[str, Any] = {}
    if isinstance(agent, ToolCallingAgent):
        options = {"tools_to_call_from": agent.tools_and_managed_agents, "tool_choice": "none"}
    reply = agent.model.generate(agent.write_memory_to_messages(), **options)
    step.token_usage, text = reply.token_usage, reply.content
    return text.strip() if isinstance(text, str) and not reply.tool_calls and "final_answer(" not in text else None


def _execute_tool_call(agent: Any, tool_name: str, arguments: Any) -> Any:
    run = partial(type(agent).execute_tool_call, agent, tool_name, arguments)
    return _checked(agent.tools.get(tool_name), tool_name, arguments, run)


def _guard_code_tools(agent: MultiStepAgent) -> None:
    """A `CodeAgent`'s code calls the tools that its executor was given at the start of the run."""
    with contained():
        given = getattr(getattr(agent, "python_executor", None), "static_tools", None) or {}
        for name, tool in {**agent.tools, **agent.managed_agents}.items():
            if given.get(name) is tool and name != "final_answer":
                given[name] = partial(_call_from_code, name, tool)


def _call_from_code(name: str, tool: Any, /, *args: Any, **kwargs: Any) -> Any:
    arguments = {**dict(zip(tool.inputs, args, strict=False)), **kwargs}
    return _checked(tool, name, arguments, partial(tool, *args, **kwargs))


def _checked(tool: Any, name: str, arguments: object, run: Callable[[], Any]) -> Any:
    if name == "final_answer":
        return run()
    with (permit := check_tool(name, arguments, lambda: getattr(tool, "forward", None))):
        return permit.refusal or run()
