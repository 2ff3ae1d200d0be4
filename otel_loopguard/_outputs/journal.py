"""Appends events to the journal, on a thread of its own."""

from __future__ import annotations

import contextlib
import os
import re
import threading
import time
import weakref
from pathlib import Path
from queue import Empty, SimpleQueue

from .._core.checks import PolicyError, checked, number
from .._core.loops.events import Event, LoopEnded, LoopStarted, ReportProblem
from .._core.loops.reference import Address
from .._journal.appending import OPEN_FLAGS, append_lines
from .._journal.format import JournalError, header, to_line
from .._journal.processes import HEARTBEAT_SECONDS, this_process
from .._journal.trimming import trim_journal
from .._system.at_exit import finish_at_exit
from .._system.locks import Serialiser
from .journal_lines import Fields, fields_of

MAX_QUEUED = 20_000
# Iterations and steps go first: a lost loop_end would leave its loop running for as long as the process lives.
_KEPT_FOR_VERDICTS = 2_000
_FREQUENT = ("iteration", "step", "totals")
_BATCH = 2_000
_PAUSE_SECONDS = 0.01
_CLOSE_SECONDS = 5.0
_TRIM_RETRY_SECONDS = 60.0
_MAX_MB_VARIABLE = "LOOPGUARD_JOURNAL_MAX_MB"
_check_max_mb = number("a number of megabytes, of at least 0.01", least=0.01, most=1e12)


class JournalWriter:
    """An `Output`. Any number of these, in any number of processes, can share a file.

    `max_mb` bounds the file's size. It defaults to `LOOPGUARD_JOURNAL_MAX_MB`, and then to no bound.

    Raises:
        PolicyError: The file cannot be written, or the size makes no sense.
    """

    def __init__(
        self, path: str | os.PathLike[str], report_problem: ReportProblem, max_mb: float | None = None
    ) -> None:
        self._max_bytes = _max_bytes(max_mb)
        self._made = time.monotonic_ns()
        self._next_trim = 0.0
        self._path = writable_journal(path)
        self._report_problem = report_problem
        self._is_closed = False
        self._caller = _caller()
        self._start_afresh()
        self._start_thread()
        _writers.add(self)

    def listen(self, event: Event) -> None:
        fields = fields_of(event)
        if fields is None or self._is_closed:
            return
        if self._thread is None:
            self._start_thread()
        if type(event) is LoopStarted:
            self._open_loops.add(event.loop.address)
            fields |= {} if "parentSpanId" in fields else self._caller
        elif type(event) is LoopEnded:
            self._open_loops.discard(event.loop.address)
        queued = self._queue.qsize()
        if queued < MAX_QUEUED - _KEPT_FOR_VERDICTS or (queued < MAX_QUEUED and fields["event"] not in _FREQUENT):
            self._queue.put(fields)
        else:
            self._overflow.run(self._count_overflow)

    def flush(self, timeout_seconds: float) -> bool:
        """False if time ran out, or if the file cannot be written."""
        if self._thread is None or self._is_closed:
            return True
        reached = threading.Event()
        self._queue.put(reached)
        return reached.wait(timeout_seconds) and not self._unrecorded_drops

    def finish(self) -> None:
        self.flush(_CLOSE_SECONDS)

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        _writers.discard(self)
        if self._thread is not None:
            self._queue.put(None)
            self._thread.join(_CLOSE_SECONDS)
        if lost := self._all_drops + self._overflowed - self._overflow_reported + max(0, self._queue.qsize() - 1):
            self._report_problem("journal", f"In all, {lost} events did not reach the journal {self._path}.")

    def _start_afresh(self) -> None:
        """Also in a forked child, where what is queued is the parent's to write."""
        self._queue: SimpleQueue[Fields | threading.Event | None] = SimpleQueue()
        self._open_loops: set[Address] = set()
        self._thread: threading.Thread | None = None
        self._first_start = threading.Lock()
        self._overflow = Serialiser()
        self._overflowed = self._overflow_reported = self._unrecorded_drops = self._all_drops = 0

    def _count_overflow(self) -> None:
        self._overflowed += 1

    def _start_thread(self) -> None:
        if not self._first_start.acquire(blocking=False):
            return
        thread = threading.Thread(target=self._run, name="loopguard-journal", daemon=True)
        thread.start()
        self._thread = thread
        finish_at_exit(self)

    def _run(self) -> None:
        process, next_heartbeat = this_process(), time.monotonic() + HEARTBEAT_SECONDS
        while True:
            items = self._take(max(0.0, next_heartbeat - time.monotonic()))
            batch = [item for item in items if isinstance(item, dict)]
            if time.monotonic() >= next_heartbeat:
                next_heartbeat = time.monotonic() + HEARTBEAT_SECONDS
                if self._open_loops:
                    batch.append(header("heartbeat", time.time_ns()))
            self._write(batch, process)
            for item in items:
                if isinstance(item, threading.Event):
                    item.set()
            if None in items:
                return
            if len(items) < _BATCH:
                time.sleep(_PAUSE_SECONDS)  # lets a busy host's events gather into one write

    def _take(self, timeout_seconds: float) -> list[Fields | threading.Event | None]:
        items = []
        with contextlib.suppress(Empty):
            items.append(self._queue.get(timeout=timeout_seconds))
            while len(items) < _BATCH:
                items.append(self._queue.get_nowait())
        return items

    def _write(self, batch: list[Fields], process: str) -> None:
        if overflow := self._overflowed - self._overflow_reported:
            self._overflow_reported += overflow
            self._drop(overflow, "its queue is full. Put it on a faster disk")
        lines = []
        for fields in batch:
            try:
                lines.append(to_line(fields | {"process": process}))
            except (TypeError, ValueError):
                self._drop(1, "one cannot be put as JSON")
        if drops := self._unrecorded_drops:
            lines.insert(0, to_line(header("dropped", time.time_ns()) | {"count": drops, "process": process}))
        if not lines:
            return
        written, error = append_lines(self._path, lines)
        if written:
            self._unrecorded_drops = 0
        if error and (lost := len(lines) - max(written, bool(drops))):
            self._drop(lost, f"it cannot be written ({error.strerror}). It goes on when that is cured")
        if self._max_bytes is not None and time.monotonic() >= self._next_trim:
            self._trim(self._max_bytes)

    def _trim(self, max_bytes: int) -> None:
        try:
            trim_journal(self._path, max_bytes)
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

    def _report(self, message: str) -> None:
        with contextlib.suppress(Exception):  # a host's log handler must not end this thread
            self._report_problem("journal", message)


