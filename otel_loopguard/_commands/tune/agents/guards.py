"""Chooses the whole guard that saves most within a rate of false stops, and measures that choice on other runs.

If a threshold is just above the k-th highest peak of n successful runs, a new one passes it with a chance of at most
k / (n + 1). A run that a detector or a budget stops counts as having the highest peak, so they share that chance.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from . import loosening
from .cases import Case
from .loosening import Thresholds
from .scoring import FOLDS, just_above

# The promise holds on average. Aiming under it leaves room for one unlucky sample, and for runs that share a task.
_AIM = 0.8
_SHORTEST_CAP = 2


class Figures(NamedTuple):
    false_stops: int = 0
    successes: int = 0
    saved_steps: int = 0
    failed_steps: int = 0


@dataclass(frozen=True, slots=True)
class Guard:
    """What is changed of the current policy, whose own tuned rule is dropped."""

    loosened: Thresholds = field(default_factory=dict)
    max_steps: int | None = None
    stop_at: float = math.inf
    stop_after: int | None = None

    def stop_step(self, case: Case) -> int:
        stops = [case.fixed_stop, case.score_stop(self.stop_at), self.stop_after or case.steps]
        stops.append(case.max_steps_stop if self.max_steps is None or case.steps >= self.max_steps else case.steps)
        # Where loosened detectors would stop is unknown, so they save nothing, and stop any success that they might.
        if not self.loosened or (case.success and not loosening.covers(self.loosened, case.needs)):
            stops.append(case.detector_stop)
        return min(stops)


def successes_needed(rate: float) -> int:
    return math.ceil(1 / rate - 1e-9) - 1


def figures_of(cases: Iterable[Case], stop_step: Callable[[Case], int]) -> Figures:
    false_stops = successes = saved_steps = failed_steps = 0
    for case in cases:
        saved = max(0, case.steps - stop_step(case))
        if case.success:
            false_stops, successes = false_stops + (saved > 0), successes + 1
        else:
            saved_steps, failed_steps = saved_steps + saved, failed_steps + case.steps
    return Figures(false_stops, successes, saved_steps, failed_steps)


class Chooser:
    def __init__(self, cases: Sequence[Case], warn_at: float, *, may_raise_max_steps: bool) -> None:
        self._cases, self._warn_at, self._may_raise_max_steps = cases, warn_at, may_raise_max_steps

    def cross_validate(self, rate: float) -> Figures:
        guards = [self.choose(cases, rate) or Guard() for cases in self._training_sets()]
        return figures_of(self._cases, lambda case: guards[case.fold].stop_step(case))

    def cross_validate_cap(self, rate: float) -> Figures:
        """Of a step cap with the same promise, and nothing else."""
        lengths = ([each.steps for each in cases if each.success] for cases in self._training_sets())
        caps = [sorted(each)[-_most_stops(rate, len(each))] for each in lengths]
        return figures_of(self._cases, lambda case: caps[case.fold])

    def _training_sets(self) -> Iterator[list[Case]]:
        return ([each for each in self._cases if each.fold != fold] for fold in range(FOLDS))

    def choose(self, cases: Sequence[Case], rate: float) -> Guard | None:
        """Of those that save the same, the one that changes least. None if fixed limits stop too many by themselves."""
        successes = [each for each in cases if each.success]
        failures = [each for each in cases if not each.success]
        base = Guard()
        if self._may_raise_max_steps and any(each.max_steps_stop < each.steps for each in successes):
            base = Guard(max_steps=2 * max(each.steps for each in successes))
        loosened = loosening.covering(each.needs for each in successes)
        guards = list(self._within(rate, base, successes, may_use_margin=not loosened))
        if loosened:
            guards += self._within(rate, replace(base, loosened=loosened), successes, may_use_margin=True)
        return max(guards, key=lambda guard: figures_of(failures, guard.stop_step).saved_steps, default=None)

    def _within(self, rate: float, base: Guard, successes: Sequence[Case], *, may_use_margin: bool) -> Iterator[Guard]:
        """`base` alone, and with each kind of rule that spends what it leaves of the rate."""
        free = [each for each in successes if base.stop_step(each) >= each.steps]
        stopped, most = len(successes) - len(free), _most_stops(rate, len(successes))
        rank = max(1, min(most, round(_AIM * rate * (len(successes) + 1)))) - stopped
        if rank >= 1 or (may_use_margin and stopped < most):
            yield base
        if rank >= 1:
            if self._warn_at < math.inf:
                peak = sorted(each.peak for each in free)[-rank]
                yield replace(base, stop_at=max(self._warn_at, just_above(peak)))
            yield replace(base, stop_after=max(_SHORTEST_CAP, sorted(each.steps for each in free)[-rank]))


def _most_stops(rate: float, successes: int) -> int:
    """At least 1, for a fold's training runs can be too few where all the runs are enough."""
    return max(1, min(successes, math.floor(rate * (successes + 1) + 1e-9)))
