"""The index and its journal at one moment, and the views of a loop that need both."""

import functools
import json
import sqlite3
import time
from collections import Counter
from collections.abc import Iterator
from typing import BinaryIO

from .format import Record
from .loop_summary import LoopSummary
from .loop_views import View, overview, point_view, refusal_views, verdict_view
from .processes import HEARTBEAT_SECONDS, is_alive
from .reader import Reader, lines_between
from .tables import LoopRows

NOT_RUNNING = "coalesce(ending, open_status(processes, updated)) != 'running'"
NO_BOUND = 2**62
_BLOCK_BYTES = 1 << 14
_MAX_INNER_LOOPS = 50
_SPARK_POINTS = 24
_SILENT_PROCESS_SECONDS = 5 * HEARTBEAT_SECONDS
# For a loop whose lines name no process.
_SILENT_LOOP_SECONDS = 3600.0


class Snapshot:
    """In its SQL, `open_status(processes, updated)` says whether a loop without an end is running or abandoned."""

    def __init__(self, connection: sqlite3.Connection, file: BinaryIO) -> None:
        self.connection, self.loops, self._file = connection, LoopRows(connection), file
        self._now = time.time()
        self._is_alive: dict[str, bool] = {}
        names = functools.cache(json.loads)
        connection.create_function("open_status", 2, lambda text, updated: self._open_status(names(text), updated))

    def column(self, query: str, *values: object) -> list[str]:
        return [row[0] for row in self.connection.execute(query, values)]

    def count(self, condition: str, *values: object, table: str = "loops") -> int:
        return int(self.column(f"SELECT count(*) FROM {table} WHERE {condition}", *values)[0])

    def overview(self, loop: LoopSummary) -> View:
        return overview(loop, loop.ending or self._open_status(loop.processes, loop.updated), self._now)

    def row(self, loop: LoopSummary) -> View:
        """For the dashboard's list."""
        latest = (record for _, record in self.points(loop, _kind(loop), _SPARK_POINTS))
        values = (each.tokens if loop.value is None else each.value for each in latest)
        spark = [each for each in values if each is not None]
        return self.overview(loop) | {"spark": spark, "revision": loop.revision, "isResumed": loop.is_resumed}

    def detail(self, loop: LoopSummary, limit: int, before: int, steps_before: int) -> View:
        """`steps` is for loops that have iterations too: otherwise the steps are the trajectory."""
        kind = _kind(loop)
        trajectory = self.points(loop, kind, limit, min(before, steps_before) if kind == "step" else before)
        steps = [] if kind == "step" else self.points(loop, "step", limit, steps_before)
        best = self.points(loop, kind, 1, loop.best[0] + 1) if loop.best else []
        inner = self.loops.select(f"outer_id = ? ORDER BY started DESC LIMIT {_MAX_INNER_LOOPS}", loop.id)
        refusals = refusal_views(loop)
        refused_in = Counter(each["stepNum"] for each in refusals if each["enforced"])
        first = trajectory[0][0] if trajectory else 0
        return self.row(loop) | {
            "trajectory": [
                point_view(number, record) | {"refusals": refused_in[number] if kind == "step" else 0}
                for number, record in trajectory
            ],
            "earlierPoints": self.count(
                "loop_id = ? AND event = ? AND number < ?", loop.id, kind, first, table="points"
            ),
            "bestPoint": point_view(*best[0]) if best else None,
            "canResume": self._can_go_on(loop),
            "restarts": loop.work.restarts,
            "steps": [point_view(number, step, "stepNum") | {"refusals": refused_in[number]} for number, step in steps],
            "verdicts": [verdict_view(verdict, loop) for verdict in loop.verdicts],
            "refusedCalls": refusals,
            "blindSpots": list(loop.blind_spots),
            "innerLoops": [self.row(each) for each in reversed(inner)],
            "innerLoopCount": self.count("outer_id = ?", loop.id),
        }

    def points(
        self, loop: LoopSummary, event: str, limit: int = NO_BOUND, before: int = NO_BOUND
    ) -> list[tuple[int, Record]]:
        """A loop's latest iterations or steps with their numbers, oldest first."""
        query = (
            "SELECT number, position FROM points WHERE loop_id = ? AND event = ? AND number < ? ORDER BY 1 DESC LIMIT ?"
        )
        rows = self.connection.execute(query, (loop.id, event, before, limit)).fetchall()
        return [(number, record) for number, position in reversed(rows) if (record := self._record_at(position))]

    def records_backwards(self, start: int, end: int) -> Iterator[tuple[int, bytes, Record]]:
        """Those between two offsets, last first, each with the offset at which its line ends, and the line."""
        for block_end in range(end, start, -_BLOCK_BYTES):
            first = self._file.seek(max(start, block_end - _BLOCK_BYTES))
            if first > start:  # the line that is cut here is left to the block before
                if not self._file.readline(_BLOCK_BYTES).endswith(b"\n"):
                    continue
                first = self._file.tell()
            for offset, line, record in reversed(list(lines_between(self._file, first, end))):
                if record:
                    yield offset + len(line), line, record
            end = first

    def _can_go_on(self, loop: LoopSummary) -> bool:
        """Whether any work can still come to it. A trace whose span is not known ends at its stop, and waits."""
        return any(
            self.overview(each)["status"] == "running"
            or each.pattern == "joined"
            or (each.pattern == "trace" and each.ended == each.enforced_stop_time)
            for each in self.loops.outwards(loop)
        )

    def _record_at(self, position: int) -> Record | None:
        self._file.seek(position)
        return Reader().parse(self._file.readline())

    def _open_status(self, processes: list[str], updated: float) -> str:
        is_running = any(map(self._lives, processes)) if processes else self._now - updated < _SILENT_LOOP_SECONDS
        return "running" if is_running else "abandoned"

    def _lives(self, process: str) -> bool:
        if process not in self._is_alive:
            if (alive := is_alive(process)) is None:
                (heard,) = self.column("SELECT total(heard) FROM processes WHERE name = ?", process)
                alive = self._now - float(heard) < _SILENT_PROCESS_SECONDS
            self._is_alive[process] = alive
        return self._is_alive[process]


def _kind(loop: LoopSummary) -> str:
    return "step" if loop.work is loop.steps else "iteration"
