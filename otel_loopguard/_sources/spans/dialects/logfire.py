"""Logfire reports a streamed call twice: in a span that ends as the stream opens, and in a log when it closes."""

from __future__ import annotations

from opentelemetry.sdk.trace import ReadableSpan

from ...usage import first_amount
from ...values import Attributes

REQUEST = "request_data"
_SPAN_TYPE = "logfire.span_type"
# The response's model is none of these, because Logfire copies it from the request.
_OUTCOME_PREFIXES = ("gen_ai.response.id", "gen_ai.usage.", "gen_ai.output.", "response_data", "error.type")


def only_opens_a_stream(attributes: Attributes) -> bool:
    return attributes.get(_SPAN_TYPE) == "span" and not any(key.startswith(_OUTCOME_PREFIXES) for key in attributes)


def stream_started_ns(span: ReadableSpan, attributes: Attributes) -> int | None:
    """A log has no length, so it states how long the stream took."""
    seconds = first_amount(attributes, "duration") if attributes.get(_SPAN_TYPE) == "log" else None
    return max(0, span.end_time - int(seconds * 1e9)) if seconds and span.end_time else None
