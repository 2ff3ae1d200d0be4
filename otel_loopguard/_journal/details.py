"""The views of a loop that need its iterations or steps, which are read from the journal itself."""

from __future__ import annotations

from collections import Counter

from .loop_views import View, point_view, refusal_views, verdict_view
from .snapshot import Snapshot, StoredLoop

_MAX_INNER_LOOPS = 50
_SPARK_POINTS = 24


def _kind(loop: StoredLoop) -> str:
    return "step" if loop.summary.work is loop.summary.steps else "iteration"


def row_of(snapshot: Snapshot, loop: StoredLoop) -> View:
    is_scored = loop.summary.value is not None
    values = (
        each.value if is_scored else each.tokens for _, each in snapshot.points(loop.key, _kind(loop), _SPARK_POINTS)
    )
    spark = [value for value in values if value is not None]
    return snapshot.overview(loop.summary) | {"spark": spark, "revision": loop.revision}


def detail_of(snapshot: Snapshot, loop: StoredLoop, limit: int, before: int | None) -> View:
    """`steps` is for loops that have iterations too: otherwise the steps are the trajectory."""
    key, summary, kind = loop.key, loop.summary, _kind(loop)
    trajectory = snapshot.points(key, kind, limit, before)
    steps = [] if kind == "step" else snapshot.points(key, "step", limit)
    best = snapshot.points(key, kind, 1, summary.best.number + 1) if summary.best else []
    is_inner = "parent_id = ? AND NOT is_outermost"
    inner = snapshot.loops(f"{is_inner} ORDER BY started DESC LIMIT {_MAX_INNER_LOOPS}", [summary.id])
    refusals = refusal_views(summary)
    refused_in = Counter(each["stepNum"] for each in refusals if each["enforced"])
    return row_of(snapshot, loop) | {
        "trajectory": [
            point_view(number, record) | {"refusals": refused_in[number] if kind == "step" else 0}
            for number, record in trajectory
        ],
        "earlierPoints": snapshot.count_points(key, kind, trajectory[0][0]) if trajectory else 0,
        "bestPoint": point_view(*best[0]) if best else None,
        "restarts": summary.work.restarts,
        "steps": [point_view(number, record, "stepNum") | {"refusals": refused_in[number]} for number, record in steps],
        "verdicts": [verdict_view(verdict, summary) for verdict in summary.verdicts],
        "refusedCalls": refusals,
        "blindSpots": list(summary.blind_spots),
        "innerLoops": [row_of(snapshot, each) for each in reversed(inner)],
        "innerLoopCount": snapshot.count(is_inner, [summary.id]),
    }
