"""Streams the records of a journal. A line that cannot be read is reported, and costs no other line."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import BinaryIO

from .._encodings import is_utf16
from .format import JournalError, NotARecordError, Record, to_record

MAX_LINE_BYTES = 1 << 20
_MAX_EXAMPLES = 3
_MAX_FALSE_STARTS = 8
_RECORD_START = re.compile(r'\{\s*"(?:v|timestamp|event|loopId)"')
# Nothing, the first few characters of a record, or its end.
_RECORD_PIECE = re.compile(r'^(?:\{\s*(?:"\w*)?)?$|"(?:loopId|process)":.*\}$')
_NEWLINE = ord("\n")
_LINE_ENDS = ("\n", "\r\n", "")
_DECODER = json.JSONDecoder()


@dataclass(slots=True)
class Problems:
    """What a reading could not use."""

    count: int = 0
    examples: list[str] = field(default_factory=list)
    dropped: int = 0
    """Events that writers say they could not write."""

    def add(self, line_number: int, problem: str) -> None:
        self.count += 1
        if len(self.examples) < _MAX_EXAMPLES:
            self.examples.append(f"line {line_number}: {problem}")

    def messages(self) -> list[str]:
        """For people. Empty when nothing was wrong."""
        messages = list(self.examples)
        if self.count > len(messages):
            messages.append(f"and {self.count - len(messages):,} more problems with lines")
        if self.dropped:
            messages.append(f"{self.dropped:,} events were dropped before they were written, so counts may be low")
        return messages


def cannot_read(path: str | os.PathLike[str], error: OSError) -> JournalError:
    cure = "Give the file that your program writes to, by LOOPGUARD_JOURNAL or LoopGuardProcessor(journal=...)."
    return JournalError(f"Cannot read the journal {path}: {error.strerror or error}. {cure}")


@dataclass(slots=True)
class Reader:
    """Keeps its place, so that it can go on when the file has grown."""

    problems: Problems = field(default_factory=Problems)
    offset: int = 0
    line_number: int = 1
    has_records: bool = False
    has_foreign_lines: bool = False
    """Whether a line was neither a record nor a piece of one."""

    def records(self, file: BinaryIO, *, may_grow: bool = False) -> Iterator[Record]:
        for _, records in self.lines(file, may_grow=may_grow):
            yield from records

    def lines(self, file: BinaryIO, *, may_grow: bool = False) -> Iterator[tuple[bytes, list[Record]]]:
        """Each line and its records, from the file's position, which must be `offset`.

        `may_grow` leaves a half-written last line for the next call.
        """
        while line := file.readline(MAX_LINE_BYTES):
            if self.offset == 0 and is_utf16(line):
                raise JournalError("The journal is in UTF-16 or UTF-32. Save it as UTF-8.")
            is_ended = line[-1] == _NEWLINE
            is_last = not is_ended and may_grow and len(line) < MAX_LINE_BYTES
            if is_last and not (line := _finished_part(line)):
                return
            records = self._parse(line)
            self.offset += len(line)
            self.line_number += is_ended
            yield line, records
            if is_last:
                return

    def check_is_journal(self, path: str | os.PathLike[str]) -> None:
        """A file of nothing but torn records is one: it was pruned, or its disk was full from the start."""
        if self.has_foreign_lines and not self.has_records:
            raise JournalError(
                f"{path} is not a journal, which has one JSON object a line with timestamp, event and loopId "
                f"({self.problems.examples[0]})."
            )

    def _parse(self, line: bytes) -> list[Record]:
        try:
            text = line.decode()
        except UnicodeDecodeError:
            text = line.decode(errors="replace")
            self._complain("it is not UTF-8, so some characters were replaced")
        try:
            value, end = _DECODER.raw_decode(text)
            found = [value] if text[end:] in _LINE_ENDS else self._salvage(text)
        except (ValueError, RecursionError):
            found = self._salvage(text)
        records = []
        for fields in found:
            try:
                record = to_record(fields, self._complain)
            except NotARecordError as error:
                self._complain(f"skipped, because {error}")
                self.has_foreign_lines = True
                continue
            records.append(record)
            self.has_records = True
            if record.event == "dropped":
                self.problems.dropped += record.count
        return records

    def _salvage(self, text: str) -> list[object]:
        """The whole records in a line that is not JSON, as when a writer went on straight after a torn one."""
        with contextlib.suppress(ValueError, RecursionError):
            return [_DECODER.decode(text)]  # it only has blanks around it
        found, rest, position = [], [], 0
        for start, end, fields in _objects_in(text):
            found.append(fields)
            rest.append(text[position:start])
            position = end
        if "".join([*rest, text[position:]]).strip("\ufeff \t\r\n"):
            self.has_foreign_lines |= not _is_piece_of_a_record(text)
            cause = "is over 1 MiB" if len(text) >= MAX_LINE_BYTES else "is torn, or is not JSON"
            self._complain(f"part of it was skipped, because it {cause}" if found else f"skipped, because it {cause}")
        return found

    def _complain(self, problem: str) -> None:
        self.problems.add(self.line_number, problem)


def _objects_in(text: str) -> Iterator[tuple[int, int, object]]:
    """The start, end and value of each JSON object that begins like a record."""
    position = false_starts = 0
    while false_starts < _MAX_FALSE_STARTS and (match := _RECORD_START.search(text, position)):
        try:
            fields, position = _DECODER.raw_decode(text, match.start())
        except (ValueError, RecursionError):
            position, false_starts = match.end(), false_starts + 1
        else:
            yield match.start(), position, fields


def _is_piece_of_a_record(text: str) -> bool:
    return bool(_RECORD_START.search(text) or _RECORD_PIECE.search(text.strip("\ufeff\0 \t\r\n")))


def _finished_part(line: bytes) -> bytes:
    """A last line without its newline, less the record that may still be being written."""
    text = line.decode("latin-1")  # so that a position in the text is one in the bytes
    whole = (end for _, end, fields in _objects_in(text) if isinstance(fields, dict) and "loopId" in fields)
    if end := max(whole, default=0):
        return line[:end] if text[end:].strip() else line
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return b"" if text.lstrip().startswith("{") else line
    return line
