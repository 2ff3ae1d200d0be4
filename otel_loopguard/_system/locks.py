"""Mutual exclusion that a span hook can use.

A finaliser or a signal handler can end a span on any thread at any moment, even while that thread holds a lock. So
no hook may depend on getting one.
"""

import gc
import os
from collections import deque
from collections.abc import Callable
from threading import Lock, get_ident
from typing import Any, TypeVar

_Result = TypeVar("_Result")
_MAX_WAIT_SECONDS = 0.1
_PATIENT_SECONDS = 5.0
_NO_WORK: tuple[Callable[[], Any], None] = (lambda: None, None)
_forks = 0
_collecting_thread: int | None = None


class Serialiser:
    """Runs work one piece at a time. Work that cannot have its turn soon is left for the thread that has it."""

    __slots__ = ("_forks", "_holder", "_left", "_lock")

    def __init__(self) -> None:
        self._lock, self._forks = Lock(), _forks
        self._holder: int | None = None
        self._left: deque[tuple[Callable[[], Any], Callable[[Any], object] | None]] = deque()

    def run(self, work: Callable[[], _Result], then: Callable[[_Result], object] | None = None) -> None:
        """`then` is given the result, after the lock is released."""
        if self._forks != _forks:
            self._renew()
        left, lock, thread = self._left, self._lock, get_ident()
        # Waiting reads the clock, so it is tried without first.
        has_turn = (
            not left and self._holder != thread and (lock.acquire(False) or lock.acquire(True, _MAX_WAIT_SECONDS))
        )
        if not has_turn:
            left.append((work, then))
        while has_turn or (left and lock.acquire(False)):
            try:
                self._holder = thread
                if not has_turn:
                    work, then = left.popleft() if left else _NO_WORK
                result = work()
            finally:
                self._holder, has_turn = None, False
                lock.release()
            if then is not None:
                then(result)

    def __enter__(self) -> None:
        """For a thread that may wait for its turn, as no span hook may."""
        if self._forks != _forks:
            self._renew()
        if self._holder == get_ident() or not (self._lock.acquire(False) or self._lock.acquire(True, _PATIENT_SECONDS)):
            raise TimeoutError("a loop or a quota stayed locked")
        self._holder = get_ident()

    def __exit__(self, *error: object) -> None:
        self._holder = None
        self._lock.release()
        if self._left:
            self.run(*_NO_WORK)

    def _renew(self) -> None:
        """The thread that held the lock does not exist in a forked child."""
        self._lock, self._forks, self._holder = Lock(), _forks, None


def is_in_finaliser() -> bool:
    """Whether the garbage collector has interrupted this thread, which may hold any of the SDK's locks."""
    return _collecting_thread == get_ident()


def _note_collection(phase: str, _: object) -> None:
    global _collecting_thread
    _collecting_thread = get_ident() if phase == "start" else None


def _count_fork() -> None:
    global _forks
    _forks += 1


gc.callbacks.append(_note_collection)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_count_fork)
