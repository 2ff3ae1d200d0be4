"""What hooks remember between calls, where the framework has no place for it."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from typing import Generic, TypeVar

from .._core.decision import Decision

_MAX_LOOPS = 10_000

_T = TypeVar("_T")


class ByLoop:
    """What has been done in each loop. Kept outside the hooks, so that a hook added twice still acts once."""

    # No lock: each call on the table is atomic, and a lock could be inherited by a fork while it is held.
    def __init__(self) -> None:
        self._done: OrderedDict[str | None, set[object]] = OrderedDict()

    def has(self, decision: Decision, thing: object) -> bool:
        return thing in self._done.get(_loop_of(decision), ())

    def add(self, decision: Decision, thing: object) -> bool:
        """True the first time."""
        done = self._done.setdefault(_loop_of(decision), set())
        if len(self._done) > _MAX_LOOPS:
            self._done.popitem(last=False)
        is_new = thing not in done
        done.add(thing)
        return is_new

    def forget(self, decision: Decision) -> None:
        self._done.pop(_loop_of(decision), None)


class ByObject(Generic[_T]):
    """A value for each object, for as long as it lives. Few frameworks' objects can be keys of a weak dictionary."""

    def __init__(self) -> None:
        self._values: dict[int, _T | None] = {}

    def get(self, subject: object) -> _T | None:
        return self._values.get(id(subject))

    def set(self, subject: object, value: _T | None) -> None:
        key = id(subject)
        if key not in self._values:
            if value is None or subject is None:
                return
            weakref.finalize(subject, self._values.pop, key, None)
        self._values[key] = value


def _loop_of(decision: Decision) -> str | None:
    return decision.loop_id or decision.trace_id
