"""What the guard answers."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from enum import Enum
from typing import Any

Evidence = Mapping[str, bool | int | float | str]

# Every piece of advice starts with this, so that it is never mistaken for a user's new turn.
ADVICE_PREFIX = "[loopguard] "
REFUSAL_PREFIX = ADVICE_PREFIX + "This call was refused, and did not run: "
_STEP_RANGES = re.compile(r"\d{1,18}(-\d{1,18})?(,\d{1,18}(-\d{1,18})?)*", re.ASCII)
_MAX_STEPS = 256
_MAX_STORED_TEXT = 1000
_MAX_STORED_EVIDENCE = 32


class Code(str, Enum):
    """A string enum that also prints as its value."""

    __str__ = str.__str__
    __hash__ = str.__hash__
    __format__ = str.__format__  # type: ignore[assignment]


class Action(Code):
    """What the loop should do next."""

    CONTINUE = "continue"
    WARN = "warn"
    STOP = "stop"


class State(Code):
    """Where a loop's error signal or score is heading."""

    INIT = "INIT"
    TARGET_MET = "TARGET_MET"
    FAST_CONVERGE = "FAST_CONVERGE"
    CONVERGING = "CONVERGING"
    STALLING = "STALLING"
    OSCILLATING = "OSCILLATING"
    DIVERGING = "DIVERGING"


class Reason(Code):
    """Why the guard warned or stopped. A detector of your own may give any other string."""

    TARGET_MET = "target_met"
    STALLED = "stalled"
    OSCILLATING = "oscillating"
    DIVERGING = "diverging"
    TOOL_REPEAT = "tool_repeat"
    SEMANTIC_OSCILLATION = "semantic_oscillation"
    DEAD_END = "dead_end"
    TOKEN_VELOCITY = "token_velocity"
    STAGNATION = "stagnation"
    MAX_ITERATIONS = "max_iterations"
    MAX_STEPS = "max_steps"
    MAX_TOKENS = "max_tokens"
    MAX_COST_USD = "max_cost_usd"
    MAX_SECONDS = "max_seconds"
    MANUAL = "manual"
    AGENT_LOOP = "agent_loop"
    REFUSED_CALLS = "refused_calls"
    QUOTA = "quota"
    RISK = "risk"
    JUDGED_STUCK = "judged_stuck"


_REASONS: dict[str, Reason] = {reason.value: reason for reason in Reason}


def reason_named(text: str) -> str:
    """A `Reason`, unless it is a user's own."""
    return _REASONS.get(text, text)


def steps_in(evidence: Evidence) -> list[tuple[int, int]]:
    """The first and last number of each run of steps that the evidence names, as in "3,5,7-9"."""
    steps = evidence.get("step_numbers")
    if not isinstance(steps, str) or not _STEP_RANGES.fullmatch(steps):
        return []
    runs = [part.split("-") for part in steps.split(",")]
    return [(int(run[0]), int(run[-1])) for run in runs]


@dataclass(frozen=True, slots=True, kw_only=True)
class Finding:
    """What a detector saw.

    The first finding for a reason is always a warning. It becomes a stop when it is still there at a later
    step and `may_stop` is true. All of it is exported, so keep prompts, arguments and results out.
    """

    reason: str
    message: str
    advice: str = ""
    evidence: Evidence = field(default_factory=dict)
    may_stop: bool = True
    is_doubtful: bool = False
    """Healthy work can look the same, as when little is new for a while."""

    def __post_init__(self) -> None:
        # A reason that was loaded is a plain string.
        object.__setattr__(self, "reason", reason_named(self.reason))

    def _steps(self) -> set[int]:
        return {step for first, last in steps_in(self.evidence) for step in range(first, last + 1)[-_MAX_STEPS:]}

    def _plain(self) -> Finding:
        """Fit to be stored. A user's detector can give anything, at any length."""
        evidence = list(self.evidence.items())[:_MAX_STORED_EVIDENCE]
        return Finding(
            reason=_stored_text(self.reason),
            message=_stored_text(self.message),
            advice=_stored_text(self.advice or ""),
            evidence={_stored_text(name): _stored_value(value) for name, value in evidence},
            may_stop=bool(self.may_stop),
            is_doubtful=bool(self.is_doubtful),
        )


def _stored_text(text: object) -> str:
    return str(text)[:_MAX_STORED_TEXT].encode(errors="replace").decode()


