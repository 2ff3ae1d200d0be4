"""Makes a short span for each warning and stop."""

import contextvars
import threading
from collections.abc import Callable

from opentelemetry import trace
from opentelemetry.context import Context

from .._core import names
from .._core.decision import Action
from .._core.loops.events import Decided, Event
from .._system.faults import Problems
from .._system.locks import is_in_finaliser
from .spans import FindSpan, decision_attributes

_NO_PROVIDER = (
    "Warnings and stops get no span of their own, because there is no global tracer provider. "
    "Pass yours: LoopGuardProcessor(tracer_provider=provider)."
)
_TOO_MANY = "Some warnings and stops get no span of their own, because a span processor is blocked or slow."
# Without an attribute under gen_ai, the Langfuse SDK does not export a span.
_AGENT_NAME = "gen_ai.agent.name"
_SAMPLED = trace.TraceFlags(trace.TraceFlags.SAMPLED)
_MAX_THREADS = 64
_HOOK_WAIT_SECONDS = 0.1
_FLUSH_WAIT_SECONDS = 1.0


class DecisionSpans:
    """Each is made on a thread of its own, since a hook that starts a span can deadlock.

    A finaliser may have interrupted a thread that holds one of the SDK's locks, and `ConcurrentMultiSpanProcessor`
    runs hooks and flushes on a pool that the new span needs too. For the same reason every wait here is short.
    """

    def __init__(self, provider: trace.TracerProvider | None, find_span: FindSpan, problems: Problems) -> None:
        self._provider, self._find_span, self._problems = provider, find_span, problems
        self._late: set[threading.Thread] = set()
        """The threads that had not ended when their hook returned."""

    def listen(self, event: Event) -> None:
        if not isinstance(event, Decided) or event.decision.action is Action.CONTINUE:
            return
        loop = event.loop
        span = self._find_span(loop.trace_id, event.span_id) or self._find_span(loop.trace_id, loop.span_id)
        # A verdict that is made on Redis's reply comes after its span is gone.
        parent = span.context if span else trace.SpanContext(loop.trace_id, event.span_id or 0, False, _SAMPLED)
        if not (parent.is_valid and parent.trace_flags.sampled):
            return
        provider = self._provider or trace.get_tracer_provider()
        if type(provider) is trace.ProxyTracerProvider:
            if span is not None:  # or else the program may have no tracing at all, which hooks do not need
                self._problems.warn(_NO_PROVIDER)
            return
        context = trace.set_span_in_context(trace.NonRecordingSpan(parent), Context())
        attributes, time_ns = {**decision_attributes(event), _AGENT_NAME: loop.title}, event.time_ns

        def make_span() -> None:
            tracer = provider.get_tracer(names.SCOPE)
            tracer.start_span(names.DECISION_SPAN, context, attributes=attributes, start_time=time_ns).end(time_ns)

        self._late -= {thread for thread in self._late.copy() if not thread.is_alive()}
        if len(self._late) >= _MAX_THREADS:
            self._problems.warn(_TOO_MANY)
            return
        try:
            thread = _run_on_thread(make_span, 0 if is_in_finaliser() else _HOOK_WAIT_SECONDS)
        except RuntimeError:  # Python is exiting, and starts no more threads
            make_span()
        else:
            if thread.is_alive():
                self._late.add(thread)

    def flush(self, timeout_seconds: float) -> bool:
        late, self._late = self._late.copy(), set()

        def export_late() -> None:
            for thread in late:
                thread.join(_FLUSH_WAIT_SECONDS)
            # The processors that come before the guard were flushed before they had these spans.
            if hasattr(provider := self._provider or trace.get_tracer_provider(), "force_flush"):
                provider.force_flush()

        try:
            return not late or not _run_on_thread(export_late, min(timeout_seconds, _FLUSH_WAIT_SECONDS)).is_alive()
        except RuntimeError:  # Python is exiting
            return False

    def close(self) -> None:
        for thread in self._late.copy():
            thread.join(_HOOK_WAIT_SECONDS)


def _run_on_thread(work: Callable[[], None], wait_seconds: float) -> threading.Thread:
    thread = threading.Thread(target=contextvars.copy_context().run, args=(work,), daemon=True)
    thread.start()
    thread.join(wait_seconds)
    return thread
