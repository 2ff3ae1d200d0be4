"""The application of `loopguard serve`: the receiver, with the dashboard of what it has judged."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator
from pathlib import Path

from starlette.applications import Starlette

from .._engine.policy import Policy
from .._faults import Notices
from .._outputs.journal import JournalWriter
from .._registry.events import Listener
from .app import create_app
from .feeds import EventFeed
from .ingest.judge import Judge
from .ingest.kept import Bounds
from .receiver import Receiver


def receiver_app(
    policy: Policy,
    bounds: Bounds,
    *,
    max_body_bytes: int,
    host: str,
    token: str | None = None,
    trace_url: str | None = None,
    journal: Path | None = None,
    redis_url: str | None = None,
) -> Starlette:
    """Raises `ServerError` or `PolicyError` for a setting that is wrong."""
    feed, notices = EventFeed(), Notices()
    listeners: list[Listener] = [feed.listen]
    judge = Judge(policy, listeners, redis_url=redis_url, bounds=bounds)

    @contextlib.asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        yield
        if judge.sharing:
            judge.sharing.close()
        if writer:
            writer.close()

    routes = Receiver(judge, max_body_bytes).routes
    app = create_app(feed, host=host, token=token, trace_url=trace_url, routes=routes, lifespan=lifespan)
    # Last, so that a wrong setting leaves no file behind.
    writer = JournalWriter(journal, lambda component, message: notices.warn(message)) if journal else None
    if writer:
        listeners.append(writer.listen)
    return app
