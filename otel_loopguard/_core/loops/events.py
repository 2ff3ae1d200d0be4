"""What outputs are told. None holds a prompt, an argument or a result, but for an excerpt."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from msgspec import Struct

from ..amounts import Tally
from ..budget import Grant
from ..convergence import Score
from ..decision import Decision, Excerpt, State
from ..quota import Standing, Use
from ..state import Verdict
from ..steps import Usage
from .facts import Ending, Status
from .identity import Account
from .reference import Address, LoopRef


class _LoopEvent(Struct, frozen=True):
    loop: LoopRef
    time_ns: int


class LoopStarted(_LoopEvent, frozen=True):
    """Comes again after `LoopEnded` when a loop that spans several requests takes up work again."""


class _WorkEnded(_LoopEvent, frozen=True):
    started_ns: int
    number: int
    status: Status
    worker: str | None
    tokens: int
    """Of an iteration, those used since the one before, inner loops included; likewise the cost."""
    cost_usd: float | None
    tally: Tally | None


class IterationEnded(_WorkEnded, frozen=True):
    span_id: int | None
    score: Score | None
    target: float | None
    state: State
    state_before: State | None
    gain: float | None
    progressed: bool
    verdict: Verdict
    after_stop_of: Address | None = None
    """The outermost loop, of its own and those around it, that has had a would-be stop."""


class StepEnded(_WorkEnded, frozen=True):
    """Known only when the next step begins, or when its iteration or loop ends. Only a journal or a test gets it."""

    tools: tuple[str, ...]
    features: Mapping[str, float]


class UsageAdded(_LoopEvent, frozen=True):
    """What one span added to a loop, and so to the loops around it. Negative when a call has moved to an inner loop."""

    span_id: int | None
    usage: Usage | None
    steps: int
    tool_calls: int
    accounts: tuple[Account, ...] = ()
    is_saved: bool = False
    """A would-be stop in this tree claims it, so none in another tree may."""
    after_stop_of: Address | None = None
    """As for an iteration."""

    @property
    def use(self) -> Use:
        """As a quota counts it."""
        return Use(self.steps, self.usage.tokens, self.usage.cost_usd or 0.0) if self.usage else Use(self.steps)


class TotalsChanged(_LoopEvent, frozen=True):
    """By the work of an inner loop, or by work after the loop's end. No other event would tell of either."""

    tally: Tally
    is_corrected: bool = False
    """A late span has shown the loop's title, or the loop around it."""
    is_idle: bool = False
    """A joined loop has no work until another span names it."""


class Decided(_LoopEvent, frozen=True):
    """The action or its reason changed. "continue" is a warning that cleared, or a stop that was lifted."""

    span_id: int | None
    decision: Decision
    verdict: Verdict
    depth: int
    step: int
    """How many steps of its own the loop had begun."""
    tally: Tally | None = None
    excerpt_for_tests: Excerpt | None = None
    """Whatever the policy says, so no output may use it."""


class LoopEnded(_LoopEvent, frozen=True):
    span_id: int | None
    decision: Decision
    depth: int
    ending: Ending
    """"failed" when its span has an error status; "abandoned" when the span was lost, or the loop was evicted."""
    was_only_work: bool = False
    """The span had a name, but turned out to be one iteration of the loop around it."""
    success: bool | None = None
    was_unenforced: bool = False
    """Drawn by `unenforced_share`."""
    tally: Tally | None = None


class OutcomeReported(_LoopEvent, frozen=True):
    """For a loop that is not open. That of an open one comes with `LoopEnded`."""

    success: bool


class Refused(_LoopEvent, frozen=True):
    span_id: int | None
    tool: str
    reason: str
    is_enforced: bool


class Resumed(_LoopEvent, frozen=True):
    grant: Grant


class QuotaCharged(_LoopEvent, frozen=True):
    """For each call and quota. The account's key may be personal."""

    account: Account
    standing: Standing
    share_before: float


class OpinionWanted(_LoopEvent, frozen=True):
    number: int
    """Counts the loop's questions."""


class JudgeCalled(_LoopEvent, frozen=True):
    """Its usage is no part of any loop's."""

    has_opinion: bool
    usage: Usage | None


class BlindSpotFound(Struct, frozen=True):
    """Once for each loop and code. There is no loop when the guard was asked about a trace it cannot see."""

    loop: LoopRef | None
    time_ns: int
    code: str
    message: str


class FaultContained(Struct, frozen=True):
    component: str
    error: Exception


Event = (
    LoopStarted
    | IterationEnded
    | UsageAdded
    | TotalsChanged
    | StepEnded
    | Decided
    | LoopEnded
    | OutcomeReported
    | Refused
    | Resumed
    | QuotaCharged
    | OpinionWanted
    | JudgeCalled
    | BlindSpotFound
    | FaultContained
)

Publish = Callable[[Sequence[Event]], None]
"""Takes the events of one span. No lock of the guard's is held."""

Listener = Callable[[Event], None]
"""Runs inside a span hook, on any thread. It must not block or do I/O."""

ReportProblem = Callable[[str, str], None]
"""Takes a component's name and a message. Each message is logged once, and each call counts as a fault."""


class Output(Protocol):
    """A listener that does its I/O on a thread of its own."""

    def listen(self, event: Event) -> None: ...

    def flush(self, timeout_seconds: float) -> bool: ...

    def close(self) -> None: ...
