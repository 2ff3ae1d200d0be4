"""What a live guard did to the runs in a recording, which a replay alone cannot show."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..._core import names
from ..._core.loops.reference import LoopRef
from ..._journal.runs import FinishedRun
from ..._sources.recordings.span import RecordedSpan
from ..replay.results import ReplayedTrace

STOP_DELAY = 2
"""A stop that goes by way of an exporter or Redis can reach its loop this many steps or iterations late."""


class LiveVerdicts:
    """What a guard wrote on the spans while they were made."""

    def __init__(self) -> None:
        self.judged: set[str] = set()
        self._when_made: dict[str, list[int]] = defaultdict(list)
        self._when_ended: dict[str, list[int]] = defaultdict(list)

    def add(self, spans: Sequence[RecordedSpan]) -> None:
        for span in spans:
            self._note(span.attributes, span.end_ns, self._when_made if span.is_decision else self._when_ended)
            for event in span.events:
                if event.name == names.DECISION_EVENT:
                    self._note(event.attributes, event.timestamp, self._when_made)

    def stops_us(self, loop: LoopRef) -> list[int]:
        """The enforced ones of the loop, of those around it, and of its trace, which is what a person's brake stops.

        Without its event or span, a stop is known only from the loop's span, and so at its end.
        """
        ids = {*(each.id for each in loop.outwards()), f"{loop.trace_id:032x}"}
        return [time_us for each in ids for time_us in self._when_made.get(each) or self._when_ended.get(each, [])]

    def _note(self, attributes: Mapping[str, Any] | None, time_ns: int, stops: dict[str, list[int]]) -> None:
        if attributes and isinstance(loop_id := attributes.get(names.LOOP_ID), str):
            self.judged.add(loop_id)
            if attributes.get(names.ACTION) == "stop" and attributes.get(names.MODE) == "enforce":
                stops[loop_id].append(time_ns // 1000)


class RecordedStops:
    """Puts back the enforced stops that are lost when a recording is replayed in observe mode."""

    def __init__(self) -> None:
        self._replayed: set[str] = set()
        self._live = LiveVerdicts()
        self._cut_short: set[str] = set()
        self._enforced_names: set[str | None] = set()

    def note(self, trace: ReplayedTrace) -> None:
        self._live.add(trace.spans)
        for loop in (each.loop for each in trace.finished):
            self._replayed.add(loop.id)
            if self._live.stops_us(loop):
                self._cut_short.add(loop.id)
                self._enforced_names.add(loop.name)

    def restore(self, run: FinishedRun) -> FinishedRun:
        """Spans do not say that a run without a stop was enforced, so one stop marks all the runs of its name."""
        if run.loop_id not in self._replayed or run.name not in self._enforced_names:
            return run
        return replace(run, was_enforced=True, was_cut_short=run.loop_id in self._cut_short)
