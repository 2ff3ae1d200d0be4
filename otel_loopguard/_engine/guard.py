"""One loop's state machine: what it is told goes in, a verdict comes out."""

from __future__ import annotations

from collections.abc import Callable
from math import inf

from .budget import limit_reached
from .convergence import Score, Trajectory
from .decision import ADVICE_PREFIX, Action, Decision, Finding, Reason, State, Totals, Trend
from .detection import Detection
from .policy import Policy
from .steps import Round, ToolCall, Usage

_TARGET_MET = State.TARGET_MET
_MANUAL_STOP = Finding(
    reason=Reason.MANUAL,
    message="The loop was stopped by hand.",
    advice="An operator has stopped this run. Say what is done and what is left.",
)


class Guard:
    """Not thread-safe. Times are nanoseconds on whatever clock the caller uses."""

    __slots__ = (
        "_convergence_warning",
        "_history",
        "_is_last_scored",
        "_on_fault",
        "action",
        "cached_tokens",
        "cost_usd",
        "finding",
        "input_tokens",
        "is_stopped",
        "iterations",
        "latest_ns",
        "output_tokens",
        "own_steps",
        "policy",
        "started_ns",
        "state",
        "steps",
        "tool_calls",
        "trajectory",
        "turn",
    )

    def __init__(self, policy: Policy, started_ns: int, on_fault: Callable[[Exception], None]) -> None:
        self.policy = policy
        self.started_ns = self.latest_ns = started_ns
        self.iterations = self.steps = self.own_steps = self.tool_calls = 0
        self.input_tokens = self.output_tokens = self.cached_tokens = 0
        self.cost_usd: float | None = None
        self.trajectory: Trajectory | None = None
        self.state = State.INIT
        self.action = Action.CONTINUE
        self.finding: Finding | None = None
        self.is_stopped = False
        """Stopped, and the stop is enforced."""
        self._on_fault = on_fault
        self._history: Detection | None = None
        self.turn: str | None = None
        self._is_last_scored = False
        self._convergence_warning: Finding | None = None

    def add_iteration(self, score: Score | None, now_ns: int) -> None:
        self.iterations += 1
        self._is_last_scored = score is not None
        if score is not None:
            trajectory = self.trajectory
            if trajectory is None:
                trajectory = self.trajectory = Trajectory(self.policy.convergence, score, self.iterations)
            else:
                trajectory.add(score, self.iterations)
            self.state = trajectory.state
            if not trajectory.progressed or self.finding or self._history or self.state is _TARGET_MET:
                self._judge(trajectory)
        self.check_budget(now_ns)

    def add_round(self, round_: Round) -> None:
        self.detection.add_round(round_)
        self._take_finding()

    def begin_step(self, thought: str | None, tokens: int | None, waited_seconds: float, *, is_reply: bool) -> None:
        self.own_steps += 1
        self.detection.begin_step(self.own_steps, thought, tokens, waited_seconds, is_reply=is_reply)
        self._take_finding()

    def add_tool_call(self, call: ToolCall, waited_seconds: float, *, is_last: bool) -> None:
        self.detection.add_call(call, waited_seconds, is_last=is_last)
        self._take_finding()

    def describe_step(self, thought: str | None, tokens: int | None) -> None:
        self.detection.describe_step(thought, tokens)

    def replace_call(self, index: int, call: ToolCall, *, is_last: bool) -> None:
        self.detection.replace_call(index, call, is_last=is_last)
        self._take_finding()

    def settle_step(self) -> None:
        if self._history:
            self._history.settle_step()
            self._take_finding()

    def add_usage(self, usage: Usage | None, steps: int, tool_calls: int) -> None:
        self.steps += steps
        self.tool_calls += tool_calls
        if usage is not None:
            self.input_tokens += usage.input_tokens
            self.output_tokens += usage.output_tokens
            self.cached_tokens += usage.cached_tokens
            if usage.cost_usd is not None:
                self.cost_usd = (self.cost_usd or 0.0) + usage.cost_usd

    def set_turn(self, turn: str) -> None:
        if turn != self.turn:
            self.turn = turn
            self.new_turn()

    def new_turn(self) -> None:
        """Detectors start again. Budgets and the trajectory do not."""
        self.release_history()
        self._show_warning()

    def release_history(self) -> None:
        """Free what only further steps would need. The verdict stays."""
        self._history = None

    def check_budget(self, now_ns: int) -> None:
        if now_ns > self.latest_ns:
            self.latest_ns = now_ns
        budget = self.policy.budget
        is_within_the_usual_limits = (
            self.iterations < (budget.max_iterations or inf)
            and self.steps < (budget.max_steps or inf)
            and not (budget.max_tokens or budget.max_cost_usd or budget.max_seconds)
        )
        if not is_within_the_usual_limits and self.action is not Action.STOP and (finding := self._reached_limit()):
            self._stop(finding)

    def stop_by_hand(self) -> None:
        """A person's brake, which holds in observe mode too."""
        if not self.is_stopped:
            self.action, self.finding, self.is_stopped = Action.STOP, _MANUAL_STOP, True

    def overtime(self, now_ns: int) -> Finding | None:
        limit = self.policy.budget.max_seconds
        if limit is None or now_ns - self.started_ns < limit * 1e9:
            return None
        return limit_reached(Reason.MAX_SECONDS, round((now_ns - self.started_ns) / 1e9, 3), limit)

    @property
    def detection(self) -> Detection:
        if self._history is None:
            self._history = Detection(self.policy)
        return self._history

    def totals(self) -> Totals:
        return Totals(
            iterations=self.iterations,
            steps=self.steps,
            tool_calls=self.tool_calls,
            input_tokens=self.input_tokens,
            output_tokens=self.output_tokens,
            cached_tokens=self.cached_tokens,
            cost_usd=self.cost_usd,
            seconds=(self.latest_ns - self.started_ns) / 1e9,
        )

    def decision(
        self, loop_name: str | None, loop_id: str, trace_id: str | None, blind_spots: tuple[str, ...]
    ) -> Decision:
        trajectory, finding = self.trajectory, self.finding
        return Decision(
            action=self.action,
            state=self.state,
            reason=finding.reason if finding else None,
            observed=True,
            enforced=self.is_stopped or self.policy.mode == "enforce",
            message=finding.message if finding else "",
            advice=ADVICE_PREFIX + finding.advice if finding and finding.advice else "",
            evidence=dict(finding.evidence) if finding else {},
            totals=self.totals(),
            trend=trajectory.trend() if trajectory else Trend(),
            best_iteration=trajectory.best_iteration if trajectory else None,
            best_value=trajectory.best_value if trajectory else None,
            best_output_ref=trajectory.best_output_ref if trajectory else None,
            rollback=bool(trajectory and (trajectory.value != trajectory.best_value or not self._is_last_scored)),
            blind_spots=blind_spots,
            loop_name=loop_name,
            loop_id=loop_id,
            trace_id=trace_id,
        )

    def _judge(self, trajectory: Trajectory) -> None:
        if self.action is Action.STOP:
            return
        finding = trajectory.finding()
        was_warned = self._convergence_warning is not None or self.policy.convergence.patience == 1
        if finding and finding.may_stop and (was_warned or trajectory.state is State.TARGET_MET):
            self._stop(finding)
            return
        self._convergence_warning = finding
        if trajectory.progressed:
            # Measured progress outranks whatever the detectors suspect.
            self.release_history()
        if finding or self.finding:
            self._show_warning()

    def _take_finding(self) -> None:
        detection = self.detection
        for fault in detection.take_faults():
            self._on_fault(fault)
        if detection.finding and detection.is_final and self.action is not Action.STOP:
            self._stop(detection.finding)
        self._show_warning()

    def _show_warning(self) -> None:
        if self.action is not Action.STOP:
            suspicion = self._history.finding if self._history else None
            self.finding = self._convergence_warning or suspicion
            self.action = Action.WARN if self.finding else Action.CONTINUE

    def _stop(self, finding: Finding) -> None:
        self.action, self.finding = Action.STOP, finding
        self.is_stopped = self.policy.mode == "enforce"

    def _reached_limit(self) -> Finding | None:
        budget = self.policy.budget
        if budget.max_iterations is not None and self.iterations >= budget.max_iterations:
            return limit_reached(Reason.MAX_ITERATIONS, self.iterations, budget.max_iterations)
        if budget.max_steps is not None and self.steps >= budget.max_steps:
            return limit_reached(Reason.MAX_STEPS, self.steps, budget.max_steps)
        if budget.max_tokens is not None and (tokens := self.input_tokens + self.output_tokens) >= budget.max_tokens:
            return limit_reached(Reason.MAX_TOKENS, tokens, budget.max_tokens)
        if budget.max_cost_usd is not None and (cost := round(self.cost_usd or 0.0, 10)) >= budget.max_cost_usd:
            return limit_reached(Reason.MAX_COST_USD, cost, budget.max_cost_usd)
        return None if budget.max_seconds is None else self.overtime(self.latest_ns)
