"""What a journal line holds, and the checks that make a typed record of one."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from typing import Any, NamedTuple

from .._engine import checks

VERSION = 1
MAX_TEXT = 1000
MAX_EVIDENCE = 32
_MAX_AMOUNT, _MAX_COUNT = 1e18, 10**18
_MAX_LIST = 64

LOOP_EVENTS = frozenset({"loop_start", "iteration", "step", "decision", "refusal", "resume", "loop_end"})
OTHER_EVENTS = frozenset({"feedback", "outcome", "quota", "heartbeat", "dropped"})

_ISO_TIME = re.compile(r"(\d{4}-\d\d-\d\d[T ]\d\d:\d\d(?::\d\d)?)(?:[.,](\d+))? ?(?:(Z)|([+-]\d\d):?(\d\d)?)?", re.I)
_LATEST_TIME = datetime(9999, 1, 1, tzinfo=timezone.utc).timestamp()
_EPOCH = datetime(1970, 1, 1)
_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False)


class JournalError(checks.InputError):
    """The journal cannot be used. The message says why, and what to do."""


class NotARecordError(ValueError):
    """Says what a line lacks."""


class QuotaUse(NamedTuple):
    """Its fields are named as in the file."""

    name: str
    used: float
    limit: float
    unit: str
    per: str | None = None
    key: str | None = None
    window: str | None = None
    renews: float | None = None
    """Unix seconds."""
    reached: bool = False
    """Whether this is the call that used it up."""


@dataclass(slots=True)
class Record:
    """One checked line. `_FIELDS` gives each attribute's name in the file."""

    event: str
    time: float
    """Unix seconds."""
    fields: dict[str, Any]
    """The line as it was written, unchecked."""
    loop_id: str = ""
    loop_name: str | None = None
    parent_id: str | None = None
    trace_id: str | None = None
    span_id: str | None = None
    parent_span_id: str | None = None
    process: str | None = None
    user: str | None = None
    conversation: str | None = None
    orchestrator: str | None = None
    pattern: str | None = None
    number: int | None = None
    status: str | None = None
    worker: str | None = None
    tokens: int = 0
    cost_usd: float | None = None
    duration_ms: float | None = None
    value: float | None = None
    higher_is_better: bool = False
    target: float | None = None
    output_ref: str | None = None
    tools: tuple[str, ...] = ()
    error: str | None = None
    state: str | None = None
    action: str | None = None
    reason: str | None = None
    enforced: bool = True
    was_let_run: bool = False
    message: str | None = None
    evidence: dict[str, bool | float | str] | None = None
    blind_spots: tuple[str, ...] = ()
    total_iterations: int = 0
    total_steps: int = 0
    total_tokens: int = 0
    total_cost_usd: float | None = None
    count: int = 0
    success: bool | None = None
    right: bool | None = None
    granted: dict[str, bool | float | str] | None = None
    quota: QuotaUse | None = None

    @property
    def is_about_a_loop(self) -> bool:
        return self.event in LOOP_EVENTS

    @property
    def features(self) -> dict[str, float]:
        """A step's features. They are checked here, and not with the other fields, since few readers want them."""
        given = self.fields.get("features")
        items = given.items() if isinstance(given, dict) else ()
        return {name: value for name, value in items if type(value) in (float, int) and abs(value) < 1e308}


def to_record(fields: object, complain: Callable[[str], None]) -> Record:
    """A field that is wrong is left out, with a complaint. A line that says too little raises."""
    if not isinstance(fields, dict):
        raise NotARecordError("it is not a JSON object")
    version, event = fields.get("v", VERSION), fields.get("event")
    if version != VERSION:
        raise NotARecordError(f"its format version is {version!r:.20}, not {VERSION}; upgrade otel-loopguard")
    if type(event) is not str or not (event in LOOP_EVENTS or event in OTHER_EVENTS):
        raise NotARecordError("it has no event" if event is None else f"its event {event!r:.40} is unknown")
    record = Record(event, _seconds(fields.get("timestamp"), complain), fields)
    for key, value in fields.items():
        if key in _FIELDS and value is not None:
            name, check = _FIELDS[key]
            try:
                setattr(record, name, check(value))
            except checks.WrongValueError as wanted:
                complain(f"{key} was ignored: it must be {wanted}, not {value!r:.40}")
    if not record.loop_id and (event in LOOP_EVENTS or event in ("feedback", "outcome")):
        raise NotARecordError("it has no loopId")
    return record


def storable(text: str) -> str:
    """JSON and Python can hold half of a surrogate pair, and a database cannot."""
    return text.encode(errors="backslashreplace").decode()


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


