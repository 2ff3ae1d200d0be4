"""A very long run of steps that bring nothing new, whatever their excuse."""

from __future__ import annotations

from dataclasses import dataclass

from ..checks import check_escalation
from ..decision import Finding, Reason
from ..history import History
from ..steps import Outcome, ToolCall
from .protocol import step_numbers

_STEPS_BETWEEN_CHECKS = 5
_FULL_REPORT = 60


@dataclass(frozen=True, slots=True, kw_only=True)
class LongStall:
    """Ends what the other detectors let pass: patient polling, a number that only grows, notes without end."""

    warn_after: int = 60
    """Steps in a row that brought nothing new."""
    stop_after: int = 120
    """An hour of polls that wait 30 seconds each."""

    failure_warn_after: int = 7
    """Times that one call has failed in one way, whatever was changed in between. A bare failure counts half."""
    failure_stop_after: int = 9

    def __post_init__(self) -> None:
        check_escalation(self, least=2)
        check_escalation(self, "failure_warn_after", "failure_stop_after", least=2)

    @property
    def steps_needed(self) -> int:
        return 4 * self.failure_stop_after

    def __call__(self, history: History, /) -> Finding | None:
        steps, fewest = history.steps, self.failure_warn_after - 1
        # The warning stands while the agent makes its next change.
        for step in steps[: -_STEPS_BETWEEN_CHECKS - 1 : -1]:
            if step.features["times_seen"] >= fewest:
                for call in step.calls:
                    if finding := self._lasting_failure(history, call):
                        return finding
        return self._stall(history) if steps and steps[-1].features["stale_steps"] >= self.warn_after else None

    def _lasting_failure(self, history: History, call: ToolCall) -> Finding | None:
        novelty = call.novelty
        # With nothing in between, the other detectors' thresholds decide.
        if novelty is None or novelty.repeats == novelty.times or call.outcome is Outcome.TRANSIENT:
            return None
        if call.outcome is not Outcome.FAILED and not call._traits.mentions_trouble:
            return None
        made = [(step, each) for step in history.steps for each in step.calls if each.call_key == call.call_key]
        steps = [step for step, each in made if each.result_key == call.result_key]
        times = novelty.times + 1
        # A line or two may read the same while much changes behind it.
        count = times / 2 if call._traits.result_length < _FULL_REPORT else times
        warn_after, stop_after = history.thresholds(steps, self.failure_warn_after, self.failure_stop_after)
        if count < max(warn_after, self.failure_warn_after) or made[-1][1] is not call:
            return None
        return Finding(
            reason=Reason.DEAD_END,
            message=f"The same call to {call.name} has failed in the same way {times} times, despite other work.",
            advice=(
                f"{call.name} has failed in the same way {times} times, so your changes miss the cause. Question "
                "your diagnosis, check that your changes take effect, or report that you are blocked."
            ),
            evidence={
                "pattern": "lasting_failure",
                "tools": call.name,
                "steps": times,
                "step_numbers": step_numbers(steps[-times:]),
            },
            may_stop=count >= max(stop_after, self.failure_stop_after) and steps[-1] is history.steps[-1],
        )

    def _stall(self, history: History) -> Finding | None:
        count = int(history.steps[-1].features["stale_steps"])
        # A tool's own thresholds can only make this more patient.
        warn_after, stop_after = history.thresholds(history.steps[-count:], self.warn_after, self.stop_after)
        if count < warn_after:
            return None
        last = history.steps[-1].number
        first = max(1, last - count + 1)
        return Finding(
            reason=Reason.DEAD_END,
            message=f"{count} steps in a row have shown no end in sight.",
            advice=(
                f"Your last {count} steps have shown no end in sight. If you are waiting for something, find out "
                "whether it is stuck. Otherwise say what is done and what is left."
            ),
            evidence={"pattern": "long_stall", "steps": count, "step_numbers": f"{first}-{last}", "first_step": first},
            may_stop=count >= max(stop_after, self.stop_after),
        )
