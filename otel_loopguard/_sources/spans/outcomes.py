"""Whether a loop's work came out well, as a span or an evaluation says."""

from collections.abc import Mapping
from typing import Any

from opentelemetry.sdk.trace import ReadableSpan

from ..._core import names
from ..._core.policy import Policy
from ..._system.faults import logger
from ..values import Attributes, to_number

EVALUATION_EVENT = "gen_ai.evaluation.result"
_LABELS = {
    **dict.fromkeys(("pass", "passed", "success", "correct", "true", "yes"), True),
    **dict.fromkeys(("fail", "failed", "failure", "incorrect", "false", "no"), False),
}
_MIDDLE = 0.5
_NEEDS_THRESHOLD = (
    "The evaluation %r gave %g, so its values do not run from 0 to 1, and no more of them count as outcomes. "
    "Set success_threshold in the policy to the least value that is a success."
)
_has_other_scale: set[str | None] = set()
"""The evaluations that have given a value outside 0 to 1. Their 1 may be the worst mark."""


def success_of(span: ReadableSpan, attributes: Attributes, policy: Policy) -> bool | None:
    if names.SUCCESS in attributes:
        number = to_number(attributes[names.SUCCESS])
        return None if number is None else number >= _MIDDLE
    if policy.success_evaluation is None:
        return None
    results = [attributes, *(event.attributes or {} for event in span.events if event.name == EVALUATION_EVENT)]
    verdicts = (evaluated_success(each, policy) for each in reversed(results))
    return next((verdict for verdict in verdicts if verdict is not None), None)


def evaluated_success(result: Mapping[str, Any], policy: Policy) -> bool | None:
    """From the attributes of a `gen_ai.evaluation.result`, if it is the one that the policy names."""
    if policy.success_evaluation is None or result.get("gen_ai.evaluation.name") != policy.success_evaluation:
        return None
    by_label = _LABELS.get(str(result.get("gen_ai.evaluation.score.label")).lower())
    return _passes(result.get("gen_ai.evaluation.score.value"), policy) if by_label is None else by_label


def _passes(value: object, policy: Policy) -> bool | None:
    if (number := to_number(value)) is None:
        return None
    if policy.success_threshold is not None:
        return number >= policy.success_threshold
    if policy.success_evaluation in _has_other_scale:
        return None
    if 0 <= number <= 1:
        return number >= _MIDDLE
    _has_other_scale.add(policy.success_evaluation)
    logger.warning(_NEEDS_THRESHOLD, policy.success_evaluation, number)
    return None
