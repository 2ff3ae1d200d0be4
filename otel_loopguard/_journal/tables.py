"""The index's tables. All in them is worked out from the journal, so a change here needs no migration."""

from __future__ import annotations

import json
import sqlite3
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

from .loop_summary import FIELD_NAMES, LoopSummary

# Raise this when the same lines come to give other summaries. Indexes are then built again.
_RULES_VERSION = 2
_MAX_VALUES_IN_A_QUERY = 500

GROUPS = {
    "hour": "CAST(updated / 3600 AS INTEGER)",
    "name": "name",
    "reason": "CASE WHEN outcome IN ('stopped', 'would_stop') THEN reason ELSE '' END",
    "blind_spots": "blind_spots",
    "is_outermost": "is_outermost",
}
"""What `counts` is kept by, and how each is got from `loops`."""

COUNTS = {
    "loops": "1",
    "enforced_stops": "outcome = 'stopped'",
    "observed_stops": "outcome = 'would_stop'",
    "target_met": "outcome = 'target_met'",
    "warned": "outcome = 'warned'",
    "wrong_stops": "stop_was_right = 0",
    "right_stops": "stop_was_right = 1",
    "unchecked_stops": "outcome IN ('stopped', 'would_stop') AND stop_was_right IS NULL AND success IS NULL",
    "succeeded": "success = 1",
    "failed": "success = 0",
    "refusals": "refusals",
    "observed_refusals": "observed_refusals",
    "tokens": "tokens",
    "cost_usd": "cost_usd",
    "priced": "cost_usd IS NOT NULL",
    "saved_iterations": "saved_iterations",
    "saved_steps": "saved_steps",
    "saved_tokens": "saved_tokens",
    "saved_cost_usd": "saved_cost_usd",
    "saved_priced": "saved_cost_usd IS NOT NULL",
}
"""What `counts` adds up."""

SCHEMA = [
    "CREATE TABLE place (state TEXT)",
    """CREATE TABLE loops (
        key INTEGER PRIMARY KEY, id TEXT UNIQUE, name, folded_name, trace_id, parent_id, awaited_span, is_outermost,
        started, updated, ending, processes, outcome, reason, stop_was_right, success, blind_spots, refusals,
        observed_refusals, tokens, cost_usd, saved_iterations, saved_steps, saved_tokens, saved_cost_usd,
        revision, summary)""",
    "CREATE INDEX loops_by_time ON loops (updated)",
    "CREATE INDEX loops_by_name ON loops (name, started)",
    "CREATE INDEX loops_by_parent ON loops (parent_id) WHERE parent_id IS NOT NULL",
    "CREATE INDEX loops_by_awaited_span ON loops (awaited_span) WHERE awaited_span IS NOT NULL",
    "CREATE INDEX loops_by_outcome ON loops (outcome, updated) WHERE outcome IS NOT NULL",
    "CREATE INDEX loops_by_cost ON loops (cost_usd, tokens) WHERE is_outermost",
    "CREATE INDEX open_loops ON loops (started) WHERE ending IS NULL",
    "CREATE INDEX expired_loops ON loops (started) WHERE ending = 'abandoned'",
    "CREATE TABLE traces (trace_id, loop_id, PRIMARY KEY (trace_id, loop_id)) WITHOUT ROWID",
    # Where a loop's iterations and steps are in the journal. `places` is a stretch of `Work.new_places`.
    "CREATE TABLE points (loop, kind, first, places, PRIMARY KEY (loop, kind, first)) WITHOUT ROWID",
    "CREATE TABLE processes (name PRIMARY KEY, heard) WITHOUT ROWID",
    "CREATE TABLE feedback (id, question, position, answer, PRIMARY KEY (id, question)) WITHOUT ROWID",
    """CREATE TABLE quotas (
        quota, renews, key, period, time, used, most, unit, share, stops, PRIMARY KEY (quota, renews, key))""",
    f"CREATE TABLE counts ({', '.join([*GROUPS, *COUNTS])}, PRIMARY KEY ({', '.join(GROUPS)})) WITHOUT ROWID",
    # A row whose worker is '' is of the loops at that path themselves.
    """CREATE TABLE graph (
        path, worker, loops, counting_steps, iterations, failures, tokens, cost_usd, priced, UNIQUE (path, worker))""",
]
VERSION = zlib.crc32(repr((_RULES_VERSION, SCHEMA, GROUPS, COUNTS, FIELD_NAMES)).encode()) >> 1

SAVE_LOOP = f"REPLACE INTO loops VALUES ({', '.join('?' * 27)})"


def row_of(key: int, loop: LoopSummary, revision: int) -> tuple[object, ...]:
    """Amounts are floats, whose sums cannot overflow."""
    usage, saved, title = loop.usage, loop.saved, loop.title
    return (
        key,
        loop.id,
        title,
        title.casefold(),
        loop.trace_id,
        loop.outer_id or loop.parent_id,
        None if loop.is_caller_certain else loop.parent_span_id,
        int(loop.outer_id is None),
        loop.started,
        loop.updated,
        loop.ending,
        json.dumps(loop.processes) if loop.ending is None else None,
        loop.outcome,
        loop.stop.reason if loop.stop else loop.verdicts[-1].reason if loop.verdicts else None,
        loop.stop_was_right,
        loop.success,
        json.dumps(sorted(loop.blind_spots)) if loop.blind_spots else "[]",
        loop.refusals,
        loop.observed_refusals,
        float(usage.tokens),
        usage.cost_usd,
        float(saved.iterations),
        float(saved.steps),
        float(saved.tokens),
        saved.cost_usd,
        revision,
        loop.pack(),
    )


def summary_from(text: str) -> LoopSummary:
    try:
        return LoopSummary.unpack(text)
    except (ValueError, TypeError, AttributeError):
        raise sqlite3.DatabaseError("a summary is damaged") from None


def counted(condition: str, sign: str = "") -> str:
    """A query that gives rows like those of `counts`, for the loops that meet a condition."""
    totals = (f"{sign}total({each})" for each in COUNTS.values())
    groups = ", ".join(GROUPS.values())
    return f"SELECT {groups}, {', '.join(totals)} FROM loops WHERE {condition} GROUP BY {groups}"


def adding_to_counts(condition: str, sign: str = "") -> str:
    sums = ", ".join(f"{name} = {name} + excluded.{name}" for name in COUNTS)
    return f"INSERT INTO counts {counted(condition, sign)} ON CONFLICT ({', '.join(GROUPS)}) DO UPDATE SET {sums}"


def for_each(connection: sqlite3.Connection, query: str, values: Iterable[object]) -> list[Any]:
    """The rows of a query that has `IN (...)`, for any number of values."""
    return [
        row
        for some in in_groups(list(values))
        for row in connection.execute(query.replace("...", ",".join("?" * len(some))), some)
    ]


def in_groups(values: list[Any]) -> Iterator[list[Any]]:
    for start in range(0, len(values), _MAX_VALUES_IN_A_QUERY):
        yield values[start : start + _MAX_VALUES_IN_A_QUERY]
