"""What a request is about."""

from __future__ import annotations

from typing import NamedTuple

from ..._loops.reference import Key


class UnreachableError(Exception):
    """Redis did not take a command. The message says why."""


class Target(NamedTuple):
    trace_id: int = 0
    loop_id: str | None = None
    """A `loopguard.id`, or the id of a trace's loop. It goes before the trace's id."""

    @property
    def key(self) -> Key:
        return self.loop_id or self.trace_id

    @property
    def ids(self) -> tuple[int | None, str | None]:
        """As `Control` takes them."""
        return (None, self.loop_id) if self.loop_id else (self.trace_id, None)
