"""One loop's totals, trend and verdict. It holds no prompts, arguments or results."""

from __future__ import annotations

from dataclasses import fields, replace
from typing import Any, NamedTuple

from msgspec import Struct

from .amounts import NOTHING, Amounts, Tally
from .budget import DEFAULT_BUDGET, Budget, Grant, limit_reached
from .convergence import DEFAULT_CONVERGENCE, Convergence, Score, ScoreTrend
from .decision import ADVICE_PREFIX, Action, Decision, Finding, Reason, State, Totals, Trend
from .policy import Policy
from .steps import Usage


class Verdict(NamedTuple):
    action: Action = Action.CONTINUE
    finding: Finding | None = None
    is_stopped: bool = False
    """Stopped, and the stop is enforced."""

    @property
    def reason(self) -> str | None:
        return self.finding.reason if self.finding else None

    @property
    def is_would_be_stop(self) -> bool:
        return self.action is Action.STOP and not self.is_stopped

    def says_the_same_as(self, other: Verdict) -> bool:
        return (self.action, self.reason, self.is_stopped) == (other.action, other.reason, other.is_stopped)


GO_ON = Verdict()
_COUNTS = [each.name for each in fields(Totals) if each.name != "seconds"]
_TARGET_MET = State.TARGET_MET  # Python 3.11 is slow to look a member up


