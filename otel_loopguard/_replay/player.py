"""Plays recorded spans through the tracker that live spans go through, and notes what it says."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence

from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan

from .. import _names as names
from .._engine.decision import Action
from .._engine.policy import Policy
from .._faults import Notices
from .._recordings.loading import PROGRESS_EVERY, Progress
from .._recordings.ordering import in_time_order
from .._recordings.span import RecordedSpan
from .._recordings.trees import PlaceholderSpan
from .._registry.events import (
    BlindSpotFound,
    Decided,
    Event,
    FaultContained,
    IterationEnded,
    LoopEnded,
    LoopStarted,
    StepEnded,
    UsageAdded,
)
from .._registry.memory import Registry
from .._registry.records import Loop
from .._sources.tracker import Tracker
from .results import Replay, ReplayedLoop, ReplayedTrace, Stretch, Tally, TimelineEvent


def replay(spans: Sequence[RecordedSpan], policy: Policy, progress: Progress) -> Replay:
    """Raises `TooLargeError` for spans that are nested too deeply."""
    moments = in_time_order(span for span in spans if not is_decision_span(span))
    player = _Player(policy)
    for index, (is_end, span) in enumerate(moments, 1):
        player.play(span, is_end=is_end)
        if index % (2 * PROGRESS_EVERY) == 0:
            progress(f"Replaying: {index // 2:,} of {len(moments) // 2:,} spans")
    return player.finish()


def is_decision_span(span: RecordedSpan) -> bool:
    """One that a live guard added to the trace."""
    return span.name == names.DECISION_SPAN and names.ACTION in (span.attributes or ())


class _UnloggedWarnings(Notices):
    """Blind spots are in the result, for the caller to show."""

    def warn(self, message: str) -> None:
        pass


class _Player:
    def __init__(self, policy: Policy) -> None:
        # The recording is in memory and bounded, so nothing need be evicted.
        self._tracker = Tracker(policy, Registry(sys.maxsize, math.inf), self._listen)
        self._tracker.notices = _UnloggedWarnings()
        self._context = Context()
        self._traces: dict[int, ReplayedTrace] = {}
        self._loops: dict[Loop, ReplayedLoop] = {}
        self._latest: dict[Loop, Stretch] = {}
        self._steps_before: dict[int, int] = {}
        self._warnings: dict[str, None] = {}
        self._after_stop = Tally()
        self._trace = ReplayedTrace(0)

    def play(self, span: RecordedSpan, *, is_end: bool) -> None:
        if span.trace_id not in self._traces:
            self._traces[span.trace_id] = ReplayedTrace(span.trace_id)
        self._trace = self._traces[span.trace_id]
        if is_end:
            self._tracker.end(span)
        else:
            self._tracker.start(span, self._context)

    def finish(self) -> Replay:
        for loop, replayed in self._loops.items():
            replayed.decision = self._latest[loop].decision = loop.decision()
            if loop.assembler is not None:
                # The last step of a loop that never ended, for the timeline. The verdict is taken already.
                last_step: list[StepEnded] = []
                loop.assembler.close(last_step)
                for event in last_step:
                    self._add_to_timeline(self._latest[loop], event)
            for timeline in (replayed.timeline, *(each.timeline for each in replayed.stretches.values())):
                timeline.sort(key=self._place)
        loops = sorted(self._loops.values(), key=_start_order)
        for replayed in loops:
            for trace_id, stretch in replayed.stretches.items():
                self._traces[trace_id].stretches.append(stretch)
        return Replay(list(self._traces.values()), loops, self._after_stop, list(self._warnings))

    def _listen(self, events: Sequence[Event], span: ReadableSpan | None) -> None:
        for event in events:
            if isinstance(event, BlindSpotFound):
                self._warnings[event.message] = None
            if not isinstance(event, FaultContained) and event.loop is not None:
                self._note(self._stretch(event.loop), event, span)

    def _note(self, stretch: Stretch, event: Event, span: ReadableSpan | None) -> None:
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
            replayed.ending, replayed.ended_ns = "open", None
        elif isinstance(event, LoopEnded):
            replayed.ended_ns = event.time_ns
            replayed.ending = (
                "unknown" if isinstance(span, PlaceholderSpan) or event.ending == "abandoned" else event.ending
            )

    def _stretch(self, loop: Loop) -> Stretch:
        replayed = self._loops.get(loop) or self._loops.setdefault(loop, ReplayedLoop(loop))
        stretch = replayed.stretches.get(self._trace.trace_id)
        if stretch is None:
            stretch = replayed.stretches[self._trace.trace_id] = Stretch(replayed, replayed.decision)
        if loop.kind == "joined":
            stretch.decision = loop.decision()  # it may go on in another trace
        self._latest[loop] = stretch
        return stretch

    def _count(self, event: IterationEnded | UsageAdded) -> None:
        self._trace.totals.count(event)
        is_after_stop = False
        for loop in reversed(enclosing(event.loop)):
            replayed = self._loops.get(loop)
            is_after_stop |= replayed is not None and replayed.stop is not None
            # As in a loop's totals, usage rolls up and iterations do not.
            if replayed and is_after_stop and (loop is event.loop or isinstance(event, UsageAdded)):
                replayed.after_stop.count(event)
                self._stretch(loop).after_stop.count(event)
        if is_after_stop:
            self._after_stop.count(event)

    def _add_to_timeline(self, stretch: Stretch, event: TimelineEvent) -> None:
        stretch.timeline.append(event)
        stretch.owner.timeline.append(event)
        self._steps_before[id(event)] = event.loop.guard.own_steps

    def _place(self, event: TimelineEvent) -> tuple[int, bool]:
        """A step is reported when the next one begins, but belongs before the verdicts that it caused."""
        return (event.number, False) if isinstance(event, StepEnded) else (self._steps_before[id(event)], True)


def enclosing(loop: Loop) -> list[Loop]:
    """The loop and those around it, innermost first."""
    chain = [loop]
    while chain[-1].outer is not None:
        chain.append(chain[-1].outer)
    return chain


def _start_order(replayed: ReplayedLoop) -> tuple[int, int]:
    return replayed.loop.guard.started_ns, len(enclosing(replayed.loop))
