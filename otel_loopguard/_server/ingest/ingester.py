"""Takes batches of spans in any order, and keeps each verdict that of `loopguard replay` on the spans so far."""

from __future__ import annotations

import re
import threading
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from time import time_ns
from typing import TYPE_CHECKING, Any

from ... import _names as names
from ..._engine.decision import Decision
from ..._engine.policy import Policy
from ..._loops.events import BlindSpotFound, Event, Publish
from ..._loops.identity import Account
from ..._loops.quotas import QuotaLedger, charge_quotas
from ..._loops.reference import Key
from ..._recordings.conversations import join_by_conversation
from ..._recordings.errors import TooLargeError
from ..._recordings.ordering import with_times
from ..._recordings.otlp_logs import LogEvent
from ..._recordings.player import Player
from ..._recordings.span import RecordedSpan
from ..._sources.outcomes import EVALUATION_EVENT
from ..._sources.pricing import load_catalogue
from ..._sources.reading import IDENTITY_KEYS, read_identity
from ..._sources.values import to_loop_id
from .eviction import Bounds, EvictionQueues, Standing
from .group import MAX_KEPT_BYTES, MAX_KEPT_SPANS, TraceGroup
from .log_content import LogContent
from .targets import Target
from .timeline import Command

if TYPE_CHECKING:
    from .sharing import Sharing

