"""Checks the Agents SDK's tool calls."""

import functools
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

from agents import FunctionTool, ToolGuardrailFunctionOutput, ToolInputGuardrail

from .._sources.messages.parsing import RequestedCall
from ._hook import Hook
from ._host import off_the_event_loop
from ._memory import ByObject
from ._openai_agents_notes import turn_on
from ._openai_agents_runs import run_for_call
from ._run import Run
from ._tools import Permit, acheck_tool

_permits: ByObject[tuple[Run | None, Permit]] = ByObject()


def add_guardrail(tools: Iterable[object]) -> None:
    """Last, so that a call which another guardrail rejects does not count."""
    for tool in tools:
        if isinstance(tool, FunctionTool) and _GUARDRAIL not in (others := tool.tool_input_guardrails or []):
            tool.tool_input_guardrails = [*others, _GUARDRAIL]
            # Nothing public shows a tool's exception: the model and the guardrails get only a fixed text.
            if handle := getattr(tool.on_invoke_tool, "_on_handled_error", None):
                vars(tool.on_invoke_tool)["_on_handled_error"] = functools.partial(_after_error, handle)


async def _before_tool(data: Any) -> ToolGuardrailFunctionOutput:
    context, name, call_id = data.context, data.context.tool_name, data.context.tool_call_id
    tools = (each for each in data.agent.tools if isinstance(each, FunctionTool) and each.name == name)
    models = (getattr(context.run_config, "model", None), data.agent.model)
    model: Any = next((each for each in models if isinstance(getattr(each, "_hook", None), Hook)), None)
    run = model and run_for_call(model._guard, call_id)
    with run.inside() if run else nullcontext():
        if model and context.is_tool_approved(name, call_id):
            await off_the_event_loop(model._hook.pause_before_tool, is_approved=True)
        schema = next((each.params_json_schema for each in tools), None)
        permit = await acheck_tool(name, context.tool_arguments, lambda: schema, lambda: turn_on(context.tool_call))
    if run:
        run.expect(RequestedCall(call_id, name, context.tool_arguments))
    if permit.refusal:
        return ToolGuardrailFunctionOutput.reject_content(permit.refusal)
    _permits.set(context.tool_call, (run, permit))
    return ToolGuardrailFunctionOutput.allow()


_GUARDRAIL: ToolInputGuardrail[Any] = ToolInputGuardrail(_before_tool, name="loopguard")


def _after_error(go_on: Callable[..., None], tool: object, error: Exception, arguments: str, context: Any) -> None:
    run, permit = _permits.get(context.tool_call) or (None, Permit())
    permit.fail(error)
    if run:
        run.add_result(context.tool_call_id, repr(error), is_error=True)
    go_on(tool, error, arguments, context)
