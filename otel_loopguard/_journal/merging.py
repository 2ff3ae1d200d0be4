"""Makes one journal of several files, or of a stream that can be read only once."""

import re
import sqlite3
from collections.abc import Iterator
from typing import BinaryIO

from .format import EVENTS, LOOP_EVENTS, needing_room
from .reader import Reader

HEAD_BYTES = 1 << 16
_EVENT = re.compile(rb'^\s*\{"v":|"event"\s*:\s*"(?:%b)"' % "|".join(EVENTS).encode())
_NEW_IN_FILE = """
    SELECT line FROM lines AS this WHERE rowid BETWEEN ? AND ?
    AND NOT EXISTS (SELECT 1 FROM lines WHERE digest = this.digest AND rowid < ? AND line = this.line)"""


def looks_like_a_journal(head: bytes) -> bool:
    head = head[:HEAD_BYTES]
    return not head.strip() or _EVENT.search(head.replace(b"\0", b"")) is not None


class Merger:
    """A loop can go on from one file into the next, and files can overlap. A record in two files counts once."""

    def __init__(self) -> None:
        self.warnings: list[str] = []
        self.traces: set[str] = set()
        """Those that have loops here, and the ids of loops without a trace."""
        self._files: list[tuple[float, int, int]] = []
        """The time of each one's first record, and its first and last rows."""
        self._rows = 0
        self._database = sqlite3.connect("")
        self._database.executescript("CREATE TABLE lines (digest, line); CREATE INDEX by_digest ON lines (digest)")

    def add(self, name: str, file: BinaryIO) -> None:
        reader, first_row, first_time = Reader(), self._rows + 1, None
        with needing_room(sqlite3.OperationalError):
            for line, record in ((line.strip() + b"\n", record) for line, record in reader.lines(file) if record):
                first_time = first_time or record.time
                self._database.execute("INSERT INTO lines VALUES (?, ?)", (hash(line), line))
                self._rows += 1
                if record.event in LOOP_EVENTS:
                    self.traces.add(record.trace_id or record.loop_id)
        reader.check_is_journal(name)
        self._files.append((first_time or 0.0, first_row, self._rows))
        self.warnings += [f"{name}: {message}" for message in reader.problems()]

    def lines(self) -> Iterator[bytes]:
        """The file that starts earliest comes first."""
        with needing_room(sqlite3.OperationalError):
            for _, first, last in sorted(self._files):
                yield from (line for (line,) in self._database.execute(_NEW_IN_FILE, (first, last, first)))

    def close(self) -> None:
        self._database.close()
