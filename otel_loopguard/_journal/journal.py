"""Everything that can be asked of a journal. The commands, the report and the dashboard all read through this."""

import functools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

from .format import Record, feedback_fields, storable, to_line
from .index import Index
from .loop_summary import LoopSummary
from .loop_views import View, event_view, rounded_cost
from .snapshot import NO_BOUND, NOT_RUNNING, Snapshot
from .sources import HeldLines
from .tables import folded
from .work_graph import read_graph

_T = TypeVar("_T")
_P = ParamSpec("_P")

_LOOPS_AT_ONCE = 500

# As subqueries, these use the small indexes of open and expired loops, whatever else is asked.
_OPEN = "SELECT rowid FROM loops WHERE ending IS NULL"
_EXPIRED = "SELECT rowid FROM loops WHERE ending = 'abandoned'"
_RUNNING = f"rowid IN ({_OPEN} AND open_status(processes, updated) = 'running')"
_ABANDONED = f"rowid IN ({_OPEN} AND open_status(processes, updated) = 'abandoned' UNION ALL {_EXPIRED})"
_WITH_STATUS = {None: "1", "running": _RUNNING, "abandoned": _ABANDONED}
_OUTCOMES = {"targetMet": "target_met", "stopped": "stopped", "wouldStop": "would_stop", "warned": "warned"}
_HAS_TEXT = (
    "(instr(words, ?) OR id IN (SELECT loop_id FROM traces WHERE instr(lower(trace_id), ?)) "
    "OR (ending IS NULL AND instr(open_status(processes, updated), ?)))"
)
_IN_TRACE = "SELECT id FROM traces JOIN loops ON id = loop_id WHERE traces.trace_id IN (?, lower(?))"
_MEANINGS = (
    ("id", "SELECT id FROM loops WHERE id = ?"),
    ("name", "SELECT id FROM loops WHERE name = ? ORDER BY started DESC"),
    ("trace", f"{_IN_TRACE} AND +outer_id IS NULL ORDER BY started"),
    ("trace", f"{_IN_TRACE} ORDER BY started"),
    ("start", "SELECT id FROM loops WHERE id > ? AND id < ? || char(1114111) ORDER BY id"),
)


class Entry(NamedTuple):
    position: int
    """The offset at which its line ends."""
    line: bytes
    record: Record
    loop_name: str | None


def _query(method: Callable[Concatenate[Any, Snapshot, _P], _T]) -> Callable[Concatenate[Index, _P], _T]:
    """Runs a method through `read`, which gives it the snapshot."""
    return lambda self, /, *given, **named: self.read(lambda snapshot: method(self, snapshot, *given, **named))


