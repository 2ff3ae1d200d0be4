"""The rule that `loopguard tune` learns for an agent: when a run is no longer worth going on with."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from operator import mul

from msgspec import Struct

from .checks import PolicyError, check_count, check_number, closest, is_number, require
from .decision import Finding, Reason

_SHARES = (
    "errors",
    "changes",
    "repeated_calls",
    "repeated_results",
    "stale_arguments",
    "stale_result",
    "stale_thought",
)
_COUNTS = ("calls", "characters_written", "characters_read", "stale_steps")
MEASURED = (*_SHARES, *_COUNTS)
INPUTS = ("steps", *(f"{name}_{kind}" for kind in ("fast", "slow", "total") for name in MEASURED))
"""What a score is made of. Policy files hold these names, so their meaning must not change."""

# The weight of the newest step in each moving average.
_FAST, _SLOW = 0.5, 0.15
_NAMED_FEATURES = 3
_ADVICE = (
    "Runs that have gone like this one seldom succeed. Check that your approach can work, then change it or give "
    "your best answer."
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Risk:
    """A score, a step cap, or neither. The score is `bias` plus each weight times its input."""

    warn_at: float | None = None
    stop_at: float | None = None
    """A run stops at this score, if it was warned at the step before."""
    bias: float = 0.0
    weights: Mapping[str, float] = field(default_factory=dict, hash=False)
    stop_after: int | None = None
    """A run stops after this many steps, and is warned one step before."""
    baseline: Mapping[str, float] = field(default_factory=dict, hash=False)
    """Figures of the runs that this was learnt from. `loopguard report` compares recent runs with them."""

    def __post_init__(self) -> None:
        check_number(self, "warn_at", "stop_at", optional=True)
        check_number(self, "bias")
        check_count(self, "stop_after", least=2, optional=True)
        for name in ("weights", "baseline"):
            object.__setattr__(self, name, _checked_numbers(name, getattr(self, name)))
        for name in self.weights:
            if name not in INPUTS:
                close = closest(name, INPUTS)
                hint = f"Did you mean {close!r}?" if close else f"The inputs are {', '.join(INPUTS)}."
                raise PolicyError(f"weights.{name} is not an input of the score. {hint}")
        if not (self.warn_at is None) == (self.stop_at is None) == (not self.weights):
            raise PolicyError("weights, warn_at and stop_at go together: give all three, or none")
        if self.warn_at is not None and self.stop_at is not None and self.warn_at > self.stop_at:
            raise PolicyError(
                f"warn_at ({self.warn_at:g}) must not be above stop_at ({self.stop_at:g}), "
                "because a warning comes first"
            )


def _checked_numbers(name: str, table: object) -> dict[str, float]:
    if not isinstance(table, Mapping) or not all(isinstance(key, str) for key in table):
        raise PolicyError(f"{name} must map names to numbers, not {table!r}")
    for key, value in table.items():
        require(is_number(value, -1e100, 1e100), f"{name}.{key}", "a finite number", value)
    return {key: float(value) for key, value in table.items()}


class Averages(Struct, frozen=True, array_like=True):
    """A run's features, summed up to one of its steps. Fitting and the live guard both take their inputs from here."""

    steps: int = 0
    fast: tuple[float, ...] = ()
    slow: tuple[float, ...] = ()
    totals: tuple[float, ...] = (0.0,) * len(MEASURED)

    def after(self, features: Mapping[str, float]) -> Averages:
        raw = [features.get(name, 0.0) for name in MEASURED]
        new = [*raw[: len(_SHARES)], *map(math.log1p, raw[len(_SHARES) :])]
        return Averages(
            self.steps + 1,
            tuple([old + _FAST * (value - old) for old, value in zip(self.fast or new, new, strict=True)]),
            tuple([old + _SLOW * (value - old) for old, value in zip(self.slow or new, new, strict=True)]),
            tuple([old + value for old, value in zip(self.totals, raw, strict=True)]),
        )

    def inputs(self) -> list[float]:
        """In the order of `INPUTS`."""
        return [math.log(self.steps), *self.fast, *self.slow, *map(math.log1p, self.totals)]


class RiskWatch(Struct, array_like=True):
    """Scores one run. `finding` and `is_final` are as a `Detection` has them."""

    renewed_at: int | None = None
    """The step after which it began."""
    number: int | None = None
    finding: Finding | None = None
    is_final: bool = False
    was_warned: bool = False
    first: Averages = Averages()
    before: Averages = Averages()
    latest: Averages = Averages()

    def renewed(self) -> RiskWatch:
        """Without any stop, to judge the steps to come as a new run."""
        return RiskWatch(self.number, self.number)

    def update(self, risk: Risk, step_number: int, features: Mapping[str, float]) -> None:
        """Take a step that has had all the calls it was expected to. Taking it again replaces it.

        Half a step must not be given: the thresholds were chosen on whole ones.
        """
        if self.is_final or step_number == self.renewed_at:
            return
        if step_number != self.number:
            self.number, self.before, self.was_warned = step_number, self.latest, self.finding is not None
        self.latest = self.before.after(features)
        if self.latest.steps == 1:
            self.first = self.latest
        findings = [each for each in (self._by_score(risk), self._by_steps(risk)) if each is not None]
        self.finding = max(findings, key=lambda finding: finding.may_stop, default=None)
        self.is_final = self.finding is not None and self.finding.may_stop and self.was_warned

    def _by_score(self, risk: Risk) -> Finding | None:
        if risk.warn_at is None or risk.stop_at is None:
            return None
        inputs, weights = self.latest.inputs(), [risk.weights.get(name, 0.0) for name in INPUTS]
        score = risk.bias + sum(map(mul, weights, inputs))
        if not score >= risk.warn_at:
            return None
        features, steps = ", ".join(self._weightiest(weights, inputs)), self.latest.steps
        return Finding(
            reason=Reason.RISK,
            message=f"The run looks like recorded ones that failed{features and f', mostly by its {features}'}.",
            advice=_ADVICE,
            evidence={"score": round(score, 3), "stop_at": risk.stop_at, "features": features, "step": steps},
            may_stop=score >= risk.stop_at,
        )

    def _by_steps(self, risk: Risk) -> Finding | None:
        cap, steps = risk.stop_after, self.latest.steps
        if cap is None or steps < cap - 1:
            return None
        return Finding(
            reason=Reason.RISK,
            message=f"The run is at step {steps:,}, and almost no recorded run that succeeded took over {cap:,}.",
            advice=_ADVICE,
            evidence={"stop_after": cap, "features": "steps", "step": steps},
            may_stop=steps >= cap,
        )

    def _weightiest(self, weights: list[float], inputs: list[float]) -> list[str]:
        """The features that have raised the score most since the first step."""
        starts = self.first.inputs() if self.latest.steps > 1 else [0.0] * len(inputs)
        rises = dict.fromkeys(("steps", *MEASURED), 0.0)
        for name, weight, now, start in zip(INPUTS, weights, inputs, starts, strict=True):
            rises[name.rsplit("_", 1)[0]] += weight * (now - start)
        ranked = sorted(rises, key=lambda name: -rises[name])
        return [name for name in ranked[:_NAMED_FEATURES] if rises[name] > 0]
