"""Checks of the user's set-up, which need no spans: the coding agents' hook, and the judge."""

from ..._core.judge.prompt import write_prompt
from ..._core.judge.review import NOT_STUCK_BELOW, STUCK_FROM
from ..._core.judge.settings import Judge
from ..._core.steps import Step, ToolCall
from ..._guard.judge.asker import consult
from ...integrations._coding_agents.agents import AGENTS
from ..hook.cli import has_hook, settings_file
from ..hook.files import logged_problems, state_file
from .diagnosis import Check

_PROBLEMS_SHOWN = 10
_NO_HOOK = "For a coding agent, run: loopguard install AGENT. To check a program, run: loopguard doctor -- COMMAND"
_LOOP = [ToolCall("archive", f"invoice 1, try {n}", "Error: you may not archive invoices.", True) for n in range(1, 9)]
_WORK = [ToolCall("archive", f"invoice {n}", "Archived.") for n in range(1, 9)]
_POOR = "Use a more capable model as the judge, or none. This one would stop healthy runs, or let loops go on."


def check_hook() -> list[Check]:
    files = {settings_file(agent, is_projects): None for agent in AGENTS.values() for is_projects in (False, True)}
    installed = ", ".join(map(str, filter(has_hook, files)))
    problems = [f"{when} {what}" for what, when in logged_problems().items()][-_PROBLEMS_SHOWN:]
    mend = f"Mend these, and delete {state_file('hook.log')}."
    return [
        Check("hook", bool(installed), f"in {installed}" if installed else "not installed", _NO_HOOK),
        Check("log", not problems, "; ".join(problems) or "no faults", mend),
    ]


def check_judge(judge: Judge) -> Check:
    """Whether it can tell a plain loop from plain work. It gets two invented runs, and nothing of the user's."""
    stuck = []
    for calls in (_LOOP, _WORK):
        steps = [Step(number, calls=(call,)) for number, call in enumerate(calls, 1)]
        answer = consult(judge, write_prompt(["Archive invoices 1 to 40."], steps, judge.prompt_characters))
        if answer.opinion is None:
            return Check("judge", False, "gave no opinion", f"The judge failed: {answer.failure}.")
        stuck.append(answer.opinion.stuck)
    detail = f"answers, and finds a plain loop {stuck[0]:.0%} likely to be stuck and plain work {stuck[1]:.0%}"
    return Check("judge", stuck[0] >= STUCK_FROM and stuck[1] < NOT_STUCK_BELOW, detail, _POOR)
