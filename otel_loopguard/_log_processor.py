"""The log-record processor, which gives the guard the content that instrumentors send as log events."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ._processor import newest_processor
from ._sources.spans.log_events import add_content, content_event, event_of
from ._sources.spans.open_spans import process_spans
from ._sources.spans.outcomes import EVALUATION_EVENT
from ._sources.spans.reading import Report
from ._system.faults import Problems

if TYPE_CHECKING:
    from opentelemetry.sdk.logs import LogRecordProcessor
else:
    try:
        from opentelemetry.sdk.logs import LogRecordProcessor
    except ImportError:  # before SDK 1.46
        from opentelemetry.sdk._logs import LogRecordProcessor


class LoopGuardLogProcessor(LogRecordProcessor):
    """Add it to your logger provider when messages are captured as log events (`EVENT_ONLY`) and not on spans.

    It hands each event's content to the `LoopGuardProcessor` that sees the event's span. It changes no record and
    no span, so the content is exported nowhere new. It passes on the evaluations that `Policy.success_evaluation`
    names, too.
    """

    def __init__(self) -> None:
        self._problems = Problems()

    def on_emit(self, log_record: Any) -> None:
        try:
            record = log_record.log_record
            name = event_of(getattr(record, "event_name", None), record.attributes)
            if name == EVALUATION_EVENT and (guard := newest_processor()):
                time_ns = record.timestamp or record.observed_timestamp
                guard._tracker.evaluate(record.trace_id, record.span_id, dict(record.attributes or {}), time_ns)
            elif event := content_event(name, None):
                span = process_spans.spans.get((record.trace_id, record.span_id))
                if span is not None and not span.is_ended:
                    span.report = span.report or Report()
                    add_content(span.report.attributes, event, record.attributes, record.body)
        except Exception as error:
            self._problems.fault("log hook", error)

    emit = on_emit  # its name in older SDKs

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return True

    def shutdown(self, timeout_millis: float = 30_000, **_: Any) -> None:
        """There is nothing to release."""
