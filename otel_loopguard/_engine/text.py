"""Text in comparable form: keys, lines and words, in any script."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable
from hashlib import blake2b
from zlib import crc32

MAX_EXAMINED = 4000
_MAX_DIGESTED = 65_536
_STEM_LENGTH = 5
_SHORTEST_CONTENT_WORD = 4
_REPEAT_PROBE = 80
_MAX_REPEAT_SEARCH = 16_000
_FEWEST_SELF_REPEATS = 4

# Thai, Lao, Myanmar, Khmer, kana, Han and Hangul: spaces there do not part words from their endings.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
# \w leaves out the vowel signs of the Indic scripts.
_WORD = re.compile(rf"([{_UNSPACED}]+)|((?:[^\W_{_UNSPACED}]|[\u0900-\u0963\u0966-\u0dff])+)")
_LOWER_WORDS = bytes(byte if byte > 127 or chr(byte).isalnum() else 32 for byte in range(256)).lower()
_ESCAPED = re.compile(r"\\u([0-9a-fA-F]{4})")
has_digit = re.compile(r"[0-9]").search


def stable_key(text: str) -> int:
    """A 64-bit hash that is the same in every process, unlike `hash()`."""
    data = text.encode("utf-8", "surrogatepass")
    if len(data) > _MAX_DIGESTED:
        # A checksum is several times faster, and a digest of the start still fills the other bits.
        data = b"%d %d %b" % (len(data), crc32(data), data[:MAX_EXAMINED])
    return int.from_bytes(blake2b(data, digest_size=8).digest(), "big", signed=True)


def checksum(text: str) -> int:
    """A key that is several times quicker than `stable_key`, and enough to tell one loop's results apart."""
    return len(text) << 32 | crc32(text.encode("utf-8", "surrogatepass"))


def excerpt(text: str, length: int = MAX_EXAMINED) -> str:
    """The text, or its two ends when it is long."""
    return text if len(text) <= length else f"{text[: length // 2]}\n{text[-length // 2 :]}"


def unescaped(text: str) -> str:
    """The text with JSON's escapes for line ends and letters undone."""
    if "\\" not in text:
        return text
    text = text.replace("\\n", "\n").replace("\\t", " ")
    return _ESCAPED.sub(lambda found: chr(int(found[1], 16)), text) if "\\u" in text else text


def lines(text: str) -> dict[bytes, None]:
    """The different lines, in order, whatever their spacing. Each record of a JSON list is a line."""
    squeezed = text.encode("utf-8", "replace").translate(None, b" \t\r")
    return dict.fromkeys(squeezed.replace(b"},", b"\n").split(b"\n"))


def unknown(terms: Iterable[bytes], known: str) -> dict[str, bytes]:
    """The terms whose fingerprints are not in `known`, by fingerprint.

    That is a 20-bit hash as one character, because a string of them is a twentieth the size of a set.
    """
    return {mark: term for term in terms if (mark := chr(0x10000 + (crc32(term) >> 12))) not in known}


def words(text: str) -> list[str]:
    """Lower-case words and numbers, and pairs of characters for scripts that are written without spaces."""
    pieces = text.encode("utf-8", "replace").translate(_LOWER_WORDS).decode().split()
    if text.isascii():
        return pieces
    found = []
    for piece in pieces:
        if piece.isascii():
            found.append(piece)
            continue
        for unspaced, word in _WORD.findall(unicodedata.normalize("NFKC", piece).casefold()):
            found += [word] if word else [unspaced[i : i + 2] for i in range(max(1, len(unspaced) - 1))]
    return found


def is_content_word(word: str) -> bool:
    """Short words make any two sentences look alike, and words with digits are values."""
    return len(word) >= _SHORTEST_CONTENT_WORD and word.isalpha() if word.isascii() else not has_digit(word)


def stems(found: Iterable[str]) -> list[str]:
    """The starts of the content words, and values whole."""
    # Only a short word in ASCII letters sorts between "a" and "{".
    return [
        word[:_STEM_LENGTH] if word.isalpha() else word
        for word in found
        if len(word) >= _SHORTEST_CONTENT_WORD or not "a" <= word < "{"
    ]


def known_share(terms: set[str], known: Iterable[str]) -> float:
    """The share of `terms` that is in `known`."""
    return len(terms.intersection(known)) / len(terms) if terms else 0.0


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
