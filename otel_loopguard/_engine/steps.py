"""What an agent does: model calls, tool calls, the steps they form, and rounds of research."""

from __future__ import annotations

from array import array
from dataclasses import dataclass
from enum import Enum, auto


@dataclass(slots=True)
class Usage:
    """What one model call used. Cached and cache-write tokens are part of the input tokens."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    cost_usd: float | None = None

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens


class Outcome(Enum):
    """How a tool call went."""

    OK = auto()
    NOTHING = auto()
    """It found nothing, whether or not it calls that an error."""
    FAILED = auto()
    TRANSIENT = auto()
    """It failed in a way that a retry may cure."""


@dataclass(slots=True)
class ToolCall:
    """One tool call. None always means unknown, and unknown is never equal to anything."""

    name: str
    arguments: str | None = None
    result: str | None = None
    is_error: bool = False
    started_ns: int = 0
    ended_ns: int = 0
    call_key: int | None = None
    """Equal for the same tool with the same arguments, however they are spelled."""
    result_key: int | None = None
    """Equal for the same result, timestamps, ids and durations aside."""
    _key: int | None = None
    _outcome: Outcome = Outcome.OK
    _fault: Exception | None = None
    _is_answer: bool = False
    _shows_one_failure: bool = False
    _has_old_result: bool = False
    _terms: int = 0
    _item_terms: int = 0
    _is_phrase: bool = False


@dataclass(slots=True)
class Step:
    """A model call and the tool calls that follow it. The newest step may still gain calls."""

    number: int
    thought: str | None = None
    """What the model wrote."""
    tokens: int | None = None
    calls: tuple[ToolCall, ...] = ()
    waited_seconds: float = 0.0
    """Time since the step before that went on neither the model nor a failing tool."""
    _key: int | None = None
    _is_stale: bool = False
    """Each of its calls has been made before, with the same result."""
    _times_before: int = 0
    _is_settled: bool = False
    _thought_terms: int = 0
    _embedding: tuple[array[float], float] | None = None


@dataclass(slots=True)
class Round:
    """What one round of research says of itself."""

    finding: str | None = None
    confidence: float | None = None
    progress: bool | None = None
    _terms: int = 0
