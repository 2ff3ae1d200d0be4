"""What a loop lacks. The codes, severities and grades are those of the loop.toml format."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .arguments import Command
from .crontab import cron_problem
from .loop_file import LoopFile

SEVERITIES = ("minor", "major", "critical")

_PENALTIES = {"minor": 5, "major": 15, "critical": 45}
_GRADES = ((90, "A"), (80, "B"), (70, "C"), (60, "D"))
_TRIGGERS = ("schedule", "event", "until-goal", "manual")
_OPEN_ENDED = re.compile(r"\b(?:improv|optimi[sz]|maximi[sz]|minimi[sz]|enhanc|refin)(?:e|ing)\b|\bpolish\b", re.I)


class Gap(NamedTuple):
    """A finding of the linter."""

    code: str
    severity: str
    message: str
    fix: str


def lint(loop: LoopFile) -> list[Gap]:
    """The worst come first."""
    checks = (_trigger, _limits, _work, _isolation, _knowledge, _people, _progress)
    gaps = [gap for check in checks for gap in check(loop)]
    return sorted(gaps, key=lambda gap: (-SEVERITIES.index(gap.severity), gap.code))


def score(gaps: Sequence[Gap]) -> int:
    return max(0, 100 - sum(_PENALTIES[gap.severity] for gap in gaps))


def grade(gaps: Sequence[Gap]) -> str:
    return next((letter for least, letter in _GRADES if score(gaps) >= least), "F")


def missing_files(loop: LoopFile, names: Sequence[str]) -> list[str]:
    # Path.is_file raises for a name that is too long.
    return [name for name in names if name and not os.path.isfile(loop.folder / name)]  # noqa: PTH113


def _trigger(loop: LoopFile) -> Iterator[Gap]:
    choose = 'Set trigger.type to "schedule", "event" or "until-goal".'
    if loop.trigger in ("", "manual"):
        yield Gap("L001", "major", "Only a person can start this loop.", choose)
    elif loop.trigger not in _TRIGGERS:
        yield Gap("L011", "minor", f"There is no trigger of type {loop.trigger!r}.", choose)
    elif loop.trigger == "schedule" and (problem := cron_problem(loop.cron)):
        message = f"trigger.cron is not valid: {problem}." if loop.cron else "The schedule does not say when."
        yield Gap("L011", "major", message, 'Set trigger.cron, such as "0 3 * * *" for 03:00 each day.')
    elif loop.trigger == "event" and not (loop.trigger_event or loop.trigger_source or loop.trigger_on):
        yield Gap("L011", "major", "The trigger does not say which event.", "Name it in trigger.on or trigger.source.")
    elif loop.trigger == "until-goal" and not loop.until:
        yield Gap("L011", "major", "The trigger does not say until what.", 'Set trigger.until, such as "tests pass".')


def _limits(loop: LoopFile) -> Iterator[Gap]:
    if loop.max_seconds or loop.max_tokens or loop.max_cost_usd:
        return
    if not loop.max_iterations:
        message = "The loop has no hard stop, so a goal that is never met keeps it running for ever."
        yield Gap("L002", "critical", message, "Set trigger.max_iterations or budget.max_seconds.")
    if loop.max_iterations or loop.until:
        fix = "Set budget.max_seconds, budget.max_tokens or budget.max_cost_usd."
        yield Gap("L008", "major", "Nothing limits the time or money that the iterations take.", fix)


def _work(loop: LoopFile) -> Iterator[Gap]:
    if not loop.act:
        yield Gap("L010", "major", "There is no agent to run.", 'Set act.command, such as "my-agent {prompt}".')
    if not (loop.verify or loop.review):
        yield Gap("L004", "major", "Nothing checks the agent's work.", 'Set verify.command, such as "pytest -q".')
    elif loop.act and any(_is_same_agent(loop.act, check) for check in (loop.verify, loop.review)):
        fix = "Verify with tests or a build, or give verify.reviewer_command another model."
        yield Gap("L005", "major", "The command or model that does the work also checks it.", fix)
    if "eval" in loop.tables and not loop.evaluate:
        yield Gap("L017", "major", "[eval] has nothing to run.", "Set eval.command, or remove the table.")
    if "learn" in loop.tables and not loop.learn:
        yield Gap("L018", "major", "[learn] has nothing to run.", "Set learn.command, or remove the table.")


def _is_same_agent(act: Command, check: Command) -> bool:
    models = [re.findall(r"(?:^| )--model[ =](\S+)", " ".join(command)) for command in (act, check)]
    return act == check or (act[:1] == check[:1] and bool(models[0]) and models[0] == models[1])


def _isolation(loop: LoopFile) -> Iterator[Gap]:
    fix = 'Set isolation.mode = "worktree".'
    if loop.isolation in ("", "none") and loop.is_parallel:
        yield Gap("L006", "major", "Parallel agents would edit the same files.", fix)
    elif loop.isolation in ("", "none"):
        yield Gap("L006", "minor", "The agent edits your own working tree.", fix)
    elif loop.isolation != "worktree":
        yield Gap("L006", "minor", f"There is no isolation of mode {loop.isolation!r}.", fix)


def _knowledge(loop: LoopFile) -> Iterator[Gap]:
    if not loop.ledger:
        fix = 'Set memory.file, such as "memory/ledger.md".'
        yield Gap("L003", "major", "With no ledger, an iteration cannot know what earlier ones tried.", fix)
    if not loop.skills:
        fix = "Write them in a file, and list it in skills.files."
        yield Gap("L007", "minor", "The agent is not told the project's conventions.", fix)
    if not loop.goal:
        yield Gap("L012", "minor", "The loop does not say what it is for.", "Set goal, above the first table.")
    if missing := missing_files(loop, (*loop.skills, loop.ledger, loop.prompt_file)):
        fix = "Create each, or correct its path, which starts at the loop file's folder."
        yield Gap("L013", "major", f"These files do not exist: {', '.join(missing)}.", fix)


def _people(loop: LoopFile) -> Iterator[Gap]:
    if not loop.handback_on:
        fix = 'Set handback.on, such as ["goal-reached", "budget-exceeded", "needs-human"].'
        yield Gap("L009", "major", "The loop does not say when a person takes over.", fix)
    if not loop.owner:
        yield Gap("L014", "major", "Nobody is named to accept the result.", "Set handback.owner to a person or team.")


def _progress(loop: LoopFile) -> Iterator[Gap]:
    if _OPEN_ENDED.search(loop.goal) and not (loop.no_progress_limit or loop.counts_errors or loop.patience):
        fix = "Set progress.markers and progress.no_progress_limit, or verify.error_pattern or verify.junit_file."
        yield Gap("L015", "major", "The goal has no end, and nothing notices when the gains stop.", fix)
    if "progress" not in loop.tables:
        return
    if not loop.markers and not loop.counts_errors:
        fix = 'Set progress.markers, such as ["IMPROVED"], and have a command print one at the start of a line.'
        yield Gap("L016", "major", "No marker is named, so progress can never be seen.", fix)
    elif loop.needs_eval_progress and not loop.evaluate:
        fix = "Set eval.command, or remove progress.require_eval_progress."
        yield Gap("L016", "major", "Only eval may report progress, and there is no eval.", fix)
    elif loop.fallback and not loop.no_progress_limit:
        yield Gap("L016", "major", "The fallback is never due.", "Set progress.no_progress_limit.")
    elif loop.no_progress_limit and not (loop.fallback or loop.hands_back_without_progress):
        fix = 'Set progress.fallback_command, or add "no-progress" to handback.on.'
        yield Gap("L016", "minor", "Nothing happens at progress.no_progress_limit.", fix)
