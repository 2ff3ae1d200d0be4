"""A call that a hook or a wrapped client reports first-hand is not counted again from an instrumentor's span."""

from contextvars import ContextVar
from dataclasses import dataclass, field
from time import time_ns

from ..._core.loops.reference import LoopRef
from ..._core.steps import Usage
from ..._system.latest import Latest
from . import duplicates
from .membership import place_of_work
from .open_spans import OpenSpan, OpenTrace
from .reading import Reading

_REMEMBERED = 256


@dataclass(slots=True, eq=False)
class FirstHandCall:
    """A model call, and the tool calls that it asked for. It stands for one span of each instrumentor."""

    loop: LoopRef | None = None
    """The loop that the spans around it are in, if there are any."""
    started_ns: int = field(default_factory=time_ns)
    ended_ns: int | None = None
    tools: tuple[str, ...] = ()
    scopes: tuple[str, ...] = ()

    def place_in(self, trace: OpenTrace, loop: LoopRef) -> None:
        self.loop = loop
        trace.first_hand = (*trace.first_hand[1 - _REMEMBERED :], self)

    def end(self, usage: Usage | None = None, tools: tuple[str, ...] = ()) -> None:
        self.ended_ns, self.tools = time_ns(), tools
        if self.loop is None and usage is not None:
            _unplaced[usage.tokens] = self

    def overlaps(self, span: Reading) -> bool:
        return self.started_ns <= span.ended_ns and (self.ended_ns is None or span.started_ns <= self.ended_ns)


current_call: ContextVar[FirstHandCall | None] = ContextVar("loopguard_first_hand_call", default=None)
"""Set by a hook while its model call runs, so that a wrapped client below it stands back."""

_unplaced: Latest[int, FirstHandCall] = Latest(_REMEMBERED)
"""By their tokens: the calls made under no span. Some instrumentors never make their spans current."""


def is_reported(span: OpenSpan, reading: Reading) -> bool:
    """Whether a span's call has a first-hand report. If so, the spans around it do not count it either."""
    around = current_call.get()
    if not (span.trace.first_hand or around or _unplaced) or reading.kind not in ("model", "tool"):
        return False
    loop = place_of_work(span, "question").loop
    calls: list[FirstHandCall] = [call for call in span.trace.first_hand[::-1] if _are_nested(call.loop, loop)]
    if reading.model is None:
        if not any(reading.tools[0].name.endswith(name) for call in calls for name in call.tools):
            return False
        span.contains = (span.contains & duplicates.PAST_A_BOUNDARY) | duplicates.TOOL
        return True
    scope, usage = reading.scope, reading.model.usage
    candidates = filter(None, (around, *calls, _unplaced.get(usage.tokens) if usage else None))
    call = next((each for each in candidates if scope not in each.scopes and each.overlaps(reading)), None)
    if call is None:
        return False
    if call.loop is None:
        call.place_in(span.trace, loop)
    if not reading.model.has_failed:  # a retry has a span of its own
        call.scopes += (scope,)
    span.contains |= duplicates.MODEL | duplicates.USAGE
    return True


def _are_nested(first: LoopRef, second: LoopRef) -> bool:
    pairs = (first, second), (second, first)
    return any(each.address == outer.address for inner, outer in pairs for each in inner.outwards())
