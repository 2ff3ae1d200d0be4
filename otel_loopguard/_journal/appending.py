"""Appends whole lines to a journal that other processes append to, prune and rotate."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

if sys.platform != "win32":
    import fcntl


def append_lines(path: Path, lines: list[bytes]) -> tuple[int, OSError | None]:
    """Returns how many lines got there. The file is opened each time, so it may be pruned, moved or removed."""
    data, done = b"".join(lines), 0
    try:
        while done < len(data):
            with path.open("a+b", buffering=0) as file, locked(file.fileno()):
                if is_current(file.fileno(), path):
                    _end_torn_line(file.fileno())
                    while done < len(data):
                        done += os.write(file.fileno(), data[done:])
    except OSError as error:
        # A record that lacks only its newline is whole.
        return data.count(b"\n", 0, done + 1), error
    return len(lines), None


@contextlib.contextmanager
def locked(descriptor: int, *, waits: bool = True) -> Iterator[bool]:
    """Yields False where files cannot be locked: on Windows, and on some network file systems.

    Without `waits`, it raises `BlockingIOError` if another process has the lock.
    """
    with contextlib.ExitStack() as stack:
        is_locked = False
        if sys.platform != "win32":
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX if waits else fcntl.LOCK_EX | fcntl.LOCK_NB)
                # Closing would not be enough: a child that was forked meanwhile shares the lock.
                stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
                is_locked = True
            except OSError as error:
                if isinstance(error, BlockingIOError):
                    raise
        yield is_locked


def is_current(descriptor: int, path: Path) -> bool:
    """False when the file has been replaced or removed since it was opened."""
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


def _end_torn_line(descriptor: int) -> None:
    if os.fstat(descriptor).st_size:
        os.lseek(descriptor, -1, os.SEEK_END)
        if os.read(descriptor, 1) != b"\n":
            os.write(descriptor, b"\n")
