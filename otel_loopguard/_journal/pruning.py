"""Removes old loops from a journal that is being written to."""

from __future__ import annotations

import os
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from .format import LOOP_EVENTS, JournalError, Record, header, to_line
from .journal import Journal
from .locking import is_current
from .reader import Reader, cannot_read
from .replacing import Replacement
from .snapshot import NOT_RUNNING, Snapshot

# The latest heartbeats are what keeps the loops of other machines running.
_KEPT_HEARTBEAT_SECONDS = 3600
# Each id that feedback names, with each loop that it stands for.
_JUDGED = """
    SELECT id, id FROM loops WHERE id IN (SELECT id FROM feedback)
    UNION ALL SELECT trace_id, loop_id FROM traces WHERE trace_id IN (SELECT id FROM feedback)"""


class Pruned(NamedTuple):
    loops: int
    events: int
    kept_loops: int
    problems: list[str]


def prune_journal(path: Path, cutoff: float, *, dry_run: bool = False) -> Pruned:
    """Remove the loops that are over and whose last record is before `cutoff`. Unreadable lines are kept."""
    while True:
        try:
            file = path.open("rb")
        except OSError as error:
            raise cannot_read(path, error) from None
        try:
            with file, Journal(path) as journal:
                if pruned := _Pruning(journal, path.resolve(), file, cutoff).run(dry_run=dry_run):
                    return pruned
        except OSError as error:
            raise JournalError(
                f"Cannot prune {path}: {error.strerror or error}. "
                "Pruning needs to write a copy in the same folder, and to give it the same owner."
            ) from None


class _Pruning:
    def __init__(self, journal: Journal, path: Path, file: BinaryIO, cutoff: float) -> None:
        self._journal, self._path, self._file, self._cutoff = journal, path, file, cutoff
        self._old: set[str] = set()
        self._needs_feedback: set[str] = set()
        self._loop_count = self._removed_events = 0

    @property
    def _kept_loops(self) -> int:
        return self._loop_count - len(self._old)

    def run(self, *, dry_run: bool) -> Pruned | None:
        """None if another prune got there first."""
        journal = self._journal
        if not stat.S_ISREG(os.fstat(self._file.fileno()).st_mode):
            raise JournalError(f"Cannot prune {self._path}, which is not a regular file.")
        journal.refresh()
        journal.read(self._choose)
        if not is_current(self._file.fileno(), self._path):
            return None
        problems = journal.problems()
        if self._old and dry_run:
            for _ in self._kept_lines():  # counts the lines that would go
                pass
        elif self._old:
            if not self._rewrite():
                return None
            journal.refresh()  # so that the next reader finds the index ready
        return Pruned(len(self._old), self._removed_events, self._kept_loops, problems)

    def _choose(self, snapshot: Snapshot) -> None:
        """The loops inside a loop that stays stay too."""
        query = f"SELECT id, outer_id FROM loops WHERE updated < ? AND {NOT_RUNNING}"
        outer_ids = dict(snapshot.connection.execute(query, [self._cutoff]))
        old = set(outer_ids)
        while needed := {each for each in old if outer_ids[each] and outer_ids[each] not in old}:
            old -= needed
        self._old, self._loop_count = old, snapshot.count("1")
        self._needs_feedback = {about for about, loop_id in snapshot.connection.execute(_JUDGED) if loop_id not in old}

    def _rewrite(self) -> bool:
        file, end = self._file, self._journal.revision
        with Replacement(self._path, file, ".pruning") as replacement:
            self._copy(replacement.copy)
            with replacement.holding_writers() as is_ours:
                if not is_ours:
                    return False
                late = Reader(offset=file.seek(end)).lines(file)
                if resumed := {each.loop_id for _, each in late if each and each.event in LOOP_EVENTS} & self._old:
                    self._old -= resumed
                    self._needs_feedback |= resumed
                    self._copy(replacement.copy)
                replacement.finish(rest_from=end)
        return True

    def _copy(self, copy: BinaryIO) -> None:
        copy.seek(0)
        copy.truncate()
        if not self._kept_loops and self._journal.problems():
            copy.write(to_line(header("heartbeat", time.time_ns())))  # unreadable lines alone are not a journal
        copy.writelines(self._kept_lines())

    def _kept_lines(self) -> Iterator[bytes]:
        """What has been indexed, less the old loops."""
        reader, end, self._removed_events = Reader(offset=self._file.seek(0)), self._journal.revision, 0
        for line, record in reader.lines(self._file):
            if (beyond := reader.offset - end) > 0:
                yield line[: max(0, len(line) - beyond)]
                return
            if record and self._is_old(record):
                self._removed_events += record.event in LOOP_EVENTS
            else:
                yield line

    def _is_old(self, record: Record) -> bool:
        if record.event in LOOP_EVENTS:
            return record.loop_id in self._old
        if record.event in ("feedback", "outcome"):
            is_needed = record.loop_id in self._needs_feedback
            return not is_needed and (record.loop_id in self._old or record.time < self._cutoff)
        return record.time < min(self._cutoff, time.time() - _KEPT_HEARTBEAT_SECONDS)
