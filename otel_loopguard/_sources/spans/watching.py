"""What is set up as a model call's span starts, because its end may show too little, or never come.

Some instrumentors write each message of a request as several attributes. A long chat then fills the span's 128, and the
SDK drops the reply and its token counts, or the request. Others never end the span of a stream that is left unread.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from time import time_ns
from typing import Any
from weakref import ref

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, Span
from opentelemetry.trace import Status, StatusCode

from ..values import Attributes

OVERFLOWING_KEYS = frozenset({"openinference.span.kind", "llm.request.type"})
OVERFLOWING_SCOPES = ("openinference.", "litellm")
_NO_RESOURCE = Resource.get_empty()
_CANCELLED = Status(StatusCode.ERROR, "cancelled")


def copy_writes(span: ReadableSpan, attributes: Attributes) -> Attributes | None:
    """A dict that receives all that is written to the span from now on. What is exported does not change."""
    if not isinstance(span, Span) or {"set_attribute", "set_attributes"} & vars(span).keys():
        return None
    # The span holds these functions, so they must not hold the span.
    written, get_span = dict(attributes), ref(span)

    def set_attribute(key: str, value: Any) -> None:
        if (live := get_span()) is not None:
            type(live).set_attribute(live, key, value)
            if isinstance(key, str):
                written[key] = value

    def set_attributes(attributes: Mapping[str, Any]) -> None:
        if (live := get_span()) is not None:
            type(live).set_attributes(live, attributes)
            written.update({key: value for key, value in attributes.items() if isinstance(key, str)})

    vars(span).update(set_attribute=set_attribute, set_attributes=set_attributes)
    return written


def as_cancelled(span: ReadableSpan, written: Attributes | None) -> Callable[[], ReadableSpan]:
    """A function that gives the span as if it had just been cancelled. It does not keep the span alive."""
    about = span.name, span.context, span.parent, _NO_RESOURCE
    attributes = span.attributes if written is None else written
    scope, started_ns = span.instrumentation_scope, span.start_time
    return lambda: ReadableSpan(
        *about,
        attributes=dict(attributes or {}),
        status=_CANCELLED,
        start_time=started_ns,
        end_time=time_ns(),
        instrumentation_scope=scope,
    )
