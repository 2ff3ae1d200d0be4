"""Hides the parts of a result that change on every call without meaning anything."""

from __future__ import annotations

import re

from .text import MAX_EXAMINED, stable_key

_MAX_NOISY = 1000
_MAX_SLICED = 262_144

# Every pattern starts on a digit, which lets the engine skip prose quickly.
_TIMES = re.compile(
    r"""\d(?<![\w.]\d)(?:
        \d{3}[-/]\d\d[-/]\d\d[t\ _]\d\d:\d\d(?::\d\d(?:[.,]\d+)?)?(?:z|[+-]\d\d:?\d\d)?  # timestamp
      | (?P<clock>\d?:\d\d:\d\d(?:[.,]\d+)?)
      | (?P<amount>\d{0,8}(?:\.\d{1,12})?\ ?(?:[hm]\ ?\d{1,2}(?:\.\d{1,12})?){0,2}
            (?:[nuµm]?s|secs?|(?:milli)?seconds?|mins?|minutes?|tokens)\b)
      | (?P<epoch>(?<=1)[5-9]\d{8}(?:\d{3}){0,3}(?:\.\d+)?\b)
      | (?<=0)x[0-9a-f]{8,16}\b                                                          # address
    )""",
    re.VERBOSE,
)
_COUNTS_PROGRESS = re.compile(r"\beta\b|eta_|remaining|\bleft\b|wait|estimat|ready|\blag|behind|\bdone\b|\bof\b")
_NAMES_A_TIME = re.compile(r"(?:^|\n|time|\bts|\bat|_at|date|epoch|now)\w{0,8}\W{0,5}$")
_NAMES_A_SPAN = re.compile(r"(?:\bin|after|\bfor|took|elapsed|time|used|compacted|\()\W{0,3}$")
# Generated names, ports, seeds and counters of tries. A good result may be about one; a failure rarely is.
_NOISE_OF_FAILURES = re.compile(
    r"\b(?=[a-z]{0,40}\d)(?=\d{0,40}[a-z])[a-z\d]{5,64}\b|(?<=[:=#-])\d{4,20}\b"
    r"|\b(?:attempt|try|retry|port|seed|pytest-|in\[)\ ?#?\d{1,20}|/tmp/[\w.-]{1,64}"
)
_UUID_OR_HEX = re.compile(
    r"""[0-9a-f](?<![0-9a-z][0-9a-f])(?=[0-9a-f]{7})(?:
        [0-9a-f]{7}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}
      | (?=[0-9a-f]{0,63}?[a-f])(?=[0-9a-f]{0,63}?\d)[0-9a-f]{7,63}
    )(?![0-9a-z])""",
    re.VERBOSE,
)
_PREFIXED_ID = re.compile(r"[_-](?=[a-z]{0,40}\d{1,40}[a-z]{1,40}\d)[0-9a-z]{10,64}\b")
_LABELLED = re.compile(
    r"""(?:\bpid
      | (?:request|req|trace|span|correlation|call)[\ _-]?id
      | nonce | elapsed\w{0,12} | took\w{0,8} | duration\w{0,12} | latency\w{0,8} | uptime\w{0,12} | timestamp | _ms
    )\\?["']?\ ?[:=\ ]\ ?\\?["']?(?=[\w.-]{0,40}\d)[\w.-]{1,64}
    | tmp/tmp\w{6,10}""",
    re.VERBOSE,
)
_LABELS = (
    *("pid", "id=", "id:", 'id"', "id'", "id ", "id\\", "nonce", "tmp/tmp"),
    *("elapsed", "took", "duration", "latency", "uptime", "timestamp", "_ms"),
)
_HEX_SHAPE = bytes.maketrans(b"123456789abcdef", b"0" * 15)
_HAS_DIGIT = re.compile(r"[0-9]").search


def mask_volatile(text: str, *, failed_again: bool) -> str:
    """Hide timestamps, ids and durations. Other numbers stay, because they are how progress shows.

    `failed_again` is for a call that failed and has been made before, of whose result more is noise.
    """
    text = text.strip().lower()
    if _HAS_DIGIT(text):
        # The patterns are slow to scan with, so quick tests come first.
        if b"00000000" in text.encode(errors="replace").translate(_HEX_SHAPE):
            text = _UUID_OR_HEX.sub("#", text)
        if "_" in text or "-" in text:
            text = _PREFIXED_ID.sub("#", text)
        if any(label in text for label in _LABELS):
            text = _LABELLED.sub("#", text)
        text = _TIMES.sub("#" if failed_again else _unless_progress, text)
    return _NOISE_OF_FAILURES.sub("#", text) if failed_again and len(text) <= _MAX_NOISY else text


def _unless_progress(match: re.Match[str]) -> str:
    """A number that only looks like a time may be a countdown, a position or a count of bytes."""
    before, after = (
        match.string[max(0, match.start() - 24) : match.start()],
        match.string[match.end() : match.end() + 12],
    )
    if match.lastgroup == "epoch":
        is_noise = _NAMES_A_TIME.search(before) is not None and not after.startswith(" byte")
    elif match.lastgroup is not None and _COUNTS_PROGRESS.search(f"{before[-16:]} {after}"):
        is_noise = False
    else:
        is_measured = match.lastgroup != "amount" or "." in match[0] or match[0].endswith("ms")
        is_noise = is_measured or _NAMES_A_SPAN.search(before) is not None
    return "#" if is_noise else match[0]


def long_text_key(text: str, masked_ends: str) -> int:
    """A key for text of any length: its masked ends, and whatever lies between them unchanged."""
    if len(text) <= MAX_EXAMINED:
        return stable_key(masked_ends)
    if len(text) <= _MAX_SLICED:
        return stable_key(masked_ends + (text[MAX_EXAMINED // 2 : -MAX_EXAMINED // 2]))
    return stable_key(text)
