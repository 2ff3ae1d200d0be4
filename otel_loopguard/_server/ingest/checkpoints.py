"""Copies of a player, as it was before the span at some position."""

from __future__ import annotations

import io
import pickle
from collections import Counter, OrderedDict, defaultdict, deque
from enum import Enum
from functools import cache
from types import MethodType, NoneType
from typing import Any, Generic, TypeVar

from ..._locks import Serialiser
from ..._recordings.nodes import Position
from ..._recordings.player import Player
from ..._recordings.span import RecordedSpan

PlayerT = TypeVar("PlayerT", bound=Player)

_PLAIN = (dict, list, set, tuple, deque, OrderedDict, defaultdict, Counter, MethodType, int, float, bool, NoneType)


class Checkpoint(Generic[PlayerT]):
    """It copies what the guard changes, and shares the rest: spans, text, policies and all that is frozen."""

    def __init__(self, position: Position, played_to: Position, player: PlayerT) -> None:
        self.position, self.played_to = position, played_to
        buffer = io.BytesIO()
        pickler = _Pickler(buffer)
        pickler.dump(player)
        self._pickled, self._shared = buffer.getvalue(), pickler.shared

    def restore(self) -> PlayerT:
        player: PlayerT = _Unpickler(self._pickled, self._shared).load()
        return player


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.shared: list[object] = []

    def persistent_id(self, value: Any) -> int | None:
        if _is_copied(type(value)):  # type: ignore[arg-type]
            return None
        self.shared.append(value)
        return len(self.shared) - 1


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, shared: list[object]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._shared = shared

    def persistent_load(self, index: Any) -> object:
        return self._shared[index]


@cache
def _is_copied(kind: type) -> bool:
    is_frozen = getattr(getattr(kind, "__dataclass_params__", None), "frozen", False)
    if is_frozen or issubclass(kind, RecordedSpan | Serialiser | Enum):
        return False
    return kind in _PLAIN or kind.__module__.startswith("otel_loopguard.")
