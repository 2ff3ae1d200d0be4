"""What a journal line holds, and how it is written."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from datetime import datetime, timedelta, timezone
from typing import Annotated, Any, Literal, get_args

from msgspec import Meta, Struct, field

from .._core.amounts import NOTHING, Amounts
from .._core.checks import InputError
from .._core.policy_change import Origin

VERSION = 1

LoopEvent = Literal["loop_start", "iteration", "step", "totals", "decision", "refusal", "resume", "loop_end"]
OtherEvent = Literal["feedback", "outcome", "quota", "judge", "heartbeat", "dropped"]
LOOP_EVENTS = frozenset(get_args(LoopEvent))
EVENTS = LOOP_EVENTS.union(get_args(OtherEvent))

EARLIEST, LATEST = (datetime(year, 1, 1, tzinfo=timezone.utc) for year in (1970, 9999))
_EPOCH = datetime(1970, 1, 1)
_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False)

# The bounds keep out NaN and infinity, and keep sums within what SQLite can hold.
_Count = Annotated[int, Meta(ge=0, le=10**15)]
_Amount = Annotated[float, Meta(ge=0, le=1e18)]
_Number = Annotated[float, Meta(ge=-1.797e308, le=1.797e308)]
Evidence = dict[str, bool | int | _Number | str]


class JournalError(InputError):
    """The journal cannot be used. The message says why, and what to do."""


@contextlib.contextmanager
def needing_room(failure: type[Exception]) -> Iterator[None]:
    try:
        yield
    except failure as error:
        raise JournalError(f"Cannot write a temporary file: {error}. Set TMPDIR to a folder with room.") from None


class QuotaUse(Struct):
    name: str
    used: _Amount
    limit: Annotated[float, Meta(ge=1e-10, le=1e18)]
    unit: str
    per: str | None = None
    key: str | None = None
    window: str | None = None
    renews: Annotated[float, Meta(ge=0, le=LATEST.timestamp())] | None = None
    reached: bool = False


class Record(Struct, rename="camel", gc=False):
    """One line. `docs/journal.md` says what each field means."""

    event: Literal[LoopEvent, OtherEvent]
    timestamp: Annotated[datetime, Meta(tz=True)]
    v: Literal[1] = 1
    process: str | None = None
    loop_id: str = ""
    loop_name: str | None = None
    parent_id: str | None = field(default=None, name="parentLoopId")
    trace_id: str | None = None
    span_id: str | None = None
    parent_span_id: str | None = None
    parent_trace_id: str | None = None
    user_id: str | None = None
    conversation_id: str | None = None
    orchestrator_id: str | None = None
    pattern: str | None = None

    iteration_num: _Count | None = None
    step_num: _Count | None = None
    status: Literal["success", "failed", "timeout", "completed", "abandoned"] | None = None
    worker_id: str | None = None
    tokens: _Count = field(default=0, name="tokensUsed")
    cost_usd: _Amount | None = None
    duration_ms: _Amount | None = None
    value: _Number | None = None
    higher_is_better: bool = False
    target: _Number | None = None
    output_ref: str | None = None
    tools: tuple[str, ...] = ()
    features: dict[str, _Number] = {}
    error: str | None = None

    state: str | None = None
    action: Literal["continue", "warn", "stop"] | None = field(default=None, name="decision")
    reason: str | None = None
    enforced: bool = True
    unenforced: bool = False
    message: str | None = None
    evidence: Evidence = {}
    excerpt: dict[str, str] | None = None
    blind_spots: tuple[str, ...] = ()
    policy: Origin | None = None

    count_id: str | None = None
    total_iterations: _Count = 0
    total_steps: _Count = 0
    total_tokens: _Count = 0
    total_cost_usd: _Amount | None = None
    estimated_tokens: _Count = 0
    estimated_cost_usd: _Amount = 0.0
    inner: Amounts = NOTHING
    after_stop: Amounts = NOTHING
    saved: Amounts = NOTHING

    count: _Count = 0
    success: bool | None = None
    right: bool | None = None
    stop: str | None = None
    granted: Evidence = {}
    quota: QuotaUse | None = None

    @property
    def time(self) -> float:
        """Unix seconds."""
        return self.timestamp.timestamp()

    @property
    def number(self) -> int | None:
        return self.iteration_num if self.event == "iteration" else self.step_num

    @property
    def usage(self) -> Amounts:
        """Of a step or an iteration."""
        return Amounts(tokens=self.tokens, cost_usd=self.cost_usd)

    @property
    def totals(self) -> Amounts:
        estimates = self.estimated_tokens, self.estimated_cost_usd
        return Amounts(self.total_iterations, self.total_steps, self.total_tokens, self.total_cost_usd, *estimates)


def storable(text: str) -> str:
    """Python can hold half of a surrogate pair, and a database cannot."""
    return text.encode(errors="replace").decode()


def header(event: str, time_ns: int) -> dict[str, Any]:
    """The fields that every line starts with."""
    moment = _EPOCH + timedelta(microseconds=time_ns // 1000)
    return {"v": VERSION, "timestamp": moment.isoformat(timespec="microseconds") + "Z", "event": event}


def feedback_fields(about: str, time_ns: int, **answers: bool | None) -> dict[str, Any]:
    """`about` is a loop's id or a trace's."""
    given = {question: bool(answer) for question, answer in answers.items() if answer is not None}
    return header("feedback", time_ns) | {"loopId": about} | given


def to_line(fields: Mapping[str, Any]) -> bytes:
    """A field whose value is None is left out."""
    return _ENCODER.encode({key: value for key, value in fields.items() if value is not None}).encode() + b"\n"


def to_timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat(timespec="milliseconds").replace("+00:00", "Z")
