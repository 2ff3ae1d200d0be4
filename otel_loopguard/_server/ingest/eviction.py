"""Which groups of traces are kept, within the bounds on their number, their size and their age."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from time import monotonic
from typing import Literal

from ..._stores.memory import DEFAULT_EXPIRY_SECONDS, DEFAULT_MAX_LOOPS, OPEN_EXPIRY_FACTOR
from .group import TraceGroup

Standing = Literal["plain", "finished", "running", "stopped"]
"""A plain group has no loop. A stopped one has a stop that its sender may not have heard yet."""

_WITH_LOOPS: tuple[Standing, ...] = ("finished", "running", "stopped")
_RESERVED_SHARE = 0.2


@dataclass(frozen=True, kw_only=True)
class Bounds:
    max_loops: int = DEFAULT_MAX_LOOPS
    max_bytes: int = 2**30
    expiry_seconds: float = DEFAULT_EXPIRY_SECONDS


class EvictionQueues:
    """A queue for each standing, from the least recently used group.

    Finished groups go first and stopped ones last, but each queue keeps a share, so that none can fill all the room.
    """

    def __init__(self, bounds: Bounds) -> None:
        self._bounds = bounds
        self._queues: dict[Standing, OrderedDict[TraceGroup, float]] = {"plain": OrderedDict()}
        self._queues |= {standing: OrderedDict() for standing in _WITH_LOOPS}
        self._holding_spans: OrderedDict[TraceGroup, None] = OrderedDict()
        self._sizes: dict[TraceGroup, int] = {}
        self._total_bytes = 0

    def use(self, group: TraceGroup, standing: Standing) -> None:
        self.remove(group)
        self._queues[standing][group] = monotonic()
        self.measure(group)

    def measure(self, group: TraceGroup) -> None:
        self._total_bytes += group.size_bytes - self._sizes.get(group, 0)
        self._sizes[group] = group.size_bytes
        self._holding_spans.pop(group, None)
        if group.holds_spans:
            self._holding_spans[group] = None

    def remove(self, group: TraceGroup) -> None:
        for queue in self._queues.values():
            queue.pop(group, None)
        self._holding_spans.pop(group, None)
        self._total_bytes -= self._sizes.pop(group, 0)

    def expired(self) -> Iterator[TraceGroup]:
        """Remove each before asking for the next. The same goes for `surplus`."""
        for standing, queue in self._queues.items():
            lifetime = self._bounds.expiry_seconds * (1 if standing in ("plain", "finished") else OPEN_EXPIRY_FACTOR)
            while queue and monotonic() - next(iter(queue.values())) > lifetime:
                yield next(iter(queue))
        plain = self._queues["plain"]
        while len(plain) > self._bounds.max_loops or (len(plain) > 1 and self._is_too_large()):
            yield next(iter(plain))

    def too_large(self) -> Iterator[TraceGroup]:
        """Spans go before verdicts. Have each let go of its spans, and measure it, before asking for the next."""
        while self._is_too_large() and self._holding_spans:
            yield next(iter(self._holding_spans))

    def surplus(self) -> Iterator[TraceGroup]:
        queues = [self._queues[standing] for standing in _WITH_LOOPS]
        reserved = max(1, self._bounds.max_loops * _RESERVED_SHARE)
        while sum(map(len, queues)) > (1 if self._is_too_large() else self._bounds.max_loops):
            crowded = next((queue for queue in queues if len(queue) > reserved), None)
            yield next(iter(crowded or min(filter(None, queues), key=lambda queue: next(iter(queue.values())))))

    def _is_too_large(self) -> bool:
        return self._total_bytes > self._bounds.max_bytes
