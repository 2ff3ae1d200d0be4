"""Where the index is kept: beside the journal if that works, and else in a database of this process's own."""

import contextlib
import os
import sqlite3
import stat
from collections.abc import Iterator
from pathlib import Path

from .format import JournalError

# A smaller journal is read in a moment, so it gets no second file.
_MIN_INDEXED_BYTES = 256 * 1024
_WAIT_SECONDS = 15.0
_CACHE_KIB = 32 * 1024


class TryAgainError(Exception):
    """The transaction was undone, and the next will be on an empty index."""


class Database:
    """Any number of processes can share the file. SQLite's locks make them take turns at writing.

    It keeps SQLite's rollback journal, because a write-ahead log needs a writable folder and a local disk.
    """

    def __init__(self) -> None:
        self._connection = _connect(None)
        self._path: Path | None = None
        self._opened: os.stat_result | None = None
        self._was_damaged = self._is_unusable = False

    def move_beside(self, journal: Path, status: os.stat_result) -> None:
        """Use the file beside this journal, if one is wanted and can be had."""
        real = Path(os.path.realpath(journal))
        path = real.with_name(f".{real.name}.index")
        if self._is_unusable or (path == self._path and self._is_still_there()):
            return
        with contextlib.suppress(OSError):
            if status.st_size >= _MIN_INDEXED_BYTES:
                _create_like(path, status)
        with contextlib.suppress(OSError, sqlite3.Error):
            if stat.S_ISREG((opened := path.lstat()).st_mode):
                self._use(path)
                self._opened = opened

    @contextlib.contextmanager
    def transaction(self, *, writes: bool = False) -> Iterator[sqlite3.Connection]:
        """Raises `TryAgainError`."""
        try:
            with self._connection as connection:
                connection.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
                yield connection
        except sqlite3.DatabaseError as error:
            if self._path is None:
                raise JournalError(f"Cannot index the journal: {error}. Set TMPDIR to a folder with room.") from error
            if type(error) is sqlite3.DatabaseError and not self._was_damaged:
                self._was_damaged = True
                self.remove()
            else:
                self._is_unusable = self._is_still_there()  # it is read-only, its disk is full, or its lock is stuck
                self._use(None)
            raise TryAgainError from error

    def remove(self) -> None:
        if path := self._path:
            self._use(None)
            with contextlib.suppress(OSError):
                path.unlink()

    def close(self) -> None:
        self._connection.close()

    def _use(self, path: Path | None) -> None:
        connection = _connect(path)
        self._connection.close()
        self._connection, self._path = connection, path

    def _is_still_there(self) -> bool:
        with contextlib.suppress(OSError):
            return bool(self._path and self._opened and os.path.samestat(self._path.lstat(), self._opened))
        return False


def _connect(path: Path | None) -> sqlite3.Connection:
    """Without a path, SQLite keeps the database in memory, and in a temporary file once it is large."""
    connection = sqlite3.connect(path or "", timeout=_WAIT_SECONDS, isolation_level=None, check_same_thread=False)
    with contextlib.suppress(sqlite3.Error):  # the first transaction meets the same error, and deals with it
        connection.execute(f"PRAGMA cache_size = -{_CACHE_KIB}")
        if not connection.execute("PRAGMA page_count").fetchone()[0]:
            connection.execute("PRAGMA auto_vacuum = FULL")  # so that the file shrinks with the journal
    return connection


def _create_like(path: Path, journal: os.stat_result) -> None:
    """The index tells what the journal does, so it is no more readable than that."""
    descriptor = os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600)
    os.close(descriptor)
    mode = stat.S_IMODE(journal.st_mode) & 0o666 | 0o600
    try:
        if hasattr(os, "chown"):
            os.chown(path, journal.st_uid if os.geteuid() == 0 else -1, journal.st_gid, follow_symlinks=False)
    except OSError:
        mode &= ~0o070  # its group is another
    path.chmod(mode)
