"""Fits the risk score, and scores each run with weights that it had no part in."""

from __future__ import annotations

import math
import random
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from . import regression
from .cases import Case
from .regression import Example, Model

FOLDS = 5
_DIGITS = 4
_LEAST_FAILURES = 10
# More examples than this hardly change some thirty weights.
_MAX_EXAMPLES = 10_000
_MAX_EXAMPLES_OF_A_RUN = 16


@dataclass(frozen=True, slots=True)
class ScoredCase:
    case: Case
    fold: int
    highest: list[float]
    """After each step, the highest `stop_at` that would have stopped the run by then."""

    @property
    def peak(self) -> float:
        return self.highest[-1] if self.highest else -math.inf

    def stop_step(self, stop_at: float) -> int:
        return bisect_left(self.highest, stop_at) + 1 if self.peak >= stop_at else self.case.steps


@dataclass(frozen=True, slots=True)
class Scoring:
    cases: list[ScoredCase]
    model: Model | None = None
    """None with too few failures to learn from."""
    warn_at: float = math.inf


def score(cases: Sequence[Case], warned_share: float, on_fold: Callable[[], None]) -> Scoring:
    """`warned_share` is the share of the successful runs that may be warned."""
    chance = random.Random(0)
    # Sorting by outcome gives each fold its share of both.
    cases = sorted(chance.sample(cases, len(cases)), key=lambda case: case.success)
    outcomes = [case.success for case in cases if case.inputs]
    if min(outcomes.count(False), outcomes.count(True)) < _LEAST_FAILURES:
        return Scoring([ScoredCase(case, index % FOLDS, []) for index, case in enumerate(cases)])
    cases.sort(key=lambda case: not case.inputs)
    per_run = max(1, min(_MAX_EXAMPLES_OF_A_RUN, _MAX_EXAMPLES // len(outcomes)))
    chosen = set(chance.sample(range(len(outcomes)), min(len(outcomes), _MAX_EXAMPLES)))
    examples = [(index % FOLDS, each) for index in sorted(chosen) for each in _examples(cases[index], per_run, chance)]
    models: list[Model] = []
    for held_out in range(FOLDS):
        training = [example for fold, example in examples if fold != held_out]
        models.append(regression.fit(training, models[-1] if models else None))
        on_fold()
    scores = [list(map(models[index % FOLDS].score, case.inputs)) for index, case in enumerate(cases)]
    peaks = sorted(max(each) for each, case in zip(scores, cases, strict=True) if case.success and each)
    warn_at = just_above(peaks[-1 - int(warned_share * (len(peaks) - 1))])
    scored = [ScoredCase(case, index % FOLDS, _highest(scores[index], warn_at)) for index, case in enumerate(cases)]
    return Scoring(scored, regression.mean_of(models, _DIGITS), warn_at)


def just_above(value: float) -> float:
    """A short number, clear of what the rounding of weights and features can add."""
    return round(value + 0.015, 2)


def _examples(case: Case, most: int, chance: random.Random) -> list[Example]:
    """Steps from all along the run. Each run weighs the same, or a few long failures would decide everything."""
    count, offset = min(most, len(case.inputs)), chance.random()
    indexes = (int((number + offset) * len(case.inputs) / count) for number in range(count))
    return [Example(case.inputs[index], not case.success, 1 / count) for index in indexes]


def _highest(scores: list[float], warn_at: float) -> list[float]:
    """As in `RiskWatch`, a step can stop the run only if the one before drew a warning."""
    stoppable = (now if min(before, now) >= warn_at else -math.inf for before, now in pairwise([-math.inf, *scores]))
    return list(accumulate(stoppable, max))
