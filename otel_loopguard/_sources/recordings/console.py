"""What the Python SDK's `ConsoleSpanExporter` prints, as spans."""

import re
from typing import Any

from opentelemetry.sdk.trace import Event

from .json_fields import Object, id_in, object_in, objects_in, text_in, time_in
from .span import RecordedSpan

SPAN_START = re.compile(r'\{\s*"name": "(?:[^"\\\n]|\\.){0,2000}",\s*"context": \{\s*"trace_id": "0x')
"""The program prints to the same stream, so spans are looked for among its other output."""


def read_console_span(span: Object) -> RecordedSpan:
    context, status = object_in(span, "context"), object_in(span, "status")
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
        error=text_in(status, "description") if status.get("status_code") == "ERROR" else None,
        kind=text_in(span, "kind").removeprefix("SpanKind."),
    )


def _attributes(parent: Object) -> dict[str, Any]:
    values = object_in(parent, "attributes").items()
    return {key: tuple(value) if isinstance(value, list) else value for key, value in values}
