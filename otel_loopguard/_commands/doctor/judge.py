"""Checks that the judge answers, and that it can tell a plain loop from plain work."""

from __future__ import annotations

from ..._core.judge.prompt import write_prompt
from ..._core.judge.review import NOT_STUCK_BELOW, STUCK_FROM
from ..._core.judge.settings import Judge
from ..._core.steps import Step, ToolCall
from ..._guard.judge.asker import consult
from .diagnosis import Check, Diagnosis

_LOOP = [ToolCall("archive", f"invoice 1, try {n}", "Error: you may not archive invoices.", True) for n in range(1, 9)]
_WORK = [ToolCall("archive", f"invoice {n}", "Archived.") for n in range(1, 9)]
_POOR = "Use a more capable model as the judge, or none. This one would stop healthy runs, or let loops go on."


def diagnose_judge(judge: Judge) -> Diagnosis:
    """It sends two invented runs, and nothing of the user's."""
    stuck = []
    for calls in (_LOOP, _WORK):
        steps = [Step(number, calls=(call,)) for number, call in enumerate(calls, 1)]
        answer = consult(judge, write_prompt(["Archive invoices 1 to 40."], steps, judge.prompt_characters))
        if answer.opinion is None:
            return Diagnosis([Check("judge", False, "gave no opinion")], [f"The judge failed: {answer.failure}."])
        stuck.append(answer.opinion.stuck)
    is_right = stuck[0] >= STUCK_FROM and stuck[1] < NOT_STUCK_BELOW
    detail = f"answers, and finds a plain loop {stuck[0]:.0%} likely to be stuck and plain work {stuck[1]:.0%}"
    return Diagnosis([Check("judge", is_right, detail)], [] if is_right else [_POOR])
