"""The runs in journals."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from ...._core.convergence import Score
from ...._journal.format import Record
from ...._journal.merging import Merger
from ...._journal.reader import Reader
from .runs import RecordedRun


def runs_in_journals(journals: Merger) -> tuple[list[RecordedRun], int]:
    """The runs, and how many more were left out because some of their iterations are missing.

    The index will not do here: it sums up each loop, and one loop is many runs if it was reset.
    """
    builder = _RunBuilder()
    for record in map(Reader().parse, journals.lines()):
        if record and record.event in ("loop_start", "iteration", "decision", "loop_end"):
            builder.follow(record)
    scored = [each for each in builder.followed if any(each.run.scores)]
    return [builder.finish(each) for each in scored if each.is_whole], sum(not each.is_whole for each in scored)


@dataclass(slots=True)
class _Followed:
    run: RecordedRun
    around: tuple[str | None, ...]
    """The ids of the loop that it is in, and of its trace."""
    is_whole: bool = True
    latest_number: int = 0
    ended_us: int | None = None
    has_end: bool = False


class _RunBuilder:
    def __init__(self) -> None:
        self.followed: list[_Followed] = []
        self._latest: dict[str, _Followed] = {}
        self._outer_ids: dict[str, str | None] = {}
        self._joined_ids: set[str] = set()
        self._stops_us: dict[str, list[int]] = defaultdict(list)

    def follow(self, record: Record) -> None:
        time_us, followed = round(record.time * 1e6), self._latest.get(record.loop_id)
        self._outer_ids[record.loop_id] = record.parent_id
        if record.event == "iteration":
            self._add_iteration(followed, record, time_us)
        elif record.event == "loop_start" and record.pattern == "joined":
            self._joined_ids.add(record.loop_id)
        elif record.event == "decision" and record.action == "stop" and record.enforced:
            self._stops_us[record.loop_id].append(time_us)
        elif record.event == "loop_end" and followed is not None:
            followed.ended_us, followed.has_end = time_us, record.status != "abandoned"
            if record.action == "stop" and record.enforced and record.loop_id not in self._stops_us:
                self._stops_us[record.loop_id].append(time_us)

    def finish(self, followed: _Followed) -> RecordedRun:
        run, ids = followed.run, set()
        for loop_id in (run.loop_id, *followed.around):
            while loop_id is not None and loop_id not in ids:
                ids.add(loop_id)
                loop_id = self._outer_ids.get(loop_id)
        stops_us = [time_us for each in ids for time_us in self._stops_us.get(each, ())]
        # A loop that is joined by its id has no span, and so no end, of its own.
        has_end = followed.has_end or run.loop_id in self._joined_ids
        run.is_cut_short = not has_end or run.was_ended_by(stops_us, followed.ended_us)
        return run

    def _add_iteration(self, followed: _Followed | None, record: Record, time_us: int) -> None:
        number = record.number or (followed.latest_number + 1 if followed else 1)
        # The count starts again after a reset, and when an id is used again.
        if followed is None or number <= followed.latest_number:
            followed = _Followed(RecordedRun(record.loop_id, record.loop_name), (record.parent_id, record.trace_id))
            self._latest[record.loop_id] = followed
            self.followed.append(followed)
        followed.is_whole &= number == followed.latest_number + 1
        followed.latest_number, followed.ended_us, followed.has_end = number, None, False
        score = None if record.value is None else Score(record.value, record.higher_is_better, record.target)
        followed.run.add(score, time_us)
