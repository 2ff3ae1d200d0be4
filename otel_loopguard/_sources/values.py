"""Attribute values as numbers, text and JSON. Nothing here raises, whatever the value."""

import json
import math
import re
import zlib
from collections.abc import Mapping, Sized
from typing import Any

from .usage import MAX_COUNT

Attributes = dict[str, Any]

MAX_PARSED = 262_144
_NUMBERS = (float, int)
_MAX_LABEL = 200
_KEPT_END = 1900
_DIGITS_TO_LETTERS = str.maketrans("0123456789", "ghijklmnop")
_DECODER = json.JSONDecoder()
_TRUTH = {"true": 1.0, "false": 0.0}
_REDACTION = re.compile(
    r"[\W_]*(?:redacted|[\[<](?:masked|filtered|omitted|hidden)|scrubbed due to.*|fully masked.*)[\W_]*|\"?\*{3,}\"?",
    re.IGNORECASE,
)
_REDACTION_STARTS = '[<_*"Rr'
_MAX_REDACTION = 64


def to_number(value: object) -> float | None:
    """A finite number. Numeric text, bools and numpy scalars count, and a collection counts as its length."""
    try:
        if isinstance(value, _NUMBERS):
            number = float(value)
        elif isinstance(value, str):
            text = value[:400].strip().lower()
            number = _TRUTH[text] if text in _TRUTH else float(text)
        elif value is None or isinstance(value, bytes):
            return None
        elif isinstance(value, Sized) and getattr(value, "ndim", None) != 0:
            number = float(len(value))
        else:
            number = float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def first_value(values: Mapping[str, Any], *keys: str) -> Any:
    for key in keys:
        if (value := values.get(key)) is not None:
            return value
    return None


def to_label(value: object, length: int = _MAX_LABEL) -> str | None:
    """A short name, which any encoder accepts. Long names stay distinct."""
    if type(value) is str and len(value) <= length and value.isascii():
        return value or None
    if value is None or value == "":
        return None
    if type(value) is int and abs(value) < MAX_COUNT:
        return str(value)
    # Slicing gives a plain string of an enum too, whose str() would be "Role.USER".
    text = value if isinstance(value, str) else to_text(value) or ""
    label = text[:length] if len(text) <= length else f"{text[: length - 9]}…{checksum(text)}"
    return label if label.isascii() else label.encode(errors="replace").decode()


def to_loop_id(value: object) -> str | None:
    """A long `loopguard.id` is only cut short, because it is part of a stored key."""
    return to_label(value[:_MAX_LABEL] if isinstance(value, str) else value)


def checksum(text: str) -> str:
    return f"{zlib.crc32(text.encode(errors='replace')):08x}"


def checksum_in_letters(text: str) -> str:
    """Digits that change are taken for noise."""
    return checksum(text).translate(_DIGITS_TO_LETTERS)


def abridge(text: str) -> str:
    """The ends of a long text, around a checksum of the rest."""
    if len(text) <= 2 * _KEPT_END:
        return text
    return f"{text[:_KEPT_END]} {checksum_in_letters(text[_KEPT_END:-_KEPT_END])} {text[-_KEPT_END:]}"


def to_text(value: object) -> str | None:
    """None for a value that has no text which would tell it from another."""
    if value is None or isinstance(value, str):
        return value
    try:
        try:
            return json.dumps(value, ensure_ascii=False, default=_plain)
        except TypeError:  # a key that JSON does not allow
            return repr(value)
    except Exception:
        return None


def to_content(value: object) -> str | None:
    """Captured text, or None where it is missing or was redacted."""
    text = value if type(value) is str else to_text(value)
    if text and len(text) <= _MAX_REDACTION and text[0] in _REDACTION_STARTS and _REDACTION.fullmatch(text):
        return None
    return text


def to_arguments(value: object) -> str | None:
    """The same, where one redacted argument is enough to make different calls look alike."""
    text = to_content(value)
    return None if text is None or "REDACTED" in text or "[Scrubbed due to" in text else text


def parse_json(value: object, limit: int = MAX_PARSED) -> Any:
    """The structure that a value holds, as JSON text or as itself. None if it holds none."""
    if not isinstance(value, str):
        return value
    if len(value) > limit or not value.startswith(("{", "[")):
        return None
    try:
        parsed, end = _DECODER.raw_decode(value)
    except (ValueError, RecursionError):
        return None
    return parsed if end == len(value) or value[end:].isspace() else None


def _plain(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if type(value).__repr__ is not object.__repr__:
        return repr(value)
    if not hasattr(value, "__dict__"):
        raise ValueError("its repr is only an address")
    return vars(value)
