"""A file of JSON, a document at a time: one document, one a line, or any number end to end."""

import re
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from ..._system.encodings import decode, decoder_for
from .console import SPAN_START
from .errors import FORMATS, RecordingError, TooLargeError, check_part_size
from .json_fields import CutShortError, decode_at

# Twice what the largest document of real spans has. One of nothing else would take gigabytes to parse.
MAX_JSON_BRACKETS = 20_000_000
CHUNK_BYTES = 1 << 20

_LONGEST_MATCH = 4096
# Files that were joined with `cat` can have a byte order mark in the middle.
_NOT_BLANK = re.compile(r"[^ \t\r\n\ufeff]")


def iterate_documents(stream: BinaryIO, head: bytes, warn: Callable[[str], None]) -> Iterator[tuple[int, Any]]:
    """Each document, with the line on which it begins."""
    # A program's other output may hold any bytes.
    is_console = SPAN_START.search(decode(head, errors="replace")) is not None
    window, is_first = _Window(stream, decoder_for(head, "replace" if is_console else "strict").decode), True
    while window.skip_to(SPAN_START if is_console else _NOT_BLANK):
        if window.text[window.start] not in "{[":
            raise RecordingError(f"line {window.line}: it is neither JSON nor protobuf. {FORMATS}")
        try:
            document, end = decode_at(window.text, window.start, window.line)
        except RecordingError as error:
            if isinstance(error, CutShortError) and window.read_more():
                continue
            if is_console and not isinstance(error, CutShortError):
                warn(f"line {window.line}: a span is mixed up with other output, and was skipped")
                window.move_to(window.start + 1)
                continue
            if is_first or not window.is_torn(error):
                raise
            warn(f"line {window.line}: the last record is cut short, and was skipped")
            return
        yield window.line, document
        window.move_to(end)
        is_first = False


class _Window:
    """The text that has been read and not yet used. It ends with a line, or with the file."""

    def __init__(self, stream: BinaryIO, decode_next: Callable[[bytes], str]) -> None:
        self.text, self.start, self.line = "", 0, 1
        self._stream, self._decode_next, self._part_line = stream, decode_next, ""

    def skip_to(self, pattern: re.Pattern[str]) -> bool:
        """False at the end of the file."""
        while not (found := pattern.search(self.text, self.start)):
            self.move_to(max(self.start, len(self.text) - _LONGEST_MATCH))
            if not self.read_more():
                return False
        self.move_to(found.start())
        return True

    def move_to(self, offset: int) -> None:
        self.line += self.text.count("\n", self.start, offset)
        self.start = offset

    def read_more(self) -> bool:
        """At least double the text, so that a long document is not parsed many times. False at the end of the file."""
        unused, added = self.text[self.start :], self._part_line
        while data := self._stream.read(max(CHUNK_BYTES, len(unused), len(added))):
            try:
                added += self._decode_next(data)
            except UnicodeDecodeError:
                raise RecordingError(f"it is neither protobuf nor valid UTF-8. Save JSON as UTF-8. {FORMATS}") from None
            check_part_size(len(unused) + max(0, len(added) - len(data)), f"line {self.line}")
            if "\n" in added:
                break
        cut = added.rfind("\n") + 1 if data else len(added)
        self.text, self.start, self._part_line = unused + added[:cut], 0, added[cut:]
        if self.text.count("{") + self.text.count("[") > MAX_JSON_BRACKETS:
            raise TooLargeError(f"line {self.line}: it is past the limit of {MAX_JSON_BRACKETS:,} objects and lists")
        return cut > 0

    def is_torn(self, error: RecordingError) -> bool:
        """Whether the document is a last one that its writer did not get to finish."""
        return isinstance(error, CutShortError) or "\n" not in self.text[self.start :]
