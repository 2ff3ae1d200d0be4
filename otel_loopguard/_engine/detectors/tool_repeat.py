"""The same call with the same result, alone or in a short cycle."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import takewhile
from operator import attrgetter

from ..checks import check_count, check_escalation
from ..decision import Finding, Reason
from ..history import History
from ..steps import Outcome, Step
from .protocol import step_numbers, tool_names

_LONGEST_CYCLE = 5
_SLOW_NS = 10 * 10**9
_KEYS = attrgetter("call_key", "result_key")


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolRepeat:
    """Finds a step, or a cycle of two to five steps, that comes back with the same calls and results."""

    warn_after: int = 3
    """Identical steps in a row, or rounds of polling several jobs in turn."""
    stop_after: int = 5
    """Two steps after the warning, so that the model can act on the advice."""
    cycle_warn_after: int = 2
    """Identical rounds of a cycle."""
    cycle_stop_after: int = 3
    transient_retries: int = 3
    """Added to the thresholds of a single step that fails with a rate limit or the like, or may be a wait."""

    def __post_init__(self) -> None:
        check_escalation(self, least=2)
        check_escalation(self, "cycle_warn_after", "cycle_stop_after", least=2)
        check_count(self, "transient_retries", least=0)

    @property
    def steps_needed(self) -> int:
        return _LONGEST_CYCLE * max(self.stop_after, self.cycle_stop_after) + self.transient_retries

    def __call__(self, history: History, /) -> Finding | None:
        features = history.steps[-1].features if history.steps else None
        if not features or not (features["repeated_calls"] and features["repeated_results"]):
            return None
        length, covered = _cycle(history)
        if not length:
            return None
        steps, rounds = history.steps[-length:], covered // length
        warn_after, stop_after = history.thresholds(steps, *self._thresholds(history.steps[-covered:], length))
        if rounds < warn_after:
            return None
        tools, repeats = tool_names(steps), history.steps[-rounds * length :]
        what = f"call to {tools}" if length == 1 else f"cycle of {length} steps ({tools})"
        return Finding(
            reason=Reason.TOOL_REPEAT,
            message=f"The same {what} gave the same result {rounds} times in a row.",
            advice=(
                f"You have made the same {what} {rounds} times and got the same result. Repeating it "
                "will not help. Change the arguments, use another tool, or answer with what you have. If you "
                "are waiting for something, wait longer between checks."
            ),
            evidence={
                "tools": tools,
                "repeats": rounds,
                "cycle_length": length,
                "first_step": repeats[0].number,
                "step_numbers": step_numbers(repeats),
            },
            may_stop=rounds >= stop_after,
        )

    def _thresholds(self, steps: list[Step], length: int) -> tuple[int, int]:
        calls = [call for step in steps[-length:] for call in step.calls]
        if length > 1 and not all(call.novelty and call.novelty.is_poll for call in calls):
            return self.cycle_warn_after, self.cycle_stop_after
        may_pass = any(call.outcome is Outcome.TRANSIENT for call in calls) or _runs_on_a_timer(steps)
        extra = self.transient_retries if may_pass else 0
        return self.warn_after + extra, self.stop_after + extra


def is_left_to_tool_repeat(history: History, steps: int) -> bool:
    """Whether the last `steps` steps are one exact cycle, for which the policy's ToolRepeat has the thresholds."""
    return any(isinstance(each, ToolRepeat) for each in history.detectors) and _cycle(history)[1] >= steps


def _cycle(history: History) -> tuple[int, int]:
    """The length of the shortest cycle that explains the longest run of steps, and the length of that run."""
    steps, best = history.steps[::-1], (0, 0)
    for length, step in enumerate(steps[1 : _LONGEST_CYCLE + 1], 1):
        if not _is_comparable(step):
            break
        matches = sum(takewhile(bool, map(_is_the_same, steps, steps[length:])))
        if matches >= length and matches + length > best[1]:
            best = length, matches + length
    return best


def _is_comparable(step: Step) -> bool:
    return bool(step.calls) and not (step.features["waiting"] or step.features["counts_off"])


def _is_the_same(later: Step, earlier: Step) -> bool:
    return (
        set(map(_KEYS, later.calls)) == set(map(_KEYS, earlier.calls))
        and _is_comparable(later)
        and _is_comparable(earlier)
        and all(call.novelty for call in later.calls + earlier.calls)
    )


def _runs_on_a_timer(steps: list[Step]) -> bool:
    """A slow call that always takes the same time is a time-out or a wait, and nothing tells which."""
    durations = [max(call.ended_ns - call.started_ns for call in step.calls) for step in steps[-3:]]
    return min(durations) >= max(_SLOW_NS, 0.95 * max(durations))
