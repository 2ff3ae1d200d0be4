"""The index's tables. All in them is worked out from the journal, so a change here needs no migration."""

import json
import sqlite3
from collections.abc import Iterable

import msgspec

from .loop_summary import LoopSummary

VERSION = 8
"""Raise this when the tables change, or the same lines come to give other summaries. Indexes are then built again."""

ANY_OF = "(SELECT value FROM json_each(?))"
"""Stands for any number of values, given as one JSON array."""


def _words(loop: LoopSummary) -> str:
    """What a search looks in: its names, and the words of its badge."""
    words = [loop.title, loop.agent, loop.id, loop.reason, loop.outcome, loop.value is not None and loop.state]
    for last in loop.verdicts[-1:]:
        verb = "warning" if last.action == "warn" else "stopped" if last.enforced else "would stop"
        words.append(f"{verb}: {last.reason}" if last.is_stop or last.action == "warn" else last.reason)
    words.append(loop.is_resumed and "resumed")
    words.append(f"cut off: {loop.cut_off_by}" if loop.cut_off_by else loop.ending)
    return folded("\n".join(each for each in words if each))


def folded(text: str) -> str:
    return text.casefold().replace("_", " ")


_ATTRIBUTES = (
    *("id", "trace_id", "parent_id", "parent_span_id", "parent_trace_id", "outer_id", "agent", "is_agent", "started"),
    *("updated", "ending", "refusals", "observed_refusals", "turned_away", "outcome", "reason", "stop_was_right"),
)


def _row(loop: LoopSummary) -> dict[str, object]:
    """By column of `loops`."""
    row = {name: getattr(loop, name) for name in _ATTRIBUTES}
    for prefix, amounts in (("", loop.spending.usage), ("own_", loop.spending.own), ("saved_", loop.spending.saved)):
        # Sums of floats cannot overflow.
        row |= {prefix + name: each and float(each) for name, each in msgspec.structs.asdict(amounts).items()}
    return row | {
        "name": loop.title,
        "success": loop.success,
        "words": _words(loop),
        "has_excerpt": bool(loop.stop and loop.stop.excerpt),
        "processes": json.dumps(loop.processes),
        "blind_spots": json.dumps(loop.blind_spots),
        "work": loop.work.total,
        "unsuccessful": loop.work.unsuccessful,
        "summary": msgspec.json.encode(loop),
    }


_COLUMNS = list(_row(LoopSummary("", 0, 0)))
_NAMES, _VALUES = ", ".join(_COLUMNS), ", ".join("?" * len(_COLUMNS))
_SAVE_LOOP = f"REPLACE INTO loops (rowid, {_NAMES}) VALUES ((SELECT rowid FROM loops WHERE id = ?), {_VALUES})"

SCHEMA = f"""
    CREATE TABLE place (state);
    CREATE TABLE loops ({_NAMES}, UNIQUE (id));
    CREATE INDEX loops_by_time ON loops (updated);
    CREATE INDEX loops_by_name ON loops (name, started);
    CREATE INDEX loops_by_outcome ON loops (outcome, updated) WHERE outcome IS NOT NULL;
    CREATE INDEX inner_loops ON loops (outer_id) WHERE outer_id IS NOT NULL;
    CREATE INDEX outermost_loops ON loops (parent_id) WHERE outer_id IS NULL;
    CREATE INDEX called_loops ON loops (parent_trace_id) WHERE parent_span_id IS NOT NULL;
    CREATE INDEX open_loops ON loops (started) WHERE ending IS NULL;
    CREATE INDEX expired_loops ON loops (started) WHERE ending = 'abandoned';
    CREATE TABLE traces (trace_id, loop_id, PRIMARY KEY (trace_id, loop_id)) WITHOUT ROWID;
    CREATE TABLE points (
        loop_id, event, number, position, span_id, PRIMARY KEY (loop_id, event, number, position)) WITHOUT ROWID;
    CREATE INDEX points_by_span ON points (span_id) WHERE span_id IS NOT NULL;
    CREATE TABLE workers (loop_id, worker, is_agent, work, unsuccessful, tokens, cost_usd, UNIQUE (loop_id, worker));
    CREATE TABLE processes (name PRIMARY KEY, heard) WITHOUT ROWID;
    CREATE TABLE feedback (id, question, position, answer, PRIMARY KEY (id, question)) WITHOUT ROWID;
    CREATE TABLE quotas (time, name, used, most, unit, per, key, period, renews, reached);
    CREATE TABLE judge_calls (time, tokens, cost_usd);
    PRAGMA user_version = {VERSION}"""

_DECODER = msgspec.json.Decoder(LoopSummary)


class LoopRows:
    """The summaries in the table `loops`. Each is decoded once, and those in `changed` are saved together."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self.changed: dict[str, LoopSummary] = {}
        self._connection = connection
        self._known: dict[str, LoopSummary | None] = {}

    def get(self, loop_id: str | None) -> LoopSummary | None:
        if loop_id and loop_id not in self._known and not self.select("id = ?", loop_id):
            self._known[loop_id] = None
        return self._known[loop_id] if loop_id else None

    def add(self, loop: LoopSummary) -> LoopSummary:
        self._known[loop.id] = loop
        return loop

    def select(self, condition: str, *values: object) -> list[LoopSummary]:
        """A set or a dict among the values is for `ANY_OF`."""
        given = [json.dumps(list(each)) if isinstance(each, set | dict) else each for each in values]
        rows = self._connection.execute(f"SELECT id, summary FROM loops WHERE {condition}", given)
        try:
            return [self._known.get(loop_id) or self.add(_DECODER.decode(summary)) for loop_id, summary in rows]
        except msgspec.DecodeError:
            raise sqlite3.DatabaseError("a summary is damaged") from None

    def outwards(self, loop: LoopSummary | None) -> list[LoopSummary]:
        """The loop, and those around it."""
        return [loop, *self.outwards(self.get(loop.outer_id))] if loop else []

    def in_trace(self, trace_id: str | None) -> list[LoopSummary]:
        return self._named_by("SELECT loop_id FROM traces WHERE trace_id = ?", trace_id)

    def owner_of(self, span_id: str | None) -> LoopSummary | None:
        """The loop whose span this is, or whose iteration's."""
        owners = self._named_by("SELECT loop_id FROM points WHERE span_id = ? LIMIT 1", span_id)
        return owners[0] if owners else self.get(span_id)

    def save(self, revision: int) -> None:
        for loop in self.changed.values():
            loop.revision = revision
        rows = ([loop.id, *_row(loop).values()] for loop in self.changed.values())
        self._connection.executemany(_SAVE_LOOP, rows)
        workers = (row for loop in self.changed.values() for row in _worker_rows(loop))
        self._connection.execute(f"DELETE FROM workers WHERE loop_id IN {ANY_OF}", [json.dumps(list(self.changed))])
        self._connection.executemany("INSERT INTO workers VALUES (?, ?, ?, ?, ?, ?, ?)", workers)

    def _named_by(self, query: str, value: str | None) -> list[LoopSummary]:
        return [loop for (loop_id,) in self._connection.execute(query, [value]) if (loop := self.get(loop_id))]


def _worker_rows(loop: LoopSummary) -> Iterable[tuple[object, ...]]:
    counts_steps = loop.named_workers is loop.steps
    for name, work in loop.named_workers.workers.items():
        yield loop.id, name, counts_steps, work.count, work.unsuccessful, float(work.tokens), work.cost_usd
