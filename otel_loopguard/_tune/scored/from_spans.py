"""The runs in a replay, and which of them a live guard cut short."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ... import _names as names
from ..._loops.events import IterationEnded
from ..._recordings.span import ROUNDING_NS, RecordedSpan
from ..._replay.results import ReplayedLoop
from .runs import RecordedRun


def runs_in(loops: Sequence[ReplayedLoop], spans: Sequence[RecordedSpan]) -> Iterator[RecordedRun]:
    live = _LiveVerdicts(spans)
    for replayed in loops:
        loop = replayed.loop
        run = RecordedRun(loop.id, loop.name)
        for event in replayed.timeline:
            if isinstance(event, IterationEnded):
                run.add(event.score, event.time_ns // 1000)
        if not run.scores or (replayed.ending == "unknown" and loop.kind == "named"):  # its name is lost
            continue
        # The trace's id is listed too, because a person's brake stops all of a trace's loops.
        ids = {*(each.id for each in loop.outwards()), f"{loop.trace_id:032x}"}
        stops_us = [time_us for loop_id in ids for time_us in live.stops_us(loop_id)]
        run.is_cut_short = (
            replayed.ending == "unknown"
            or run.was_ended_by(stops_us, replayed.ended_ns and (replayed.ended_ns + ROUNDING_NS) // 1000)
            or (loop.id not in live.judged and _ends_where_it_is_stopped(replayed))
        )
        yield run


def _ends_where_it_is_stopped(replayed: ReplayedLoop) -> bool:
    """The only sign of a guard that writes nothing on the spans, such as `loopguard serve`."""
    return replayed.stop is not None and replayed.stop.decision.enforced and not replayed.after_stop.iterations


class _LiveVerdicts:
    """What a guard wrote on the spans while they were made."""

    def __init__(self, spans: Sequence[RecordedSpan]) -> None:
        self.judged: set[str] = set()
        self._when_made: dict[str, list[int]] = defaultdict(list)
        self._when_ended: dict[str, list[int]] = defaultdict(list)
        for span in spans:
            self._note(span.attributes, span.end_ns, self._when_made if span.is_decision else self._when_ended)
            for event in span.events:
                if event.name == names.DECISION_EVENT:
                    self._note(event.attributes, event.timestamp, self._when_made)

    def stops_us(self, loop_id: str) -> list[int]:
        """Enforced ones. Without its event or span, a stop is known only from the loop's span, and so at its end."""
        return self._when_made.get(loop_id) or self._when_ended.get(loop_id, [])

    def _note(self, attributes: Mapping[str, Any] | None, time_ns: int, stops: dict[str, list[int]]) -> None:
        if attributes and isinstance(loop_id := attributes.get(names.LOOP_ID), str):
            self.judged.add(loop_id)
            if attributes.get(names.ACTION) == "stop" and attributes.get(names.MODE) == "enforce":
                stops[loop_id].append(time_ns // 1000)
