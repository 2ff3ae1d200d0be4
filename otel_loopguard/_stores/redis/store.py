"""The store of a guard that shares its loops: trees in memory, each a copy of a value in Redis."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Collection, Hashable, Sequence
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar, cast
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
from .syncer import MAX_WAIT_SECONDS, Exchange, Syncer
from .tree_copy import NOT_STORED, Announcements, TreeCopy, Write

MAX_BACKLOG = 20_000
_KEYS_IN_A_CALL = 64
_EXPIRY_MARGIN_SECONDS = 1.0
_TURN_MILLISECONDS = 250
"""How long other processes wait so that one whose save lost a race can try again. It may have died meanwhile."""
_TURN_PAUSE_SECONDS = 0.001
_BACKLOG_IS_FULL = (
    "Over {:,} updates are waiting for Redis. Later ones count in this process, but may never reach the others."
)
_UNUSABLE_KEY = (
    "In Redis, a key holds something that is not a loop ({}), so that loop is judged in this process alone. "
    "Choose another LOOPGUARD_REDIS_PREFIX."
)
_UNSAVED = "A loop cannot be saved to Redis ({}), so it is judged in this process alone."

_Result = TypeVar("_Result")


class RedisStore:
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
        self.syncer = Syncer(connection, report_problem)
        self.quotas = RedisQuotas(self.syncer, report_problem)
        self.syncer.works = (self.quotas, self)
        self.after_fork()

    def update(self, key: Key, facts: Sequence[Fact], publish: Publish, applied: Publish | None = None) -> None:
        entry = self._memory.entry(key, lambda: LoopTree.for_facts(key, facts))

        def pass_on(result: tuple[Sequence[Event], Announcements]) -> None:
            events, announcements = result
            self.on_applied(events)
            if applied is not None:
                applied(events)
            _announce(announcements)

        entry.changes.run(partial(self._add, entry, facts, publish), pass_on)
        self._memory.note_use(entry)
        if not self.syncer.is_closed:
            self.syncer.wake(is_urgent=type(facts[0]) is LoopOpened)  # a task may follow, whose worker needs it
        if self._backlog == MAX_BACKLOG:
            self._report("redis", _BACKLOG_IS_FULL.format(MAX_BACKLOG))

    def catch_up(self, keys: Collection[Key | Account]) -> bool:
        return self.syncer.sync(keys)

    def listen(self, event: Event) -> None:
        """It is an output only to be flushed and closed."""

    def flush(self, timeout_seconds: float) -> bool:
        return self.syncer.flush(timeout_seconds)

    def close(self) -> None:
        self.syncer.finish()
        self.syncer.close()

    # What the syncer calls.

    def unsent(self) -> Collection[Hashable]:
        return list(self._unsent)

    def exchange(self, asked: Collection[Hashable]) -> Exchange:
        """A key with no copy is only read. A copy is sent until it is saved."""
        wanted: dict[TreeCopy | Key, None] = dict.fromkeys(list(self._unsent))
        for key in asked:
            if isinstance(key, Key):
                entry = self._memory.find_entry(key)
                if entry is None or entry.copy not in wanted:
                    wanted[_run(entry, partial(self._copy_of, entry)) if entry else key] = None
        queue = list(wanted)
        for start in range(0, len(queue), _KEYS_IN_A_CALL):
            yield from self._bring_up_to_date(queue[start : start + _KEYS_IN_A_CALL])
        self._backlog = 0

    def go_on_alone(self) -> None:
        for copy in list(self._unsent):
            copy.entry.changes.run(copy.announce_now, _announce)

    def after_fork(self) -> None:
        self._unsent: dict[TreeCopy, None] = {}
        self._backlog, self._process = 0, os.getpid()

    def _add(self, entry: Entry, facts: Sequence[Fact], publish: Publish) -> tuple[Sequence[Event], Announcements]:
        copy, self._backlog = self._copy_of(entry), self._backlog + 1
        may_wait = self._backlog < MAX_BACKLOG and not (self.syncer.is_closed or copy.is_unshared)
        events = copy.add(facts, publish, may_wait=may_wait)
        entry.is_shared = not (copy.is_private or copy.is_unshared)
        if not may_wait:
            return events, [*copy.announce_now(), (publish, events)]
        self._unsent[copy] = None
        return events, copy.announce_now() if copy.is_private or self.syncer.failure else []

    def _copy_of(self, entry: Entry) -> TreeCopy:
        copy = cast(TreeCopy | None, entry.copy)
        if copy is None or copy.process != self._process:
            copy = entry.copy = TreeCopy(entry, is_replica=self._is_replica)
        return copy

    def _bring_up_to_date(self, wanted: list[TreeCopy | Key]) -> Exchange:
        deadline = time.monotonic() + MAX_WAIT_SECONDS
        # What was sent before and got no answer holds none of the facts that have come since.
        resent = {each.write for each in wanted if isinstance(each, TreeCopy) and each.write}
        while sent := [sending for each in wanted if (sending := self._prepare(each))]:
            if time.monotonic() > deadline:
                raise TimeoutError("other processes kept changing a loop")
            replies = yield [self._call(*sending) for sending in sent]
            wanted = []
            for (each, version, write), reply in zip(sent, replies, strict=True):
                copy = self._receive(each, version, write, reply)
                is_saved = not isinstance(reply, Exception) and reply[0] == b"saved"
                if copy is not None and (write in resent if is_saved else copy.has_unsent):
                    wanted.append(copy)
            if any(copy.write for copy in wanted if isinstance(copy, TreeCopy)):
                time.sleep(_TURN_PAUSE_SECONDS)  # it is another process's turn to save

    def _prepare(self, wanted: TreeCopy | Key) -> tuple[TreeCopy | Key, bytes, Write | None] | None:
        if not isinstance(wanted, TreeCopy):
            return wanted, NOT_STORED, None

        def prepare() -> tuple[TreeCopy, bytes, Write | None] | Exception:
            try:
                return wanted, wanted.version, wanted.next_write(self._memory.expiry_seconds)
            except Exception as error:
                return error

        prepared = None if wanted.is_unshared else _run(wanted.entry, prepare)
        if isinstance(prepared, Exception):
            self._report("redis", _UNSAVED.format(self.syncer.connection.describe(prepared)))
            wanted.is_unshared, prepared = True, None
        if prepared is None:
            self._settle(wanted, _run(wanted.entry, wanted.announce_now))
        return prepared

    def _call(self, wanted: TreeCopy | Key, version: bytes, write: Write | None) -> Call:
        name = tree_name(wanted.key if isinstance(wanted, TreeCopy) else wanted)
        written = (write.version, write.value, write.seconds_to_keep, _TURN_MILLISECONDS) if write else ()
        return Call(EXCHANGE, name, (version, *written), formats=(2, 1))

    def _receive(self, wanted: TreeCopy | Key, version: bytes, write: Write | None, reply: Any) -> TreeCopy | None:
        key = wanted.key if isinstance(wanted, TreeCopy) else wanted
        try:
            stored = self._stored_tree(key, reply)
        except Exception as error:
            self._report("redis", _UNUSABLE_KEY.format(type(error).__name__))
            if isinstance(wanted, TreeCopy):
                wanted.is_unshared = True
                self._prepare(wanted)
            return None
        if isinstance(wanted, TreeCopy):
            copy = wanted
        elif stored is not None:
            entry = self._memory.entry(key, lambda: stored)
            copy = _run(entry, partial(self._copy_of, entry))
        else:
            return None

        def take() -> tuple[Announcements, bool]:
            # With two guards in a process, the other may have had the same reply first.
            is_current = copy.version == version and copy.write is write
            return self._take_reply(copy, reply, stored) if is_current else ([], True)

        announcements, is_kept = _run(copy.entry, take)
        self._memory.note_use(copy.entry) if is_kept else self._memory.discard(copy.entry)
        self._settle(copy, announcements)
        return copy

    def _stored_tree(self, key: Key, reply: Any) -> LoopTree | None:
        if isinstance(reply, Exception):
            raise reply
        if reply[0] == b"format 1":
            from .format_1 import imported_tree

            return load_tree(imported_tree(key, *reply[3:]), self._policy())
        return load_tree(reply[3], self._policy()) if reply[0] == b"newer" else None

    def _take_reply(self, copy: TreeCopy, reply: list[Any], stored: LoopTree | None) -> tuple[Announcements, bool]:
        """Returns also whether anything is left of the copy."""
        outcome, milliseconds_left, *rest = reply
        if outcome == b"missing":
            return [], copy.take_absence(was_lost=time.monotonic() < copy.kept_until)
        announcements = copy.confirm(copy.write) if outcome == b"saved" and copy.write else []
        if stored is not None:
            copy.take_stored(rest[0], stored)
            copy.is_changed |= outcome == b"format 1"
        copy.entry.is_shared = not (copy.is_private or copy.is_unshared)
        # Another process may end the loop at any moment, which shortens its key's life.
        seconds = min(milliseconds_left / 1000, float("inf") if copy.is_private else self._memory.expiry_seconds)
        copy.kept_until = time.monotonic() + seconds - _EXPIRY_MARGIN_SECONDS
        return copy.announce_now() if copy.is_unshared else announcements, True

    def _settle(self, copy: TreeCopy, announcements: Announcements) -> None:
        """A copy counts as unsent until its events are announced, so that a flush waits for both."""

        def file() -> None:
            if copy.has_unsent:
                self._unsent[copy] = None
            else:
                self._unsent.pop(copy, None)

        _announce(announcements)
        copy.entry.changes.run(file)


def tree_name(key: Key) -> str:
    return f"trace:{key:032x}" if isinstance(key, int) else f"id:{quote(key, safe='')}"


def _announce(announcements: Announcements) -> None:
    for publish, events in announcements:
        if events:
            publish(events)


def _run(entry: Entry, work: Callable[[], _Result]) -> _Result:
    result: SimpleQueue[_Result] = SimpleQueue()
    entry.changes.run(work, result.put)
    return result.get(timeout=MAX_WAIT_SECONDS)
