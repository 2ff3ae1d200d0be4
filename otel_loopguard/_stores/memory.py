"""Trees in this process's memory, with bounds on how many are kept and for how long."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from time import monotonic
from types import SimpleNamespace

from .._core.checks import check_count, check_number
from .._core.loops.blind_spots import EVICTED
from .._core.loops.claims import is_conversation
from .._core.loops.events import Event, Publish
from .._core.loops.facts import BlindSpotSeen, Fact, LoopClosed
from .._core.loops.identity import Account
from .._core.loops.loop import Loop
from .._core.loops.reference import Key, LoopRef
from .._core.loops.tree import LoopTree
from .._system.locks import Serialiser

DEFAULT_MAX_LOOPS = 10_000
DEFAULT_EXPIRY_SECONDS = 3600.0
OPEN_EXPIRY_FACTOR = 24
"""An open loop may be waiting for a person, so it is kept this many times as long as a finished one."""
_FINISHED_SHARE = 0.2
_STOPS_PASSED_OVER = 8


@dataclass(slots=True, eq=False)
class Entry:
    tree: LoopTree
    publish: Publish | None = None
    """Where the tree's latest events went. Commands and eviction report there too."""
    copy: object = None
    """What a shared store knows of it."""
    is_shared: bool = False
    """Other processes may go on with its loops, so dropping it ends none of them."""
    changes: Serialiser = field(default_factory=Serialiser)
    touched: float = 0.0
    group: OrderedDict[Key, Entry] | None = None


