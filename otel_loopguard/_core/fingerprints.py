"""Reads text once, into the hashes and numbers that the rules need. A source calls these, under no lock."""

import re
from collections.abc import Iterable
from itertools import filterfalse, islice
from typing import Any
from zlib import crc32

from msgspec import Struct

from .arguments import read_arguments
from .decision import ADVICE_PREFIX, REFUSAL_PREFIX
from .excerpts import running_tests
from .hints import (
    ToolKind,
    asks_to_go_on,
    named_file,
    names_a_click,
    outcome_of,
    progress_figures,
    says_still_running,
    tool_kind,
)
from .policy import Policy
from .recent_text import kept_length, reads_steps, reads_text
from .steps import Outcome, Round, ToolCall
from .text import (
    MAX_EXAMINED,
    UNSPACED,
    encoded,
    excerpt,
    has_digit,
    marks,
    repeated_ending,
    stable_key,
    stems,
    unescaped,
    without_noise,
    words,
)
from .tool_policy import ToolPolicy

_PLAIN_TOOL = ToolPolicy()
_MAX_HASHED = 16_777_216
_MAX_NORMALIZED = 16 * MAX_EXAMINED
_MAX_ADVICE = 2000
_REFUSAL_WITHIN = 200
_SHORT_TEXT = 400
_SHORT_REQUEST = 60
_LINES_FOR_A_FIELD = 4
_MOST_REQUEST_MARKS = 64
_MOST_MARKS = 48
_EXAMINED_REQUEST = 600
_EXAMINED_THOUGHT = 200
_EXAMINED_REPLY = 2000
_RUNAWAY_LENGTH = 2000
_RUNAWAY_LENGTH_AT_THE_CAP = 400
_STATUS_WORDS = 4
_PAUSE_RESULT = 40
_ECHO_LENGTH = 60
_SHORTEST_NUDGE = 20

_PREFIX = re.escape(ADVICE_PREFIX)
_ADVICE = re.compile(rf"(?:\A|\n){_PREFIX}.*\Z|(?:\\n){{1,2}}{_PREFIX}(?:[^\"\\]|\\.)*", re.DOTALL)
_SLEEP = re.compile(r"sleep [\d.]+\w?")
_NUMBER = re.compile(r"[0-9]+")
_FRACTION = re.compile(rb"0\.\d+")
_COUNT = re.compile(r"(?<!\d)\d+ ?(?:/|of) ?\d+")
_PROSE = re.compile(r"(?:[ \n][^\W\d_]{1,20}[,.:]?(?=[ \n])){4}")
_WRITES = (ToolKind.THINKS, ToolKind.WRITES, ToolKind.OVERWRITES)
_DIGITS = b"0123456789"


class ContentPrint(Struct, array_like=True, gc=False):
    """What is compared of a call whose arguments and result are both known."""

    request_key: int
    """Whatever remarks its arguments have."""
    result_key: int
    """Whatever its timestamps, ids and durations."""
    frame_key: int
    """Also whatever its digits. If it is short, also whatever its order and the words that it echoes of the request."""
    file_key: int
    """Of the file that it writes whole, or 0."""
    place: int | None
    """For a click or the like, the sum of its coordinates or of its element's numbers."""
    request_length: int
    request_marks: str
    is_query: bool
    """It searches for several words."""
    request_words: int
    result_marks: str
    amount: int
    """The sum of the numbers in a short result."""
    outcome: Outcome
    has_failed: bool
    kind: ToolKind
    size: int
    """Of the result, in bytes."""
    is_document: bool
    """Its result is a long text, and no record."""
    is_prose: bool
    is_wait: bool
    is_status: bool
    progress_key: int
    """Of the figures of progress in a short result, or 0."""

    @property
    def is_write(self) -> bool:
        return self.kind in _WRITES


class CallPrint(Struct, array_like=True):
    """The fingerprint of a tool call."""

    name: str
    is_error: bool = False
    started_ns: int = 0
    ended_ns: int = 0
    arguments_length: int = 0
    result_length: int = 0
    has_content: bool = False
    was_refused: bool = False
    """Its result is the guard's own refusal."""
    call_key: int | None = None
    content: ContentPrint | None = None
    """None for an exempt tool, for unknown content, and when nothing reads steps."""
    text: ToolCall | None = None
    """For the recent text, if something reads it. A loop's state keeps neither this nor the fault."""
    fault: Any = None
    """What the user's `normalize` raised."""


