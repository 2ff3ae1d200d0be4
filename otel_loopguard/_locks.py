"""Mutual exclusion that a span hook can use.

A finaliser or a signal handler can end a span on any thread at any moment, even while that thread holds a lock. So
no hook may depend on getting one.
"""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

_Result = TypeVar("_Result")
_MAX_WAIT_SECONDS = 0.1
_forks = 0


class Serialiser:
    """Runs work one piece at a time. Work that cannot have its turn soon is left for the thread that has it."""

    __slots__ = ("_forks", "_holder", "_left", "_lock")

    def __init__(self) -> None:
        self._start_afresh()

    def run(self, work: Callable[[], _Result], then: Callable[[_Result], object] | None = None) -> None:
        """`then` is given the result, after the lock is released."""
        if self._forks != _forks:
            self._start_afresh()  # the thread that held the lock does not exist in a forked child
        if self._holder != threading.get_ident() and self._lock.acquire(timeout=_MAX_WAIT_SECONDS):
            self._work_and_release((work, then))
        else:
            self._left.append((work, then))
        while self._left and self._lock.acquire(blocking=False):
            self._work_and_release(None)

    def _work_and_release(self, own: _Job | None) -> None:
        done = []
        try:
            self._holder = threading.get_ident()
            if own is not None:
                self._left.append(own)
            while self._left:
                work, then = self._left.popleft()
                done.append((then, work()))
        finally:
            self._holder = None
            self._lock.release()
        for then, result in done:
            if then is not None:
                then(result)

    def _start_afresh(self) -> None:
        self._lock, self._forks = threading.Lock(), _forks
        self._holder: int | None = None
        self._left: deque[_Job] = deque()


_Job = tuple[Callable[[], Any], Callable[[Any], object] | None]


def _count_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_count_fork)