class MemoryStore:
    """A `Store`. Each tree has its own lock, so no trace waits for the detectors of another."""

    is_shared = False

    def __init__(self, max_loops: int = DEFAULT_MAX_LOOPS, expiry_seconds: float = DEFAULT_EXPIRY_SECONDS) -> None:
        self.max_loops, self.expiry_seconds = max_loops, expiry_seconds
        self._entries: dict[Key, Entry] = {}
        self._filing = Serialiser()
        # Each from the least recently used. An idle tree has an open loop, but no open span: it awaits a request.
        self._finished: OrderedDict[Key, Entry] = OrderedDict()
        self._idle: OrderedDict[Key, Entry] = OrderedDict()
        self._running: OrderedDict[Key, Entry] = OrderedDict()

    def get(self, key: Key) -> LoopTree | None:
        entry = self._entries.get(key)
        return entry.tree if entry else None

    def update(self, key: Key, facts: Sequence[Fact], publish: Publish, applied: Publish | None = None) -> None:
        entry = self._entries.get(key) or self.entry(key, lambda: LoopTree.for_facts(key, facts))
        entry.publish = publish
        tree = entry.tree
        entry.changes.run(lambda: tree.apply(facts), publish if applied is None else partial(_both, applied, publish))
        self.note_use(entry)

    def find_entry(self, key: Key) -> Entry | None:
        return self._entries.get(key)

    def entry(self, key: Key, new_tree: Callable[[], LoopTree]) -> Entry:
        """Follow it with `note_use`, which keeps the bounds."""
        return self._entries.get(key) or self._entries.setdefault(key, Entry(new_tree()))

    def discard(self, entry: Entry) -> None:
        self._filing.run(lambda: self._drop(entry))

    def note_use(self, entry: Entry) -> None:
        # A running tree is the last to go in any case, so its place need not be exact.
        is_filed = entry.group is self._running and entry.tree.root.has_span and monotonic() - entry.touched < 1
        if not is_filed:
            self._filing.run(partial(self._file, entry), _abandon_all)

    def catch_up(self, keys: Collection[Key | Account]) -> bool:
        return True

    def find_inner(self, loop_id: str) -> LoopRef | None:
        loops = (entry.tree.loops.get(loop_id) for entry in reversed(list(self._entries.values())))
        return next((loop.ref for loop in loops if loop is not None), None)

    def forget(self, key: Key) -> None:
        """Its open loops end as abandoned."""
        if entry := self._entries.get(key):
            self._filing.run(lambda: self._drop(entry), lambda _: _abandon(entry, is_early=False))

    def publisher_of(self, key: Key) -> Publish | None:
        entry = self._entries.get(key)
        return entry.publish if entry else None

    def open_loops(self, publish: Publish) -> Iterator[Loop]:
        """Those whose events go to `publish`."""
        for entry in list(self._entries.values()):
            if entry.publish == publish and entry.group is not self._finished:
                yield from (loop for loop in list(entry.tree.loops.values()) if loop.is_open)

    def _file(self, entry: Entry) -> list[tuple[Entry, bool]]:
        """Note that a tree was used. Returns those that made room for it, and whether each went before its time."""
        tree, entry.touched = entry.tree, monotonic()
        if self._entries.get(tree.key) is not entry:
            return []
        dropped = self._make_room(entry.touched) if entry.group is None else []
        if entry.group is not None:
            del entry.group[tree.key]
        is_idle = tree.root.is_open or is_conversation(tree.key)
        entry.group = self._running if tree.root.has_span else self._idle if is_idle else self._finished
        entry.group[tree.key] = entry
        return dropped

    def _make_room(self, now: float) -> list[tuple[Entry, bool]]:
        dropped = []
        for group in (self._finished, self._idle, self._running):
            lifetime = self.expiry_seconds * (1 if group is self._finished else OPEN_EXPIRY_FACTOR)
            for _ in range(2):  # more than the one that is being added, so that expired trees cannot pile up
                if not group or now - (oldest := next(iter(group.values()))).touched <= lifetime:
                    break
                dropped.append((self._drop(oldest), False))
        while len(self._finished) + len(self._idle) + len(self._running) >= self.max_loops:
            dropped.append((self._drop(self._least_needed()), True))
        return dropped

    def _least_needed(self) -> Entry:
        # Joined loops have no end of their own, so idle ones pile up, and must leave room for fresh verdicts.
        is_crowded = len(self._finished) < self.max_loops * _FINISHED_SHARE
        if group := (is_crowded and self._idle) or self._finished or self._idle:
            return next(iter(group.values()))
        oldest = list(islice(self._running.values(), _STOPS_PASSED_OVER))
        return min(oldest, key=lambda entry: any(loop.state.verdict.is_stopped for loop in _loops(entry)))

    def _drop(self, entry: Entry) -> Entry:
        key = entry.tree.key
        if self._entries.get(key) is entry:
            del self._entries[key]
            if entry.group is not None:
                del entry.group[key]
        return entry


def check_bounds(max_loops: int | None, expiry_seconds: float | None) -> None:
    wanted = SimpleNamespace(max_loops=max_loops, expiry_seconds=expiry_seconds)
    check_count(wanted, "max_loops", least=2, optional=True)
    check_number(wanted, "expiry_seconds", above=0, optional=True)


def _both(first: Publish, second: Publish, events: Sequence[Event]) -> None:
    first(events)
    second(events)


def _loops(entry: Entry) -> list[Loop]:
    return list(entry.tree.loops.values())


def _abandon_all(dropped: list[tuple[Entry, bool]]) -> None:
    for entry, is_early in dropped:
        _abandon(entry, is_early=is_early)


def _abandon(entry: Entry, *, is_early: bool) -> None:
    """Tell the outputs of the loops that were still open."""
    facts: list[Fact] = []
    for loop in reversed(_loops(entry)):
        if loop.is_open:
            facts += [BlindSpotSeen(loop.ref, loop.state.latest_ns, spot=EVICTED)] if is_early else []
            facts.append(LoopClosed(loop.ref, loop.state.latest_ns, ending="abandoned"))
    if facts and not entry.is_shared:
        entry.changes.run(lambda: entry.tree.apply(facts), entry.publish)


process_store = MemoryStore()
"""Shared by all processors, so that the module's functions can answer for any trace."""
