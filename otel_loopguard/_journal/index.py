"""Keeps the index up to date with the journal, through appends, pruning and rotation."""

import contextlib
import math
import os
import sqlite3
import threading
import time
import weakref
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import msgspec
from typing_extensions import Self

from . import tables
from .batch import Batch
from .database import Database, TryAgainError
from .format import JournalError
from .reader import Reader
from .snapshot import Snapshot
from .sources import HeldLines, NamedFile, Opened

_T = TypeVar("_T")

# Each commit rewrites much of the indexes of ids, so batches are large. Their loops are held in memory.
_BATCH_BYTES, _BATCH_LOOPS = 32 << 20, 4000
_COMPARED_BYTES = 1024
# A file's time changes a moment before its size does.
_WRITE_SECONDS = 0.05
_SECONDS_BETWEEN_PROGRESS = 1.0


class Place(Reader):
    """How far the index has read, and in which file."""

    generation: int = msgspec.field(default_factory=lambda: int.from_bytes(os.urandom(6), "big"))
    fingerprint: int = 0
    size: int = 0
    """Of the file, when it was read to its end. More than the offset if its last line is not whole."""
    modified_ns: int = 0

    def is_in(self, opened: Opened) -> bool:
        """False when the file was replaced, emptied or edited."""
        if self.offset == 0:
            return True
        if opened.status and opened.size == self.size and opened.status.st_mtime_ns != self.modified_ns:
            time.sleep(_WRITE_SECONDS)
            if os.fstat(opened.file.fileno()).st_size == self.size:
                return False
        return self.fingerprint == _fingerprint(opened, self.offset)


class Index:
    """Safe to use from several threads. Any method may read files, and raise `JournalError`.

    With `missing_ok`, a file that is not there is an empty one, and only `refresh` says when it cannot be read.
    """

    def __init__(self, source: str | os.PathLike[str] | HeldLines, *, missing_ok: bool = False) -> None:
        self._source = source if isinstance(source, HeldLines) else NamedFile(Path(source), missing_ok)
        self.path = None if isinstance(source, HeldLines) else Path(source)
        self._missing_ok, self._max_seconds = missing_ok, math.inf
        self._place, self._database, self._lock = Place(), Database(), threading.RLock()
        # A server's index has no owner to close it. At exit it stays open, as a thread may still be reading.
        self._close = weakref.finalize(self, _close, self._database, self._source)
        self._close.atexit = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._lock:
            self._close()

    @property
    def generation(self) -> int:
        """Changes when the journal is read anew, and all that was known is forgotten."""
        return self._place.generation

    @property
    def revision(self) -> int:
        """How many bytes have been read."""
        return self._place.offset

    @property
    def has_forgotten(self) -> bool:
        return isinstance(self._source, HeldLines) and self._source.times_halved > 0

    def problems(self, *, with_last_line: bool = False) -> list[str]:
        """What could not be read, for people. A last line that is not whole may only be on its way."""
        place = self._place
        messages = place.problems()
        if with_last_line and place.size > place.offset:
            cause = "no line feed ends it. It may be torn, or still being written"
            messages.append(f"line {place.line_number}: skipped, because {cause}")
        return messages

    def refresh(self, max_seconds: float = math.inf) -> float:
        """Take in what is new, or as much as there is time for. Returns the share that is done."""
        self._max_seconds, deadline = max_seconds, time.monotonic() + max_seconds
        with self._lock:
            while True:
                with contextlib.suppress(TryAgainError):
                    if (done := self._advance(deadline)) == 1 or time.monotonic() >= deadline:
                        return done

    def catch_up(self, progress: Callable[[str], None]) -> None:
        """Take in all that is new. While that takes long, `progress` is given a line for people now and then."""
        while (done := self.refresh(_SECONDS_BETWEEN_PROGRESS)) < 1:
            progress(f"Indexing the journal: {done:.0%}")

    def read(self, query: Callable[[Snapshot], _T]) -> _T:
        """As of the latest `refresh`. The query may run more than once, and holds up other readers' updates."""
        try:
            with self._lock:
                while True:
                    with (
                        contextlib.suppress(TryAgainError),
                        self._database.transaction() as connection,
                        self._source.opened() as opened,
                    ):
                        if place := _place_in(opened, connection):
                            self._place = place
                            return query(Snapshot(connection, opened.file))
                    self.refresh(self._max_seconds)
        except JournalError:
            if not self._missing_ok:
                raise
        with Index(HeldLines(0)) as empty:
            return empty.read(query)

    def _advance(self, deadline: float) -> float:
        """Index one more batch, if there is one. Returns the share of the file that is done."""
        with self._source.opened() as opened:
            if self.path and opened.status:
                self._database.move_beside(self.path, opened.status)
            with self._database.transaction() as connection:
                place = _place_in(opened, connection)
            if place and place.size == opened.size:
                self._place = place
                return 1.0
        try:
            # The file is opened under the lock, so that it is no older than the one that another reader indexed.
            with self._database.transaction(writes=True) as connection, self._source.opened() as opened:
                self._place = place = self._index_a_batch(connection, opened, deadline)
        except JournalError:
            if not self._place.has_records:
                self._database.remove()
            raise
        return 1.0 if place.size == opened.size else min(place.offset / opened.size, 0.999)

    def _index_a_batch(self, connection: sqlite3.Connection, opened: Opened, deadline: float) -> Place:
        place, batch = _place_in(opened, connection) or _start_empty(connection), Batch(connection)
        offset = opened.file.seek(place.offset)
        end = min(offset + _BATCH_BYTES, opened.size)
        place.size, place.modified_ns = opened.size, opened.status.st_mtime_ns if opened.status else 0
        for _, record in place.lines(opened.file, may_grow=True):
            if record:
                batch.add(record, offset)
            offset = place.offset
            if offset >= end or len(batch.loops.changed) >= _BATCH_LOOPS or time.monotonic() > deadline:
                place.size = opened.size if offset >= opened.size else -1
                break
        place.check_is_journal(self.path or "The input")
        batch.save(revision=offset)
        place.fingerprint = _fingerprint(opened, offset)
        connection.execute("REPLACE INTO place (rowid, state) VALUES (1, ?)", [msgspec.json.encode(place)])
        return place


def _close(database: Database, source: NamedFile | HeldLines) -> None:
    database.close()
    if isinstance(source, HeldLines):
        source.close()


def _start_empty(connection: sqlite3.Connection) -> Place:
    for (name,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
        connection.execute('DROP TABLE "{}"'.format(name.replace('"', '""')))
    for statement in tables.SCHEMA.split(";"):
        connection.execute(statement)
    return Place()


def _place_in(opened: Opened, connection: sqlite3.Connection) -> Place | None:
    """None unless the index is of this version, and of this file."""
    if connection.execute("PRAGMA user_version").fetchone() == (tables.VERSION,):
        with contextlib.suppress(msgspec.DecodeError, TypeError):
            place = msgspec.json.decode(connection.execute("SELECT state FROM place").fetchone()[0], type=Place)
            return place if place.is_in(opened) else None
    return None


def _fingerprint(opened: Opened, offset: int) -> int:
    """Of the file's identity, its first bytes and those last read."""
    file, length = opened.file, min(offset, _COMPARED_BYTES)
    file.seek(0)
    first = file.read(length)
    file.seek(offset - length)
    return zlib.crc32(b"%d %b %b" % (opened.identity, first, file.read(length)))
