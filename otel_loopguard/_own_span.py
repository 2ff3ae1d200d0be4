"""A span that this package opens, and that the guard sees whether or not the SDK records it."""

import secrets
from collections.abc import Mapping
from contextvars import ContextVar, Token
from time import time_ns
from typing import Any

from opentelemetry import context as otel_context
from opentelemetry import trace as trace_api
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, Status, StatusCode, TracerProvider

from ._core import names
from ._core.policy import Policy
from ._processor import LoopGuardProcessor, default_processor, newest_processor
from ._sources.spans.open_spans import OpenSpan, process_spans
from ._sources.spans.questions import current_span, with_unsampled_span
from ._sources.spans.reading import Report

_NO_PROVIDER = (
    "loop() has no tracer provider, so it exports no spans and does not see the model and tool spans inside it. "
    "Set the global one, or pass yours: LoopGuardProcessor(tracer_provider=provider)."
)
_SCOPE = InstrumentationScope(names.SCOPE)
_NO_RESOURCE = Resource.get_empty()
_attached: ContextVar[bool] = ContextVar("loopguard-attached")


class _UnsampledSpan(ReadableSpan):
    """Takes the place of a span that is not sampled, or that no processor has seen."""

    def __init__(self, name: str, context: SpanContext, parent: SpanContext | None) -> None:
        super().__init__(name, context, parent, _NO_RESOURCE, start_time=time_ns(), instrumentation_scope=_SCOPE)
        self.ended_ns: int | None = None
        self.outcome = Status()

    @property
    def end_time(self) -> int | None:
        return self.ended_ns

    @property
    def status(self) -> Status:
        return self.outcome


class OwnSpan:
    """Starts when it is made, under the current span or `parent`. `attach` makes it current."""

    def __init__(
        self,
        name: str,
        tracer_provider: TracerProvider | None = None,
        parent: Context | None = None,
        *,
        processor: LoopGuardProcessor | None = None,
    ) -> None:
        parent, needs_spans = otel_context.get_current() if parent is None else parent, processor is None
        processor = self.processor = processor or default_processor()
        self.tracer_provider = tracer_provider or processor._tracer_provider or trace_api.get_tracer_provider()
        has_no_provider = type(self.tracer_provider) is trace_api.ProxyTracerProvider
        if needs_spans and has_no_provider and processor is newest_processor():
            processor._problems.warn(_NO_PROVIDER)
        self.span = self.tracer_provider.get_tracer(names.SCOPE).start_span(name, parent)
        ids, outer_ids = self.span.get_span_context(), trace_api.get_current_span(parent).get_span_context()
        # With no SDK behind the provider, the current span stays: the host's own spans must not lose their parent.
        self._is_own = ids not in (trace_api.INVALID_SPAN_CONTEXT, outer_ids)
        self._unsampled: _UnsampledSpan | None = None
        self._tokens: tuple[Token[bool], Any] | None = None
        known = process_spans.find(ids) if self._is_own else None
        seen = known.span() if known else None
        # Logfire and Phoenix hand out a wrapper of the span that the processor saw, and ids can repeat.
        if known is None or seen is None or seen.start_time != getattr(self.span, "start_time", None):
            known = self._start_unsampled(name, ids, outer_ids, parent)
        self.known, self.context = known, self.set_in(parent)
        self.report = known.report = Report()
        """Told to the guard when the span ends."""

    @property
    def trace_id(self) -> int:
        return self.known.trace.id

    def attach(self) -> None:
        self._tokens = _attached.set(True), otel_context.attach(self.context)

    def detach(self) -> None:
        tokens, self._tokens = self._tokens, None
        if tokens is not None:
            try:
                _attached.reset(tokens[0])
            except ValueError:
                return  # a generator was resumed in another task or thread, where nothing of ours is attached
            otel_context.detach(tokens[1])

    def set_in(self, context: Context) -> Context:
        context = trace_api.set_span_in_context(self.span, context) if self._is_own else context
        return context if self._unsampled is None else with_unsampled_span(self._unsampled, context)

    def set_policy(self, policy: Policy | None) -> None:
        """For the loop that this span is."""
        self.report.policy = policy
        if policy is not None:
            process_spans.loop_quota_keys.update(quota.per for quota in policy.quotas)

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        """Set those that are not None, for the guard and on the span."""
        given = {key: value for key, value in attributes.items() if value is not None}
        self.report.attributes.update(given)
        self.span.set_attributes(given)

    def end(self, error: BaseException | None = None, ended_ns: int | None = None) -> None:
        self.detach()
        status = Status()
        if isinstance(error, Exception):
            status = Status(StatusCode.ERROR, type(error).__name__)
            self.span.set_status(status)
            self.span.record_exception(error)
        self.span.end(ended_ns)
        if self._unsampled is not None:
            self._unsampled.ended_ns, self._unsampled.outcome = ended_ns or time_ns(), status
            self.processor._tracker.end(self._unsampled)

    def _start_unsampled(self, name: str, ids: SpanContext, outer_ids: SpanContext, parent: Context) -> OpenSpan:
        outer = current_span(process_spans, parent)
        if outer is not None and ids.trace_id in (0, outer.trace.id, outer_ids.trace_id):
            outer_ids = SpanContext(outer.trace.id, outer.id, False)
        # Not the global random generator: the host may have seeded it, and we must not advance it.
        trace_id = outer_ids.trace_id or ids.trace_id or secrets.randbits(128) | 1
        own_ids = SpanContext(trace_id, secrets.randbits(64) | 1, False)
        self._unsampled = _UnsampledSpan(name, own_ids, outer_ids if outer_ids.is_valid else None)
        self.processor._tracker.start(self._unsampled, trace_api.set_span_in_context(trace_api.INVALID_SPAN, parent))
        return process_spans.spans[trace_id, own_ids.span_id]
