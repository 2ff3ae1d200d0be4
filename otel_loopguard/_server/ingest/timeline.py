"""Plays spans and commands in the order of their positions, and can go back to play them again."""

from __future__ import annotations

from collections.abc import Callable
from operator import itemgetter

from ..._engine.policy import Policy
from ..._loops.events import Event
from ..._recordings.nodes import FIRST, LAST, Position, SpanNode, just_after
from ..._recordings.ordering import RecordedTrace
from ..._recordings.player import Player
from .charging import CountingPlayer
from .checkpoints import Checkpoint

_MAX_CHECKPOINTS = 8
_SPANS_BETWEEN_CHECKPOINTS = 12

Command = Callable[[Player], object]
"""It is run again when the spans before it are, so that it finds the loops as they then are."""


class Timeline:
    def __init__(self, policy: Policy) -> None:
        self.traces: dict[int, RecordedTrace] = {}
        self.commands: list[tuple[Position, Command]] = []
        self.player = CountingPlayer(policy)
        self._policy = policy
        self._played_to = FIRST
        self._base: Checkpoint[CountingPlayer] | None = None
        """Once spans have been let go: the earliest point to go back to."""
        self._checkpoints: list[Checkpoint[CountingPlayer]] = []

    @property
    def earliest_ns(self) -> float:
        return self._base.position[0] if self._base else 0

    @property
    def next_position(self) -> Position:
        return max(just_after(self._played_to or (0,)), (self.earliest_ns,))

    def has_played(self, position: Position) -> bool:
        return self._played_to != FIRST and max(position, (self.earliest_ns,)) <= self._played_to

    def play_from(self, position: Position) -> list[Event]:
        position = max(position, (self.earliest_ns,))
        self._go_back_to(position)
        return self._play(position, LAST)[0]

    def let_go(self, before_ns: float, change: Callable[[], object]) -> None:
        """Make that time the earliest to go back to. `change` is called while the player stands there."""
        position = (before_ns,)
        self._go_back_to(position)
        change()
        self.player.take_events()
        self._base, self._checkpoints = Checkpoint(position, self._played_to, self.player), []
        self.commands = [each for each in self.commands if each[0] >= position]
        self._play(position, LAST)

    def _go_back_to(self, position: Position) -> None:
        if not self.has_played(position):
            return
        self._checkpoints = [each for each in self._checkpoints if each.position <= position]
        latest = self._checkpoints[-1] if self._checkpoints else self._base
        self.player = latest.restore() if latest else CountingPlayer(self._policy)
        self._played_to = latest.played_to if latest else FIRST
        if self._play(latest.position if latest else FIRST, position)[1] >= _SPANS_BETWEEN_CHECKPOINTS:
            self._checkpoints.append(Checkpoint(position, self._played_to, self.player))
        if len(self._checkpoints) > _MAX_CHECKPOINTS:
            del self._checkpoints[1:-2:2]

    def _play(self, since: Position, until: Position) -> tuple[list[Event], int]:
        """Returns the events, and how many spans and commands there were."""
        moves: list[tuple[Position, SpanNode | Command]] = [each for each in self.commands if since <= each[0] < until]
        for trace in self.traces.values():
            moves += [(node.position, node) for node in trace.in_order(since) if node.position < until]
        for position, move in sorted(moves, key=itemgetter(0)):
            if isinstance(move, SpanNode):
                self.player.play(self.traces[move.span.trace_id], move)
            else:
                move(self.player)
            self._played_to = position
        return self.player.take_events(), len(moves)
