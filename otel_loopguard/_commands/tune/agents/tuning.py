"""Tunes one agent name, and works out the policy file's new settings."""

import copy
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ...._core.risk import INPUTS
from ...._journal.report.drift import baseline_of
from ...._sources.recordings.recording import Progress
from ...._system.toml import merged
from ..policy_text import Table
from . import loosening
from .cases import Sample
from .guards import Chooser, Figures, Guard, figures_of, successes_needed
from .regression import Model
from .scoring import FOLDS, score

_SHOWN_RATES = (0.01, 0.02, 0.05)
_WARNED_SHARE = 0.1
_BUDGET_HEADROOM = 1.5


class TradeOff(NamedTuple):
    """Both are None where there are too few runs for the rate."""

    tuned: Figures | None = None
    step_cap: Figures | None = None


class AgentTuning:
    def __init__(self, sample: Sample, rate: float, progress: Progress) -> None:
        sample.remove_bias(rate)
        self.sample, self.rate, self.title = sample, rate, sample.name or "Agents without a name"
        self._successes = [case for case in sample.cases if case.success]
        self.failures = len(sample.cases) - len(self._successes)
        self.current = figures_of(sample.cases, lambda case: case.current_stop)
        self.outcome = "too_little_data"
        self.trade_offs: dict[float, TradeOff] = {}
        self.suggested_budget: dict[str, float] = {}
        self.settings: Table = {}
        """What is written under its name. Empty unless the outcome is "tuned"."""
        if len(self._successes) >= successes_needed(rate):
            self._suggest_budget()
            self._tune(progress)

    def fixed_stops(self) -> Counter[str]:
        """The successful runs that are stopped by what tuning leaves alone, by reason."""
        fixed = Counter(case.fixed_reason for case in self._successes if case.fixed_reason)
        if not self.sample.policy.budget._has_default_steps:
            fixed += Counter(max_steps=sum(case.max_steps_stop < case.steps for case in self._successes))
        return fixed

    def to_dict(self) -> dict[str, Any]:
        return {
            "loop_name": self.sample.name,
            "runs": self.sample.runs,
            "successes": self.current.successes,
            "failures": self.failures,
            "cut_short": self.sample.cut_short,
            "left_out": self.sample.left_out,
            "outcome": self.outcome,
            "false_stop_rate": self.rate,
            "successes_needed": successes_needed(self.rate),
            "settings": self.settings,
            "suggested_budget": self.suggested_budget,
            "current": self.current._asdict(),
            "trade_offs": [
                {"false_stop_rate": rate, "tuned": tuned and tuned._asdict(), "step_cap": cap and cap._asdict()}
                for rate, (tuned, cap) in self.trade_offs.items()
            ],
        }

    def _suggest_budget(self) -> None:
        """Well above every successful run, so that adding it takes next to nothing from the promise."""
        if tokens := max(case.tokens for case in self._successes):
            self.suggested_budget["max_tokens"] = math.ceil(float(f"{tokens * _BUDGET_HEADROOM:.2g}"))
        if cost_usd := max(case.cost_usd or 0.0 for case in self._successes):
            self.suggested_budget["max_cost_usd"] = float(f"{cost_usd * _BUDGET_HEADROOM:.2g}")

    def _tune(self, progress: Progress) -> None:
        cases, policy, warned_share = self.sample.cases, self.sample.policy, max(_WARNED_SHARE, 2 * self.rate)
        model, warn_at = score(cases, warned_share, lambda fold: progress(f"Tuning {self.title}: {fold} of {FOLDS}"))
        # A limit that someone chose is theirs to change.
        chooser = Chooser(cases, warn_at, may_raise_max_steps=policy.budget._has_default_steps)
        for rate in sorted({*_SHOWN_RATES, self.rate}):
            self.trade_offs[rate] = TradeOff()
            if len(self._successes) >= successes_needed(rate):
                self.trade_offs[rate] = TradeOff(chooser.cross_validate(rate), chooser.cross_validate_cap(rate))
        guard = chooser.choose(cases, self.rate)
        self.outcome = "no_promise" if guard is None else "tuned"
        if guard is not None:
            if guard.max_steps is not None:
                self.settings["budget"] = {"max_steps": guard.max_steps}
            if guard.loosened:
                self.settings["detectors"] = loosening.detector_settings(guard.loosened, policy)
            self.settings["risk"] = self._risk(guard, model, warn_at)

    def _risk(self, guard: Guard, model: Model | None, warn_at: float) -> Table:
        cases, warned = self.sample.cases, 0
        risk: Table = {}
        if guard.stop_after is not None:
            risk = {"stop_after": guard.stop_after}
            warned = sum(case.steps >= guard.stop_after for case in cases)
        elif model is not None and guard.stop_at < math.inf:
            weights = {name: weight for name, weight in zip(INPUTS, model.weights, strict=True) if weight}
            risk = {"warn_at": warn_at, "stop_at": guard.stop_at, "bias": model.bias, "weights": weights}
            warned = sum(any(model.score(inputs) >= warn_at for inputs in case.inputs) for case in cases)
        return risk | {"baseline": baseline_of([case.shape for case in cases], warned, self.rate)}


def tuned_settings(current: Table, tunings: Sequence[AgentTuning], names: Iterable[str | None]) -> Table:
    """`current` is the content of the policy file, and `names` are those of all the recorded loops."""
    table = copy.deepcopy(current)
    tuned = {tuning.sample.name: tuning.settings for tuning in tunings if tuning.settings}
    if None in tuned:
        # A rule that was learnt from the agents without a name must not reach the others.
        for name in [*table.get("loops", ()), *filter(None, names)]:
            _table_of(name, table).setdefault("risk", copy.deepcopy(current.get("risk", {})))
    for name, settings in tuned.items():
        own = _table_of(name, table)
        own["risk"] = {}
        own.update(merged(own, settings))
    return table


def _table_of(name: str | None, top: Table) -> Table:
    return top if name is None else top.setdefault("loops", {}).setdefault(name, {})
