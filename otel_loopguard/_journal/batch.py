"""Adds a stretch of a journal's records to the index."""

from __future__ import annotations

import sqlite3
from array import array
from collections import defaultdict
from collections.abc import Iterable

from . import nesting, tables
from .format import LOOP_EVENTS, QuotaUse, Record
from .loop_summary import LoopSummary
from .quotas import save_quotas
from .work_graph import GraphChange


class Batch:
    """Folds records into summaries in memory, and then saves each summary once."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self.changed: dict[str, LoopSummary] = {}
        self._database = connection
        self._stored_keys: dict[str, int] = {}
        self._seen_by_inner: dict[str, object] = {}
        self._absent: set[str] = set()
        self._traces: dict[str, dict[str, LoopSummary]] = defaultdict(dict)
        self._fetched_traces: set[str] = set()
        self._iterations: dict[str, LoopSummary] = {}
        self._heard: dict[str, float] = defaultdict(float)
        self._feedback: dict[tuple[str, str], tuple[int, bool]] = {}
        self._quotas: list[tuple[float, QuotaUse]] = []
        self._graph = GraphChange()

    def add(self, record: Record, offset: int, place: int) -> None:
        if record.process and record.time > self._heard[record.process]:
            self._heard[record.process] = record.time
        if record.event in LOOP_EVENTS:
            loop = self.changed.get(record.loop_id) or self.get(record.loop_id)
            if loop is None:
                if record.event == "resume":
                    return  # it reaches the trace too, which may never have been a loop
                loop = self.changed[record.loop_id] = LoopSummary(record.loop_id, record.time, record.time)
            if record.trace_id and record.trace_id != loop.trace_id:
                self._traces[record.trace_id][loop.id] = loop
            if record.span_id and record.event == "iteration":
                self._iterations[record.span_id] = loop
            loop.add(record, offset, place)
        elif record.quota:
            self._quotas.append((record.time, record.quota))
        if record.success is not None or record.right is not None:
            self._add_answers(record, offset)

    def save(self, revision: int) -> None:
        database = self._database
        traces = [(trace_id, loop_id) for trace_id, loops in self._traces.items() for loop_id in loops]
        database.executemany("INSERT OR IGNORE INTO traces VALUES (?, ?)", traces)
        database.executemany(
            "INSERT INTO processes VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET heard = max(heard, excluded.heard)",
            self._heard.items(),
        )
        save_quotas(database, self._quotas)
        self._apply_feedback()
        self._fetch("SELECT id FROM loops WHERE awaited_span IN (...)", self._iterations)
        self._fetch_parents()
        nesting.settle(self, self._iterations)
        self._save_loops(revision)
        self._graph.save(database)

    def get(self, loop_id: str | None) -> LoopSummary | None:
        loop = self.changed.get(loop_id) if loop_id else None
        if loop is not None or not loop_id or loop_id in self._absent:
            return loop
        row = self._database.execute("SELECT key, summary FROM loops WHERE id = ?", (loop_id,)).fetchone()
        if row is None:
            self._absent.add(loop_id)
            return None
        loop = self.changed[loop_id] = tables.summary_from(row[1])
        self._stored_keys[loop_id], self._seen_by_inner[loop_id] = row[0], nesting.seen_by_inner(loop)
        self._graph.add(loop, sign=-1)
        return loop

    def in_trace(self, trace_id: str) -> list[LoopSummary]:
        if trace_id not in self._fetched_traces:
            self._fetched_traces.add(trace_id)
            loops = self._fetch("SELECT loop_id FROM traces WHERE trace_id IN (...)", [trace_id])
            self._traces[trace_id].update((loop.id, loop) for loop in loops)
        return list(self._traces[trace_id].values())

    def fetch_inner(self, loops: Iterable[LoopSummary]) -> None:
        now = {loop.id: nesting.seen_by_inner(loop) for loop in loops}
        different = [loop_id for loop_id, seen in now.items() if self._seen_by_inner.get(loop_id) != seen]
        self._seen_by_inner |= now
        self._fetch("SELECT id FROM loops WHERE parent_id IN (...)", different)

    def _fetch(self, query: str, values: Iterable[str]) -> list[LoopSummary]:
        return [loop for (loop_id,) in tables.for_each(self._database, query, values) if (loop := self.get(loop_id))]

    def _fetch_parents(self) -> None:
        """Most are traces without records, which one query finds out sooner than one for each."""
        parents = {loop.parent_id for loop in self.changed.values() if loop.parent_id} - self.changed.keys()
        self._fetch("SELECT id FROM loops WHERE id IN (...)", parents)
        self._absent |= parents - self.changed.keys()

    def _add_answers(self, record: Record, offset: int) -> None:
        """`LoopSummary.marks` says what each question means."""
        if record.event == "feedback":
            answers = {"success": record.success, "right": record.right}
        elif record.loop_id == record.trace_id and record.event in ("outcome", "loop_end"):
            answers = {"trace_success": record.success}
        else:
            answers = {"reported_success": record.success if record.event == "outcome" else None}
        for question, answer in answers.items():
            for about in _spellings(record.loop_id) if answer is not None else ():
                self._feedback[about, question] = offset, bool(answer)

    def _apply_feedback(self) -> None:
        """Feedback names a loop or a trace, whose records may come before it or after."""
        database = self._database
        rows = [(*about, *answer) for about, answer in self._feedback.items()]
        database.executemany("REPLACE INTO feedback VALUES (?, ?, ?, ?)", rows)
        if not database.execute("SELECT 1 FROM feedback").fetchone():
            return
        ids = {about for about, _ in self._feedback} | self._traces.keys() | self.changed.keys()
        for about, question, position, answer in tables.for_each(
            database, "SELECT * FROM feedback WHERE id IN (...)", ids
        ):
            for loop in (self.get(about), *self.in_trace(about)):
                if loop and position >= loop.marks.get(question, (0, None))[0]:
                    loop.marks[question] = position, bool(answer)

    def _save_loops(self, revision: int) -> None:
        database, stored_keys = self._database, self._stored_keys
        tables.for_each(database, tables.adding_to_counts("key IN (...)", "-"), stored_keys.values())
        (last_key,) = database.execute("SELECT coalesce(max(key), 0) FROM loops").fetchone()
        new_keys = iter(range(last_key + 1, last_key + 1 + len(self.changed)))
        loops = {stored_keys.get(loop.id) or next(new_keys): loop for loop in self.changed.values()}
        database.executemany(tables.SAVE_LOOP, (tables.row_of(key, loop, revision) for key, loop in loops.items()))
        tables.for_each(database, tables.adding_to_counts("key IN (...)"), loops)
        database.executemany(
            "INSERT INTO points VALUES (?, ?, ?, ?)",
            (
                (key, kind, places[2], array("q", places).tobytes())
                for key, loop in loops.items()
                for kind, places in (("iteration", loop.iterations.new_places), ("step", loop.steps.new_places))
                if places
            ),
        )
        for loop in loops.values():
            self._graph.add(loop)


def _spellings(loop_or_trace_id: str) -> set[str]:
    """Some back ends show a trace id in capitals."""
    return {loop_or_trace_id, loop_or_trace_id.lower() if len(loop_or_trace_id) == 32 else loop_or_trace_id}
