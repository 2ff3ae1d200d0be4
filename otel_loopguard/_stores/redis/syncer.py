"""Decides which thread talks to the server, and when. A question makes its own round trip; a thread does the rest."""

import contextlib
import threading
from collections.abc import Collection, Generator, Hashable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from queue import Empty, SimpleQueue
from typing import Any, Protocol

from ..._core.loops.events import ReportProblem
from ..._system.at_exit import finish_at_exit
from ..._system.forks import tell_of_forks
from ..._system.locks import is_in_finaliser
from .connection import Call, Connection

CALLS_IN_A_TRIP = 64
MAX_WAIT_SECONDS = 5.0
"""The longest wait for another thread or process, when the server itself is answering."""
_RETRY_SECONDS = 0.25
_GATHER_SECONDS = 0.005
"""The thread waits this long, since a question often follows a span and sends its facts in the same round trip."""
_IDLE_SECONDS = 5.0
_MAX_PASSES = 4

Exchange = Generator[Call, Any, None]
"""Brings one key up to date. It yields each call that it needs, and is sent the reply."""


class Work(Protocol):
    """Something that is kept in the server."""

    unsent: dict[Any, Any]

    def exchanges(self, asked: Collection[Hashable]) -> Iterator[Exchange]:
        """For what is unsent, and for those of the keys that are its own."""

    def go_on_alone(self) -> None:
        """The server cannot be used."""
        return

    def after_fork(self) -> None:
        """What is unsent is the parent's to send."""
        self.unsent = {}


@dataclass(slots=True, eq=False)
class _Request:
    keys: Collection[Hashable]
    is_served: bool = False
    has_succeeded: bool = False


