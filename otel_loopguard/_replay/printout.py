"""What `loopguard replay` prints. Traces end in one order and are shown in another, so it waits on disk."""

from __future__ import annotations

import pickle
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .._recordings.recording import temporary_database
from .results import ReplayedTrace
from .timeline import Summary, describe_loop


class Printout:
    def __init__(self, database: sqlite3.Connection, *, as_json: bool) -> None:
        self.summary = Summary()
        self._database, self._as_json = database, as_json
        database.execute("CREATE TABLE entries (place TEXT, entry BLOB)")

    def add(self, trace: ReplayedTrace) -> None:
        self.summary.count(trace)
        if self._as_json:
            self._insert((trace.number,), trace.to_dict())
            return
        for loop in trace.finished:
            self._insert(loop.start_order, list(describe_loop(loop)))

    def __iter__(self) -> Iterator[Any]:
        """Each trace's object, or each loop's lines, in the order in which they began."""
        for (entry,) in self._database.execute("SELECT entry FROM entries ORDER BY place, rowid"):
            yield pickle.loads(entry)

    def _insert(self, place: tuple[int, ...], entry: object) -> None:
        padded = "".join(f"{number:024}" for number in place)  # a time can be too large for SQLite's integers
        self._database.execute("INSERT INTO entries VALUES (?, ?)", (padded, pickle.dumps(entry)))


@contextmanager
def open_printout(*, as_json: bool) -> Iterator[Printout]:
    with temporary_database() as database:
        yield Printout(database, as_json=as_json)
