"""The transcripts among a recording's files. Each is read only when its turns are played."""

import os
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from ..transcripts.entries import Entry
from ..transcripts.lines import READERS, Reader, entries_in
from ..transcripts.places import agent_of, project_beside
from ..transcripts.turns import Turn, turns_in
from .errors import RecordingError
from .files import STANDARD_INPUT, Input, name_of, open_input

_LINES_BETWEEN_REPORTS = 5000
_TABLES = """
CREATE TABLE transcripts (path BLOB UNIQUE, rank INTEGER, modified REAL);
CREATE TABLE replies (key BLOB PRIMARY KEY) WITHOUT ROWID;
"""
# What is repeated counts in the file that is read first: a sub-agent's own, and the one that was resumed or forked.
_IN_ORDER = "SELECT path FROM transcripts ORDER BY rank, modified, path"
# These are named as sub-agents are, but begin with a copy of the conversation.
_COPIES = ("agent-aside_question", "agent-acompact", "agent-aprompt_suggestion")


class Transcripts:
    """Iterate over it once. A reply that several files have is in one turn only."""

    def __init__(
        self, database: sqlite3.Connection, progress: Callable[[str], None], warn: Callable[[str], None]
    ) -> None:
        self.count = self._lines = 0
        self.read: Counter[str] = Counter()
        """How many files of each agent have been read."""
        self._database, self._progress, self._warn = database, progress, warn
        self._piped: list[Turn] = []
        database.executescript(_TABLES)

    def add(self, path: str, since: float = 0) -> None:
        """Unless it was last written before `since`."""
        file, modified = os.path.realpath(path), since
        with suppress(OSError):  # reading it will say what is wrong
            modified = os.stat(file).st_mtime  # noqa: PTH116
        if since and modified < since:
            return
        name = os.path.basename(file)  # noqa: PTH119
        rank = 2 if name.startswith(_COPIES) else 0 if name.startswith("agent-") else 1
        row = os.fsencode(file), rank, modified
        self.count += self._database.execute("INSERT OR IGNORE INTO transcripts VALUES (?, ?, ?)", row).rowcount

    def add_stream(self, path: str, stream: Input) -> None:
        """A pipe cannot be opened again, so it is read now."""
        if path != STANDARD_INPUT and Path(path).is_file():
            self.add(path)
        else:
            self.count += 1
            self._piped += self._turns(name_of(path), stream)

    def __iter__(self) -> Iterator[Turn]:
        yield from self._piped
        for (path,) in self._database.execute(_IN_ORDER):
            try:
                with open_input(name := os.fsdecode(path)) as stream:
                    yield from self._turns(name, stream)
            except RecordingError as error:
                self._warn(f"{error}. It was skipped")

    def _turns(self, name: str, stream: Input) -> Iterator[Turn]:
        if (agent := agent_of(stream.head)) is None:
            if stream.head.strip():
                self._warn(f"{name} is damaged, or no transcript of Claude Code, Codex or Gemini CLI. It was skipped")
            return
        self.read[agent] += 1
        reader = READERS[agent]()
        is_one_document = stream.head[:16].partition(b"\n")[0].strip() == b"{"
        for turn in turns_in(self._entries(name, [stream.read()] if is_one_document else stream, reader)):
            turn.steps = {reply: step for reply, step in turn.steps.items() if not step.key or self._is_new(step.key)}
            if turn.steps:
                reader.project = reader.project or project_beside(name)
                turn.agent, turn.project, turn.file = agent, reader.project, name
                yield turn

    def _entries(self, name: str, lines: Iterable[bytes], reader: Reader) -> Iterator[Entry]:
        damaged = first = 0
        for number, text in enumerate(lines, 1):
            self._lines += 1
            if self._lines % _LINES_BETWEEN_REPORTS == 0:
                self._progress(f"Reading transcript {self.read.total():,} of {self.count:,}: {self._lines:,} lines")
            try:
                yield from entries_in(text, reader)
            except (ValueError, RecursionError):
                damaged, first = damaged + 1, first or number
        if damaged:
            self._warn(f"{name}: lines that are damaged or cut short were skipped ({damaged:,}, from line {first:,})")

    def _is_new(self, key: str) -> bool:
        row = (key.encode(errors="replace"),)
        return self._database.execute("INSERT OR IGNORE INTO replies VALUES (?)", row).rowcount > 0
