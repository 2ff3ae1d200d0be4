"""The report as plain values."""

import json
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ..._core.policy import Policy
from ..format import to_timestamp
from ..journal import Journal
from ..loop_views import View, rounded_cost
from ..snapshot import Snapshot
from ..words import excerpt_words
from .drift import drift_of
from .next_steps import next_steps

_COSTLIEST = _EXCERPTS = 10
_STOPS_TO_CHECK = 3
_MAX_HOURLY_BUCKETS = 72
_MAX_BUCKETS = 366
_USAGE = ("tokens", "cost_usd", "estimated_tokens", "estimated_cost_usd")
_IS_STOP = "outcome IN ('stopped', 'would_stop')"
_COUNTS = {
    "loops": "1",
    "stopped": _IS_STOP,
    "enforced_stops": "outcome = 'stopped'",
    "observed_stops": "outcome = 'would_stop'",
    "target_met": "outcome = 'target_met'",
    "warned": "outcome = 'warned'",
    "wrong_stops": "stop_was_right = 0",
    "right_stops": "stop_was_right = 1",
    "unchecked_stops": f"{_IS_STOP} AND stop_was_right IS NULL AND success IS NULL",
    "succeeded": "success = 1",
    "failed": "success = 0",
    "turned_away": "turned_away",
    **{name: name for name in ("refusals", "observed_refusals", *_USAGE)},
    **{name: name for name in ("saved_iterations", "saved_steps", "saved_tokens", "saved_cost_usd")},
}
_SUMS = ", ".join(f"sum(1.0 * ({each})) AS {name}" for name, each in _COUNTS.items())
_OWN_SUMS = ", ".join(f"sum(own_{name}) AS own_{name}" for name in _USAGE)
# One pass over the loops, by all that the report groups them by.
_GROUP_LOOPS = f"""
    CREATE TEMP TABLE groups AS SELECT
        CAST(updated / 3600 AS INTEGER) AS hour, agent AS name, CASE WHEN {_IS_STOP} THEN reason END AS reason,
        blind_spots, {_OWN_SUMS}, {_SUMS}
    FROM loops WHERE updated >= ? GROUP BY 1, 2, 3, 4"""
# In each quota's latest window. Where keys are kept out of the journal, the one that used most stands for all.
_NEAREST_TO_THEIR_LIMITS = """
    SELECT name, period, key, used, most, unit, stops, is_key_hidden, renews FROM (
        SELECT *, row_number() OVER (PARTITION BY name ORDER BY used / most DESC) AS place FROM (
            SELECT *, sum(reached) AS stops, per NOTNULL AND key ISNULL AS is_key_hidden,
                max(CASE WHEN per NOTNULL AND key ISNULL THEN used / most ELSE rowid END) FROM quotas
            WHERE (name, coalesce(renews, 0)) IN (SELECT name, max(coalesce(renews, 0)) FROM quotas GROUP BY name)
            GROUP BY name, key HAVING sum(time >= ?)))
    WHERE place <= 10 ORDER BY name, place"""


def report_of(journal: Journal, since: float | None = None, policy: Policy | None = None) -> View:
    """Of the loops whose last record is at or after `since`, in Unix seconds. A tuned `policy` is checked for drift."""
    report = journal.read(lambda snapshot: _Period(snapshot, since).report())
    drift = drift_of(journal, policy, since) if policy else []
    report |= {"drift": [each["message"] for each in drift], "drift_measures": drift}
    return report | {"next_steps": next_steps(report)}


