"""JSON text, and its fields with their types checked. A field that is missing or null has its empty value."""

import base64
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import datetime, timezone
from typing import Any, TypeVar

import msgspec

from ..._system.encodings import decode
from .errors import TOO_DEEP, RecordingError

Object = dict[str, Any]
T = TypeVar("T")

_DECODER = json.JSONDecoder()
_HEX = re.compile(r"[0-9a-fA-F]+")
_TYPE_NAMES = {dict: "an object", list: "a list", str: "text", bool: "true or false", type(None): "null"}


class CutShortError(RecordingError):
    """The text ends before its JSON value does."""


def decode_object(body: bytes) -> Object:
    """The one JSON object in a request's body."""
    try:
        text = decode(body).strip()
    except UnicodeDecodeError as error:
        raise RecordingError(f"byte {error.start} is not valid UTF-8") from None
    request, end = decode_at(text, 0)
    if end < len(text):
        raise RecordingError("not valid JSON: more follows the request")
    return _of_type(dict, request, "the request")


def decode_at(text: str, start: int, line: int = 1) -> tuple[Any, int]:
    """The JSON value that begins at `start`, which is on `line`, and where it ends."""
    try:
        return _DECODER.raw_decode(text, start)
    except json.JSONDecodeError as error:
        line += text.count("\n", start, error.pos)
        position = f"line {line}, column {error.colno}"
        if error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated"):
            raise CutShortError(f"{position}: not valid JSON: it is cut short") from None
        raise RecordingError(f"{position}: not valid JSON: {error.msg.removesuffix(' at')}") from None
    except RecursionError:
        raise RecordingError(f"line {line}: {TOO_DEEP}") from None
    except ValueError:
        raise RecordingError(f"line {line}: a number has too many digits") from None


def _of_type(kind: type[T], value: object, name: str) -> T:
    if not isinstance(value, kind):
        raise RecordingError(f"{name} must be {_TYPE_NAMES[kind]}, not {_TYPE_NAMES.get(type(value), 'a number')}")
    return value


def text_in(parent: Object, key: str) -> str:
    return "" if parent.get(key) is None else _of_type(str, parent[key], key)


def object_in(parent: Object, key: str) -> Object:
    return {} if parent.get(key) is None else _of_type(dict, parent[key], key)


def objects_in(parent: Object, key: str) -> list[Object]:
    values = [] if parent.get(key) is None else _of_type(list, parent[key], key)
    return [_of_type(dict, value, f"{key}[{index}]") for index, value in enumerate(values)]


def read_each(parent: Object, key: str, read: Callable[[Object], Iterable[T]]) -> Iterator[T]:
    """What `read` makes of each object in a list. An error says which one it was."""
    for index, value in enumerate(objects_in(parent, key)):
        try:
            yield from read(value)
        except RecordingError as error:
            raise error.at(f"{key}[{index}]") from None


def integer_in(parent: Object, key: str) -> int:
    """A 64-bit integer, which writers give as a number or as text."""
    with suppress(TypeError, ValueError, OverflowError):
        if 0 <= (number := int(parent.get(key) or 0)) < 2**64:
            return number
    raise RecordingError(f"{key} must be a whole number of 64 bits, and not negative")


def time_in(parent: Object, key: str) -> int:
    """An ISO 8601 time in Unix nanoseconds, or 0 if there is none. One without a zone is in UTC."""
    text = text_in(parent, key)
    if not text:
        return 0
    with suppress(msgspec.ValidationError):
        moment = msgspec.convert(text, datetime)
        seconds = moment.replace(microsecond=0, tzinfo=moment.tzinfo or timezone.utc).timestamp()
        if seconds >= 0:
            return int(seconds) * 10**9 + moment.microsecond * 1000
    raise RecordingError(f"{key} must be a time like 2030-01-31T09:30:00.250Z, not {text[:40]!r}")


def id_in(parent: Object, key: str, size: int) -> int:
    """An id of `size` bytes. Jaeger leaves out its leading zeros, the console puts 0x first, and Tempo has base64."""
    text = text_in(parent, key)
    text = text.removeprefix("0x") if not text.endswith("=") else text
    if not text:
        return 0
    if len(text) <= 2 * size and _HEX.fullmatch(text):
        return int(text, 16)
    with suppress(ValueError):
        standard = text.replace("-", "+").replace("_", "/")
        if text.endswith("=") and len(raw := base64.b64decode(standard, validate=True)) == size:
            return int.from_bytes(raw, "big")
    raise RecordingError(f"{key} must be {2 * size} hex digits, not {text[:40]!r}")
