"""This process's side of the logs: it queues entries, keeps what has been read, and answers from that."""

from __future__ import annotations

import copy
import functools
import os
import secrets
import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from itertools import islice
from time import monotonic, time_ns
from typing import Any, Protocol

from ..._engine.decision import Decision
from ..._engine.state import LoopState, Verdict
from ..._loops import answers
from ..._loops.events import Event, ReportProblem
from ..._loops.facts import Fact, ResetRequested
from ..._loops.identity import Account
from ..._loops.loop import Loop
from ..._loops.quotas import quota_stop
from ..._loops.reference import Key, LoopRef
from ..._loops.tree import LoopTree
from .cached_log import MAX_ENTRIES_IN_A_CALL, CachedLog, LogCache
from .entries import COMMANDS, Entry, Kind
from .log import save_with_verdict
from .logged_tree import LoggedLoop
from .quotas import RedisQuotas
from .recorder import ClaimNoted, QuotaStopped, Recorded, Recorder
from .syncer import ConnectionState, Exchange, Syncer

MAX_BACKLOG = 20_000
# Room beyond that, for what is worse to lose than an iteration.
_MORE_ROOM = {"root": 2_000, "open": 2_000, "end": 2_000, "verdict": 4_000, **dict.fromkeys(COMMANDS, 5_000)}
_BACKLOG_FULL = (
    f"Over {MAX_BACKLOG:,} updates are waiting for Redis, so newer ones count in this process only. "
    "Shared totals will be too low by that much."
)
_MAX_QUEUED = 1_000
_MAX_LINKS = 16
_LOGS_IN_A_CALL = 32
_MAX_ROUNDS = 8
_SECONDS_BETWEEN_SWEEPS = 5.0


class LocalLoops(Protocol):
    """The loops in this process's memory that follow the logs."""

    def has_open_loop(self, key: Key) -> bool: ...

    def catch_up(self, key: Key, state: ConnectionState) -> None: ...

    def after_fork(self) -> None: ...


