"""How the readers refuse input."""

from __future__ import annotations


class RecordingError(ValueError):
    """Bytes that cannot be read as spans. The message has the position and the cause; the caller adds the source."""

    def at(self, position: str) -> RecordingError:
        """The same error, placed in something larger."""
        return type(self)(f"{position}: {self}")


class TooLargeError(RecordingError):
    """The input is past a size limit."""
