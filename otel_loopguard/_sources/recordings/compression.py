"""Gzip, with a bound on what comes out."""

import gzip
import io
import zlib

from .errors import RecordingError, TooLargeError

GZIP_MAGIC = b"\x1f\x8b"


def gunzip(data: bytes, max_bytes: int) -> bytes:
    """Every member of a gzip stream. No more than `max_bytes` are unpacked before `TooLargeError` is raised."""
    try:
        unpacked = gzip.GzipFile(fileobj=io.BytesIO(data)).read(max_bytes + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise RecordingError(gzip_problem(error)) from None
    if len(unpacked) > max_bytes:
        raise TooLargeError(f"it unpacks to more than the limit of {max_bytes / 2**20:g} MiB")
    return unpacked


def gzip_problem(error: Exception) -> str:
    return "the gzip data is cut short" if isinstance(error, EOFError) else f"the gzip data is damaged ({error})"
