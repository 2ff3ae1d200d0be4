"""A least-squares line that is updated in constant time, and the t-test of its slope."""

import math

from msgspec import Struct

_TINY = 1e-300
_MAX_TERMS = 200


class LineFit(Struct, array_like=True):
    """Fits y against 0, 1, 2, ... with Welford's updates, which stay accurate in long loops."""

    count: int = 0
    _mean: float = 0.0
    _sum_xy: float = 0.0
    _sum_yy: float = 0.0

    def add(self, y: float) -> None:
        count = self.count = self.count + 1
        before = y - self._mean
        after = before - before / count
        self._mean = y - after
        self._sum_xy += 0.5 * count * after
        self._sum_yy += before * after

    @property
    def slope(self) -> float:
        return self._sum_xy / self._sum_xx if self.count > 1 else 0.0

    @property
    def slope_error(self) -> float:
        """The standard error of the slope."""
        if self.count < 3:
            return math.inf
        return math.sqrt(self._residual_squares / (self.count - 2) / self._sum_xx)

    @property
    def scatter(self) -> float:
        """The standard deviation of the residuals."""
        return math.sqrt(self._residual_squares / self.count) if self.count else 0.0

    @property
    def p_value(self) -> float:
        """The chance of a slope at least this steep, either way, if the true line is flat."""
        if self.count < 3 or self._sum_yy < 1e-24:
            return 1.0
        # With t = slope / its standard error, df / (df + t^2) is the unexplained share of the variance.
        return _incomplete_beta((self.count - 2) / 2, 0.5, self._residual_squares / self._sum_yy)

    @property
    def _sum_xx(self) -> float:
        return self.count * (self.count**2 - 1) / 12

    @property
    def _residual_squares(self) -> float:
        return max(0.0, self._sum_yy - self.slope * self._sum_xy)


def _incomplete_beta(a: float, b: float, x: float) -> float:
    """The regularised incomplete beta function, by its continued fraction (DLMF 8.17.22)."""
    if x <= 0 or x >= 1:
        return float(x >= 1)
    if x > (a + 1) / (a + b + 2):
        return 1 - _incomplete_beta(b, a, 1 - x)
    fraction, numerator, denominator = 1.0, 1.0, 0.0
    for term in range(1, _MAX_TERMS):
        m = term // 2
        factor = -(a + m) * (a + b + m) if term % 2 else m * (b - m)
        coefficient = factor * x / ((a + term - 1) * (a + term))
        denominator = 1 / (1 + coefficient * denominator or _TINY)
        numerator = 1 + coefficient / numerator or _TINY
        fraction *= numerator * denominator
        if abs(numerator * denominator - 1) < 1e-14:
            break
    log_beta = math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)
    return math.exp(a * math.log(x) + b * math.log1p(-x) - log_beta) / (a * fraction)