def _stored_value(value: object) -> bool | int | float | str:
    """A store takes no subclass, such as NumPy's float, and no whole number of over 64 bits."""
    if isinstance(value, int) and abs(value) < 2**63:
        return value if isinstance(value, bool) else int(value)
    return float(value) if isinstance(value, float) else _stored_text(value)


@dataclass(frozen=True, slots=True, kw_only=True)
class Totals:
    """What a loop has used. All but `iterations` and `seconds` include the loops inside it."""

    iterations: int = 0
    steps: int = 0
    tool_calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    """The part of `input_tokens` that was read from a cache."""
    cost_usd: float | None = None
    """None until a call has a price."""
    seconds: float = 0.0
    refused_calls: int = 0
    """Those of the loop itself."""
    estimated_tokens: int = 0
    """The part of `tokens` that was estimated, for calls without counts."""
    estimated_cost_usd: float = 0.0
    """The part of `cost_usd` that was estimated, for those calls and for models without a price."""

    @property
    def tokens(self) -> int:
        """Input and output tokens together."""
        return self.input_tokens + self.output_tokens


@dataclass(frozen=True, slots=True, kw_only=True)
class Trend:
    """The statistics of a loop's scored iterations. Each is None where it is not defined."""

    value: float | None = None
    """The latest error signal or score."""
    gain: float | None = None
    """The latest error over the one before. Below 1 is better, for scores too."""
    fitted_gain: float | None = None
    """The gain per iteration of the least-squares line through log10(error)."""
    p_value: float | None = None
    """The two-sided t-test of that line's slope."""
    scatter: float | None = None
    """The standard deviation of that line's residuals, in decades."""
    reduction: float | None = None
    """The latest error over the first."""
    eta_iterations: int | None = None
    """Iterations left to the target at the fitted gain."""
    gain_margin: float | None = None
    """1 over the highest smoothed gain. Above 1, the loop never turned unstable."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Excerpt:
    """The call that a loop kept making. Its arguments and its result are each one line of at most 200 characters."""

    tool: str
    arguments: str
    result: str

    def _lines(self) -> list[str]:
        return [f"Call: {self.tool} {self.arguments}", f"Result: {self.result}"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Decision:
    """The guard's verdict on one loop, at one moment."""

    action: Action = Action.CONTINUE
    state: State = State.INIT
    reason: Reason | str | None = None
    observed: bool = False
    """False when the guard has seen nothing of the trace."""
    enforced: bool = True
    """False in observe mode, where `action` is what the guard would have done."""
    message: str = ""
    """For people."""
    advice: str = ""
    """For the model."""
    evidence: Evidence = field(default_factory=dict)
    excerpt: Excerpt | None = None
    """Only with `Policy.record_excerpts`."""
    totals: Totals = Totals()
    trend: Trend = Trend()
    best_iteration: int | None = None
    """Counted from 1. Of equals, the first."""
    best_value: float | None = None
    best_output_ref: str | None = None
    rollback: bool = False
    """True when the latest iteration is worse than the best one, or has no score."""
    blind_spots: tuple[str, ...] = ()
    """What the guard could not see in this loop, as short codes."""
    loop_name: str | None = None
    loop_id: str | None = None
    trace_id: str | None = None
    user_id: str | None = None
    conversation_id: str | None = None

    @property
    def should_stop(self) -> bool:
        """True for a stop that is enforced."""
        return self.enforced and self.action is Action.STOP

    def _stop_text(self) -> str:
        """For an exception, which spans record. So it ends before the judge's own words."""
        message = "".join(self.message.partition(".")[:2]) if self.reason == Reason.JUDGED_STUCK else self.message
        return f"Stopped ({self.reason}). {message}"

    def to_dict(self) -> dict[str, Any]:
        """Every field, and `should_stop`, as plain values that `json.dumps` accepts."""
        return {
            **asdict(self),
            "action": str(self.action),
            "state": str(self.state),
            "reason": self.reason and str(self.reason),
            "blind_spots": list(self.blind_spots),
            "should_stop": self.should_stop,
        }


class LoopStopped(Exception):  # noqa: N818
    """Raised in place of a stopped loop's next model call, with `on_stop="raise"`."""

    def __init__(self, decision: Decision) -> None:
        super().__init__(decision)
        self.decision = decision

    def __str__(self) -> str:
        return self.decision._stop_text()


def plain_number(number: float) -> str:
    """For a message. The cost of one cheap call would otherwise be written with an exponent."""
    return f"{number:,.10f}".rstrip("0").rstrip(".") if 0 < number < 1 else f"{number:,.10g}"
