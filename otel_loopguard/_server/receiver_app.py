"""The application of `loopguard serve`: the receiver, with the dashboard of what it has judged."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator
from pathlib import Path

from starlette.applications import Starlette

from .._engine.policy import Policy
from .._faults import Problems
from .._outputs.journal import JournalWriter
from .._outputs.publisher import Publisher
from .app import create_app
from .feeds import EventFeed
from .ingest.eviction import Bounds
from .ingest.ingester import SpanIngester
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
    feed, problems = EventFeed(), Problems()
    publisher = Publisher(problems)
    publisher.add_listener("dashboard", feed.listen)
    sharing = None
    if redis_url:
        from .ingest.sharing import Sharing

        sharing = Sharing(redis_url, bounds.expiry_seconds, problems.report)
        publisher.add_output("redis", sharing)
    ingester = SpanIngester(policy, publisher, bounds, sharing)

    @contextlib.asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        yield
        publisher.close()

    routes = Receiver(ingester, max_body_bytes).routes
    app = create_app(feed, host=host, token=token, trace_url=trace_url, routes=routes, lifespan=lifespan)
    if journal:  # last, so that a wrong setting leaves no file behind
        publisher.add_output("journal", JournalWriter(journal, problems.report))
    return app
