"""The store of a guard that shares its loops: trees in memory, each a copy of a value in Redis."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any, cast
from urllib.parse import quote

from ..._core.loops.encoding import load_tree
from ..._core.loops.events import Event, Publish, ReportProblem
from ..._core.loops.facts import Fact, LoopOpened
from ..._core.loops.identity import Account
from ..._core.loops.reference import Key
from ..._core.loops.tree import LoopTree
from ..._core.policy import Policy
from ..memory import Entry, MemoryStore
from .connection import Call, Connection
from .quotas import RedisQuotas
from .scripts import EXCHANGE
from .syncer import MAX_WAIT_SECONDS, Exchange, Syncer, Work
from .tree_copy import NOT_STORED, Announcements, TreeCopy, Write

MAX_BACKLOG = 20_000
_TURN_PAUSE_SECONDS = 0.001
_BACKLOG_IS_FULL = (
    "Over {:,} updates are waiting for Redis. Later ones count in this process, but may never reach the others."
)
_UNUSABLE_KEY = (
    "In Redis, a key holds something that is not a loop ({}), so that loop is judged in this process alone. "
    "Choose another LOOPGUARD_REDIS_PREFIX."
)
_UNSAVED = "A loop cannot be saved to Redis ({}), so it is judged in this process alone."


class RedisStore(Work):
    """A `Store` and an `Output`. After `close`, the loops in memory go on alone.

    Args:
        policy: Gives the policy in force, whose detectors judge the trees that are loaded.
        is_replica: Any span may go to another process, so nothing is announced before it is saved. Commands are
            announced here too.
    """

    is_shared = True

    def __init__(
        self,
        memory: MemoryStore,
        connection: Connection,
        report_problem: ReportProblem,
        policy: Callable[[], Policy],
        *,
        is_replica: bool = False,
    ) -> None:
        self._memory, self._report, self._policy, self._is_replica = memory, report_problem, policy, is_replica
        self.get, self.find_inner, self.publisher_of = memory.get, memory.find_inner, memory.publisher_of
        self.forget = memory.forget
        self.on_applied: Publish = lambda events: None
        """Is given all events at once, while their spans can still be written to."""
        self.unsent: dict[TreeCopy, None] = {}
        self.syncer = Syncer(connection, report_problem)
        self.quotas = RedisQuotas(self.syncer, report_problem)
        self.syncer.works += self.quotas, self

    def update(self, key: Key, facts: Sequence[Fact], publish: Publish, applied: Publish | None = None) -> None:
        entry, syncer = self._memory.entry(key, lambda: LoopTree.for_facts(key, facts)), self.syncer

        def add() -> tuple[Sequence[Event], Announcements]:
            copy = self._copy_of(entry)
            may_wait = syncer.backlog < MAX_BACKLOG and not (syncer.is_closed or copy.is_unshared)
            events = copy.add(facts, publish, may_wait=may_wait)
            if not may_wait:
                return events, [*copy.announce_now(), (publish, events)]
            self.unsent[copy] = None
            return events, copy.announce_now() if copy.is_private or syncer.failure else []

        def pass_on(result: tuple[Sequence[Event], Announcements]) -> None:
            events, announcements = result
            self.on_applied(events)
            if applied is not None:
                applied(events)
            _announce(announcements)
            syncer.wake(is_urgent=type(facts[0]) is LoopOpened)  # a task may follow, whose worker needs it

        syncer.backlog += 1
        if syncer.backlog == MAX_BACKLOG and not syncer.is_closed:
            self._report("redis", _BACKLOG_IS_FULL.format(MAX_BACKLOG))
        entry.changes.run(add, pass_on)
        self._memory.note_use(entry)

    def catch_up(self, keys: Collection[Key | Account]) -> bool:
        return self.syncer.sync(keys)

    def listen(self, event: Event) -> None:
        """It is an output only to be flushed and closed."""

    def flush(self, timeout_seconds: float) -> bool:
        return self.syncer.flush(timeout_seconds)

    def close(self) -> None:
        self.syncer.finish()
        self.syncer.close()

    def exchanges(self, asked: Collection[Hashable]) -> Iterator[Exchange]:
        copies = self.unsent.copy()
        for key in asked:
            if not isinstance(key, Key):
                continue
            if (entry := self._memory.find_entry(key)) is None:
                yield self._read(key)
            elif entry.copy not in copies:
                with entry.changes:
                    copies[self._copy_of(entry)] = None
        yield from map(self._bring_up_to_date, copies)

    def go_on_alone(self) -> None:
        for copy in list(self.unsent):
            copy.entry.changes.run(copy.announce_now, _announce)

    def _copy_of(self, entry: Entry) -> TreeCopy:
        copy = cast(TreeCopy | None, entry.copy)
        if copy is None or copy.process != os.getpid():
            copy = entry.copy = TreeCopy(entry, self._memory.expiry_seconds, is_replica=self._is_replica)
        return copy

    def _read(self, key: Key) -> Exchange:
        """A tree that this process has no copy of."""
        reply = yield _call(key, NOT_STORED, None)
        if isinstance(stored := self._stored_tree(key, reply), LoopTree):
            entry = self._memory.entry(key, lambda: stored)
            with entry.changes:
                copy = self._copy_of(entry)
            self._take_reply(copy, NOT_STORED, None, reply, stored)
            if copy.has_unsent:
                yield from self._bring_up_to_date(copy)

    def _bring_up_to_date(self, copy: TreeCopy) -> Exchange:
        """It is sent until it is saved."""
        # What was sent before and got no answer holds none of the facts that have come since.
        unanswered, deadline = copy.write, time.monotonic() + MAX_WAIT_SECONDS
        while True:
            with copy.entry.changes:
                version, write = copy.version, self._next_write(copy)
            if copy.is_unshared:
                break
            reply = yield _call(copy.key, version, write)
            if isinstance(stored := self._stored_tree(copy.key, reply), Exception):
                copy.is_unshared = True
                break
            self._take_reply(copy, version, write, reply, stored)
            if not copy.has_unsent or (reply[0] == b"saved" and write is not unanswered):
                break
            if time.monotonic() > deadline:
                raise TimeoutError("other processes kept changing a loop")
            if copy.write:
                time.sleep(_TURN_PAUSE_SECONDS)  # it is another process's turn to save
        if copy.is_unshared:
            copy.entry.changes.run(copy.announce_now, _announce)
        # A copy counts as unsent until its events are announced, so that a flush waits for both.
        with copy.entry.changes:
            if not copy.has_unsent:
                self.unsent.pop(copy, None)

    def _next_write(self, copy: TreeCopy) -> Write | None:
        try:
            return copy.next_write()
        except Exception as error:
            self._report("redis", _UNSAVED.format(self.syncer.connection.describe(error)))
            copy.is_unshared = True
            return None

    def _stored_tree(self, key: Key, reply: Any) -> LoopTree | Exception | None:
        """The tree in a reply, if it has one, or why the key cannot be used."""
        try:
            if isinstance(reply, Exception):
                raise reply
            if reply[0] == b"format 1":
                from .format_1 import imported_tree

                return load_tree(imported_tree(key, *reply[3:]), self._policy())
            return load_tree(reply[3], self._policy()) if reply[0] == b"newer" else None
        except Exception as error:
            self._report("redis", _UNUSABLE_KEY.format(type(error).__name__))
            return error

    def _take_reply(
        self, copy: TreeCopy, version: bytes, write: Write | None, reply: list[Any], stored: LoopTree | None
    ) -> None:
        with copy.entry.changes:
            # With two guards in a process, the other may have had the same reply first.
            announcements = copy.take_reply(reply, stored) if copy.version == version and copy.write is write else []
            if copy.has_unsent:
                self.unsent[copy] = None
        if announcements is None:
            self._memory.discard(copy.entry)
        else:
            self._memory.note_use(copy.entry)
            _announce(announcements)


def _call(key: Key, version: bytes, write: Write | None) -> Call:
    name = f"trace:{key:032x}" if isinstance(key, int) else f"id:{quote(key, safe='')}"
    written = (write.version, write.value, write.seconds_to_keep) if write else ()
    return Call(EXCHANGE, name, (version, *written), formats=(2, 1))


def _announce(announcements: Announcements) -> None:
    for publish, events in announcements:
        if events:
            publish(events)
