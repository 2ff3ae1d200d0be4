"""Tunes each agent name, and says what came of it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from ...._core.budget import Budget
from ...._core.policy import Policy
from ...._core.risk import INPUTS
from ...._journal.report.drift import baseline_of
from ...._journal.runs import FinishedRun
from ..policy_text import Table
from . import loosening
from .cases import Case, Sample
from .guards import Chooser, Figures, Guard, figures_of, successes_needed
from .scoring import FOLDS, ScoredCase, Scoring, score

SHOWN_RATES = (0.01, 0.02, 0.05)
_WARNED_SHARE = 0.1
_BUDGET_HEADROOM = 1.5

Outcome = Literal["tuned", "too_little_data", "no_promise"]
Advance = Callable[[float], None]
"""Takes the share of the whole work that has just been done."""


class TradeOff(NamedTuple):
    rate: float
    tuned: Figures | None
    """None where there are too few runs for this rate; likewise the cap."""
    step_cap: Figures | None


@dataclass(frozen=True, slots=True, kw_only=True)
class AgentTuning:
    name: str | None
    rate: float
    runs: int
    cut_short: int
    left_out: Mapping[str, int]
    has_other_policy: bool
    current: Figures
    failures: int
    suggested_budget: Mapping[str, float]
    fixed_stops: Mapping[str, int]
    """The successful runs that are stopped by what tuning leaves alone, by reason."""
    outcome: Outcome = "too_little_data"
    trade_offs: Sequence[TradeOff] = ()
    settings: Table = field(default_factory=dict)
    """What is written under its name. Empty unless the outcome is "tuned"."""

    def to_dict(self) -> dict[str, Any]:
        return {
            "loop_name": self.name,
            "runs": self.runs,
            "successes": self.current.successes,
            "failures": self.failures,
            "cut_short": self.cut_short,
            "left_out": dict(self.left_out),
            "outcome": self.outcome,
            "false_stop_rate": self.rate,
            "successes_needed": successes_needed(self.rate),
            "settings": self.settings,
            "suggested_budget": dict(self.suggested_budget),
            "current": self.current._asdict(),
            "trade_offs": [
                {"false_stop_rate": rate, "tuned": tuned and tuned._asdict(), "step_cap": cap and cap._asdict()}
                for rate, tuned, cap in self.trade_offs
            ],
        }


def gather(runs: Iterable[FinishedRun], policy: Policy) -> dict[str | None, Sample]:
    """By name. A loop that is no agent gets an empty sample, so that its name is known."""
    samples: dict[str | None, Sample] = {}
    for run in runs:
        if run.name not in samples:
            samples[run.name] = Sample(policy._for(run.name))
        if run.is_agent and run.steps:
            samples[run.name].add(run)
    return samples


def tune_agent(name: str | None, sample: Sample, rate: float, advance: Advance) -> AgentTuning:
    sample.remove_bias(rate)
    tuning = _untuned(name, sample, rate)
    successes = tuning.current.successes
    if successes < successes_needed(rate):
        advance(1)
        return tuning
    scoring = score(sample.cases, max(_WARNED_SHARE, 2 * rate), lambda: advance(0.8 / FOLDS))
    # A limit that someone chose is theirs to change.
    chooser = Chooser(scoring.cases, scoring.warn_at, may_raise_max_steps=_has_default_max_steps(sample.policy))
    trade_offs = [
        TradeOff(each, chooser.cross_validate(each), chooser.cross_validate_cap(each))
        if successes >= successes_needed(each)
        else TradeOff(each, None, None)
        for each in sorted({*SHOWN_RATES, rate})
    ]
    guard = chooser.choose(rate)
    advance(0.2 if scoring.model else 1)
    if guard is None:
        return replace(tuning, outcome="no_promise", trade_offs=trade_offs)
    return replace(tuning, outcome="tuned", trade_offs=trade_offs, settings=_settings(guard, scoring, sample, rate))


def _untuned(name: str | None, sample: Sample, rate: float) -> AgentTuning:
    successes = [case for case in sample.cases if case.success]
    fixed = Counter(case.fixed_reason for case in successes if case.fixed_reason)
    if not _has_default_max_steps(sample.policy):
        fixed["max_steps"] += sum(case.max_steps_stop < case.steps for case in successes)
    return AgentTuning(
        name=name,
        rate=rate,
        runs=sample.runs,
        cut_short=sample.cut_short,
        left_out=+sample.left_out,
        has_other_policy=sample.has_other_policy,
        current=figures_of((ScoredCase(case, 0, []) for case in sample.cases), lambda each: each.case.current_stop),
        failures=len(sample.cases) - len(successes),
        suggested_budget=_suggested_budget(successes) if len(successes) >= successes_needed(rate) else {},
        fixed_stops=+fixed,
    )


def _has_default_max_steps(policy: Policy) -> bool:
    return policy.budget.max_steps == Budget().max_steps


def _suggested_budget(successes: Sequence[Case]) -> dict[str, float]:
    """Well above every successful run, so that adding it takes next to nothing from the promise."""
    most = {
        "max_tokens": max(case.tokens for case in successes),
        "max_cost_usd": max(case.cost_usd or 0.0 for case in successes),
    }
    limits = {key: float(f"{value * _BUDGET_HEADROOM:.2g}") for key, value in most.items() if value}
    return {key: math.ceil(value) if key == "max_tokens" else value for key, value in limits.items()}


def _settings(guard: Guard, scoring: Scoring, sample: Sample, rate: float) -> Table:
    risk: Table = {}
    warned = 0
    if guard.stop_after is not None:
        risk = {"stop_after": guard.stop_after}
        warned = sum(case.steps >= guard.stop_after for case in sample.cases)
    elif scoring.model is not None and guard.stop_at < math.inf:
        model = scoring.model
        weights = {name: weight for name, weight in zip(INPUTS, model.weights, strict=True) if weight}
        risk = {"warn_at": scoring.warn_at, "stop_at": guard.stop_at, "bias": model.bias, "weights": weights}
        warned = sum(any(model.score(inputs) >= scoring.warn_at for inputs in case.inputs) for case in sample.cases)
    settings: Table = {}
    if guard.max_steps is not None:
        settings["budget"] = {"max_steps": guard.max_steps}
    if guard.loosened:
        settings["detectors"] = loosening.detector_settings(guard.loosened, sample.policy)
    return settings | {"risk": risk | {"baseline": baseline_of([case.shape for case in sample.cases], warned, rate)}}
