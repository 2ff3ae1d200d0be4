"""The conditions that the file names under [handback] and [progress]."""

from .loop_file import LoopFile

_FAILED_TWICE = {"learn": "The learn command failed twice in a row.", "verify": "The checks failed twice in a row."}


class HandBack(Exception):  # noqa: N818 - it is no fault
    """Ends the run, with a reason and a message. Both are exported, so they hold nothing that a command wrote."""


class Conditions:
    """Each `note_` method raises `HandBack` if it completes a condition."""

    def __init__(self, loop: LoopFile) -> None:
        self._loop = loop
        self._has_failed = {"learn": False, "verify": False}
        self._has_progressed = False
        self.idle_rounds = 0
        """Iterations without progress, since the last with some or the last fallback."""

    @property
    def is_last_chance(self) -> bool:
        """Whether one more iteration without progress reaches the limit."""
        return self.idle_rounds + 1 == self._loop.no_progress_limit

    @property
    def warning(self) -> str:
        """For the agent and the person, when the next iteration may meet a condition."""
        if failed := next((stage for stage, has_failed in self._has_failed.items() if has_failed), None):
            return f"The {failed} step has failed. If it fails in the next iteration too, the loop ends."
        if self.idle_rounds and self.is_last_chance and self._loop.hands_back_without_progress:
            return "There has been no progress lately. Try a different approach, or the loop ends."
        return ""

    def note_stage(self, stage: str, succeeded: bool) -> None:
        if self._has_failed[stage] and not succeeded:
            raise HandBack(f"{stage}_failed", _FAILED_TWICE[stage])
        self._has_failed[stage] = not succeeded

    def note_request(self, needs_human: bool, *, progressed: bool) -> None:
        self._has_progressed |= progressed
        is_premature = self._loop.needs_progress_first and not self._has_progressed
        if needs_human and "needs-human" in self._loop.handback_on and not is_premature:
            raise HandBack("needs_human", "The agent asks for a person.")

    def note_progress(self, progressed: bool) -> None:
        if not progressed and self.is_last_chance and self._loop.hands_back_without_progress:
            raise HandBack("stagnation", "The no-progress limit is reached.")
        self.idle_rounds = 0 if progressed or self.is_last_chance else self.idle_rounds + 1
