"""What a caller is asking about, from the span that it is in."""

import re
from time import time_ns
from typing import Literal

from opentelemetry import context as otel_context
from opentelemetry.baggage import get_baggage
from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import get_current_span

from ..._core import names
from ..._core.loops.answers import Question
from ..._core.loops.blind_spots import NO_TRACE, BlindSpot
from ..._core.loops.identity import Identity
from ..._core.loops.reference import Key
from ..values import to_loop_id
from . import blind_spots
from .identity import identity_of
from .membership import Purpose, place_inside, trace_loop
from .open_spans import OpenSpan, SpanTable
from .tracker import Tracker

_UNSAMPLED_SPAN_KEY = otel_context.create_key("loopguard-unsampled-span")
_TRACE_ID = re.compile(r"[0-9a-fA-F]{32}")


def located(tracker: Tracker, asked: Question, purpose: Purpose) -> Question:
    """A question that has only the caller's ids, with what the open spans add."""
    spans, key = tracker.spans, asked.key
    if asked.named == "loop":
        if isinstance(key, str) and _TRACE_ID.fullmatch(key) and not tracker.store.get(key):
            key = int(key, 16) if int(key, 16) in spans.traces else key
        root = None if asked.loop else open_root(spans, key)
        return asked._replace(key=key, loop=trace_loop(root)) if root else asked
    span = current_span(spans)
    if asked.named is None:
        key = span.trace.id if span else get_current_span().get_span_context().trace_id
    if span is not None and span.trace.id == key:
        return question_inside(span, purpose, asked.named)
    if root := open_root(spans, key):
        return asked._replace(key=key, loop=trace_loop(root), accounts=_identity(root).accounts)
    if asked.named is None and not tracker.store.get(key) and (loop_id := to_loop_id(get_baggage(names.ID))):
        return Question(loop_id, asked.now_ns)
    ids = get_current_span().get_span_context()
    remote_parent = ids.span_id if ids.is_remote and ids.trace_id == key else None
    return asked._replace(key=key, remote_parent=remote_parent, if_unknown=_why_unknown(key))


def question_inside(span: OpenSpan, purpose: Purpose = "question", named: Literal["trace"] | None = None) -> Question:
    place = place_inside(span, purpose)
    identity = _identity(span)
    about = span.trace.id, time_ns(), place.loop
    return Question(*about, True, identity.accounts, span.id, place.turn, named, identity=identity)


def open_root(spans: SpanTable, key: Key) -> OpenSpan | None:
    trace = spans.traces.get(key) if isinstance(key, int) else None
    return trace.root if trace else None


def _identity(span: OpenSpan) -> Identity:
    span.read_marks()
    return identity_of(span)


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


def _why_unknown(key: Key) -> BlindSpot | None:
    span = get_current_span()
    if key == 0:
        return NO_TRACE
    if span.get_span_context().trace_id != key or span.get_span_context().is_remote:
        return None
    if span.is_recording():
        return blind_spots.NO_PROCESSOR
    return None if isinstance(span, ReadableSpan) else blind_spots.NOT_SAMPLED
