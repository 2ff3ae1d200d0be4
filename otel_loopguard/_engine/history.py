"""The recent past of one loop, which detectors read."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import InitVar, dataclass, field

from .steps import Round, Step
from .tool_policy import ToolPolicy


@dataclass(slots=True, kw_only=True)
class History:
    """The latest steps and rounds of the current turn, oldest first. Read it; do not change it."""

    steps: list[Step] = field(default_factory=list)
    rounds: list[Round] = field(default_factory=list)
    tools: Mapping[str, ToolPolicy] = field(default_factory=dict)
    """The policy's settings for single tools."""
    detectors: Sequence[object] = ()
    """The policy's detectors, so that one can leave a pattern to another."""
    # Programs written for 0.1 may pass these. They have no effect.
    length: InitVar[int] = 0
    keeps_text: InitVar[bool] = True
    watches_repeats: InitVar[bool] = True
    growth_to_watch: InitVar[float] = 0.0
    wait_seconds: InitVar[float] = 0.0

    def streak(self, belongs: Callable[[Step], object]) -> list[Step]:
        """The unbroken run of such steps that ends with the newest."""
        start = len(self.steps)
        while start and belongs(self.steps[start - 1]):
            start -= 1
        return self.steps[start:]

    def thresholds(self, steps: Sequence[Step], warn_after: int, stop_after: int) -> tuple[int, int]:
        """The most patient thresholds that a tool in `steps` has of its own, else the ones given."""
        if not self.tools:
            return warn_after, stop_after
        policies = (self.tools.get(call.name) for step in steps for call in step.calls)
        own = [(each.warn_after, each.stop_after) for each in policies if each and each.warn_after and each.stop_after]
        return max(own, default=(warn_after, stop_after))
