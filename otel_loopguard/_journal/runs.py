"""The loops that have ended, each with all its steps, to learn from."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from .journal import Journal
from .loop_summary import LoopSummary, RecordedVerdict
from .snapshot import Snapshot, StoredLoop


class RunStep(NamedTuple):
    features: Mapping[str, float]
    """Empty in a journal from before version 0.2."""
    tokens: int
    cost_usd: float | None
    tools: tuple[str, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class FinishedRun:
    loop_id: str
    trace_id: str | None
    name: str | None
    """The name that a policy knows it by."""
    is_agent: bool
    started: float
    seconds: float
    steps: list[RunStep]
    """Its own. Those of the loops inside it are in their runs."""
    is_whole: bool
    """False when steps are missing, or when the guard's count started again part of the way through."""
    tokens: int
    """With the loops inside it; likewise the cost."""
    cost_usd: float | None
    success: bool | None
    """With feedback applied."""
    stop_was_right: bool | None
    verdicts: list[RecordedVerdict]
    """The last 50. Each has its `step`, counted from 1, its `action` and its `reason`."""
    first_stop: RecordedVerdict | None
    """Made or only observed."""
    was_enforced: bool
    """False in observe mode, and for a run that was let go on unenforced."""
    was_cut_short: bool
    """By an enforced stop, its own or that of a loop around it."""


def finished_runs(journal: Journal, *, name: str | None = None, latest: int | None = None) -> Iterator[FinishedRun]:
    """In the order in which they started. An abandoned loop has not finished."""
    query = "SELECT id, started, key FROM loops WHERE ending != 'abandoned'" + ("" if name is None else " AND name = ?")
    # Starts have an index only within a name. Keys follow the order of first records, which is nearly the same.
    query = (
        f"SELECT id FROM ({query} ORDER BY {'key' if name is None else 'started'} DESC LIMIT ?) ORDER BY started, key"
    )
    return journal.each_loop(_run_of, query, [*([] if name is None else [name]), -1 if latest is None else latest])


def _run_of(snapshot: Snapshot, stored: StoredLoop) -> FinishedRun:
    loop = stored.summary
    records = (record for _, record in snapshot.points(stored.key, "step", None))
    return FinishedRun(
        loop_id=loop.id,
        trace_id=loop.trace_id,
        name=loop.policy_name,
        is_agent=loop.is_agent,
        started=loop.started,
        seconds=loop.updated - loop.started,
        steps=[RunStep(each.features, each.tokens, each.cost_usd, each.tools) for each in records],
        is_whole=loop.pattern is not None and loop.steps.count == loop.steps.last_number and not loop.steps.restarts,
        tokens=loop.usage.tokens,
        cost_usd=loop.usage.cost_usd,
        success=loop.success,
        stop_was_right=loop.stop_was_right,
        verdicts=loop.verdicts,
        first_stop=loop.first_stop,
        was_enforced=loop.is_enforced,
        was_cut_short=loop.enforced_stop_time is not None or _was_stopped_from_outside(snapshot, loop),
    )


def _was_stopped_from_outside(snapshot: Snapshot, loop: LoopSummary) -> bool:
    around = loop
    while around.outer_id:
        around = snapshot.loops("id = ?", [around.outer_id])[0].summary
        if around.enforced_stop_time is not None and around.enforced_stop_time <= loop.updated:
            return True
    return False
