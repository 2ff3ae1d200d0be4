"""Reads a transcript line by line, from its start or from where an earlier process left off."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from ..._core.steps import Usage
from . import claude_code, codex, gemini
from .entries import Entry, Line, Reply

Reader = claude_code.ClaudeCodeReader | codex.CodexReader | gemini.GeminiReader

READERS: dict[str, Callable[[], Reader]] = {
    "claude-code": claude_code.ClaudeCodeReader,
    "codex": codex.CodexReader,
    "gemini": gemini.GeminiReader,
}
_REMEMBERED_REPLIES = 8


def parse(text: bytes) -> list[Line]:
    """The objects on a line. Raises `ValueError` or `RecursionError` if it is damaged."""
    try:
        return [msgspec.json.decode(text)]
    except ValueError:
        # Some lines hold two objects, and some half of a surrogate pair, where the agent cut a text short.
        rest, found = text.decode("utf-8-sig", errors="replace").strip(), []
        while rest:
            line, end = json.JSONDecoder().raw_decode(rest)
            found.append(line)
            rest = rest[end:].lstrip()
        return found


def entries_in(text: bytes, reader: Reader) -> list[Entry]:
    """A line of a kind or a shape that is not known has none. Raises as `parse` does."""
    entries: list[Entry] = []
    for line in parse(text):
        try:
            entries += reader.read(line)
        except (LookupError, TypeError, AttributeError):
            continue
    return entries


class Position(Struct, omit_defaults=True):
    """How far a transcript has been read. It holds none of its text, and msgspec can save it."""

    reader: Reader
    offset: int = 0
    counted: dict[str, Usage] = {}
    """For the latest replies, by id."""

    @classmethod
    def start(cls, agent: str) -> Position:
        return cls(READERS[agent]())


def read_on(path: str | Path, position: Position) -> Iterator[Entry]:
    """What the new, whole lines hold. A reply's usage is what has not been given before. Raises `OSError`.

    It moves `position` on. A sub-agent's entries have a `thread`.
    """
    with Path(path).open("rb") as file:
        file.seek(position.offset)
        for text in file:
            if not text.endswith(b"\n"):
                return
            position.offset += len(text)
            with suppress(ValueError, RecursionError):
                for entry in entries_in(text, position.reader):
                    if isinstance(entry, Reply):
                        entry.usage = entry.usage and _new_usage(entry.id, entry.usage, position.counted)
                    yield entry


def _new_usage(reply_id: str, usage: Usage, counted: dict[str, Usage]) -> Usage | None:
    before = counted.get(reply_id, Usage())
    if usage.tokens <= before.tokens:
        return None
    counted[reply_id] = usage
    if len(counted) > _REMEMBERED_REPLIES:
        del counted[next(iter(counted))]
    return usage.minus(before) if before.tokens else usage
