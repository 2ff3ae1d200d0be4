"""Appends whole lines to a journal that other processes append to, prune and rotate."""

from __future__ import annotations

import os
from pathlib import Path

from .locking import is_current, locked

OPEN_FLAGS = os.O_RDWR | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0)


def append_lines(path: Path, lines: list[bytes]) -> tuple[int, OSError | None]:
    """Returns how many lines got there. The file is opened each time, so it may be pruned, moved or removed."""
    data, done = b"".join(lines), 0
    try:
        while done < len(data):
            descriptor = os.open(path, OPEN_FLAGS, 0o666)
            try:
                with locked(descriptor):
                    if is_current(descriptor, path):
                        _end_torn_line(descriptor)
                        while done < len(data):
                            done += os.write(descriptor, data[done:])
            finally:
                os.close(descriptor)
    except OSError as error:
        # A record that lacks only its newline is whole.
        return data.count(b"\n", 0, done + 1), error
    return len(lines), None


def _end_torn_line(descriptor: int) -> None:
    if os.fstat(descriptor).st_size:
        os.lseek(descriptor, -1, os.SEEK_END)
        if os.read(descriptor, 1) != b"\n":
            os.write(descriptor, b"\n")
