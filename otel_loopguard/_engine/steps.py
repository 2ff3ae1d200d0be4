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

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens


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
    """In other words, or with a small change."""
    NEXT_ITEM = "next_item"
    """The same form, about another thing."""
    LISTED_ITEM = "listed_item"
    """About another thing, which an earlier result named."""
    NEW = "new"


class Learnt(Code):
    """How a call's result compares with earlier ones."""

    SAME = "same"
    """But for times, ids and echoes of the request."""
    VARIED = "varied"
    """The same but for order, wording or a value that is heading nowhere, such as a counter."""
    OLD = "old"
    """Made of lines that other calls have brought."""
    RISING = "rising"
    """The same but for an amount that grows with no end in sight, or one new word. It may be progress."""
    NEW = "new"


class Novelty(NamedTuple):
    """What a call asked and learnt, against the earlier steps of the turn."""

    asked: Asked = Asked.NEW
    learnt: Learnt = Learnt.NEW
    overlap: float = 0.0
    """The share of the request's words that the calls like it had used. 0 when the result is new."""
    repeats: int = 0
    """How often the request has had this result since the loop last got somewhere, or waited."""
    times: int = 0
    """How often it has had this result of late, whatever came between, but for a wait or a compaction."""
    is_verbatim: bool = False
    """The result is an earlier one to the letter."""
    is_answer: bool = False
    """The old result reads as data or a refusal, where others only acknowledge a change."""
    is_note: bool = False
    """The call only stores the agent's own thoughts or plans."""
    is_poll: bool = False
    """The old result reads as the status of one of several jobs."""


class Traits(NamedTuple):
    """What the built-in detectors need to know of the text of a call whose result is not new."""

    arguments_length: int = 0
    result_length: int = 0
    is_bare: bool = False
    """The result is a few words at most."""
    names_a_page: bool = False
    """Of the arguments of a call that found nothing."""
    names_an_argument: bool = False
    """Of the error of a call that found nothing."""
    mentions_trouble: bool = False
    """Of a result that has come back after other work."""


_NO_TRAITS = Traits()


@dataclass(slots=True)
class Content:
    """A call's request and result, in the form in which they are compared."""

    request: str
    request_key: int
    result: str
    unread_key: int
    """For the middle of a long result, which `result` leaves out."""
    unread_frame_key: int
    """The same, whatever its digits."""
    is_wait: bool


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
    _traits: Traits = field(default=_NO_TRAITS, repr=False)
    _content: Content | None = field(default=None, repr=False)
    _fault: Exception | None = field(default=None, repr=False)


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
