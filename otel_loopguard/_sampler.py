"""Keeps sampling from switching the guard off."""

from collections.abc import Sequence

from opentelemetry.context import Context
from opentelemetry.sdk.trace.sampling import Decision, ParentBasedTraceIdRatio, Sampler, SamplingResult
from opentelemetry.trace import Link, SpanKind, TraceState, get_current_span
from opentelemetry.util.types import Attributes


class LoopGuardSampler(Sampler):
    """Records the spans that `sampler` would drop, so that the guard sees them. Exporters still skip them."""

    def __init__(self, sampler: Sampler) -> None:
        if not isinstance(sampler, Sampler):
            raise TypeError(f"LoopGuardSampler wraps a sampler, such as ParentBasedTraceIdRatio(0.1), not {sampler!r}")
        self._sampler = sampler

    def should_sample(
        self,
        parent_context: Context | None,
        trace_id: int,
        name: str,
        kind: SpanKind | None = None,
        attributes: Attributes = None,
        links: Sequence[Link] | None = None,
        trace_state: TraceState | None = None,
    ) -> SamplingResult:
        extra = () if trace_state is None else (trace_state,)
        result = self._sampler.should_sample(parent_context, trace_id, name, kind, attributes, links, *extra)
        if result.decision is not Decision.DROP:
            return result
        # Before SDK 1.46.1 a span keeps only the start attributes that its sampler returns.
        kept = {**(attributes or {}), **result.attributes}
        state = result.trace_state or get_current_span(parent_context).get_span_context().trace_state
        return SamplingResult(Decision.RECORD_ONLY, kept, state)

    def get_description(self) -> str:
        return f"LoopGuardSampler{{{self._sampler.get_description()}}}"


def sampler_from_environment(argument: str | None) -> Sampler:
    """`OTEL_TRACES_SAMPLER=loopguard`: parent-based, exporting the share of traces in `OTEL_TRACES_SAMPLER_ARG`."""
    try:
        return LoopGuardSampler(ParentBasedTraceIdRatio(float(argument or 1)))
    except ValueError:
        raise ValueError(
            f"OTEL_TRACES_SAMPLER_ARG must be the share of traces to export, from 0 to 1, not {argument!r}"
        ) from None
