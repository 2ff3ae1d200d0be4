"""What a stop rule would have done with a recorded run. It is run through the real engine."""

from __future__ import annotations

import sys
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...._core.budget import Budget
from ...._core.convergence import Convergence, Score
from ...._core.decision import State
from ...._core.policy import Policy
from ...._core.state import LoopState
from .runs import RecordedRun

_NO_LIMIT = Budget(max_iterations=None)


class StopRule(NamedTuple):
    """The settings that are tuned."""

    patience: int
    divergence_patience: int
    max_iterations: int | None

    @classmethod
    def of(cls, policy: Policy) -> StopRule:
        settings = policy.convergence
        return cls(settings.patience or sys.maxsize, settings.divergence_patience, policy.budget.max_iterations)


@dataclass(slots=True)
class Case:
    """A run up to where it met its target, or else to its end."""

    scores: list[Score | None]
    best_iteration: int
    is_cut_short: bool

    @property
    def is_usable(self) -> bool:
        """Whether it shows what later iterations bring: it has several, and nothing ended it early."""
        return not self.is_cut_short and len(self.scores) > 1

    def content(self) -> tuple[object, ...]:
        """Equal for cases that any rule treats alike."""
        return self.is_cut_short, *(each and (each.value, each.higher_is_better, each.target) for each in self.scores)


def to_case(run: RecordedRun, convergence: Convergence) -> Case:
    loop = LoopState.begin(Policy(mode="observe", convergence=convergence, budget=_NO_LIMIT), 0)
    for score in run.scores:
        loop.add_iteration(score, 0)
        if loop.state is State.TARGET_MET:
            break
    assert loop.trend is not None
    is_cut_short = run.is_cut_short and loop.state is not State.TARGET_MET
    return Case(run.scores[: loop.iterations], loop.trend.best_iteration, is_cut_short)


def policy_without_limit(convergence: Convergence, patience: int, divergence_patience: int) -> Policy:
    settings = replace(convergence, patience=patience, divergence_patience=divergence_patience)
    return Policy(convergence=settings, budget=_NO_LIMIT)


def iterations_run(case: Case, policy: Policy) -> int:
    loop = LoopState.begin(policy, 0)
    for score in case.scores:
        loop.add_iteration(score, 0)
        if loop.verdict.is_stopped:
            break
    return loop.iterations
