"""The report as plain values. It is made from the index's running totals, so a longer journal costs no more."""

from __future__ import annotations

import json
import math
from collections import defaultdict
from typing import Any

from .._engine.policy import Policy
from .._journal import tables
from .._journal.format import to_timestamp
from .._journal.journal import Journal
from .._journal.loop_views import View, rounded_cost
from .._journal.quotas import read_quotas
from .._journal.snapshot import Snapshot
from .drift import drift_of
from .next_steps import next_steps

_COSTLIEST = 10
_FEW_LOOPS = 5000
_STOPS_TO_CHECK = 3
_MAX_HOURLY_BUCKETS = 72
_MAX_BUCKETS = 366
_USAGE = ("tokens", "cost_usd", "priced")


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
            "costliest": self._costliest(among=total["loops"]),
            "stops_to_check": self._stops_to_check(),
            "blind_spots": self._blind_spots(),
            "quotas": read_quotas(self._snapshot.connection, self._start),
        }

    def _counts_by(self, *groups: str, usage_once: bool = False) -> list[tuple[Any, ...]]:
        """Each group's values, and then its counts. A loop's usage includes that of the loops inside it."""
        # The totals are kept by the hour, so the rest of the first hour is counted from its loops.
        hour = math.ceil(self._start / 3600)
        rows = (
            f"SELECT * FROM counts WHERE hour >= ? AND loops UNION ALL {tables.counted('updated >= ? AND updated < ?')}"
        )
        totals = [
            f"total({each}{' * is_outermost' if usage_once and each in _USAGE else ''})" for each in tables.COUNTS
        ]
        grouping = f"GROUP BY {', '.join(groups)}" if groups else ""
        query = f"SELECT {', '.join([*groups, *totals])} FROM ({rows}) {grouping}"
        return [
            (*row[: len(groups)], _counts(dict(zip(tables.COUNTS, row[len(groups) :], strict=True))))
            for row in self._snapshot.connection.execute(query, (hour, self._start, hour * 3600))
        ]

    def _timeline(self) -> View:
        found: dict[int, View] = dict(self._counts_by("hour", usage_once=True))
        hours = 1 if not found or max(found) - min(found) < _MAX_HOURLY_BUCKETS else 24
        if hours > 1:
            found = dict(self._counts_by(f"hour / {hours}", usage_once=True))
        buckets = range(min(found, default=0), max(found, default=-1) + 1)
        nothing = _counts(dict.fromkeys(tables.COUNTS, 0.0))
        return {
            "bucket": "hour" if hours == 1 else "day",
            "timeline": [
                {"start": to_timestamp(each * hours * 3600), **found.get(each, nothing)}
                for each in buckets[-_MAX_BUCKETS:]
            ],
            "timeline_is_cut": len(buckets) > _MAX_BUCKETS,
        }

    def _costliest(self, among: int) -> list[View]:
        """Loops without a price come after those with one, by their tokens."""
        # A few loops are best found by their time, and many by their cost. A + keeps SQLite off a column's index.
        by_time, by_cost = ("", "+") if among < _FEW_LOOPS else ("+", "")
        query = (
            f"is_outermost AND {by_time}updated >= ? ORDER BY {by_cost}cost_usd DESC, tokens DESC LIMIT {_COSTLIEST}"
        )
        loops = (each.summary for each in self._snapshot.loops(query, [self._start]))
        return [
            {
                "loop_id": loop.id,
                "trace_id": loop.trace_id,
                "name": loop.title,
                "steps": max(loop.steps.count, loop.totals.steps),
                "tokens": loop.usage.tokens,
                "cost_usd": rounded_cost(loop.usage.cost_usd),
                "reason": loop.stop and loop.stop.reason,
                "outcome": loop.outcome,
                "success": loop.success,
            }
            for loop in loops
            if loop.usage.tokens or loop.usage.cost_usd
        ]

    def _stops_to_check(self) -> list[str]:
        """The latest that nobody has judged. Would-be stops come first, since enforcing waits on them."""
        query = (
            "SELECT id FROM loops WHERE outcome = ? AND updated >= ? AND stop_was_right IS NULL AND success IS NULL "
            f"ORDER BY updated DESC LIMIT {_STOPS_TO_CHECK}"
        )
        found = (self._snapshot.column(query, [outcome, self._start]) for outcome in ("would_stop", "stopped"))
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


def _counts(totals: dict[str, float]) -> View:
    counts: View = {name: round(total) for name, total in totals.items()}
    counts["cost_usd"] = rounded_cost(totals["cost_usd"]) if counts.pop("priced") else None
    # Savings are unknown, and not nothing, when tokens were spent and none had a price.
    is_known = counts.pop("saved_priced") or not counts["saved_tokens"]
    counts["saved_cost_usd"] = rounded_cost(totals["saved_cost_usd"]) if is_known else None
    return {"loops": counts["loops"], "stopped": counts["enforced_stops"] + counts["observed_stops"], **counts}


def _ranked(rows: list[View]) -> list[View]:
    """Where there is most to gain comes first."""
    keys = ("saved_cost_usd", "saved_tokens", "stopped", "cost_usd", "loops")
    return sorted(rows, key=lambda row: [-(row[key] or 0) for key in keys])
