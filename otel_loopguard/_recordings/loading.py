"""Gathers the spans of the files that a command is given."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from .errors import RecordingError, TooLargeError
from .files import STANDARD_INPUT, iterate_spans, read_bytes
from .span import NO_TIME, RecordedSpan

MAX_SPANS = 1_000_000
PROGRESS_EVERY = 5000
_BIG_FILE_BYTES = 8 << 20

Progress = Callable[[str], None]
"""Takes a line that says how far the work is. Small input never calls it."""


class Loader:
    """Its errors are `RecordingError`s that name the file."""

    def __init__(self, progress: Progress) -> None:
        self.spans: list[RecordedSpan] = []
        self.warnings: list[str] = []
        self._progress = progress

    def read(self, path: str) -> bytes:
        with _naming(path):
            data = read_bytes(path)
        if len(data) >= _BIG_FILE_BYTES:
            self._progress(f"Reading {name_of(path)}: {len(data) >> 20} MiB")
        return data

    def add(self, path: str, data: bytes) -> None:
        before = len(self.spans)
        with _naming(path):
            for count, span in enumerate(iterate_spans(data), before + 1):
                if count > MAX_SPANS:
                    raise TooLargeError(f"with it, the input is past the limit of {MAX_SPANS:,} spans. Give less")
                self.spans.append(span)
                if count % PROGRESS_EVERY == 0:
                    self._progress(f"Reading {name_of(path)}: {count:,} spans so far")
        if len(self.spans) == before:
            self.warnings.append(f"{name_of(path)} holds no spans")
        if untimed := sum(span.end_ns == NO_TIME for span in self.spans[before:]):
            self.warnings.append(
                f"{name_of(path)} has spans without times ({untimed:,}). They are replayed first, in the file's order"
            )


def name_of(path: str) -> str:
    return "standard input" if path == STANDARD_INPUT else path


@contextmanager
def _naming(path: str) -> Iterator[None]:
    try:
        yield
    except RecordingError as error:
        raise error.at(name_of(path)) from None
