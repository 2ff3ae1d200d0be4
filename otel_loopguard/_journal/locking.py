"""The lock that writers and `prune` take on the journal itself, so that no second file is needed."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

if sys.platform != "win32":
    import fcntl


@contextlib.contextmanager
def locked(descriptor: int) -> Iterator[bool]:
    """Yields False where files cannot be locked: on Windows, and on some network file systems."""
    is_locked = False
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            is_locked = True
    try:
        yield is_locked
    finally:
        if sys.platform != "win32" and is_locked:
            # Closing would not be enough: a child that was forked meanwhile shares the lock.
            fcntl.flock(descriptor, fcntl.LOCK_UN)


@contextlib.contextmanager
def try_folder_lock(folder: Path) -> Iterator[bool]:
    """Yields False at once if another process holds the folder's lock. Where folders cannot be locked, yields True."""
    with contextlib.ExitStack() as stack:
        is_ours = True
        if sys.platform != "win32":
            try:
                stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
            except OSError as error:
                is_ours = not isinstance(error, BlockingIOError)
        yield is_ours


def is_current(descriptor: int, path: Path) -> bool:
    """False when the file has been replaced or removed since it was opened."""
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False
