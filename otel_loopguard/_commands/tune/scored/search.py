"""Picks the cheapest stop rule for one loop name, and measures that choice on runs that had no part in it."""

import math
import random
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from ...._core.convergence import Convergence
from .simulation import Case, StopRule, iterations_run, policy_without_limit

FOLDS = 10
_PATIENCES = (1, 2, 3, 4, 5, 6, 8, 10, 15, 20, 30, 50)
_EVERY_LIMIT_UP_TO = 20
_LIMIT_GROWTH = 1.25


class Figures(NamedTuple):
    iterations: int = 0
    abandoned: int = 0
    """Runs that were stopped before their best iteration."""

    def cost(self, miss_cost: float) -> float:
        return self.iterations + miss_cost * self.abandoned


def total(figures: Iterable[Figures]) -> Figures:
    return Figures(*map(sum, zip(*figures, strict=True)))


class _SimulatedRun(NamedTuple):
    stopped_at: int
    length: int
    best_iteration: int
    is_cut_short: bool


class Candidates:
    """Rules, with the figures of each in each fold. Of two that cost the same, the earlier is chosen."""

    def __init__(self, figures: dict[StopRule, list[Figures]], *, is_first_current: bool) -> None:
        self._rules, self._figures = list(figures), list(figures.values())
        self._is_first_current = is_first_current

    def choose(self, miss_cost: float) -> StopRule:
        return self._rules[self._choose(self._costs(miss_cost))]

    def cross_validate(self, miss_cost: float) -> Figures:
        """Each fold is run under the rule that would be chosen if it had not been recorded."""
        costs = self._costs(miss_cost)
        return total(
            self._figures[self._choose([row[:fold] + row[fold + 1 :] for row in costs])][fold] for fold in range(FOLDS)
        )

    def _costs(self, miss_cost: float) -> list[list[float]]:
        return [[each.cost(miss_cost) for each in row] for row in self._figures]

    def _choose(self, costs: list[list[float]]) -> int:
        """The cheapest rule. The current one is kept unless choosing also does better on held-out folds."""
        sums = [math.fsum(row) for row in costs]
        if self._is_first_current:
            held_out = [
                costs[_lowest([whole - row[fold] for whole, row in zip(sums, costs, strict=True)])][fold]
                for fold in range(len(costs[0]))
            ]
            if math.fsum(held_out) >= sums[0]:
                return 0
        return _lowest(sums)


def _lowest(costs: list[float]) -> int:
    # A miss cost with a fraction must not let rounding decide a tie.
    bound = min(costs) * (1 + 1e-12)
    return next(index for index, cost in enumerate(costs) if cost <= bound)


class Search:
    def __init__(
        self, cases: Sequence[Case], convergence: Convergence, current: StopRule, tick: Callable[[], None]
    ) -> None:
        self._convergence, self._current, self._tick = convergence, current, tick
        self._longest = max(len(case.scores) for case in cases)
        self._kinds = _assign_folds(cases)
        self._limits = _limits(self._longest, current.max_iterations)

    def rules(self) -> Candidates:
        """The current rule first, then those nearest to it, so that nothing changes without evidence."""
        current = self._current
        patiences = {current.patience, *(each for each in _PATIENCES if each < 2 * self._longest)}
        # A diverging loop is either stopped sooner than a flat one, as now, or given as long to recover.
        pairs = {
            (each, other)
            for each in patiences
            for other in (current.divergence_patience, max(each, current.divergence_patience))
        }
        nearest = sorted(pairs, key=lambda pair: (abs(pair[0] - current.patience), -pair[0], pair[1]))
        return Candidates(self._table(nearest, self._limits), is_first_current=True)

    def fixed_caps(self) -> Candidates:
        """Rules that stop at the target or at a limit, and nowhere else."""
        never = self._longest + 1
        return Candidates(self._table([(never, never)], self._limits), is_first_current=False)

    def current(self) -> Figures:
        return total(self._table([self._current[:2]], [self._current.max_iterations])[self._current])

    def _table(self, pairs: Sequence[tuple[int, int]], limits: Sequence[int | None]) -> dict[StopRule, list[Figures]]:
        outcomes = {pair: self._outcomes(*pair) for pair in pairs}
        return {
            StopRule(*pair, limit): [_figures(fold, limit) for fold in outcomes[pair]]
            for limit in limits
            for pair in pairs
        }

    def _outcomes(self, patience: int, divergence_patience: int) -> list[Counter[_SimulatedRun]]:
        policy = policy_without_limit(self._convergence, patience, divergence_patience)
        folds: list[Counter[_SimulatedRun]] = [Counter() for _ in range(FOLDS)]
        for case, copies in self._kinds:
            outcome = _SimulatedRun(
                iterations_run(case, policy), len(case.scores), case.best_iteration, case.is_cut_short
            )
            for fold, count in copies.items():
                folds[fold][outcome] += count
        self._tick()
        return folds


def _assign_folds(cases: Sequence[Case]) -> list[tuple[Case, Counter[int]]]:
    """Each different case, and how many like it are in each fold. The order of the files plays no part."""
    ordered = sorted(((repr(case.content()), case) for case in cases), key=lambda pair: pair[0])
    random.Random(0).shuffle(ordered)
    kinds: dict[str, tuple[Case, Counter[int]]] = {}
    for index, (content, case) in enumerate(ordered):
        kinds.setdefault(content, (case, Counter()))[1][index % FOLDS] += 1
    return list(kinds.values())


def _limits(longest: int, current: int | None) -> list[int | None]:
    """The current one, then the highest first, and no higher than the longest run."""
    limits, limit = {longest}, 1
    while limit < longest:
        limits.add(limit)
        limit = limit + 1 if limit < _EVERY_LIMIT_UP_TO else round(limit * _LIMIT_GROWTH)
    return [current, *sorted((each for each in limits if each != current), reverse=True)]


def _figures(outcomes: Counter[_SimulatedRun], limit: int | None) -> Figures:
    iterations = abandoned = 0
    for (stopped_at, length, best_iteration, is_cut_short), count in outcomes.items():
        ran = stopped_at if limit is None else min(stopped_at, limit)
        # A run that was cut short can count against a rule, but never for it: to stop it sooner saves nothing.
        iterations += count * (length if is_cut_short else ran)
        abandoned += count * (ran < best_iteration)
    return Figures(iterations, abandoned)