_LOOP_ID = re.compile(r"(?:[0-9a-f]{16}){1,2}")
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

    def __init__(
        self, policy: Policy, publish: Publish, quotas: QuotaLedger, bounds: Bounds, sharing: Sharing | None = None
    ) -> None:
        self.policy = policy
        """For traces that begin from now on."""
        self.quotas, self.sharing = quotas, sharing
        self._publish = publish
        self._groups: dict[Key, TraceGroup] = {}
        self._queues = EvictionQueues(bounds)
        self._log_content = LogContent()
        self._writing = threading.Lock()
        load_catalogue()  # or else the first request would wait for it

    def take(self, spans: Iterable[RecordedSpan]) -> tuple[int, str]:
        """Returns how many spans were rejected, and why. Verdicts are current afterwards, in Redis too."""
        traces: dict[int, list[RecordedSpan]] = {}
        for span in spans:
            join_by_conversation(span)
            if not span.is_decision:
                traces.setdefault(span.trace_id, []).append(span)
        rejected, cause, changed = 0, "", list[Key | Account]()
        for trace_id, each in traces.items():
            with self._writing:
                try:
                    changed += self._take_trace(trace_id, with_times(each, time_ns()))
                except TooLargeError as error:
                    rejected, cause = rejected + len(each), str(error)
                self._make_room()
        if self.sharing and changed:
            self.sharing.send(changed)
            self._finish_charging(traces)
        return rejected, cause

    def take_logs(self, events: Sequence[LogEvent]) -> tuple[int, str]:
        """A span that came before its content is judged again."""
        fuller = {}
        with self._writing:
            for event in events:
                if event.name != EVALUATION_EVENT:
                    self._log_content.add(event)
                    group = self._groups.get(event.trace_id)
                    if group and (span := group.find_span(event.trace_id, event.span_id)):
                        fuller[span.trace_id, span.span_id] = span
        self.take(fuller.values())
        for event in events:
            if event.name == EVALUATION_EVENT and (group := self._groups.get(event.trace_id)):
                self.command(group, partial(_evaluate, event))
        return 0, ""

    def decision(self, target: Target, accounts: Sequence[Account] = ()) -> dict[str, Any]:
        """The balances of `accounts` are current afterwards."""
        (group, target), own, is_joined = self.resolve(target), Decision(), False
        is_inner = target.loop_id is not None and target.trace_id != 0
        key = target.trace_id or target.key
        if self.sharing:
            self.sharing.read([key, *accounts, *(group.accounts if group else ())])
        if group is not None:
            with group.lock:
                self._catch_up(group, [key])
                own = group.decision(target, self.quotas)
                is_joined = own.loop_id in group.links
        return self.sharing.decision(key, own, is_joined=is_joined) if self.sharing and not is_inner else own.to_dict()

    def command(self, group: TraceGroup, command: Command) -> None:
        with group.lock:
            self._tell(group, group.command(command, self.quotas))

    def resolve(self, target: Target) -> tuple[TraceGroup | None, Target]:
        """The group, and the target as it is played there. That has both ids only for a loop inside a trace."""
        trace_id, loop_id = target
        if loop_id is None or loop_id in self._groups or not _LOOP_ID.fullmatch(loop_id):
            return self._groups.get(target.key), Target(0, loop_id) if loop_id else target
        if len(loop_id) == 32 and (group := self._groups.get(int(loop_id, 16))):
            return group, Target(int(loop_id, 16))
        candidates = [self._groups.get(trace_id)] if trace_id else list(self._groups.values())
        for group in filter(None, candidates if len(loop_id) == 16 else ()):
            with group.lock:
                if loop := group.find_inner(loop_id):
                    return group, Target(loop.trace_id, None if loop.kind == "trace" else loop.id)
        return None, Target(0, loop_id)

    def group_for(self, key: Key) -> TraceGroup:
        """For a trace or a loop of which no span has come yet."""
        with self._writing:
            if key not in self._groups:
                self._make_room()
                self._groups[key] = TraceGroup(self.policy, key)
                self._queues.use(self._groups[key], "plain")
            return self._groups[key]

    def _take_trace(self, trace_id: int, spans: list[RecordedSpan]) -> list[Key | Account]:
        """Returns what may have changed."""
        spans = [self._log_content.added_to(span) for span in spans]
        loop_ids = {loop_id for span in spans if (loop_id := to_loop_id(span.values.get(names.ID)))}
        links = [*loop_ids, *filter(self._is_at_rest, _conversations(spans))]
        groups = dict.fromkeys(self._groups[key] for key in (trace_id, *links) if key in self._groups)
        group = max(groups, key=lambda each: len(each.keys), default=None) or TraceGroup(self.policy)
        with ExitStack() as locks:
            for each in (group, *groups):
                locks.enter_context(each.lock)
            keys = {key for each in groups for key in each.keys}
            if group.has_work:
                self._catch_up(group, keys & {trace_id, *loop_ids})
            events = group.add(trace_id, spans, self.policy, [other for other in groups if other is not group])
            group.links |= dict.fromkeys(links)
            for other in groups:
                self._queues.remove(other)
            self._index(group, keys)
            self._tell(group, events)
            self._queues.use(group, _standing(group, trace_id))
            if trace_id in group.traces and group.traces[trace_id].has_lost_children:
                self._warn("not_corrected", _CANNOT_CORRECT)
            if group.has_work:
                self._write_answer(group, trace_id)
        return [trace_id, *loop_ids, *group.accounts] if group.has_work else []

    def _is_at_rest(self, conversation: str) -> bool:
        """Runs that share a session and go on at once have no history to hand on, and must not share a bound."""
        if (group := self._groups.get(conversation)) is None:
            return True
        with group.lock:
            return not group.is_running()

    def _tell(self, group: TraceGroup, events: Sequence[Event]) -> None:
        self._publish(events)
        for charge in group.charges.take_due():
            charge_quotas(self.quotas, group.charges, self._publish, charge)  # type: ignore[arg-type]
        verdicts = group.take_quota_verdicts()
        self._publish(verdicts)
        if self.sharing:
            self.sharing.add_detail([*events, *verdicts], group)

    def _catch_up(self, group: TraceGroup, keys: Iterable[Key]) -> None:
        """With what has come through Redis: an operator's commands, and the quotas' balances."""
        if self.sharing:
            commands = [command for key in keys for command in self.sharing.commands(key)]
            self._tell(group, [event for name, fact in commands for event in group.follow(fact, name)])

    def _finish_charging(self, trace_ids: Iterable[int]) -> None:
        """A charge is judged by the balance that Redis replies with."""
        for trace_id in trace_ids:
            if (group := self._groups.get(trace_id)) and group.charges.verdicts:
                with group.lock:
                    self._tell(group, [])
                    self._write_answer(group, trace_id)

    def _write_answer(self, group: TraceGroup, trace_id: int) -> None:
        if self.sharing:
            own = group.decision(Target(trace_id))
            self.sharing.write_answer(trace_id, own, is_joined=own.loop_id in group.links)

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
                self._groups.pop(key, None)
            self._publish(group.abandon())

    def _warn(self, code: str, message: str) -> None:
        self._publish([BlindSpotFound(None, time_ns(), code, message)])


def _conversations(spans: Iterable[RecordedSpan]) -> set[str]:
    """A turn that paused for a person goes on in another trace, with its history. No id begins with a NUL."""
    named = (read_identity(span.values)[1] for span in spans if not IDENTITY_KEYS.isdisjoint(span.values))
    return {f"\0{conversation}" for conversation in named if conversation}


def _evaluate(event: LogEvent, player: Player) -> None:
    player.tracker.evaluate(event.trace_id, event.span_id, event.attributes, event.time_ns or time_ns())


def _standing(group: TraceGroup, trace_id: int) -> Standing:
    if not group.has_work:
        return "plain"
    if not group.is_running():
        return "finished"
    return "stopped" if group.decision(Target(trace_id)).should_stop else "running"
