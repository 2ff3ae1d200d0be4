"""What a caller is asking about, from the ids that it gives and from where it stands."""

from __future__ import annotations

import re
from time import time_ns

from opentelemetry import context as otel_context
from opentelemetry.baggage import get_baggage
from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import get_current_span

from .. import _names as names
from .._loops.answers import Question
from .._loops.blind_spots import BlindSpot
from .._loops.identity import Account
from . import blind_spots
from .identity import identity_of
from .membership import trace_loop
from .open_spans import OpenSpan, SpanTable
from .tracker import Tracker
from .values import to_loop_id

TraceId = int | str | None

_UNSAMPLED_SPAN_KEY = otel_context.create_key("loopguard-unsampled-span")
_PRINTED_ID = re.compile(r"(?:[0-9a-f]{16}){1,2}", re.IGNORECASE)
_HEX_ID = re.compile(r"(?:0x)?[0-9a-f]{1,32}", re.IGNORECASE)


def parse_trace_id(trace_id: int | str) -> int:
    if isinstance(trace_id, str):
        if not _HEX_ID.fullmatch(trace_id.strip()):
            raise ValueError(
                f"{trace_id[:80]!r} is not a trace id, which is up to 32 hex digits. "
                "For a loopguard.id, pass loop_id=..."
            )
        return int(trace_id, 16)
    if isinstance(trace_id, bool) or not isinstance(trace_id, int):
        raise TypeError(
            f"a trace id is an int or a hex string, not a {type(trace_id).__name__}. "
            "Pass span.get_span_context().trace_id."
        )
    if not 0 <= trace_id < 1 << 128:
        raise ValueError(f"{trace_id} is not a trace id, which is a whole number of at most 128 bits")
    return trace_id


def question_for(tracker: Tracker, trace_id: TraceId = None, loop_id: str | None = None) -> Question:
    if loop_id is not None:
        return _question_by_id(tracker, to_loop_id(loop_id) or "")
    span = current_span(tracker.spans)
    if trace_id is not None:
        key = parse_trace_id(trace_id)
    else:
        key = span.trace.id if span else get_current_span().get_span_context().trace_id
    if span is not None and span.trace.id == key:
        return question_inside(tracker, span)
    if root := _open_root(tracker, key):
        return Question(key, time_ns(), trace_loop(root), accounts=_accounts(root))
    if trace_id is None and not tracker.store.find(key) and (from_baggage := to_loop_id(get_baggage(names.ID))):
        return Question(from_baggage, time_ns())
    ids = get_current_span().get_span_context()
    return Question(key, time_ns(), remote_parent=ids.span_id if ids.is_remote and ids.trace_id == key else None)


def question_inside(tracker: Tracker, span: OpenSpan) -> Question:
    loop = tracker.resolver.place_inside(span, "question").loop
    return Question(span.trace.id, time_ns(), loop, is_inside=True, accounts=_accounts(span))


def _question_by_id(tracker: Tracker, loop_id: str) -> Question:
    """A `loopguard.id`, or else any id that a decision gives: that of a trace, or of a loop's span."""
    store = tracker.store
    if not store.find(loop_id) and _PRINTED_ID.fullmatch(loop_id):
        number = int(loop_id, 16)
        if len(loop_id) == 32 and (store.find(number) or number in tracker.spans.traces):
            root = _open_root(tracker, number)
            return Question(number, time_ns(), trace_loop(root) if root else None)
        if loop := store.find_inner(loop_id.lower()):
            return Question(loop.key, time_ns(), loop, is_inside=True)
    return Question(loop_id, time_ns())


def _open_root(tracker: Tracker, trace_id: int) -> OpenSpan | None:
    trace = tracker.spans.traces.get(trace_id)
    return trace.root if trace else None


def _accounts(span: OpenSpan) -> tuple[Account, ...]:
    span.read_marks()
    return identity_of(span).accounts


def current_span(spans: SpanTable, context: Context | None = None) -> OpenSpan | None:
    current = get_current_span(context)
    known = spans.find(current.get_span_context())
    unsampled = otel_context.get_value(_UNSAMPLED_SPAN_KEY, context)
    if isinstance(unsampled, tuple) and (known is None or unsampled[1] is current):
        return spans.find(unsampled[0].context)
    return known


def with_unsampled_span(span: ReadableSpan, context: Context) -> Context:
    """Make a span of ours current for the guard alone, because the SDK does not record it."""
    return otel_context.set_value(_UNSAMPLED_SPAN_KEY, (span, get_current_span(context)), context)


def why_unseen(question: Question) -> BlindSpot | None:
    """For a question that found no loop."""
    span = get_current_span()
    if question.key == 0:
        return blind_spots.NO_TRACE
    if span.get_span_context().trace_id != question.key or span.get_span_context().is_remote:
        return None
    if span.is_recording():
        return blind_spots.NO_PROCESSOR
    return None if isinstance(span, ReadableSpan) else blind_spots.NOT_SAMPLED
