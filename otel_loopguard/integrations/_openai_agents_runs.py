"""Finds the run that a model call or a tool call of the Agents SDK belongs to."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from agents import get_current_trace

from .._guard.guard import Guard
from .._sources.messages.parsing import RequestedCall
from .._sources.values import first_value, to_text
from ._host import contained
from ._memory import ByObject
from ._openai_agents_notes import turn_on
from ._run import Run, agent_span
from ._tools import tell_turn


@dataclass
class Invocation:
    """One call of the runner. It lasts through retries, and through handoffs that filter the history."""

    run: Run
    runs_by_call: dict[str | None, Run]
    notes: dict[str, str] = field(default_factory=dict)
    """Until a reply keeps them, since the runner may make a call that failed again."""
    waits_for_tools: bool = False

    def end(self) -> None:
        """A run that waits for its tools may be resumed in the same trace."""
        if not self.waits_for_tools:
            for call_id in list(self.run.waiting):
                self.runs_by_call.pop(call_id, None)
            self.run.end()


invocations: ByObject[Invocation] = ByObject()
"""By the object that the SDK calls a run's owner."""
# For each of the SDK's traces, which it makes even with tracing off.
_runs: ByObject[dict[str | None, Run]] = ByObject()


def invocation_for_request(guard: Guard | None, items: Sequence[Any]) -> Invocation:
    """Its run hears of the results that the request brings."""
    runs, span, owner = _runs_by_call(), agent_span("openai_agents"), _owner()
    results = [item for item in items if isinstance(item, dict) and "output" in item and "call_id" in item]
    earlier = [run for item in results if (run := runs.pop(item["call_id"], None))]
    if before := invocations.get(owner):
        earlier.append(before.run)
    goes_on = earlier and (span is None or span is earlier[-1].span)  # after a handoff, an instrumentor has a new span
    run = earlier[-1] if goes_on else _new_run(guard)
    if not earlier and results and results[-1] is items[-1]:
        _take_over(run, items)
    for item in results:
        if item["call_id"] in run.waiting:
            run.add_result(item["call_id"], to_text(item["output"]))
    invocations.set(owner, invocation := Invocation(run, runs, before.notes if before else {}))
    return invocation


def run_for_call(guard: Guard | None, call_id: str) -> Run:
    """A call that has waited for approval has no run yet."""
    runs = _runs_by_call()
    return runs.get(call_id) or runs.setdefault(call_id, _new_run(guard))


def requested(item: dict[str, Any]) -> RequestedCall:
    arguments = to_text(first_value(item, "arguments", "input", "action", "operation"))
    return RequestedCall(item["call_id"], item.get("name") or item["type"], arguments)


def _owner() -> object:
    # Imported here, since it is private: without it, the ids of the calls still link most requests.
    with contained():
        from agents.models._run_context import get_model_run_owner

        return get_model_run_owner()
    return None


def _runs_by_call() -> dict[str | None, Run]:
    """The runs of the current trace, by the ids of the calls that they wait for."""
    if (runs := _runs.get(trace := get_current_trace())) is None:
        _runs.set(trace, runs := {})
    return runs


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
