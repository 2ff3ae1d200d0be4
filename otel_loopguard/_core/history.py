"""The recent past of one loop, which detectors read."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import TypeVar

from msgspec import Struct

from .steps import Round, Step
from .tool_policy import ToolPolicy

LONGEST_CYCLE = 5
STALE_WEIGHT = 2.4
"""What a stale step adds to the stale count, where a patient one adds 1."""
_Step = TypeVar("_Step")


class Grade(IntEnum):
    """How little a call brought. A step has the lowest grade of its calls. docs/detectors.md has the rules."""

    NEW = 0
    ALIKE = 1
    """It looks like earlier ones, but may well be work. It can be warned of, and never leads to a stop."""
    PATIENT = 2
    """Nothing new, but after a wait or a compaction."""
    STALE = 3
    FUTILE = 4


class StepRecord(Struct, array_like=True, gc=False):
    """What a loop's state keeps of a step. Each count includes the step itself."""

    number: int
    tokens: int | None = None
    waited_seconds: float = 0.0
    is_reply: bool = False
    tools: tuple[str, ...] = ()
    call_keys: tuple[int, ...] = ()
    key: int | None = None
    """Of all its calls and results. None if it cannot be a sure repeat."""
    grade: Grade = Grade.NEW
    staleness: float = 0.0
    """From 0 to 1, how much of what it asked and learnt was seen before."""
    restated: float = 0.0
    is_empty: bool = False
    is_verbatim: bool = False
    is_runaway: bool = False
    is_poll: bool = False
    has_failed: bool = False
    may_pass: bool = False
    """It failed in a way that a retry may cure."""
    is_circling: bool = False
    """One of its calls has had this result three times since the last new step."""
    failures: int = 0
    """How often one of its calls has failed in one way, with other work between."""
    matches: tuple[int, ...] = ()
    """For each length of a cycle, the steps in a row that equal the one that far back."""
    futile_count: float = 0.0
    stale_count: float = 0.0


class RoundRecord(Struct, array_like=True, gc=False):
    marks: str
    confidence: float | None
    progress: bool | None


@dataclass(slots=True, kw_only=True)
class History:
    """The latest steps and rounds of the current turn, oldest first. Read it; do not change it."""

    steps: list[Step] = field(default_factory=list)
    rounds: list[Round] = field(default_factory=list)
    tools: Mapping[str, ToolPolicy] = field(default_factory=dict)
    """The policy's settings for single tools."""
    detectors: Sequence[object] = ()
    """The policy's detectors, so that one can leave a pattern to another."""
    # The built-in detectors read these, which hold no text.
    _steps: list[StepRecord] = field(default_factory=list, repr=False)
    _rounds: list[RoundRecord] = field(default_factory=list, repr=False)

    def streak(self, belongs: Callable[[Step], object]) -> list[Step]:
        """The unbroken run of such steps that ends with the newest. A step that another process took breaks it."""
        steps = self.steps[len(self.steps) - _streak_length(self.steps, belongs) :]
        gaps = [index for index in range(1, len(steps)) if steps[index].number != steps[index - 1].number + 1]
        return steps[max(gaps, default=0) :]

    def thresholds(self, steps: Sequence[Step], warn_after: int, stop_after: int) -> tuple[int, int]:
        """The most patient thresholds that a tool in `steps` has of its own, else the ones given."""
        return self._own_thresholds(call.name for step in steps for call in step.calls) or (warn_after, stop_after)

    def _streak(self, belongs: Callable[[StepRecord], object]) -> list[StepRecord]:
        return self._steps[len(self._steps) - _streak_length(self._steps, belongs) :]

    def _thresholds(self, steps: Sequence[StepRecord], warn_after: int, stop_after: int) -> tuple[int, int]:
        return self._own_thresholds(name for step in steps for name in step.tools) or (warn_after, stop_after)

    def _own_thresholds(self, names: Iterable[str]) -> tuple[int, int] | None:
        policies = map(self.tools.get, names) if self.tools else ()
        own = [(each.warn_after, each.stop_after) for each in policies if each and each.warn_after and each.stop_after]
        return max(own, default=None)


def _streak_length(steps: Sequence[_Step], belongs: Callable[[_Step], object]) -> int:
    return next((count for count, step in enumerate(reversed(steps)) if not belongs(step)), len(steps))
