"""Puts a shorter copy in the place of a journal that is being written to."""

import os
import stat
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from .appending import is_current, locked
from .format import JournalError

# How long a program that takes no lock gets to finish an append that it began on the old file.
_GRACE_SECONDS = 0.1


def replace_journal(path: Path, journal: BinaryIO, suffix: str, kept: Iterable[bytes], rest: Iterable[bytes]) -> bool:
    """Writers go on while `kept` is copied, and wait only for `rest`, which must read `journal` to its end.

    Returns False, and changes nothing, if someone else has replaced the journal.
    """
    descriptor, name = tempfile.mkstemp(suffix, f".{path.name}.", path.parent)
    try:
        with os.fdopen(descriptor, "wb") as copy:
            _write_to_disk(copy, kept)
            with locked(journal.fileno()) as is_locked:
                if not is_locked:
                    raise JournalError(f"Cannot prune {path} safely, because files cannot be locked there.")
                if not is_current(journal.fileno(), path):
                    return False
                _write_to_disk(copy, rest)
                old, new = os.fstat(journal.fileno()), os.fstat(descriptor)
                if sys.platform != "win32":
                    if (old.st_uid, old.st_gid) != (new.st_uid, new.st_gid):
                        os.fchown(descriptor, old.st_uid, old.st_gid)  # or its writers might be shut out
                    os.fchmod(descriptor, stat.S_IMODE(old.st_mode))
                Path(name).replace(path)
    finally:
        Path(name).unlink(missing_ok=True)
    time.sleep(_GRACE_SECONDS)
    if late := journal.read():
        with path.open("ab", buffering=0) as replaced, locked(replaced.fileno()):
            replaced.write(late)
    return True


def _write_to_disk(copy: BinaryIO, lines: Iterable[bytes]) -> None:
    copy.writelines(lines)
    copy.flush()
    os.fsync(copy.fileno())
