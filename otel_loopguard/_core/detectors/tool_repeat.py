"""The same call with the same result, alone or in a short cycle."""

from dataclasses import dataclass

from ..checks import check_count, check_escalation
from ..decision import Finding, Reason
from ..history import History
from .protocol import tool_names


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
    """Added to the thresholds of a single step that fails with a rate limit or the like."""

    def __post_init__(self) -> None:
        check_escalation(self, least=2)
        check_escalation(self, "cycle_warn_after", "cycle_stop_after", least=2)
        check_count(self, "transient_retries", least=0)

    def __call__(self, history: History, /) -> Finding | None:
        length, covered = _cycle(history)
        if not length:
            return None
        steps, rounds = history._steps[-length:], covered // length
        if _counts_as_one_step(history, length):
            retries = self._retries(history)
            warn_after, stop_after = history._thresholds(steps, self.warn_after + retries, self.stop_after + retries)
        else:
            warn_after, stop_after = history._thresholds(steps, self.cycle_warn_after, self.cycle_stop_after)
        if rounds < warn_after:
            return None
        tools, last = tool_names(steps), steps[-1].number
        first = last - rounds * length + 1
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
                "first_step": first,
                "step_numbers": f"{first}-{last}",
            },
            may_stop=rounds >= stop_after,
        )

    def _counts(self, history: History) -> dict[str, float]:
        length, covered = _cycle(history)
        if length and not _counts_as_one_step(history, length):
            return {"cycle_stop_after": covered // length}
        return {"stop_after": covered // (length or 1) - self._retries(history)}

    def _retries(self, history: History) -> int:
        return self.transient_retries if history._steps[-1].may_pass else 0


def is_left_to_tool_repeat(history: History, steps: float) -> bool:
    """Whether the last `steps` steps are one exact cycle, for which the policy's ToolRepeat has the thresholds."""
    return _cycle(history)[1] >= steps and any(isinstance(each, ToolRepeat) for each in history.detectors)


def _counts_as_one_step(history: History, length: int) -> bool:
    """One round of polls with one tool does."""
    steps = history._steps[-length:]
    return length == 1 or all(step.is_poll and step.tools == steps[0].tools for step in steps)


def _cycle(history: History) -> tuple[int, int]:
    """The length of the shortest cycle that explains the longest run of steps, and the length of that run."""
    best = 0, 0
    for length, matches in enumerate(history._steps[-1].matches if history._steps else (), 1):
        if matches >= length and matches + length > best[1]:
            best = length, matches + length
    return best
