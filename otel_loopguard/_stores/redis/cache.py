"""The logs that a process holds. One that is dropped here is read again when it is next needed."""

from __future__ import annotations

from collections import OrderedDict
from time import monotonic

from .entries import Key
from .replica import Replica

MAX_ENTRIES = 100_000
_WEIGHT_OF_A_LOG = 8
_EVICTION_SCAN = 32


class ReplicaCache(OrderedDict[Key, Replica]):
    """Least recently used first. The syncer's lock guards it."""

    _weight = 0

    def use(self, key: Key, expiry_seconds: float) -> Replica:
        replica = self.get(key)
        if replica is None:
            replica = self[key] = Replica(key, expiry_seconds)
            self.weigh(replica)
        else:
            self.move_to_end(key)
            replica.used_at = monotonic()
        return replica

    def weigh(self, replica: Replica) -> None:
        if self.get(replica.key) is replica:
            weight = _WEIGHT_OF_A_LOG + replica.size
            self._weight += weight - replica.weight
            replica.weight = weight

    def make_room(self) -> list[Key]:
        """Returns the keys that it dropped."""
        dropped = []
        for _ in range(min(_EVICTION_SCAN, len(self))):
            oldest = next(iter(self.values()))
            is_stale = monotonic() - oldest.used_at > oldest.expiry_seconds and not oldest.loops
            if self._weight <= MAX_ENTRIES and not is_stale:
                break
            if oldest.is_needed:
                self.move_to_end(oldest.key)
            else:
                self._weight -= self.pop(oldest.key).weight
                dropped.append(oldest.key)
        return dropped