def _seconds(text: object, complain: Callable[[str], None]) -> float:
    try:
        if type(text) is not str:
            raise ValueError
        try:
            moment = datetime.fromisoformat(text)
        except ValueError:
            moment = datetime.fromisoformat(_for_python_3_10(text))
        if moment.tzinfo is None:
            complain("its timestamp has no time zone, and was taken as UTC")
            moment = moment.replace(tzinfo=timezone.utc)
        if not 0.0 <= (seconds := moment.timestamp()) <= _LATEST_TIME:
            raise ValueError
    except ValueError:
        raise NotARecordError(f"its timestamp must be like 2026-01-31T09:30:00Z, not {text!r:.40}") from None
    return seconds


def _for_python_3_10(text: str) -> str:
    match = _ISO_TIME.fullmatch(text.strip())
    if match is None:
        raise ValueError
    clock, fraction, utc, hours, minutes = match.groups()
    zone = "+00:00" if utc else f"{hours}:{minutes or '00'}" if hours else ""
    return clock + (f".{fraction:0<6.6}" if fraction else "") + zone


def _text(value: object) -> str:
    if type(value) is str:
        return value if len(value) <= MAX_TEXT and value.isascii() else storable(value[:MAX_TEXT])
    if type(value) is int:
        return str(value)[:MAX_TEXT]
    raise checks.WrongValueError("text")


def _amount(value: object) -> float:
    """JSON gives exact types, so this and `_count` ask less than `checks` must, on fields that most lines have."""
    if (type(value) is float or type(value) is int) and 0.0 <= value <= _MAX_AMOUNT:
        return value + 0.0
    raise checks.WrongValueError("a number of at least 0")


def _count(value: object) -> int:
    if type(value) is float and value.is_integer():
        value = int(value)
    if type(value) is int and 0 <= value <= _MAX_COUNT:
        return value
    raise checks.WrongValueError("a whole number of at least 0")


_number = checks.number("a finite number")
_object = checks.instance_of(dict, "an object")


def _texts(value: object) -> tuple[str, ...]:
    if type(value) is list:
        try:
            return tuple(map(_text, value[:_MAX_LIST]))
        except checks.WrongValueError:
            pass
    raise checks.WrongValueError("a list of text")


def _evidence(value: object) -> dict[str, bool | float | str]:
    return {
        key[:MAX_TEXT]: each if isinstance(each, int | float) and abs(each) < 1e308 else str(each)[:MAX_TEXT]
        for key, each in list(_object(value).items())[:MAX_EVIDENCE]
    }


def _quota(value: object) -> QuotaUse:
    given = _object(value)
    try:
        return QuotaUse(**{name: check(given[name]) for name, check in _QUOTA_FIELDS.items() if name in given})
    except (checks.WrongValueError, TypeError):
        raise checks.WrongValueError("an object with name, used, limit and unit") from None


_QUOTA_FIELDS: dict[str, checks.Check[Any]] = {
    **dict.fromkeys(("name", "unit", "per", "key", "window"), _text),
    "used": _amount,
    "limit": checks.number("a number above 0", least=1e-10, most=_MAX_AMOUNT),
    "renews": checks.number("a time", least=0, most=_LATEST_TIME),
    "reached": checks.flag,
}
_FIELDS: dict[str, tuple[str, checks.Check[object]]] = {
    "loopId": ("loop_id", _text),
    "loopName": ("loop_name", _text),
    "parentLoopId": ("parent_id", _text),
    "traceId": ("trace_id", _text),
    "spanId": ("span_id", _text),
    "parentSpanId": ("parent_span_id", _text),
    "process": ("process", _text),
    "userId": ("user", _text),
    "conversationId": ("conversation", _text),
    "orchestratorId": ("orchestrator", _text),
    "pattern": ("pattern", _text),
    "iterationNum": ("number", _count),
    "stepNum": ("number", _count),
    "status": ("status", checks.one_of("success", "failed", "timeout", "completed", "abandoned")),
    "workerId": ("worker", _text),
    "tokensUsed": ("tokens", _count),
    "costUsd": ("cost_usd", _amount),
    "durationMs": ("duration_ms", _amount),
    "value": ("value", _number),
    "higherIsBetter": ("higher_is_better", checks.flag),
    "target": ("target", _number),
    "outputRef": ("output_ref", _text),
    "tools": ("tools", _texts),
    "error": ("error", _text),
    "state": ("state", _text),
    "decision": ("action", checks.one_of("continue", "warn", "stop")),
    "reason": ("reason", _text),
    "enforced": ("enforced", checks.flag),
    "unenforced": ("was_let_run", checks.flag),
    "message": ("message", _text),
    "evidence": ("evidence", _evidence),
    "blindSpots": ("blind_spots", _texts),
    "totalIterations": ("total_iterations", _count),
    "totalSteps": ("total_steps", _count),
    "totalTokens": ("total_tokens", _count),
    "totalCostUsd": ("total_cost_usd", _amount),
    "count": ("count", _count),
    "success": ("success", checks.flag),
    "right": ("right", checks.flag),
    "granted": ("granted", _evidence),
    "quota": ("quota", _quota),
}
