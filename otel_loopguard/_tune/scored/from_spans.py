"""The runs in a replay, and which of them a live guard cut short."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ..._loops.events import IterationEnded
from ..._recordings.span import ROUNDING_NS, RecordedSpan
from ..._replay.results import ReplayedLoop
from ..live_verdicts import LiveVerdicts
from .runs import RecordedRun


def runs_in(loops: Sequence[ReplayedLoop], spans: Sequence[RecordedSpan]) -> Iterator[RecordedRun]:
    live = LiveVerdicts(spans)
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
