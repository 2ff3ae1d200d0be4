"""A very long run of steps that bring nothing new, whatever their excuse."""

from dataclasses import dataclass

from ..checks import check_escalation
from ..decision import Finding, Reason
from ..history import STALE_WEIGHT, Grade, History
from .protocol import step_numbers, tool_names
from .tool_repeat import is_left_to_tool_repeat

_STEPS_BETWEEN_CHECKS = 5


@dataclass(frozen=True, slots=True, kw_only=True)
class LongStall:
    """Ends what the other detectors let pass: patient polling, a counter that only grows, a failure that lasts."""

    warn_after: int = 60
    """The stale count, to which a stale step adds 2.4, and one that follows a wait adds 1."""
    stop_after: int = 120
    """50 stale steps, or an hour of polls that wait 30 seconds each."""

    failure_warn_after: int = 7
    """Times that one call has failed in one way, whatever was changed in between."""
    failure_stop_after: int = 20

    def __post_init__(self) -> None:
        check_escalation(self, least=2)
        check_escalation(self, "failure_warn_after", "failure_stop_after", least=2)

    def __call__(self, history: History, /) -> Finding | None:
        if not history._steps:
            return None
        stall, failure = self._stall(history), self._lasting_failure(history)
        return stall if stall and stall.may_stop else failure or stall

    def _counts(self, history: History) -> dict[str, float]:
        latest = history._steps[-1]
        return {"stop_after": latest.stale_count, "failure_stop_after": latest.failures}

    def _lasting_failure(self, history: History) -> Finding | None:
        # The warning stands while the agent makes its next change, until it makes the failing call again.
        recent = history._steps[-_STEPS_BETWEEN_CHECKS:]
        failed = [step for step in recent if step.failures >= self.failure_warn_after]
        if not failed:
            return None
        step = failed[-1]
        warn_after, stop_after = history._thresholds([step], self.failure_warn_after, self.failure_stop_after)
        same = [each for each in history._steps if each.call_keys == step.call_keys]
        if step.failures < warn_after or same[-1] is not step or is_left_to_tool_repeat(history, step.failures):
            return None
        tools, times = tool_names([step]), step.failures
        return Finding(
            reason=Reason.DEAD_END,
            message=f"The same call to {tools} has failed in the same way {times} times, despite other work.",
            advice=(
                f"{tools} has failed in the same way {times} times, so your changes miss the cause. Question "
                "your diagnosis, check that your changes take effect, or report that you are blocked."
            ),
            evidence={"pattern": "lasting_failure", "tools": tools, "steps": times, "step_numbers": step_numbers(same)},
            may_stop=times >= max(stop_after, self.failure_stop_after) and step is recent[-1],
            is_doubtful=True,
        )

    def _stall(self, history: History) -> Finding | None:
        latest = history._steps[-1]
        if latest.stale_count < self.warn_after or latest.grade <= Grade.ALIKE:
            return None
        steps = history._streak(lambda step: step.grade > Grade.ALIKE)
        # A tool's own thresholds are in steps, and can only make this more patient.
        warn_after, stop_after = (STALE_WEIGHT * each for each in history._thresholds(steps, 0, 0))
        if latest.stale_count < warn_after:
            return None
        return Finding(
            reason=Reason.DEAD_END,
            message="A long run of steps has shown no end in sight.",
            advice=(
                "Your steps have long shown no end in sight. If you are waiting for something, find out "
                "whether it is stuck. Otherwise say what is done and what is left."
            ),
            evidence={"pattern": "long_stall", "count": int(latest.stale_count), "step_numbers": step_numbers(steps)},
            may_stop=latest.stale_count >= max(stop_after, self.stop_after),
            is_doubtful=True,
        )
