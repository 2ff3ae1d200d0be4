"""Where a journal's lines are: in a named file, or held by this process."""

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
from .format import JournalError, needing_room
from .reader import cannot_read

_BUFFER_BYTES = 1 << 16
_MAX_WAITING_LINES = 100


class Opened(NamedTuple):
    file: BinaryIO
    identity: int
    """Differs when the file has been replaced."""
    size: int
    status: os.stat_result | None = None


class NamedFile(NamedTuple):
    path: Path
    missing_ok: bool

    @contextlib.contextmanager
    def opened(self) -> Iterator[Opened]:
        try:
            if self.missing_ok and not self.path.exists():
                yield Opened(io.BytesIO(), 0, 0)
                return
            with self.path.open("rb", _BUFFER_BYTES) as file:
                status = os.fstat(file.fileno())
                yield Opened(file, status.st_ino, status.st_size, status)
        except OSError as error:
            raise cannot_read(self.path, error) from None

    def append(self, line: bytes) -> None:
        if error := append_lines(self.path, [line])[1]:
            raise JournalError(f"Cannot write the journal {self.path}: {error.strerror or error}.")


class HeldLines:
    """With `max_bytes` they are in memory, and the older half goes at that size. Else they are in a temporary file."""

    def __init__(self, max_bytes: int | None) -> None:
        self.times_halved = 0
        self._max_bytes = max_bytes
        self._file: BinaryIO = tempfile.TemporaryFile() if max_bytes is None else io.BytesIO()  # noqa: SIM115
        # Lines wait here, so that a writer never waits for a reader.
        self._waiting: deque[bytes] = deque()
        self._file_lock = threading.Lock()

    @contextlib.contextmanager
    def opened(self) -> Iterator[Opened]:
        with self._file_lock:
            size = self._take_waiting()
            yield Opened(self._file, self.times_halved, size)

    def append(self, line: bytes) -> None:
        self._waiting.append(line)
        if len(self._waiting) > _MAX_WAITING_LINES and self._file_lock.acquire(blocking=False):
            try:
                self._take_waiting()
            finally:
                self._file_lock.release()

    def extend(self, lines: Iterable[bytes]) -> None:
        for line in lines:
            self.append(line)

    def close(self) -> None:
        self._file.close()

    def _take_waiting(self) -> int:
        """Returns the file's size."""
        with needing_room(OSError):
            self._file.seek(0, os.SEEK_END)
            self._file.writelines(self._waiting.popleft() for _ in range(len(self._waiting)))
            size = self._file.seek(0, os.SEEK_END)
        if self._max_bytes is None or size <= self._max_bytes:
            return size
        self._file.seek(size - self._max_bytes // 2)
        self._file.readline()
        self._file = io.BytesIO(kept := self._file.read())
        self.times_halved += 1
        return len(kept)
