"""The calls of a turn in the form in which they are compared, and how much of their text is kept."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from ..steps import Content, Novelty, Outcome, ToolCall
from ..text import excerpt, unescaped, words
from .traits import FAILURES
from .values import Values, read_values, without_values

NEW = Novelty()
# Compressing takes time. It is worth it for a result that may be in a loop, or that would crowd out the others.
_SHORTEST_PACKED = 1500
_SHORTEST_PACKED_NEWS = 5000
_KEPT_ARGUMENTS = 400
# Parsed text is many times the size of the text, so it is cached for the process, and not kept for each loop.
_cached = lru_cache(maxsize=16)
_words = lru_cache(maxsize=64)(words)
_values = _cached(read_values)
_frame = _cached(without_values)


@_cached
def _different_words(text: str) -> set[str]:
    return set(words(text))


@_cached
def _packed(text: str) -> bytes:
    return zlib.compress(text.encode("utf-8", "surrogatepass"), 1)


@_cached
def _unpacked(data: bytes) -> str:
    return zlib.decompress(data).decode("utf-8", "surrogatepass")


@dataclass(slots=True, eq=False)
class Comparable:
    """A call whose content is known. Most are plainly new, and are never parsed."""

    name: str
    arguments: str
    request: str
    request_key: int
    text: str | bytes
    """The result, which may have been compressed."""
    text_key: int
    """Equal for results that are the same to the letter."""
    unread_key: int
    unread_frame_key: int
    outcome: Outcome
    is_error: bool
    has_failed: bool
    step_index: int
    """Counts the steps of the turn."""
    result_key: int
    """As a `ToolCall` has it."""
    size: int
    """The most bytes that its text takes, or 0 once only the keys are kept."""
    novelty: Novelty = NEW

    @classmethod
    def of(cls, call: ToolCall, content: Content, step_index: int) -> Comparable:
        request, result, key = content.request, content.result, call.result_key or 0
        # The request has their values, so only their names are still wanted.
        arguments = request if call.arguments == request else excerpt(call.arguments or "", _KEPT_ARGUMENTS)
        size = _size(result) + _size(request) + (0 if arguments is request else _size(arguments))
        return cls(
            call.name,
            arguments,
            request,
            content.request_key,
            result,
            key,
            content.unread_key,
            content.unread_frame_key,
            call.outcome,
            call.is_error,
            call.outcome in FAILURES,
            step_index,
            key,
            size,
        )

    @property
    def result(self) -> str:
        return self.text if isinstance(self.text, str) else _unpacked(self.text)

    @property
    def request_words(self) -> list[str]:
        return _words(self.request)

    @property
    def result_words(self) -> set[str]:
        return _different_words(self.result)

    @property
    def values(self) -> Values:
        """Empty if there are none, or too many to follow."""
        return _values(self.result)

    @property
    def call_words(self) -> set[str]:
        """All that a result could echo: the tool's name, and the names and values of the arguments."""
        return {*words(f"{self.name} {unescaped(self.arguments)}"), *self.request_words}

    @property
    def frame(self) -> str:
        """The result without its values."""
        return _frame(self.result)


def _size(text: str | bytes) -> int:
    """The most bytes that the text takes. `sys.getsizeof` differs between versions of Python."""
    if isinstance(text, bytes) or text.isascii():
        return 56 + len(text)
    is_wide = len(text.encode("utf-16-le", "surrogatepass")) > 2 * len(text)
    return 80 + len(text) * (4 if is_wide else 2)


def forget_text(calls: Sequence[Comparable], step_index: int, room: int) -> int:
    """Keep as much text as fits, that of recent and of short calls first. Returns the bytes that are kept."""
    calls = [call for call in calls if call.size]
    for call in calls:
        shortest = _SHORTEST_PACKED_NEWS if call.novelty is NEW else _SHORTEST_PACKED
        if isinstance(text := call.text, str) and _size(text) > shortest:
            call.text = _packed(text)
            call.size += _size(call.text) - _size(text)
    kept, texts = 0, dict[str | bytes, str | bytes]()
    for call in sorted(calls, key=lambda call: call.size * (step_index + 1 - call.step_index) ** 2):
        size = call.size - _size(call.text) if call.text in texts else call.size
        if kept + size <= room:
            kept += size
            call.text = texts.setdefault(call.text, call.text)  # one copy serves all
        else:
            call.arguments = call.request = call.text = ""
            call.size = 0
    return kept
