"""Fits the risk score, and scores each run with weights that it had no part in."""

import math
import random
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

from .cases import Case
from .regression import Example, Model, fit

FOLDS = 5
_DIGITS = 4
_LEAST_FAILURES = 10
# More examples than this hardly change some thirty weights.
_MAX_EXAMPLES = 10_000
_MAX_EXAMPLES_OF_A_RUN = 16


def score(cases: Sequence[Case], warned_share: float, on_fold: Callable[[int], None]) -> tuple[Model | None, float]:
    """Gives each case its `fold` and `highest`. Returns the model, and the score that warns that share of successes.

    With too few failures to learn from, there is no model, and no score warns.
    """
    chance = random.Random(0)
    # Sorting by outcome gives each fold its share of both.
    cases = sorted(chance.sample(cases, len(cases)), key=lambda case: case.success)
    stoppable = [case for case in cases if case.inputs]
    failures = sum(not case.success for case in stoppable)
    can_learn = min(failures, len(stoppable) - failures) >= _LEAST_FAILURES
    for index, case in enumerate(sorted(cases, key=lambda case: can_learn and not case.inputs)):
        case.fold = index % FOLDS
    if not can_learn:
        return None, math.inf
    models = _fit_without_each_fold(stoppable, chance, on_fold)
    scores = [(case, list(map(models[case.fold].score, case.inputs))) for case in stoppable]
    peaks = sorted(max(each) for case, each in scores if case.success)
    warn_at = just_above(peaks[-1 - int(warned_share * (len(peaks) - 1))])
    for case, each in scores:
        case.highest = _highest(each, warn_at)
    columns = zip(*([model.bias, *model.weights] for model in models), strict=True)
    bias, *weights = (round(sum(column) / FOLDS, _DIGITS) for column in columns)
    return Model(bias, weights), warn_at


def just_above(value: float) -> float:
    """A short number, clear of what the rounding of weights and features can add."""
    return round(value + 0.015, 2)


def _fit_without_each_fold(cases: list[Case], chance: random.Random, on_fold: Callable[[int], None]) -> list[Model]:
    per_run = max(1, min(_MAX_EXAMPLES_OF_A_RUN, _MAX_EXAMPLES // len(cases)))
    chosen = [cases[index] for index in sorted(chance.sample(range(len(cases)), min(len(cases), _MAX_EXAMPLES)))]
    examples = [(case.fold, example) for case in chosen for example in _examples(case, per_run, chance)]
    models: list[Model] = []
    for held_out in range(FOLDS):
        if len(examples) > _MAX_EXAMPLES // 2:
            on_fold(held_out + 1)
        models.append(fit([example for fold, example in examples if fold != held_out], models[-1] if models else None))
    return models


def _examples(case: Case, most: int, chance: random.Random) -> list[Example]:
    """Steps from all along the run. Each run weighs the same, or a few long failures would decide everything."""
    count, offset = min(most, len(case.inputs)), chance.random()
    indexes = (int((number + offset) * len(case.inputs) / count) for number in range(count))
    return [Example(case.inputs[index], not case.success, 1 / count) for index in indexes]


def _highest(scores: list[float], warn_at: float) -> list[float]:
    """As in `RiskWatch`, a step can stop the run only if the one before drew a warning."""
    stoppable = (now if min(before, now) >= warn_at else -math.inf for before, now in pairwise([-math.inf, *scores]))
    return list(accumulate(stoppable, max))
