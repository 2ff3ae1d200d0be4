"""The convergence classifier, and the rule that says when a scored loop is over."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import Struct, field

from .checks import check_count, check_number
from .decision import Finding, Reason, State, Trend
from .line_fit import LineFit

# A ratio to or from zero has no logarithm, so such a step counts as one decade.
_ZERO_CROSSING_DECADES = 1.0
_MAX_DECADES = 300.0
_ROUNDING = 1e-9
_FALLING = {False: State.CONVERGING, True: State.FAST_CONVERGE}
"""By whether the error has fallen far."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Convergence:
    """When a loop with an error signal or a score is over."""

    target: float | None = None
    """Good enough, unless a span has `loopguard.target`. None is 0 for an error, and no target for a score."""
    patience: int | None = 5
    """Stop after this many iterations without a new best. Real loops break through after four flat ones.

    None never warns of a trend or stops for one. The target still ends the loop.
    """
    warn_after: int = 3
    """Warn after this many, and always before the stop."""
    divergence_patience: int = 2
    """The same as `patience` for a diverging loop."""
    divergence_ratio: float = 1.3
    """How many times worse than the best a rising error must be to count as diverging."""
    trend_patience: float = 2.0
    """Multiplies `patience` while a noisy error still has a significant downward trend."""
    flat_gain: float = 0.95
    """After twice `patience` iterations, a noisy error whose fitted gain is surely above this has stalled."""
    recovery_steps: int = 3
    """This many improvements in a row put off a stop, even if they are no new best."""
    min_improvement: float = 0.0
    """The share by which a new best must beat the last one to count as progress."""
    significance: float = 0.05
    """The p-value under which a trend is real."""
    fast_reduction: float = 0.1
    """An improving error at or under this share of the first one is FAST_CONVERGE."""
    oscillation_scatter: float = 0.1
    """The scatter since the best, in decades, from which a see-saw is OSCILLATING and not STALLING."""
    gain_smoothing: float = 0.5
    """The weight of the newest gain in the moving average behind the gain margin."""

    def __post_init__(self) -> None:
        for name in ("patience", "warn_after", "divergence_patience", "recovery_steps"):
            check_count(self, name, optional=name == "patience")
        check_number(self, "target", optional=True)
        check_number(self, "divergence_ratio", least=1)
        check_number(self, "trend_patience", least=1)
        check_number(self, "min_improvement", least=0, most=0.99)
        check_number(self, "oscillation_scatter", least=0)
        for name in ("significance", "fast_reduction", "flat_gain", "gain_smoothing"):
            check_number(self, name, above=0, most=1)


DEFAULT_CONVERGENCE = Convergence()


class Score(NamedTuple):
    """How good one iteration was."""

    value: float
    higher_is_better: bool = False
    target: float | None = None
    output_ref: str | None = None

    def or_target(self, target: float | None) -> Score:
        """With its loop's target, unless it has its own."""
        return self._replace(target=target) if self.target is None else self


