"""The span processor, which gives a guard the facts of live spans."""

import contextlib
import functools
import weakref
from typing import Any, cast

from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor

from ._core.loops.answers import Question
from ._guard.core import GuardCore
from ._guard.guard import Guard, Purpose
from ._guard.ids import TraceId, question_about
from ._sources import catalogue
from ._sources.spans.open_spans import process_spans
from ._sources.spans.questions import located, open_root
from ._sources.spans.tracker import Tracker


class LoopGuardProcessor(Guard, SpanProcessor):
    """Judges loops from their spans. Add it to your tracer provider; then ask `should_stop`.

    It is a `Guard`, with the same arguments, whose questions and commands default to the current span's loop.
    """

    _ends_early: bool

    @property
    def guard(self) -> Guard:
        """For whatever takes a `Guard`."""
        return self

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        self._tracker.start(span, parent_context)

    def _on_ending(self, span: Span) -> None:
        # The SDK calls this from 1.40, but keeps what is written here only from 1.46.1.
        if self._ends_early:
            self._tracker.end(span)
        elif span.is_recording():
            self._ends_early = True
            self._tracker.end(span)

    def on_end(self, span: ReadableSpan) -> None:
        if not self._ends_early:
            self._tracker.end(span)

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        """Write out what the journal and Redis have not got yet. Alerts get a second at most."""
        catalogue.finish_waiting_work()
        return self.flush(timeout_millis / 1000)

    def shutdown(self) -> None:
        """Verdicts stay readable afterwards."""
        _forget(weakref.ref(self))
        self.close()

    def _finish_set_up(self, *, is_configured: bool) -> None:
        self._tracker = Tracker(self._core, process_spans, is_configured=is_configured)
        self._ends_early = False
        if self._core.has_journal or self._core.store.is_shared:
            catalogue.load()  # both keep each call's cost
        _processors.append(weakref.ref(self, _forget))

    def _find_span(self, trace_id: int, span_id: int | None) -> ReadableSpan | None:
        return process_spans.find_span(trace_id, span_id)

    def _ask(self, trace_id: TraceId, loop_id: str | None, purpose: Purpose = "question") -> tuple[GuardCore, Question]:
        """With several processors in one process, the one that counts a trace answers for it."""
        question = located(self._tracker, question_about(self._core.store, trace_id, loop_id), purpose)
        root = open_root(self._tracker.spans, question.key)
        return cast(GuardCore, root.owner.recorder) if root else self._core, question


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


def processor_of(guard: Guard | None) -> LoopGuardProcessor:
    """The guard as one that finds the caller's loop by the current span. Without one, the default processor."""
    if guard is None or isinstance(guard, LoopGuardProcessor):
        return guard or default_processor()
    guard._with_spans = guard._with_spans or _GuardWithSpans(guard)
    return cast(LoopGuardProcessor, guard._with_spans)


class _GuardWithSpans(LoopGuardProcessor):
    """Adds a tracker to a plain guard, whose other parts it uses. It answers for every trace itself."""

    def __init__(self, guard: Guard) -> None:
        self._guard, self._tracker = guard, Tracker(guard._core, process_spans)

    def __getattr__(self, name: str) -> Any:
        # A copy is asked for attributes before it has `_guard`, and plain access would recurse.
        return getattr(object.__getattribute__(self, "_guard"), name)

    def _ask(self, trace_id: TraceId, loop_id: str | None, purpose: Purpose = "question") -> tuple[GuardCore, Question]:
        return self._core, super()._ask(trace_id, loop_id, purpose)[1]


@functools.cache
def _standby() -> LoopGuardProcessor:
    processor = LoopGuardProcessor()
    _forget(weakref.ref(processor))
    return processor
