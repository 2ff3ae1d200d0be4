"""How the readers refuse input."""

from __future__ import annotations

from ..._core.checks import InputError

FORMATS = (
    "The formats are OTLP JSON, JSON Lines and protobuf, the downloads of Jaeger, Tempo and Langfuse, "
    "the output of Python's ConsoleSpanExporter, and the transcripts of Claude Code, Codex and Gemini CLI"
)
MAX_PART_BYTES = 256 << 20
"""Of one JSON document or protobuf message, which is parsed whole. A file can have any number."""
# Protobuf's parser gives up at 100 nested messages, and one level of a value takes up to three.
MAX_VALUE_DEPTH = 30
TOO_DEEP = f"it is nested too deeply: the limit for an attribute's value is {MAX_VALUE_DEPTH} levels"


class RecordingError(InputError, ValueError):
    """Bytes that cannot be read as spans. The message has the position and the cause; the caller adds the source."""

    def at(self, position: str) -> RecordingError:
        """The same error, placed in something larger."""
        return type(self)(f"{position}: {self}")


class TooLargeError(RecordingError):
    """The input is past a size limit."""


def check_part_size(size: int, position: str) -> None:
    if size > MAX_PART_BYTES:
        raise TooLargeError(
            f"{position}: one document or message is larger than the limit of {MAX_PART_BYTES >> 20} MiB. "
            "Export fewer traces at a time, or use JSON Lines, which may be of any size"
        )
