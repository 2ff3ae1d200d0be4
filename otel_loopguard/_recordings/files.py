"""Reads a file of spans. Its format is told from its content, never from its name."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .compression import GZIP_MAGIC, gunzip
from .errors import RecordingError, TooLargeError
from .jaeger import iterate_jaeger_trace
from .json_fields import Object, decode_at, line_at, read_each
from .otlp_json import GROUP_KEYS, read_otlp
from .otlp_protobuf import RESOURCE_SPANS_TAG, iterate_length_prefixed, iterate_protobuf_file
from .span import RecordedSpan

MAX_FILE_BYTES = 256 << 20
# Twice what a full file of real spans has. A file of nothing else would take gigabytes to parse.
MAX_JSON_BRACKETS = 20_000_000
STANDARD_INPUT = "-"

_FORMATS = "The formats are OTLP JSON, JSON Lines and protobuf, and Jaeger's and Tempo's JSON"
_SPLIT_IT = "Split it: a trace may be spread over several files"
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_OTHER_ARCHIVES = {b"PK\x03\x04": "zip", b"BZh": "bzip2", b"\xfd7zXZ": "xz", _ZSTD_MAGIC: "zstd"}
_HEAD_BYTES = 4096
_NEVER_IN_TEXT = re.compile(rb"[\x00-\x08\x0e-\x1f]")
# Files that were joined with `cat` can have a byte order mark in the middle.
_BLANK = re.compile(r"[ \t\r\n\ufeff]*")
_WRAPPERS = ("trace", "result")  # Tempo's API from v2, and Jaeger's from v3
_OTHER_SIGNALS = frozenset({"resourceMetrics", "resourceLogs", "resourceProfiles"})


def read_bytes(path: str) -> bytes:
    """The file's content, unpacked if it is gzip."""
    try:
        if path == STANDARD_INPUT:
            data = sys.stdin.buffer.read(MAX_FILE_BYTES + 1)
        elif Path(path).stat().st_size > MAX_FILE_BYTES:
            raise _too_large()
        else:
            with Path(path).open("rb") as file:
                data = file.read(MAX_FILE_BYTES + 1)
    except IsADirectoryError:
        raise RecordingError(f"it is a directory. Name the files in it, as in {Path(path) / '*'}") from None
    except OSError as error:
        raise RecordingError(f"cannot read the file ({error.strerror})") from None
    if len(data) > MAX_FILE_BYTES:
        raise _too_large()
    try:
        return gunzip(data, MAX_FILE_BYTES) if data.startswith(GZIP_MAGIC) else data
    except TooLargeError as error:
        raise TooLargeError(f"{error}. {_SPLIT_IT}") from None


def iterate_spans(data: bytes) -> Iterator[RecordedSpan]:
    """Raises `RecordingError`, and nothing else."""
    for magic, archive in _OTHER_ARCHIVES.items():
        if data.startswith(magic):
            raise RecordingError(f"byte 0: it is packed with {archive}, and only gzip is read. Unpack it first")
    if len(data) >= 4 and data[0] < 0x09 and data[4:8] == _ZSTD_MAGIC:
        raise RecordingError("byte 4: its messages are packed with zstd. Turn off the file exporter's compression")
    if _is_length_prefixed(data):
        return iterate_length_prefixed(data)
    return iterate_protobuf_file(data) if is_protobuf(data) else _iterate_documents(_decode(data))


def is_protobuf(data: bytes) -> bool:
    # The first tag is also a line feed, with which text can start, in UTF-16 too.
    starts_with_tag = len(data) > 1 and data[0] == RESOURCE_SPANS_TAG and data[1] != 0
    return _is_length_prefixed(data) or (starts_with_tag and _NEVER_IN_TEXT.search(data, 0, _HEAD_BYTES) is not None)


def _too_large() -> TooLargeError:
    return TooLargeError(f"it is larger than the limit of {MAX_FILE_BYTES >> 20} MiB. {_SPLIT_IT}")


def _is_length_prefixed(data: bytes) -> bool:
    """Four bytes of length and then the first tag, perhaps after a request that is empty."""
    head = data[:9].removeprefix(bytes(4))
    return len(head) > 4 and head[0] < 0x09 and head[4] == RESOURCE_SPANS_TAG


def _decode(data: bytes) -> str:
    encoding = json.detect_encoding(data)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        raise RecordingError(
            f"byte {error.start} is not valid {error.encoding.upper()}, and it is not protobuf. {_FORMATS}"
        ) from None


def _iterate_documents(text: str) -> Iterator[RecordedSpan]:
    """One JSON document, one a line, or any number end to end."""
    start = _skip_blank(text, 0)
    if text[start : start + 1] not in "{[":
        raise RecordingError(f"it is neither JSON nor protobuf. {_FORMATS}").at(line_at(text, start))
    if text.count("{") + text.count("[") > MAX_JSON_BRACKETS:
        raise TooLargeError(f"it is past the limit of {MAX_JSON_BRACKETS:,} JSON objects and lists. {_SPLIT_IT}")
    while start < len(text):
        document, end = decode_at(text, start)
        try:
            if type(document) is list:
                yield from read_each({"": document}, "", _iterate_document)
            else:
                yield from _iterate_document(document)
        except RecordingError as error:
            raise error.at(line_at(text, start)) from None
        start = _skip_blank(text, end)


def _skip_blank(text: str, start: int) -> int:
    blank = _BLANK.match(text, start)
    return blank.end() if blank else start


def _iterate_document(document: Any) -> Iterator[RecordedSpan]:
    if type(document) is not dict:
        raise RecordingError(f"a JSON object was expected. {_FORMATS}")
    document = next((document[key] for key in _WRAPPERS if type(document.get(key)) is dict), document)
    if any(key in document for key in (*GROUP_KEYS, "resource_spans")):
        return iter(read_otlp(document))
    if "data" in document:
        return read_each(document, "data", _iterate_jaeger)
    if document.keys() <= _OTHER_SIGNALS:
        return iter(())  # one file exporter can serve several pipelines
    return _iterate_jaeger(document)


def _iterate_jaeger(trace: Object) -> Iterator[RecordedSpan]:
    if "traceID" in trace and "spans" in trace:
        return iterate_jaeger_trace(trace)
    if "event" in trace and "timestamp" in trace:
        raise RecordingError("this is a journal, which holds no spans. `loopguard tune` reads journals")
    keys = ", ".join(repr(key[:30]) for key in list(trace)[:4])
    raise RecordingError(f"this JSON (with the keys {keys}) is in no format that is known. {_FORMATS}")
