"""What hooks remember between calls, where the framework has no place for it."""

import weakref
from typing import Generic, TypeVar

from .._core.decision import Decision
from .._system.latest import Latest

_T = TypeVar("_T")


class ByLoop:
    """What has been done in each loop. Kept outside the hooks, so that a hook added twice still acts once."""

    def __init__(self) -> None:
        self._done: Latest[str | None, set[object]] = Latest()

    def has(self, decision: Decision, thing: object) -> bool:
        return thing in self._done.get(decision.loop_id or decision.trace_id, ())

    def add(self, decision: Decision, thing: object) -> bool:
        """True the first time."""
        is_new = not self.has(decision, thing)
        self._done.setdefault(decision.loop_id or decision.trace_id, set()).add(thing)
        return is_new

    def forget(self, decision: Decision) -> None:
        self._done.pop(decision.loop_id or decision.trace_id, None)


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
