"""What a detector is, and how it names steps and tools in a finding."""

from collections.abc import Iterable
from itertools import groupby
from typing import Protocol

from ..decision import Finding
from ..history import History, StepRecord
from ..steps import Step

_MAX_NAMED_TOOLS = 5


class Detector(Protocol):
    """Any callable that looks at a loop's history and says what is wrong, or returns None.

    It runs inside a span hook whenever the history changes, which is several times a step. So it must be
    quick, must not block, and should keep no state: one detector serves every loop. One that looks further
    back than 16 steps says how far in an attribute `steps_needed`.
    """

    def __call__(self, history: History, /) -> Finding | None: ...


def tool_names(steps: Iterable[StepRecord]) -> str:
    """The tools that the steps call, for a message."""
    names = list(dict.fromkeys(name for step in steps for name in step.tools))
    # Quoted as in CSV, so that the evidence can be split into names again.
    names = ['"' + name.replace('"', '""') + '"' if "," in name or '"' in name else name for name in names]
    return ", ".join(names[:_MAX_NAMED_TOOLS]) + (", ..." if len(names) > _MAX_NAMED_TOOLS else "")


def step_numbers(steps: Iterable[Step | StepRecord]) -> str:
    """The steps' numbers, such as "3,5,7-9", for the key `step_numbers` of a finding's evidence."""
    runs = ([step.number for _, step in run] for _, run in groupby(enumerate(steps), lambda at: at[1].number - at[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
