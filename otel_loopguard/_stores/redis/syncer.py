"""The one thread that talks to the server. Callers only wait for it, which bounds DNS and connecting too."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Collection, Generator, Hashable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from math import inf
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any, Protocol

from ..._loops.events import ReportProblem
from .connection import SOCKET_TIMEOUT_SECONDS, Call, Connection

WAIT_SECONDS = 0.08
"""It leaves a call time to answer from what the process knows, within 100 ms."""
RETRY_SECONDS = 0.25
_IDLE_SECONDS = 5.0

Exchange = Generator[list[Call], list[Any], None]
"""Yields the calls of each round trip, and is sent their replies."""


class ConnectionState(Enum):
    UP = auto()
    LATE = auto()
    """No reply in time. The server may only be busy."""
    DOWN = auto()


class Work(Protocol):
    """Something that is kept in the server. It picks its own keys from those that are asked for."""

    def has_unsent(self) -> bool: ...

    def exchange(self, asked: Collection[Hashable]) -> Exchange:
        """Bring these keys up to date, and some of those that have something to send."""

    def go_on_alone(self) -> None:
        """The exchange has failed."""


@dataclass(slots=True)
class _Request:
    keys: Collection[Hashable]
    reply: SimpleQueue[bool] = field(default_factory=SimpleQueue)

    def wait(self, seconds: float) -> bool | None:
        """Whether the keys are up to date, or None if that is not known yet."""
        try:
            return self.reply.get(timeout=max(0.0, seconds))
        except Empty:
            return None


class Syncer:
    """The thread starts when there is something to do, and ends when there has been nothing for a while."""

    def __init__(self, url: str, report_problem: ReportProblem, wait_seconds: float | None = None) -> None:
        self.works: Sequence[Work] = ()
        self.connection = Connection(url)
        self.wait_seconds = wait_seconds or WAIT_SECONDS
        self.is_closed = False
        self.failure = ""
        """Why the last attempt failed."""
        self._report, self._outage_notice = report_problem, ""
        self.start_afresh()

    def start_afresh(self) -> None:
        """Also after a fork, when the thread and the socket are the parent's."""
        self.state = ConnectionState.UP
        self.connection.forget_socket()
        self._requests: SimpleQueue[_Request | None] = SimpleQueue()
        self._is_running = threading.Lock()  # never waited for
        self._thread: threading.Thread | None = None
        self._retry_at = self._replied_at = 0.0
        self._sent_at: float | None = None

    @property
    def is_own_thread(self) -> bool:
        return self._thread is not None and self._thread.ident == threading.get_ident()

    def wake(self, request: _Request | None = None) -> None:
        """A span hook may call this."""
        if request is not None or self._requests.empty():
            self._requests.put(request)
        if self._is_running.acquire(blocking=False):
            self._thread = threading.Thread(target=self._run, name="loopguard-redis", daemon=True)
            try:
                self._thread.start()
            except RuntimeError:  # the interpreter is exiting, or is out of threads
                self._thread = None
                self._is_running.release()

    def sync(self, keys: Collection[Hashable], seconds: float) -> ConnectionState:
        """UP if the keys were brought up to date in time. In an outage it does not wait at all."""
        if self.state is not ConnectionState.UP:
            return self.state
        self.wake(request := _Request(keys))
        return ConnectionState.UP if request.wait(seconds) else self._give_up_waiting()

    def flush(self, keys: Collection[Hashable], timeout_seconds: float) -> bool:
        """Gives up as soon as any call on a silent server, but not on one that has replied and is merely busy."""
        started, patience = monotonic(), self.wait_seconds
        deadline = started + timeout_seconds
        self.wake(request := _Request(keys))
        while (is_done := request.wait(min(patience, deadline - monotonic()))) is None:
            has_replied = self._replied_at > started
            patience = self.wait_seconds + has_replied * SOCKET_TIMEOUT_SECONDS - self._seconds_without_reply()
            if patience <= 0 or monotonic() >= deadline or not (has_replied or self.state is ConnectionState.UP):
                self._give_up_waiting()
                return False
        return is_done

    def close(self) -> None:
        self.is_closed = True
        self._requests.put(None)

    def _seconds_without_reply(self) -> float:
        sent_at = self._sent_at
        return inf if self._thread is None else 0.0 if sent_at is None else monotonic() - sent_at

    def _give_up_waiting(self) -> ConnectionState:
        if self.state is ConnectionState.UP and self._seconds_without_reply() >= self.wait_seconds / 2:
            self._note_outage(ConnectionState.LATE, f"no reply in {self.wait_seconds * 1000:.0f} ms")
        return ConnectionState.DOWN if self.state is ConnectionState.DOWN else ConnectionState.LATE

    def _note_outage(self, state: ConnectionState, failure: str) -> None:
        is_news, self.state, self.failure = self.state is ConnectionState.UP, state, failure
        self._outage_notice = self._outage_notice or (
            f"Redis at {self.connection.address} cannot be used ({failure}). Until it can, loops go on under what "
            "this process sees of them, and under their limits. Updates are sent when it is back."
        )
        if is_news:
            self._report("redis", self._outage_notice)

    def _run(self) -> None:
        try:
            while (requests := self._next_requests()) is not None:
                is_done = self._serve([key for request in requests for key in request.keys])
                for request in requests:
                    request.reply.put(is_done)
            if self.is_closed:
                self.connection.disconnect()
        finally:
            self._is_running.release()
        if not self.is_closed and not self._requests.empty():
            self.wake()

    def _next_requests(self) -> list[_Request] | None:
        """Waits until someone asks, or something is due to be sent. None ends the thread."""
        requests: list[_Request | None] = []
        while not self.is_closed:
            while not self._requests.empty():
                requests.append(self._requests.get())
            if asked := list(filter(None, requests)):
                return asked
            has_work = any(work.has_unsent() for work in self.works)
            if (pause := self._retry_at - monotonic() if has_work else _IDLE_SECONDS) <= 0:
                return []
            try:
                requests = [self._requests.get(timeout=pause)]
            except Empty:
                if not has_work:
                    break
        return None

    def _serve(self, keys: list[Hashable]) -> bool:
        try:
            self._exchange([work.exchange(keys) for work in self.works])
        except Exception as error:
            self.connection.disconnect()
            self._retry_at = monotonic() + RETRY_SECONDS
            with contextlib.suppress(Exception):  # nothing may end this thread while callers count on it
                self._note_outage(ConnectionState.DOWN, self.connection.describe(error))
                for work in self.works:
                    work.go_on_alone()
            return False
        return True

    def _exchange(self, exchanges: list[Exchange]) -> None:
        """All of them share each round trip."""
        waiting = {exchange: calls for exchange in exchanges if (calls := next(exchange, None))}
        while waiting:
            replies = iter(self._send([call for calls in waiting.values() for call in calls]))
            sent, waiting = waiting, {}
            for exchange, calls in sent.items():
                with contextlib.suppress(StopIteration):
                    waiting[exchange] = exchange.send([next(replies) for _ in calls])

    def _send(self, calls: Sequence[Call]) -> list[Any]:
        """An error that concerns one key alone is returned. Any other is an outage."""
        self._sent_at = monotonic()
        try:
            replies = self.connection.run(calls)
        finally:
            self._sent_at = None
        self._replied_at = monotonic()
        for reply in replies:
            if isinstance(reply, Exception) and "WRONGTYPE" not in str(reply):
                raise reply
        self.state, self._retry_at = ConnectionState.UP, 0.0
        return replies
