"""The conditions that the file names under [handback] and [progress]. The run stops its loop when one is met."""

from typing import NamedTuple

from .loop_file import LoopFile
from .records import Iteration


class Condition(NamedTuple):
    reason: str
    """For spans, metrics and the journal."""
    message: str
    """Exported too, so it holds nothing that a command wrote."""


NEEDS_HUMAN = Condition("needs_human", "The agent asks for a person.")
NOT_COMMITTED = Condition("needs_human", "The checks pass only with files that no commit holds.")
NO_PROGRESS = Condition("stagnation", "The no-progress limit is reached.")
USAGE_UNKNOWN = Condition(
    "usage_unknown", "No limit can be enforced without the agent's usage. Set trigger.max_iterations."
)
INTERRUPTED = Condition("interrupted", "The run was stopped by hand.")
_FAILED_TWICE = {
    "learn": Condition("learn_failed", "The learn command failed twice in a row."),
    "verify": Condition("verify_failed", "The checks failed twice in a row."),
}


class Handback:
    def __init__(self, loop: LoopFile) -> None:
        self._loop = loop
        self._has_failed = {"learn": False, "verify": False}
        self._has_progressed = False
        self.idle_rounds = 0
        """Iterations without progress, since the last with some or the last fallback."""
        self.due: Condition | None = None

    @property
    def is_fallback_due_next(self) -> bool:
        """Whether the fallback runs if this iteration makes no progress."""
        return bool(self._loop.fallback) and self.idle_rounds + 1 == self._loop.no_progress_limit

    @property
    def warning(self) -> str:
        """For the agent and the person, when the next iteration may meet a condition."""
        if failed := next((stage for stage, has_failed in self._has_failed.items() if has_failed), None):
            return f"The {failed} step has failed. If it fails in the next iteration too, the loop ends."
        is_last_chance = self.idle_rounds and self.idle_rounds + 1 == self._loop.no_progress_limit
        if is_last_chance and self._loop.hands_back_without_progress:
            return "There has been no progress lately. Try a different approach, or the loop ends."
        return ""

    def note_stage(self, stage: str, succeeded: bool) -> None:
        if stage == "learn" or "verify-failed-twice" in self._loop.handback_on:
            if self._has_failed[stage] and not succeeded:
                self.due = _FAILED_TWICE[stage]
            self._has_failed[stage] = not succeeded

    def note_progress(self, progressed: bool) -> None:
        self._has_progressed |= progressed
        self.idle_rounds = 0 if progressed else self.idle_rounds + 1
        if self.idle_rounds == self._loop.no_progress_limit:
            self.idle_rounds = 0
            if self._loop.hands_back_without_progress:
                self.due = self.due or NO_PROGRESS

    def note_request(self, iteration: Iteration, *, shows_progress: bool) -> None:
        """Ends the run if the agent printed NEEDS-HUMAN, and the file allows that now."""
        self._has_progressed |= shows_progress
        is_premature = self._loop.needs_progress_first and not self._has_progressed
        if iteration.markers["act"].needs_human and "needs-human" in self._loop.handback_on and not is_premature:
            self.due = NEEDS_HUMAN
