"""A call whose content is known, with what has been parsed of it so far."""

from __future__ import annotations

from ..steps import Content, Outcome, ToolCall
from ..text import unescaped, words
from .values import Values, read_values, without_values


class Comparable:
    """Most calls are plainly new and are never parsed. One that is, is parsed once."""

    __slots__ = (
        "_call_words",
        "_frame",
        "_request_words",
        "_result_words",
        "_values",
        "call",
        "content",
        "has_failed",
        "step_index",
    )

    def __init__(self, call: ToolCall, content: Content, step_index: int) -> None:
        self.call, self.content = call, content
        self.step_index = step_index
        """Counts the steps of the turn."""
        self.has_failed = call.outcome is Outcome.FAILED or call.outcome is Outcome.TRANSIENT
        self.free_memory()

    def free_memory(self) -> None:
        self._request_words: list[str] | None = None
        self._result_words: set[str] | None = None
        self._values: Values | None = None
        self._frame: str | None = None
        self._call_words: set[str] | None = None

    @property
    def request_words(self) -> list[str]:
        if self._request_words is None:
            self._request_words = words(self.content.request)
        return self._request_words

    @property
    def result_words(self) -> set[str]:
        if self._result_words is None:
            self._result_words = set(words(self.content.result))
        return self._result_words

    @property
    def values(self) -> Values:
        """Empty if there are none, or too many to follow."""
        if self._values is None:
            self._values = read_values(self.content.result)
        return self._values

    @property
    def call_words(self) -> set[str]:
        """All that a result could echo: the tool's name, and the names and values of the arguments."""
        if self._call_words is None:
            self._call_words = set(words(f"{self.call.name} {unescaped(self.call.arguments or '')}"))
            self._call_words.update(self.request_words)
        return self._call_words

    @property
    def frame(self) -> str:
        """The result without its values."""
        if self._frame is None:
            self._frame = without_values(self.content.result)
        return self._frame
