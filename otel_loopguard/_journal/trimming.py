"""Keeps a journal under a size, by dropping its oldest lines. It parses nothing, since it runs in the host."""

from __future__ import annotations

import glob
import os
import shutil
from pathlib import Path

from .locking import try_folder_lock
from .replacing import Replacement

_SUFFIX = ".trimming"


def trim_journal(path: Path, max_bytes: int) -> None:
    """If the journal is larger than that, keep the newest lines that fit in half of it.

    Raises `OSError` and `JournalError`.
    """
    if path.stat().st_size <= max_bytes:
        return
    path = path.resolve()
    # Every writer sees the journal fill up at the same moment, and one copy is enough.
    with try_folder_lock(path.parent) as has_lock, path.open("rb") as journal:
        size = os.fstat(journal.fileno()).st_size
        if not has_lock or size <= max_bytes:
            return
        for left_by_a_killed_writer in path.parent.glob(f".{glob.escape(path.name)}.*{_SUFFIX}"):
            left_by_a_killed_writer.unlink(missing_ok=True)
        with Replacement(path, journal, _SUFFIX) as replacement:
            journal.seek(size - max_bytes // 2 - 1)
            journal.readline()
            shutil.copyfileobj(journal, replacement.copy)
            with replacement.holding_writers() as is_ours:
                if is_ours:
                    replacement.finish(rest_from=journal.tell())
