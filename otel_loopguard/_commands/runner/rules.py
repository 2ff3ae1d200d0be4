"""What a loop lacks. The codes, severities and grades are those of the loop.toml format."""

import re
from collections.abc import Iterator
from enum import Enum
from typing import NamedTuple

from .arguments import Command
from .cron_line import cron_problem
from .loop_file import LoopFile

PENALTIES = {"minor": 5, "major": 15, "critical": 45}

_TRIGGERS = ("schedule", "event", "until-goal", "manual")
_OPEN_ENDED = re.compile(r"\b(?:improv|optimi[sz]|maximi[sz]|minimi[sz]|enhanc|refin)(?:e|ing)\b|\bpolish\b", re.I)


class Severity(str, Enum):
    MINOR = "minor"
    MAJOR = "major"
    CRITICAL = "critical"


class Finding(NamedTuple):
    code: str
    severity: str
    message: str
    fix: str


RULES = {
    "L001": ("major", "No trigger, or a manual one"),
    "L002": ("critical", "No limit on iterations, time, tokens or cost"),
    "L003": ("major", "No ledger"),
    "L004": ("major", "No verify step"),
    "L005": ("major", "Verify is the act command, or the same program with the same --model"),
    "L006": ("minor/major", "No isolation. Major with act.parallel"),
    "L007": ("minor", "No skills"),
    "L008": ("major", "No limit on time, tokens or cost"),
    "L009": ("major", "No handback.on"),
    "L010": ("major", "No act command"),
    "L011": ("major/minor", "A trigger without its event, until or valid cron. Minor for an unknown type"),
    "L012": ("minor", "No goal"),
    "L013": ("major", "A skill, the ledger or the prompt file does not exist"),
    "L014": ("major", "No owner"),
    "L015": ("major", 'A goal such as "improve X", with nothing to notice when the gains stop'),
    "L016": ("major/minor", "Progress cannot be seen, or the fallback is never due. Minor if the limit does nothing"),
    "L017": ("major", "[eval] has no command"),
    "L018": ("major", "[learn] has no command"),
}
"""The severities of each rule, with the usual one first, and what it finds."""


def _finding(code: str, message: str, fix: str, severity: str = "") -> Finding:
    return Finding(code, severity or RULES[code][0].partition("/")[0], message, fix)


def findings_in(loop: LoopFile) -> list[Finding]:
    """The worst come first."""
    checks = (_trigger, _limits, _work, _isolation, _knowledge, _people, _progress)
    findings = [finding for check in checks for finding in check(loop)]
    return sorted(findings, key=lambda finding: (-PENALTIES[finding.severity], finding.code))


def _trigger(loop: LoopFile) -> Iterator[Finding]:
    choose = 'Set trigger.type to "schedule", "event" or "until-goal".'
    if loop.trigger in ("", "manual"):
        yield _finding("L001", "Only a person can start this loop.", choose)
    elif loop.trigger not in _TRIGGERS:
        yield _finding("L011", f"There is no trigger of type {loop.trigger!r}.", choose, "minor")
    elif loop.trigger == "schedule" and (problem := cron_problem(loop.cron)):
        message = f"trigger.cron is not valid: {problem}." if loop.cron else "The schedule does not say when."
        yield _finding("L011", message, 'Set trigger.cron, such as "0 3 * * *" for 03:00 each day.')
    elif loop.trigger == "event" and not (loop.trigger_event or loop.trigger_source or loop.trigger_on):
        yield _finding("L011", "The trigger does not say which event.", "Name it in trigger.on or trigger.source.")
    elif loop.trigger == "until-goal" and not loop.until:
        yield _finding("L011", "The trigger does not say until what.", 'Set trigger.until, such as "tests pass".')


def _limits(loop: LoopFile) -> Iterator[Finding]:
    if loop.max_seconds or loop.max_tokens or loop.max_cost_usd:
        return
    if not loop.max_iterations:
        message = "The loop has no hard stop, so a goal that is never met keeps it running for ever."
        yield _finding("L002", message, "Set trigger.max_iterations or budget.max_seconds.")
    if loop.max_iterations or loop.until:
        fix = "Set budget.max_seconds, budget.max_tokens or budget.max_cost_usd."
        yield _finding("L008", "Nothing limits the time or money that the iterations take.", fix)


