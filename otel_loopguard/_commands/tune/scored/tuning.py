"""Tunes one loop name, and works out the policy file's new settings."""

import copy
from collections.abc import Sequence
from typing import Any

from ...._core.policy import Policy
from ...._sources.recordings.recording import Progress
from ..policy_text import Table
from .cases import Case
from .search import NEVER, Figures, Search, StopRule

# With no miss in 20 runs, the true share of misses is under 14% at 95% confidence. With fewer, it is a guess.
MIN_USABLE_RUNS = 20
_SECTIONS = {"patience": "convergence", "divergence_patience": "convergence", "max_iterations": "budget"}


class Tuning:
    def __init__(self, name: str | None, cases: list[Case], policy: Policy, miss_cost: float, progress: Progress):
        self.name, self.title, self.miss_cost = name, name or "Loops without a name", miss_cost
        self.runs, self.cut_short = len(cases), sum(case.is_cut_short for case in cases)
        self.usable = sum(case.is_usable for case in cases)
        search = Search(cases, policy, lambda line: progress(f"Tuning {self.title}: {line}"))
        self.current, caps = search.current(), search.fixed_caps()
        self.cap, self.fixed_cap = caps.choose(miss_cost).max_iterations, caps.cross_validate(miss_cost)
        self._rules = search.rules() if self.usable >= MIN_USABLE_RUNS else None
        self.rule_before = StopRule.of(policy)
        self.rule = self._rules.choose(miss_cost) if self._rules else self.rule_before
        self.tuned = self.tuned_for(miss_cost)

    def tuned_for(self, miss_cost: float) -> Figures:
        """Cross-validated, so it differs from `current` if any fold chose another rule, even when the rule is kept."""
        return self._rules.cross_validate(miss_cost) if self._rules else self.current

    @property
    def outcome(self) -> str:
        if self._rules is None:
            return "too_little_data"
        return "no_gain" if self.rule == self.rule_before else "tuned"

    def to_dict(self) -> dict[str, Any]:
        return {
            "loop_name": self.name,
            "runs": self.runs,
            "cut_short": self.cut_short,
            "outcome": self.outcome,
            "miss_cost": self.miss_cost,
            "settings": self.rule._asdict(),
            "current": self.current._asdict(),
            "fixed_cap": {**self.fixed_cap._asdict(), "max_iterations": self.cap},
            "tuned": self.tuned._asdict(),
        }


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
            table.setdefault(_SECTIONS[key], {})[key] = False if value in (None, NEVER) else value
