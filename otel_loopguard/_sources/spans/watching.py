"""What is set up as a model call's span starts, because its end may show too little, or never come.

Some instrumentors write each message of a request as several attributes. A long chat then fills the span's 128, and the
SDK drops the reply and its token counts, or the request. Others never end the span of a stream that is left unread.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache
from time import time_ns
from typing import Any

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
    if not isinstance(span, Span) or {"set_attribute", "set_attributes", "_loopguard_written"} & vars(span).keys():
        return None
    # Functions set on the span would need a weak reference to it, which is dead by the time that a finaliser writes.
    written = vars(span)["_loopguard_written"] = dict(attributes)
    span.__class__ = _copying(span.__class__)
    return written


@cache
def _copying(kind: Any) -> Any:
    def set_attribute(self: Any, key: str, value: Any) -> None:
        kind.set_attribute(self, key, value)
        if isinstance(key, str):
            self._loopguard_written[key] = value

    def set_attributes(self: Any, attributes: Mapping[str, Any]) -> None:
        kind.set_attributes(self, attributes)
        self._loopguard_written.update({key: value for key, value in attributes.items() if isinstance(key, str)})

    return type(kind.__name__, (kind,), {"set_attribute": set_attribute, "set_attributes": set_attributes})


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
