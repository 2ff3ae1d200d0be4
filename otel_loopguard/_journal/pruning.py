"""Removes old loops from a journal that is being written to."""

import os
import stat
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from .appending import is_current
from .format import LOOP_EVENTS, JournalError, Record, header, to_line
from .journal import Journal
from .reader import cannot_read, lines_between
from .replacing import replace_journal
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
                if pruned := _Pruning(journal, file, cutoff).run(path.resolve(), dry_run=dry_run):
                    return pruned
        except OSError as error:
            raise JournalError(
                f"Cannot prune {path}: {error.strerror or error}. "
                "Pruning needs to write a copy in the same folder, and to give it the same owner."
            ) from None


class _Pruning:
    def __init__(self, journal: Journal, file: BinaryIO, cutoff: float) -> None:
        self._journal, self._file, self._cutoff = journal, file, cutoff
        self._removed_events = 0

    def run(self, path: Path, *, dry_run: bool) -> Pruned | None:
        """None if another prune got there first."""
        if not stat.S_ISREG(os.fstat(self._file.fileno()).st_mode):
            raise JournalError(f"Cannot prune {path}, which is not a regular file.")
        self._journal.refresh()
        self._journal.read(self._choose)
        if not is_current(self._file.fileno(), path):
            return None
        if self._old and dry_run:
            for _ in self._kept_lines():  # counts the lines that would go
                pass
        elif self._old:
            if not replace_journal(path, self._file, ".pruning", self._kept_lines(), self._late_lines()):
                return None
            self._journal.refresh()  # so that the next reader finds the index ready
        return Pruned(len(self._old), self._removed_events, self._loop_count - len(self._old), self._problems)

    def _choose(self, snapshot: Snapshot) -> None:
        """The loops inside a loop that stays stay too."""
        query = f"SELECT id, outer_id FROM loops WHERE updated < ? AND {NOT_RUNNING}"
        outer_ids = dict(snapshot.connection.execute(query, [self._cutoff]))
        old = set(outer_ids)
        while needed := {each for each in old if outer_ids[each] and outer_ids[each] not in old}:
            old -= needed
        self._old, self._loop_count = old, snapshot.count("1")
        self._needs_feedback = {about for about, loop_id in snapshot.connection.execute(_JUDGED) if loop_id not in old}
        self._end, self._problems = self._journal.revision, self._journal.problems()

    def _kept_lines(self) -> Iterator[bytes]:
        """What has been indexed, less the old loops."""
        if self._problems and len(self._old) == self._loop_count:
            yield to_line(header("heartbeat", time.time_ns()))  # unreadable lines alone are not a journal
        for _, line, record in lines_between(self._file, 0, self._end):
            if record and self._is_old(record):
                self._removed_events += record.event in LOOP_EVENTS
            else:
                yield line

    def _late_lines(self) -> Iterator[bytes]:
        """What was appended meanwhile, after the past of each old loop that it takes up again."""
        late = lines_between(self._file, self._end, sys.maxsize)
        if resumed := {each.loop_id for _, _, each in late if each and each.event in LOOP_EVENTS} & self._old:
            for _, line, record in lines_between(self._file, 0, self._end):
                if record and record.loop_id in resumed and self._is_old(record):
                    self._removed_events -= record.event in LOOP_EVENTS
                    yield line
            self._old -= resumed
        self._file.seek(self._end)
        yield from self._file

    def _is_old(self, record: Record) -> bool:
        if record.event in LOOP_EVENTS:
            return record.loop_id in self._old
        if record.event in ("feedback", "outcome"):
            is_needed = record.loop_id in self._needs_feedback
            return not is_needed and (record.loop_id in self._old or record.time < self._cutoff)
        return record.time < min(self._cutoff, time.time() - _KEPT_HEARTBEAT_SECONDS)