class Journal(Index):
    MAX_FOUND = 100
    """The most ids that `find` gives."""

    @staticmethod
    def temporary(max_mb: float) -> "Journal":
        """A journal without a file, for lines given to `append`. Past `max_mb` it forgets the oldest."""
        return Journal(HeldLines(int(max_mb * 1e6)))

    def append(self, fields: Mapping[str, Any]) -> None:
        self._source.append(to_line(fields))

    def mark_stop(self, loop_id: str, stop: str, *, right: bool) -> None:
        """`stop` is the key of one of the loop's verdicts."""
        self.append(feedback_fields(loop_id, time.time_ns(), right=right) | {"stop": stop})

    def add_feedback(self, answers: Iterable[tuple[str, Mapping[str, bool]]]) -> None:
        """Each is the id of a loop or a trace, with its answers to "success" and "right"."""
        now = time.time_ns()
        self._source.append(b"".join(to_line(feedback_fields(about, now, **said)) for about, said in answers))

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
        return self.each_loop(Snapshot.overview, f"SELECT id FROM loops WHERE {condition} ORDER BY started, rowid")

    def search(
        self, text: str = "", *, status: str | None = None, outcome: str | None = None, offset: int = 0, limit: int = 50
    ) -> View:
        """A page of the loops that fit, and their number. Running loops come first, and then the latest."""
        fits, values = _WITH_STATUS[status], []
        if outcome:
            fits += " AND outcome = ?"
            values.append(outcome)
        if words := storable(folded(text.strip())):
            fits += f" AND {_HAS_TEXT}"
            values += [words] * _HAS_TEXT.count("?")
        offset, limit = _bounded(offset), _bounded(limit)

        def page(snapshot: Snapshot) -> View:
            total, running = snapshot.count(fits, *values), snapshot.count(f"{_RUNNING} AND {fits}", *values)
            # Running loops keep an order that does not change with each of their steps.
            query = f"{_RUNNING} AND {fits} ORDER BY started DESC LIMIT ? OFFSET ?"
            loops = snapshot.loops.select(query, *values, limit, offset)
            if more := max(0, min(limit, total - offset) - len(loops)):
                query = f"{fits} AND {NOT_RUNNING} ORDER BY updated DESC, rowid DESC LIMIT ? OFFSET ?"
                loops += snapshot.loops.select(query, *values, more, max(0, offset - running))
            return {"loops": [snapshot.row(loop) for loop in loops], "total": total}

        return self.read(page)

    @_query
    def totals(self, snapshot: Snapshot) -> View:
        tokens, cost = snapshot.connection.execute("SELECT total(own_tokens), sum(own_cost_usd) FROM loops").fetchone()
        return {
            "loops": snapshot.count("1"),
            "running": snapshot.count(_RUNNING),
            "abandoned": snapshot.count(_ABANDONED),
            **{key: snapshot.count("outcome = ?", outcome) for key, outcome in _OUTCOMES.items()},
            "tokens": int(tokens),
            "costUsd": rounded_cost(cost),
        }

    def find(self, wanted: str) -> list[str]:
        """The ids of the loops that `wanted` may mean. Empty if there are none."""
        return self.find_as(wanted)[1]

    @_query
    def find_as(self, snapshot: Snapshot, wanted: str) -> tuple[str, list[str]]:
        """Also says what it was taken for: an "id", a "name" (latest first), a "trace" or the "start" of an id."""
        for meaning, query in _MEANINGS if wanted else ():
            if ids := snapshot.column(f"{query} LIMIT {self.MAX_FOUND}", *[storable(wanted)] * query.count("?")):
                return meaning, ids
        return "", []

    @_query
    def has_stop(self, snapshot: Snapshot, loop_or_trace_id: str) -> bool:
        is_stopped = f"id IN (SELECT ? UNION {_IN_TRACE}) AND +outcome IN ('stopped', 'would_stop')"
        return snapshot.count(is_stopped, *[storable(loop_or_trace_id)] * 3) > 0

    @_query
    def detail(
        self, snapshot: Snapshot, loop_id: str, limit: int = 200, before: int = NO_BOUND, steps_before: int = NO_BOUND
    ) -> View | None:
        """With the last `limit` points whose number is below `before`."""
        loop = snapshot.loops.get(storable(loop_id))
        return snapshot.detail(loop, _bounded(limit), _bounded(before), _bounded(steps_before)) if loop else None

    def graph(self) -> list[View]:
        return self.read(lambda snapshot: read_graph(snapshot.connection))

    @_query
    def history(self, snapshot: Snapshot, count: int, after: int = 0, *, only_of_loops: bool = False) -> list[Entry]:
        """The latest events, oldest first. `after` is the last position seen in this generation."""
        latest: list[Entry] = []
        for position, line, record in snapshot.records_backwards(after, self.revision):
            if len(latest) == count:
                break
            if record.event not in ("heartbeat", "totals") and (record.loop_id or not only_of_loops):
                loop = snapshot.loops.get(record.loop_id)
                latest.append(Entry(position, line, record, loop.name if loop and loop.name != loop.id else None))
        return latest[::-1]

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
    return min(max(0, number), NO_BOUND)
