"""The span processor, which wires a source, a store and the outputs together."""

from __future__ import annotations

import contextlib
import functools
import os
import weakref
from collections.abc import Callable

from opentelemetry.context import Context
from opentelemetry.metrics import MeterProvider
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor
from opentelemetry.trace import TracerProvider

from ._engine.budget import Grant
from ._engine.checks import PolicyError
from ._engine.decision import Decision
from ._engine.policy import Policy
from ._faults import Problems
from ._loops.events import Decided, Resumed, UsageAdded
from ._loops.quotas import QuotaLedger, charge_quotas
from ._loops.store import LoopStore
from ._outputs.callback import Callback
from ._outputs.decision_spans import DecisionSpans
from ._outputs.metrics import metrics_for
from ._outputs.publisher import Publisher
from ._outputs.spans import SpanWriter
from ._outputs.webhook import WebhookSender
from ._policy_file import PolicySource, resolve_policy
from ._policy_watcher import PolicyWatcher
from ._sources.call_checks import CallCheck
from ._sources.control import Control
from ._sources.open_spans import process_spans
from ._sources.questions import TraceId
from ._sources.tracker import Tracker
from ._stores.memory import check_bounds, process_store
from ._stores.memory_quotas import QUOTAS_ARE_LOCAL, MemoryQuotas


