"""Where the dashboard's loops come from: a journal file, or a guard in this process."""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from pathlib import Path
from typing import BinaryIO

from .._journal.format import JournalError, NotARecordError, Record, to_record
from .._journal.ledger import Ledger
from .._journal.processes import this_process
from .._journal.reader import Problems, Reader, cannot_read
from .._loops.events import Event
from .._outputs.journal_lines import fields_of

MAX_LOOPS = 2000
_MAX_POINTS = 200
_MAX_EVENTS = 200
_READING_SECONDS = 0.5
_BOOKMARK_BYTES = 256


class Feed:
    """The latest loops and events. Hold `lock` to use any of it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.journal: Path | None = None
        self.generation = 0
        """Goes up when all that was known is forgotten."""
        self._clear()

    def refresh(self) -> None:
        """Take in what is new, or a part of it: `progress` then stays under 1."""

    def _clear(self) -> None:
        self.generation += 1
        self.ledger = Ledger(lambda _: _MAX_POINTS)
        self.events: deque[tuple[int, Record]] = deque(maxlen=_MAX_EVENTS)
        self.problems = Problems()
        self.error: str | None = None
        self.progress = 1.0
        self.has_forgotten = False

    def _add(self, record: Record) -> None:
        self.ledger.add(record)
        # In a loop with iterations, a bare model call would only repeat the line of its iteration.
        is_repeat = record.event == "step" and not record.tools and self.ledger.loops[record.loop_id].iterations.count
        if record.is_about_a_loop and not is_repeat:
            record.fields = {}
            self.events.append((self.ledger.revision, record))
        if len(self.ledger.loops) > MAX_LOOPS * 1.25:
            self.ledger.keep_latest(MAX_LOOPS, time.time())
            self.has_forgotten = True


class EventFeed(Feed):
    """Give `listen` the events of a tracker."""

    def __init__(self) -> None:
        super().__init__()
        self._process = this_process()

    def listen(self, event: Event) -> None:
        if fields := fields_of(event):
            try:
                record = to_record(fields, lambda _: None)
            except NotARecordError:
                return  # a sender's clock gave it a time that is no date
            record.process = self._process
            with self.lock:
                self._add(record)


class JournalFeed(Feed):
    """Follows a file, which need not exist yet, and which may be pruned, emptied or replaced at any time."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.journal = self._path = path
        self._reader = Reader(self.problems)
        self._bookmark: tuple[int, bytes] | None = None

    def refresh(self) -> None:
        self.error, self.progress = None, 1.0
        try:
            with self._path.open("rb") as file:
                self._read(file)
        except FileNotFoundError:
            self._start_again()
        except OSError as error:
            self.error = str(cannot_read(self._path, error))
        except JournalError as error:
            self.error = str(error)

    def _read(self, file: BinaryIO) -> None:
        if self._bookmark != self._bookmark_in(file):
            self._start_again()
        file.seek(self._reader.offset)
        deadline = time.monotonic() + _READING_SECONDS
        for _, records in self._reader.lines(file, may_grow=True):
            for record in records:
                self._add(record)
            if time.monotonic() > deadline:
                self.progress = self._reader.offset / max(self._reader.offset, os.fstat(file.fileno()).st_size)
                break
        self._bookmark = self._bookmark_in(file)
        self._reader.check_is_journal(self._path)

    def _bookmark_in(self, file: BinaryIO) -> tuple[int, bytes]:
        """The file's identity and the bytes last read, which differ if it was emptied and has grown again."""
        length = min(self._reader.offset, _BOOKMARK_BYTES)
        file.seek(self._reader.offset - length)
        return os.fstat(file.fileno()).st_ino, file.read(length)

    def _start_again(self) -> None:
        if self._reader.offset:
            self._clear()
            self._reader = Reader(self.problems)
