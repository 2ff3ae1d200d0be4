"""Adds a span processor to whichever tracer provider the host has, or will have, and takes nothing away."""

from __future__ import annotations

from typing import Any

from opentelemetry import trace
from opentelemetry.sdk.trace import SpanProcessor, Tracer, TracerProvider
from opentelemetry.sdk.trace.sampling import DEFAULT_ON

from ._sampler import LoopGuardSampler
from ._system.faults import logger

_NOT_THE_SDK = (
    "The guard was not added, because a %s takes no span processors. Set a TracerProvider of the OpenTelemetry SDK "
    "as the global one, or set none."
)
_NOT_REPLACEABLE = (
    "There was no tracer provider, so the guard set one, and this version of OpenTelemetry lets no other replace it. "
    "If you have tracing of your own, set it up before the guard."
)


def add_processor(processor: SpanProcessor, provider: Any = None) -> bool:
    """Add it to the provider, by default the global one. If that cannot be done, log why and return False."""
    provider = provider or trace.get_tracer_provider()
    if type(provider) is trace.ProxyTracerProvider:
        provider = _TemporaryProvider.install()
    if isinstance(provider, _TemporaryProvider):
        provider.to_hand_over.append(processor)
    if isinstance(provider, TracerProvider):
        # The SDK's own method, because that of Phoenix's subclass removes its exporter.
        TracerProvider.add_span_processor(provider, processor)
    elif hasattr(provider, "add_span_processor"):
        provider.add_span_processor(processor)
    else:
        logger.warning(_NOT_THE_SDK, type(provider).__name__)
        return False
    return True


class _TemporaryProvider(TracerProvider, trace.ProxyTracerProvider):
    """Makes spans, and exports none, until the host sets a provider.

    Libraries such as Traceloop take a `ProxyTracerProvider` to mean that they should set their own.
    """

    def __init__(self) -> None:
        super().__init__(LoopGuardSampler(DEFAULT_ON))
        self.to_hand_over: list[SpanProcessor] = []

    @classmethod
    def install(cls) -> _TemporaryProvider:
        """`set_tracer_provider` works only once, so using it here would cost the host any export set up later."""
        provider, set_global = cls(), getattr(trace, "_set_tracer_provider", None)
        if set_global is None or not hasattr(trace, "_TRACER_PROVIDER"):
            logger.warning(_NOT_REPLACEABLE)
            trace.set_tracer_provider(provider)
            return provider

        def set_and_hand_over(*arguments: Any, **options: Any) -> None:
            set_global(*arguments, **options)
            while provider.to_hand_over and trace.get_tracer_provider() is not provider:
                add_processor(provider.to_hand_over.pop(0))

        vars(trace).update(_TRACER_PROVIDER=provider, _set_tracer_provider=set_and_hand_over)
        return provider

    def get_tracer(self, *arguments: Any, **options: Any) -> trace.Tracer:
        return _FollowingTracer(arguments, options)


class _FollowingTracer(trace.Tracer):
    """Starts each span on the provider that is global by then."""

    def __init__(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        self._arguments, self._options = arguments, options
        self._latest: tuple[trace.TracerProvider | None, trace.Tracer] = None, trace.NoOpTracer()

    def start_span(self, *arguments: Any, **options: Any) -> trace.Span:
        provider = trace.get_tracer_provider()
        if self._latest[0] is not provider:
            kind: Any = TracerProvider if isinstance(provider, _TemporaryProvider) else type(provider)
            self._latest = provider, kind.get_tracer(provider, *self._arguments, **self._options)
        return self._latest[1].start_span(*arguments, **options)

    start_as_current_span: Any = Tracer.start_as_current_span  # it only calls `start_span`
