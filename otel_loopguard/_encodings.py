"""Users' text files are UTF-8, or UTF-16 as Windows tools save it."""

from __future__ import annotations

import codecs


def is_utf16(data: bytes) -> bool:
    return data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))


def decode(data: bytes, errors: str = "strict") -> str:
    """Without the byte order mark."""
    return data.decode("utf-16" if is_utf16(data) else "utf-8-sig", errors)
