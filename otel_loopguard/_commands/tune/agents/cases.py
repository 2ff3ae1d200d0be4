"""Turns recorded runs into what tuning needs of them, and picks those that it can learn from without bias."""

import math
from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from ...._core.decision import Reason
from ...._core.policy import Policy
from ...._core.risk import MEASURED, Averages
from ...._journal.loop_summary import RecordedVerdict
from ...._journal.report.drift import risk_steps, shape_of
from ...._journal.runs import FinishedRun
from . import loosening
from .loosening import Thresholds

_BUDGETS = (Reason.MAX_STEPS, Reason.MAX_TOKENS, Reason.MAX_COST_USD, Reason.MAX_SECONDS)


class Case:
    """One run. Each `*_stop` is the number of steps that would have run, which is `steps` if it is not stopped."""

    def __init__(self, run: FinishedRun, policy: Policy, *, success: bool, is_in_doubt: bool) -> None:
        steps = len(run.steps)
        self.steps, self.success, self.tokens, self.cost_usd = steps, success, run.tokens, run.cost_usd
        self.shape, self.was_enforced = shape_of(run), run.was_enforced
        self.is_in_doubt = is_in_doubt
        """It was cut short, and nobody has said that it would have failed."""
        self.inputs = list(_inputs(run))
        self.detector_stop, self.needs = _detector_stop(run, policy, success=success)
        self.max_steps_stop = _budget_stop(run, policy.budget.max_steps, steps, [1] * steps)
        self.fixed_stop, self.fixed_reason = min(_fixed_stops(run, policy, is_in_doubt), default=(steps, ""))
        earlier_tunings_stop = risk_steps(run, policy.risk).stopped_at or steps
        self.current_stop = min(self.detector_stop, self.max_steps_stop, self.fixed_stop, earlier_tunings_stop)
        self.fold = 0
        self.highest: list[float] = []
        """After each step, the highest `stop_at` that would have stopped the run by then."""

    @property
    def peak(self) -> float:
        return self.highest[-1] if self.highest else -math.inf

    def score_stop(self, stop_at: float) -> int:
        return bisect_left(self.highest, stop_at) + 1 if self.peak >= stop_at else self.steps


@dataclass(slots=True)
class Sample:
    """The runs of one agent."""

    name: str | None
    policy: Policy
    cases: list[Case] = field(default_factory=list)
    runs: int = 0
    cut_short: int = 0
    left_out: Counter[str] = field(default_factory=Counter)
    """By cause: no_outcome, incomplete, enforced or cut_short."""
    has_other_policy: bool = False
    """The runs show that they were not recorded under `policy`."""

    def add(self, run: FinishedRun) -> None:
        self.runs += 1
        stop, risk = run.first_stop, self.policy.risk
        if stop is not None and stop.reason == Reason.RISK and not (risk.weights or risk.stop_after):
            self.has_other_policy = True
        self.cut_short += run.was_cut_short
        # A run that was cut short is usually labelled a failure, which says nothing of how it would have ended.
        is_in_doubt = run.was_cut_short and not run.stop_was_right
        success = is_in_doubt or run.stop_was_right is False or bool(run.success)
        if not run.is_whole or not all(step.features.get(name, -1) >= 0 for step in run.steps for name in MEASURED):
            self.left_out["incomplete"] += 1
        elif run.success is None and run.stop_was_right is None and not is_in_doubt:
            self.left_out["no_outcome"] += 1
        else:
            self.cases.append(Case(run, self.policy, success=success, is_in_doubt=is_in_doubt))

    def remove_bias(self, rate: float) -> None:
        """A few runs in doubt count as false stops. With more, only runs that were free to finish are a fair sample.

        To drop just the stopped ones would hide the very runs that the guard gets wrong.
        """
        if self._has_many_in_doubt(rate):
            self._keep([case for case in self.cases if not case.was_enforced], "enforced")
        if self._has_many_in_doubt(rate):
            self._keep([case for case in self.cases if not case.is_in_doubt], "cut_short")

    def _has_many_in_doubt(self, rate: float) -> bool:
        return sum(case.is_in_doubt for case in self.cases) > rate / 4 * sum(case.success for case in self.cases)

    def _keep(self, cases: list[Case], cause: str) -> None:
        self.left_out += Counter({cause: len(self.cases) - len(cases)})
        self.cases = cases


def _inputs(run: FinishedRun) -> Iterator[Sequence[float]]:
    """The score's, after each step but the last, where a stop would neither save nor lose anything."""
    averages = Averages()
    for step in run.steps[:-1]:
        averages = averages.after(step.features)
        yield array("f", averages.inputs())


def _detector_stop(run: FinishedRun, policy: Policy, *, success: bool) -> tuple[int, Thresholds]:
    """Also what the detectors would have to be loosened to, if they stop it."""
    steps, stop = len(run.steps), run.first_stop
    # With no needs, the policy's detectors cannot stop it, even if stricter ones did when it was recorded.
    if stop is None or stop.step >= steps or not (needs := loosening.needed_thresholds(run.steps, policy)):
        return steps, {}
    # Only a run's first stop is recorded. If that was not the detectors', assume the worst of them.
    return (stop.step, needs) if stop.reason in loosening.REASONS or success else (steps, {})


def _fixed_stops(run: FinishedRun, policy: Policy, is_in_doubt: bool) -> Iterator[tuple[int, str]]:
    """By what tuning leaves alone, such as a cost budget."""
    steps, stop, budget = len(run.steps), run.first_stop, policy.budget
    costs = [step.cost_usd or 0.0 for step in run.steps]
    stops = {
        "max_tokens": _budget_stop(run, budget.max_tokens, run.tokens, [step.tokens for step in run.steps]),
        "max_cost_usd": _budget_stop(run, budget.max_cost_usd, run.cost_usd or 0.0, costs),
        "max_seconds": _budget_stop(run, budget.max_seconds, run.seconds, []),
    }
    if is_in_doubt:
        stops["cut_short"] = steps - 1
    elif stop is not None and _is_fixed(stop, run, policy):
        stops[stop.reason or "manual"] = stop.step
    return ((step, reason) for reason, step in stops.items() if step < steps)


def _is_fixed(stop: RecordedVerdict, run: FinishedRun, policy: Policy) -> bool:
    """Whether a recorded stop would come again, for a cause that tuning neither changes nor works out afresh."""
    if stop.reason in loosening.REASONS:
        own_thresholds = {name for name, tool in policy.tools.items() if tool.stop_after}
        is_own = any(own_thresholds.intersection(step.tools) for step in run.steps[: stop.step][-1:])
        return is_own or not loosening.has_counts(run.steps)
    if stop.reason == Reason.MAX_STEPS:  # reached with the steps of the loops inside it
        limit = policy.budget.max_steps
        return limit is not None and stop.step < limit == (stop.evidence or {}).get("limit")
    return stop.reason not in (Reason.RISK, Reason.MANUAL, Reason.TARGET_MET, *_BUDGETS)


def _budget_stop(run: FinishedRun, limit: float | None, total: float, amounts: Sequence[float]) -> int:
    """A budget can stop a step between its model call and its tools, so the last step is not safe from it."""
    steps = len(run.steps)
    if limit is None or total < limit:
        return steps
    return min(steps - 1, next((step for step, used in enumerate(accumulate(amounts), 1) if used >= limit), steps))
