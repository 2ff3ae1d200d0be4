"""The application of `loopguard serve`: the receiver, with the dashboard of what it has judged."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator
from pathlib import Path

from starlette.applications import Starlette

from .._engine.policy import Policy
from .._faults import Problems
from .._guard.policy_file import PolicySource, resolve_policy
from .._guard.policy_watcher import PolicyWatcher
from .._loops.events import Decided, Resumed
from .._outputs.journal import JournalWriter
from .._outputs.publisher import Publisher
from .._outputs.webhook import WebhookSender
from .._stores.memory_quotas import QUOTAS_ARE_LOCAL, MemoryQuotas
from .app import create_app
from .feeds import Feed
from .ingest.eviction import Bounds
from .ingest.ingester import SpanIngester
from .ingest.operations import Operations
from .receiver import Receiver
from .receiver_control import ControlRoutes
from .receiver_http import BodyReader
from .receiver_page import PageControl


def receiver_app(
    policy_source: PolicySource,
    bounds: Bounds,
    *,
    max_body_bytes: int,
    host: str,
    token: str | None = None,
    trace_url: str | None = None,
    allow_writes: bool = False,
    journal: Path | None = None,
    redis_url: str | None = None,
) -> Starlette:
    """Raises `ServerError` or `PolicyError` for a setting that is wrong."""
    policy, feed, problems = resolve_policy(policy_source), Feed(journal), Problems()
    publisher, webhook = Publisher(problems), WebhookSender(problems.report)
    publisher.add_listener("dashboard", feed.listen)
    publisher.add_output("webhook", webhook, Decided, Resumed)
    sharing = None
    if redis_url:
        from .ingest.sharing import Sharing

        sharing = Sharing(redis_url, bounds.expiry_seconds, problems.report)
        publisher.add_output("redis", sharing)
    quotas = sharing.quotas if sharing else MemoryQuotas(problems.report)
    ingester = SpanIngester(policy, publisher.publish, quotas, bounds, sharing)

    def use_policy(new: Policy) -> None:
        ingester.policy = new
        webhook.configure(new.webhook)
        if new.quotas and sharing is None:
            problems.warn(QUOTAS_ARE_LOCAL)

    @contextlib.asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        with contextlib.closing(publisher), contextlib.closing(PolicyWatcher(use_policy, problems)) as watcher:
            watcher.follow(policy_source, policy)
            yield

    bodies, operations = BodyReader(max_body_bytes), Operations(ingester)
    routes = [*Receiver(ingester, bodies).routes, *ControlRoutes(operations, bodies).routes]
    app = create_app(
        feed,
        host=host,
        token=token,
        trace_url=trace_url,
        control=PageControl(operations),
        allow_writes=allow_writes,
        routes=routes,
        lifespan=lifespan,
    )
    if journal:  # last, so that a wrong setting leaves no file behind
        publisher.add_output("journal", JournalWriter(journal, problems.report))
    return app
