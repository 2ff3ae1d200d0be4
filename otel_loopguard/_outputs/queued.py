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
_IDLE_SECONDS = 1.0


class QueuedOutput(ABC, Generic[_Item]):
    """Its thread ends when it is idle, since a program may make a guard for each request."""

    def __init__(self, name: str, report_problem: ReportProblem, *, batch_size: int) -> None:
        self._name, self._report_problem, self._batch_size = name, report_problem, batch_size
        self._start_afresh()
        tell_of_forks(self)

    @abstractmethod
    def finish(self) -> None:
        """Wait a few seconds at most for what is queued, because the process is ending."""

    @abstractmethod
    def _work(self, items: list[_Item]) -> None:
        """Called on the output's own thread, and with no items when that is idle."""

    def _needs_thread(self) -> bool:
        """Whether an idle thread must stay."""
        return False

    def after_fork(self) -> None:
        """What is queued is the parent's to deal with."""
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._queue: SimpleQueue[_Item | threading.Event] = SimpleQueue()
        self._is_running = threading.Lock()  # never waited for

    def _start_thread(self) -> bool:
        """Unless it runs. Returns whether there is one."""
        if self._is_running.acquire(blocking=False):
            finish_at_exit(self)
            try:
                threading.Thread(target=self._run, name=f"loopguard-{self._name}", daemon=True).start()
            except RuntimeError:  # the interpreter is exiting, or is out of threads
                self._is_running.release()
                return False
        return True

    def _wait(self, seconds: float) -> bool:
        """Whether all that was queued has been dealt with."""
        is_idle = self._queue.empty() and not self._is_running.locked()
        if is_idle or seconds <= 0:
            return is_idle
        deadline = time.monotonic() + seconds
        self._queue.put(reached := threading.Event())
        while not (self._start_thread() or reached.is_set()) and time.monotonic() < deadline:
            self._work_off_batch()
        return reached.wait(deadline - time.monotonic())

    def _report(self, message: str) -> None:
        with contextlib.suppress(Exception):  # a host's log handler must not end the thread
            self._report_problem(self._name, message)

    def _run(self) -> None:
        try:
            while (count := self._work_off_batch()) or self._needs_thread():
                if count < self._batch_size:
                    time.sleep(_PAUSE_SECONDS)  # lets a busy host's events gather into one batch
        finally:
            self._is_running.release()
        if not self._queue.empty():
            self._start_thread()

    def _work_off_batch(self) -> int:
        """Returns its size."""
        taken = []
        with contextlib.suppress(Empty):
            taken.append(self._queue.get(timeout=_IDLE_SECONDS))
            while len(taken) < self._batch_size:
                taken.append(self._queue.get_nowait())
        try:
            self._work([each for each in taken if not isinstance(each, threading.Event)])
        except Exception as error:
            self._report(f"A fault in the {self._name} was contained: {type(error).__name__}.")
        for each in taken:
            if isinstance(each, threading.Event):
                each.set()
        return len(taken)
