"""Gives warnings and stops to the user's `on_decision`, and runs it if it is asynchronous."""

from __future__ import annotations

import inspect
import threading
import time
from collections.abc import Awaitable, Callable
from typing import Any

from .._core.decision import Action, Decision
from .._core.loops.events import Decided, Event
from .._system.at_exit import finish_at_exit
from .._system.event_loop import running_event_loop, waiting_event_loop
from .._system.faults import Problems

_MAX_PENDING = 1000
_FLUSH_SECONDS = 1.0
_CLOSE_SECONDS = 5.0


class Callback:
    """An `Output`. A coroutine runs on the event loop of the thread that ended the span, or else on a new thread."""

    def __init__(
        self, on_decision: Callable[[Decision], object], problems: Problems, in_full: Callable[[Decided], Decided]
    ) -> None:
        self._on_decision, self._problems, self._in_full = on_decision, problems, in_full
        self._home = running_event_loop()
        self._tasks: set[Any] = set()
        self._threads: set[threading.Thread] = set()

    def listen(self, event: Event) -> None:
        if type(event) is Decided and event.decision.action is not Action.CONTINUE:
            result = self._on_decision(self._in_full(event).decision)
            if inspect.isawaitable(result):
                self._schedule(result)

    def flush(self, timeout_seconds: float) -> bool:
        """Always True, because after a False older SDKs flush none of the host's later processors."""
        self._join_threads(min(timeout_seconds, _FLUSH_SECONDS))
        return True

    def finish(self) -> None:
        self._join_threads(_CLOSE_SECONDS)
        self._threads.clear()  # so that the exit does not wait for them again

    close = finish

    def _join_threads(self, seconds: float) -> None:
        """It cannot wait for tasks on the host's event loop, which may be the caller's."""
        deadline = time.monotonic() + seconds
        for thread in list(self._threads):
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(max(0.0, deadline - time.monotonic()))

    def _schedule(self, work: Awaitable[object]) -> None:
        if len(self._tasks) + len(self._threads) >= _MAX_PENDING:
            getattr(work, "close", int)()
            self._problems.report("callback", "on_decision is too slow, so some decisions are not given to it.")
        elif running_event_loop() is not None:
            self._start_task(work)
        elif (home := waiting_event_loop.get() or self._home) is not None and home.is_running():
            home.call_soon_threadsafe(self._start_task, work)  # its clients may be bound to that loop
        else:
            self._start_thread(work)

    def _start_task(self, work: Awaitable[object]) -> None:
        import asyncio

        self._tasks.add(task := asyncio.create_task(self._contained(work)))
        task.add_done_callback(self._tasks.discard)

    def _start_thread(self, work: Awaitable[object]) -> None:
        def run() -> None:
            import asyncio

            try:
                asyncio.run(self._contained(work))
            finally:
                self._threads.discard(thread)

        thread = threading.Thread(target=run, name="loopguard-callback", daemon=True)
        self._threads.add(thread)
        thread.start()
        finish_at_exit(self)

    async def _contained(self, work: Awaitable[object]) -> None:
        try:
            await work
        except Exception as error:
            self._problems.fault("callback", error)
