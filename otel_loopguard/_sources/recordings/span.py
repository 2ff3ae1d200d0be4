"""A span that was made in another process, in the form that the tracker takes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode, TraceFlags

from ..._core import names
from ..spans.dialects import genai
from .errors import RecordingError

_ROUNDING_NS = 2000  # Jaeger keeps a start and a duration, each in microseconds
_NO_TIME = 1  # to the tracker, 0 would mean now
_NO_RESOURCE = Resource.get_empty()
_SAMPLED = TraceFlags(TraceFlags.SAMPLED)
_UNSET = Status()
_KINDS = {kind.name: kind for kind in SpanKind}
_scope_named = lru_cache(maxsize=256)(InstrumentationScope)

_CONVERSATION_ID = "gen_ai.conversation.id"
# Gemini CLI's. Another program's conversation is many runs, which must not share one budget.
_MODEL_CALL, _TOOL_CALLS = "llm_call", "schedule_tool_calls"


class RecordedSpan(ReadableSpan):
    """Always has valid ids, and times with `0 < start_ns <= end_ns`. Give 0 for a time that is not known.

    `error` is the message of a span that failed, and `kind` is a name such as SERVER. Where a format does not say
    whether the parent is remote, the kind does.
    """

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
        error: str | None = None,
        scope: str = "",
        kind: str = "",
        dropped_attributes: int = 0,
        has_remote_parent: bool | None = None,
    ) -> None:
        if not trace_id or not span_id:
            raise RecordingError(f"the span has no {'span' if trace_id else 'trace'} id")
        self.trace_id, self.span_id = trace_id, span_id
        self.parent_id = parent_id = 0 if parent_id == span_id else parent_id
        """0 for a root."""
        is_remote = kind in ("SERVER", "CONSUMER") if has_remote_parent is None else has_remote_parent
        self.has_remote_parent = is_remote and parent_id != 0
        self.has_start, self.has_end = start_ns != 0, bool(start_ns or end_ns)
        self.start_ns = start_ns or end_ns or _NO_TIME
        self.end_ns = max(end_ns, self.start_ns)
        self.values = attributes or {}
        """The attributes themselves, where `attributes` makes a view of them."""
        self._rest = events, error, scope, kind, dropped_attributes
        super().__init__(
            name,
            SpanContext(trace_id, span_id, False, _SAMPLED),
            SpanContext(trace_id, parent_id, is_remote, _SAMPLED) if parent_id else None,
            _NO_RESOURCE,
            self.values,
            events,
            kind=_KINDS.get(kind, SpanKind.INTERNAL),
            status=_UNSET if error is None else Status(StatusCode.ERROR, error or None),
            start_time=self.start_ns,
            end_time=self.end_ns,
            instrumentation_scope=_scope_named(scope),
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
        return self.has_start and same_id.has_start and self.start_ns > same_id.start_ns + _ROUNDING_NS

    def copy(
        self, parent_id: int | None = None, start_ns: int = 0, end_ns: int = 0, attributes: dict[str, Any] | None = None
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


def join_by_conversation(span: RecordedSpan) -> None:
    """Where each model call, and each round of tool calls, is a trace, the conversation's id becomes `loopguard.id`."""
    values = span.values
    operation = values.get(genai.OPERATION)
    if not span.parent_id and operation in (_MODEL_CALL, _TOOL_CALLS) and _CONVERSATION_ID in values:
        values.setdefault(names.ID, values[_CONVERSATION_ID])
        if operation == _MODEL_CALL and "gen_ai.agent.name" in values:
            values.setdefault(names.NAME, values["gen_ai.agent.name"])
