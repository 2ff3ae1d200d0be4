"""The loops that have ended, each with all its steps, to learn from."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from .format import Record
from .journal import Journal
from .loop_summary import LoopSummary, RecordedVerdict
from .snapshot import Snapshot


@dataclass(frozen=True, slots=True, kw_only=True)
class FinishedRun:
    loop_id: str
    name: str | None
    """The name that a policy knows it by."""
    is_agent: bool
    started: float
    seconds: float
    steps: list[Record]
    """Its own. Those of the loops inside it are in their runs."""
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
    was_cut_short: bool
    """By an enforced stop, its own or that of a loop around it."""


def finished_runs(journal: Journal, *, name: str | None = None, latest: int | None = None) -> Iterator[FinishedRun]:
    """In the order in which they started. An abandoned loop has not finished."""
    of_name, names = ("", []) if name is None else ("AND name = ?", [name])
    query = f"SELECT id, started FROM loops WHERE ending != 'abandoned' {of_name} ORDER BY started DESC LIMIT ?"
    return journal.each_loop(_run_of, f"SELECT id FROM ({query}) ORDER BY started", [*names, latest or -1])


def _run_of(snapshot: Snapshot, loop: LoopSummary) -> FinishedRun:
    stop_times = [each.enforced_stop_time for each in snapshot.loops.outwards(loop)]
    return FinishedRun(
        loop_id=loop.id,
        name=loop.policy_name,
        is_agent=loop.is_agent,
        started=loop.started,
        seconds=loop.updated - loop.started,
        steps=[record for _, record in snapshot.points(loop, "step")],
        is_whole=loop.pattern is not None and loop.steps.count == loop.steps.last_number and not loop.steps.restarts,
        tokens=loop.spending.usage.tokens,
        cost_usd=loop.spending.usage.cost_usd,
        success=loop.success,
        stop_was_right=loop.stop_was_right,
        first_stop=loop.stop,
        was_enforced=loop.is_enforced,
        was_cut_short=any(time is not None and time <= loop.updated for time in stop_times),
    )
