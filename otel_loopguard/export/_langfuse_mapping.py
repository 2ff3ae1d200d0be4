"""What the guard wrote, in Langfuse's terms. Langfuse keeps no span events, and filters only on its own metadata."""

import hashlib
import math
import re
import threading
import uuid
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timezone
from typing import Any, NamedTuple, cast

from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext

from .._core import names
from .._core.decision import Action, Reason
from .._system.latest import Latest

Attributes = Mapping[str, Any]

_PREFIX = "loopguard."
_OBSERVATION_METADATA, _TRACE_METADATA = "langfuse.observation.metadata.", "langfuse.trace.metadata."
_OUTCOME, _STATES = "loopguard.outcome", "loopguard.states"
_COMPLETED = "completed"
_TRACE_KEYS = (names.LOOP_NAME, names.MODE)
_ENVIRONMENT_KEYS = ("langfuse.environment", "deployment.environment.name", "deployment.environment")
_RESERVED_PREFIX = re.compile(r"^(?:langfuse[-_]?)+")
_VALID_ENVIRONMENT = re.compile(r"[a-z0-9_-]+")
_MAX_ENVIRONMENT = 40


class _Outcome(NamedTuple):
    rank: tuple[bool, int]
    """Of a trace's loops, a stopped one counts first, and then an outer one."""
    metadata: dict[str, Any]


class _WithAttributes:
    """Stands for a span with more attributes, because other exporters share the span itself."""

    def __init__(self, span: ReadableSpan, added: Attributes) -> None:
        self._span = span
        self.attributes = {**added, **(span.attributes or {})}  # what the application set wins

    def __getattr__(self, name: str) -> Any:
        return getattr(self._span, name)


class Mapper:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._outcomes: Latest[int, _Outcome] = Latest()
        """By trace, until its root comes: that is the observation which Langfuse lists and filters."""
        self._has_decision_spans = False

    def observations_of(self, spans: Sequence[ReadableSpan]) -> list[ReadableSpan]:
        with self._lock:
            self._has_decision_spans |= any(span.name == names.DECISION_SPAN for span in spans)
            if not self._has_decision_spans:  # a guard with no tracer provider can only write events
                spans = [each for span in spans for each in (*_decision_spans_from_events(span), span)]
            return [self._observation_of(span) for span in spans]

    def _observation_of(self, span: ReadableSpan) -> ReadableSpan:
        attributes = span.attributes or {}
        ours = {key: value for key, value in attributes.items() if key.startswith(_PREFIX)}
        added = _metadata(_OBSERVATION_METADATA, {**_states(span.events), **ours})
        if span.name == names.DECISION_SPAN and names.ACTION in ours:
            added |= _guardrail(ours)
        added |= self._trace_metadata(span, ours)
        return cast(ReadableSpan, _WithAttributes(span, added)) if added else span

    def _trace_metadata(self, span: ReadableSpan, ours: Attributes) -> dict[str, Any]:
        trace_id = span.context.trace_id
        known, own = self._outcomes.get(trace_id), _outcome_of(span, ours)
        if own is not None and (known is None or own.rank >= known.rank):
            known = self._outcomes[trace_id] = own
        is_root = span.parent is None or span.parent.is_remote
        if is_root:
            self._outcomes.pop(trace_id, None)
        # "completed" waits for the root, because a later loop may yet be stopped.
        return known.metadata if known is not None and (is_root or (known is own and known.rank[0])) else {}


def scores_of(spans: Sequence[ReadableSpan]) -> list[dict[str, Any]]:
    """Bodies for the scores API. A loop's stop and its end give the same ids, so the later replaces the earlier."""
    scores: dict[str, dict[str, Any]] = {}
    for span in spans:
        attributes = span.attributes or {}
        if (outcome := _outcome_code(span, attributes)) is None:
            continue
        trace_id = f"{span.context.trace_id:032x}"
        loop_id = attributes.get(names.LOOP_ID) or attributes.get(names.ID) or f"{span.context.span_id:016x}"
        ended = datetime.fromtimestamp((span.end_time or 0) / 1e9, timezone.utc)
        shared = {
            "traceId": trace_id,
            "comment": attributes.get(names.MESSAGE),
            "environment": _environment(span),
            "metadata": _metadata("", {key: attributes[key] for key in _TRACE_KEYS if key in attributes}),
        }
        values = [("loopguard_outcome", "CATEGORICAL", outcome)]
        if isinstance(best := attributes.get(names.BEST_VALUE), int | float) and math.isfinite(best):
            values.append(("loopguard_best_value", "NUMERIC", best))  # type: ignore[arg-type]
        for name, data_type, value in values:
            score_id = str(uuid.uuid5(uuid.NAMESPACE_OID, f"{trace_id}/{loop_id!a}/{name}"))
            body = {"id": score_id, "name": name, "dataType": data_type, "value": value, **shared}
            score = scores.setdefault(score_id, {"timestamp": ended.isoformat(timespec="milliseconds")})
            score.update({key: each for key, each in body.items() if each is not None})
    return list(scores.values())


