"""Takes batches of spans in any order, and keeps each verdict that of `loopguard replay` on the spans so far."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from time import time_ns
from typing import TYPE_CHECKING, Any

from ... import _names as names
from ..._engine.decision import Decision
from ..._engine.policy import Policy
from ..._loops.events import BlindSpotFound, Publish
from ..._loops.reference import Key
from ..._recordings.errors import TooLargeError
from ..._recordings.ordering import with_times
from ..._recordings.span import RecordedSpan
from ..._sources.values import to_label
from .eviction import Bounds, EvictionQueues, Standing
from .group import MAX_KEPT_BYTES, MAX_KEPT_SPANS, TraceGroup

if TYPE_CHECKING:
    from .sharing import Sharing

_CANNOT_CORRECT = (
    "A loop's span came after the spans inside it were let go, so its verdict could not be corrected: their work "
    f"stays with the loop around it. The trace, or its loopguard.id, has over {MAX_KEPT_SPANS:,} spans or "
    f"{MAX_KEPT_BYTES >> 20} MiB, or --max-memory-mb was reached."
)
_EVICTED = (
    "A loop that had not ended was forgotten to make room, so if it goes on, its budget starts again. "
    "Raise --max-loops or --max-memory-mb."
)


class SpanIngester:
    """Thread-safe. A question waits only for a change to its own group."""

    def __init__(self, policy: Policy, publish: Publish, bounds: Bounds, sharing: Sharing | None = None) -> None:
        self.policy = policy
        self._publish, self._sharing = publish, sharing
        self._groups: dict[Key, TraceGroup] = {}
        self._queues = EvictionQueues(bounds)
        self._writing = threading.Lock()

    def take(self, spans: Iterable[RecordedSpan]) -> tuple[int, str]:
        """Returns how many spans were rejected, and why. Verdicts are current afterwards, in Redis too."""
        traces: dict[int, list[RecordedSpan]] = {}
        for span in spans:
            if not span.is_decision:
                traces.setdefault(span.trace_id, []).append(span)
        rejected, cause, changed = 0, "", list[Key]()
        for trace_id, each in traces.items():
            with self._writing:
                try:
                    changed += self._take_trace(trace_id, with_times(each, time_ns()))
                except TooLargeError as error:
                    rejected, cause = rejected + len(each), str(error)
                self._make_room()
        if self._sharing and changed:
            self._sharing.send(changed)
        return rejected, cause

    def decision(self, key: Key) -> dict[str, Any]:
        """For a trace id or a `loopguard.id`."""
        own, is_joined = Decision(), False
        if self._sharing:
            self._sharing.read(key)
        if group := self._groups.get(key):
            with group.lock:
                self._follow_commands(group, [key])
                own = group.decision(key)
                is_joined = own.loop_id in group.loop_ids
        return self._sharing.decision(key, own, is_joined=is_joined) if self._sharing else own.to_dict()

    def _take_trace(self, trace_id: int, spans: list[RecordedSpan]) -> list[Key]:
        """Returns the keys whose loops may have changed."""
        loop_ids = [loop_id for span in spans if (loop_id := to_label(span.values.get(names.ID)))]
        groups = dict.fromkeys(self._groups[key] for key in (trace_id, *loop_ids) if key in self._groups)
        group = max(groups, key=lambda each: len(each.keys), default=None) or TraceGroup(self.policy)
        with group.lock:
            keys = {*group.keys, *(key for other in groups for key in other.keys)}
            if group.has_work:
                self._follow_commands(group, keys & {trace_id, *loop_ids})
            events = group.add(trace_id, spans, [other for other in groups if other is not group])
            group.loop_ids |= dict.fromkeys(loop_ids)
            for other in groups:
                self._queues.remove(other)
            self._index(group, keys)
            self._queues.use(group, _standing(group, trace_id))
            self._publish(events)
            if trace_id in group.traces and group.traces[trace_id].has_lost_children:
                self._warn("not_corrected", _CANNOT_CORRECT)
            if self._sharing and group.has_work:
                while group.published.joined_again:
                    self._sharing.listen(group.published.joined_again.pop(0))
                own = group.decision(trace_id)
                self._sharing.write_answer(trace_id, own, is_joined=own.loop_id in group.loop_ids)
        return [trace_id, *loop_ids] if group.has_work else []

    def _follow_commands(self, group: TraceGroup, keys: Iterable[Key]) -> None:
        """Those that an operator has given through Redis."""
        if self._sharing:
            for name, command in (each for key in keys for each in self._sharing.commands(key)):
                self._publish(group.command(command, name))

    def _make_room(self) -> None:
        for group in self._queues.expired():
            self._drop(group)
        for group in self._queues.too_large():
            with group.lock:
                keys = group.keys
                self._publish(group.let_go())
                self._index(group, keys)
            self._queues.measure(group)
        for group in self._queues.surplus():
            if group.is_running():
                self._warn("evicted", _EVICTED)
            self._drop(group)

    def _index(self, group: TraceGroup, former_keys: Iterable[Key]) -> None:
        current = dict.fromkeys(group.keys, group)
        self._groups |= current
        for key in former_keys:
            if key not in current:
                self._groups.pop(key, None)

    def _drop(self, group: TraceGroup) -> None:
        self._queues.remove(group)
        with group.lock:
            for key in group.keys:
                del self._groups[key]
            self._publish(group.abandon())

    def _warn(self, code: str, message: str) -> None:
        self._publish([BlindSpotFound(None, time_ns(), code, message)])


def _standing(group: TraceGroup, trace_id: int) -> Standing:
    if not group.has_work:
        return "plain"
    if not group.is_running():
        return "finished"
    return "stopped" if group.decision(trace_id).should_stop else "running"
