"""What an agent does: model calls, tool calls, the steps they form, and rounds of research."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from .decision import Code


@dataclass(slots=True)
class Usage:
    """What one model call used. Cached and cache-write tokens are part of the input tokens."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    cost_usd: float | None = None
    estimated_tokens: int = 0
    """The part of the tokens that is an estimate; likewise of the cost."""
    estimated_cost_usd: float = 0.0
    cache_write_1h_tokens: int = 0
    """The part of the cache writes that is kept for an hour. Like the tier, it only sets the price."""
    tier: str | None = None
    """Such as "flex", "priority" or "batch"."""

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def plus(self, other: Usage, sign: int = 1) -> Usage:
        return Usage(
            self.input_tokens + sign * other.input_tokens,
            self.output_tokens + sign * other.output_tokens,
            self.cached_tokens + sign * other.cached_tokens,
            self.cache_write_tokens + sign * other.cache_write_tokens,
            self.cost_usd if other.cost_usd is None else (self.cost_usd or 0.0) + sign * other.cost_usd,
            self.estimated_tokens + sign * other.estimated_tokens,
            self.estimated_cost_usd + sign * other.estimated_cost_usd,
        )

    def minus(self, other: Usage) -> Usage:
        return self.plus(other, -1)


class Outcome(Code):
    """How a tool call went."""

    OK = "ok"
    NOTHING = "nothing"
    """It found nothing, whether or not it calls that an error."""
    FAILED = "failed"
    TRANSIENT = "transient"
    """It failed in a way that a retry may cure."""


class Asked(Code):
    """How a call's request compares with earlier ones."""

    SAME = "same"
    REWORDED = "reworded"
    """Made of words that earlier requests had."""
    NEW = "new"


class Learnt(Code):
    """How a call's result compares with earlier ones."""

    SAME = "same"
    """But for timestamps, ids and durations."""
    VARIED = "varied"
    """The same but for numbers, order, and echoes of the request."""
    OLD = "old"
    """Made of lines that other calls have brought."""
    NEW = "new"


class Novelty(NamedTuple):
    """What a call asked and learnt, against the earlier steps of the turn."""

    asked: Asked = Asked.NEW
    learnt: Learnt = Learnt.NEW
    overlap: float = 0.0
    """The share of the request's words that earlier requests had."""
    repeats: int = 0
    """How often the request has had this result since the last step that brought news."""
    times: int = 0
    """How often it has had this result of late, whatever came between, but for a wait or a compaction."""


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
    """Equal for a result that came again, timestamps, ids and durations aside."""
    outcome: Outcome = Outcome.OK
    novelty: Novelty | None = None
    """None for an exempt tool, and when the arguments or the result are unknown."""


@dataclass(slots=True)
class Step:
    """A model call and the tool calls that follow it. The newest step may still gain calls."""

    number: int
    thought: str | None = None
    """What the model wrote."""
    tokens: int | None = None
    calls: tuple[ToolCall, ...] = ()
    waited_seconds: float = 0.0
    """Time since the step before that went on waiting, and not on the model or a tool's work."""
    is_reply: bool = False
    """The model answered, and called no tool."""
    features: dict[str, float] = field(default_factory=dict)
    """What was measured on the step, by name."""


@dataclass(slots=True)
class Round:
    """What one round of research says of itself."""

    finding: str | None = None
    confidence: float | None = None
    progress: bool | None = None
