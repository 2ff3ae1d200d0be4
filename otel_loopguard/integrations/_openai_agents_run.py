"""Finds the run that a model call belongs to, which the Agents SDK does not say, and reports its calls."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import takewhile
from typing import Any

from agents import get_current_trace

from .._guard.guard import Guard
from .._guard.reporter import Reply
from .._sources.call_keys import limits_calls
from .._sources.messages.parsing import RequestedCall
from .._sources.spans.first_hand import FirstHandCall
from .._sources.usage import provider_usage
from .._sources.values import first_value, to_text
from ._hook import tell_turn
from ._host import contained
from ._memory import ByObject
from ._openai_agents_notes import keep_turn, turn_on
from ._run import Run, agent_span

# For each of the SDK's traces, which it makes even with tracing off: the runs, by the calls that they wait for.
_runs: ByObject[dict[str | None, Run]] = ByObject()


def run_for_request(guard: Guard | None, items: str | Sequence[Any]) -> Run:
    """The run hears of the results that the request brings."""
    waiting, span = _waiting(), agent_span("openai_agents")
    results = [item for item in items if isinstance(item, dict) and "output" in item and "call_id" in item]
    earlier = [run for item in results if (run := waiting.pop(item["call_id"], None))]
    goes_on = earlier and (span is None or span is earlier[-1].span)  # after a handoff, an instrumentor has a new span
    run = earlier[-1] if goes_on else _new_run(guard)
    if not earlier and results and results[-1] is items[-1]:
        _take_over(run, items)
    for item in results:
        if run.awaits(item["call_id"]):
            run.add_result(item["call_id"], to_text(item["output"]))
    return run


def run_for_call(guard: Guard | None, call_id: str) -> Run:
    """It is a new one for a call that has waited for approval."""
    waiting = _waiting()
    return waiting.get(call_id) or waiting.setdefault(call_id, _new_run(guard))


def add_response(run: Run, call: FirstHandCall, response: Any, request: Reply, items: Any, conversation: Any) -> None:
    with contained():
        output = [item.model_dump() for item in response.output]
        request.calls = [requested(item) for item in output if "call_id" in item]
        said = (part for item in output if item["type"] == "message" for part in item["content"])
        request.text = "".join(part.get("text") or "" for part in said)
        used = response.usage
        if used and used.total_tokens:
            details = {"input_tokens_details": used.input_tokens_details.model_dump()}
            request.usage = provider_usage({**vars(used), **details})
        run.add_reply(call, lambda: request)
        _waiting().update(dict.fromkeys((each.id for each in request.calls), run))
        if limits_calls(run.processor.policy):
            keep_turn(response.output, items, conversation or getattr(get_current_trace(), "group_id", None))
        if not request.calls:
            run.end()


def request_of(items: str | Sequence[Any], model: object) -> Reply:
    """What a reply's report takes from its request."""
    messages: Any = [{"role": "user", "content": items}] if isinstance(items, str) else items
    prompt = next((to_text(last.get("content")) for last in messages[-1:] if last.get("role") == "user"), None)
    name = getattr(model, "model", None)
    return Reply(model=name and str(name), prompt=prompt, position=len(messages), read_request=lambda: items)


def requested(item: dict[str, Any]) -> RequestedCall:
    arguments = to_text(first_value(item, "arguments", "input", "action", "operation"))
    return RequestedCall(item["call_id"], item.get("name") or item["type"], arguments)


def _take_over(run: Run, items: Sequence[Any]) -> None:
    """In a new process, an approved call runs before any model has guarded its tool. It must still count."""
    latest = takewhile(lambda item: "call_id" in item, reversed(items))
    for call in (item for item in latest if item.get("type") == "function_call"):
        with run.inside():
            tell_turn(partial(turn_on, call))
        run.expect(requested(call))


def _new_run(guard: Guard | None) -> Run:
    trace = get_current_trace()
    name = trace.name if trace and trace.name != "no-op" else "agent"
    return Run(guard, name, agent_span("openai_agents"), getattr(trace, "group_id", None))


def _waiting() -> dict[str | None, Run]:
    if (waiting := _runs.get(trace := get_current_trace())) is None:
        _runs.set(trace, waiting := {})
    return waiting