class LoopGuardProcessor(SpanProcessor):
    """Judges loops from their spans. Add it to your tracer provider; then ask `should_stop`.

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
        if on_decision is not None and not callable(on_decision):
            raise PolicyError(f"on_decision must be a function that takes a Decision, not {on_decision!r}")
        is_configured = any(each is not None for each in (policy, meter_provider, on_decision, journal, redis_url))
        resolved = resolve_policy(policy, checking=self._checking)
        check_bounds(max_loops, expiry_seconds)
        self._tracer_provider = tracer_provider
        self._ends_early = False
        self._problems = Problems(lambda component: metrics.count_fault(component))
        self._publisher = Publisher(self._problems)
        store, quotas = self._open_outputs(journal, journal_max_mb, redis_url)

        # Nothing can be refused from here on, so what the process shares may change.
        process_store.max_loops = max_loops or process_store.max_loops
        process_store.expiry_seconds = expiry_seconds or process_store.expiry_seconds
        metrics = metrics_for(meter_provider)
        metrics.watch(self._publisher, process_store.open_loops)
        self._publisher.add_listeners("telemetry", metrics.listeners())
        self._publisher.add_listeners("telemetry", SpanWriter(process_spans.find_span).listeners())
        decision_spans = DecisionSpans(tracer_provider, process_spans.find_span, self._problems)
        self._publisher.add_output("telemetry", decision_spans, Decided)
        if on_decision is not None:
            self._publisher.add_output("callback", Callback(on_decision, self._problems), Decided)
        self._webhook = WebhookSender(self._problems.report)
        self._publisher.add_output("webhook", self._webhook, Decided, Resumed)
        publish = self._publisher.publish
        self._publisher.add_listener("quotas", functools.partial(charge_quotas, quotas, store, publish), UsageAdded)
        self._tracker = Tracker(resolved, store, publish, process_spans, quotas=quotas, is_configured=is_configured)
        self._tracker.has_journal = bool(journal or os.environ.get("LOOPGUARD_JOURNAL"))
        self._watcher = PolicyWatcher(self._use_policy, self._problems)
        self._watcher.follow(policy, resolved)
        self._control = Control(self._tracker)
        _processors.append(weakref.ref(self, _forget))

    @property
    def policy(self) -> Policy:
        """The policy in force, with the environment's settings applied."""
        return self._tracker.policy

    def should_stop(self, trace_id: TraceId = None, *, loop_id: str | None = None) -> bool:
        """See `otel_loopguard.should_stop`."""
        return self._control.should_stop(trace_id, loop_id)

    def decision(self, trace_id: TraceId = None, *, loop_id: str | None = None) -> Decision:
        """See `otel_loopguard.decision`."""
        return self._control.decision(trace_id, loop_id)

    def stop(self, trace_id: TraceId = None, *, loop_id: str | None = None) -> None:
        """See `otel_loopguard.stop`."""
        self._control.stop(trace_id, loop_id)

    def reset(self, trace_id: TraceId = None, *, loop_id: str | None = None) -> None:
        """See `otel_loopguard.reset`."""
        self._control.reset(trace_id, loop_id)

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
        self._control.resume(grant, trace_id, loop_id)
        return self._control.decision(trace_id, loop_id)

    def check_call(
        self, tool: str, arguments: object = None, trace_id: TraceId = None, *, loop_id: str | None = None
    ) -> CallCheck:
        """See `otel_loopguard.check_call`."""
        return self._control.check_call(tool, arguments, trace_id, loop_id)

    def set_policy(self, policy: PolicySource) -> None:
        """Judge new loops by this policy. Running loops keep theirs, but quotas and the webhook change at once.

        A file is read again whenever it changes. Raises `PolicyError`, and changes nothing, if it is wrong.
        """
        self._watcher.follow(policy, resolve_policy(policy, is_replacement=True))

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        self._tracker.start(span, parent_context)

    def _on_ending(self, span: Span) -> None:
        # The SDK calls this from 1.40, but keeps what is written here only from 1.46.1.
        if self._ends_early or span.is_recording():
            self._ends_early = True
            self._tracker.end(span)

    def on_end(self, span: ReadableSpan) -> None:
        if not self._ends_early:
            self._tracker.end(span)

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        """Write out what the journal and Redis have not got yet. Alerts get a second at most."""
        return self._publisher.flush(timeout_millis / 1000)

    def shutdown(self) -> None:
        """Verdicts stay readable afterwards."""
        _forget(weakref.ref(self))
        self._watcher.close()
        self._publisher.close()

    def _checking(self) -> contextlib.AbstractContextManager[object]:
        """Each setting is read inside this. The instrumentor's processor goes on without a wrong one."""
        return contextlib.nullcontext()

    def _use_policy(self, policy: Policy) -> None:
        self._tracker.policy = policy
        self._webhook.configure(policy.webhook)
        if policy.quotas and isinstance(self._tracker.quotas, MemoryQuotas):
            self._problems.warn(QUOTAS_ARE_LOCAL)

    def _open_outputs(
        self, journal: str | os.PathLike[str] | None, journal_max_mb: float | None, redis_url: str | None
    ) -> tuple[LoopStore, QuotaLedger]:
        store: LoopStore = process_store
        quotas: QuotaLedger = MemoryQuotas(self._problems.report)
        try:
            if redis_url := redis_url or os.environ.get("LOOPGUARD_REDIS_URL"):
                from ._stores.redis.store import RedisStore

                with self._checking():
                    shared = RedisStore(process_store, redis_url, self._problems.report, self._publisher.publish)
                    self._publisher.add_output("redis", shared)
                    store, quotas = shared, shared.quotas
            if journal := journal or os.environ.get("LOOPGUARD_JOURNAL"):
                from ._outputs.journal import JournalWriter

                with self._checking():
                    writer = JournalWriter(journal, self._problems.report, max_mb=journal_max_mb)
                    self._publisher.add_output("journal", writer)
        except PolicyError:
            self._publisher.close()
            raise
        return store, quotas


_processors: list[weakref.ref[LoopGuardProcessor]] = []


def _forget(reference: weakref.ref[LoopGuardProcessor]) -> None:
    with contextlib.suppress(ValueError):
        _processors.remove(reference)


def newest_processor() -> LoopGuardProcessor | None:
    """The last processor that was made and is still in use."""
    for reference in reversed(_processors):
        if processor := reference():
            return processor
    return None


def default_processor() -> LoopGuardProcessor:
    """The newest processor, or else one that no provider feeds, set up from the environment."""
    return newest_processor() or _standby()


@functools.cache
def _standby() -> LoopGuardProcessor:
    processor = LoopGuardProcessor()
    _forget(weakref.ref(processor))
    return processor