class ThoughtPrint(Struct, array_like=True, gc=False):
    """The fingerprint of what a model wrote."""

    length: int = 0
    """0 if it is blank."""
    key: int = 0
    ending_key: int = 0
    marks: str = ""
    numbers: tuple[int, ...] = ()
    """The first few, which may count off a plan."""
    is_runaway: bool = False
    text: str | None = None
    """For the recent text, if something reads it. A loop's state does not keep it."""


class MessagePrint(Struct, array_like=True):
    """The fingerprint of a user's message."""

    key: int
    form_key: int
    """Whatever "n of N" it has."""
    ending_key: int
    is_advice: bool
    may_be_automatic: bool
    """What a person repeats is a word such as "yes"."""
    text: str | None = None
    """For the recent text. A loop's state does not keep it."""


class RoundPrint(Struct, array_like=True):
    marks: str
    confidence: float | None
    progress: bool | None
    text: str | None = None
    """For the recent text, if something reads it. A loop's state does not keep it."""


def fingerprint_call(call: ToolCall, policy: Policy, *, for_journal: bool = False) -> CallPrint:
    """It never raises. `for_journal` measures the call even if the policy reads no steps."""
    name, arguments, result = call.name, call.arguments, call.result
    lengths, has_content = (len(arguments or ""), len(result or "")), arguments is not None and result is not None
    found = CallPrint(name, call.is_error, call.started_ns, call.ended_ns, *lengths, has_content)
    found.was_refused = REFUSAL_PREFIX in (result or "")[:_REFUSAL_WITHIN]
    if policy.record_excerpts or running_tests or reads_text(policy):
        length = kept_length(policy)
        kept = arguments and excerpt(arguments, length), result and excerpt(result, length)
        found.text = ToolCall(name, *kept, call.is_error, call.started_ns, call.ended_ns)
    if arguments is None or len(arguments) > _MAX_HASHED:
        return found
    tool, kind = policy.tools.get(name, _PLAIN_TOOL), tool_kind(name)
    canonical, request = read_arguments(arguments, tool.ignore_arguments, may_drop_remarks=kind not in _WRITES)
    found.call_key = stable_key(f"{name}\n{canonical}")
    if tool.exempt or result is None or len(result) > _MAX_HASHED or not (for_journal or reads_steps(policy)):
        return found
    result = _without_advice(result)
    outcome = outcome_of(result, kind, is_error=call.is_error)
    try:
        result = _normalized(result, tool)
    except Exception as error:
        found.fault = error
        return found
    name_key, asked = crc32(encoded(name)), words(excerpt(request.values, _EXAMINED_REQUEST))
    result_key, frame_key, result_marks, steady = _read_result(result, asked, name)
    short = steady.decode(errors="replace").lower() if len(steady) <= _SHORT_TEXT else ""
    file = named_file(canonical) if kind is ToolKind.OVERWRITES and "append" not in canonical else None
    takes_its_time = _takes_the_time_asked_for(call, request.values) and outcome is Outcome.OK
    if _SLEEP.fullmatch(request.values) or (takes_its_time and len(steady) <= _PAUSE_RESULT):
        kind = ToolKind.PAUSES
    start = request.values[:_SHORT_TEXT]
    is_prose = bool(_PROSE.search(f" {start} ") or (not start.isascii() and re.search(f"[{UNSPACED}]{{6}}", start)))
    is_search = kind is ToolKind.SEARCHES or (is_prose and outcome is Outcome.NOTHING)
    is_query = is_search and 2 <= sum(not has_digit(word) for word in asked) <= _MOST_MARKS
    amount = sum(_numbers(short)) if short else 0
    found.content = ContentPrint(
        request_key=crc32(encoded(request.spelling), name_key),
        result_key=result_key,
        frame_key=frame_key,
        file_key=crc32(encoded(file[0])) if file else 0,
        place=_place(request.values, kind),
        request_length=len(arguments),
        request_marks=_request_marks(request.values, [b"%d" % name_key, *asked]),
        is_query=is_query,
        request_words=len(asked),
        result_marks=result_marks,
        amount=amount,
        outcome=outcome,
        has_failed=call.is_error or outcome is Outcome.FAILED,
        kind=kind,
        size=len(steady),
        is_document=len(steady) > _SHORT_TEXT and not _is_record(steady),
        is_prose=is_prose,
        is_wait=kind in (ToolKind.PAUSES, ToolKind.POLLS)
        or takes_its_time
        or _is_wait(call, outcome, request.values, short),
        is_status=kind is ToolKind.POLLS or says_still_running(short) is not None,
        progress_key=crc32(encoded(" ".join(progress_figures(short)))) if amount else 0,
    )
    return found


