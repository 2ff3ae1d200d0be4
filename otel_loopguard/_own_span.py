"""A span that this package opens, and that the guard sees whether or not the SDK records it."""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from time import time_ns
from typing import Any

from opentelemetry import context as otel_context
from opentelemetry import trace as trace_api
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, Status, StatusCode, TracerProvider

from . import _names as names
from ._engine.decision import Decision
from ._engine.policy import Policy
from ._processor import LoopGuardProcessor, default_processor, newest_processor
from ._registry.records import Loop, Node, Report, Trace
from ._sources.answers import UNRECORDED_SPAN_KEY, current_node, current_trace_id

_NO_PROVIDER = (
    "loop() has no tracer provider, so it exports no spans and does not see the model and tool spans inside it. "
    "Set the global one, or pass yours: LoopGuardProcessor(tracer_provider=provider)."
)
_SCOPE = InstrumentationScope(names.SCOPE)
_NO_RESOURCE = Resource.get_empty()


class _StandIn(ReadableSpan):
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
    """Starts when it is made, under the current span. It is not made current: attach `context` for that."""

    def __init__(self, name: str, tracer_provider: TracerProvider | None = None) -> None:
        processor = self.processor = default_processor()
        self.tracer_provider = tracer_provider or _provider_of(processor)
        self.span = self.tracer_provider.get_tracer(names.SCOPE).start_span(name)
        # With no SDK behind the provider, the current span stays: the host's own spans must not lose their parent.
        is_own = self.span.get_span_context() not in (trace_api.INVALID_SPAN_CONTEXT, _current_ids())
        self.context: Context = trace_api.set_span_in_context(self.span) if is_own else otel_context.get_current()
        if processor is newest_processor() and isinstance(self.tracer_provider, trace_api.ProxyTracerProvider):
            processor._tracker.notices.warn(_NO_PROVIDER)
        self.report = Report()
        """Told to the guard when the span ends."""
        self._stand_in: _StandIn | None = None
        ids = self.span.get_span_context()
        trace = processor._tracker.registry.traces.get(ids.trace_id)
        node = trace.nodes.get(ids.span_id) if trace else None
        if trace is None or node is None or node.span() is not self.span:  # type: ignore[comparison-overlap]
            trace, node = self._stand_in_for(name, ids)
        self._trace, self._node = trace, node
        node.report = self.report

    @property
    def trace_id(self) -> int:
        return int(self._trace.key)

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        """Set those that are not None, for the guard and on the span."""
        given = {key: value for key, value in attributes.items() if value is not None}
        self.report.attributes.update(given)
        self.span.set_attributes(given)

    def open_loop(self, policy: Policy | None) -> Loop:
        """Make the span a loop, once it has a `loopguard.name`."""
        self.report.policy = policy
        span = self._node.span()
        assert span is not None
        self._node.owner.open_loop(self._trace, self._node, span)
        assert self._node.loop is not None
        return self._node.loop

    def decision_of(self, loop: Loop) -> Decision:
        return self.processor._answers.decision_of(loop, self._trace)

    def is_stopped(self, loop: Loop) -> bool:
        return self.processor._answers.is_stopped(loop, self._trace)

    def end(self, error: BaseException | None = None, ended_ns: int | None = None) -> None:
        status = Status()
        if isinstance(error, Exception):
            status = Status(StatusCode.ERROR, type(error).__name__)
            self.span.set_status(status)
            self.span.record_exception(error)
        self.span.end(ended_ns)
        if self._stand_in is not None:
            self._stand_in.ended_ns, self._stand_in.outcome = ended_ns or time_ns(), status
            self.processor._tracker.end(self._stand_in)

    def _stand_in_for(self, name: str, ids: SpanContext) -> tuple[Trace, Node]:
        tracker = self.processor._tracker
        # Not the global random generator: the host may have seeded it, and we must not advance it.
        trace_id = ids.trace_id or current_trace_id() or secrets.randbits(128) | 1
        parent_node = current_node(tracker.registry.traces.get(trace_id))
        outer = _current_ids()
        parent = SpanContext(trace_id, parent_node.span_id, False) if parent_node else outer if outer.is_valid else None
        self._stand_in = _StandIn(name, SpanContext(trace_id, secrets.randbits(64) | 1, False), parent)
        tracker.start(self._stand_in, trace_api.set_span_in_context(trace_api.INVALID_SPAN))
        trace = tracker.registry.traces[trace_id]
        node = trace.nodes[self._stand_in.context.span_id]
        self.context = otel_context.set_value(UNRECORDED_SPAN_KEY, (trace_id, node), self.context)
        return trace, node


def _current_ids() -> SpanContext:
    return trace_api.get_current_span().get_span_context()


def _provider_of(processor: LoopGuardProcessor) -> TracerProvider:
    return processor._tracer_provider or trace_api.get_tracer_provider()
