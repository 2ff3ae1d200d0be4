"""The conditions that the file names under [handback] and [progress]."""

from __future__ import annotations

from ..detectors import Finding, History
from .loop_file import LoopFile
from .records import Iteration


class Handback:
    """Also a detector, so that the guard's warnings and stops carry these reasons."""

    def __init__(self, loop: LoopFile) -> None:
        self._loop = loop
        self._failures = {"learn": 0, "verify": 0}
        self._has_progressed = False
        self.idle_rounds = 0
        """Iterations without progress, since the last with some or the last fallback."""
        self.due: str | None = None
        """The condition that has been met."""
        self.message = ""
        """More about it, where its name is not enough."""

    def __call__(self, history: History, /) -> Finding | None:
        stage, count = max(self._failures.items(), key=lambda item: item[1])
        if not count:
            return None
        return Finding(
            reason=f"{stage}_failed",
            message=f"The {stage} step has failed " + ("twice in a row." if count > 1 else "once, of two allowed."),
            advice="If the next iteration fails too, the loop ends." if stage == "verify" else "",
            may_stop=count > 1,
        )

    @property
    def is_fallback_due_next(self) -> bool:
        """Whether the fallback runs if this iteration makes no progress."""
        limit = self._loop.no_progress_limit
        return bool(self._loop.fallback and limit and self.idle_rounds + 1 >= limit)

    def note_stage(self, stage: str, succeeded: bool) -> None:
        if stage == "learn" or "verify-failed-twice" in self._loop.handback_on:
            self._failures[stage] = 0 if succeeded else self._failures[stage] + 1
            if self._failures[stage] > 1:
                self.due = f"{stage}-failed-twice"

    def note_progress(self, progressed: bool) -> None:
        self._has_progressed |= progressed
        self.idle_rounds = 0 if progressed else self.idle_rounds + 1
        if self.idle_rounds == self._loop.no_progress_limit:
            self.idle_rounds = 0
            if self._loop.hands_back_without_progress:
                self.due = self.due or "no-progress"

    def note_request(self, iteration: Iteration, *, has_tried: bool) -> None:
        """Take the agent's NEEDS-HUMAN, if the file allows it."""
        self._has_progressed |= has_tried
        is_premature = self._loop.needs_progress_first and not self._has_progressed
        if iteration.markers["act"].needs_human and "needs-human" in self._loop.handback_on and not is_premature:
            self.due = "needs-human"