class ScoreTrend(Struct, omit_defaults=True):
    """One loop's scores, in constant memory.

    A *level* is log10 of the error over the first error. It is summed from the gain of each step, which lets
    scores, zeros and negative numbers share one method.
    """

    value: float
    best_value: float
    best_iteration: int
    best_output_ref: str | None = None
    higher_is_better: bool = False
    target: float | None = None
    settings: Convergence = DEFAULT_CONVERGENCE
    state: State = State.INIT
    gain: float | None = None
    progressed: bool = True
    """Whether the latest score was the first, or a real improvement on the best."""
    _level: float = 0.0
    _progress_level: float = 0.0
    _smoothed: float | None = None
    _peak_smoothed: float = -math.inf
    _overall: LineFit = field(default_factory=lambda: LineFit(count=1))
    # The rest are of the iterations since the last progress.
    _since_progress: LineFit | None = None
    _idle: int = 0
    _reversals: int = 0
    _falls_in_a_row: int = 0
    _has_fallen: bool = False
    _rising: bool = False

    @classmethod
    def begin(cls, settings: Convergence, first: Score, iteration: int) -> ScoreTrend:
        value, higher_is_better, target, output_ref = first
        if target is None:
            target = 0.0 if settings.target is None and not higher_is_better else settings.target
        trend = cls(value, value, iteration, output_ref, higher_is_better, target, settings)
        trend.state = State.TARGET_MET if trend._meets_target() else State.INIT
        return trend

    def add(self, score: Score, iteration: int) -> None:
        value, settings = score.value, self.settings
        if score.target is not None:
            self.target = score.target
        before = self.value
        ratio = value / before if before > 0 else 0.0
        if 1e-300 < ratio < 1e300:
            self.gain = 1 / ratio if self.higher_is_better else ratio
            step = math.log10(self.gain)
        else:
            step = self._decades(before, value)
            has_ratio = before > 0 < value or before < 0 > value
            self.gain = _power(step) if has_ratio else 0.0 if value == 0 and step < 0 else None
        self.value = value
        level = self._level = self._level + step
        self._overall.add(level)
        smoothed = self._smoothed
        smoothed = self._smoothed = step if smoothed is None else smoothed + settings.gain_smoothing * (step - smoothed)
        if smoothed > self._peak_smoothed:
            self._peak_smoothed = smoothed

        if value > self.best_value if self.higher_is_better else value < self.best_value:
            self.best_value, self.best_iteration, self.best_output_ref = value, iteration, score.output_ref
            if not settings.min_improvement or self._worsening <= 1 - settings.min_improvement:
                if not self.progressed:
                    self._mark_progress()
                self._progress_level = level
                is_fast = level <= math.log10(settings.fast_reduction) + _ROUNDING
                self.state = State.TARGET_MET if self._meets_target() else _FALLING[is_fast]
                return
        self.state = self._add_setback(step)

    def set_target(self, target: float) -> None:
        self.target = target
        if self._meets_target():
            self.state = State.TARGET_MET

    def renew_patience(self) -> None:
        """Count iterations without progress from now. The best stays."""
        self._mark_progress()
        self.progressed = False

    def finding(self) -> Finding | None:
        """What is to be said about the loop, if anything. `may_stop` means that it is over."""
        settings, state, idle = self.settings, self.state, self._idle
        if state is State.TARGET_MET:
            evidence = {"value": self.value, "target": self.target or 0.0}
            message = f"The {self._noun} is {self.value:g}, which meets the target of {self.target:g}."
            return Finding(reason=Reason.TARGET_MET, message=message, evidence=evidence)
        if not idle or settings.patience is None:
            return None
        patience = settings.patience
        # Two points are no trend, but a bad first revision is worth a word of advice.
        if state is State.DIVERGING or (state is State.INIT and self._is_far_worse):
            state = State.DIVERGING
            patience = min(patience, settings.divergence_patience)
        elif self._is_flat():
            patience = 1
        elif idle < (patience if state is State.CONVERGING else min(settings.warn_after, patience - 1)):
            return None
        recovering = self._falls_in_a_row >= settings.recovery_steps and self._worsening > 1 + _ROUNDING
        return self._setback(state, over=idle >= patience and not recovering and not self._trend_excuses())

    def trend(self) -> Trend:
        fit = self._overall
        if fit.count < 2:
            return Trend(value=self.value)
        return Trend(
            value=self.value,
            gain=self.gain,
            fitted_gain=_power(fit.slope),
            p_value=fit.p_value if fit.count > 2 else None,
            scatter=fit.scatter if fit.count > 2 else None,
            reduction=0.0 if self.value == 0 and self._level < 0 else _power(self._level),
            eta_iterations=self._eta(),
            gain_margin=_power(-self._peak_smoothed),
        )

    def _decades(self, before: float, after: float) -> float:
        """How much worse `after` is, as a log10 ratio."""
        if before > 0 < after or before < 0 > after:
            ratio = after / before
            size = abs(math.log10(ratio)) if 0 < ratio < math.inf else _MAX_DECADES
        else:
            size = _ZERO_CROSSING_DECADES if after != before else 0.0
        return -size if (after > before) == self.higher_is_better else size

    def _mark_progress(self) -> None:
        self.progressed = True
        self._idle = self._reversals = self._falls_in_a_row = 0
        self._has_fallen = self._rising = False
        self._since_progress = None

    def _add_setback(self, step: float) -> State:
        if self._since_progress is None:
            self._since_progress = LineFit(1, self._progress_level)
        self._since_progress.add(self._level)
        self._idle += 1
        self.progressed = False
        self._falls_in_a_row = self._falls_in_a_row + 1 if step < 0 else 0
        if step:
            self._reversals += self._idle > 1 and self._rising != (step > 0)
            self._rising = step > 0
            self._has_fallen |= step < 0
        return State.TARGET_MET if self._meets_target() else self._classify_setback(self._since_progress)

    def _meets_target(self) -> bool:
        target = self.target
        return target is not None and (self.value >= target if self.higher_is_better else self.value <= target)

    def _classify_setback(self, recent: LineFit) -> State:
        if self._overall.count < 3:
            return State.INIT
        if self._is_diverging(recent):
            return State.DIVERGING
        if self._reversals >= 2 and recent.scatter >= self.settings.oscillation_scatter:
            return State.OSCILLATING
        is_one_setback = self._idle == 1 and self._level < -_ROUNDING and not self._is_flat()
        is_noise = self._idle < self._patience and self._trend_excuses()
        return State.CONVERGING if is_one_setback or is_noise else State.STALLING

    def _is_diverging(self, recent: LineFit) -> bool:
        if self._idle < 2 or not self._is_far_worse:
            return False
        # Having lost all that it ever gained, and never turned back, is evidence enough on so few points.
        if not self._has_fallen and self._level > _ROUNDING:
            return True
        rises = recent.slope > _ROUNDING and self._overall.slope > _ROUNDING
        return rises and recent.p_value < self.settings.significance

    def _trend_excuses(self) -> bool:
        """Whether the lack of a new best may be noise around a trend that is really falling."""
        settings, recent = self.settings, self._since_progress
        return (
            recent is not None
            and self._has_fallen
            and self._idle < self._patience * settings.trend_patience
            and self._overall.slope < 0
            and recent.scatter > -self._overall.slope / 2
            and self._overall.p_value < settings.significance
        )

    def _is_flat(self) -> bool:
        """Whether there is enough data to rule out a useful trend, so that any new best is luck."""
        settings, fit = self.settings, self._overall
        return (
            fit.count >= 2 * self._patience
            and not self.higher_is_better  # a score near its ceiling can only gain a little at a time
            and _power(fit.slope - 2 * fit.slope_error) > settings.flat_gain
            and (fit.slope >= 0 or fit.p_value >= settings.significance)
        )

    def _eta(self) -> int | None:
        if self.state is State.TARGET_MET:
            return 0
        slope = self._overall.slope
        converging = self.state in (State.CONVERGING, State.FAST_CONVERGE) and slope < -1e-12
        if not converging or self.target is None or self.target * self.value <= 0:
            return None
        return max(1, math.ceil(self._decades(self.value, self.target) / slope - _ROUNDING))

    def _setback(self, state: State, *, over: bool) -> Finding:
        reason, summary, advice = _SETBACKS.get(state, _SETBACKS[State.STALLING])
        return Finding(
            reason=reason,
            message=(
                f"The {self._noun} {summary}: it is {self.value:g}, and the best was {self.best_value:g} "
                f"at iteration {self.best_iteration}."
            ),
            advice=advice.format(best=self.best_iteration),
            evidence={
                "value": self.value,
                "best_value": self.best_value,
                "best_iteration": self.best_iteration,
                "iterations_without_progress": self._idle,
            },
            may_stop=over,
        )

    @property
    def _patience(self) -> float:
        return self.settings.patience or math.inf

    @property
    def _worsening(self) -> float:
        """The latest error over the error at the last progress."""
        return _power(self._level - self._progress_level)

    @property
    def _is_far_worse(self) -> bool:
        return self._worsening * (1 + _ROUNDING) >= self.settings.divergence_ratio

    @property
    def _noun(self) -> str:
        return "score" if self.higher_is_better else "error"


_SETBACKS = {
    State.STALLING: (
        Reason.STALLED,
        "has stopped improving",
        "Nothing has beaten attempt {best}. Small changes are not helping, so try a different approach.",
    ),
    State.OSCILLATING: (
        Reason.OSCILLATING,
        "swings back and forth",
        "Your changes undo each other. Start from attempt {best}, and look for one fix that satisfies both sides.",
    ),
    State.DIVERGING: (
        Reason.DIVERGING,
        "is getting worse",
        "Your changes are making things worse. Go back to attempt {best}, and change one thing at a time.",
    ),
}


def _power(decades: float) -> float:
    return math.pow(10.0, decades if decades < _MAX_DECADES else _MAX_DECADES)