def _caller() -> Fields:
    """The span that started this process. The SDK does not read `TRACEPARENT`, so our traces are not under it."""
    ids = re.match(r"\w\w-([0-9a-f]{32})-([0-9a-f]{16})-", os.environ.get("TRACEPARENT", ""))
    return {"parentTraceId": ids[1], "parentSpanId": ids[2]} if ids else {}


def _max_bytes(max_mb: object) -> int | None:
    name = "journal_max_mb"
    if max_mb is None:
        if not (text := os.environ.get(_MAX_MB_VARIABLE, "").strip()):
            return None
        name, max_mb = _MAX_MB_VARIABLE, text
        with contextlib.suppress(ValueError):
            max_mb = float(text)
    return int(checked(name, max_mb, _check_max_mb) * 1e6)


_writers: weakref.WeakSet[JournalWriter] = weakref.WeakSet()


def writable_journal(path: str | os.PathLike[str]) -> Path:
    """The absolute path. The file is made if it is missing."""
    try:
        absolute = Path(path).expanduser().absolute()
        os.close(os.open(absolute, OPEN_FLAGS, 0o666))
    except (OSError, TypeError, ValueError, RuntimeError) as error:
        raise PolicyError(
            f"Cannot write the journal {path}: {getattr(error, 'strerror', None) or error}. "
            "Give journal= or LOOPGUARD_JOURNAL a file in a folder that exists and that this user can write to."
        ) from None
    return absolute


def newest_journal() -> Path | None:
    """The file of the newest writer that is open."""
    writer = max(list(_writers), key=lambda writer: writer._made, default=None)
    return writer._path if writer else None


def _after_fork() -> None:
    for writer in list(_writers):
        writer._start_afresh()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
