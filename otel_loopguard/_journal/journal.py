"""Everything that can be asked of a journal. The commands, the report and the dashboard all read through this."""

from __future__ import annotations

import functools
import itertools
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from .format import JournalError, Record, feedback_fields, storable, to_line
from .index import Index
from .loop_summary import LoopSummary
from .loop_views import View, event_view, rounded_cost
from .reader import Reader
from .snapshot import NOT_RUNNING, Snapshot
from .sources import HeldLines, NamedFile, Source
from .tables import folded
from .work_graph import read_graph

_T = TypeVar("_T")

_LARGEST_INTEGER = 2**62
_SECONDS_BETWEEN_PROGRESS = 1.0
_LOOPS_AT_ONCE = 500

# As subqueries, these use the small indexes of open and expired loops, whatever else is asked.
_OPEN = "SELECT rowid FROM loops WHERE ending IS NULL"
_EXPIRED = "SELECT rowid FROM loops WHERE ending = 'abandoned'"
_RUNNING = f"rowid IN ({_OPEN} AND open_status(processes, updated) = 'running')"
_ABANDONED = f"rowid IN ({_OPEN} AND open_status(processes, updated) = 'abandoned' UNION ALL {_EXPIRED})"
_WITH_STATUS = {None: "1", "running": _RUNNING, "abandoned": _ABANDONED}
_OUTCOMES = "SELECT outcome, count(*) FROM loops WHERE outcome IS NOT NULL GROUP BY outcome"
_USAGE = "SELECT total(own_tokens), sum(own_cost_usd) FROM loops"
_HAS_TEXT = (
    "(instr(words, ?) OR id IN (SELECT loop_id FROM traces WHERE instr(lower(trace_id), ?)) "
    "OR (ending IS NULL AND instr(open_status(processes, updated), ?)))"
)


class Entry(NamedTuple):
    position: int
    """The offset at which its line ends."""
    line: bytes
    record: Record
    loop_name: str | None