def fingerprint_thought(
    text: str | None, policy: Policy, *, calls_tools: bool, hit_token_cap: bool = False, for_journal: bool = False
) -> ThoughtPrint | None:
    """`calls_tools` says that the model is likely at work with tools, so that the ends of its text are enough."""
    if text is None:
        return None
    kept, text = excerpt(text) if reads_text(policy) else None, text.strip()
    found = ThoughtPrint(len(text), crc32(encoded(excerpt(text))), _ending_key(text), text=kept)
    if text and (for_journal or reads_steps(policy)):
        examined = words(excerpt(text, _EXAMINED_THOUGHT if calls_tools else _EXAMINED_REPLY))
        shortest = _RUNAWAY_LENGTH_AT_THE_CAP if hit_token_cap else _RUNAWAY_LENGTH
        found.marks, found.numbers = marks(stems(examined), _MOST_MARKS), _first_numbers(examined)
        found.is_runaway = len(text) >= shortest and repeated_ending(text) >= shortest
    return found


def fingerprint_message(text: str | None) -> MessagePrint | None:
    if not text:
        return None
    kept = excerpt(text)
    may_be_automatic = len(encoded(kept)) >= _SHORTEST_NUDGE or asks_to_go_on(kept) is not None
    keys = stable_key(kept), stable_key(_COUNT.sub("", kept)), _ending_key(kept)
    return MessagePrint(*keys, ADVICE_PREFIX in text, may_be_automatic, kept)


def fingerprint_round(round_: Round, policy: Policy) -> RoundPrint:
    finding = round_.finding and excerpt(round_.finding)
    found = marks(stems(words(finding)), _MOST_MARKS) if finding and policy.detectors else ""
    return RoundPrint(found, round_.confidence, round_.progress, finding if reads_text(policy) else None)


def _ending_key(text: str) -> int:
    """A harness that echoes a reply may put its speaker's name and a colon before it."""
    return crc32(encoded(text.rstrip()[-_ECHO_LENGTH:].rpartition(":")[2].lstrip()))


def _numbers(text: str) -> list[int]:
    return [int(number) for number in _NUMBER.findall(text) if len(number) < 10]


def _first_numbers(found: list[bytes]) -> tuple[int, ...]:
    return tuple([int(number) for number in islice(filter(bytes.isdigit, found), 3) if len(number) < 10])


def _pairs(found: list[bytes]) -> Iterable[bytes]:
    return map(b" ".join, zip(found, found[1:] or found, strict=False))


def _request_marks(request: str, asked: list[bytes]) -> str:
    """None is left out, so that a request which differs in one word has a new mark."""
    if len(asked) <= _MOST_REQUEST_MARKS and len(request) <= _EXAMINED_REQUEST:
        return marks(asked, _MOST_REQUEST_MARKS)
    sentences = encoded(request).replace(b". ", b"\n").split(b"\n", _MOST_REQUEST_MARKS - 1)
    return marks(sentences, _MOST_REQUEST_MARKS)


