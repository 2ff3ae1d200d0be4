"""The traces that are judged together, and the spans that are kept so that their verdicts can be corrected."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from time import time_ns

from ..._engine.decision import Decision
from ..._engine.policy import Policy
from ..._loops.answers import find_loop
from ..._loops.events import Event
from ..._loops.facts import Fact, ResumeRequested
from ..._loops.identity import Account
from ..._loops.quotas import QuotaLedger
from ..._loops.reference import Key, LoopRef
from ..._recordings.nodes import LAST, Position
from ..._recordings.ordering import RecordedTrace, check_depth
from ..._recordings.player import Player
from ..._recordings.span import ROUNDING_NS, RecordedSpan
from ..._sources.control import Control
from .charging import Charges
from .deduplicator import EventDeduplicator
from .sizes import size_of_span
from .targets import Target
from .timeline import Command, Timeline

MAX_KEPT_SPANS = 4000
MAX_KEPT_BYTES = 32 * 2**20
MAX_KEPT_TRACES = 200
_MAX_LINKS = 1000
_ID_BYTES = 100


class TraceGroup:
    """One trace, or several that share a `loopguard.id` or a conversation. Hold `lock` to use it.

    A method that changes it returns what the outputs have not yet heard.
    """

    def __init__(self, policy: Policy, key: Key | None = None) -> None:
        self.lock = threading.RLock()
        self.links: dict[str, None] = {key: None} if isinstance(key, str) else {}
        """The ids that its traces share."""
        self.published, self.charges = EventDeduplicator(), Charges()
        self.has_work = False
        self._timeline, self._created_ns = Timeline(policy), time_ns()
        self.traces = self._timeline.traces
        if isinstance(key, int):
            self.traces[key] = RecordedTrace(key, policy)
        self._followed: set[str] = set()
        self._gone: dict[tuple[int, int], int] = {}
        """When each of the latest spans that were let go began, to know it if it is sent again."""
        self._span_bytes = 0

    @property
    def keys(self) -> list[Key]:
        return [*self.traces, *self.links]

    @property
    def accounts(self) -> list[Account]:
        return list(self._timeline.player.used)

    @property
    def holds_spans(self) -> bool:
        return self._span_bytes > 0

    @property
    def size_bytes(self) -> int:
        """An estimate."""
        return self._span_bytes + _ID_BYTES * len(self._gone)

    def is_running(self) -> bool:
        player = self._timeline.player
        trees = filter(None, map(player.store.find, self.keys))
        return any(map(player.awaits_spans, self.traces)) or any(tree.root.is_open for tree in trees)

    def find_span(self, trace_id: int, span_id: int) -> RecordedSpan | None:
        node = self.traces[trace_id].nodes.get(span_id) if trace_id in self.traces else None
        return node.span if node else None

    def find_inner(self, loop_id: str) -> LoopRef | None:
        """By the id that a decision gives, or that the journal has."""
        return self.published.find_played(loop_id) or self._timeline.player.store.find_inner(loop_id)

    def decision(self, target: Target, quotas: QuotaLedger | None = None) -> Decision:
        with self._timeline.player.reading(quotas) as tracker:
            decision = Control(tracker).decision(*target.ids)
        is_plain_trace = not decision.observed and target.key in self.traces
        return Decision(observed=True, trace_id=f"{target.trace_id:032x}") if is_plain_trace else decision

    def add(
        self, trace_id: int, spans: Sequence[RecordedSpan], policy: Policy, others: Iterable[TraceGroup]
    ) -> list[Event]:
        """`others` are groups that these spans join to this one. Raises `TooLargeError`, and then changes nothing."""
        check_depth(spans)
        events, changed = [], [self._absorb(other) for other in others]
        if trace_id in self.traces and any(map(self.traces[trace_id].is_rerun_by, spans)):
            events = self._play_from(min(changed, default=LAST), is_known=True) + self.let_go(also=trace_id)
            changed = []
        events += self._play_from(min([*changed, self._add(trace_id, spans, policy)]), is_known=bool(changed))
        return events + self._keep_within_bounds()

    def command(self, command: Command, quotas: QuotaLedger | None = None) -> list[Event]:
        """Senders have other clocks, so it goes after the spans that have come. It can change `quotas` only now."""
        position = self._timeline.next_position
        self._timeline.commands.append((position, command))
        with self._timeline.player.reading(quotas):
            events = self._play_from(position)
        return events + self._keep_within_bounds()

    def follow(self, command: Fact, name: str) -> list[Event]:
        """For an operator's command in Redis. It counts once for its `name`."""
        if name in self._followed:
            return []
        self._followed.add(name)
        if command.time_ns >= self._created_ns:
            return self.command(partial(self._apply_logged, command))
        position = (self._timeline.earliest_ns,)
        self._timeline.commands.append((position, partial(self._apply_logged, command)))
        return self._play_from(position)

    def take_quota_verdicts(self) -> list[Event]:
        events = []
        while self.charges.verdicts:
            fact = self.charges.verdicts.popleft()
            loop = find_loop(self._timeline.player.store.find, fact.loop)
            if loop is not None and loop.quota.action is not fact.verdict.action:
                events += self.command(partial(Player.apply, fact=fact))
        return events

    def let_go(self, before_ns: float | None = None, also: int | None = None) -> list[Event]:
        """Forget the spans that ended before a time, or else all. Verdicts stay, but for trace `also`."""
        time_ns = before_ns or max([*self._ends(), self._timeline.next_position[0]]) + 1
        events: list[Event] = []

        def forget() -> None:
            for trace in self.traces.values():
                self._gone |= {(trace.id, span.span_id): span.start_ns + ROUNDING_NS for span in trace.let_go(time_ns)}
            dropped: set[Key] = {*self._surplus_keys(), *([also] if also else [])}
            events.extend(self.published.abandon(dropped, self._timeline.player.store.find))
            for key in dropped:
                self._timeline.player.drop(key)
                self.links.pop(key, None) if isinstance(key, str) else self.traces.pop(key)

        self._timeline.let_go(time_ns, forget)
        self.published.let_go(time_ns)
        self._gone = dict(islice(self._gone.items(), max(0, len(self._gone) - 2 * MAX_KEPT_SPANS), None))
        nodes = (node for trace in self.traces.values() for node in trace.nodes.values())
        self._span_bytes = sum(size_of_span(node.span) for node in nodes)
        return events

    def abandon(self) -> list[Event]:
        return self.published.abandon(set(self.keys), self._timeline.player.store.find)

    def _add(self, trace_id: int, spans: Sequence[RecordedSpan], policy: Policy) -> Position:
        if self._gone:
            spans = [span for span in spans if span.start_ns > self._gone.get((trace_id, span.span_id), 0)]
        if not spans:
            return LAST
        if trace_id not in self.traces:
            self.traces[trace_id] = RecordedTrace(trace_id, policy, self._timeline.earliest_ns)
        trace = self.traces[trace_id]
        known = [node.span for span in spans if (node := trace.nodes.get(span.span_id))]
        self._span_bytes += max(0, sum(map(size_of_span, spans)) - sum(map(size_of_span, known)))
        return trace.add(spans)

    def _absorb(self, other: TraceGroup) -> Position:
        self.published.absorb(other.published)
        self.charges.absorb(other.charges)
        self.links |= other.links
        self._gone |= other._gone
        self._followed |= other._followed
        commands = [(max(at, (self._timeline.earliest_ns,)), command) for at, command in other._timeline.commands]
        self._timeline.commands += commands
        changed = [position for position, _ in commands]
        for trace in other.traces.values():
            changed.append(self._add(trace.id, [node.span for node in trace.nodes.values()], trace.policy))
            if trace.id in self.traces:
                self.traces[trace.id].has_lost_children = trace.earliest_ns > 0
        return min(changed, default=LAST)

    def _apply_logged(self, command: Fact, player: Player) -> None:
        """The log knows loops as they were published, so its trace stands for those that it has not heard of."""
        loop, tree = command.loop, player.store.find(command.loop.key)
        if loop.kind in ("named", "agent"):
            player.apply(replace(command, loop=self.published.find_played(loop.id) or loop))
            return
        inner = [each.ref for each in tree.loops.values() if each.is_open and each is not tree.root] if tree else []
        unheard = [ref for ref in inner if not self.published.find_played(ref.id)]
        for ref in (loop, *(unheard if isinstance(command, ResumeRequested) else ())):
            player.apply(replace(command, loop=ref))

    def _play_from(self, position: Position, *, is_known: bool = False) -> list[Event]:
        """`is_known` says that the outputs have heard of some of these spans, from another group."""
        if position == LAST:
            return []
        is_known |= self._timeline.has_played(position)
        events = self._timeline.play_from(position)
        self.has_work |= bool(events)
        self.charges.count(events, self._timeline.player)
        if is_known:
            return self.published.correct(events, self._timeline.player.store.find)
        return self.published.add(events)

    def _keep_within_bounds(self) -> list[Event]:
        sizes = [len(trace.nodes) for trace in self.traces.values() if trace.nodes]
        kept = sum(sizes) + len(self._timeline.commands)
        if kept <= MAX_KEPT_SPANS and self._span_bytes <= MAX_KEPT_BYTES and len(sizes) <= MAX_KEPT_TRACES // 2:
            return []
        return self.let_go(sorted(self._ends())[-min(kept, MAX_KEPT_SPANS) // 2] + 1)

    def _ends(self) -> list[float]:
        ends = [node.position[0] for trace in self.traces.values() for node in trace.nodes.values()]
        return ends + [position[0] for position, _ in self._timeline.commands]

    def _surplus_keys(self) -> list[Key]:
        """A loop with an id can go on for ever, so its oldest traces make room."""
        spent = [trace.id for trace in self.traces.values() if not trace.nodes]
        spent.sort(key=self._timeline.player.awaits_spans)
        return [*spent[: -MAX_KEPT_TRACES // 2], *list(self.links)[:-_MAX_LINKS]]
