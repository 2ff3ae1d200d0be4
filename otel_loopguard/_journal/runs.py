"""The loops that have ended, each with all its steps, to learn from."""

from collections.abc import Iterator
from dataclasses import dataclass

from .format import Record
from .journal import Journal
from .loop_summary import LoopSummary, RecordedVerdict
from .snapshot import Snapshot

# A stop that goes by way of an exporter or Redis can reach its loop this many steps or iterations late.
_STOP_DELAY = 2
_ROUNDING_SECONDS = 2e-6


@dataclass(frozen=True, slots=True, kw_only=True)
class FinishedRun:
    loop_id: str
    name: str | None
    """The name that a policy knows it by."""
    is_agent: bool
    started: float
    seconds: float
    steps: list[Record]
    """Its own, which are its iterations if it is no agent. Those of the loops inside it are in their runs."""
    has_end: bool
    """A loop that is joined by its id has no span, and so needs no end of its own."""
    is_whole: bool
    """False when steps are missing, or when the guard's count started again part of the way through."""
    tokens: int
    """With the loops inside it; likewise the cost."""
    cost_usd: float | None
    success: bool | None
    """With feedback applied."""
    stop_was_right: bool | None
    first_stop: RecordedVerdict | None
    """Made or only observed."""
    was_enforced: bool
    """False in observe mode, and for a run that was let go on unenforced."""
    stop_times: list[float]
    """Of the enforced stops that hold for it: its own, and those of the loops around it."""

    @property
    def was_cut_short(self) -> bool:
        """Whether such a stop ended it, as opposed to going unheeded or coming afterwards."""
        earliest = self.steps[-1 - _STOP_DELAY].time if len(self.steps) > _STOP_DELAY else 0
        return any(earliest <= time <= self.started + self.seconds + _ROUNDING_SECONDS for time in self.stop_times)


def finished_runs(journal: Journal, *, name: str | None = None, latest: int | None = None) -> Iterator[FinishedRun]:
    """In the order in which they started. An abandoned loop has not finished."""
    of_name, names = ("", []) if name is None else ("AND name = ?", [name])
    query = f"SELECT id, started FROM loops WHERE ending != 'abandoned' {of_name} ORDER BY started DESC LIMIT ?"
    return journal.each_loop(_run_of, f"SELECT id FROM ({query}) ORDER BY started", [*names, latest or -1])


def scored_runs(journal: Journal) -> Iterator[FinishedRun]:
    """The loops that have a score, with an end or without."""
    runs = journal.each_loop(lambda snapshot, loop: loop.best and _run_of(snapshot, loop), "SELECT id FROM loops")
    return filter(None, runs)


def _run_of(snapshot: Snapshot, loop: LoopSummary) -> FinishedRun:
    stop_times = [each.enforced_stop_time for each in snapshot.loops.outwards(loop)]
    return FinishedRun(
        loop_id=loop.id,
        name=loop.policy_name,
        is_agent=loop.is_agent,
        started=loop.started,
        seconds=loop.updated - loop.started,
        steps=list(dict(snapshot.points(loop, "step" if loop.is_agent else "iteration")).values()),
        has_end=loop.ending not in (None, "abandoned") or loop.pattern == "joined",
        is_whole=loop.pattern is not None and loop.steps.count == loop.steps.last_number and not loop.steps.restarts,
        tokens=loop.spending.usage.tokens,
        cost_usd=loop.spending.usage.cost_usd,
        success=loop.success,
        stop_was_right=loop.stop_was_right,
        first_stop=loop.stop,
        was_enforced=loop.is_enforced,
        stop_times=[time for time in stop_times if time is not None],
    )
