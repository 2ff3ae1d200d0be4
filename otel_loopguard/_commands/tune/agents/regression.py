"""Logistic regression with a ridge penalty, by Newton's method. It is small enough to need no numpy."""

from __future__ import annotations

import math
from collections.abc import Sequence
from operator import mul
from typing import NamedTuple

# In runs: it takes about this many to move a weight far from zero.
_PENALTY = 5.0
# Added to each input's spread, so that one that hardly varies cannot get a huge weight.
_LEAST_SPREAD = 0.05
_MAX_ITERATIONS = 30
_ITERATIONS_FOR_EACH_CURVATURE = 3
_MAX_HALVINGS = 20
_TOLERANCE = 1e-4

Vector = list[float]


class Example(NamedTuple):
    inputs: Sequence[float]
    has_failed: bool
    weight: float


class Model(NamedTuple):
    bias: float
    weights: Vector

    def score(self, inputs: Sequence[float]) -> float:
        return self.bias + _dot(self.weights, inputs)


def fit(examples: Sequence[Example], start: Model | None = None) -> Model:
    """The score is the log-odds of failure. `start` only makes it quicker."""
    weights = [each.weight for each in examples]
    total = sum(weights)
    raw = list(zip(*(each.inputs for each in examples), strict=True))
    means = [_dot(column, weights) / total for column in raw]
    centred = [[value - mean for value in column] for column, mean in zip(raw, means, strict=True)]
    spreads = [math.sqrt(_dot(list(map(mul, column, column)), weights) / total) for column in centred]
    problem = _Problem(
        [[1.0] * len(examples), *centred],
        [float(each.has_failed) for each in examples],
        weights,
        # The bias has a slight one too, or it would grow without end where all runs succeed.
        [0.01, *(_PENALTY * (spread + _LEAST_SPREAD) ** 2 for spread in spreads)],
    )
    bias, *slopes = problem.minimise([start.score(means), *start.weights] if start else [0.0] * (len(means) + 1))
    return Model(bias - _dot(slopes, means), slopes)


def mean_of(models: Sequence[Model], digits: int) -> Model:
    columns = zip(*([model.bias, *model.weights] for model in models), strict=True)
    bias, *weights = (round(sum(column) / len(models), digits) for column in columns)
    return Model(bias, weights)


class _Problem:
    def __init__(self, columns: list[Vector], labels: Vector, weights: Vector, penalties: Vector) -> None:
        self._columns, self._labels, self._weights, self._penalties = columns, labels, weights, penalties
        self._rows = list(zip(*columns, strict=True))

    def minimise(self, point: Vector) -> Vector:
        loss, chances = self._evaluate(point)
        factor: list[Vector] = []
        for iteration in range(_MAX_ITERATIONS):
            if iteration % _ITERATIONS_FOR_EACH_CURVATURE == 0:  # it is most of the work, and changes slowly
                factor = _cholesky(self._curvature(chances))
            step = _solve(factor, self._gradient(point, chances))
            for halvings in range(_MAX_HALVINGS):
                moved = [value - change / 2**halvings for value, change in zip(point, step, strict=True)]
                new_loss, chances = self._evaluate(moved)
                if new_loss <= loss:
                    break
            point, gain, loss = moved, loss - new_loss, new_loss
            if gain <= _TOLERANCE * loss:
                break
        return point

    def _evaluate(self, point: Vector) -> tuple[float, Vector]:
        """The loss, and each example's chance of failure."""
        scores = [_dot(row, point) for row in self._rows]
        losses = [
            max(score, 0) + math.log1p(math.exp(-abs(score))) - label * score
            for score, label in zip(scores, self._labels, strict=True)
        ]
        loss = _dot(losses, self._weights) + _dot(self._penalties, list(map(mul, point, point))) / 2
        return loss, [(1 + math.tanh(score / 2)) / 2 for score in scores]

    def _gradient(self, point: Vector, chances: Vector) -> Vector:
        errors = [w * (chance - label) for w, chance, label in zip(self._weights, chances, self._labels, strict=True)]
        terms = zip(self._columns, self._penalties, point, strict=True)
        return [_dot(column, errors) + penalty * value for column, penalty, value in terms]

    def _curvature(self, chances: Vector) -> list[Vector]:
        """The lower triangle of the Hessian."""
        variances = [weight * chance * (1 - chance) for weight, chance in zip(self._weights, chances, strict=True)]
        triangle = []
        for index, column in enumerate(self._columns):
            weighted = list(map(mul, column, variances))
            triangle.append([_dot(weighted, other) for other in self._columns[: index + 1]])
            triangle[index][index] += self._penalties[index]
        return triangle


def _cholesky(triangle: list[Vector]) -> list[Vector]:
    factor: list[Vector] = []
    for given in triangle:
        row = _solve_lower(factor, given)
        factor.append([*row, math.sqrt(given[-1] - _dot(row, row))])
    return factor


def _solve(factor: list[Vector], values: Vector) -> Vector:
    # The transpose, with its rows and columns reversed, is again a lower triangle.
    last = len(factor) - 1
    mirrored = [[factor[last - column][last - row] for column in range(row + 1)] for row in range(last + 1)]
    return _solve_lower(mirrored, _solve_lower(factor, values)[::-1])[::-1]


def _solve_lower(triangle: list[Vector], values: Vector) -> Vector:
    solution: Vector = []
    for row, value in zip(triangle, values, strict=False):
        solution.append((value - _dot(row, solution)) / row[-1])
    return solution


def _dot(first: Sequence[float], second: Sequence[float]) -> float:
    return float(sum(map(mul, first, second)))
