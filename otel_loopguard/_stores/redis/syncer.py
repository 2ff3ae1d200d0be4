"""The one thread that talks to the server. Callers only wait for it, which bounds DNS and connecting too."""

from __future__ import annotations

import contextlib
import os
import secrets
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from math import inf
from time import monotonic, time_ns
from typing import Any

from opentelemetry import context as otel_context

from ..._registry.events import ReportProblem
from .cache import ReplicaCache
from .entries import Entry, Key
from .mirror import mirror
from .replica import MAX_ENTRIES_IN_A_CALL, Replica
from .store import SOCKET_TIMEOUT_SECONDS, Exchange, Store
from .view import Reach, View, linked_ids

# Leaves a call time to answer from local state within 100 ms.
WAIT_SECONDS = 0.08
RETRY_SECONDS = 0.25
MAX_BACKLOG = 20_000
# Room beyond that, for what is worse to lose than an iteration.
_MORE_ROOM = {"root": 2_000, "open": 2_000, "end": 2_000, "verdict": 4_000, "brake": 5_000, "reset": 5_000}
_LOGS_IN_A_CALL = 32
_ROUNDS = 8
_SECONDS_BETWEEN_SWEEPS = 5.0
_IDLE_SECONDS = 5.0

_BACKLOG_FULL = (
    f"Over {MAX_BACKLOG:,} updates are waiting for Redis, so newer ones count in this process only. "
    "Shared totals will be too low by that much."
)


class _Request:
    __slots__ = ("is_done", "latch", "replicas", "with_links")

    def __init__(self, replicas: Sequence[Replica], *, with_links: bool) -> None:
        self.replicas, self.with_links, self.is_done = replicas, with_links, False
        self.latch = threading.Lock()
        self.latch.acquire()


