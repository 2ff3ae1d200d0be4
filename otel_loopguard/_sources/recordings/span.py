"""A span that was made in another process, in the form that the tracker takes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, Status, StatusCode, TraceFlags

from ..._core import names
from .errors import RecordingError

# Protobuf's parser gives up at 100 nested messages, and one level of a value takes up to three.
MAX_VALUE_DEPTH = 30
TOO_DEEP = f"it is nested too deeply: the limit for an attribute's value is {MAX_VALUE_DEPTH} levels"
ROUNDING_NS = 2000
"""Jaeger keeps a start and a duration, each in microseconds."""

_NO_TIME = 1  # to the tracker, 0 would mean now
_NO_RESOURCE = Resource.get_empty()
_SAMPLED = TraceFlags(TraceFlags.SAMPLED)
_STATUSES = {code.value: Status(code) for code in StatusCode}
_UNSET = Status()


class RecordedSpan(ReadableSpan):
    """Always has valid ids, and times with `0 < start_ns <= end_ns`. Give 0 for a time that is not known."""

    def __init__(
        self,
        name: str,
        trace_id: int,
        span_id: int,
        parent_id: int,
        start_ns: int,
        end_ns: int,
        attributes: dict[str, Any] | None = None,
        events: Sequence[Event] = (),
        status: Status = _UNSET,
        scope: tuple[str, str] = ("", ""),
        dropped_attributes: int = 0,
        has_remote_parent: bool = False,
    ) -> None:
        if not trace_id or not span_id:
            raise RecordingError(f"the span has no {'span' if trace_id else 'trace'} id")
        self.trace_id, self.span_id = trace_id, span_id
        self.parent_id = parent_id = 0 if parent_id == span_id else parent_id
        """0 for a root."""
        self.has_remote_parent = has_remote_parent and parent_id != 0
        self.has_start, self.has_end = start_ns != 0, bool(start_ns or end_ns)
        self.start_ns = start_ns or end_ns or _NO_TIME
        self.end_ns = max(end_ns, self.start_ns)
        self.values = attributes or {}
        """The attributes themselves, where `attributes` makes a view of them."""
        self._rest = events, status, scope, dropped_attributes
        super().__init__(
            name,
            SpanContext(trace_id, span_id, False, _SAMPLED),
            SpanContext(trace_id, parent_id, has_remote_parent, _SAMPLED) if parent_id else None,
            _NO_RESOURCE,
            self.values,
            events,
            status=status,
            start_time=self.start_ns,
            end_time=self.end_ns,
            instrumentation_scope=_scope(*scope),
        )

    @property
    def dropped_attributes(self) -> int:
        return self._rest[-1]

    @property
    def is_decision(self) -> bool:
        """Whether a live guard added it to the trace."""
        return self.name == names.DECISION_SPAN and names.ACTION in self.values

    def is_rerun_of(self, same_id: RecordedSpan) -> bool:
        """A seeded random generator gives a new run the ids of an old one."""
        return self.has_start and same_id.has_start and self.start_ns > same_id.start_ns + ROUNDING_NS

    def copy(
        self,
        *,
        parent_id: int | None = None,
        start_ns: int = 0,
        end_ns: int = 0,
        attributes: dict[str, Any] | None = None,
    ) -> RecordedSpan:
        """A copy with another parent, or other attributes. The times are for those that it lacks."""
        return type(self)(
            self.name,
            self.trace_id,
            self.span_id,
            self.parent_id if parent_id is None else parent_id,
            self.start_ns if self.has_start else start_ns,
            self.end_ns if self.has_end else end_ns,
            attributes or self.values,
            *self._rest,
            self.has_remote_parent and parent_id is None,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        ids = self.trace_id, self.span_id, self.parent_id
        times = self.start_ns if self.has_start else 0, self.end_ns if self.has_end else 0
        return type(self), (self.name, *ids, *times, self.values, *self._rest, self.has_remote_parent)


@lru_cache(maxsize=256)
def _scope(name: str, version: str) -> InstrumentationScope:
    return InstrumentationScope(name, version or None)


def make_status(code: int, message: str) -> Status:
    """From OTLP's status code, whose numbers are those of the API."""
    if code == StatusCode.ERROR.value and message:
        return Status(StatusCode.ERROR, message)
    return _STATUSES.get(code, _UNSET)
