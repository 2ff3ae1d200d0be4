"""Reads a file of spans, a part at a time. Its format is told from its content, never from its name."""

import gzip
import io
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from .compression import GZIP_MAGIC, gzip_problem
from .console import is_console_span, read_console_span
from .errors import FORMATS, RecordingError
from .jaeger import iterate_jaeger_trace
from .json_fields import Object, read_each
from .json_stream import iterate_documents
from .langfuse import is_langfuse, iterate_langfuse_trace, read_observation
from .otlp_json import GROUP_KEYS, read_otlp
from .protobuf_stream import is_protobuf, iterate_protobuf_file
from .span import RecordedSpan

STANDARD_INPUT = "-"
HEAD_BYTES = 1 << 20

_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_OTHER_ARCHIVES = {b"PK\x03\x04": "zip", b"BZh": "bzip2", b"\xfd7zXZ": "xz", _ZSTD_MAGIC: "zstd"}
_WRAPPERS = ("trace", "result")  # Tempo's API from v2, and Jaeger's from v3
_OTHER_SIGNALS = frozenset({"resourceMetrics", "resourceLogs", "resourceProfiles"})


class Input(io.BufferedReader):
    """A stream whose first bytes can be looked at, even if it is a pipe."""

    def __init__(self, stream: BinaryIO | gzip.GzipFile) -> None:
        self.head = stream.read(HEAD_BYTES)
        super().__init__(_Rejoined(self.head, stream), HEAD_BYTES)


class _Rejoined(io.RawIOBase):
    def __init__(self, head: bytes, rest: BinaryIO | gzip.GzipFile) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._head.read(len(buffer)) or self._rest.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


@contextmanager
def open_input(path: str) -> Iterator[Input]:
    """The file, unpacked if it is gzip. Whatever goes wrong with it is a `RecordingError` that names it."""
    try:
        with ExitStack() as stack:
            stream = Input(sys.stdin.buffer if path == STANDARD_INPUT else stack.enter_context(Path(path).open("rb")))
            yield Input(gzip.GzipFile(fileobj=stream)) if stream.head.startswith(GZIP_MAGIC) else stream
    except RecordingError as error:
        raise error.at(name_of(path)) from None
    except (OSError, EOFError, zlib.error) as error:
        raise RecordingError(_cause(error, path)).at(name_of(path)) from None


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
            if type(document) is list:
                yield from read_each({"": document}, "", _iterate_document)
            else:
                yield from _iterate_document(document)
        except RecordingError as error:
            raise error.at(f"line {line}") from None


def _cause(error: Exception, path: str) -> str:
    if isinstance(error, IsADirectoryError):
        return f"it is a directory. Name the files in it, as in {Path(path) / '*'}"
    if isinstance(error, EOFError | gzip.BadGzipFile | zlib.error):
        return gzip_problem(error)
    return f"cannot read the file ({getattr(error, 'strerror', error)})"


def _iterate_document(document: Any) -> Iterator[RecordedSpan]:
    if type(document) is not dict:
        raise RecordingError(f"a JSON object was expected. {FORMATS}")
    if is_langfuse(document):
        return iterate_langfuse_trace(document)
    if is_console_span(document):
        return iter([read_console_span(document)])
    document = next((document[key] for key in _WRAPPERS if type(document.get(key)) is dict), document)
    if any(key in document for key in (*GROUP_KEYS, "resource_spans")):
        return iter(read_otlp(document))
    if "data" in document:
        return read_each(document, "data", _iterate_item)
    if document.keys() <= _OTHER_SIGNALS:
        return iter(())  # one file exporter can serve several pipelines
    return _iterate_item(document)


def _iterate_item(trace: Object) -> Iterator[RecordedSpan]:
    if is_langfuse(trace):
        return iterate_langfuse_trace(trace)
    if "traceId" in trace and "startTime" in trace and "type" in trace:
        return iter([read_observation(trace, {})])
    if "traceID" in trace and "spans" in trace:
        return iterate_jaeger_trace(trace)
    if "event" in trace and "timestamp" in trace:
        raise RecordingError("this is a journal, which holds no spans. `loopguard tune` reads journals")
    keys = ", ".join(repr(key[:30]) for key in list(trace)[:4])
    raise RecordingError(f"this JSON (with the keys {keys}) is in no format that is known. {FORMATS}")
