"""Checks the Agents SDK's tool calls, and finds the run that a call belongs to, which the SDK does not say."""

import functools
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from itertools import takewhile
from typing import Any

from agents import FunctionTool, ToolGuardrailFunctionOutput, ToolInputGuardrail, get_current_trace

from .._guard.guard import Guard
from .._sources.messages.parsing import RequestedCall
from .._sources.values import first_value, to_text
from ._hook import Hook
from ._host import off_the_event_loop
from ._memory import ByObject
from ._openai_agents_notes import turn_on
from ._run import Run, agent_span
from ._tools import Permit, acheck_tool, tell_turn

# For each of the SDK's traces, which it makes even with tracing off.
_runs: ByObject[dict[str | None, Run]] = ByObject()
_permits: ByObject[tuple[Run | None, Permit]] = ByObject()


def runs_by_call() -> dict[str | None, Run]:
    """The runs of the current trace, by the ids of the calls that they wait for."""
    if (runs := _runs.get(trace := get_current_trace())) is None:
        _runs.set(trace, runs := {})
    return runs


def run_for_request(guard: Guard | None, items: Sequence[Any]) -> Run:
    """The run hears of the results that the request brings."""
    runs, span = runs_by_call(), agent_span("openai_agents")
    results = [item for item in items if isinstance(item, dict) and "output" in item and "call_id" in item]
    earlier = [run for item in results if (run := runs.pop(item["call_id"], None))]
    goes_on = earlier and (span is None or span is earlier[-1].span)  # after a handoff, an instrumentor has a new span
    run = earlier[-1] if goes_on else _new_run(guard)
    if not earlier and results and results[-1] is items[-1]:
        _take_over(run, items)
    for item in results:
        if item["call_id"] in run.waiting:
            run.add_result(item["call_id"], to_text(item["output"]))
    return run


def requested(item: dict[str, Any]) -> RequestedCall:
    arguments = to_text(first_value(item, "arguments", "input", "action", "operation"))
    return RequestedCall(item["call_id"], item.get("name") or item["type"], arguments)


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
    # A call that has waited for approval has no run yet.
    run = model and (runs_by_call().get(call_id) or runs_by_call().setdefault(call_id, _new_run(model._guard)))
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


def _take_over(run: Run, items: Sequence[Any]) -> None:
    """Under `RunConfig(model=...)`, a new process runs an approved call before its tool is guarded. It still counts."""
    latest = takewhile(lambda item: "call_id" in item, reversed(items))
    for call in (item for item in latest if item.get("type") == "function_call"):
        with run.inside():
            tell_turn(functools.partial(turn_on, call))
        run.expect(requested(call))


def _new_run(guard: Guard | None) -> Run:
    trace = get_current_trace()
    name = trace.name if trace and trace.name != "no-op" else "agent"
    return Run(guard, name, agent_span("openai_agents"), getattr(trace, "group_id", None))
