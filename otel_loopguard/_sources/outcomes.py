"""Whether a loop's work came out well, as a span or an evaluation says."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from opentelemetry.sdk.trace import ReadableSpan

from .. import _names as names
from .values import Attributes, to_number

EVALUATION_EVENT = "gen_ai.evaluation.result"
_LABELS = {
    **dict.fromkeys(("pass", "passed", "success", "correct", "true", "yes"), True),
    **dict.fromkeys(("fail", "failed", "failure", "incorrect", "false", "no"), False),
}


def success_of(span: ReadableSpan, attributes: Attributes, evaluation: str | None) -> bool | None:
    if names.SUCCESS in attributes:
        return _passes(attributes[names.SUCCESS])
    if evaluation is None:
        return None
    results = [attributes, *(event.attributes or {} for event in span.events if event.name == EVALUATION_EVENT)]
    verdicts = (evaluated_success(each, evaluation) for each in reversed(results))
    return next((verdict for verdict in verdicts if verdict is not None), None)


def evaluated_success(result: Mapping[str, Any], evaluation: str) -> bool | None:
    """From the attributes of a `gen_ai.evaluation.result`, if it is that of the evaluation."""
    if result.get("gen_ai.evaluation.name") != evaluation:
        return None
    by_label = _LABELS.get(str(result.get("gen_ai.evaluation.score.label")).lower())
    return _passes(result.get("gen_ai.evaluation.score.value")) if by_label is None else by_label


def _passes(value: object) -> bool | None:
    number = to_number(value)
    return None if number is None else number >= 0.5