def _metadata(prefix: str, attributes: Attributes) -> dict[str, Any]:
    """Langfuse filters on top-level keys only, so these have no dots."""
    return {prefix + key.replace(".", "_"): value for key, value in attributes.items()}


def _states(events: Sequence[Event]) -> dict[str, Any]:
    """An iteration has its own event. Before SDK 1.46.1 the loop's span has one for each change of state."""
    states = [event.attributes for event in events if event.name == names.STATE_EVENT and event.attributes]
    if len(states) < 2:
        return dict(states[0]) if states else {}
    return {_STATES: ", ".join(f"{each.get(names.ITERATION)!s}: {each.get(names.STATE)!s}" for each in states)}


def _guardrail(decision: Attributes) -> dict[str, Any]:
    action, reason = decision[names.ACTION], decision.get(names.REASON)
    is_observed = decision.get(names.MODE) == "observe"
    level = "ERROR" if action == Action.STOP and not is_observed else "WARNING"
    verdict = f"would {action}" if is_observed else action
    return {
        "langfuse.observation.type": "guardrail",
        "langfuse.observation.level": "DEFAULT" if reason == Reason.TARGET_MET else level,
        "langfuse.observation.status_message": f"{verdict} ({reason}): {decision.get(names.MESSAGE, '')}",
    }


def _outcome_code(span: ReadableSpan, attributes: Attributes) -> str | None:
    """The reason for a stop, or "completed" on the span of a loop that ended without one."""
    if names.LOOP_DEPTH not in attributes:
        return None
    if attributes.get(names.ACTION) == Action.STOP:
        return str(attributes.get(names.REASON))
    return None if span.name == names.DECISION_SPAN else _COMPLETED


def _outcome_of(span: ReadableSpan, ours: Attributes) -> _Outcome | None:
    if (code := _outcome_code(span, ours)) is None:
        return None
    depth = ours.get(names.LOOP_DEPTH)
    # Under names of their own: on a root, they would hide the observation's metadata.
    details = {f"{_OUTCOME}.{key.removeprefix(_PREFIX)}": ours[key] for key in _TRACE_KEYS if key in ours}
    rank = ours.get(names.ACTION) == Action.STOP, -depth if isinstance(depth, int) else 0
    return _Outcome(rank, _metadata(_TRACE_METADATA, {_OUTCOME: code, **details}))


def _decision_spans_from_events(span: ReadableSpan) -> Iterator[ReadableSpan]:
    for index, event in enumerate(span.events):
        if event.name == names.DECISION_EVENT:
            parent = SpanContext(span.context.trace_id, span.context.span_id, False, span.context.trace_flags)
            digest = hashlib.blake2b(f"{parent.span_id}/{index}".encode(), digest_size=8).digest()
            yield ReadableSpan(
                names.DECISION_SPAN,
                SpanContext(parent.trace_id, int.from_bytes(digest, "big") | 1, False, parent.trace_flags),
                parent,
                span.resource,
                dict(event.attributes or {}),
                start_time=event.timestamp,
                end_time=event.timestamp,
                instrumentation_scope=InstrumentationScope(names.SCOPE),
            )


def _environment(span: ReadableSpan) -> str | None:
    """That of the trace, as Langfuse spells it. Without it, Langfuse hides the score from that environment."""
    attributes = {**span.resource.attributes, **(span.attributes or {})}
    found = next((str(attributes[key]) for key in _ENVIRONMENT_KEYS if attributes.get(key)), "")
    found = _RESERVED_PREFIX.sub("", found.lower())[:_MAX_ENVIRONMENT]
    return found if _VALID_ENVIRONMENT.fullmatch(found) else None
