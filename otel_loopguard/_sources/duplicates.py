"""Counts a call once, however many instrumentors or parent spans report it."""

from __future__ import annotations

from dataclasses import dataclass

from .._registry.records import Node, Trace

# What has ended inside a span, as the bits of `Node.contains`.
MODEL = 1
MODEL_USAGE = 2
TOOL = 4
ANY_USAGE = 8
LOOP = 16
ITERATION = 32
USAGE = MODEL_USAGE | ANY_USAGE
# Calls inside a tool or an agent are their own, and not the ones that an outer span repeats.
PAST_A_BOUNDARY = ANY_USAGE | LOOP

_REMEMBERED = 16


@dataclass(slots=True)
class SeenCall:
    tool: str | None
    """None for a model call."""
    scopes: tuple[str, ...]
    started_ns: int
    ended_ns: int
    tokens: int | None


def first_report(trace: Trace, call: SeenCall, *, wraps_a_call: bool) -> SeenCall | None:
    """The earlier report of the same call, if there is one. Otherwise this one is remembered."""
    recent: list[SeenCall] | None = trace.recent_calls
    if recent is None:
        trace.recent_calls = [call]
        return None
    for earlier in reversed(recent):
        if earlier.ended_ns < call.started_ns or (earlier.ended_ns == call.started_ns < call.ended_ns):
            break
        is_other_witness = wraps_a_call or call.scopes[0] not in earlier.scopes
        if is_other_witness and earlier.tool == call.tool and _coincide(earlier, call):
            earlier.scopes = (*earlier.scopes[-3:], *call.scopes)
            return earlier
    recent.append(call)
    del recent[:-_REMEMBERED]
    return None


def _coincide(first: SeenCall, second: SeenCall) -> bool:
    if first.tokens is not None and second.tokens is not None and first.tokens != second.tokens:
        return False
    overlap = min(first.ended_ns, second.ended_ns) - max(first.started_ns, second.started_ns)
    return 2 * overlap >= min(first.ended_ns - first.started_ns, second.ended_ns - second.started_ns)


def pass_to_parent(node: Node) -> None:
    if node.parent is not None:
        is_agent = node.loop is not None and node.loop.kind == "agent"
        node.parent.contains |= node.contains & (PAST_A_BOUNDARY if is_agent else ~ITERATION)
