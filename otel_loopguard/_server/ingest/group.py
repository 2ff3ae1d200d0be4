"""The traces that are judged together, and the spans that are kept so that their verdicts can be corrected."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Sequence
from itertools import islice
from operator import itemgetter
from time import time_ns

from ..._engine.decision import Decision
from ..._engine.policy import Policy
from ..._loops.events import Event
from ..._loops.facts import Fact
from ..._loops.reference import Key
from ..._recordings.nodes import FIRST, LAST, Position, SpanNode, just_after
from ..._recordings.ordering import RecordedTrace, check_depth
from ..._recordings.player import Player
from ..._recordings.span import ROUNDING_NS, RecordedSpan
from ..._sources.control import Control
from .checkpoints import Checkpoint
from .deduplicator import EventDeduplicator

MAX_KEPT_SPANS = 4000
MAX_KEPT_BYTES = 32 * 2**20
MAX_KEPT_TRACES = 200
_MAX_LOOP_IDS = 1000
_MAX_CHECKPOINTS = 8
_SPANS_BETWEEN_CHECKPOINTS = 12
# What CPython spends besides the text itself.
_SPAN_BYTES, _VALUE_BYTES, _ID_BYTES = 1500, 120, 100

_Move = tuple[Position, RecordedTrace | None, SpanNode | Fact]
"""A span with its trace, or an operator's command."""


