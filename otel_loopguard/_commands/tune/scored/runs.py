"""One recorded run of a scored loop, whether it came from spans or from a journal."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from ...._core.convergence import Score
from ..live_verdicts import STOP_DELAY


@dataclass(slots=True)
class RecordedRun:
    loop_id: str
    name: str | None
    scores: list[Score | None] = field(default_factory=list)
    """One for each iteration."""
    times_us: list[int] = field(default_factory=list)
    """When each iteration ended."""
    is_cut_short: bool = False
    """A guard ended it, or its end was not recorded. What would have come next is unknown."""

    def add(self, score: Score | None, time_us: int) -> None:
        self.scores.append(score)
        self.times_us.append(time_us)

    def was_ended_by(self, stops_us: Iterable[int], ended_us: int | None) -> bool:
        """Whether one of these enforced stops ended it, as opposed to going unheeded or coming afterwards."""
        earliest = self.times_us[-1 - STOP_DELAY] if len(self.times_us) > STOP_DELAY else 0
        return any(earliest <= stop and (ended_us is None or stop <= ended_us) for stop in stops_us)


def distinct(runs: Iterable[RecordedRun]) -> list[RecordedRun]:
    """The runs that have a score. One that is in both a journal and a trace counts once."""
    kept: dict[object, RecordedRun] = {}
    for run in runs:
        if any(run.scores):
            values = tuple(score and score.value for score in run.scores)
            first = kept.setdefault((run.loop_id, run.times_us[0] // 1000, values), run)
            first.is_cut_short |= run.is_cut_short
    return list(kept.values())