class Syncer:
    """One thread at a time talks to the server, for all that are waiting."""

    _is_woken: bool

    def __init__(self, connection: Connection, report_problem: ReportProblem) -> None:
        self.works: list[Work] = []
        self.connection, self._report = connection, report_problem
        self.is_closed = False
        self._start_afresh()
        tell_of_forks(self)

    def wake(self, *, is_urgent: bool = False) -> None:
        """There is something to send. A span hook may call this."""
        if self._talker == threading.get_ident():
            self._has_follow_up = True
        is_urgent = is_urgent and not self.failure
        if (is_urgent or not self._is_woken) and not self.is_closed:
            self._is_woken = True
            self._signal(is_urgent=is_urgent)

    def sync(self, keys: Collection[Hashable]) -> bool:
        """Whether the keys were brought up to date. In an outage it does not wait at all."""
        return not self.failure and self._ask(keys, self.connection.connect_seconds)

    def flush(self, timeout_seconds: float) -> bool:
        """In an outage it tries once more, briefly."""
        if not (keys := [key for work in self.works for key in list(work.unsent)]):
            return True
        seconds = self.connection.reply_seconds if self.failure else self.connection.connect_seconds
        return self._ask(keys, min(seconds, timeout_seconds))

    def finish(self) -> None:
        self.flush(MAX_WAIT_SECONDS)

    def close(self) -> None:
        self.is_closed = True
        for work in self.works:
            work.go_on_alone()
        self._signals.put(None)
        if not self._is_running.locked():
            self.connection.disconnect()

    def after_fork(self) -> None:
        self._start_afresh()
        self.connection.forget_socket()
        for work in self.works:
            work.after_fork()

    def _start_afresh(self) -> None:
        self.failure = ""
        """Why the server cannot be used, if it cannot."""
        self.backlog = 0
        """How many updates have come since the server last had them all."""
        self._reported: set[type] = set()
        self._requests: list[_Request] = []
        self._turns = threading.Condition()
        self._talker: int | None = None
        self._signals: SimpleQueue[None] = SimpleQueue()
        self._is_running = threading.Lock()  # never waited for
        self._is_woken = self._has_follow_up = False

    def _ask(self, keys: Collection[Hashable], connect_seconds: float) -> bool:
        # A callback, a finaliser or a signal handler can ask in the middle of an exchange.
        if self.is_closed or self._talker == threading.get_ident() or is_in_finaliser():
            return False
        self._requests.append(request := _Request(keys))
        try:
            # No time-out bounds a name lookup, so connecting is left to the thread.
            if self.connection.is_open or not self._signal(is_urgent=True) or self._connects(request, connect_seconds):
                self._take_turn(request)
        finally:
            self._requests.remove(request)
        return request.has_succeeded

    def _connects(self, request: _Request, seconds: float) -> bool:
        with self._turns:
            is_ready = self._turns.wait_for(lambda: request.is_served or self.connection.is_open, seconds)
        if not is_ready and not self.failure and seconds >= self.connection.connect_seconds:
            self._go_on_alone(ConnectionError(f"not connected after {seconds:g} s"))
        return is_ready

    def _take_turn(self, request: _Request) -> None:
        with self._turns:
            self._turns.wait_for(lambda: self._talker is None or request.is_served, MAX_WAIT_SECONDS)
            if self._talker is not None or request.is_served:
                return
            self._talker = threading.get_ident()
        try:
            served = [each for each in self._requests if not each.is_served]
            has_succeeded = self._talk({key for each in served for key in each.keys})
            # In a failure, those that have come meanwhile are spared a wait of their own.
            for each in served if has_succeeded else [each for each in self._requests if not each.is_served]:
                each.has_succeeded, each.is_served = has_succeeded, True
        finally:
            with self._turns:
                self._talker = None
                self._turns.notify_all()

    def _talk(self, keys: Collection[Hashable]) -> bool:
        try:
            self.connection.open()
            # What is announced can make more to send, as usage makes a charge to a quota.
            for _ in range(_MAX_PASSES):
                self._has_follow_up = False
                self._exchange(chain.from_iterable(work.exchanges(keys) for work in self.works))
                if not self._has_follow_up:
                    break
                keys = ()
        except Exception as error:
            self.connection.disconnect()
            with contextlib.suppress(Exception):  # nothing may end the thread while callers count on it
                self._go_on_alone(error)
            return False
        self.failure, self.backlog = "", 0
        self._reported.clear()
        return True

    def _exchange(self, exchanges: Iterator[Exchange]) -> None:
        """Many of them share each round trip."""
        while replies := dict.fromkeys(islice(exchanges, CALLS_IN_A_TRIP)):
            while calls := {each: call for each, reply in replies.items() if (call := _next_call(each, reply))}:
                replies = dict(zip(calls, self.connection.run(list(calls.values())), strict=True))

    def _go_on_alone(self, error: Exception) -> None:
        self.failure = self.connection.describe(error)
        # The first failure is often only a time-out, and a later one names the cause.
        if type(error) not in self._reported:
            self._reported.add(type(error))
            self._report(
                "redis",
                f"Redis at {self.connection.address} cannot be used ({self.failure}). Until it can, loops go on under "
                "what this process sees of them, and under their limits. Updates are sent when it is back.",
            )
        for work in self.works:
            work.go_on_alone()
        self.wake()

    def _signal(self, *, is_urgent: bool = False) -> bool:
        """Whether there is a thread to hear it. An urgent signal is two, of which the second ends the pause."""
        for _ in range(1 + is_urgent):
            self._signals.put(None)
        if not self.is_closed and self._is_running.acquire(blocking=False):
            finish_at_exit(self, feeds_others=True)
            try:
                threading.Thread(target=self._run, name="loopguard-redis", daemon=True).start()
            except RuntimeError:  # the interpreter is exiting, or is out of threads
                self._is_woken = False
                self._is_running.release()
                return False
        return True

    def _run(self) -> None:
        """It ends when there has been nothing to do for a while."""
        try:
            while self._hears_signal(_IDLE_SECONDS) and not self.is_closed:
                self._hears_signal(_RETRY_SECONDS if self.failure else _GATHER_SECONDS)
                self._is_woken = False
                if not self.is_closed and self._talker is None and self._has_work():
                    self._take_turn(_Request(()))
                if self._has_work():
                    self.wake()
            if self.is_closed:
                self.connection.disconnect()
        finally:
            self._is_running.release()
        if not self._signals.empty():
            self._signal()

    def _hears_signal(self, seconds: float) -> bool:
        try:
            self._signals.get(timeout=seconds)
        except Empty:
            return False
        return True

    def _has_work(self) -> bool:
        awaits_connection = self._requests and not self.connection.is_open
        return bool(self.failure or awaits_connection) or any(work.unsent for work in self.works)


def _next_call(exchange: Exchange, reply: Any) -> Call | None:
    try:
        return exchange.send(reply)
    except StopIteration:
        return None
