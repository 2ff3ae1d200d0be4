"""Gzip, with a bound on what comes out."""

from __future__ import annotations

import gzip
import io
import zlib

from .errors import RecordingError, TooLargeError

GZIP_MAGIC = b"\x1f\x8b"
_CHUNK_BYTES = 1 << 20


def gunzip(data: bytes, max_bytes: int) -> bytes:
    """Every member of a gzip stream. Raises `TooLargeError` as soon as they exceed `max_bytes`."""
    unpacked = io.BytesIO()
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(data)) as stream:
            while chunk := stream.read1(_CHUNK_BYTES):
                if unpacked.tell() + len(chunk) > max_bytes:
                    raise TooLargeError(f"it unpacks to more than the limit of {max_bytes / 2**20:g} MiB")
                unpacked.write(chunk)
    except EOFError:
        raise RecordingError(f"byte {len(data)}: the gzip data is cut short") from None
    except (OSError, zlib.error) as error:
        raise RecordingError(f"the gzip data is damaged after {unpacked.tell()} unpacked bytes ({error})") from None
    return unpacked.getvalue()