class LogClient:
    """Any thread may use it. A span hook may call `record`, and nothing else."""

    def __init__(
        self,
        url: str,
        report_problem: ReportProblem,
        expiry_seconds: Callable[[], float],
        wait_seconds: float | None = None,
    ) -> None:
        self.syncer = Syncer(url, report_problem, wait_seconds)
        self.quotas = RedisQuotas(self.syncer, report_problem)
        self.syncer.works = (self.quotas, self)
        self.lock, self.writer = threading.RLock(), secrets.token_hex(4)
        self.url, self.logs = url, LogCache(self._has_open_loop)
        self.local_loops: LocalLoops | None = None
        self._report, self._expiry_seconds = report_problem, expiry_seconds
        self._recorder = Recorder(self.log, self.add)
        self._queue: deque[Any] = deque()
        self._unsent: dict[Key, None] = {}
        self._exchanging: list[Key] = []
        self._backlog = 0
        self._swept_at = -_SECONDS_BETWEEN_SWEEPS
        _clients.add(self)

    def record(self, item: Event | Fact | ClaimNoted | QuotaStopped) -> None:
        if isinstance(item, Recorded) and not self.syncer.is_closed:
            self._queue.append(item)
            self.syncer.wake()
            # The thread is held up, in a name lookup perhaps. Entries have a bound, and the queue has none.
            if len(self._queue) > _MAX_QUEUED and not self.syncer.is_own_thread and self.lock.acquire(blocking=False):
                try:
                    self.write_queued()
                finally:
                    self.lock.release()

    def append(self, key: Key, kind: Kind, data: Any = None, loop_id: str = "") -> str:
        """Returns the entry's id."""
        entry = Entry(kind, secrets.token_hex(8), time_ns(), "", loop_id, data)
        with self.lock:
            self.write_queued()
            self.add(key, entry)
        self.syncer.wake()
        return entry.id

    def sync(self, keys: Collection[Key | Account], seconds: float | None = None) -> bool:
        """Send what is pending for these logs and quotas, and read what is new in them and in what they link to."""
        return self.read(keys, seconds, with_links=True) is ConnectionState.UP

    def read(
        self, keys: Collection[Key | Account], seconds: float | None = None, *, with_links: bool
    ) -> ConnectionState:
        deadline = monotonic() + (seconds or self.syncer.wait_seconds)
        wanted = list(dict.fromkeys([*keys, *(self._links(keys) if with_links else ())]))
        state = self.syncer.sync(wanted, deadline - monotonic())
        while with_links and (more := [link for link in self._links(keys) if link not in wanted]):
            wanted += more
            if state is ConnectionState.UP:
                state = self.syncer.sync(more, deadline - monotonic())
        if state is not ConnectionState.UP:
            logs = [key for key in wanted if isinstance(key, Key)]
            with self.lock:
                self.write_queued()
                self._unsent = self._unsent or dict.fromkeys(logs)  # so that the thread goes on trying
            self.quotas.go_on_alone()
            self._catch_up(logs, state)
            self.syncer.wake()
        return state

    def flush(self, timeout_seconds: float) -> bool:
        with self.lock:
            self.write_queued()
            keys = [*self._exchanging, *self._unsent, *self.quotas.unsent()]
        if not keys or self.syncer.is_closed or self.syncer.is_own_thread:
            return not keys
        return self.syncer.flush(keys, timeout_seconds)

    def close(self) -> None:
        self.flush(5.0)
        self.syncer.close()

    # Reading what is cached, with what is pending. None of this waits for the server.

    def find(self, key: Key, state: ConnectionState | None = None) -> LoopTree | None:
        """A copy of the log's tree, for reading, with the verdicts that have been announced."""
        with self.lock:
            self.write_queued()
            cached = self.logs.get(key)
            if cached is None or cached.with_pending.is_empty:
                return None
            logged = cached.with_pending.logged
            tree = copy.copy(logged.tree)
            tree.loops, tree.listed = dict(tree.loops), dict(tree.listed)
            for each in logged.loops.values():
                if loop := logged.counts(each):
                    verdict = self.verdict(cached, each, loop.state, state or self.syncer.state)
                    if verdict != loop.state.verdict:
                        loop = tree.loops[loop.ref.id] = copy.copy(loop)
                        saved, is_unenforced = save_with_verdict(loop.state, verdict), loop.state.is_unenforced
                        loop.state = LoopState.from_dict(loop.state.policy, saved, is_unenforced=is_unenforced)
            tree.root = tree.loops[tree.root.ref.id]
            return tree

    def decision(self, key: Key, loop: LoopRef | None = None) -> Decision:
        """As seen from outside."""
        find = functools.cache(self.find)
        question = answers.Question(key, time_ns(), loop)
        if (subject := subject_loop(find, question)) and subject.is_open and (accounts := subject.identity.accounts):
            question = question._replace(quota=quota_stop(self.quotas, accounts, subject.state.policy, question.now_ns))
        return answers.decision(find, question)

    def verdict(self, cached: CachedLog, loop: LoggedLoop, counts: LoopState, state: ConnectionState) -> Verdict:
        """A trend is not trusted while iterations may be missing. With the server down, what there is has to do."""
        if cached.is_unusable or state is ConnectionState.DOWN:
            trusts_trend = True
        elif state is ConnectionState.UP:
            trusts_trend = cached.is_read and not any(entry.kind == "iteration" for entry in cached.pending.values())
        else:
            trusts_trend = cached.is_read and loop.writer == self.writer
        return cached.with_pending.verdict(loop.id, counts, trusts_trend=trusts_trend)

    def is_sole_writer(self, key: Key) -> bool:
        with self.lock:
            return all(loop.writer in (None, self.writer) for loop in self.log(key).confirmed.logged.loops.values())

    def entries(self, key: Key) -> list[Entry]:
        """The newest, by time."""
        with self.lock:
            self.write_queued()
            return list(self.log(key).with_pending.window)

    def commands(self, key: Key) -> list[tuple[str, Fact]]:
        """The last reset and the recent commands since, each with an id."""
        with self.lock:
            self.write_queued()
            log = self.log(key).with_pending
            reset = ResetRequested(log.logged.tree.root.ref, log.epoch)
            since = [(entry.id, fact) for entry in (*log.lifts, *log.window) if (fact := log.logged.command(entry))]
            return since if log.epoch in (0, log.root_ns) else [(f"reset at {log.epoch}", reset), *since]

    # These need the lock.

    def log(self, key: Key) -> CachedLog:
        return self.logs.use(key, self._expiry_seconds())

    def write_queued(self) -> None:
        while self._queue:
            self._recorder.record(self._queue.popleft())

    def add(self, key: Key, entry: Entry) -> None:
        log, is_full = self.log(key), self._backlog >= MAX_BACKLOG + _MORE_ROOM.get(entry.kind, 0)
        before = len(log.pending)
        log.add(entry._replace(writer=self.writer), is_sent=not is_full and not log.is_unusable)
        self._backlog += len(log.pending) - before
        if is_full:
            self.logs.weigh(log)
            self._report("redis", _BACKLOG_FULL)
        else:
            self._unsent[key] = None

    # The work of the syncer's thread.

    def has_unsent(self) -> bool:
        with self.lock:
            self.write_queued()
            return bool(self._unsent)

    def exchange(self, asked: Collection[Hashable]) -> Exchange:
        own = [key for key in asked if isinstance(key, Key)]
        with self.lock:
            self.write_queued()
            # Those who wait come first, but must not starve the rest.
            self._exchanging = list(dict.fromkeys([*own, *islice(self._unsent, 4 if asked else _LOGS_IN_A_CALL)]))
            last_owed = {log: next(reversed(log.pending), None) for log in map(self.log, self._exchanging)}
        logs, rounds = list(last_owed), 0
        while logs:
            for batch in _batches(logs):
                yield from self._exchange_batch(batch)
            rounds += 1
            with self.lock:
                logs = [
                    log
                    for log in logs
                    if last_owed[log] in log.pending or (rounds < _MAX_ROUNDS and log.needs_another_round)
                ]
        self._exchanging = []

    def go_on_alone(self) -> None:
        with self.lock:
            keys, self._exchanging = self._exchanging, []
            for key in keys:  # to the back, so that every log gets its turn at being judged
                self._unsent.pop(key, None)
                self._unsent[key] = None
        self._catch_up(keys, ConnectionState.DOWN)

    def _exchange_batch(self, logs: list[CachedLog]) -> Exchange:
        with self.lock:
            for log in logs:
                self._unsent.pop(log.key, None)
            usable = [log for log in logs if not log.is_unusable]
            calls = [log.next_call() for log in usable]
        replies = (yield calls) if calls else []
        with self.lock:
            self.write_queued()  # what happened before this reply must not pass for news after a reset in it
            for log, reply in zip(usable, replies, strict=True):
                self._receive(log, reply)
        self._catch_up([log.key for log in logs if log.is_read], ConnectionState.UP)

    def _receive(self, log: CachedLog, reply: Any) -> None:
        before = len(log.pending)
        try:
            if reply == [b"lost"]:
                log.start_again(self.writer, has_open_loop=self._has_open_loop(log.key))
                self._sweep()
            else:
                log.receive(reply)
        except Exception:
            log.give_up()
            self.syncer.failure = "a key holds something that is not a loop's log"
            self._report(
                "redis",
                f"In Redis at {self.syncer.connection.address}, {self.syncer.failure}, so that loop is not shared. "
                "Choose another LOOPGUARD_REDIS_PREFIX.",
            )
        self._backlog += len(log.pending) - before
        self.logs.weigh(log)
        if log.pending:
            self._unsent[log.key] = None

    def _sweep(self) -> None:
        """One log is lost, so others may be. Nobody would restore a stop that this process alone remembers."""
        now = monotonic()
        if now - self._swept_at >= _SECONDS_BETWEEN_SWEEPS:
            self._swept_at = now
            recent = (key for key, log in self.logs.items() if log.cursor and now - log.used_at < log.expiry_seconds)
            self._unsent.update(dict.fromkeys(recent))
            self.quotas.check_all()

    def _links(self, keys: Iterable[Key | Account]) -> list[Key | Account]:
        """The joined loops that are open in these traces or were the last to end, and the quotas that stop them."""
        with self.lock:
            trees = [self.logs[key].confirmed.logged.tree for key in keys if isinstance(key, Key) and key in self.logs]
            loops = [(tree, loop) for tree in trees for loop in (*tree.listed.values(), tree.last_ended) if loop]
            links = [loop.key for tree, loop in loops if loop.key != tree.key][-_MAX_LINKS:]
            trees += [self.logs[link].confirmed.logged.tree for link in links if link in self.logs]
            accounts = [each for tree in trees for loop in tree.loops.values() for each in loop.identity.accounts]
        return [*links, *accounts[-_MAX_LINKS:]]

    def _has_open_loop(self, key: Key) -> bool:
        return self.local_loops is not None and self.local_loops.has_open_loop(key)

    def _catch_up(self, keys: Iterable[Key], state: ConnectionState) -> None:
        for key in keys:
            try:
                if self.local_loops is not None:
                    self.local_loops.catch_up(key, state)
            except Exception as error:
                cause = self.syncer.connection.describe(error)
                self._report("redis", f"A fault in sharing a loop was contained: {cause}.")

    def _after_fork(self) -> None:
        """What is pending is the parent's to send, but stays: this process counts on it, and repeats are ignored."""
        if not self.lock.acquire(blocking=False):  # a thread that does not exist here was changing some log
            for log in self.logs.values():
                log.forget_what_was_read()
        self.lock, self.writer = threading.RLock(), secrets.token_hex(4)
        self._unsent.update(dict.fromkeys(self._exchanging))
        self.syncer.start_afresh()
        self.quotas.after_fork()
        if self.local_loops is not None:
            self.local_loops.after_fork()


def subject_loop(find: answers.FindTree, question: answers.Question) -> Loop | None:
    subject = answers.subject_of(find, question)
    return answers.find_loop(find, subject) if subject else None


def _batches(logs: list[CachedLog]) -> Iterator[list[CachedLog]]:
    """Small enough that a slow reply means trouble, and not just a lot of work."""
    batch: list[CachedLog] = []
    for log in logs:
        batch.append(log)
        if len(batch) >= _LOGS_IN_A_CALL or sum(len(each.pending) for each in batch) >= MAX_ENTRIES_IN_A_CALL:
            yield batch
            batch = []
    if batch:
        yield batch


def _after_fork() -> None:
    for client in _clients:
        client._after_fork()


_clients: weakref.WeakSet[LogClient] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
