"""Text in comparable form: canonical arguments, and sets of terms."""

from __future__ import annotations

import ast
import json
import re
import unicodedata
from hashlib import blake2b
from zlib import crc32

MAX_EXAMINED = 4000
_MAX_PARSED = 65_536
_MAX_LITERAL = 2000
_MAX_TERM_TEXT = 1500
_WORD_BITS = 1789
_NUMBER_SLOTS = 251
NUMBER_BITS = (1 << _NUMBER_SLOTS) - 1
_STEM_LENGTH = 5


def stable_key(text: str) -> int:
    """A 64-bit hash that is the same in every process, unlike `hash()`."""
    return int.from_bytes(blake2b(text.encode(errors="replace"), digest_size=8).digest(), "big", signed=True)


def excerpt(text: str, length: int = MAX_EXAMINED) -> str:
    """The text, or its two ends when it is long."""
    return text if len(text) <= length else f"{text[: length // 2]}\n{text[-length // 2 :]}"


def canonical_arguments(text: str) -> str:
    """One spelling for JSON, or a Python literal, whatever its key order and spacing."""
    if len(text) > _MAX_PARSED:
        return text
    text = text.strip()
    if not text.startswith(("{", "[")):
        return text
    try:
        return _ENCODER.encode(_structure(text))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return text


def _structure(text: str) -> object:
    try:
        return _DECODER.decode(text)
    except ValueError:
        # For code or an invalid escape, the compiler would print a warning.
        if len(text) > _MAX_LITERAL or "\\" in text or not text.startswith(("{'", "['", "[{'")):
            raise
        return ast.literal_eval(text)


def _plain_number(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() else number


_DECODER = json.JSONDecoder(parse_float=_plain_number)
_ENCODER = json.JSONEncoder(sort_keys=True, ensure_ascii=False)


def what_is_asked(canonical: str) -> tuple[str, bool]:
    """The arguments without the JSON keys that every call shares, and whether they are just a phrase in words."""
    values = _JSON_KEY.sub(" ", excerpt(canonical, _MAX_TERM_TEXT))
    texts = _JSON_STRING.findall(values) if canonical.startswith("{") else [values]
    is_phrase = len(texts) == 1 and (" " in texts[0] or not texts[0].isascii()) and _PHRASE.fullmatch(texts[0])
    return values, bool(is_phrase)


_JSON_STRING = re.compile(r'"((?:[^"\\]|\\.)*)"')
_PHRASE = re.compile(r"(?:[^/=_*<>(){}\[\]|;-]|(?<=\w)-)*")
_JSON_KEY = re.compile(r'"[\w.-]{1,64}": ')

# Thai, Lao, Myanmar, Khmer, kana, Han and Hangul: spaces there do not part words from their endings.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
# \w leaves out the vowel signs of the Indic scripts.
_WORD = re.compile(rf"([{_UNSPACED}]+)|((?:[^\W_{_UNSPACED}]|[\u0900-\u0963\u0966-\u0dff])+)")
_ASCII_WORD = re.compile(r"[a-z0-9]+")


def words(text: str) -> list[str]:
    """Lower-case words, and pairs of characters for scripts that are written without spaces."""
    text = excerpt(text, _MAX_TERM_TEXT)
    if text.isascii():
        return _ASCII_WORD.findall(text.lower())
    found = []
    for unspaced, word in _WORD.findall(unicodedata.normalize("NFKC", text).casefold()):
        found += [word] if word else [unspaced[i : i + 2] for i in range(max(1, len(unspaced) - 1))]
    return found


_HAS_DIGIT = re.compile(r"[0-9]").search


def term_set(found: list[str]) -> int:
    """Word stems as the bits of one integer: small to keep, and quick to compare."""
    bits = 0
    for word in set(found):
        if _HAS_DIGIT(word):
            bits |= 1 << crc32(word.encode()) % _NUMBER_SLOTS
        elif word not in _FILLERS:
            stem = word[:_STEM_LENGTH].removesuffix("s")
            bits |= 1 << _NUMBER_SLOTS + crc32(stem.encode()) % _WORD_BITS
    return bits


# Without these, any two English sentences look a little alike.
_FILLERS = frozenset(
    _ASCII_WORD.findall("a an and are as at be but by for i in is it its of on or s so that the this to was we with")
)


def known_share(terms: int, known: int) -> float:
    """The share of `terms` that is in `known`."""
    return (terms & known).bit_count() / terms.bit_count() if terms else 0.0
