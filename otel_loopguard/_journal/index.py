"""Keeps the index up to date with the journal, through appends, pruning and rotation."""

from __future__ import annotations

import contextlib
import math
import os
import sqlite3
import threading
import time
import zlib
from collections.abc import Callable
from typing import BinaryIO, TypeVar

import msgspec

from . import tables
from .batch import Batch
from .database import Database, TryAgainError
from .format import JournalError
from .reader import Reader
from .sources import Opened, Source

_T = TypeVar("_T")

# Each commit rewrites much of the indexes of ids, so batches are large. Their loops are held in memory.
_BATCH_BYTES, _BATCH_LOOPS = 32 << 20, 4000
_COMPARED_BYTES = 1024
# A file's time changes a moment before its size does.
_WRITE_SECONDS = 0.05


class Place(msgspec.Struct):
    """How far the index has read, and in which file."""

    reader: Reader = msgspec.field(default_factory=Reader)
    generation: int = msgspec.field(default_factory=lambda: int.from_bytes(os.urandom(6), "big"))
    fingerprint: int = 0
    size: int = 0
    """Of the file, when it was read to its end. More than the reader's offset if its last line is not whole."""
    modified_ns: int = 0

    def is_in(self, opened: Opened) -> bool:
        """False when the file was replaced, emptied or edited."""
        if self.reader.offset == 0:
            return True
        if opened.status and opened.size == self.size and opened.status.st_mtime_ns != self.modified_ns:
            time.sleep(_WRITE_SECONDS)
            if os.fstat(opened.file.fileno()).st_size == self.size:
                return False
        return self.fingerprint == _fingerprint(opened, self.reader.offset)


class Index:
    """Safe to use from several threads."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.place = Place()
        self._database = Database()
        self._lock = threading.RLock()
        self._max_seconds = math.inf

    def refresh(self, max_seconds: float = math.inf) -> float:
        self._max_seconds, deadline = max_seconds, time.monotonic() + max_seconds
        with self._lock:
            while True:
                try:
                    progress = self._advance(deadline)
                except TryAgainError:
                    continue
                if progress == 1 or time.monotonic() >= deadline:
                    return progress

    def read(self, query: Callable[[sqlite3.Connection, BinaryIO], _T]) -> _T:
        """Run a query on the index, with the file that the index describes."""
        with self._lock:
            while True:
                try:
                    with self._database.transaction() as connection, self.source.opened() as opened:
                        place = _stored_place(connection)
                        if place and place.is_in(opened):
                            self.place = place
                            return query(connection, opened.file)
                except TryAgainError:
                    pass
                self.refresh(self._max_seconds)

    def close(self) -> None:
        with self._lock:
            self._database.close()
            self.source.close()

    def _advance(self, deadline: float) -> float:
        """Index one more batch, if there is one. Returns the share of the file that is done."""
        with self.source.opened() as opened:
            if self.source.path and opened.status:
                self._database.move_beside(self.source.path, opened.status)
            with self._database.transaction() as connection:
                place = _stored_place(connection)
            if place and place.size == opened.size and place.is_in(opened):
                self.place = place
                return 1.0
        try:
            # The file is opened under the lock, so that it is no older than the one that another reader indexed.
            with self._database.transaction(writes=True) as connection, self.source.opened() as opened:
                self.place = self._index_a_batch(connection, opened, deadline)
        except JournalError:
            if not self.place.reader.has_records:
                self._database.remove()
            raise
        return 1.0 if self.place.size == opened.size else min(self.place.reader.offset / opened.size, 0.999)

    def _index_a_batch(self, connection: sqlite3.Connection, opened: Opened, deadline: float) -> Place:
        place = _stored_place(connection)
        if place is None or not place.is_in(opened):
            _start_empty(connection)
            place = Place()
        reader, batch = place.reader, Batch(connection)
        offset = opened.file.seek(reader.offset)
        end = min(offset + _BATCH_BYTES, opened.size)
        place.size, place.modified_ns = opened.size, opened.status.st_mtime_ns if opened.status else 0
        for _, record in reader.lines(opened.file, may_grow=True):
            if record:
                batch.add(record, offset)
            offset = reader.offset
            if offset >= end or len(batch.loops.changed) >= _BATCH_LOOPS or time.monotonic() > deadline:
                place.size = opened.size if offset >= opened.size else -1
                break
        reader.check_is_journal(self.source.path or "The input")
        batch.save(revision=offset)
        place.fingerprint = _fingerprint(opened, offset)
        connection.execute("REPLACE INTO place (rowid, state) VALUES (1, ?)", [msgspec.json.encode(place)])
        return place


def _start_empty(connection: sqlite3.Connection) -> None:
    for (name,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
        connection.execute('DROP TABLE "{}"'.format(name.replace('"', '""')))
    for statement in tables.SCHEMA.split(";"):
        connection.execute(statement)


def _stored_place(connection: sqlite3.Connection) -> Place | None:
    if connection.execute("PRAGMA user_version").fetchone() == (tables.VERSION,):
        with contextlib.suppress(msgspec.DecodeError, TypeError):
            return msgspec.json.decode(connection.execute("SELECT state FROM place").fetchone()[0], type=Place)
    return None


def _fingerprint(opened: Opened, offset: int) -> int:
    """Of the file's identity, its first bytes and those last read."""
    file, length = opened.file, min(offset, _COMPARED_BYTES)
    file.seek(0)
    first = file.read(length)
    file.seek(offset - length)
    return zlib.crc32(b"%d %b %b" % (opened.identity, first, file.read(length)))
