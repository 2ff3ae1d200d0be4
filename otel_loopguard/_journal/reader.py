"""Streams the records of a journal. A line that cannot be read is reported, and costs no other line."""

import contextlib
import functools
import json
import os
from collections.abc import Iterator
from datetime import datetime, timezone
from typing import Any, BinaryIO

import msgspec

from .format import EARLIEST, EVENTS, LATEST, VERSION, JournalError, Record, storable

_MAX_LINE_BYTES = 1 << 20
_MAX_EXAMPLES = 3
_ABOUT_NO_LOOP = ("quota", "heartbeat", "dropped")
_DECODER = msgspec.json.Decoder(Record)
_fields_of = functools.cache(msgspec.structs.fields)


def cannot_read(path: str | os.PathLike[str], error: OSError) -> JournalError:
    cure = "Give the file that your program writes to, by LOOPGUARD_JOURNAL or LoopGuardProcessor(journal=...)."
    return JournalError(f"Cannot read the journal {path}: {error.strerror or error}. {cure}")


class Reader(msgspec.Struct):
    """Keeps its place, so that it can go on when the file has grown."""

    offset: int = 0
    line_number: int = 1
    has_records: bool = False
    has_foreign_lines: bool = False
    """Whether a line was neither a record nor the start of one."""
    problem_count: int = 0
    examples: list[str] = []
    dropped: int = 0
    """Events that writers say they could not write."""

    def lines(self, file: BinaryIO, *, may_grow: bool = False) -> Iterator[tuple[bytes, Record | None]]:
        """From the file's position, which must be `offset`. `may_grow` leaves a half-written last line unread."""
        while line := file.readline(_MAX_LINE_BYTES):
            is_ended = line.endswith(b"\n")
            is_last = not is_ended and len(line) < _MAX_LINE_BYTES
            if is_last and may_grow and line.startswith(b"{") and not Reader().parse(line):
                return
            record = self.parse(line)
            self.offset += len(line)
            self.line_number += is_ended
            yield line, record

    def parse(self, line: bytes) -> Record | None:
        try:
            try:
                record = _DECODER.decode(line)
            except (ValueError, RecursionError):
                if not line.strip():
                    return None
                record = self._without_wrong_fields(json.loads(line))
            if not EARLIEST <= record.timestamp <= LATEST:
                raise ValueError("its timestamp must be from 1970 to 9998")
            if not record.loop_id and record.event not in _ABOUT_NO_LOOP:
                raise ValueError("it has no loopId")
        except (json.JSONDecodeError, UnicodeError, RecursionError):
            self.has_foreign_lines |= not line.startswith(b"{")
            self._complain("skipped, because it is torn, is over 1 MiB, or is not JSON in UTF-8")
            return None
        except ValueError as error:
            self.has_foreign_lines = True
            self._complain(f"skipped, because {error}")
            return None
        self.has_records = True
        if record.event == "dropped":
            self.dropped += record.count
        return record

    def problems(self) -> list[str]:
        """For people. Empty when nothing was wrong."""
        messages = list(self.examples)
        if self.problem_count > len(messages):
            messages.append(f"and {self.problem_count - len(messages):,} more problems with lines")
        if self.dropped:
            messages.append(f"{self.dropped:,} events were dropped before they were written, so counts may be low")
        return messages

    def check_is_journal(self, path: str | os.PathLike[str]) -> None:
        if self.has_foreign_lines and not self.has_records:
            raise JournalError(
                f"{path} is not a journal, which is UTF-8 and has one JSON object a line, with timestamp, event and "
                f"loopId ({self.examples[0]})."
            )

    def _without_wrong_fields(self, given: Any) -> Record:
        """Raises `ValueError` if what is left is not a record."""
        if not isinstance(given, dict):
            raise ValueError("it is not a JSON object")
        if given.pop("v", VERSION) not in (VERSION, str(VERSION)):
            raise ValueError(f"its format version is not {VERSION}; upgrade otel-loopguard")
        if not isinstance(event := given.get("event"), str) or event not in EVENTS:
            raise ValueError("it has no event" if event is None else f"its event {event!r:.40} is unknown")
        given = json.loads(storable(json.dumps(given, ensure_ascii=False)))
        checked: dict[str, Any] = {"timestamp": self._moment(given.pop("timestamp", None))}
        for field in _fields_of(Record):
            if (value := given.get(field.encode_name)) is not None:
                is_number_for_text = type(value) is int and field.type in (str, str | None)
                try:
                    checked[field.name] = msgspec.convert(
                        str(value) if is_number_for_text else value, field.type, strict=False
                    )
                except msgspec.ValidationError as error:
                    self._complain(f"{field.encode_name} was ignored: {error!s:.80}")
        return Record(**checked)

    def _moment(self, text: object) -> datetime:
        with contextlib.suppress(msgspec.ValidationError):
            moment = msgspec.convert(text, datetime)
            if moment.tzinfo is None:
                self._complain("its timestamp has no time zone, and was taken as UTC")
            return moment.replace(tzinfo=moment.tzinfo or timezone.utc)
        raise ValueError(f"its timestamp must be like 2026-01-31T09:30:00Z, not {text!r:.40}")

    def _complain(self, problem: str) -> None:
        self.problem_count += 1
        if len(self.examples) < _MAX_EXAMPLES:
            self.examples.append(f"line {self.line_number}: {problem}")


def lines_between(file: BinaryIO, start: int, end: int) -> Iterator[tuple[int, bytes, Record | None]]:
    """Each line with its offset, and its record if it has one."""
    reader, offset = Reader(), file.seek(start)
    while offset < end and (line := file.readline(min(_MAX_LINE_BYTES, end - offset))):
        yield offset, line, reader.parse(line)
        offset += len(line)
