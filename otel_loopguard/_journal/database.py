"""Where the index is kept: beside the journal if that works, and else in a database of this process's own."""

from __future__ import annotations

import contextlib
import os
import sqlite3
import stat
from collections.abc import Iterator
from pathlib import Path

from . import tables

# A smaller journal is read in a moment, so it gets no second file.
_MIN_INDEXED_BYTES = 256 * 1024
_WAIT_SECONDS = 15.0
_CACHE_KIB = 32 * 1024
# SQLite's names for a database that goes to a temporary file when it is large, and for one that never does.
_TEMPORARY, _IN_MEMORY = "", ":memory:"


class TryAgainError(Exception):
    """The transaction was undone, and what was wrong has been dealt with. The index may now be empty."""


def index_path(journal: Path) -> Path:
    """Hidden, so that `loops.jsonl*` does not match it."""
    real = Path(os.path.realpath(journal))
    return real.with_name(f".{real.name}.index")


class Database:
    """Any number of processes can share the file. SQLite's locks make them take turns at writing.

    It keeps SQLite's rollback journal, because a write-ahead log needs a writable folder and a local disk.
    """

    def __init__(self) -> None:
        self._location: Path | str = _TEMPORARY
        self._connection = _connect(_TEMPORARY)
        self._opened: os.stat_result | None = None
        self._has_left_the_file = self._has_removed_the_file = False

    def move_beside(self, journal: Path, status: os.stat_result) -> None:
        """Use the file beside this journal, if one is wanted and can be had."""
        path = index_path(journal)
        if self._has_left_the_file or (path == self._location and self._is_still_there()):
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
        connection = self._connection
        try:
            with connection:
                connection.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
                yield connection
        except sqlite3.DatabaseError as error:
            if self._location == _IN_MEMORY:
                raise
            self._recover(error)
            raise TryAgainError from error

    def remove(self) -> None:
        if isinstance(path := self._location, Path):
            self._use(_TEMPORARY)
            with contextlib.suppress(OSError):
                path.unlink()

    def close(self) -> None:
        self._connection.close()

    def _recover(self, error: sqlite3.DatabaseError) -> None:
        if not isinstance(self._location, Path):
            self._use(_IN_MEMORY)
        elif not self._is_still_there():
            self._use(_TEMPORARY)
        elif "locked" in str(error) and self._was_written_meanwhile():
            pass  # another reader is building it
        elif type(error) is sqlite3.DatabaseError and not self._has_removed_the_file:
            self._has_removed_the_file = True  # it is damaged
            self.remove()
        else:
            self._go_on_with_a_copy()

    def _go_on_with_a_copy(self) -> None:
        """The file is read-only, its disk is full, or a process that holds its lock has been suspended."""
        self._has_left_the_file = True
        copy = _connect(_TEMPORARY)
        with contextlib.suppress(sqlite3.Error), self._connection as shared:
            shared.execute("PRAGMA busy_timeout = 1000")
            shared.execute("BEGIN")
            shared.execute("PRAGMA user_version")  # takes the lock, for which `backup` would wait for ever
            shared.backup(copy)
        self._connection.close()
        self._connection, self._location = copy, _TEMPORARY

    def _use(self, location: Path | str) -> None:
        connection = _connect(location)
        self._connection.close()
        self._connection, self._location = connection, location

    def _is_still_there(self) -> bool:
        now = self._status()
        return now is not None and self._opened is not None and os.path.samestat(now, self._opened)

    def _was_written_meanwhile(self) -> bool:
        before, self._opened = self._opened, self._status()
        return before is not None and self._opened is not None and before.st_mtime_ns != self._opened.st_mtime_ns

    def _status(self) -> os.stat_result | None:
        try:
            return Path(self._location).lstat()
        except OSError:
            return None


def is_of_this_version(connection: sqlite3.Connection) -> bool:
    return bool(connection.execute("PRAGMA user_version").fetchone()[0] == tables.VERSION)


def start_empty(connection: sqlite3.Connection) -> None:
    for (name,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
        connection.execute('DROP TABLE "{}"'.format(name.replace('"', '""')))
    for statement in tables.SCHEMA:
        connection.execute(statement)
    connection.execute(f"PRAGMA user_version = {tables.VERSION}")


def _connect(location: Path | str) -> sqlite3.Connection:
    connection = sqlite3.connect(location, timeout=_WAIT_SECONDS, isolation_level=None, check_same_thread=False)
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
