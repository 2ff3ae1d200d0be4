"""Replays a recording. Only the traces that are open at one moment are in memory."""

import heapq
import math
import sys
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import count

from ..._core.loops.events import Decided, Event, JudgeCalled, Listener, LoopEnded
from ..._core.loops.quotas import charge_quotas
from ..._core.loops.reference import Key
from ..._core.policy import Policy
from ..._core.steps import Usage
from ..._guard.core import GuardCore
from ..._guard.judge.asker import Asking
from ..._outputs.publisher import Publisher
from ..._sources.recordings.nodes import Position
from ..._sources.recordings.ordering import RecordedTrace
from ..._sources.recordings.player import Player
from ..._sources.recordings.recording import PROGRESS_EVERY, Recording
from ..._sources.recordings.span import RecordedSpan
from ..._sources.spans.tracker import Tracker
from ..._sources.transcripts.facts import facts_of, loop_of, policies_by_agent
from ..._sources.transcripts.turns import Turn
from ..._stores.memory import MemoryStore
from ..._stores.memory_quotas import MemoryQuotas
from ..._system.faults import Problems
from .collector import Collector
from .results import ReplayedTrace

_MAX_PAUSED = 1000

_Waiting = list[tuple[Position, int, ReplayedTrace, Iterator[Position]]]
"""A heap of the open traces, by the position of each one's next span."""


class Replay:
    """Iterate over it once. Each trace comes when its last span has been played."""

    def __init__(
        self, recording: Recording, policy: Policy, listen: Listener | None = None, *, asking: Asking = "in_turn"
    ) -> None:
        policy, publisher = _observing(policy), Publisher(Problems(), logs_blind_spots=False)
        self._recording = recording
        self._store = MemoryStore(sys.maxsize, math.inf)
        self._guard = GuardCore(policy, self._store, publisher.publish, asking=asking)
        self._guard.has_journal = True
        self._tracker = Tracker(self._guard)
        self._collector = Collector(self._store.get)
        publisher.add_listener("replay", self._collect)
        if listen is not None:
            publisher.add_listener("replay", listen)
        quotas = MemoryQuotas(lambda component, message: self._collector.warn(message))
        publisher.charge = partial(charge_quotas, quotas, self._guard)
        self._numbers = count()
        self._policies = policies_by_agent(policy)
        self._paused: deque[Key] = deque()
        self._traces_left: dict[str, int] = {}
        """For each `loopguard.id`."""
        self.after_stop = self._collector.after_stop
        """Over all loops, with each call counted once."""
        self.warnings = self._collector.warnings
        self.judge_calls: list[Usage] = []

    def __iter__(self) -> Iterator[ReplayedTrace]:
        """Raises `TooLargeError` for spans that are nested too deeply."""
        waiting: _Waiting = []
        played = 0
        for spans in self._recording.traces():
            yield from self._play_until(waiting, min(span.start_ns for span in spans))
            trace = ReplayedTrace(spans[0].trace_id, next(self._numbers), spans)
            heapq.heappush(waiting, ((0,), trace.number, trace, self._play(spans)))
            before, played = played, played + len(spans)
            if played // PROGRESS_EVERY > before // PROGRESS_EVERY:
                self._recording.progress(f"Replaying: {played:,} of {self._recording.span_count:,} spans")
        yield from self._play_until(waiting, math.inf)
        yield from map(self.play_turn, self._recording.transcripts)

    def play_turn(self, turn: Turn) -> ReplayedTrace:
        loop = loop_of(turn, self._policies[turn.agent])
        trace = self._collector.trace = ReplayedTrace(loop.trace_id, next(self._numbers), [])
        for facts in facts_of(turn, loop, for_journal=True):
            self._guard.record(facts)
        self._finish(loop.key)
        return trace

    def _play_until(self, waiting: _Waiting, time_ns: float) -> Iterator[ReplayedTrace]:
        while waiting and waiting[0][0][0] < time_ns:
            _, number, trace, playing = heapq.heappop(waiting)
            self._collector.trace = trace
            if position := next(playing, None):
                heapq.heappush(waiting, (position, number, trace, playing))
            else:
                yield trace

    def _play(self, spans: list[RecordedSpan]) -> Iterator[Position]:
        """Plays one trace. It gives each span's position first, so that other traces can catch up."""
        # A trace of decisions alone is played as it is, which gives no loop.
        runs, loop_ids = _split_runs([span for span in spans if not span.is_decision] or spans), set()
        for run in runs:
            player = Player(self._tracker, RecordedTrace(run, self._guard.policy))
            for node in player.trace.in_order():
                yield node.position
                player.play(node)
                loop_ids.add(node.marks.loop_id)
            player.abandon()
            self._finish(player.trace.id, may_pause=run is runs[-1])
        for loop_id in sorted(filter(None, loop_ids)):
            left = (self._traces_left.pop(loop_id, None) or self._recording.count_traces_in(loop_id)) - 1
            if left > 0:
                self._traces_left[loop_id] = left
            else:
                self._finish(loop_id)

    def _finish(self, key: Key, *, may_pause: bool = False) -> None:
        store = self._store
        loops = list(tree.loops.values()) if may_pause and (tree := store.get(key)) else []
        # A turn that paused for a person goes on in a later trace of its conversation, which wants its history.
        is_paused = any(loop.assembler and loop.identity.conversation_id for loop in loops)
        with self._collector.finishing(key):
            if is_paused and not any(loop.is_open for loop in loops):
                self._paused.append(key)
            else:
                store.forget(key)
        if len(self._paused) > _MAX_PAUSED:
            store.forget(self._paused.popleft())

    def _collect(self, event: Event) -> None:
        self._collector.listen(
            self._guard.with_judges_words(event) if isinstance(event, Decided | LoopEnded) else event
        )
        if isinstance(event, JudgeCalled):
            self.judge_calls.append(event.usage or Usage())


def _observing(policy: Policy) -> Policy:
    """A recording goes on after a stop, as an observed loop does."""
    loops = {name: replace(each, mode="observe") for name, each in policy.loops.items()}
    return replace(policy, mode="observe", loops=loops)


def _split_runs(spans: list[RecordedSpan]) -> list[list[RecordedSpan]]:
    """A seeded random generator gives each run of a program the same ids."""
    runs: list[list[RecordedSpan]] = [[]]
    known: dict[int, RecordedSpan] = {}
    for span in sorted(spans, key=lambda span: span.start_ns):
        if span.is_rerun_of(known.setdefault(span.span_id, span)):
            runs.append([])
            known = {span.span_id: span}
        runs[-1].append(span)
    return runs
