"""Stands between the tracker and the guard, so that a span which is sent again counts once."""

from collections.abc import Sequence

from ..._core.loops.adoption import SpanReceived
from ..._core.loops.arrivals import FINGERPRINT_BYTES
from ..._core.loops.events import Event, UsageAdded
from ..._core.loops.facts import Fact
from ..._core.loops.reference import LoopRef
from ..._guard.core import GuardCore
from ..._sources.recordings.nodes import SpanNode
from ..._sources.recordings.player import Player
from ..._sources.recordings.span import RecordedSpan

_ODD_MULTIPLIER = 0x9E3779B97F4A7C15


class SpanRecorder:
    """A `Recorder`, for one thread at a time."""

    def __init__(self, guard: GuardCore) -> None:
        self.guard = guard
        self.policy, self.store, self.publish = guard.policy, guard.store, guard.publish
        self.has_journal = True
        self.facts: list[Fact] = []
        """Those of the span that is being played."""
        self.usage: list[UsageAdded] = []
        """That of the trace's spans in this export, if there are quotas."""
        self._unmarked: RecordedSpan | None = None

    def play(self, player: Player, node: SpanNode) -> None:
        self.facts, self._unmarked = [], node.span
        player.play(node)
        # A span that only repeats its children makes no fact. Mark it anyway, or it would count if resent alone.
        if self._unmarked is not None and (tree := self.store.get(node.span.trace_id)):
            self.guard.record([_received(node.span, tree.root.ref)])
        self._unmarked = None

    def record(self, facts: Sequence[Fact]) -> None:
        span = self._unmarked
        if span is not None and facts[0].span_id == span.span_id and facts[0].time_ns == span.end_ns:
            self._unmarked, facts = None, [_received(span, facts[0].loop), *facts]
        self.facts += facts
        self.guard.record(facts, self._note_usage if self.policy.quotas else None)

    def _note_usage(self, events: Sequence[Event]) -> None:
        self.usage += [event for event in events if type(event) is UsageAdded]


def fingerprint_of(span: RecordedSpan) -> bytes:
    """The multiplier spreads ids that count up, whose bytes could otherwise match across two fingerprints."""
    mixed = (span.span_id * _ODD_MULTIPLIER ^ span.trace_id) * _ODD_MULTIPLIER
    return (mixed % (1 << 8 * FINGERPRINT_BYTES)).to_bytes(FINGERPRINT_BYTES, "big")


def _received(span: RecordedSpan, loop: LoopRef) -> SpanReceived:
    return SpanReceived(loop, span.end_ns, span.span_id, fingerprint=fingerprint_of(span))