def _read_result(result: str, asked: list[bytes], name: str) -> tuple[int, int, str, bytes]:
    """Its key, the key of its frame, its marks, and the examined text without its noise."""
    middle_key = 0
    if len(result) > 2 * MAX_EXAMINED:
        # Cut at line ends where there are any, because noise at either end may have changed its length.
        start = result.rfind("\n", MAX_EXAMINED // 2, MAX_EXAMINED)
        end = result.find("\n", -MAX_EXAMINED, -MAX_EXAMINED // 2)
        start, end = start if start > 0 else MAX_EXAMINED, end if end > 0 else -MAX_EXAMINED
        middle_key, result = crc32(encoded(result[start:end])), result[:start] + result[end:]
    steady = without_noise(encoded(unescaped(result)))
    # Scores, such as a search gives, differ for the same passage.
    text = _FRACTION.sub(b"", steady)
    pieces: Iterable[bytes]
    if len(steady) <= _SHORT_TEXT:
        found, echoes = words(text.decode(errors="replace")), {*asked, *words(name)}
        frame = filterfalse(has_digit, filterfalse(echoes.__contains__, found))
        pieces, frame_key = _pairs(found), crc32(b" ".join(sorted(frame)))
    else:
        # Each field of a record counts as a line. A text of several lines in a field is parted from its key.
        lines = text.translate(None, b" \t\r[]{}")
        lines = (lines.replace(b'":"', b"\n") if b"\n" in lines else lines).replace(b',"', b"\n").replace(b'"', b"")
        pieces, frame_key = [*lines.split(b"\n"), b"%d" % middle_key], crc32(lines.translate(None, _DIGITS), middle_key)
    return crc32(steady, middle_key), frame_key, marks(pieces, _MOST_MARKS), steady


def _without_advice(result: str) -> str:
    """Take out the paragraph that a hook appended, which may since have been wrapped in JSON."""
    end = result[-_MAX_ADVICE:]
    if ADVICE_PREFIX in end:
        result = result[:-_MAX_ADVICE] + _ADVICE.sub("", end)
    return result.strip()


def _normalized(result: str, tool: ToolPolicy) -> str:
    if tool.normalize is not None:
        normalized = tool.normalize(excerpt(result, _MAX_NORMALIZED))
        return normalized if isinstance(normalized, str) else repr(normalized)
    if not tool.ignore:
        return result
    half = _MAX_NORMALIZED // 2
    pieces = [result] if len(result) <= _MAX_NORMALIZED else [result[:half], result[half:-half], result[-half:]]
    for pattern in tool.ignore:
        pieces[::2] = [re.sub(pattern, "", piece) for piece in pieces[::2]]
    return "".join(pieces)


def _is_record(result: bytes) -> bool:
    """JSON, unless it only wraps a text of many lines."""
    return result.startswith((b"{", b"[")) and result.count(b"\n") <= _LINES_FOR_A_FIELD * result.count(b'":')


def _place(request: str, kind: ToolKind) -> int | None:
    """One tool may serve every action on a screen, and then the request names the action."""
    if len(request) > _SHORT_REQUEST or "-" in request:  # a date or a UUID is no place
        return None
    if not (kind is ToolKind.NAVIGATES or names_a_click(request.lower())):
        return None
    return sum(numbers) if (numbers := _numbers(request)) else None


def _is_wait(call: ToolCall, outcome: Outcome, request: str, short_result: str) -> bool:
    """Whether the call's own time went on waiting, as in a long poll, and not on work."""
    seconds = (call.ended_ns - call.started_ns) / 1e9
    if seconds < 1:
        return False
    if outcome is Outcome.TRANSIENT:
        # A client backs off from a rate limit. A time-out is the work itself failing.
        return "429" in short_result or "limit" in short_result
    if says_still_running(short_result) or (not request.strip() and '""' in (call.arguments or "")):
        return True
    is_bare_status = 0 < len(short_result.split()) <= _STATUS_WORDS and not _NUMBER.search(short_result)
    return is_bare_status and outcome is Outcome.OK


def _takes_the_time_asked_for(call: ToolCall, request: str) -> bool:
    """In seconds, minutes or milliseconds."""
    seconds = (call.ended_ns - call.started_ns) / 1e9
    numbers = _numbers(request[:_SHORT_TEXT]) if seconds >= 1 else []
    return any(0.8 * seconds <= number * unit <= 1.05 * seconds for number in numbers for unit in (1, 60, 0.001))
