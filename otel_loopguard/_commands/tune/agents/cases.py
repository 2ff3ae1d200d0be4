"""Turns recorded runs into what tuning needs of them, and picks those that it can learn from without bias."""

from __future__ import annotations

from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from ...._core.decision import Reason
from ...._core.policy import Policy
from ...._core.risk import MEASURED, Averages
from ...._journal.loop_summary import RecordedVerdict
from ...._journal.report.drift import Shape, risk_steps, shape_of
from ...._journal.runs import FinishedRun
from ..live_verdicts import STOP_DELAY
from . import loosening
from .loosening import Thresholds

_BUDGETS = (Reason.MAX_STEPS, Reason.MAX_TOKENS, Reason.MAX_COST_USD, Reason.MAX_SECONDS)


@dataclass(slots=True, kw_only=True)
class Case:
    """One run. Each `*_stop` is the number of steps that would have run, which is `steps` if it is not stopped."""

    success: bool
    steps: int
    inputs: list[array[float]]
    """After each step but the last, where a stop would neither save nor lose anything."""
    tokens: int
    cost_usd: float | None
    shape: Shape
    detector_stop: int
    needs: Thresholds
    """What the detectors would have to be loosened to, if they stop it."""
    max_steps_stop: int
    fixed_stop: int
    """By what tuning leaves alone, such as a cost budget."""
    fixed_reason: str | None
    risk_stop: int
    """By the rule of an earlier tuning."""
    was_enforced: bool
    is_in_doubt: bool
    """It was cut short, and nobody has said that it would have failed."""

    @property
    def current_stop(self) -> int:
        return min(self.detector_stop, self.max_steps_stop, self.fixed_stop, self.risk_stop)


@dataclass(slots=True)
class Sample:
    """The runs of one agent."""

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
        was_ignored = stop is not None and stop.enforced and len(run.steps) > stop.step + STOP_DELAY
        is_cut_short = run.was_cut_short and not was_ignored
        self.cut_short += is_cut_short
        # A run that was cut short is usually labelled a failure, which says nothing of how it would have ended.
        is_in_doubt = is_cut_short and not run.stop_was_right
        success = run.success if run.stop_was_right is None else not run.stop_was_right or bool(run.success)
        if not run.is_whole or not all(step.features.get(name, -1) >= 0 for step in run.steps for name in MEASURED):
            self.left_out["incomplete"] += 1
        elif success is None and not is_in_doubt:
            self.left_out["no_outcome"] += 1
        else:
            self.cases.append(_case(run, self.policy, success=is_in_doubt or bool(success), is_in_doubt=is_in_doubt))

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
        self.left_out[cause] += len(self.cases) - len(cases)
        self.cases = cases


def _case(run: FinishedRun, policy: Policy, *, success: bool, is_in_doubt: bool) -> Case:
    steps, averages, inputs = len(run.steps), Averages(), []
    for step in run.steps[:-1]:
        averages = averages.after(step.features)
        inputs.append(array("f", averages.inputs()))
    detector_stop, needs = _detector_stop(run, policy, success=success)
    fixed_stop, fixed_reason = min(_fixed_stops(run, policy, is_in_doubt=is_in_doubt), default=(steps, None))
    return Case(
        success=success,
        steps=steps,
        inputs=inputs,
        tokens=run.tokens,
        cost_usd=run.cost_usd,
        shape=shape_of(run),
        detector_stop=detector_stop,
        needs=needs,
        max_steps_stop=_budget_stop(run, policy.budget.max_steps, steps, [1] * steps),
        fixed_stop=fixed_stop,
        fixed_reason=fixed_reason,
        risk_stop=risk_steps(run, policy.risk).stopped_at or steps,
        was_enforced=run.was_enforced,
        is_in_doubt=is_in_doubt,
    )


def _detector_stop(run: FinishedRun, policy: Policy, *, success: bool) -> tuple[int, Thresholds]:
    steps, stop = len(run.steps), run.first_stop
    # With no needs, the policy's detectors cannot stop it, even if stricter ones did when it was recorded.
    if stop is None or stop.step >= steps or not (needs := loosening.needed_thresholds(run.steps, policy)):
        return steps, {}
    # Only a run's first stop is recorded. If that was not the detectors', assume the worst of them.
    return (stop.step, needs) if stop.reason in loosening.REASONS or success else (steps, {})


def _fixed_stops(run: FinishedRun, policy: Policy, *, is_in_doubt: bool) -> Iterator[tuple[int, str]]:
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
