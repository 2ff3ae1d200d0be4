"""What the Python SDK's `ConsoleSpanExporter` prints, as spans."""

import re
from typing import Any

from opentelemetry.sdk.trace import Event
from opentelemetry.trace import StatusCode

from .json_fields import Object, id_in, object_in, objects_in, text_in, time_in
from .span import RecordedSpan, make_status

SPAN_START = re.compile(r'\{\s*"name": "(?:[^"\\\n]|\\.){0,2000}",\s*"context": \{\s*"trace_id": "0x')
"""The program prints to the same stream, so spans are looked for among its other output."""


def is_console_span(document: Object) -> bool:
    return "context" in document and "start_time" in document


def read_console_span(span: Object) -> RecordedSpan:
    context, status = object_in(span, "context"), object_in(span, "status")
    is_error = status.get("status_code") == "ERROR"
    return RecordedSpan(
        text_in(span, "name"),
        id_in(context, "trace_id", 16),
        id_in(context, "span_id", 8),
        id_in(span, "parent_id", 8),
        time_in(span, "start_time"),
        time_in(span, "end_time"),
        attributes=_attributes(span),
        events=tuple(
            Event(text_in(event, "name"), _attributes(event), time_in(event, "timestamp"))
            for event in objects_in(span, "events")
        ),
        status=make_status(StatusCode.ERROR.value if is_error else 0, text_in(status, "description")),
        has_remote_parent=span.get("kind") in ("SpanKind.SERVER", "SpanKind.CONSUMER"),
    )


def _attributes(parent: Object) -> dict[str, Any]:
    values = object_in(parent, "attributes").items()
    return {key: tuple(value) if isinstance(value, list) else value for key, value in values}
