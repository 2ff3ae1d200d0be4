"""Where the coding agents' hook is installed, and what it has logged."""

from ...integrations._coding_agents.agents import AGENTS
from ..hook.cli import has_hook, settings_file
from ..hook.files import logged_problems, state_file
from .diagnosis import Check, Diagnosis

_SHOWN = 10
_NO_HOOK = "For a coding agent, run: loopguard install AGENT. To check a program, run: loopguard doctor -- COMMAND"


def diagnose_hook() -> Diagnosis:
    files = {settings_file(agent, is_projects): None for agent in AGENTS.values() for is_projects in (False, True)}
    installed, problems = ", ".join(map(str, filter(has_hook, files))), [*logged_problems().items()][-_SHOWN:]
    checks = [Check("hook", bool(installed), f"in {installed}" if installed else "not installed")]
    checks += [Check("log", not problems, "; ".join(f"{when} {what}" for what, when in problems) or "no faults")]
    cures = [] if installed else [_NO_HOOK]
    return Diagnosis(checks, [*cures, f"Mend these, and delete {state_file('hook.log')}."] if problems else cures)
