"""Gathers a replay's events into its results."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..._core.decision import Action
from ..._core.loops.answers import FindTree, find_loop
from ..._core.loops.events import (
    BlindSpotFound,
    Decided,
    Event,
    FaultContained,
    IterationEnded,
    LoopEnded,
    LoopStarted,
    OutcomeReported,
    StepEnded,
    TotalsChanged,
    UsageAdded,
)
from ..._core.loops.reference import Key, LoopRef
from .results import Counts, ReplayedLoop, ReplayedTrace, Stretch, TimelineEvent

_MAX_WARNINGS = 100


class Collector:
    def __init__(self, find: FindTree) -> None:
        self.trace = ReplayedTrace(0, 0, [])
        """The one that is being played."""
        self.after_stop = Counts()
        self.warnings: dict[str, None] = {}
        self._find = find
        self._loops: dict[Key, dict[str, ReplayedLoop]] = {}
        self._is_finishing = False

    def warn(self, message: str) -> None:
        if len(self.warnings) < _MAX_WARNINGS:
            self.warnings[message] = None

    def listen(self, event: Event) -> None:
        if isinstance(event, BlindSpotFound):
            self.warn(event.message)
        if isinstance(event, FaultContained | OutcomeReported | TotalsChanged) or event.loop is None:
            return
        if self._is_finishing and not isinstance(event, StepEnded):
            return
        stretch = self._stretch(event.loop)
        replayed = stretch.owner
        if isinstance(event, IterationEnded | UsageAdded):
            self._count(event)
        if isinstance(event, IterationEnded | StepEnded | Decided):
            self._add_to_timeline(stretch, event)
        if isinstance(event, Decided) and event.decision.action is Action.STOP:
            replayed.stop = replayed.stop or event
        elif isinstance(event, BlindSpotFound):
            replayed.warnings.append(event.message)
        elif isinstance(event, LoopStarted):
            replayed.ending = "open"
        elif isinstance(event, LoopEnded):
            replayed.ending = "unknown" if event.ending == "abandoned" else event.ending
            replayed.decision = stretch.decision = event.decision
            if event.was_only_work:
                self.trace.stretches.remove(stretch)
                del self._loops[event.loop.key][event.loop.id]

    @contextmanager
    def finishing(self, key: Key) -> Iterator[None]:
        """Take a tree's last verdicts. Drop the tree inside this, to hear of the last step of a loop that is open."""
        loops = list(self._loops.get(key, {}).values())
        for replayed in loops:
            if loop := find_loop(self._find, replayed.loop):
                replayed.decision = self._stretch(loop.ref).decision = loop.announced_decision()
        self._is_finishing = True
        yield
        self._is_finishing = False
        for replayed in loops:
            replayed.outer = replayed.outer or self._started_outer(replayed.loop)
        self._loops.pop(key, None)
        self.trace.finished += loops

    def _stretch(self, ref: LoopRef) -> Stretch:
        loops = self._loops.setdefault(ref.key, {})
        replayed = loops.get(ref.id) or loops.setdefault(ref.id, ReplayedLoop(ref))
        stretch = replayed.stretches.get(self.trace.trace_id)
        if stretch is None:
            stretch = replayed.stretches[self.trace.trace_id] = Stretch(replayed, replayed.decision)
            self.trace.stretches.append(stretch)
            replayed.outer = self._started_outer(ref)
        if loop := find_loop(self._find, ref):
            replayed.loop, replayed.started_ns = loop.ref, loop.state.started_ns
            if ref.kind == "joined" and not self._is_finishing:
                stretch.decision = replayed.decision = loop.announced_decision()  # it may go on in another trace
        return stretch

    def _replayed(self, ref: LoopRef) -> ReplayedLoop | None:
        return self._loops.get(ref.key, {}).get(ref.id)

    def _started_outer(self, ref: LoopRef) -> LoopRef | None:
        """A trace is a loop only once something belongs to it."""
        return next((each for each in list(ref.outwards())[1:] if each.kind != "trace" or self._replayed(each)), None)

    def _count(self, event: IterationEnded | UsageAdded) -> None:
        self.trace.totals.count(event)
        if event.after_stop_of is None:
            return
        self.after_stop.count(event)
        # As in a loop's totals, usage rolls up and iterations do not.
        for ref in event.loop.outwards() if isinstance(event, UsageAdded) else [event.loop]:
            if replayed := self._replayed(ref):
                replayed.after_stop.count(event)
                self._stretch(ref).after_stop.count(event)
            if ref.address == event.after_stop_of:
                break

    def _add_to_timeline(self, stretch: Stretch, event: TimelineEvent) -> None:
        """A step is reported when the next one begins, but belongs before the verdicts that it caused."""
        for timeline in (stretch.timeline, stretch.owner.timeline):
            index = len(timeline)
            while isinstance(event, StepEnded) and index and _is_caused_by(timeline[index - 1], event):
                index -= 1
            timeline.insert(index, event)


def _is_caused_by(earlier: TimelineEvent, step: StepEnded) -> bool:
    if isinstance(earlier, Decided):
        return earlier.step >= step.number
    return isinstance(earlier, IterationEnded) and earlier.time_ns >= step.time_ns
