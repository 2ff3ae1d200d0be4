"""What the outputs that do I/O share: a hook queues an item, and a thread of their own works the queue off."""

import contextlib
import threading
import time
from abc import ABC, abstractmethod
from queue import Empty, SimpleQueue
from typing import Generic, TypeVar

from .._core.loops.events import ReportProblem
from .._system.at_exit import finish_at_exit
from .._system.forks import tell_of_forks

_Item = TypeVar("_Item")
_PAUSE_SECONDS = 0.01


class QueuedOutput(ABC, Generic[_Item]):
    def __init__(
        self, name: str, report_problem: ReportProblem, *, batch_size: int, idle_seconds: float | None = None
    ) -> None:
        """After `idle_seconds` without an item, `_work` is given none."""
        self._name, self._report_problem = name, report_problem
        self._batch_size, self._idle_seconds = batch_size, idle_seconds
        self._start_afresh()
        tell_of_forks(self)

    @abstractmethod
    def finish(self) -> None:
        """Wait a few seconds at most for what is queued, because the process is ending."""

    @abstractmethod
    def _work(self, items: list[_Item]) -> None:
        """Called on the output's own thread."""

    def after_fork(self) -> None:
        """What is queued is the parent's to deal with."""
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._queue: SimpleQueue[_Item | threading.Event | None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._first_start = threading.Lock()

    def _start_thread(self) -> None:
        """Unless that has been done in this process."""
        if self._first_start.acquire(blocking=False):
            thread = threading.Thread(target=self._run, name=f"loopguard-{self._name}", daemon=True)
            thread.start()
            self._thread = thread
            finish_at_exit(self)

    def _end_thread(self, wait_seconds: float) -> None:
        thread, self._thread = self._thread, None
        if thread is not None:
            self._queue.put(None)
            thread.join(wait_seconds)

    def _wait(self, seconds: float) -> bool:
        """Whether all that was queued has been dealt with."""
        if self._thread is None or seconds <= 0:
            return self._thread is None
        self._queue.put(reached := threading.Event())
        return reached.wait(seconds)

    def _report(self, message: str) -> None:
        with contextlib.suppress(Exception):  # a host's log handler must not end the thread
            self._report_problem(self._name, message)

    def _run(self) -> None:
        while True:
            taken = self._take()
            try:
                self._work([each for each in taken if each is not None and not isinstance(each, threading.Event)])
            except Exception as error:
                self._report(f"A fault in the {self._name} was contained: {type(error).__name__}.")
            for each in taken:
                if isinstance(each, threading.Event):
                    each.set()
            if None in taken:
                return
            if len(taken) < self._batch_size:
                time.sleep(_PAUSE_SECONDS)  # lets a busy host's events gather into one batch

    def _take(self) -> list[_Item | threading.Event | None]:
        taken = []
        with contextlib.suppress(Empty):
            taken.append(self._queue.get(timeout=self._idle_seconds))
            while len(taken) < self._batch_size:
                taken.append(self._queue.get_nowait())
        return taken
