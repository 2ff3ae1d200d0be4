"""What one open page is sent: everything at first, and then what has changed."""

import time

from .._journal.format import JournalError, to_timestamp
from .._journal.loop_views import View
from .panels import Address, Panels

_MAX_EVENTS = 200
_READING_SECONDS = 0.5
# A process can die without a word, so statuses are looked at again even when nothing was written.
_RECHECK_SECONDS = 2.0
# However large and busy the journal, a page that asks for nothing new takes a fifth of a core at most.
_REST_FOR_WORK = 4


class Updates:
    def __init__(self, panels: Panels) -> None:
        self.address = Address()
        """What the page wants to show."""
        self.is_behind = False
        self._panels, self._journal = panels, panels.journal
        self._generation: int | None = None
        self._revision = self._last_event = 0
        self._rested_at = self._recheck_at = 0.0
        self._sent_parts: View = {}
        self._sent_loops: dict[str, object] = {}

    def next(self) -> View:
        """Empty when nothing has changed. It may read a file, so call it off the event loop."""
        problem = None
        try:
            progress = self._journal.refresh(_READING_SECONDS)
        except JournalError as error:
            progress, problem = 1.0, str(error)
        self.is_behind = progress < 1
        if not self._is_due():
            return {}
        started = time.monotonic()
        message = self._changes(progress, problem)
        ended = time.monotonic()
        self._rested_at, self._recheck_at = ended + _REST_FOR_WORK * (ended - started), ended + _RECHECK_SECONDS
        return message and message | {"now": to_timestamp(time.time())}

    def _is_due(self) -> bool:
        if self._sent_parts.get("answered") != self.address._asdict():
            return True
        now = time.monotonic()
        is_changed = (self._generation, self._revision) != (self._journal.generation, self._journal.revision)
        return now >= self._rested_at and (is_changed or now >= self._recheck_at)

    def _changes(self, progress: float, problem: str | None) -> View:
        journal, message = self._journal, dict[str, object]()
        if self._generation != journal.generation:
            self._generation, self._last_event = journal.generation, 0
            self._sent_parts, self._sent_loops = {}, {}
            message["reset"] = True
        self._revision = journal.revision
        rows, paging = self._panels.page_of_loops(self.address)
        versions: dict[str, object] = {row["loopId"]: (row["revision"], row["status"]) for row in rows}
        if changed := [row for row in rows if self._sent_loops.get(row["loopId"]) != versions[row["loopId"]]]:
            message["loops"] = changed
        if events := journal.events(_MAX_EVENTS, after=self._last_event):
            message["events"], self._last_event = events, events[-1]["position"]
        parts = {
            "answered": self.address._asdict(),
            "order": list(versions),
            "paging": paging,
            "counts": self._panels.counts(self.address) if self.address.search else None,
            "totals": journal.totals(),
            "source": self._panels.source(progress, problem),
            "graph": self._panels.graph(),
            "detail": self._panels.detail(self.address),
            "report": self._panels.report(self.address.since) if self.address.view == "overview" else None,
        }
        message |= {key: part for key, part in parts.items() if self._sent_parts.get(key, ...) != part}
        self._sent_parts, self._sent_loops = parts, versions
        return message