def _work(loop: LoopFile) -> Iterator[Finding]:
    if not loop.act:
        yield _finding("L010", "There is no agent to run.", 'Set act.command, such as "my-agent {prompt}".')
    if not (loop.verify or loop.review):
        yield _finding("L004", "Nothing checks the agent's work.", 'Set verify.command, such as "pytest -q".')
    elif loop.act and any(_is_same_agent(loop.act, check) for check in (loop.verify, loop.review)):
        fix = "Verify with tests or a build, or give verify.reviewer_command another model."
        yield _finding("L005", "The command or model that does the work also checks it.", fix)
    if "eval" in loop.tables and not loop.evaluate:
        yield _finding("L017", "[eval] has nothing to run.", "Set eval.command, or remove the table.")
    if "learn" in loop.tables and not loop.learn:
        yield _finding("L018", "[learn] has nothing to run.", "Set learn.command, or remove the table.")


def _is_same_agent(act: Command, check: Command) -> bool:
    models = [re.findall(r"(?:^| )--model[ =](\S+)", " ".join(command)) for command in (act, check)]
    return act == check or (act[:1] == check[:1] and bool(models[0]) and models[0] == models[1])


def _isolation(loop: LoopFile) -> Iterator[Finding]:
    fix = 'Set isolation.mode = "worktree".'
    if loop.isolation in ("", "none") and (loop.parallel is True or loop.parallel > 1):
        yield _finding("L006", "Parallel agents would edit the same files.", fix, "major")
    elif loop.isolation in ("", "none"):
        yield _finding("L006", "The agent edits your own working tree.", fix)
    elif loop.isolation != "worktree":
        yield _finding("L006", f"There is no isolation of mode {loop.isolation!r}.", fix)


def _knowledge(loop: LoopFile) -> Iterator[Finding]:
    if not loop.ledger:
        fix = 'Set memory.file, such as "memory/ledger.md".'
        yield _finding("L003", "With no ledger, an iteration cannot know what earlier ones tried.", fix)
    if not loop.skills:
        fix = "Write them in a file, and list it in skills.files."
        yield _finding("L007", "The agent is not told the project's conventions.", fix)
    if not loop.goal:
        yield _finding("L012", "The loop does not say what it is for.", "Set goal, above the first table.")
    if missing := loop.missing(*loop.skills, loop.ledger, loop.prompt_file):
        fix = "Create each, or correct its path, which starts at the loop file's folder."
        yield _finding("L013", f"These files do not exist: {', '.join(missing)}.", fix)


def _people(loop: LoopFile) -> Iterator[Finding]:
    if not loop.handback_on:
        fix = 'Set handback.on, such as ["goal-reached", "budget-exceeded", "needs-human"].'
        yield _finding("L009", "The loop does not say when a person takes over.", fix)
    if not loop.owner:
        yield _finding("L014", "Nobody is named to accept the result.", "Set handback.owner to a person or team.")


def _progress(loop: LoopFile) -> Iterator[Finding]:
    if _OPEN_ENDED.search(loop.goal) and not (loop.no_progress_limit or loop.counts_errors or loop.patience):
        fix = "Set progress.markers and progress.no_progress_limit, or verify.error_pattern or verify.junit_file."
        yield _finding("L015", "The goal has no end, and nothing notices when the gains stop.", fix)
    if "progress" not in loop.tables:
        return
    if not loop.markers and not loop.counts_errors:
        fix = 'Set progress.markers, such as ["IMPROVED"], and have a command print one at the start of a line.'
        yield _finding("L016", "No marker is named, so progress can never be seen.", fix)
    elif loop.needs_eval_progress and not loop.evaluate:
        fix = "Set eval.command, or remove progress.require_eval_progress."
        yield _finding("L016", "Only eval may report progress, and there is no eval.", fix)
    elif loop.fallback and not loop.no_progress_limit:
        yield _finding("L016", "The fallback is never due.", "Set progress.no_progress_limit.")
    elif loop.no_progress_limit and not (loop.fallback or loop.hands_back_without_progress):
        fix = 'Set progress.fallback_command, or add "no-progress" to handback.on.'
        yield _finding("L016", "Nothing happens at progress.no_progress_limit.", fix, "minor")
