"""`Guard`, which makes its store and its outputs from the user's settings."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal

from .._core.budget import Grant
from .._core.checks import PolicyError
from .._core.decision import Decision
from .._core.loops.answers import Question
from .._core.loops.events import Decided, Event, OpinionWanted, Resumed
from .._core.loops.quotas import QuotaLedger, charge_quotas
from .._core.loops.store import Store
from .._core.policy import Policy
from .._outputs.callback import Callback
from .._outputs.publisher import Publisher
from .._sources.pricing import load_prices_for
from .._sources.values import to_loop_id
from .._stores.bookmarks import Bookmarks
from .._stores.memory import check_bounds, process_store
from .._stores.memory_quotas import QUOTAS_ARE_LOCAL, MemoryQuotas
from .._system.faults import Problems
from .call_checks import CallCheck, check_call
from .core import GuardCore, Verb
from .ids import TraceId, question_about
from .policy_file import PolicySource, resolve_policy
from .policy_watcher import PolicyWatcher

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider
    from opentelemetry.sdk.trace import ReadableSpan
    from opentelemetry.trace import TracerProvider

Purpose = Literal["call", "question"]


class Guard:
    """Judges loops, and answers questions about them. It needs no span and no OpenTelemetry set-up.

    Args:
        policy: A `Policy`, or the path of a TOML file, which is read again when it changes. Defaults to
            `LOOPGUARD_POLICY`, then `Policy()`.
        tracer_provider: Makes the span of each warning and stop, and those of `loop()`. Defaults to the global one.
        meter_provider: Defaults to the global one.
        on_decision: Called with each warning and stop, on the thread that ended the span. It must not block. An
            `async def` is run as a task.
        journal: A file to append loop events to. Defaults to `LOOPGUARD_JOURNAL`.
        journal_max_mb: Bounds the journal's size. Defaults to `LOOPGUARD_JOURNAL_MAX_MB`, then no bound.
        redis_url: Shares loops with other processes. Defaults to `LOOPGUARD_REDIS_URL`.
        max_loops: How many traces with loops the process remembers, 10,000 unless set.
        expiry_seconds: How long a finished loop stays readable, an hour unless set.

    Raises:
        PolicyError: A setting is wrong.
    """

    def __init__(
        self,
        policy: PolicySource = None,
        *,
        tracer_provider: TracerProvider | None = None,
        meter_provider: MeterProvider | None = None,
        on_decision: Callable[[Decision], object] | None = None,
        journal: str | os.PathLike[str] | None = None,
        journal_max_mb: float | None = None,
        redis_url: str | None = None,
        max_loops: int | None = None,
        expiry_seconds: float | None = None,
    ) -> None:
        # These import OpenTelemetry, which a program that only imports this module must not pay for.
        from .._outputs.decision_spans import DecisionSpans
        from .._outputs.metrics import metrics_for
        from .._outputs.spans import SpanWriter
        from .._outputs.webhook import WebhookSender

        if on_decision is not None and not callable(on_decision):
            raise PolicyError(f"on_decision must be a function that takes a Decision, not {on_decision!r}")
        resolved = resolve_policy(policy, checking=self._checking)
        check_bounds(max_loops, expiry_seconds)
        self._tracer_provider = tracer_provider
        self._problems = Problems(lambda component: metrics.count_fault(component))
        self._publisher = Publisher(self._problems)
        self._bookmarks = Bookmarks()
        store, quotas = self._open_outputs(journal, journal_max_mb, redis_url)
        self._core = GuardCore(resolved, store, self._publisher.publish, quotas)
        self._core.has_journal = bool(journal or os.environ.get("LOOPGUARD_JOURNAL"))

        # All guards share this store, so it is changed only now that every setting has been accepted.
        process_store.max_loops = max_loops or process_store.max_loops
        process_store.expiry_seconds = expiry_seconds or process_store.expiry_seconds
        metrics = metrics_for(meter_provider)
        metrics.watch(self._publisher, process_store.open_loops)
        self._publisher.add_listeners("telemetry", metrics.listeners())
        listeners = dict(SpanWriter(self._find_span).listeners())
        # A shared store publishes when Redis has answered, by which time a span can no longer be written to.
        # So all but decisions, which must be certain, are written as soon as they are applied here.
        self._span_listeners = {
            kind: listeners.pop(kind) for kind in [*listeners] if store.is_shared and kind != Decided
        }
        self._publisher.add_listeners("telemetry", listeners)
        decision_spans = DecisionSpans(tracer_provider, self._find_span, self._problems)
        self._publisher.add_output("telemetry", decision_spans, Decided)
        if on_decision is not None:
            self._publisher.add_output(
                "callback", Callback(on_decision, self._problems, self._core.with_judges_words), Decided
            )
        self._webhook = WebhookSender(self._problems.report)
        self._publisher.add_output("webhook", self._webhook, Decided, Resumed)
        self._publisher.charge = functools.partial(charge_quotas, quotas, self._core)
        if store.is_shared:
            self._publisher.add_listener("judge", self._core.ask_judge, OpinionWanted)
        self._watcher = PolicyWatcher(self._use_policy, self._problems)
        self._watcher.follow(policy, resolved)
        self._with_spans: Guard | None = None
        """The same guard for frameworks' hooks, which find their loop by the current span."""
        given = policy, meter_provider, on_decision, journal, redis_url
        self._finish_set_up(is_configured=any(each is not None for each in given))

    @property
    def policy(self) -> Policy:
        """The policy in force, with the environment's settings applied."""
        return self._core.policy

    def set_policy(self, policy: PolicySource) -> None:
        """Judge new loops by this policy. Running loops keep theirs, but quotas and the webhook change at once.

        A file is read again whenever it changes. Raises `PolicyError`, and changes nothing, if it is wrong.
        """
        self._watcher.follow(policy, resolve_policy(policy, is_replacement=True))

    def observe(
        self, messages: Sequence[object], *, loop_id: str | None = None, usage: object = None, model: str | None = None
    ) -> Decision:
        """Judge a conversation so far, in the shape of Chat Completions, Responses or Anthropic Messages.

        Each step counts once, however often it is shown.

        Args:
            loop_id: Makes the whole conversation one loop. Without it each turn is one, known by its own tool calls.
            usage: That of the newest reply in `messages`, as the client gave it. `model` sets its price.
        """
        from .conversation import observe  # it imports OpenTelemetry

        if not isinstance(messages, list | tuple):
            raise TypeError(f"observe() takes the list of a conversation's messages, not a {type(messages).__name__}")
        return observe(self._core, self._bookmarks, messages, to_loop_id(loop_id), usage, model)

    def should_stop(self, trace_id: TraceId = None, *, loop_id: str | None = None) -> bool:
        """See `otel_loopguard.should_stop`."""
        core, question = self._ask(trace_id, loop_id)
        return core.should_stop(question)

    def decision(self, trace_id: TraceId = None, *, loop_id: str | None = None) -> Decision:
        """See `otel_loopguard.decision`."""
        core, question = self._ask(trace_id, loop_id)
        return core.decision(question)

    def check_call(
        self, tool: str, arguments: object = None, trace_id: TraceId = None, *, loop_id: str | None = None
    ) -> CallCheck:
        """See `otel_loopguard.check_call`."""
        return check_call(*self._ask(trace_id, loop_id, "call"), tool, arguments)

    def stop(self, trace_id: TraceId = None, *, loop_id: str | None = None) -> None:
        """See `otel_loopguard.stop`."""
        self._command("stop", trace_id, loop_id)

    def reset(self, trace_id: TraceId = None, *, loop_id: str | None = None) -> None:
        """See `otel_loopguard.reset`."""
        self._command("reset", trace_id, loop_id)

    def resume(
        self,
        trace_id: TraceId = None,
        *,
        loop_id: str | None = None,
        extra_cost_usd: float = 0,
        extra_tokens: int = 0,
        extra_steps: int = 0,
        extra_iterations: int = 0,
        extra_seconds: float = 0,
    ) -> Decision:
        """See `otel_loopguard.resume`."""
        grant = Grant(
            cost_usd=extra_cost_usd,
            tokens=extra_tokens,
            steps=extra_steps,
            iterations=extra_iterations,
            seconds=extra_seconds,
        )
        self._command("resume", trace_id, loop_id, grant)
        return self.decision(trace_id, loop_id=loop_id)

    def flush(self, timeout_seconds: float = 30) -> bool:
        """Write out what the journal and Redis have not got yet."""
        return self._publisher.flush(timeout_seconds)

    def close(self) -> None:
        """Verdicts stay readable afterwards."""
        self._watcher.close()
        self._publisher.close()

    def _finish_set_up(self, *, is_configured: bool) -> None:
        """For the processor, which has the same arguments."""

    def _find_span(self, trace_id: int, span_id: int | None) -> ReadableSpan | None:
        return None

    def _ask(self, trace_id: TraceId, loop_id: str | None, purpose: Purpose = "question") -> tuple[GuardCore, Question]:
        return self._core, question_about(self._core.store, trace_id, loop_id)

    def _command(self, verb: Verb, trace_id: TraceId, loop_id: str | None, grant: Grant | None = None) -> None:
        if trace_id is not None and loop_id is not None:
            raise TypeError(f"{verb}() takes a trace id or loop_id=..., not both")
        core, question = self._ask(trace_id, loop_id)
        if not question.key:
            raise ValueError(f"{verb}() has no trace to act on. Pass a trace id, or call it inside a span.")
        core.command(verb, question, grant)

    def _checking(self) -> contextlib.AbstractContextManager[object]:
        """Each setting is read inside this. The instrumentor's processor goes on without a wrong one."""
        return contextlib.nullcontext()

    def _use_policy(self, policy: Policy) -> None:
        load_prices_for(policy)
        self._core.set_policy(policy)
        self._webhook.configure(policy.webhook)
        if policy.quotas and isinstance(self._core.quotas, MemoryQuotas):
            self._problems.warn(QUOTAS_ARE_LOCAL)

    def _write_on_spans(self, events: Sequence[Event]) -> None:
        try:
            for event in events:
                if listener := self._span_listeners.get(type(event)):
                    listener(event)
        except Exception as error:
            self._problems.fault("telemetry", error)

    def _open_outputs(
        self, journal: str | os.PathLike[str] | None, journal_max_mb: float | None, redis_url: str | None
    ) -> tuple[Store, QuotaLedger]:
        store: Store = process_store
        quotas: QuotaLedger = MemoryQuotas(self._problems.report)
        try:
            if redis_url := redis_url or os.environ.get("LOOPGUARD_REDIS_URL"):
                from .._stores.redis.bookmarks import RedisBookmarks
                from .._stores.redis.connection import Connection
                from .._stores.redis.store import RedisStore

                with self._checking():
                    connection = Connection(redis_url)
                    shared = RedisStore(process_store, connection, self._problems.report, lambda: self.policy)
                    shared.on_applied = self._write_on_spans
                    self._publisher.add_output("redis", shared, Decided)
                    store, quotas, self._bookmarks = shared, shared.quotas, RedisBookmarks(shared.syncer)
            if journal := journal or os.environ.get("LOOPGUARD_JOURNAL"):
                from .._outputs.journal import JournalWriter

                with self._checking():
                    writer = JournalWriter(journal, self._problems.report, max_mb=journal_max_mb)
                    self._publisher.add_output("journal", writer)
        except PolicyError:
            self._publisher.close()
            raise
        return store, quotas
