"""Where a journal's lines are: in a named file, or held by this process."""

from __future__ import annotations

import contextlib
import io
import os
import tempfile
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from .appending import append_lines
from .format import JournalError
from .reader import cannot_read

_BUFFER_BYTES = 1 << 16


class Opened(NamedTuple):
    file: BinaryIO
    identity: int
    """Differs when the file has been replaced."""
    size: int
    status: os.stat_result | None = None


class NamedFile:
    has_forgotten = False

    def __init__(self, path: Path, *, missing_ok: bool) -> None:
        self.path: Path | None = path
        self._path, self._missing_ok = path, missing_ok

    @contextlib.contextmanager
    def opened(self) -> Iterator[Opened]:
        try:
            if self._missing_ok and not self._path.exists():
                yield Opened(io.BytesIO(), 0, 0)
                return
            with self._path.open("rb", _BUFFER_BYTES) as file:
                status = os.fstat(file.fileno())
                yield Opened(file, status.st_ino, status.st_size, status)
        except OSError as error:
            raise cannot_read(self._path, error) from None

    def append(self, line: bytes) -> None:
        if error := append_lines(self._path, [line])[1]:
            raise JournalError(f"Cannot write the journal {self._path}: {error.strerror or error}.")

    def close(self) -> None:
        pass


class HeldLines:
    """With `max_bytes` they are in memory, and the older half goes at that size. Else they are in a temporary file."""

    path: Path | None = None

    def __init__(self, max_bytes: int | None) -> None:
        self.has_forgotten = False
        self._max_bytes = max_bytes
        self._file: BinaryIO = tempfile.TemporaryFile() if max_bytes is None else io.BytesIO()  # noqa: SIM115
        self._identity = 0
        # Lines wait here, so that a writer never waits for a reader.
        self._waiting: deque[bytes] = deque()
        self._waiting_bytes = 0
        self._file_lock = threading.Lock()

    @contextlib.contextmanager
    def opened(self) -> Iterator[Opened]:
        with self._file_lock:
            identity, size = self._take_waiting()
            yield Opened(self._file, identity, size)

    def append(self, line: bytes) -> None:
        self._waiting.append(line)
        self._waiting_bytes += len(line)
        if self._waiting_bytes > 1 << 16 and self._file_lock.acquire(blocking=False):
            try:
                self._take_waiting()
            finally:
                self._file_lock.release()

    def extend(self, lines: Iterable[bytes]) -> None:
        for line in lines:
            self.append(line)

    def close(self) -> None:
        self._file.close()

    def _take_waiting(self) -> tuple[int, int]:
        """Returns the file's identity and size."""
        file, self._waiting_bytes = self._file, 0
        try:
            file.seek(0, os.SEEK_END)
            file.writelines(self._waiting.popleft() for _ in range(len(self._waiting)))
            size = file.seek(0, os.SEEK_END)
        except OSError as error:
            raise JournalError(
                f"Cannot write a temporary file: {error.strerror}. Set TMPDIR to a roomier folder."
            ) from None
        if self._max_bytes is not None and size > self._max_bytes:
            file.seek(size - self._max_bytes // 2)
            file.readline()
            self._file = io.BytesIO(kept := file.read())
            self._identity, self.has_forgotten, size = self._identity + 1, True, len(kept)
        return self._identity, size


Source = NamedFile | HeldLines
