"""Tunes each loop name, and works out the policy file's new settings."""

import copy
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ...._core.policy import Policy
from ...._sources.recordings.recording import Progress
from ..policy_text import Table
from .runs import RecordedRun
from .search import Figures, Search
from .simulation import StopRule, to_case

# With no miss in 20 runs, the true share of misses is under 14% at 95% confidence. With fewer, it is a guess.
MIN_USABLE_RUNS = 20
OTHER_MISS_COSTS = (1 / 3, 3)
"""As multiples of the one in use."""
_ITERATIONS_TO_SHOW_PROGRESS = 20_000
_SECTIONS = {"patience": "convergence", "divergence_patience": "convergence", "max_iterations": "budget"}


@dataclass(frozen=True, slots=True, kw_only=True)
class Tuning:
    name: str | None
    """None for the loops without one."""
    runs: int
    cut_short: int
    usable: int
    rule_before: StopRule
    rule: StopRule
    """What is written: `rule_before`, unless the outcome is "tuned"."""
    cap: int | None
    current: Figures
    fixed_cap: Figures
    tuned: Figures
    """Cross-validated, so it differs from `current` if any fold chose another rule, even when the rule is kept."""
    at_other_miss_costs: tuple[Figures, ...]

    @property
    def outcome(self) -> Literal["tuned", "no_gain", "too_little_data"]:
        if self.usable < MIN_USABLE_RUNS:
            return "too_little_data"
        return "no_gain" if self.rule == self.rule_before else "tuned"

    def to_dict(self, miss_cost: float) -> dict[str, Any]:
        return {
            "loop_name": self.name,
            "runs": self.runs,
            "cut_short": self.cut_short,
            "outcome": self.outcome,
            "miss_cost": miss_cost,
            "settings": self.rule._asdict(),
            "current": self.current._asdict(),
            "fixed_cap": {**self.fixed_cap._asdict(), "max_iterations": self.cap},
            "tuned": self.tuned._asdict(),
        }


def tune(runs: Iterable[RecordedRun], policy: Policy, miss_cost: float, progress: Progress) -> list[Tuning]:
    by_name: dict[str | None, list[RecordedRun]] = defaultdict(list)
    for run in runs:
        by_name[run.name].append(run)
    names = sorted(by_name, key=lambda name: name or "")
    return [_tune_one(name, by_name[name], policy._for(name), miss_cost, progress) for name in names]


def _tune_one(
    name: str | None, runs: list[RecordedRun], policy: Policy, miss_cost: float, progress: Progress
) -> Tuning:
    cases = [to_case(run, policy.convergence) for run in runs]
    shows_progress, simulated = sum(len(case.scores) for case in cases) > _ITERATIONS_TO_SHOW_PROGRESS, 0

    def tick() -> None:
        nonlocal simulated
        simulated += len(cases)
        if shows_progress:
            progress(f"Tuning {name or 'the loops without a name'}: {simulated:,} runs simulated")

    rule = before = StopRule.of(policy)
    search = Search(cases, policy.convergence, before, tick)
    tuned = current = search.current()
    others = (current,) * len(OTHER_MISS_COSTS)
    usable = sum(case.is_usable for case in cases)
    if usable >= MIN_USABLE_RUNS:
        rules = search.rules()
        tuned = rules.cross_validate(miss_cost)
        others = tuple(rules.cross_validate(miss_cost * factor) for factor in OTHER_MISS_COSTS)
        rule = rules.choose(miss_cost)
    caps = search.fixed_caps()
    return Tuning(
        name=name,
        runs=len(cases),
        cut_short=sum(case.is_cut_short for case in cases),
        usable=usable,
        rule_before=before,
        rule=rule,
        cap=caps.choose(miss_cost).max_iterations,
        current=current,
        fixed_cap=caps.cross_validate(miss_cost),
        tuned=tuned,
        at_other_miss_costs=others,
    )


def tuned_settings(current: Table, policy: Policy, tunings: Sequence[Tuning]) -> Table:
    """`current` is the content of the file that `policy` was loaded from, and is empty for the defaults."""
    table = copy.deepcopy(current)
    rules = {name: StopRule.of(policy._for(name)) for name in (None, *policy.loops)}
    rules |= {tuning.name: tuning.rule for tuning in tunings}
    top = rules.pop(None)
    _set(table, top, StopRule.of(policy))
    for name, rule in rules.items():
        # Set against the new top level, so that the rule for the loops without a name does not apply to this one.
        override = table.get("loops", {}).get(name, {})
        _set(override, rule, top)
        if override:
            table.setdefault("loops", {})[name] = override
    return table


def _set(table: Table, rule: StopRule, inherited: StopRule) -> None:
    for key, value in rule._asdict().items():
        if value != getattr(inherited, key) or key in table.get(_SECTIONS[key], ()):
            table.setdefault(_SECTIONS[key], {})[key] = False if value in (None, sys.maxsize) else value
