"""The index and its journal at one moment, and the look-ups that queries are made of."""

from __future__ import annotations

import functools
import itertools
import json
import sqlite3
import time
from array import array
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO, NamedTuple

from . import tables
from .format import Record
from .loop_summary import LoopSummary
from .loop_views import View, overview
from .processes import Liveness
from .reader import Reader

NOT_RUNNING = "coalesce(ending, open_status(processes, updated)) != 'running'"
_FIRST_LOOK_BACK_BYTES = 1 << 16


class StoredLoop(NamedTuple):
    key: int
    revision: int
    summary: LoopSummary


class Snapshot:
    """In its SQL, `open_status(processes, updated)` says whether a loop without an end is running or abandoned."""

    def __init__(self, connection: sqlite3.Connection, file: BinaryIO) -> None:
        self.connection, self._file = connection, file
        self._liveness = Liveness(time.time(), self._last_heard)
        names = functools.cache(json.loads)
        connection.create_function("open_status", 2, lambda text, updated: self._liveness.status(names(text), updated))

    def column(self, query: str, values: Sequence[object] = ()) -> list[str]:
        return [row[0] for row in self.connection.execute(query, values)]

    def count(self, condition: str, values: Sequence[object] = ()) -> int:
        return int(self.connection.execute(f"SELECT count(*) FROM loops WHERE {condition}", values).fetchone()[0])

    def count_all(self) -> int:
        """From the running totals, since SQLite counts by going through the rows."""
        return int(self.connection.execute("SELECT total(loops) FROM counts").fetchone()[0])

    def loops(self, rest_of_query: str, values: Sequence[object] = ()) -> list[StoredLoop]:
        rows = self.connection.execute(f"SELECT key, revision, summary FROM loops WHERE {rest_of_query}", values)
        return [StoredLoop(key, revision, tables.summary_from(text)) for key, revision, text in rows]

    def overview(self, loop: LoopSummary) -> View:
        return overview(loop, loop.ending or self._liveness.status(loop.processes, loop.updated), self._liveness.now)

    def points(self, key: int, kind: str, limit: int | None, before: int | None = None) -> list[tuple[int, Record]]:
        """A loop's latest iterations or steps with their numbers, oldest first."""
        places = list(itertools.islice(self._places(key, kind, before), limit))
        records_at = functools.lru_cache(1)(self._records_at)
        return [
            (number, records[place])
            for offset, place, number in reversed(places)
            if place < len(records := records_at(offset))
        ]

    def count_points(self, key: int, kind: str, before: int) -> int:
        query = "SELECT first, length(places) FROM points WHERE loop = ? AND kind = ? AND first < ? ORDER BY first"
        stretches = self.connection.execute(query, (key, kind, before)).fetchall()
        if not stretches:
            return 0
        in_last = itertools.takewhile(lambda each: each[2] >= stretches[-1][0], self._places(key, kind, before))
        return int(sum(size for _, size in stretches[:-1]) // (3 * array("q").itemsize) + sum(1 for _ in in_last))

    def latest_records(
        self, count: int, after: int, end: int, is_wanted: Callable[[Record], bool]
    ) -> list[tuple[int, Record]]:
        """The last records between two offsets, each with the offset at which its line ends."""
        look_back = _FIRST_LOOK_BACK_BYTES
        while True:
            start = self._file.seek(max(after, end - look_back))
            reader = Reader(offset=start if start == after else start + len(self._file.readline()))
            found: deque[tuple[int, Record]] = deque(maxlen=count)
            for line, records in reader.lines(self._file, may_grow=True):
                if reader.offset - len(line) >= end:
                    break
                found.extend((reader.offset, record) for record in records if is_wanted(record))
            if len(found) == count or start == after:
                return list(found)
            look_back *= 4

    def _places(self, key: int, kind: str, before: int | None) -> Iterator[tuple[int, int, int]]:
        """Latest first."""
        below = float("inf") if before is None else before
        query = "SELECT places FROM points WHERE loop = ? AND kind = ? AND first < ? ORDER BY first DESC"
        for (data,) in self.connection.execute(query, (key, kind, below)):
            places = array("q", data)
            for index in range(len(places) - 3, -1, -3):
                if places[index + 2] < below:
                    yield places[index], places[index + 1], places[index + 2]

    def _records_at(self, offset: int) -> list[Record]:
        return next(Reader(offset=self._file.seek(offset)).lines(self._file), (b"", []))[1]

    def _last_heard(self, process: str) -> float:
        row = self.connection.execute("SELECT heard FROM processes WHERE name = ?", (process,)).fetchone()
        return float(row[0]) if row else 0.0
