"""Counts a call once, however many instrumentors or parent spans report it."""

from dataclasses import replace

from msgspec import Struct

from ..._core.loops.reference import LoopRef
from ..._core.steps import ToolCall, Usage
from .open_spans import OpenSpan

# What has ended inside a span, as the bits of `OpenSpan.contains`.
MODEL = 1
MODEL_USAGE = 2
TOOL = 4
ANY_USAGE = 8
LOOP = 16
ITERATION = 32
SCORED = 64
RETRIEVAL = 128
STATED_COST = 256
USAGE = MODEL_USAGE | ANY_USAGE
WORK_OF_ITS_OWN = MODEL | TOOL | SCORED
# Calls inside a tool or an agent are their own, and not the ones that an outer span repeats.
PAST_A_BOUNDARY = ANY_USAGE | LOOP
_PAST_A_SPAN = ~(ITERATION | SCORED | STATED_COST)

_REMEMBERED, _REMEMBERED_IF_AT_ONCE = 20, 64
# Some instrumentors add the few tokens that open a stream to its final count.
OPENING_TOKENS = 8


class SeenCall(Struct):
    """The best that the reports of one call have said so far."""

    scopes: tuple[str, ...]
    started_ns: int
    ended_ns: int
    tool: str | None = None
    """None for a model call."""
    usage: Usage | None = None
    has_content: bool = False
    response_id: object = None
    incomplete: ToolCall | None = None
    """A tool call is kept with its text only while some of that is missing."""
    loop: LoopRef | None = None
    """Where it was counted."""
    parent: OpenSpan | None = None
    """Of the span that reported it last."""

    def keep_tool(self, call: ToolCall) -> None:
        self.tool, self.has_content = call.name, has_content(call)
        self.incomplete = None if self.has_content else call


def has_content(call: ToolCall) -> bool:
    return call.arguments is not None and call.result is not None


def merged(call: ToolCall, other: ToolCall) -> ToolCall:
    """The call, with what only another report of it knows."""
    return replace(
        call,
        arguments=other.arguments if call.arguments is None else call.arguments,
        result=other.result if call.result is None else call.result,
        is_error=call.is_error or other.is_error,
    )


def earlier_report(span: OpenSpan, call: SeenCall, *, wraps_a_call: bool = False) -> SeenCall | None:
    """The earlier report of the same call, if there is one. Otherwise this one is remembered."""
    recent: list[SeenCall] = span.trace.recent_calls
    if overlapping := _overlapping(recent, call):
        found = [each for each in overlapping if wraps_a_call and _wraps(span, call, each)]
        if found := found or [each for each in overlapping if _is_other_witness(call, each)]:
            earlier = min(found, key=lambda each: abs(each.started_ns - call.started_ns))
            earlier.scopes, earlier.parent = (*earlier.scopes[-3:], *call.scopes), span.parent
            return earlier
    call.parent = span.parent
    recent.append(call)
    del recent[: -min(_REMEMBERED + len(overlapping), _REMEMBERED_IF_AT_ONCE)]
    return None


def report_of_response(span: OpenSpan, call: SeenCall) -> SeenCall | None:
    """Another instrumentor's report of the same response, whatever its times and counts."""
    recent: list[SeenCall] = span.trace.recent_calls[::-1]
    same = next((each for each in recent if each.response_id == call.response_id), None)
    if same is None or call.scopes[0] in same.scopes:
        return None
    same.scopes = (*same.scopes[-3:], *call.scopes)
    return same


def last_model_inside(span: OpenSpan) -> SeenCall | None:
    calls: list[SeenCall] = span.trace.recent_calls[::-1]
    return next((call for call in calls if call.tool is None and _holds(span, call)), None)


def pass_to_parent(span: OpenSpan) -> None:
    if parent := span.parent:
        parent.contains |= span.contains & (
            PAST_A_BOUNDARY if span.loop and span.loop.kind == "agent" else _PAST_A_SPAN
        )
        if span.usage is not None:
            parent.add_usage(span.usage)


def are_alike(one: Usage, other: Usage) -> bool:
    """Whether these may be two counts of one call."""
    inputs_apart, apart = abs(one.input_tokens - other.input_tokens), abs(one.tokens - other.tokens)
    return apart == 0 or (inputs_apart <= 1 and apart <= OPENING_TOKENS)


def overlaps_a_model_call(span: OpenSpan, call: SeenCall) -> bool:
    return any(each.tool is None for each in _overlapping(span.trace.recent_calls, call))


def mark_loop_inside(span: OpenSpan | None) -> None:
    """Note that these spans only wrap a loop, even if they look like agents."""
    while span is not None and not span.contains & LOOP:
        span.contains |= LOOP
        span = span.parent


def _overlapping(recent: list[SeenCall], call: SeenCall) -> list[SeenCall]:
    found = []
    for earlier in recent[::-1]:
        if earlier.ended_ns < call.started_ns or (earlier.ended_ns == call.started_ns < call.ended_ns):
            break
        found.append(earlier)
    return found


def _holds(span: OpenSpan, call: SeenCall) -> bool:
    return call.parent is not None and span in call.parent.outwards()


def _wraps(span: OpenSpan, outer: SeenCall, inner: SeenCall) -> bool:
    """Whether a tool span inside another is the same call, as a library further down sees it."""
    if outer.tool is None or inner.tool is None or not _holds(span, inner):
        return False
    # A toolset may prefix or change the name by which its server knows a tool.
    is_renamed = outer.tool.endswith(inner.tool) or (outer.has_content and not inner.has_content)
    return outer.tool == inner.tool or (is_renamed and outer.scopes[0] not in inner.scopes)


def _is_other_witness(call: SeenCall, earlier: SeenCall) -> bool:
    """Whether two spans that overlap in time are two instrumentors' reports of one call."""
    if call.scopes[0] in earlier.scopes:
        return False
    if call.tool is not None or earlier.tool is not None:
        return call.tool == earlier.tool
    if call.usage and earlier.usage and not earlier.usage.estimated_tokens:
        return are_alike(call.usage, earlier.usage)
    overlap = min(call.ended_ns, earlier.ended_ns) - max(call.started_ns, earlier.started_ns)
    return 2 * overlap >= min(call.ended_ns - call.started_ns, earlier.ended_ns - earlier.started_ns)
