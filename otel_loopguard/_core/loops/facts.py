"""What a source can tell a tree. Times are Unix nanoseconds, taken from the spans."""

from typing import Literal

from msgspec import Struct

from ..budget import Grant
from ..convergence import Score
from ..decision import Finding, Reason
from ..detection import Detection
from ..fingerprints import CallPrint, MessagePrint, RoundPrint, ThoughtPrint
from ..judge.review import Opinion
from ..recent_text import RecentText
from ..state import Verdict
from ..steps import Usage
from .blind_spots import BlindSpot
from .claims import CallOutcome, LimitedCall, Offer, Turn
from .identity import Identity
from .reference import LoopRef

Status = Literal["success", "failed", "timeout"]
Ending = Literal["completed", "failed", "abandoned"]

MANUAL_STOP = Finding(
    reason=Reason.MANUAL,
    message="The loop was stopped by hand.",
    advice="An operator has stopped this run. Say what is done and what is left.",
)


class Request(Struct, array_like=True):
    """The end of what a model was sent."""

    messages: int
    message: MessagePrint | None
    """The last message, if it is a user's."""
    unreported_calls: tuple[CallPrint, ...] = ()
    """Calls of the step before that had no span of their own, with the results that this request shows."""
    follows: str = ""
    """The id of the reply before, if the provider keeps the conversation and `messages` counts only the new ones."""


class ModelReply(Struct, array_like=True):
    thought: ThoughtPrint | None
    usage: Usage | None
    started_ns: int
    ended_ns: int
    requested_calls: int = 0
    wants_tools: bool = False
    """By its finish reason, which shows even when content does not."""
    request: Request | None = None
    """Read only when no tool span has come since the loop's last model call."""
    encloses_tools: bool = False
    """Its span held its tool spans, and so ended after them."""


class PastRun(Struct, array_like=True):
    """What a run of a conversation leaves to the next one."""

    detection: Detection
    messages: tuple[int, ...]
    """The keys of the user's latest."""
    steps: int
    turn_label: str | None
    ended_ns: int
    is_paused: bool
    """It ended in the middle of a turn, as for an approval."""
    awaits_tools: bool


class Fact(Struct, frozen=True):
    loop: LoopRef
    time_ns: int
    span_id: int | None = None
    """The span that it was read from."""


class LoopOpened(Fact, frozen=True, kw_only=True):
    """Any fact opens the loops that it names. This one says no more than that."""

    overrules: bool = False
    """Its name and policy replace the loop's, even after work has begun."""


class CallsMade(Fact, frozen=True):
    """What one span did: a model call, tool calls, or both."""

    model: ModelReply | None = None
    tools: tuple[CallPrint, ...] = ()
    usage: Usage | None = None
    """As far as no other report of the call had it."""
    is_fuller_report: bool = False
    """Another span has reported the call already, but without its content."""
    are_unrequested: bool = False
    """No reply waits for these tool calls: the provider ran them, or the application retrieved documents."""
    lacks_content: BlindSpot | None = None
    """What to say, unless a fuller report follows."""
    turn: str | None = None
    worker: str | None = None
    is_for_journal: bool = False
    """A journal or a replay lists each step with its features, so they are measured even if the policy reads none."""
    task_began_ns: int = 0
    """When this process took the work up, if another sent it."""
    report_key: int = 0
    """Names a first-hand report that may be made again, as when a request is retried. It then counts once."""
    has_failed: bool = False
    """It was a model call that got no reply."""


class CallRefused(Fact, frozen=True, kw_only=True):
    tool: str
    reason: str


class IdentitySeen(Fact, frozen=True, kw_only=True):
    """Whom the work that follows is for."""

    identity: Identity


class HistoryInherited(Fact, frozen=True, kw_only=True):
    """The detectors' history of the run before this one in its conversation, which this one may go on with."""

    past: PastRun
    recent_text: RecentText


class QuotaChecked(Fact, frozen=True, kw_only=True):
    verdict: Verdict


class OutcomeSeen(Fact, frozen=True, kw_only=True):
    success: bool


class ModelCallMoved(Fact, frozen=True, kw_only=True):
    """The loop's last model call turns out to be that of a loop inside it, which will count it."""

    usage: Usage | None


class CostFound(Fact, frozen=True, kw_only=True):
    """Of a call that was counted before prices were loaded. It opens no loop."""

    usage: Usage


class UsageReported(Fact, frozen=True):
    """Usage whose steps were put together elsewhere: in another tree."""

    usage: Usage | None = None
    steps: int = 0
    tool_calls: int = 0
    is_saved: bool = False


class OuterStopSeen(Fact, frozen=True):
    """Goes last in a batch. Its loop is around theirs, in another tree, and has had a would-be stop."""


class IterationMade(Fact, frozen=True):
    started_ns: int = 0
    score: Score | None = None
    status: Status = "success"
    turn: str | None = None
    worker: str | None = None
    agents: tuple[LoopRef, ...] = ()
    """Those whose spans hold the iteration. It is not theirs, but its progress is."""


class AgentsScored(Fact, frozen=True, kw_only=True):
    """An iteration of `loop` has ended inside these agents' spans."""

    agents: tuple[LoopRef, ...]
    progressed: bool


class RoundMade(Fact, frozen=True, kw_only=True):
    round: RoundPrint


class BlindSpotSeen(Fact, frozen=True, kw_only=True):
    spot: BlindSpot


class OpinionGiven(Fact, frozen=True, kw_only=True):
    """The answer to an `OpinionWanted`: an opinion, or why there is none."""

    number: int
    opinion: Opinion | None
    failure: BlindSpot | None


class LoopClosed(Fact, frozen=True, kw_only=True):
    """The span that held the loop open has ended."""

    ending: Ending = "completed"
    may_resume: bool = False
    """A later request may take the loop up again, so the detectors keep their history."""
    was_work: bool = False
    """The span was itself an iteration or a call, which says nothing about when a loop is over."""


class StopRequested(Fact, frozen=True, kw_only=True):
    """Holds in observe mode too. For a tree's outermost loop, it stops every open loop of the tree."""

    finding: Finding


class ResetRequested(Fact, frozen=True, kw_only=True):
    """The loop and those inside it start afresh."""


class LoopLeft(Fact, frozen=True, kw_only=True):
    """The span that gave a joined loop its id has ended. The loop stays open for the next."""


class ResumeRequested(Fact, frozen=True, kw_only=True):
    """Lifts the stop of this one loop, and starts its detectors again. Its totals and its best iteration stay."""

    grant: Grant
    is_over_quota: bool = False
    """Even with the grant, so that a quota's stop stays."""


class CallClaimed(Fact, frozen=True, kw_only=True):
    """A call of a tool with `max_identical_calls` is about to be made, if the loop's turn has a claim left for it."""

    call: LimitedCall
    claim_id: int
    limit: int
    offer: tuple[int, Offer] | None = None
    """A wrapped client's, with its key in `LimitedCalls.offers`."""


class LimitedCallEnded(Fact, frozen=True, kw_only=True):
    call: LimitedCall
    times: tuple[int, int]
    outcome: CallOutcome
    limit: int


class ClaimSettled(Fact, frozen=True, kw_only=True):
    """Whoever asked for the claim says how the call went."""

    call: LimitedCall
    claim_id: int
    outcome: CallOutcome | None
    """None releases it, whatever else is known."""


class TurnBegan(Fact, frozen=True, kw_only=True):
    turn: Turn
    source: Literal["spans", "hook", "inner loop"]
