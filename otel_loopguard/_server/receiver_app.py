"""The application of `loopguard serve`: the receiver, with the dashboard of what it has judged."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from starlette.applications import Starlette

from .._core.loops.events import Decided, Event, OpinionWanted, Resumed
from .._core.loops.quotas import QuotaLedger, charge_quotas
from .._core.loops.store import Store
from .._core.policy import Policy
from .._guard.core import GuardCore
from .._guard.policy_file import PolicySource, resolve_policy
from .._guard.policy_watcher import PolicyWatcher
from .._journal.journal import Journal
from .._journal.processes import this_process
from .._outputs.journal import JournalWriter
from .._outputs.journal_lines import fields_of
from .._outputs.publisher import Publisher
from .._outputs.webhook import WebhookSender
from .._stores.memory import DEFAULT_EXPIRY_SECONDS, DEFAULT_MAX_LOOPS, MemoryStore
from .._stores.memory_quotas import QUOTAS_ARE_LOCAL, MemoryQuotas
from .._system.faults import Problems
from .app import create_app
from .bodies import BodyReader
from .control import ControlRoutes
from .ingest.ingester import SpanIngester
from .receiver import Receiver

_MAX_HELD_MB = 32


class Bounds(NamedTuple):
    max_loops: int = DEFAULT_MAX_LOOPS
    expiry_seconds: float = DEFAULT_EXPIRY_SECONDS
    max_log_bytes: int = 64 * 2**20


def receiver_app(
    policy_source: PolicySource,
    bounds: Bounds,
    *,
    max_body_bytes: int,
    journal: Path | None = None,
    redis_url: str | None = None,
    **options: Any,
) -> Starlette:
    """`options` are those of `create_app`. Raises `ServerError` or `PolicyError` for a setting that is wrong."""
    policy, problems = resolve_policy(policy_source), Problems()
    publisher, webhook = Publisher(problems), WebhookSender(problems.report)
    publisher.add_output("webhook", webhook, Decided, Resumed)
    memory = MemoryStore(bounds.max_loops, bounds.expiry_seconds)
    store: Store = memory
    quotas: QuotaLedger = MemoryQuotas(problems.report)
    if redis_url:
        from .._stores.redis.connection import Connection
        from .._stores.redis.store import RedisStore

        store = shared = RedisStore(
            memory, Connection(redis_url), problems.report, lambda: guard.policy, is_replica=True
        )
        publisher.add_output("redis", shared)
        quotas = shared.quotas
    guard = GuardCore(policy, store, publisher.publish, quotas)
    publisher.charge = partial(charge_quotas, quotas, guard)
    if store.is_shared:
        publisher.add_listener("judge", guard.ask_judge, OpinionWanted)
    ingester = SpanIngester(guard, bounds.max_loops, bounds.max_log_bytes)

    def use_policy(new: Policy) -> None:
        guard.set_policy(new)
        webhook.configure(new.webhook)
        if new.quotas and not store.is_shared:
            problems.warn(QUOTAS_ARE_LOCAL)

    @contextlib.asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        with contextlib.closing(publisher), contextlib.closing(PolicyWatcher(use_policy, problems)) as watcher:
            watcher.follow(policy_source, policy)
            yield

    limit = f"The body, unpacked, is over the limit of {max_body_bytes / 2**20:g} MiB."
    bodies = BodyReader(max_body_bytes, f"{limit} Send smaller batches, or raise --max-body-mb.")
    control = ControlRoutes(guard, quotas, redis_url, bodies)
    shown = Journal(journal, missing_ok=True) if journal else held_journal(publisher)
    routes = [*Receiver(ingester, bodies).routes, *control.routes]
    app = create_app(shown, control=control.control, routes=routes, lifespan=lifespan, **options)
    if journal:  # last, so that a wrong setting leaves no file behind
        publisher.add_output("journal", JournalWriter(journal, problems.report))
    return app


def held_journal(publisher: Publisher) -> Journal:
    """The latest events in memory, for a dashboard that has no file to follow."""
    journal, process = Journal.temporary(_MAX_HELD_MB), this_process()

    def append(event: Event) -> None:
        if fields := fields_of(event):
            journal.append(fields | {"process": process})

    publisher.add_listener("dashboard", append)
    return journal
