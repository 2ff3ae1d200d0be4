"""Adds the processor to the tracing that a program has: in one line, or under `opentelemetry-instrument`."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

from opentelemetry import trace as trace_api
from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor

from .. import LoopGuardProcessor, PolicyError
from .._providers import add_processor
from .._system.faults import logger

__all__ = ["LoopGuardInstrumentor"]


class LoopGuardInstrumentor:
    """Has the methods of OpenTelemetry's instrumentors, without needing their package. Instances share one state."""

    _installed: ClassVar[_Removable | None] = None

    @property
    def is_instrumented_by_opentelemetry(self) -> bool:
        return self._installed is not None and self._installed.is_active

    def instrumentation_dependencies(self) -> Collection[str]:
        return ()

    def instrument(
        self,
        *,
        tracer_provider: trace_api.TracerProvider | None = None,
        skip_dep_check: bool = False,
        raise_exception_on_conflict: bool = False,
        **options: Any,
    ) -> None:
        """Add a `LoopGuardProcessor(**options)` to the provider, by default the global one. It is done only once.

        With no global provider, spans are made for the guard alone, until the program sets one.

        Raises:
            PolicyError: A setting is wrong. Under `opentelemetry-instrument` it is logged, and its default is used.
        """
        if self.is_instrumented_by_opentelemetry:
            if options:
                logger.warning("The guard is already instrumented, so these settings are ignored. Uninstrument first.")
            return
        options.pop("logger_provider", None)  # some distributions give it to every instrumentor
        # The loader passes one of these, and an error would keep it from loading the host's other instrumentors.
        kind = _AutoLoaded if skip_dep_check or raise_exception_on_conflict else LoopGuardProcessor
        processor = _Removable(kind(tracer_provider=tracer_provider, **options))
        if add_processor(processor, tracer_provider):
            LoopGuardInstrumentor._installed = processor
        else:
            processor.shutdown()

    def uninstrument(self, **_: Any) -> None:
        """Shut the processor down. It sees no more spans."""
        installed, LoopGuardInstrumentor._installed = self._installed, None
        if installed is not None:
            installed.shutdown()


class _AutoLoaded(LoopGuardProcessor):
    @contextmanager
    def _checking(self) -> Iterator[None]:
        try:
            yield
        except PolicyError as error:
            logger.error("A setting is wrong, so the guard uses its default: %s", error)


class _Removable(SpanProcessor):
    """A provider cannot give a processor back."""

    def __init__(self, processor: LoopGuardProcessor) -> None:
        self._processor: LoopGuardProcessor | None = processor

    @property
    def is_active(self) -> bool:
        return self._processor is not None

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        if processor := self._processor:
            processor.on_start(span, parent_context)

    def _on_ending(self, span: Span) -> None:
        if processor := self._processor:
            processor._on_ending(span)

    def on_end(self, span: ReadableSpan) -> None:
        if processor := self._processor:
            processor.on_end(span)

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        processor = self._processor
        return processor is None or processor.force_flush(timeout_millis)

    def shutdown(self) -> None:
        processor, self._processor = self._processor, None
        if processor is not None:
            processor.shutdown()