class TraceGroup:
    """One trace, or several that share a `loopguard.id`. Hold `lock` to use it.

    A method that changes it returns what the outputs have not yet heard.
    """

    def __init__(self, policy: Policy) -> None:
        self.lock = threading.RLock()
        self.traces: dict[int, RecordedTrace] = {}
        self.loop_ids: dict[str, None] = {}
        self.published = EventDeduplicator()
        self.has_work = False
        self._policy, self._created_ns = policy, time_ns()
        self._player = Player(policy)
        self._played_to = FIRST
        self._base: Checkpoint | None = None
        """Once spans have been let go: the earliest point to go back to."""
        self._checkpoints: list[Checkpoint] = []
        self._commands: dict[object, tuple[Position, Fact]] = {}
        self._gone: dict[tuple[int, int], int] = {}
        """When each of the latest spans that were let go began, to know it if it is sent again."""
        self._span_bytes = 0

    @property
    def keys(self) -> list[Key]:
        return [*self.traces, *self.loop_ids]

    @property
    def holds_spans(self) -> bool:
        return self._span_bytes > 0

    @property
    def size_bytes(self) -> int:
        """An estimate."""
        return self._span_bytes + _ID_BYTES * len(self._gone)

    def is_running(self) -> bool:
        trees = filter(None, map(self._player.store.find, self.keys))
        return any(map(self._player.awaits_spans, self.traces)) or any(tree.root.is_open for tree in trees)

    def decision(self, key: Key) -> Decision:
        control = Control(self._player.tracker)
        decision = control.decision(loop_id=key) if isinstance(key, str) else control.decision(key)
        is_plain_trace = not decision.observed and key in self.traces
        return Decision(observed=True, trace_id=f"{key:032x}") if is_plain_trace else decision

    def add(self, trace_id: int, spans: Sequence[RecordedSpan], others: Iterable[TraceGroup] = ()) -> list[Event]:
        """`others` are groups that these spans join to this one. Raises `TooLargeError`, and then changes nothing."""
        check_depth(spans)
        events, changed = [], [self._absorb(other) for other in others]
        if trace_id in self.traces and any(map(self.traces[trace_id].is_rerun_by, spans)):
            events = self._play_from(min(changed, default=LAST), is_known=True) + self.let_go(also=trace_id)
            changed = []
        events += self._play_from(min([*changed, self._add(trace_id, spans)]), is_known=bool(changed))
        return events + self._keep_within_bounds()

    def command(self, command: Fact, name: object) -> list[Event]:
        """It counts once for its `name`. Senders have other clocks, so it goes after the spans that have come."""
        is_older = command.time_ns < self._created_ns
        return self._play_from(self._place(command, name, (0,) if is_older else just_after(self._played_to or (0,))))

    def let_go(self, before_ns: float | None = None, also: int | None = None) -> list[Event]:
        """Forget the spans that ended before a time, or else all. Verdicts stay, but for trace `also`."""
        ends = (node.position[0] for trace in self.traces.values() for node in trace.nodes.values())
        position = (before_ns or max((*ends, *self._played_to[:1]), default=0) + 1,)
        self._go_back_to(position)
        for trace in self.traces.values():
            gone = trace.let_go(position[0])
            self._gone |= {(trace.id, span.span_id): span.start_ns + ROUNDING_NS for span in gone}
        self._gone = dict(islice(self._gone.items(), max(0, len(self._gone) - 2 * MAX_KEPT_SPANS), None))
        self._span_bytes = sum(_size_of(node.span) for trace in self.traces.values() for node in trace.nodes.values())
        dropped: set[Key] = {*self._surplus_keys(), *([also] if also else [])}
        events = self.published.abandon(dropped, self._player.store.find)
        for key in dropped:
            self._player.drop(key)
        self.traces = {key: trace for key, trace in self.traces.items() if key not in dropped}
        self.loop_ids = {key: None for key in self.loop_ids if key not in dropped}
        self._base, self._checkpoints = Checkpoint(position, self._played_to, self._player), []
        self._play(self._moves(position))
        self._player.take_events()
        self.published.let_go(position[0])
        return events

    def abandon(self) -> list[Event]:
        return self.published.abandon(set(self.keys), self._player.store.find)

    def _add(self, trace_id: int, spans: Sequence[RecordedSpan]) -> Position:
        if self._gone:
            spans = [span for span in spans if span.start_ns > self._gone.get((trace_id, span.span_id), 0)]
        if trace_id not in self.traces:
            if not spans:
                return LAST
            self.traces[trace_id] = RecordedTrace(trace_id, self._base.position[0] if self._base else 0)
        trace = self.traces[trace_id]
        self._span_bytes += sum(_size_of(span) for span in spans if span.span_id not in trace.nodes)
        return trace.add(spans)

    def _absorb(self, other: TraceGroup) -> Position:
        self.published.absorb(other.published)
        self.loop_ids |= other.loop_ids
        self._gone |= other._gone
        changed = [self._place(command, name, at) for name, (at, command) in other._commands.items()]
        for trace in other.traces.values():
            changed.append(self._add(trace.id, [node.span for node in trace.nodes.values()]))
            self.traces[trace.id].has_lost_children = other._base is not None
        return min(changed, default=LAST)

    def _place(self, command: Fact, name: object, position: Position) -> Position:
        if name in self._commands:
            return LAST
        self._commands[name] = max(position, self._base.position if self._base else FIRST), command
        return self._commands[name][0]

    def _keep_within_bounds(self) -> list[Event]:
        kept = [trace for trace in self.traces.values() if trace.nodes]
        spans = sum(len(trace.nodes) for trace in kept)
        if spans <= MAX_KEPT_SPANS and self._span_bytes <= MAX_KEPT_BYTES and len(kept) <= MAX_KEPT_TRACES // 2:
            return []
        ends = sorted(node.position[0] for trace in kept for node in trace.nodes.values())
        return self.let_go(ends[-min(spans, MAX_KEPT_SPANS) // 2] + 1)

    def _surplus_keys(self) -> list[Key]:
        """A loop with an id can go on for ever, so its oldest traces make room."""
        spent = [trace.id for trace in self.traces.values() if not trace.nodes]
        spent.sort(key=self._player.awaits_spans)
        return [*spent[: -MAX_KEPT_TRACES // 2], *list(self.loop_ids)[:-_MAX_LOOP_IDS]]

    def _play_from(self, position: Position, *, is_known: bool = False) -> list[Event]:
        """`is_known` says that the outputs have heard of some of these spans, from another group."""
        if position == LAST:
            return []
        position = max(position, self._base.position) if self._base else position
        is_known |= position <= self._played_to != FIRST
        self._go_back_to(position)
        self._play(self._moves(position))
        events = self._player.take_events()
        self.has_work |= bool(events)
        if is_known:
            return self.published.correct(events, self._player.store.find)
        return self.published.add(events)

    def _go_back_to(self, position: Position) -> None:
        if position > self._played_to:
            return
        self._checkpoints = [each for each in self._checkpoints if each.position <= position]
        latest = self._checkpoints[-1] if self._checkpoints else self._base
        self._player = latest.restore() if latest else Player(self._policy)
        self._played_to = latest.played_to if latest else FIRST
        unchanged = self._moves(latest.position if latest else FIRST, position)
        self._play(unchanged)
        self._player.take_events()
        if len(unchanged) >= _SPANS_BETWEEN_CHECKPOINTS:
            self._checkpoints.append(Checkpoint(position, self._played_to, self._player))
        if len(self._checkpoints) > _MAX_CHECKPOINTS:
            del self._checkpoints[1:-2:2]

    def _moves(self, since: Position, until: Position = LAST) -> list[_Move]:
        moves: list[_Move] = [(at, None, command) for at, command in self._commands.values() if since <= at < until]
        for trace in self.traces.values():
            moves += [(node.position, trace, node) for node in trace.in_order(since) if node.position < until]
        return sorted(moves, key=itemgetter(0))

    def _play(self, moves: Iterable[_Move]) -> None:
        for position, trace, move in moves:
            if isinstance(move, Fact):
                self._player.command(move)
            elif trace is not None:
                self._player.play(trace, move)
            self._played_to = position


def _size_of(span: RecordedSpan) -> int:
    values = [*span.values.values(), *(value for event in span.events for value in (event.attributes or {}).values())]
    return _SPAN_BYTES + len(span.name) + len(span.status.description or "") + sum(map(_size_of_value, values))


def _size_of_value(value: object) -> int:
    if isinstance(value, str | bytes):
        return _VALUE_BYTES + len(value)
    if isinstance(value, dict):
        value = (*value, *value.values())
    return _VALUE_BYTES + (sum(map(_size_of_value, value)) if isinstance(value, tuple) else 0)
