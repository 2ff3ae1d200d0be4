"""Adds the processor to the tracing that a program has: in one line, or under `opentelemetry-instrument`."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

from opentelemetry import trace as trace_api

from .. import LoopGuardProcessor, PolicyError
from .._providers import add_processor
from .._system.faults import logger

__all__ = ["LoopGuardInstrumentor"]


class _Removable(LoopGuardProcessor):
    """A provider cannot give a processor back, so this one does nothing more once it is shut down."""

    is_active = True

    def shutdown(self) -> None:
        self.is_active = False
        super().shutdown()
        for name in ("on_start", "_on_ending", "on_end", "force_flush", "shutdown"):
            setattr(self, name, lambda *_, **__: True)


class _AutoLoaded(_Removable):
    @contextmanager
    def _checking(self) -> Iterator[None]:
        try:
            yield
        except PolicyError as error:
            logger.error("A setting is wrong, so the guard uses its default: %s", error)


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
        kind = _AutoLoaded if skip_dep_check or raise_exception_on_conflict else _Removable
        processor = kind(tracer_provider=tracer_provider, **options)
        if add_processor(processor, tracer_provider):
            LoopGuardInstrumentor._installed = processor
        else:
            processor.shutdown()

    def uninstrument(self, **_: Any) -> None:
        """Shut the processor down. It sees no more spans."""
        if self._installed is not None:
            self._installed.shutdown()
