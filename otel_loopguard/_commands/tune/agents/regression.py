"""Logistic regression with a ridge penalty, by Newton's method. It is small enough to need no numpy."""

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
    problem = _Problem(examples)
    point = [start.score(problem.means), *start.weights] if start else [0.0] * (len(problem.means) + 1)
    loss, chances = problem.evaluate(point)
    for iteration in range(_MAX_ITERATIONS):
        if iteration % _ITERATIONS_FOR_EACH_CURVATURE == 0:  # it is most of the work, and changes slowly
            curvature = problem.curvature(chances)
        step = _solve(curvature, problem.gradient(point, chances))
        for halvings in range(_MAX_HALVINGS):
            moved = [value - change / 2**halvings for value, change in zip(point, step, strict=True)]
            new_loss, chances = problem.evaluate(moved)
            if new_loss <= loss:
                break
        point, gain, loss = moved, loss - new_loss, new_loss
        if gain <= _TOLERANCE * loss:
            break
    bias, *slopes = point
    return Model(bias - _dot(slopes, problem.means), slopes)


class _Problem:
    """The inputs are centred on their means, after a column of ones for the bias."""

    def __init__(self, examples: Sequence[Example]) -> None:
        inputs, self._labels, self._weights = zip(*examples, strict=True)
        total, raw = sum(self._weights), list(zip(*inputs, strict=True))
        self.means = [_dot(column, self._weights) / total for column in raw]
        centred = [[value - mean for value in column] for column, mean in zip(raw, self.means, strict=True)]
        spreads = [math.sqrt(_dot(list(map(mul, column, column)), self._weights) / total) for column in centred]
        # The bias has a slight one too, or it would grow without end where all runs succeed.
        self._penalties = [0.01, *(_PENALTY * (spread + _LEAST_SPREAD) ** 2 for spread in spreads)]
        self._columns = [[1.0] * len(examples), *centred]
        self._rows = list(zip(*self._columns, strict=True))

    def evaluate(self, point: Vector) -> tuple[float, Vector]:
        """The loss, and each example's chance of failure."""
        scores = [_dot(row, point) for row in self._rows]
        losses = [
            max(score, 0) + math.log1p(math.exp(-abs(score))) - label * score
            for score, label in zip(scores, self._labels, strict=True)
        ]
        loss = _dot(losses, self._weights) + _dot(self._penalties, list(map(mul, point, point))) / 2
        return loss, [(1 + math.tanh(score / 2)) / 2 for score in scores]

    def gradient(self, point: Vector, chances: Vector) -> Vector:
        errors = [w * (chance - label) for w, chance, label in zip(self._weights, chances, self._labels, strict=True)]
        terms = zip(self._columns, self._penalties, point, strict=True)
        return [_dot(column, errors) + penalty * value for column, penalty, value in terms]

    def curvature(self, chances: Vector) -> list[Vector]:
        """The Hessian. It is symmetric, so each row begins with what the rows above have for it."""
        variances = [weight * chance * (1 - chance) for weight, chance in zip(self._weights, chances, strict=True)]
        matrix: list[Vector] = []
        for index, column in enumerate(self._columns):
            weighted = list(map(mul, column, variances))
            matrix.append([row[index] for row in matrix] + [_dot(weighted, other) for other in self._columns[index:]])
            matrix[index][index] += self._penalties[index]
        return matrix


def _solve(matrix: list[Vector], values: Vector) -> Vector:
    """By Gauss-Jordan elimination. The matrix is positive definite, so no rows need to be swapped."""
    rows = [[*row, value] for row, value in zip(matrix, values, strict=True)]
    for index in range(len(rows)):
        pivot = [value / rows[index][index] for value in rows[index]]
        rows = [[value - row[index] * each for value, each in zip(row, pivot, strict=True)] for row in rows]
        rows[index] = pivot
    return [row[-1] for row in rows]


def _dot(first: Sequence[float], second: Sequence[float]) -> float:
    return float(sum(map(mul, first, second)))
