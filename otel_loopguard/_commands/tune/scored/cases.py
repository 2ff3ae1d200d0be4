"""The recorded runs of scored loops, and what a stop rule would have done with each. The real engine works that out."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from ...._core.budget import Budget
from ...._core.convergence import Score
from ...._core.decision import State
from ...._core.policy import Policy
from ...._core.state import LoopState
from ...._journal.format import Record
from ...._journal.runs import FinishedRun
from ...._sources.recordings.orphans import PLACEHOLDER_NAME

NO_LIMIT = Budget(max_iterations=None)


class Case(NamedTuple):
    """A run up to where it met its target, or else to its end."""

    scores: tuple[Score | None, ...]
    best_iteration: int
    is_cut_short: bool
    """A guard ended it, or its end was not recorded. What would have come next is unknown."""

    @property
    def is_usable(self) -> bool:
        """Whether it shows what later iterations bring."""
        return not self.is_cut_short and len(self.scores) > 1

    def iterations_under(self, policy: Policy) -> int:
        loop = LoopState.begin(policy, 0)
        for score in self.scores:
            loop.add_iteration(score, 0)
            if loop.verdict.is_stopped:
                break
        return loop.iterations


def gather(loops: Iterable[FinishedRun], policy: Policy) -> tuple[dict[str | None, list[Case]], int]:
    """The cases by name, and how many runs were left out because some of their iterations are missing."""
    cases: dict[str | None, list[Case]] = defaultdict(list)
    incomplete = 0
    for loop in loops:
        if loop.name and loop.name.startswith(PLACEHOLDER_NAME):
            continue
        for run in (runs := _split_at_resets(loop.steps)):
            # The journal keeps no stop that a reset has lifted, so under an enforcing guard one is assumed.
            is_cut_short = (not loop.has_end or loop.was_cut_short) if run is runs[-1] else loop.was_enforced
            scores = [_score_of(iteration) for iteration in run]
            if run[-1].number not in (None, len(run)):
                incomplete += 1
            elif any(scores):
                cases[loop.name].append(_case(scores, policy._for(loop.name), is_cut_short=is_cut_short))
    return cases, incomplete


def _split_at_resets(iterations: list[Record]) -> list[list[Record]]:
    """The count starts again after a reset, and when an id is used again."""
    runs: list[list[Record]] = []
    for iteration in iterations:
        if not runs or iteration.number == 1:
            runs.append([])
        runs[-1].append(iteration)
    return runs


def _score_of(iteration: Record) -> Score | None:
    return None if iteration.value is None else Score(iteration.value, iteration.higher_is_better, iteration.target)


def _case(scores: list[Score | None], policy: Policy, *, is_cut_short: bool) -> Case:
    loop = LoopState.begin(Policy(mode="observe", convergence=policy.convergence, budget=NO_LIMIT), 0)
    for score in scores:
        loop.add_iteration(score, 0)
        if loop.state is State.TARGET_MET:
            is_cut_short = False
            break
    assert loop.trend is not None
    return Case(tuple(scores[: loop.iterations]), loop.trend.best_iteration, is_cut_short)
