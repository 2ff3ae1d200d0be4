"""Lets work on a daemon thread finish when the process ends, whether or not a provider shuts us down."""

import atexit
import functools
import os
import sys
import weakref
from typing import Protocol


class Worker(Protocol):
    def finish(self) -> None:
        """Wait a few seconds at most for what is queued. It may be called more than once."""


_workers: weakref.WeakSet[Worker] = weakref.WeakSet()
_feeders: weakref.WeakSet[Worker] = weakref.WeakSet()


def finish_at_exit(worker: Worker, *, feeds_others: bool = False) -> None:
    """Call this in the process that starts the thread. One that gives work to the others finishes before them."""
    (_feeders if feeds_others else _workers).add(worker)
    _add_finalizer(os.getpid())


@functools.cache
def _add_finalizer(process: int) -> None:
    """A child of multiprocessing skips atexit, and runs only the finalizers that it added itself."""
    if multiprocessing_util := sys.modules.get("multiprocessing.util"):
        multiprocessing_util.Finalize(None, _finish_all, exitpriority=0)


@atexit.register
def _finish_all() -> None:
    for group in (_feeders, _workers):
        for worker in list(group):
            worker.finish()
