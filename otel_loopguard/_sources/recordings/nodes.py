"""A recorded span, with what must be known to put it in order."""

from __future__ import annotations

from contextlib import suppress

from ..._core import names
from ..._core.policy import Policy
from ..spans.reading import IDENTITY_KEYS, ITERATION_KEYS, NO_MARKS, RELEVANT_KEYS, read_outline
from ..values import to_number
from .span import RecordedSpan

Position = tuple[float, ...]
"""Spans are played in this order: by their ends, their starts, their attempts' numbers, and then as they came."""

_READ_KEYS = RELEVANT_KEYS | IDENTITY_KEYS | {names.SUCCESS}
# JavaScript's SDK rounds a start down to the millisecond, so a child can seem to outlast its parent.
_OUTLASTING_NS = 1_000_000


class SpanNode:
    __slots__ = ("is_call", "is_iteration", "is_played", "is_tool", "marks", "parent_id", "position", "span")

    def __init__(self, span: RecordedSpan, policy: Policy, arrival: int, must_be_played: bool) -> None:
        attributes = span.values
        self.span, self.parent_id = span, span.parent_id
        self.is_played = must_be_played or not span.parent_id or span.has_remote_parent or _is_read(span, policy)
        """Any other span is only the way from its children to its parent."""
        self.is_iteration = not ITERATION_KEYS.isdisjoint(attributes)
        kind, self.marks = None, NO_MARKS
        if self.is_played:
            with suppress(Exception):  # the tracker reads it again, and reports the fault
                kind, self.marks = read_outline(span.name, attributes)
        self.is_call = kind not in (None, "agent")
        self.is_tool = self.is_call and kind != "model" and not self.is_iteration
        """Or anything else that joins a step: a retrieval, an embedding."""
        # For the same reason, a quick tool can seem to end before the model call that asked for it.
        end_ns = span.end_ns + (_OUTLASTING_NS if kind == "tool" and _is_rounded(span) else 0)
        attempt = (self.is_iteration and to_number(attributes.get(names.ATTEMPT))) or 0
        self.position: Position = (end_ns, span.start_ns, attempt, arrival, 0)

    @property
    def is_work(self) -> bool:
        return self.is_iteration or self.is_call

    @property
    def holds_a_loop(self) -> bool:
        """Such a span is played after all its descendants. An iteration or a call is always played at its own end."""
        span = self.span
        return not self.is_work and (self.marks is not NO_MARKS or not span.parent_id or span.has_remote_parent)

    def is_open_around(self, inner: SpanNode) -> bool:
        """Of a span above `inner`: whether the tracker must have it open when that one ends."""
        return self.is_played and self.position > inner.position and not self.ended_before(inner)

    def ended_before(self, other: SpanNode) -> bool:
        return self.span.end_ns < other.span.start_ns and not self.holds_a_loop

    def wait_for(self, inside: Position) -> bool:
        """Moves after a descendant, if this holds a loop or rounding has put that later. Returns whether it moved."""
        if inside < self.position or not self.is_played:
            return False
        is_rounding = inside[1] <= self.span.end_ns and inside[0] <= self.position[0] + _OUTLASTING_NS
        if is_rounding or self.holds_a_loop:
            self.position = (*inside[:-1], inside[-1] + 1)
            return True
        return False


def latest_start(start_ns: float) -> float:
    """When a span may really have begun, if its start was rounded."""
    return start_ns if start_ns % _OUTLASTING_NS else start_ns + _OUTLASTING_NS


def _is_read(span: RecordedSpan, policy: Policy) -> bool:
    if not _READ_KEYS.isdisjoint(span.values) or policy.success_evaluation:
        return True
    return any(quota.per in span.values for quota in policy.quotas)


def _is_rounded(span: RecordedSpan) -> bool:
    """Whether its start is a whole millisecond, and it is so short that the rounding matters."""
    return span.start_ns % _OUTLASTING_NS == 0 and span.end_ns - span.start_ns < _OUTLASTING_NS
