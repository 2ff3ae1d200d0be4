"""Gathers the spans of the files that a command is given."""

from __future__ import annotations

import io
from collections.abc import Callable

from .errors import RecordingError
from .files import Input, iterate_spans, name_of, open_input
from .span import NO_TIME, RecordedSpan

__all__ = ["Loader", "Progress", "name_of"]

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
        with open_input(path) as stream:
            data = stream.read()
        if len(data) >= _BIG_FILE_BYTES:
            self._progress(f"Reading {name_of(path)}: {len(data) >> 20} MiB")
        return data

    def add(self, path: str, data: bytes) -> None:
        before = len(self.spans)
        spans = iterate_spans(Input(io.BytesIO(data)), lambda text: self.warnings.append(f"{name_of(path)}: {text}"))
        try:
            for count, span in enumerate(spans, before + 1):
                self.spans.append(span)
                if count % PROGRESS_EVERY == 0:
                    self._progress(f"Reading {name_of(path)}: {count:,} spans so far")
        except RecordingError as error:
            raise error.at(name_of(path)) from None
        if len(self.spans) == before:
            self.warnings.append(f"{name_of(path)} holds no spans")
        if untimed := sum(span.end_ns == NO_TIME for span in self.spans[before:]):
            self.warnings.append(
                f"{name_of(path)} has spans without times ({untimed:,}). They are replayed first, in the file's order"
            )
