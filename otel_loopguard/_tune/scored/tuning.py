"""Tunes each loop name, and says what came of it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from ..._engine.policy import Policy
from ..._recordings.recording import Progress
from ..policy_text import policy_for
from .runs import RecordedRun
from .search import Figures, Search
from .simulation import Rule, to_case

# With no miss in 20 runs, the true share of misses is under 14% at 95% confidence. With fewer, it is a guess.
MIN_TELLING_RUNS = 20
OTHER_MISS_COSTS = (1 / 3, 3)
"""As multiples of the one in use."""
_BIG_ITERATIONS = 20_000

Outcome = Literal["tuned", "no_gain", "too_little_data"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Tuning:
    name: str | None
    """None for the loops without one."""
    runs: int
    cut_short: int
    telling: int
    outcome: Outcome
    rule_before: Rule
    rule: Rule
    """What is written: `rule_before`, unless the outcome is "tuned"."""
    cap: int | None
    current: Figures
    fixed_cap: Figures
    tuned: Figures
    """Of the whole method. So it can differ from `current` where the rule is kept, if some folds would change it."""
    at_other_miss_costs: tuple[Figures, ...]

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
    return [_tune_one(name, by_name[name], policy_for(name, policy), miss_cost, progress) for name in names]


def _tune_one(
    name: str | None, runs: list[RecordedRun], policy: Policy, miss_cost: float, progress: Progress
) -> Tuning:
    cases = [to_case(run, policy.convergence) for run in runs]
    is_big, simulated = sum(len(case.scores) for case in cases) > _BIG_ITERATIONS, 0

    def tick() -> None:
        nonlocal simulated
        simulated += len(cases)
        if is_big:
            progress(f"Tuning {name or 'the loops without a name'}: {simulated:,} runs simulated")

    rule = before = Rule.of(policy)
    search = Search(cases, policy.convergence, before, tick)
    tuned = current = search.current()
    others = (current,) * len(OTHER_MISS_COSTS)
    telling = sum(case.is_telling for case in cases)
    outcome: Outcome = "too_little_data"
    if telling >= MIN_TELLING_RUNS:
        rules = search.rules()
        tuned = rules.cross_validate(miss_cost)
        others = tuple(rules.cross_validate(miss_cost * factor) for factor in OTHER_MISS_COSTS)
        rule = rules.choose(miss_cost)
        outcome = "no_gain" if rule == before else "tuned"
    caps = search.fixed_caps()
    return Tuning(
        name=name,
        runs=len(cases),
        cut_short=sum(case.is_cut_short for case in cases),
        telling=telling,
        outcome=outcome,
        rule_before=before,
        rule=rule,
        cap=caps.choose(miss_cost).max_iterations,
        current=current,
        fixed_cap=caps.cross_validate(miss_cost),
        tuned=tuned,
        at_other_miss_costs=others,
    )
