"""`on_stop="raise"` where a framework cannot take an exception in the middle of a run. It is raised afterwards."""

import functools
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from .._core.decision import Decision, LoopStopped

_stops: ContextVar[list[Decision] | None] = ContextVar("loopguard_stops", default=None)


def raise_later(stop: Decision) -> None:
    """At once, unless a method from `raising` is running."""
    if (stops := _stops.get()) is None:
        raise LoopStopped(stop)
    stops.append(stop)


def raising(method: Callable[..., Any]) -> Callable[..., Any]:
    """The method that runs an agent, whether it returns, is awaited or streams."""

    @functools.wraps(method)
    def run(*args: Any, **kwargs: Any) -> Any:
        with _raised_after():
            result = method(*args, **kwargs)
        if inspect.isawaitable(result):
            return _awaited(result)
        if inspect.isasyncgen(result):
            return _astream(result)
        return _stream(result) if inspect.isgenerator(result) else result

    return run


@contextmanager
def _raised_after() -> Iterator[None]:
    before, stops = _stops.get(), list[Decision]()
    _stops.set(stops)
    try:
        yield
    finally:
        _stops.set(before)  # not by a token, since a stream may be closed in another context
    if stops:
        raise LoopStopped(stops[0])


async def _awaited(result: Awaitable[Any]) -> Any:
    with _raised_after():
        return await result


def _stream(items: Iterator[Any]) -> Iterator[Any]:
    with _raised_after():
        yield from items


async def _astream(items: AsyncIterator[Any]) -> AsyncIterator[Any]:
    with _raised_after():
        async for item in items:
            yield item