class Syncer:
    def __init__(self, url: str, report_problem: ReportProblem, wait_seconds: float = WAIT_SECONDS) -> None:
        self.store = Store(url)
        self.replicas = ReplicaCache()
        self.is_closed = False
        self.forked_ns = 0
        self.failure = ""
        """Why the last attempt failed."""
        self._report, self._wait_seconds = report_problem, wait_seconds
        self._dirty: dict[Key, Replica] = {}
        self._backlog = 0
        self._outage_notice = ""
        self._swept_at = -_SECONDS_BETWEEN_SWEEPS
        self._begin()
        _syncers.add(self)

    def _begin(self) -> None:
        # Re-entrant, because a finalizer or a signal handler can end a span at any point.
        self.lock = threading.RLock()
        self.writer = secrets.token_hex(4)
        self._wake = threading.Condition(self.lock)
        self._requests: deque[_Request] = deque()
        self._thread: threading.Thread | None = None
        self._reach = Reach.CURRENT
        self._retry_at = self._replied_at = 0.0
        self._sent_at: float | None = None

    def view(self, reach: Reach) -> View:
        return View(self.replicas, reach, self.writer)

    def replica(self, key: Key, expiry_seconds: float) -> Replica:
        """Needs the lock, as does `add`."""
        if key not in self.replicas:
            for dropped in self.replicas.make_room():
                self._dirty.pop(dropped, None)
        return self.replicas.use(key, expiry_seconds)

    def add(self, replica: Replica, entry: Entry) -> None:
        is_full = self._backlog >= MAX_BACKLOG + _MORE_ROOM.get(entry.kind, 0)
        before = len(replica.pending)
        replica.add(entry, is_kept=not is_full and not replica.is_unusable)
        self._backlog += len(replica.pending) - before
        self._dirty[replica.key] = replica
        self._rouse()
        if is_full:
            self.replicas.weigh(replica)
            self._report("redis", _BACKLOG_FULL)

    def deadline(self) -> float:
        """For a call that has to refresh twice."""
        return monotonic() + self._wait_seconds

    def refresh(self, replicas: Sequence[Replica], *, with_links: bool = False, deadline: float = 0.0) -> Reach:
        """Send what is pending for these logs, and read what is new. Call it with no lock held."""
        if self._thread is threading.current_thread():
            return self._reach  # a callback is asking, right after a read
        reach = self._reach
        if reach is Reach.CURRENT:
            request = self._ask(replicas, with_links=with_links)
            seconds = max(0.0, deadline - monotonic()) if deadline else self._wait_seconds
            if request.latch.acquire(timeout=seconds) and request.is_done:
                return Reach.CURRENT
            reach = self._give_up_waiting(request)
        with self.lock:
            self._dirty.update((replica.key, replica) for replica in replicas)
            self._rouse()
        self._settle_alone(replicas, reach)
        return reach

    def flush(self, timeout_seconds: float) -> bool:
        """Gives up as soon as any call on a silent server, but not on one that has replied and is merely busy."""
        with self.lock:
            replicas = [replica for replica in self.replicas.values() if replica.pending or replica.claims]
        if not replicas or self.is_closed or self._thread is threading.current_thread():
            return not replicas
        started = monotonic()
        deadline = started + timeout_seconds
        request = self._ask(replicas, with_links=False)
        patience = self._wait_seconds
        while not request.latch.acquire(timeout=max(0.0, min(patience, deadline - monotonic()))):
            has_replied = self._replied_at > started
            patience = (self._wait_seconds + has_replied * SOCKET_TIMEOUT_SECONDS) - self._seconds_without_reply()
            if patience <= 0 or monotonic() >= deadline or not (has_replied or self._reach is Reach.CURRENT):
                self._give_up_waiting(request)
                return False
        return request.is_done

    def close(self) -> None:
        self.flush(5.0)
        with self.lock:
            self.is_closed = True
            self._wake.notify()

    def _ask(self, replicas: Sequence[Replica], *, with_links: bool) -> _Request:
        request = _Request(replicas, with_links=with_links)
        with self.lock:
            self._requests.append(request)
            self._rouse()
        return request

    def _seconds_without_reply(self) -> float:
        sent_at = self._sent_at
        return inf if self._thread is None else 0.0 if sent_at is None else monotonic() - sent_at

    def _give_up_waiting(self, request: _Request) -> Reach:
        with self.lock:
            if request in self._requests:
                self._requests.remove(request)
            is_news = self._reach is Reach.CURRENT and self._seconds_without_reply() >= self._wait_seconds / 2
            if is_news:
                self._reach, self.failure = Reach.LATE, f"no reply in {self._wait_seconds * 1000:.0f} ms"
            reach = Reach.DOWN if self._reach is Reach.DOWN else Reach.LATE
        if is_news:
            self._say_outage()
        return reach

    def _say_outage(self) -> None:
        self._outage_notice = self._outage_notice or (
            f"Redis at {self.store.address} cannot be used ({self.failure}). Until it can, loops go on under what "
            "this process sees of them, and under their limits. Updates are sent when it is back."
        )
        self._report("redis", self._outage_notice)

    def _rouse(self) -> None:
        if self._thread is not None:
            if self._requests or self._reach is Reach.CURRENT:
                self._wake.notify()
            return
        thread = self._thread = threading.Thread(target=self._run, name="loopguard-redis", daemon=True)
        try:
            thread.start()
        except RuntimeError:  # the interpreter is exiting, or is out of threads
            self._thread = None

    def _run(self) -> None:
        while work := self._next_work():
            requests, replicas = work
            try:
                self._serve(requests, replicas)
            except Exception as error:
                with contextlib.suppress(Exception):  # nothing may end this thread while callers count on it
                    self._fail(error, replicas)
            finally:
                for request in requests:
                    request.latch.release()

    def _next_work(self) -> tuple[list[_Request], list[Replica]] | None:
        """None ends the thread, which starts again when there is something to do."""
        with self.lock:
            while not self._requests and not self.is_closed:
                pause = self._retry_at - monotonic() if self._dirty else _IDLE_SECONDS
                if pause <= 0:
                    break
                if not self._wake.wait(pause) and not self._dirty and not self._requests:
                    self._thread = None
                    return None
            requests = list(self._requests)
            self._requests.clear()
            if self.is_closed and not requests:
                self._thread = None
                self.store.disconnect()
                return None
            asked = [replica for request in requests for replica in request.replicas]
            # Those who wait come first, but must not starve the rest.
            return requests, list(
                dict.fromkeys([*asked, *islice(self._dirty.values(), 4 if asked else _LOGS_IN_A_CALL)])
            )

    def _serve(self, requests: list[_Request], replicas: list[Replica]) -> None:
        with self.lock:
            owed = {replica: next(reversed(replica.pending), None) for replica in replicas}
        to_follow = [replica for request in requests if request.with_links for replica in request.replicas]
        rounds = 0
        while replicas:
            for batch in _batches(replicas):
                self._exchange(batch)
            rounds += 1
            with self.lock:
                replicas = [
                    replica
                    for replica in replicas
                    if owed.get(replica) in replica.pending
                    or (rounds < _ROUNDS and (not replica.is_read or self._has_claims_to_send(replica)))
                ]
                replicas += [each for each in self._linked(to_follow) if each not in owed]
                owed.update((each, None) for each in replicas if each not in owed)
            to_follow = []
        for request in requests:
            request.is_done = True

    @staticmethod
    def _has_claims_to_send(replica: Replica) -> bool:
        return any(claim_id in replica.pending for claim_id, _ in replica.claims.values())

    def _linked(self, replicas: Iterable[Replica]) -> list[Replica]:
        links = {link: each.expiry_seconds for each in replicas for link in linked_ids(each.confirmed)}
        return [self.replica(link, expiry_seconds) for link, expiry_seconds in links.items()]

    def _exchange(self, replicas: list[Replica]) -> None:
        with self.lock:
            for replica in replicas:
                self._dirty.pop(replica.key, None)
            usable = [replica for replica in replicas if not replica.is_unusable]
            exchanges = [replica.next_exchange() for replica in usable]
        # Otherwise an instrumented redis-py would make a span of each call.
        token = otel_context.attach(otel_context.set_value(otel_context._SUPPRESS_INSTRUMENTATION_KEY, True))
        self._sent_at = monotonic()
        try:
            replies = self.store.exchange(exchanges)
        finally:
            self._sent_at = None
            otel_context.detach(token)
        self._replied_at = monotonic() if usable else self._replied_at
        for replica, exchange, reply in zip(usable, exchanges, replies, strict=True):
            self._receive(replica, exchange, reply)
        with self.lock:
            if usable:
                self._reach, self._retry_at = Reach.CURRENT, 0.0
        self._settle(replicas, self.view(Reach.CURRENT))

    def _receive(self, replica: Replica, exchange: Exchange, reply: Any) -> None:
        if isinstance(reply, Exception) and "WRONGTYPE" not in str(reply):
            raise reply
        with self.lock:
            before = len(replica.pending)
            try:
                if reply == [b"lost"]:
                    replica.start_again(self.writer)
                    self._sweep()
                else:
                    replica.receive(exchange, reply)
            except Exception:
                replica.give_up()
            self._backlog += len(replica.pending) - before
            self.replicas.weigh(replica)
            if replica.pending:
                self._dirty[replica.key] = replica
        if replica.is_unusable:
            self.failure = "a key holds something that is not a loop's log"
            self._report(
                "redis",
                f"In Redis at {self.store.address}, {self.failure}, so that loop is not shared. "
                "Choose another LOOPGUARD_REDIS_PREFIX.",
            )

    def _sweep(self) -> None:
        """One log is lost, so others may be. Nobody would restore a stop that this process alone remembers."""
        now = monotonic()
        if now - self._swept_at >= _SECONDS_BETWEEN_SWEEPS:
            self._swept_at = now
            for key, replica in self.replicas.items():
                if replica.cursor and now - replica.used_at < replica.expiry_seconds:
                    self._dirty[key] = replica

    def _fail(self, error: Exception, replicas: list[Replica]) -> None:
        self.store.disconnect()
        with self.lock:
            is_news = self._reach is Reach.CURRENT
            self._reach, self._retry_at = Reach.DOWN, monotonic() + RETRY_SECONDS
            self.failure = self.store.describe(error)
            for replica in replicas:  # to the back, so that every log gets its turn at being judged
                self._dirty.pop(replica.key, None)
                self._dirty[replica.key] = replica
        if is_news:
            self._say_outage()
        self._settle_alone(replicas, Reach.DOWN)

    def _settle_alone(self, replicas: Sequence[Replica], reach: Reach) -> None:
        """Judge without the server. The second pass announces what the first has claimed."""
        self._settle(replicas, self.view(reach))
        self._settle([replica for replica in replicas if replica.claims], self.view(reach))

    def _settle(self, replicas: Sequence[Replica], view: View) -> None:
        for replica in replicas:
            with self.lock:
                loops = replica.loops_to_mirror(view.ledger(replica).version, view.reach)
            for loop in loops:
                try:
                    mirror(self, view, replica, loop)
                except Exception as error:
                    self._report("redis", f"A fault in sharing a loop was contained: {self.store.describe(error)}.")

    def _after_fork(self) -> None:
        """What is pending is the parent's to send, but stays: this process counts on it, and repeats are ignored."""
        self._begin()
        self.forked_ns = time_ns()
        self.store.forget_connection()
        for replica in self.replicas.values():
            replica.after_fork()


def _batches(replicas: list[Replica]) -> Iterator[list[Replica]]:
    """Small enough that a slow reply means trouble, and not just a lot of work."""
    batch: list[Replica] = []
    entries = 0
    for replica in replicas:
        batch.append(replica)
        entries += len(replica.pending)
        if len(batch) >= _LOGS_IN_A_CALL or entries >= MAX_ENTRIES_IN_A_CALL:
            yield batch
            batch, entries = [], 0
    if batch:
        yield batch


def _after_fork() -> None:
    for syncer in _syncers:
        syncer._after_fork()


_syncers: weakref.WeakSet[Syncer] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
