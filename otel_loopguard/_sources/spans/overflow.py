"""Keeps, for the guard alone, the attributes that do not fit on a span. What is exported does not change.

Some instrumentors write each message of a request as several attributes. A long chat then fills the span's 128, and the
SDK drops the reply and its token counts, or the request.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any
from weakref import ref

from opentelemetry.sdk.trace import ReadableSpan, Span

from ..values import Attributes

_KEYS = frozenset({"openinference.span.kind", "llm.request.type"})
_SCOPES = ("openinference.", "litellm")


def watch_attributes(span: ReadableSpan, attributes: Attributes) -> Attributes | None:
    """For a span that may overflow, a dict that receives all that is written to it from now on."""
    if _KEYS.isdisjoint(attributes) and not ((scope := span.instrumentation_scope) and scope.name.startswith(_SCOPES)):
        return None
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
