"""Keeps waits off the host's event loop."""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

_T = TypeVar("_T")

waiting_event_loop: ContextVar[Any] = ContextVar("loopguard_event_loop", default=None)
"""Inside `in_a_thread`: the event loop that awaits it."""


def running_event_loop() -> Any:
    """Without importing asyncio into a host that does not use it. The thread of a callback may be halfway there."""
    try:
        return sys.modules["asyncio"].get_running_loop()
    except (KeyError, AttributeError, RuntimeError):
        return None


async def in_a_thread(work: Callable[[], _T]) -> _T:
    from anyio import CancelScope, to_thread

    event_loop = running_event_loop()

    def run() -> _T:
        waiting_event_loop.set(event_loop)
        return work()

    with CancelScope(shield=True):  # what a cancelled request has used must still be counted
        result = await to_thread.run_sync(run)
    return result  # noqa: RET504 - mypy must allow for a scope that swallows an exception
