"""Counts a call once, however many instrumentors or parent spans report it."""

from __future__ import annotations

from dataclasses import dataclass

from .._engine.steps import ToolCall, Usage
from .._loops.reference import LoopRef
from .open_spans import OpenSpan

# What has ended inside a span, as the bits of `OpenSpan.contains`.
MODEL = 1
MODEL_USAGE = 2
TOOL = 4
ANY_USAGE = 8
LOOP = 16
ITERATION = 32
SCORED = 64
USAGE = MODEL_USAGE | ANY_USAGE
WORK_OF_ITS_OWN = MODEL | TOOL | SCORED
# Calls inside a tool or an agent are their own, and not the ones that an outer span repeats.
PAST_A_BOUNDARY = ANY_USAGE | LOOP

_REMEMBERED = 16


@dataclass(slots=True)
class SeenCall:
    """The best that the reports of one call have said so far."""

    scopes: tuple[str, ...]
    started_ns: int
    ended_ns: int
    tool: ToolCall | None = None
    """None for a model call. A tool call is kept with its text only while some of that is missing."""
    usage: Usage | None = None
    has_content: bool = False
    loop: LoopRef | None = None
    """Where it was counted."""


def earlier_report(span: OpenSpan, call: SeenCall, *, wraps_a_call: bool) -> SeenCall | None:
    """The earlier report of the same call, if there is one. Otherwise this one is remembered."""
    recent: list[SeenCall] = span.trace.recent_calls
    for earlier in recent[::-1]:
        if earlier.ended_ns < call.started_ns or (earlier.ended_ns == call.started_ns < call.ended_ns):
            break
        is_other_witness = wraps_a_call or call.scopes[0] not in earlier.scopes
        if is_other_witness and _is_alike(earlier, call, wraps_a_call=wraps_a_call) and _coincide(earlier, call):
            earlier.scopes = (*earlier.scopes[-3:], *call.scopes)
            return earlier
    recent.append(call)
    del recent[:-_REMEMBERED]
    return None


def last_model_inside(span: OpenSpan, started_ns: int) -> SeenCall | None:
    calls: list[SeenCall] = span.trace.recent_calls[::-1]
    return next((call for call in calls if call.tool is None and call.started_ns >= started_ns), None)


def pass_to_parent(span: OpenSpan) -> None:
    if span.parent is not None:
        is_agent = span.loop is not None and span.loop.kind == "agent"
        span.parent.contains |= span.contains & (PAST_A_BOUNDARY if is_agent else ~(ITERATION | SCORED))


def mark_loop_inside(span: OpenSpan | None) -> None:
    """Note that these spans only wrap a loop, even if they look like agents."""
    while span is not None and not span.contains & LOOP:
        span.contains |= LOOP
        span = span.parent


def _is_alike(first: SeenCall, second: SeenCall, *, wraps_a_call: bool) -> bool:
    if first.tool is None or second.tool is None:
        differ_in_usage = first.usage and second.usage and first.usage.tokens != second.usage.tokens
        return first.tool is second.tool and not differ_in_usage
    # A toolset may put a prefix on the name by which its server knows a tool.
    is_prefixed = wraps_a_call and second.scopes[0] not in first.scopes and second.tool.name.endswith(first.tool.name)
    return first.tool.name == second.tool.name or is_prefixed


def _coincide(first: SeenCall, second: SeenCall) -> bool:
    overlap = min(first.ended_ns, second.ended_ns) - max(first.started_ns, second.started_ns)
    return 2 * overlap >= min(first.ended_ns - first.started_ns, second.ended_ns - second.started_ns)
