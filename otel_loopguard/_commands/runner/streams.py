"""Reads a command's output as it comes. Readers see all of it, and only its start and end are kept."""

import re
from collections.abc import Callable

_HEAD_BYTES = 64 << 10
_TAIL_BYTES = 1 << 20
_BLOCK_BYTES = 8 << 20
MAX_LINE_BYTES = 64 << 20
_COLOURS = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")

Reader = Callable[[str, bool], None]
"""Takes a block of whole lines, and whether it is the last. Only a line over `MAX_LINE_BYTES` is split."""


class Excerpt:
    """The start and the end of a text of any length."""

    def __init__(self) -> None:
        self._data, self._dropped = bytearray(), 0

    def add(self, text: str) -> None:
        self._data += text.encode(errors="replace")
        if (excess := len(self._data) - _HEAD_BYTES - _TAIL_BYTES) > 0:
            del self._data[_HEAD_BYTES : _HEAD_BYTES + excess]
            self._dropped += excess

    def text(self) -> str:
        gap = f"\n[{self._dropped:,} bytes left out]\n".encode() if self._dropped else b""
        return (self._data[:_HEAD_BYTES] + gap + self._data[_HEAD_BYTES:]).decode(errors="replace")


class Stream:
    """Standard output or standard error. Blocks are large, so that most output is read in one piece."""

    def __init__(self, reader: Reader | None) -> None:
        self._reader, self._excerpt = reader, Excerpt()
        self._pending = bytearray()

    def add(self, chunk: bytes) -> None:
        self._pending += chunk
        if len(self._pending) >= _BLOCK_BYTES and b"\n" in chunk:
            self._pass_on(self._pending.rfind(b"\n") + 1)
        elif len(self._pending) >= MAX_LINE_BYTES:
            self._pass_on(self._pending.rfind(b"\n") + 1 or len(self._pending))

    def close(self) -> str:
        """Returns the part that is kept."""
        self._pass_on(len(self._pending), is_last=True)
        return self._excerpt.text()

    def _pass_on(self, length: int, *, is_last: bool = False) -> None:
        block = _COLOURS.sub("", self._pending[:length].decode(errors="replace")).replace("\r\n", "\n")
        del self._pending[:length]
        self._excerpt.add(block)
        if self._reader:
            self._reader(block, is_last)
