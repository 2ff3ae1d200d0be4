"""Measures what can be known of a tool call without the loop's history."""

from __future__ import annotations

import re
import string
from zlib import crc32

from .arguments import read_arguments
from .decision import ADVICE_PREFIX
from .hints import ToolKind, outcome_of, says_still_running, tool_kind
from .policy import Policy
from .steps import Content, Outcome, ToolCall
from .text import MAX_EXAMINED, checksum, excerpt, has_digit, stable_key, unescaped, words
from .tool_policy import ToolPolicy

_PLAIN_TOOL = ToolPolicy()
_MAX_HASHED = 16_777_216
_MAX_NORMALIZED = 16 * MAX_EXAMINED
_MAX_COMPARED = 3 * MAX_EXAMINED
_HEX_DIGITS = string.hexdigits.encode()
_MAX_ADVICE = 2000
_PREFIX = re.escape(ADVICE_PREFIX)
_ADVICE = re.compile(rf"(?:\A|\n){_PREFIX}.*\Z|(?:\\n){{1,2}}{_PREFIX}(?:[^\"\\]|\\.)*", re.DOTALL)
_SHORTEST_BLOB = 200
_BLOB = re.compile(rf"[A-Za-z0-9+/]{{{_SHORTEST_BLOB},}}=*")
_BLOB_SHAPE = bytes.maketrans(f"{string.ascii_letters}{string.digits}+/".encode(), b"A" * 64)
_NUMBER = re.compile(r"\d{1,9}")
_SHORTEST_WAIT_SECONDS = 1
_STATUS_WORDS = 4
_STATUS_LENGTH = 400


def measure_call(call: ToolCall, policy: Policy) -> ToolCall:
    """A copy of the call with its keys filled in, and its text cut to what is kept. It never raises."""
    name, arguments, result = call.name, call.arguments, call.result
    kept = arguments and excerpt(arguments), result and excerpt(result)
    measured = ToolCall(name, *kept, call.is_error, call.started_ns, call.ended_ns)
    if arguments is None or len(arguments) > _MAX_HASHED:
        return measured
    tool, kind = policy.tools.get(name, _PLAIN_TOOL), tool_kind(name)
    may_drop_remarks = kind is not ToolKind.WRITES and kind is not ToolKind.NOTES
    canonical, request, has_remarks = read_arguments(
        arguments, tool.ignore_arguments, may_drop_remarks=may_drop_remarks
    )
    measured.call_key = stable_key(f"{name}\n{canonical}")
    if tool.exempt or result is None or len(result) > _MAX_HASHED:
        return measured
    result = _without_advice(result)
    measured.outcome = outcome_of(result, request, kind, is_error=call.is_error)
    try:
        result = _normalized(result, tool)
    except Exception as error:
        measured._fault = error
        return measured
    measured.result_key = checksum(result)
    text, unread_key, unread_frame_key = _examined(result, measured.result_key)
    request_key = stable_key(f"{name}\n{request}") if has_remarks else measured.call_key
    is_wait = _is_wait(measured, kind, request, text)
    measured._content = Content(request, request_key, text, unread_key, unread_frame_key, is_wait)
    return measured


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


def _examined(result: str, key: int) -> tuple[str, int, int]:
    """The text to compare, with images and the like cut to a short name, and the keys of the rest."""
    text, half = excerpt(result, _MAX_COMPARED), _MAX_COMPARED // 2
    is_whole = len(result) <= _MAX_COMPARED
    if len(text) >= _SHORTEST_BLOB and b"A" * _SHORTEST_BLOB in text.encode(errors="replace").translate(_BLOB_SHAPE):
        shortened = _BLOB.sub(_name_of_blob, text)
        cuts = (result[at : at + _SHORTEST_BLOB] for at in (half, len(result) - half - _SHORTEST_BLOB))
        text, is_whole = shortened, is_whole or (shortened != text and all(map(_BLOB.fullmatch, cuts)))
    if is_whole:
        return unescaped(text), 0, 0
    if len(result) > _MAX_NORMALIZED * 4:
        return unescaped(text), key, key
    # Whole lines where there are any, because a value at either end may have changed its length.
    start, end = result.rfind("\n", 0, half), result.find("\n", len(result) - half)
    middle = result[start if start > 0 else half : end if end > 0 else -half]
    if start > 0 and end > 0:
        text = result[:start] + result[end:]
    return unescaped(text), checksum(middle), crc32(middle.encode(errors="replace").translate(None, _HEX_DIGITS))


def _name_of_blob(found: re.Match[str]) -> str:
    blob = found[0]
    is_encoded = has_digit(blob) and not blob.islower() and not blob.isupper()
    return f"blob {stable_key(blob) % 10**9}" if is_encoded else blob


def _is_wait(call: ToolCall, kind: ToolKind, request: str, result: str) -> bool:
    """Whether the call's own time went on waiting, as in a sleep or a long poll, and not on work."""
    seconds = (call.ended_ns - call.started_ns) / 1e9
    if seconds < _SHORTEST_WAIT_SECONDS:
        return False
    if call.outcome is Outcome.TRANSIENT:
        # A client backs off from a rate limit. A time-out is the work itself failing.
        return kind is ToolKind.WAITS or "429" in result or "limit" in result.lower()
    is_short = len(result) <= _STATUS_LENGTH
    if kind is ToolKind.WAITS or (is_short and says_still_running(result)):
        return True
    if not request.strip() and '""' in (call.arguments or ""):  # an empty command only reads on
        return True
    if call.outcome is not Outcome.OK:
        return False
    asks_for_the_time = any(
        0.8 * seconds <= int(number) * unit <= 1.05 * seconds
        for number in _NUMBER.findall(request)
        for unit in (1, 60, 0.001)
    )
    return asks_for_the_time or (is_short and len(words(result)) <= _STATUS_WORDS and not has_digit(result))