class Journal:
    """Safe to use from several threads. Any method may read files, and raise `JournalError`.

    Queries answer as of the latest `refresh`. With `missing_ok`, a file that is not there is an empty one, and only
    `refresh` says when it cannot be read.
    """

    MAX_FOUND = 100
    """The most ids that `find` gives."""

    def __init__(self, path: str | os.PathLike[str] | Source, *, missing_ok: bool = False) -> None:
        self._source = path if isinstance(path, Source) else NamedFile(Path(path), missing_ok=missing_ok)
        self._index = Index(self._source)
        self._missing_ok = missing_ok
        self.path = self._source.path

    @classmethod
    def temporary(cls, max_mb: float) -> Journal:
        """A journal without a file, for lines given to `append`. Past `max_mb` it forgets the oldest."""
        return cls(HeldLines(int(max_mb * 1e6)))

    def __enter__(self) -> Journal:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._index.close()

    def append(self, fields: Mapping[str, Any]) -> None:
        self._source.append(to_line(fields))

    def mark_stop(self, loop_id: str, stop: str, *, right: bool) -> None:
        """`stop` is the key of one of the loop's verdicts."""
        self.append(feedback_fields(loop_id, time.time_ns(), right=right) | {"stop": stop})

    def add_feedback(self, answers: Iterable[tuple[str, Mapping[str, bool]]]) -> None:
        """Each is the id of a loop or a trace, with its answers to "success" and "right"."""
        now = time.time_ns()
        self._source.append(b"".join(to_line(feedback_fields(about, now, **said)) for about, said in answers))

    def refresh(self, max_seconds: float = math.inf) -> float:
        """Take in what is new, or as much as there is time for. Returns the share that is done."""
        return self._index.refresh(max_seconds)

    def catch_up(self, progress: Callable[[str], None]) -> None:
        """Take in all that is new. While that takes long, `progress` is given a line for people now and then."""
        while (done := self.refresh(_SECONDS_BETWEEN_PROGRESS)) < 1:
            progress(f"Indexing the journal: {done:.0%}")

    @property
    def generation(self) -> int:
        """Changes when the journal is read anew, and all that was known is forgotten."""
        return self._index.place.generation

    @property
    def revision(self) -> int:
        """How many bytes have been read."""
        return self._index.place.reader.offset

    @property
    def has_forgotten(self) -> bool:
        return self._source.has_forgotten

    def problems(self, *, with_last_line: bool = False) -> list[str]:
        """What could not be read, for people. A last line that is not whole may only be on its way."""
        place = self._index.place
        messages = place.reader.problems()
        if with_last_line and place.size > place.reader.offset:
            cause = "no line feed ends it. It may be torn, or still being written"
            messages.append(f"line {place.reader.line_number}: skipped, because {cause}")
        return messages

    def read(self, query: Callable[[Snapshot], _T]) -> _T:
        """The query may be run more than once. Other readers cannot update the index meanwhile, so keep it short."""
        try:
            return self._index.read(lambda connection, file: query(Snapshot(connection, file)))
        except JournalError:
            if not self._missing_ok:
                raise
        with Journal.temporary(max_mb=1) as empty:
            return empty.read(query)

    def each_loop(
        self, view: Callable[[Snapshot, LoopSummary], _T], ids_query: str, values: Sequence[object] = ()
    ) -> Iterator[_T]:
        """A view of each loop that a query selects, in its order, without holding the index for long."""

        def views(ids: list[str], snapshot: Snapshot) -> list[_T]:
            return [view(snapshot, loop) for each in ids if (loop := snapshot.loops.get(each))]

        ids = self.read(lambda snapshot: snapshot.column(ids_query, *values))
        for start in range(0, len(ids), _LOOPS_AT_ONCE):
            yield from self.read(functools.partial(views, ids[start : start + _LOOPS_AT_ONCE]))

    def count(self) -> int:
        return self.read(lambda snapshot: snapshot.count("1"))

    def overviews(self, *, only_active: bool = False) -> Iterator[View]:
        """In the order in which they started. The active loops are those that are running or abandoned."""
        condition = f"rowid IN ({_OPEN} UNION ALL {_EXPIRED})" if only_active else "1"
        query = f"SELECT id FROM loops WHERE {condition} ORDER BY started, rowid"
        return self.each_loop(Snapshot.overview, query)

    def search(
        self, text: str = "", *, status: str | None = None, outcome: str | None = None, offset: int = 0, limit: int = 50
    ) -> View:
        """A page of the loops that fit, and their number. Running loops come first, and then the latest."""
        clauses, values = [_WITH_STATUS[status]], []
        if outcome:
            clauses.append("outcome = ?")
            values.append(outcome)
        if words := storable(folded(text.strip())):
            clauses.append(_HAS_TEXT)
            values += [words] * _HAS_TEXT.count("?")
        fits, offset, limit = " AND ".join(clauses), _bounded(offset), _bounded(limit)

        def page(snapshot: Snapshot) -> View:
            total = snapshot.count(fits, *values)
            running = snapshot.count(f"{_RUNNING} AND {fits}", *values)
            # Running loops keep an order that does not change with each of their steps.
            query = f"{_RUNNING} AND {fits} ORDER BY started DESC LIMIT ? OFFSET ?"
            loops = snapshot.loops.select(query, *values, limit, offset)
            if more := max(0, min(limit, total - offset) - len(loops)):
                query = f"{fits} AND {NOT_RUNNING} ORDER BY updated DESC, rowid DESC LIMIT ? OFFSET ?"
                loops += snapshot.loops.select(query, *values, more, max(0, offset - running))
            return {"loops": [snapshot.row(loop) for loop in loops], "total": total}

        return self.read(page)

    def totals(self) -> View:
        def add_up(snapshot: Snapshot) -> View:
            outcomes = dict(snapshot.connection.execute(_OUTCOMES))
            tokens, cost_usd = snapshot.connection.execute(_USAGE).fetchone()
            return {
                "loops": snapshot.count("1"),
                "running": snapshot.count(_RUNNING),
                "abandoned": snapshot.count(_ABANDONED),
                "targetMet": outcomes.get("target_met", 0),
                "stopped": outcomes.get("stopped", 0),
                "wouldStop": outcomes.get("would_stop", 0),
                "warned": outcomes.get("warned", 0),
                "tokens": int(tokens),
                "costUsd": rounded_cost(cost_usd),
            }

        return self.read(add_up)

    def find(self, wanted: str) -> list[str]:
        """The ids of the loops that `wanted` may mean. Empty if there are none."""
        return self.find_as(wanted)[1]

    def find_as(self, wanted: str) -> tuple[str, list[str]]:
        """Also says what it was taken for: an "id", a "name" (latest first), a "trace" or the "start" of an id."""
        text = storable(wanted)
        in_trace = "SELECT id FROM traces JOIN loops ON id = loop_id WHERE traces.trace_id IN (?, lower(?))"
        queries = [
            ("id", "SELECT id FROM loops WHERE id = ?"),
            ("name", "SELECT id FROM loops WHERE name = ? ORDER BY started DESC"),
            ("trace", f"{in_trace} AND +outer_id IS NULL ORDER BY started"),
            ("trace", f"{in_trace} ORDER BY started"),
            ("start", "SELECT id FROM loops WHERE id > ? AND id < ? || char(1114111) ORDER BY id"),
        ]

        def first_that_fits(snapshot: Snapshot) -> tuple[str, list[str]]:
            for meaning, query in queries if text else ():
                if ids := snapshot.column(f"{query} LIMIT {self.MAX_FOUND}", *[text] * query.count("?")):
                    return meaning, ids
            return "", []

        return self.read(first_that_fits)

    def has_stop(self, loop_or_trace_id: str) -> bool:
        named = "id IN (SELECT ? UNION SELECT loop_id FROM traces WHERE trace_id IN (?, lower(?)))"
        is_stopped = f"{named} AND +outcome IN ('stopped', 'would_stop')"
        return self.read(lambda snapshot: snapshot.count(is_stopped, *[storable(loop_or_trace_id)] * 3)) > 0

    def detail(
        self, loop_id: str, limit: int = 200, before: int = _LARGEST_INTEGER, steps_before: int = _LARGEST_INTEGER
    ) -> View | None:
        """With the last `limit` points whose number is below `before`."""

        def look(snapshot: Snapshot) -> View | None:
            loop = snapshot.loops.get(storable(loop_id))
            return snapshot.detail(loop, _bounded(limit), _bounded(before), _bounded(steps_before)) if loop else None

        return self.read(look)

    def graph(self) -> list[View]:
        return self.read(lambda snapshot: read_graph(snapshot.connection))

    def history(self, count: int, after: int = 0, *, only_of_loops: bool = False) -> list[Entry]:
        """The latest events, oldest first. `after` is the last position seen in this generation."""

        def latest_first(snapshot: Snapshot) -> Iterator[Entry]:
            for position, line in snapshot.lines_backwards(after, self.revision):
                record = Reader().parse(line)
                if record and record.event not in ("heartbeat", "totals") and (record.loop_id or not only_of_loops):
                    loop = snapshot.loops.get(record.loop_id)
                    yield Entry(position, line, record, loop.name if loop and loop.name != loop.id else None)

        return self.read(lambda snapshot: list(itertools.islice(latest_first(snapshot), count)))[::-1]

    def events(self, count: int = 200, after: int = 0) -> list[View]:
        """The history of loops, for the dashboard."""
        latest = self.history(count, after, only_of_loops=True)
        iterating = {each.record.loop_id for each in latest if each.record.event == "iteration"}
        return [
            event_view(record, name) | {"position": position}
            for position, _, record, name in latest
            # In a loop with iterations, a bare model call would only repeat the line of its iteration.
            if record.event != "step" or record.tools or record.loop_id not in iterating
        ]


def _bounded(number: int) -> int:
    return min(max(0, number), _LARGEST_INTEGER)
