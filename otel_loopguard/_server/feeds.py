"""Where the dashboard's loops come from: a journal file, or a guard in this process."""

from __future__ import annotations

from pathlib import Path

from .._core.loops.events import Event
from .._journal.journal import Journal
from .._journal.processes import this_process
from .._outputs.journal_lines import fields_of

_MAX_HELD_MB = 32


class Feed:
    """With a path it follows that file, which need not exist yet. Without one, give `listen` a guard's events."""

    def __init__(self, path: Path | None = None, *, takes_spans: bool = True) -> None:
        self.journal = Journal(path, missing_ok=True) if path else Journal.temporary(_MAX_HELD_MB)
        self.takes_spans = takes_spans
        self._process = this_process()

    def listen(self, event: Event) -> None:
        if self.journal.path is None and (fields := fields_of(event)):
            self.journal.append(fields | {"process": self._process})
