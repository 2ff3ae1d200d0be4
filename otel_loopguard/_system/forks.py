"""A forked child has none of its parent's threads, so what relies on one must start afresh."""

import os
import weakref
from typing import Protocol


class Forkable(Protocol):
    def after_fork(self) -> None: ...


_told: weakref.WeakSet[Forkable] = weakref.WeakSet()
tell_of_forks = _told.add


def _tell_all() -> None:
    for each in list(_told):
        each.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_tell_all)
