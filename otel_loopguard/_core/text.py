"""Turns text in any script into words, keys and marks."""

import re
import unicodedata
from collections.abc import Iterable
from hashlib import blake2b
from itertools import filterfalse
from operator import itemgetter
from zlib import crc32

MAX_EXAMINED = 4000
_MAX_DIGESTED = 65_536
# Marks are searched as characters, which is five times quicker than making a set. Surrogates begin at this value.
_MARK_VALUES = 0xD800
_STEM_LENGTH = 5
_stem, _has_four_letters = itemgetter(slice(_STEM_LENGTH)), itemgetter(slice(3, 4))
_REPEAT_PROBE = 80
_MAX_REPEAT_SEARCH = 16_000
_FEWEST_SELF_REPEATS = 4

# Thai, Lao, Myanmar, Khmer, kana, Han and Hangul: spaces there do not part words from their endings.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
# \w leaves out the vowel signs of the Indic scripts. Such wide ranges take 8 ms to compile, so that waits for use.
_WORD = rf"([{UNSPACED}]+)|((?:[^\W_{UNSPACED}]|[\u0900-\u0963\u0966-\u0dff])+)"
_LOWER_WORDS = bytes(byte if byte > 127 or chr(byte).isalnum() else 32 for byte in range(256)).lower()
has_digit = re.compile(rb"[0-9]").search
_ESCAPED = re.compile(r"\\u([0-9a-fA-F]{4})")

# Each branch starts at a digit, because the engine can then skip the text between digits.
_NOISE = re.compile(
    rb"""[0-9](?:
        \d{3}[-/]\d\d[-/]\d\d[T\ _]\d\d:[\d:.,]+Z?(?:[+-]\d\d:?\d\d)?   # a date with a time
      | \d?:\d\d(?::\d\d)?(?:[.,]\d+)?(?!\d)                            # a time
      | (?<!\d\d)\d*(?:\.\d+\ ?(?:s|secs?|seconds)|(?:\.\d+)?\ ?ms)\b   # a measured duration
      | [0-9a-f]{0,7}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}                   # a UUID
      | (?<![0-9].)(?=[0-9A-Za-z]{5})\d*[A-Za-z]+\d[0-9A-Za-z]*         # letters and digits, mixed
      | (?<=[A-Za-z].)[0-9A-Za-z]{7,} | (?<!\d\d)\d{5,}[a-f]+\b
    )""",
    re.VERBOSE,
)
_LABELLED_NOISE = re.compile(
    rb"""\[ref[=_]\w+
      | (?:pid|_id|\ id|took|elapsed|duration|latency|uptime|_ms|_at|timestamp|nonce)["']?[:=\ ]+["']?[\w.-]+""",
    re.VERBOSE,
)
_MAX_SEARCHED_FOR_LABELS = 1000
_LETTERS = bytes(byte for byte in range(128) if chr(byte).isalpha())


def encoded(text: str) -> bytes:
    return text.encode("utf-8", "replace")


def stable_key(text: str) -> int:
    """A 64-bit hash that is the same in every process, unlike `hash()`."""
    data = text.encode("utf-8", "surrogatepass")
    if len(data) > _MAX_DIGESTED:
        # A checksum is several times faster, and a digest of the start still fills the other bits.
        data = b"%d %d %b" % (len(data), crc32(data), data[:MAX_EXAMINED])
    return int.from_bytes(blake2b(data, digest_size=8).digest(), "big", signed=True)


def marks(pieces: Iterable[bytes], most: int) -> str:
    """A hash of each different piece, as one character. Of too many, like texts keep like ones."""
    lowest = sorted(map(crc32, set(pieces)))[:most]
    return "".join([chr(key % _MARK_VALUES) for key in lowest])


def unknown_marks(found: str, known: str) -> str:
    return "".join([mark for mark in found if mark not in known])


def excerpt(text: str, length: int = MAX_EXAMINED) -> str:
    """The text, or its two ends when it is long."""
    return text if len(text) <= length else f"{text[: length // 2]}\n{text[-length // 2 :]}"


def unescaped(text: str) -> str:
    """The text with JSON's escapes for line ends and letters undone."""
    if "\\" not in text:
        return text
    text = text.replace("\\n", "\n").replace("\\t", " ")
    return _ESCAPED.sub(lambda found: chr(int(found[1], 16)), text) if "\\u" in text else text


def without_noise(text: bytes) -> bytes:
    """The text without its timestamps, ids and measured durations."""
    if len(text) <= _MAX_SEARCHED_FOR_LABELS:
        text = _LABELLED_NOISE.sub(b"", text)
    *pieces, last = _NOISE.split(text)
    if not pieces:
        return last
    # An id may begin with letters, which stand before the digit that the pattern found.
    return b"".join([piece.rstrip(_LETTERS) for piece in pieces]) + last


def words(text: str) -> list[bytes]:
    """Lower-case words and numbers, and pairs of characters for scripts that are written without spaces."""
    if text.isascii():
        return text.encode().translate(_LOWER_WORDS).split()
    found = []
    for unspaced, word in re.findall(_WORD, unicodedata.normalize("NFKC", text).casefold()):
        found += [word] if word else [unspaced[i : i + 2] for i in range(max(1, len(unspaced) - 1))]
    return list(map(encoded, found))


def stems(found: list[bytes]) -> set[bytes]:
    """The starts of the content words, and values whole. Short words make any two sentences look alike."""
    content = filter(_has_four_letters, found)
    if b"".join(found).isascii():
        return {*map(_stem, content), *filterfalse(bytes.isalpha, found)} or set(found)
    return {*(word.decode()[:_STEM_LENGTH].encode() for word in content), *filter(has_digit, found)} or set(found)


def repeated_ending(text: str) -> int:
    """How many characters at the end of the text are one passage, over and over."""
    text = text[-_MAX_REPEAT_SEARCH:].rstrip()
    before = text.rfind(text[-_REPEAT_PROBE:], 0, -1)
    if before < 0:
        return 0
    passage = text[before + _REPEAT_PROBE :]
    times = 1
    while passage and text.endswith(passage, 0, len(text) - times * len(passage)):
        times += 1
    return times * len(passage) if times >= _FEWEST_SELF_REPEATS else 0
