"""Numerical methods that end in each way a loop can. Each yields its error after every iteration, without end."""

import math
from collections.abc import Iterator
from statistics import fmean


def gauss_seidel() -> Iterator[float]:
    """Solves a diagonally dominant system, so it converges. The error is the norm of the residual."""
    rows = ((4.0, -1.0, 0.0), (-1.0, 4.0, -1.0), (0.0, -1.0, 4.0))
    wanted = (15.0, 10.0, 10.0)
    x = [0.0, 0.0, 0.0]

    def residual(index: int) -> float:
        return wanted[index] - sum(weight * value for weight, value in zip(rows[index], x, strict=True))

    while True:
        for index in range(len(x)):
            x[index] += residual(index) / rows[index][index]
        yield math.hypot(*map(residual, range(len(x))))


def k_means() -> Iterator[float]:
    """Lloyd's algorithm settles, but no three centres fit every point. The error is the mean squared distance."""
    points = [number * number / 10 for number in range(1, 13)]
    centres = points[:3]
    while True:
        nearest = [min(centres, key=lambda centre: abs(point - centre)) for point in points]
        yield fmean((point - centre) ** 2 for point, centre in zip(points, nearest, strict=True))
        centres = [fmean(p for p, own in zip(points, nearest, strict=True) if own == centre) for centre in centres]


def newton_cycle() -> Iterator[float]:
    """Newton's method on x^3 - 2x + 2 falls into the cycle 1, 0, 1, 0. The error is the size of the function."""
    x = 1.5
    while True:
        value = x**3 - 2 * x + 2
        yield abs(value)
        x -= value / (3 * x**2 - 2)


def overshooting_descent() -> Iterator[float]:
    """Gradient descent on x^2 + 5y^2, with a step that suits x and is too long for y. The error is the loss."""
    x, y, step = 4.0, 0.02, 0.3
    while True:
        yield x**2 + 5 * y**2
        x, y = x - step * 2 * x, y - step * 10 * y
