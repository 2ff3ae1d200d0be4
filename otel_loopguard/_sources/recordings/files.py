"""Reads a file of spans, a part at a time. Its format is told from its content, never from its name."""

import gzip
import io
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from .console import read_console_span
from .errors import FORMATS, TOO_DEEP, RecordingError, TooLargeError
from .jaeger import iterate_jaeger_trace
from .json_fields import Object, read_each
from .json_stream import iterate_documents
from .langfuse import iterate_langfuse_trace, read_observation
from .otlp_json import read_otlp
from .protobuf_stream import is_protobuf, iterate_protobuf_file
from .span import RecordedSpan

STANDARD_INPUT = "-"
HEAD_BYTES = 1 << 20

_GZIP_MAGIC = b"\x1f\x8b"
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_OTHER_ARCHIVES = {b"PK\x03\x04": "zip", b"BZh": "bzip2", b"\xfd7zXZ": "xz", _ZSTD_MAGIC: "zstd"}
_WRAPPERS = ("trace", "result")  # Tempo's API from v2, and Jaeger's from v3
_OTHER_SIGNALS = frozenset({"resourceMetrics", "resourceLogs", "resourceProfiles"})


class Input(io.BufferedReader):
    """A stream whose first bytes can be looked at, even if it is a pipe. `stream` must fill each read."""

    def __init__(self, stream: BinaryIO | gzip.GzipFile) -> None:
        super().__init__(stream, HEAD_BYTES)  # type: ignore[arg-type]
        self.head = self.peek()

    def close(self) -> None:
        """That is for whoever opened the stream."""


@contextmanager
def open_input(path: str) -> Iterator[Input]:
    """The file, unpacked if it is gzip. Whatever goes wrong with it is a `RecordingError` that names it."""
    try:
        with ExitStack() as stack:
            stream = Input(sys.stdin.buffer if path == STANDARD_INPUT else stack.enter_context(Path(path).open("rb")))
            yield Input(gzip.GzipFile(fileobj=stream)) if stream.head.startswith(_GZIP_MAGIC) else stream
    except RecordingError as error:
        raise error.at(name_of(path)) from None
    except IsADirectoryError:
        raise RecordingError(f"{path}: it is a directory. Name the files in it, as in {Path(path) / '*'}") from None
    except (OSError, EOFError, zlib.error) as error:
        raise _unreadable(error).at(name_of(path)) from None


def gunzip(data: bytes, max_bytes: int) -> bytes:
    """Every member of a gzip stream. No more than `max_bytes` are unpacked before `TooLargeError` is raised."""
    try:
        unpacked = gzip.GzipFile(fileobj=io.BytesIO(data)).read(max_bytes + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise _unreadable(error) from None
    if len(unpacked) > max_bytes:
        raise TooLargeError(f"it unpacks to more than the limit of {max_bytes / 2**20:g} MiB")
    return unpacked


def _unreadable(error: Exception) -> RecordingError:
    if isinstance(error, EOFError):
        return RecordingError("the gzip data is cut short")
    if isinstance(error, gzip.BadGzipFile | zlib.error):
        return RecordingError(f"the gzip data is damaged ({error})")
    return RecordingError(f"cannot read the file ({getattr(error, 'strerror', error)})")


def name_of(path: str) -> str:
    return "standard input" if path == STANDARD_INPUT else path


def iterate_spans(stream: Input, warn: Callable[[str], None]) -> Iterator[RecordedSpan]:
    """`warn` is told what was skipped."""
    head = stream.head
    for magic, archive in _OTHER_ARCHIVES.items():
        if head.startswith(magic):
            raise RecordingError(f"byte 0: it is packed with {archive}, and only gzip is read. Unpack it first")
    if len(head) >= 4 and head[0] < 0x09 and head[4:8] == _ZSTD_MAGIC:
        raise RecordingError("byte 4: its messages are packed with zstd. Turn off the file exporter's compression")
    if is_protobuf(head):
        yield from iterate_protobuf_file(stream, head, warn)
        return
    for line, document in iterate_documents(stream, head, warn):
        try:
            yield from read_each({"": document}, "", _spans_in) if type(document) is list else _spans_in(document)
        except RecordingError as error:
            raise error.at(f"line {line}") from None
        except RecursionError:
            raise RecordingError(f"line {line}: {TOO_DEEP}") from None


def _spans_in(document: Object) -> Iterable[RecordedSpan]:
    if type(document.get("observations")) is list:
        return iterate_langfuse_trace(document)
    if document.keys() >= {"traceId", "startTime", "type"}:
        return [read_observation(document, {})]
    if document.keys() >= {"context", "start_time"}:
        return [read_console_span(document)]
    if document.keys() >= {"traceID", "spans"}:
        return iterate_jaeger_trace(document)
    if wrapper := next((key for key in _WRAPPERS if type(document.get(key)) is dict), None):
        return _spans_in(document[wrapper])
    if document.keys() & {"resourceSpans", "resource_spans", "batches"}:
        return read_otlp(document)
    if "data" in document:
        return read_each(document, "data", _spans_in)
    if document.keys() <= _OTHER_SIGNALS:
        return ()  # one file exporter can serve several pipelines
    if document.keys() >= {"event", "timestamp"}:
        raise RecordingError("this is a journal, which holds no spans. `loopguard tune` reads journals")
    keys = ", ".join(repr(key[:30]) for key in list(document)[:4])
    raise RecordingError(f"this JSON (with the keys {keys}) is in no format that is known. {FORMATS}")
