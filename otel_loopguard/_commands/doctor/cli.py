"""`loopguard doctor`."""

from __future__ import annotations

import os
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from ..._guard.policy_file import resolve_policy
from ..output import fail, plain, print_json, stdout, warn
from ..policy_option import PolicyOption

if TYPE_CHECKING:
    from .diagnosis import Diagnosis

commands = typer.Typer()

_EXIT_BLIND = 1
_RECORDING_SUFFIXES = (".json", ".jsonl", ".ndjson", ".gz", ".pb", ".binpb")
_INTERPRETERS = {".py": "python", ".js": "node", ".mjs": "node"}


@commands.command(context_settings={"ignore_unknown_options": True})
def doctor(
    target: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="FILE... | -- COMMAND...",
            help="Recordings, as for replay; or your own command, such as: -- python app.py. "
            "With neither, it checks the coding agents' hook.",
        ),
    ] = None,
    policy: PolicyOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    fail_on_blind_spot: Annotated[
        bool, typer.Option("--fail-on-blind-spot", help="Exit with 1 unless every check is ok.")
    ] = False,
) -> None:
    """Say what the guard sees of a program or a recording, what it cannot see, and the cure."""
    from .command import survey_command
    from .diagnosis import diagnose
    from .hook import diagnose_hook
    from .judge import diagnose_judge
    from .recordings import survey_recordings
    from .survey import Survey

    if not target:
        _report(diagnose_hook(), [], as_json, fail_on_blind_spot)
        return
    settings, survey = resolve_policy(policy), Survey()
    try:
        if _is_a_command(target[0]):
            os.environ.update({"LOOPGUARD_POLICY": str(policy.resolve())} if policy else {})
            warnings = survey_command(target, settings, survey, keeps_stdout=not as_json)
        else:
            warnings = survey_recordings(target, settings, survey)
            if not survey.counts["spans"]:
                fail(f"There are no spans in {', '.join(target)}. Give a recording of traces.")
    except OSError as error:
        fail(f"{target[0]} could not be run: {error.strerror}.")
    diagnosis = diagnose(survey)
    if settings.judge is not None:
        of_judge = diagnose_judge(settings.judge)
        diagnosis.checks.extend(of_judge.checks)
        diagnosis.cures.extend(of_judge.cures)
    _report(diagnosis, warnings, as_json, fail_on_blind_spot)


def _report(diagnosis: Diagnosis, warnings: list[str], as_json: bool, fail_on_blind_spot: bool) -> None:
    if as_json:
        checks = {check.subject: {"ok": check.is_ok, "detail": check.detail} for check in diagnosis.checks}
        print_json({"checks": checks, "cures": diagnosis.cures})
    else:
        _show(diagnosis)
    for message in warnings:
        warn(message)
    if fail_on_blind_spot and not all(check.is_ok for check in diagnosis.checks):
        raise typer.Exit(_EXIT_BLIND)


def _is_a_command(word: str) -> bool:
    suffix = Path(word).suffix.lower()
    if word == "-" or suffix in _RECORDING_SUFFIXES:
        return False
    if shutil.which(word):
        return True
    if suffix in _INTERPRETERS:
        fail(f"{word} is a program. Give its whole command: loopguard doctor -- {_INTERPRETERS[suffix]} {word}")
    if not os.path.lexists(word):
        fail(f"{word} is neither a file nor a command. Give a recording, or a command such as: -- python app.py")
    return False


def _show(diagnosis: Diagnosis) -> None:
    for check in diagnosis.checks:
        mark = Text("ok ", "green") if check.is_ok else Text("NO ", "red")
        stdout.print(Text.assemble(mark, f" {check.subject:<11}", plain(check.detail)), soft_wrap=True)
    for cure in diagnosis.cures:
        stdout.print(Text.assemble("\n", ("To do: ", "bold"), plain(cure)), soft_wrap=True)
