"""Puts a shorter copy in the place of a journal that is being written to.

The long work, reading and copying, is done without the lock. Writers wait only while what they appended meanwhile
is copied and the copy takes the journal's place.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from .format import JournalError
from .locking import is_current, locked

# How long a program that takes no lock gets to finish an append that it began on the old file.
_GRACE_SECONDS = 0.1


class Replacement:
    """Write to `copy`, and then call `finish` inside `holding_writers`. Otherwise the journal stays as it was."""

    def __init__(self, path: Path, journal: BinaryIO, suffix: str) -> None:
        self._path, self._journal = path, journal
        descriptor, name = tempfile.mkstemp(suffix, f".{path.name}.", path.parent)
        self.copy, self._copy_path = os.fdopen(descriptor, "wb"), Path(name)
        self._is_finished = False

    def __enter__(self) -> Replacement:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.copy.close()
        finally:
            self._copy_path.unlink(missing_ok=True)
        if self._is_finished:
            self._copy_late_lines()

    @contextlib.contextmanager
    def holding_writers(self) -> Iterator[bool]:
        """Yields False if the journal has been replaced by someone else."""
        self._sync()
        with locked(self._journal.fileno()) as is_locked:
            if not is_locked:
                raise JournalError(f"Cannot prune {self._path} safely, because files cannot be locked there.")
            yield is_current(self._journal.fileno(), self._path)

    def finish(self, rest_from: int) -> None:
        self._journal.seek(rest_from)
        shutil.copyfileobj(self._journal, self.copy)
        self._sync()
        old, new = os.fstat(self._journal.fileno()), os.fstat(self.copy.fileno())
        if sys.platform != "win32" and (old.st_uid, old.st_gid) != (new.st_uid, new.st_gid):
            os.fchown(self.copy.fileno(), old.st_uid, old.st_gid)  # or its writers might be shut out
        self._copy_path.chmod(stat.S_IMODE(old.st_mode))
        self._copy_path.replace(self._path)
        self._is_finished = True

    def _sync(self) -> None:
        self.copy.flush()
        os.fsync(self.copy.fileno())

    def _copy_late_lines(self) -> None:
        time.sleep(_GRACE_SECONDS)
        if late := self._journal.read():
            with self._path.open("ab", buffering=0) as journal, locked(journal.fileno()):
                journal.write(late)
