"""A streamed call can outlive its request. If the host stops reading it, some instrumentors never end its span."""

from __future__ import annotations

from collections.abc import Callable
from time import time_ns

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import Status, StatusCode

from ..._core.loops.facts import Ending, Fact, LoopClosed
from ..._core.loops.reference import LoopRef
from ..values import Attributes
from .open_spans import OpenSpan
from .reading import Reading

_NO_RESOURCE = Resource.get_empty()
_CANCELLED = Status(StatusCode.ERROR, "cancelled")


def as_cancelled(span: ReadableSpan, written: Attributes | None) -> Callable[[], ReadableSpan]:
    """A function that gives the span as if it had just been cancelled. It does not keep the span alive."""
    name, ids, parent, attributes = (
        span.name,
        span.context,
        span.parent,
        span.attributes if written is None else written,
    )
    scope, started_ns = span.instrumentation_scope, span.start_time
    return lambda: ReadableSpan(
        name,
        ids,
        parent,
        resource=_NO_RESOURCE,
        attributes=dict(attributes or {}),
        status=_CANCELLED,
        start_time=started_ns,
        end_time=time_ns(),
        instrumentation_scope=scope,
    )


def closing_of_request(span: OpenSpan, ended: ReadableSpan, reading: Reading, loop: LoopRef) -> list[Fact]:
    """A last reply that comes after the request's span has ended ends its loop, which nothing else would."""
    *_, root = span.outwards()
    model = reading.model
    if loop.kind != "trace" or not root.is_ended or model is None or model.requested or model.wants_tools:
        return []
    ending: Ending = "completed" if ended.status.is_ok else "failed"
    return [LoopClosed(loop, ended.end_time or 0, span.id, ending=ending, may_resume=True)]
