"""Adds a stretch of a journal's records to the index."""

import json
import sqlite3
from collections import defaultdict

from msgspec.structs import astuple

from . import nesting
from .format import LOOP_EVENTS, Record
from .loop_summary import LoopSummary
from .tables import ANY_OF, LoopRows


class Batch:
    """Folds records into summaries in memory, and then saves each summary once."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self.loops = LoopRows(connection)
        self._database = connection
        self._traces: list[tuple[str, str]] = []
        self._points: list[tuple[str, str, int, int, str | None]] = []
        self._heard: dict[str, float] = defaultdict(float)
        self._answered: set[str] = set()

    def add(self, record: Record, offset: int) -> None:
        if record.process and (time := record.time) > self._heard[record.process]:
            self._heard[record.process] = time
        if record.event in LOOP_EVENTS:
            self._add_to_its_loop(record, offset)
        elif record.event == "judge":
            row = record.time, record.tokens, record.cost_usd
            self._database.execute("INSERT INTO judge_calls VALUES (?, ?, ?)", row)
        elif record.quota:
            use = record.time, *astuple(record.quota)
            self._database.execute("INSERT INTO quotas VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", use)
        if record.success is not None or record.right is not None:
            self._add_answers(record, offset)

    def save(self, revision: int) -> None:
        self._database.executemany("INSERT OR IGNORE INTO traces VALUES (?, ?)", self._traces)
        self._database.executemany("INSERT INTO points VALUES (?, ?, ?, ?, ?)", sorted(self._points))
        self._database.executemany(
            "INSERT INTO processes VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET heard = max(heard, excluded.heard)",
            self._heard.items(),
        )
        self._apply_answers()
        nesting.settle(self.loops)
        self.loops.save(revision)

    def _add_to_its_loop(self, record: Record, offset: int) -> None:
        loop = self.loops.get(record.loop_id)
        if loop is None:
            if record.event == "resume":
                return  # it reaches the trace too, which may never have been a loop
            loop = self.loops.add(LoopSummary(record.loop_id, record.time, record.time))
        self.loops.changed[loop.id] = loop
        if record.trace_id and record.trace_id != loop.trace_id:
            self._traces.append((record.trace_id, loop.id))
        if (number := loop.add(record, offset)) is not None:
            self._points.append((loop.id, record.event, number, offset, record.span_id))

    def _add_answers(self, record: Record, offset: int) -> None:
        """`LoopSummary.marks` says what each question means."""
        if record.event == "feedback":
            answers = {"success": record.success, record.stop or "right": record.right}
        elif record.loop_id == record.trace_id and record.event in ("outcome", "loop_end"):
            answers = {"trace_success": record.success}
        else:
            answers = {"reported_success": record.success if record.event == "outcome" else None}
        # Some back ends show a trace id in capitals.
        ids = {record.loop_id, record.loop_id.lower() if len(record.loop_id) == 32 else record.loop_id}
        rows = [
            (each, asked, offset, answer) for each in ids for asked, answer in answers.items() if answer is not None
        ]
        self._database.executemany("REPLACE INTO feedback VALUES (?, ?, ?, ?)", rows)
        self._answered |= ids

    def _apply_answers(self) -> None:
        """An answer names a loop or a trace, whose lines may come before it or after."""
        loops = self.loops
        ids = [*self._answered, *loops.changed, *(trace_id for trace_id, _ in self._traces)]
        rows = self._database.execute(f"SELECT * FROM feedback WHERE id IN {ANY_OF}", [json.dumps(ids)])
        for about, question, position, answer in rows:
            is_for_one_stop = question not in ("success", "right", "reported_success", "trace_success")
            for loop in (loops.get(about), *(() if is_for_one_stop else loops.in_trace(about))):
                if loop and position >= loop.marks.get(question, (0, None))[0]:
                    loop.marks[question], loops.changed[loop.id] = (position, bool(answer)), loop
