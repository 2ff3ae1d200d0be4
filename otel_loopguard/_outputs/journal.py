"""Appends events to the journal, on a thread of its own."""

import contextlib
import os
import re
import time
import weakref
from pathlib import Path
from typing import Any

from .._core.checks import PolicyError, is_number, require
from .._core.loops.events import Event, LoopEnded, LoopStarted, ReportProblem
from .._core.loops.reference import Address
from .._journal.appending import append_lines
from .._journal.format import JournalError, header, to_line
from .._journal.processes import HEARTBEAT_SECONDS, this_process
from .._journal.trimming import trim_journal
from .journal_lines import Fields, fields_of
from .queued import QueuedOutput

MAX_QUEUED = 20_000
# Iterations and steps go first: a lost loop_end would leave its loop running for as long as the process lives.
_KEPT_FOR_VERDICTS = 2_000
_FREQUENT = ("iteration", "step", "totals")
_BATCH = 2_000
_CLOSE_SECONDS = 5.0
_TRIM_RETRY_SECONDS = 60.0
_MAX_MB_VARIABLE = "LOOPGUARD_JOURNAL_MAX_MB"


class JournalWriter(QueuedOutput[Fields]):
    """Any number of these, in any number of processes, can share a file.

    `max_mb` bounds the file's size. It defaults to `LOOPGUARD_JOURNAL_MAX_MB`, and then to no bound.

    Raises:
        PolicyError: The file cannot be written, or the size makes no sense.
    """

    def __init__(
        self, path: str | os.PathLike[str], report_problem: ReportProblem, max_mb: float | None = None
    ) -> None:
        self._max_bytes = _max_bytes(max_mb)
        self._path = writable_journal(path)
        self._caller = _caller()
        self._next_trim, self._next_heartbeat = 0.0, time.monotonic() + HEARTBEAT_SECONDS
        super().__init__("journal", report_problem, batch_size=_BATCH)
        self._is_closed = False
        _open_paths[self] = self._path

    def listen(self, event: Event) -> None:
        if self._is_closed or (fields := fields_of(event)) is None:
            return
        if type(event) is LoopStarted:
            self._open_loops.add(event.loop.address)
            fields |= {} if fields["parentSpanId"] else self._caller
        elif type(event) is LoopEnded:
            self._open_loops.discard(event.loop.address)
        if self._queue.qsize() < MAX_QUEUED - _KEPT_FOR_VERDICTS * (fields["event"] in _FREQUENT):
            self._queue.put(fields)
        else:
            self._overflowed += 1
        self._start_thread()

    def flush(self, timeout_seconds: float) -> bool:
        """False if time ran out, or if the file cannot be written."""
        return self._is_closed or (self._wait(timeout_seconds) and not self._unrecorded_drops)

    def finish(self) -> None:
        self._wait(_CLOSE_SECONDS)

    def close(self) -> None:
        if _open_paths.pop(self, None):
            self._is_closed = True
            self.finish()
            self._needs_thread()  # another writer may have to take over the heartbeat
            if lost := self._all_drops + self._overflowed + max(0, self._queue.qsize() - 1):
                self._report(f"In all, {lost} events did not reach the journal {self._path}.")

    def _needs_thread(self) -> bool:
        """A heartbeat speaks for the whole process, so only a file's oldest writer with open loops stays for it."""
        writers = filter(None, (reference() for reference in _open_paths.keyrefs()))
        oldest = next((each for each in writers if each._path == self._path and each._open_loops), None)
        if oldest is not None:
            oldest._start_thread()
        return oldest is self or (self._unrecorded_drops > 0 and not self._is_closed)

    def _start_afresh(self) -> None:
        super()._start_afresh()
        self._open_loops: set[Address] = set()
        self._overflowed = self._unrecorded_drops = self._all_drops = 0

    def _work(self, items: list[Fields]) -> None:
        if time.monotonic() >= self._next_heartbeat:
            self._next_heartbeat = time.monotonic() + HEARTBEAT_SECONDS
            if self._open_loops and not self._is_closed:
                items.append(header("heartbeat", time.time_ns()))
        if overflowed := self._overflowed:
            self._overflowed -= overflowed
            self._drop(overflowed, "its queue is full. Put it on a faster disk")
        if items or self._unrecorded_drops:
            self._write(items)
            self._trim()

    def _write(self, batch: list[Fields]) -> None:
        lines, writer = [], {"process": this_process()}
        for fields in batch:
            try:
                lines.append(to_line(fields | writer))
            except (TypeError, ValueError):
                self._drop(1, "one cannot be put as JSON")
        if drops := self._unrecorded_drops:
            lines.insert(0, to_line(header("dropped", time.time_ns()) | {"count": drops} | writer))
        written, error = append_lines(self._path, lines)
        if written:
            self._unrecorded_drops = 0
        if error and (lost := len(lines) - max(written, bool(drops))):
            self._drop(lost, f"it cannot be written ({error.strerror}). It goes on when that is cured")

    def _trim(self) -> None:
        if self._max_bytes is None or time.monotonic() < self._next_trim:
            return
        try:
            trim_journal(self._path, self._max_bytes)
        except FileNotFoundError:
            pass  # it has just been rotated
        except (OSError, JournalError) as error:
            self._next_trim = time.monotonic() + _TRIM_RETRY_SECONDS
            self._report(
                f"The journal {self._path} cannot be kept under its size ({getattr(error, 'strerror', error)}). "
                "That needs a folder where this user can write a copy of half of it, and lock it."
            )

    def _drop(self, count: int, cause: str) -> None:
        self._unrecorded_drops += count
        self._all_drops += count
        self._report(f"The journal {self._path} is dropping events, because {cause}.")


_open_paths: weakref.WeakKeyDictionary[JournalWriter, Path] = weakref.WeakKeyDictionary()
"""Of the writers that are not closed, oldest first."""


def newest_journal() -> Path | None:
    return next(reversed(list(_open_paths.values())), None)


def _caller() -> Fields:
    """The span that started this process. The SDK does not read `TRACEPARENT`, so our traces are not under it."""
    ids = re.match(r"\w\w-([0-9a-f]{32})-([0-9a-f]{16})-", os.environ.get("TRACEPARENT", ""))
    return {"parentTraceId": ids[1], "parentSpanId": ids[2]} if ids else {}


def _max_bytes(max_mb: Any) -> int | None:
    name = "journal_max_mb"
    if max_mb is None:
        if not (text := os.environ.get(_MAX_MB_VARIABLE, "").strip()):
            return None
        name, max_mb = _MAX_MB_VARIABLE, text
        with contextlib.suppress(ValueError):
            max_mb = float(text)
    require(is_number(max_mb, 0.01, 1e12), name, "a number of megabytes, of at least 0.01", max_mb)
    return int(max_mb * 1e6)


def writable_journal(path: str | os.PathLike[str]) -> Path:
    """The absolute path. The file is made if it is missing."""
    try:
        absolute = Path(path).expanduser().absolute()
        absolute.open("a+b", buffering=0).close()
    except (OSError, TypeError, ValueError, RuntimeError) as error:
        raise PolicyError(
            f"Cannot write the journal {path}: {getattr(error, 'strerror', None) or error}. "
            "Give journal= or LOOPGUARD_JOURNAL a file in a folder that exists and that this user can write to."
        ) from None
    return absolute