class _Period:
    def __init__(self, snapshot: Snapshot, since: float | None) -> None:
        self._snapshot, self._since = snapshot, since
        self._start = max(0.0, since or 0.0)

    def report(self) -> View:
        self._snapshot.connection.execute("DROP TABLE IF EXISTS temp.groups")
        self._snapshot.connection.execute(_GROUP_LOOPS, [self._start])
        reasons_of = defaultdict(list)
        for name, reason, counts in self._counts_by("name", "reason"):
            if reason:
                reasons_of[name].append({"reason": reason, **counts})
        agents = [
            {"name": name, **counts, "reasons": _ranked(reasons_of[name])} for name, counts in self._counts_by("name")
        ]
        ((total,),) = self._counts_by(usage_once=True)
        return {
            **total,
            "since": None if self._since is None else to_timestamp(self._start),
            "agents": _ranked(agents),
            "reasons": _ranked(
                [{"reason": reason, **counts} for reason, counts in self._counts_by("reason") if reason]
            ),
            **self._timeline(),
            "costliest": self._costliest(),
            "repeated": self._repeated(),
            "stops_to_check": self._stops_to_check(),
            "blind_spots": self._blind_spots(),
            "quotas": self._quotas(),
            "judge": self._judge(),
        }

    def _quotas(self) -> list[View]:
        names = ("quota", "window", "key", "used", "limit", "unit", "stops")
        return [
            dict(zip(names, row, strict=True), is_key_hidden=bool(is_hidden), renews=renews and to_timestamp(renews))
            | {"has_renewed": renews is not None and renews <= time.time()}
            for *row, is_hidden, renews in self._snapshot.connection.execute(_NEAREST_TO_THEIR_LIMITS, [self._start])
        ]

    def _judge(self) -> View:
        query = "SELECT count(*), total(tokens), sum(cost_usd) FROM judge_calls WHERE time >= ?"
        calls, tokens, cost_usd = self._snapshot.connection.execute(query, [self._start]).fetchone()
        return {"calls": calls, "tokens": int(tokens), "cost_usd": cost_usd}

    def _counts_by(self, *groups: str, usage_once: bool = False) -> list[tuple[Any, ...]]:
        """Each group's values, and then its counts. A loop's usage includes that of the loops inside it."""
        sums = [f"sum(own_{name})" if usage_once and name in _USAGE else f"sum({name})" for name in _COUNTS]
        grouping = f"GROUP BY {', '.join(groups)}" if groups else ""
        rows = self._snapshot.connection.execute(f"SELECT {', '.join([*groups, *sums])} FROM groups {grouping}")
        return [(*row[: len(groups)], _counts(row[len(groups) :])) for row in rows]

    def _timeline(self) -> View:
        found: dict[int, View] = dict(self._counts_by("hour", usage_once=True))
        hours = 1 if not found or max(found) - min(found) < _MAX_HOURLY_BUCKETS else 24
        if hours > 1:
            found = dict(self._counts_by(f"hour / {hours}", usage_once=True))
        buckets = range(min(found, default=0), max(found, default=-1) + 1)
        nothing = _counts([None] * len(_COUNTS))
        return {
            "bucket": "hour" if hours == 1 else "day",
            "timeline": [
                {"start": to_timestamp(each * hours * 3600), **found.get(each, nothing)}
                for each in buckets[-_MAX_BUCKETS:]
            ],
            "timeline_is_cut": len(buckets) > _MAX_BUCKETS,
        }

    def _costliest(self) -> list[View]:
        """Loops without a price come after those with one, by their tokens."""
        query = f"+outer_id IS NULL AND updated >= ? ORDER BY cost_usd DESC, tokens DESC LIMIT {_COSTLIEST}"
        return [
            {
                "loop_id": loop.id,
                "trace_id": loop.trace_id,
                "name": loop.title,
                "steps": max(loop.steps.count, loop.spending.usage.steps),
                "tokens": loop.spending.usage.tokens,
                "cost_usd": rounded_cost(loop.spending.usage.cost_usd),
                "reason": loop.stop and loop.reason,
                "outcome": loop.outcome,
                "success": loop.success,
            }
            for loop in self._snapshot.loops.select(query, self._start)
            if loop.spending.usage.tokens or loop.spending.usage.cost_usd
        ]

    def _repeated(self) -> list[View]:
        query = f"has_excerpt AND {_IS_STOP} AND updated >= ? ORDER BY updated DESC LIMIT {_EXCERPTS}"
        return [
            {"loop_id": loop.id, "name": loop.title, **excerpt_words(loop.stop.excerpt)}
            for loop in self._snapshot.loops.select(query, self._start)
            if loop.stop and loop.stop.excerpt
        ]

    def _stops_to_check(self) -> list[str]:
        """The latest that nobody has judged. Would-be stops come first, since enforcing waits on them."""
        query = (
            "SELECT id FROM loops WHERE outcome = ? AND updated >= ? AND stop_was_right IS NULL AND success IS NULL "
            f"ORDER BY updated DESC LIMIT {_STOPS_TO_CHECK}"
        )
        found = (self._snapshot.column(query, outcome, self._start) for outcome in ("would_stop", "stopped"))
        return [loop_id for ids in found for loop_id in ids][:_STOPS_TO_CHECK]

    def _blind_spots(self) -> list[View]:
        spots: dict[str, View] = {}
        for codes, name, counts in self._counts_by("blind_spots", "name"):
            for code in json.loads(codes):
                spot = spots.setdefault(code, {"code": code, "loops": 0, "agents": []})
                spot["loops"] += counts["loops"]
                spot["agents"].append(name)
        listed = (spot | {"agents": sorted(set(spot["agents"]))} for spot in spots.values())
        return sorted(listed, key=lambda spot: -spot["loops"])


def _counts(sums: Sequence[float | None]) -> View:
    totals = dict(zip(_COUNTS, sums, strict=True))
    counts: View = {name: round(total or 0) for name, total in totals.items()}
    counts["estimated_cost_usd"] = rounded_cost(totals["estimated_cost_usd"] or 0.0)
    # Savings are unknown, and not nothing, when tokens were spent and none had a price.
    saved_cost = totals["saved_cost_usd"] if counts["saved_tokens"] else totals["saved_cost_usd"] or 0.0
    return counts | {"cost_usd": rounded_cost(totals["cost_usd"]), "saved_cost_usd": rounded_cost(saved_cost)}


def _ranked(rows: list[View]) -> list[View]:
    """Where there is most to gain comes first."""
    keys = ("saved_cost_usd", "saved_tokens", "stopped", "cost_usd", "loops")
    return sorted(rows, key=lambda row: [-(row[key] or 0) for key in keys])
