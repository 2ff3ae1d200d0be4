"""Picks the cheapest stop rule for one loop name, and measures that choice on runs that had no part in it."""

from __future__ import annotations

import math
import random
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ...._core.policy import Policy
from ...._sources.recordings.recording import Progress
from .cases import NO_LIMIT, Case

FOLDS = 10
NEVER = sys.maxsize
_PATIENCES = (1, 2, 3, 4, 5, 6, 8, 10, 15, 20, 30, 50)
_EVERY_LIMIT_UP_TO = 20
_LIMIT_GROWTH = 1.25
_ITERATIONS_TO_SHOW_PROGRESS = 20_000


class StopRule(NamedTuple):
    """The settings that are tuned."""

    patience: int
    divergence_patience: int
    max_iterations: int | None

    @classmethod
    def of(cls, policy: Policy) -> StopRule:
        settings = policy.convergence
        return cls(settings.patience or NEVER, settings.divergence_patience, policy.budget.max_iterations)


class Figures(NamedTuple):
    iterations: int = 0
    abandoned: int = 0
    """Runs that were stopped before their best iteration."""

    def cost(self, miss_cost: float) -> float:
        return self.iterations + miss_cost * self.abandoned


def total(figures: Iterable[Figures]) -> Figures:
    return Figures(*map(sum, zip(*figures, strict=True)))


class Candidates(NamedTuple):
    """Rules, with the figures of each in each fold. Of two that cost the same, the earlier is chosen."""

    figures: dict[StopRule, list[Figures]]
    current: StopRule | None = None

    def choose(self, miss_cost: float, left_out: int | None = None) -> StopRule:
        """The cheapest rule. The current one is kept unless choosing also does better on held-out folds."""
        folds = [fold for fold in range(FOLDS) if fold != left_out]
        costs = {rule: [row[fold].cost(miss_cost) for fold in folds] for rule, row in self.figures.items()}
        sums = {rule: math.fsum(row) for rule, row in costs.items()}
        if self.current is not None:
            held_out = [
                costs[_cheapest({rule: sums[rule] - row[index] for rule, row in costs.items()})][index]
                for index in range(len(folds))
            ]
            if math.fsum(held_out) >= sums[self.current]:
                return self.current
        return _cheapest(sums)

    def cross_validate(self, miss_cost: float) -> Figures:
        """Each fold is run under the rule that would be chosen if it had not been recorded."""
        return total(self.figures[self.choose(miss_cost, left_out=fold)][fold] for fold in range(FOLDS))


def _cheapest(costs: dict[StopRule, float]) -> StopRule:
    # A miss cost with a fraction must not let rounding decide a tie.
    bound = min(costs.values()) * (1 + 1e-12)
    return next(rule for rule, cost in costs.items() if cost <= bound)


class Search:
    def __init__(self, cases: Sequence[Case], policy: Policy, progress: Progress) -> None:
        self._convergence, self._current, self._progress = policy.convergence, StopRule.of(policy), progress
        self._longest = max(len(case.scores) for case in cases)
        # Sorted first, so that the order of the files plays no part.
        self._cases = sorted(cases, key=lambda case: repr((case.is_cut_short, *case.scores)))
        random.Random(0).shuffle(self._cases)

    def rules(self) -> Candidates:
        """The current rule first, then those nearest to it, so that nothing changes without evidence."""
        current = self._current
        patiences = {current.patience, *(each for each in _PATIENCES if each < 2 * self._longest)}
        # A diverging loop is either stopped sooner than a flat one, as now, or given as long to recover.
        pairs = {(each, current.divergence_patience) for each in patiences}
        pairs |= {(each, each) for each in patiences if each > current.divergence_patience}
        nearest = sorted(pairs, key=lambda pair: (abs(pair[0] - current.patience), -pair[0], pair[1]))
        return Candidates(self._table(nearest, self._limits()), current)

    def fixed_caps(self) -> Candidates:
        """Rules that stop at the target or at a limit, and nowhere else."""
        never = self._longest + 1
        return Candidates(self._table([(never, never)], self._limits()))

    def current(self) -> Figures:
        return total(self._table([self._current[:2]], [self._current.max_iterations])[self._current])

    def _limits(self) -> list[int | None]:
        """The current one, then the highest first, and no higher than the longest run."""
        limits, limit = {self._longest}, 1
        while limit < self._longest:
            limits.add(limit)
            limit = limit + 1 if limit < _EVERY_LIMIT_UP_TO else round(limit * _LIMIT_GROWTH)
        return [self._current.max_iterations, *sorted(limits, reverse=True)]

    def _table(self, pairs: Sequence[tuple[int, int]], limits: Sequence[int | None]) -> dict[StopRule, list[Figures]]:
        outcomes = {pair: self._simulate(*pair) for pair in pairs}
        return {
            StopRule(*pair, limit): [_figures(fold, limit or NEVER) for fold in outcomes[pair]]
            for limit in limits
            for pair in pairs
        }

    def _simulate(self, patience: int, divergence_patience: int) -> list[Counter[_Outcome]]:
        """For each fold, without a limit."""
        convergence = replace(self._convergence, patience=patience, divergence_patience=divergence_patience)
        policy = Policy(convergence=convergence, budget=NO_LIMIT)
        outcomes = {
            case: _Outcome(case.iterations_under(policy), len(case.scores), case.best_iteration, case.is_cut_short)
            for case in set(self._cases)
        }
        if len(self._cases) * self._longest > _ITERATIONS_TO_SHOW_PROGRESS:
            self._progress(f"{len(self._cases):,} runs simulated with a patience of {patience:,}")
        return [Counter(outcomes[case] for case in self._cases[fold::FOLDS]) for fold in range(FOLDS)]


class _Outcome(NamedTuple):
    stopped_at: int
    length: int
    best_iteration: int
    is_cut_short: bool


def _figures(outcomes: Counter[_Outcome], limit: int) -> Figures:
    iterations = abandoned = 0
    for (stopped_at, length, best_iteration, is_cut_short), count in outcomes.items():
        ran = min(stopped_at, limit)
        # A run that was cut short can count against a rule, but never for it: to stop it sooner saves nothing.
        iterations += count * (length if is_cut_short else ran)
        abandoned += count * (ran < best_iteration)
    return Figures(iterations, abandoned)