class LoopState(Struct, omit_defaults=True):
    """One writer at a time, and any number of readers. Times are nanoseconds on the caller's clock.

    It keeps the settings that give a verdict, so that every process which loads it gives the same one.
    """

    started_ns: int
    latest_ns: int
    is_enforced: bool = True
    is_unenforced: bool = False
    """Drawn by `unenforced_share`: only its budgets and its target stop it."""
    budget: Budget = DEFAULT_BUDGET
    """With what has been granted."""
    convergence: Convergence = DEFAULT_CONVERGENCE
    granted: Grant | None = None
    _budget_before_grants: Budget | None = None
    iterations: int = 0
    steps: int = 0
    tool_calls: int = 0
    refused_calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cost_usd: float | None = None
    estimated_tokens: int = 0
    estimated_cost_usd: float = 0.0
    inner: Amounts = NOTHING
    """The part of the totals that the loops inside it used."""
    at_stop: Amounts | None = None
    """The totals at its first would-be stop, with the call that caused it, which an enforced run pays for too."""
    saved: Amounts = NOTHING
    """The work, in any loop, that its would-be stop saves."""
    saved_inside: Amounts = NOTHING
    """Observed, the part of the totals that inner loops' would-be stops save. Its budget does not count that."""
    trend: ScoreTrend | None = None
    verdict: Verdict = GO_ON
    _is_last_scored: bool = False
    _trend_warning: Finding | None = None
    _detector_warning: Finding | None = None
    _limit_reached_ns: int | None = None

    @classmethod
    def begin(cls, policy: Policy, started_ns: int, *, is_unenforced: bool = False) -> LoopState:
        return cls(started_ns, started_ns, policy.mode == "enforce", is_unenforced, policy.budget, policy.convergence)

    def restarted(self, now_ns: int) -> LoopState:
        """With the same settings, and nothing used or granted."""
        budget = self._budget_before_grants or self.budget
        return LoopState(now_ns, now_ns, self.is_enforced, self.is_unenforced, budget, self.convergence)

    @property
    def state(self) -> State:
        return self.trend.state if self.trend else State.INIT

    def add_iteration(self, score: Score | None, now_ns: int) -> None:
        self.iterations += 1
        self._is_last_scored = score is not None
        if score is not None:
            if (trend := self.trend) is None:
                trend = self.trend = ScoreTrend.begin(self.convergence, score, self.iterations)
            else:
                trend.add(score, self.iterations)
            is_met = trend.state is _TARGET_MET
            if is_met and self._limit_reached_ns == now_ns:
                self.verdict = GO_ON  # the same span's usage reached a limit, and a met target outranks that
            if is_met or not trend.progressed or self.verdict.finding is not None:
                self._judge(trend)
        self.check_budget(now_ns)

    def add_usage(self, usage: Usage | None, steps: int, is_inner: bool, is_saved: bool) -> None:
        """`is_saved` means that the would-be stop of an inner loop has claimed it."""
        self.steps += steps
        if usage is not None:
            self.input_tokens += usage.input_tokens
            self.output_tokens += usage.output_tokens
            self.cached_tokens += usage.cached_tokens
            if usage.cost_usd is not None:
                self.cost_usd = (self.cost_usd or 0.0) + usage.cost_usd
            self.estimated_tokens += usage.estimated_tokens
            self.estimated_cost_usd += usage.estimated_cost_usd
        if is_inner:
            self.inner += (amounts := Amounts.of(usage, steps))
            if is_saved and not self.is_enforced:
                self.saved_inside += amounts

    def add_refusal(self) -> None:
        self.refused_calls += 1

    def check_budget(self, now_ns: int) -> None:
        if now_ns > self.latest_ns:
            self.latest_ns = now_ns
        budget, saved, finding = self.budget, self.saved_inside, None
        steps, tokens = self.steps - saved.steps, self.input_tokens + self.output_tokens - saved.tokens
        if budget.max_iterations is not None and self.iterations >= budget.max_iterations:
            finding = limit_reached(Reason.MAX_ITERATIONS, self.iterations, budget.max_iterations)
        elif budget.max_steps is not None and steps >= budget.max_steps:
            finding = limit_reached(Reason.MAX_STEPS, steps, budget.max_steps)
        elif budget.max_tokens is not None and tokens >= budget.max_tokens:
            finding = limit_reached(Reason.MAX_TOKENS, tokens, budget.max_tokens, self.estimated_tokens)
        elif budget.max_cost_usd is not None and (cost := self._cost_against_budget()) >= budget.max_cost_usd:
            finding = limit_reached(Reason.MAX_COST_USD, cost, budget.max_cost_usd, round(self.estimated_cost_usd, 10))
        elif budget.max_seconds is not None:
            finding = self.overtime(self.latest_ns)
        if finding is not None and not self.verdict.is_stopped:
            self._limit_reached_ns = None if self.verdict.action is Action.STOP else now_ns
            self.stop(finding, is_forced=self.is_enforced)

    def warn(self, finding: Finding | None) -> None:
        """Set what the detectors suspect, or with None that they suspect nothing."""
        self._detector_warning = finding
        if finding is not None or self.verdict.finding is not None:
            self._show_warning()

    def stop(self, finding: Finding, *, is_forced: bool = False) -> None:
        """The first stop holds. A forced one is enforced in observe mode too."""
        if self.verdict.action is not Action.STOP or (is_forced and not self.verdict.is_stopped):
            self.verdict = Verdict(Action.STOP, finding, is_forced or self._enforces(finding))

    def resume(self, grant: Grant, now_ns: int) -> None:
        """Lift any stop. A budget that is still used up stops the loop again at once."""
        if grant.seconds and self.budget.max_seconds is not None:
            # Extra time counts from now: the wait for a person has used up the rest.
            overdue = (now_ns - self.started_ns) / 1e9 - self.budget.max_seconds
            grant = replace(grant, seconds=grant.seconds + max(0.0, overdue))
        self.granted = grant.plus(self.granted or Grant())
        self._set_budget(self._budget_before_grants or self.budget)
        self.verdict, self._trend_warning, self._detector_warning = GO_ON, None, None
        if self.trend is not None:
            self.trend.renew_patience()
        self.check_budget(self.latest_ns)

    def set_policy(self, policy: Policy, *, is_unenforced: bool = False) -> None:
        self.is_enforced, self.is_unenforced = policy.mode == "enforce", is_unenforced
        self._set_budget(policy.budget)
        self.convergence = policy.convergence
        if self.trend is not None:
            self.trend.settings = policy.convergence

    def set_target(self, target: float) -> None:
        """For one that is learnt after the scores."""
        if self.trend is not None:
            self.trend.set_target(target)
            if self.trend.state is _TARGET_MET:
                self._judge(self.trend)

    def overtime(self, now_ns: int) -> Finding | None:
        limit = self.budget.max_seconds
        if limit is None or now_ns - self.started_ns < limit * 1e9:
            return None
        return limit_reached(Reason.MAX_SECONDS, round((now_ns - self.started_ns) / 1e9, 3), limit)

    def tally(self, step: int = 0) -> Tally:
        tokens, cost = self.input_tokens + self.output_tokens, self.cost_usd
        totals = Amounts(self.iterations, self.steps, tokens, cost, self.estimated_tokens, self.estimated_cost_usd)
        if self.at_stop is None:
            return Tally(self.started_ns, step, totals, self.inner)
        return Tally(self.started_ns, step, totals, self.inner, totals - self.at_stop, self.saved)

    def decision(self, verdict: Verdict | None = None, **about_the_loop: Any) -> Decision:
        trend, (action, finding, is_stopped) = self.trend, verdict or self.verdict
        totals = {name: getattr(self, name) for name in _COUNTS}
        totals["estimated_cost_usd"] = round(self.estimated_cost_usd, 10)
        return Decision(
            action=action,
            state=self.state,
            reason=finding.reason if finding else None,
            observed=True,
            enforced=is_stopped or self._enforces(finding),
            message=finding.message if finding else "",
            advice=ADVICE_PREFIX + finding.advice if finding and finding.advice else "",
            evidence=dict(finding.evidence) if finding else {},
            totals=Totals(**totals, seconds=(self.latest_ns - self.started_ns) / 1e9),
            trend=trend.trend() if trend else Trend(),
            best_iteration=trend.best_iteration if trend else None,
            best_value=trend.best_value if trend else None,
            best_output_ref=trend.best_output_ref if trend else None,
            rollback=bool(trend and (trend.value != trend.best_value or not self._is_last_scored)),
            **about_the_loop,
        )

    def _cost_against_budget(self) -> float:
        return round((self.cost_usd or 0.0) - (self.saved_inside.cost_usd or 0.0), 10)

    def _set_budget(self, budget: Budget) -> None:
        self.budget = self.granted.added_to(budget) if self.granted else budget
        self._budget_before_grants = budget if self.granted else None

    def _enforces(self, finding: Finding | None) -> bool:
        is_excused = self.is_unenforced and finding is not None and finding.reason != Reason.TARGET_MET
        return self.is_enforced and not is_excused

    def _judge(self, trend: ScoreTrend) -> None:
        if self.verdict.action is Action.STOP:
            return
        finding = trend.finding()
        was_warned = self._trend_warning is not None or self.convergence.patience == 1
        if finding and finding.may_stop and (was_warned or trend.state is State.TARGET_MET):
            self.stop(finding)
            return
        self._trend_warning = finding
        if trend.progressed:
            self._detector_warning = None  # measured progress outranks whatever the detectors suspect
        self._show_warning()

    def _show_warning(self) -> None:
        if self.verdict.action is not Action.STOP:
            finding = self._trend_warning or self._detector_warning
            self.verdict = Verdict(Action.WARN, finding) if finding else GO_ON
