"""A span that was made in another process, in the form that the tracker takes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, Status, StatusCode, TraceFlags

from .errors import RecordingError

# Protobuf's parser gives up at 100 nested messages, and one level of a value takes up to three.
MAX_VALUE_DEPTH = 30
TOO_DEEP = f"it is nested too deeply: the limit for an attribute's value is {MAX_VALUE_DEPTH} levels"
NO_TIME = 1
"""The start and end of a span that came with neither. To the tracker, 0 would mean now."""

_NO_RESOURCE = Resource.get_empty()
_SAMPLED = TraceFlags(TraceFlags.SAMPLED)
_STATUSES = {code.value: Status(code) for code in StatusCode}
_UNSET = Status()
_PARENT_IS_REMOTE = 0x300  # in an OTLP span's flags: that it is known, and that it is so


class RecordedSpan(ReadableSpan):
    """Always has valid ids, and times with `0 < start_ns <= end_ns`.

    The tracker refers to an open span weakly, so keep it alive from `start` to `end`.
    """

    def __init__(
        self,
        name: str,
        trace_id: int,
        span_id: int,
        parent_id: int,
        start_ns: int,
        end_ns: int,
        *,
        attributes: Mapping[str, Any] | None = None,
        events: Sequence[Event] = (),
        status: Status = _UNSET,
        scope: InstrumentationScope | None = None,
        resource: Resource = _NO_RESOURCE,
        dropped_attributes: int = 0,
        has_remote_parent: bool = False,
    ) -> None:
        if not trace_id or not span_id:
            raise RecordingError(f"the span has no {'span' if trace_id else 'trace'} id")
        self.trace_id, self.span_id = trace_id, span_id
        self.parent_id = 0 if parent_id == span_id else parent_id
        """0 for a root."""
        self.start_ns = start_ns or end_ns or NO_TIME
        self.end_ns = max(end_ns, self.start_ns)
        self._dropped_at_source = dropped_attributes
        super().__init__(
            name,
            SpanContext(trace_id, span_id, False, _SAMPLED),
            SpanContext(trace_id, self.parent_id, has_remote_parent, _SAMPLED) if self.parent_id else None,
            resource,
            attributes,
            events,
            status=status,
            start_time=self.start_ns,
            end_time=self.end_ns,
            instrumentation_scope=scope,
        )

    @property
    def dropped_attributes(self) -> int:
        return self._dropped_at_source

    def under(self, parent_id: int) -> RecordedSpan:
        """A copy with another parent."""
        return type(self)(
            self.name,
            self.trace_id,
            self.span_id,
            parent_id,
            self.start_ns,
            self.end_ns,
            attributes=dict(self.attributes or {}),
            events=self.events,
            status=self.status,
            scope=self.instrumentation_scope,
            resource=self.resource,
            dropped_attributes=self.dropped_attributes,
        )


def make_status(code: int, message: str) -> Status:
    """From OTLP's status code, whose numbers are those of the API."""
    if code == StatusCode.ERROR.value and message:
        return Status(StatusCode.ERROR, message)
    return _STATUSES.get(code, _UNSET)


def make_resource(attributes: Mapping[str, Any]) -> Resource:
    """Of the plain values only, since the SDK logs a warning for others."""
    return Resource({key: value for key, value in attributes.items() if key and isinstance(value, str | int | float)})


def says_parent_is_remote(flags: int) -> bool:
    return flags & _PARENT_IS_REMOTE == _PARENT_IS_REMOTE
