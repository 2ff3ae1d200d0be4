"""The spans of any number of files, sorted by trace in a temporary database, so that memory does not bound them."""

import pickle
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..._core import names
from ..transcripts.places import agent_of
from ..values import to_loop_id
from .errors import RecordingError
from .files import Input, iterate_spans, name_of, open_input
from .ordering import with_times
from .span import RecordedSpan, join_by_conversation
from .transcripts import Transcripts

PROGRESS_EVERY = 5000

Progress = Callable[[str], None]
"""Takes a line that says how far the work is. Small input never calls it."""

_TABLES = """
CREATE TABLE spans (trace BLOB, start REAL, loop BLOB, span BLOB);
CREATE INDEX spans_by_trace ON spans (trace, start);
CREATE INDEX spans_by_loop ON spans (loop, trace) WHERE loop IS NOT NULL;
"""
_TRACES_BY_START = "SELECT trace FROM spans GROUP BY trace ORDER BY min(start), min(rowid)"


@contextmanager
def temporary_database() -> Iterator[sqlite3.Connection]:
    """SQLite keeps it in memory while it is small, and then in a file that has no name."""
    database = sqlite3.connect("")
    try:
        yield database
    except sqlite3.OperationalError as error:
        raise RecordingError(f"cannot write a temporary file ({error}). Set TMPDIR to a folder with room") from None
    finally:
        database.close()


class Recording:
    """Its errors are `RecordingError`s that name the file."""

    def __init__(self, database: sqlite3.Connection, progress: Progress) -> None:
        self.span_count = 0
        self.warnings: list[str] = []
        self.progress = progress
        self._database = database
        database.executescript(_TABLES)
        self.transcripts = Transcripts(database, progress, self.warnings.append)

    @property
    def is_empty(self) -> bool:
        return not (self.span_count or self.transcripts.count)

    def add(self, path: str) -> None:
        with open_input(path) as stream:
            self.add_stream(path, stream)

    def add_stream(self, path: str, stream: Input) -> None:
        """Call it inside `open_input`."""
        if agent_of(stream.head):
            self.transcripts.add_stream(path, stream)
            return
        name, before, untimed = name_of(path), self.span_count, 0
        for span in iterate_spans(stream, lambda message: self.warnings.append(f"{name}: {message}")):
            join_by_conversation(span)
            self._insert(span)
            untimed += not span.has_start
            if self.span_count % PROGRESS_EVERY == 0:
                self.progress(f"Reading {name}: {self.span_count:,} spans so far")
        if self.span_count == before:
            self.warnings.append(f"{name} holds no spans")
        if untimed:
            self.warnings.append(f"{name} has spans without times ({untimed:,}). They take those of their neighbours")

    def traces(self) -> Iterator[list[RecordedSpan]]:
        """Each trace's spans, in the files' order. The trace that began first comes first."""
        for (trace,) in self._database.execute(_TRACES_BY_START):
            rows = self._database.execute("SELECT span FROM spans WHERE trace = ? ORDER BY rowid", (trace,))
            yield with_times([pickle.loads(span) for (span,) in rows])

    def count_traces_in(self, loop_id: str) -> int:
        """Those that have a span with this `loopguard.id`."""
        query = "SELECT count(DISTINCT trace) FROM spans WHERE loop = ?"
        return int(self._database.execute(query, (_to_bytes(loop_id),)).fetchone()[0])

    def _insert(self, span: RecordedSpan) -> None:
        loop_id = to_loop_id(span.values.get(names.ID))
        start = float(span.start_ns) if span.has_end else None
        row = span.trace_id.to_bytes(16, "big"), start, loop_id and _to_bytes(loop_id), pickle.dumps(span)
        self._database.execute("INSERT INTO spans VALUES (?, ?, ?, ?)", row)
        self.span_count += 1


@contextmanager
def open_recording(progress: Progress = lambda line: None) -> Iterator[Recording]:
    with temporary_database() as database:
        yield Recording(database, progress)


def _to_bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
