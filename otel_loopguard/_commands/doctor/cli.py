"""`loopguard doctor`."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from rich.text import Text

from ..._guard.policy_file import resolve_policy
from ..output import JsonOption, fail, plain, print_json, stdout, warn
from ..policy_option import PolicyOption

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
    as_json: JsonOption = False,
    fail_on_blind_spot: Annotated[
        bool, typer.Option("--fail-on-blind-spot", help="Exit with 1 unless every check is ok.")
    ] = False,
) -> None:
    """Say what the guard sees of a program or a recording, what it cannot see, and the cure."""
    from .diagnosis import diagnose
    from .installation import check_hook, check_judge
    from .survey import Survey
    from .targets import survey_command, survey_recordings

    survey, warnings = Survey(), list[str]()
    if target:
        settings = resolve_policy(policy)
        if _is_a_command(target[0]):
            os.environ.update({"LOOPGUARD_POLICY": str(policy.resolve())} if policy else {})
            warnings = survey_command(target, settings, survey, keeps_stdout=not as_json)
        else:
            warnings = survey_recordings(target, settings, survey)
            if not survey.counts["spans"]:
                fail(f"There are no spans in {', '.join(target)}. Give a recording of traces.")
        checks = [*diagnose(survey), *([check_judge(settings.judge)] if settings.judge else [])]
    else:
        checks = check_hook()
    failed = [check for check in checks if not check.is_ok]
    cures = list(dict.fromkeys([*(check.cure for check in failed if check.cure), *survey.notices]))
    if as_json:
        by_subject = {check.subject: {"ok": check.is_ok, "detail": check.detail} for check in checks}
        print_json({"checks": by_subject, "cures": cures})
    else:
        _show(checks, cures)
    for message in warnings:
        warn(message)
    raise typer.Exit(_EXIT_BLIND if failed and fail_on_blind_spot else 0)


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


def _show(checks: Sequence[tuple[str, bool, str, str]], cures: list[str]) -> None:
    for subject, is_ok, detail, _ in checks:
        mark = Text("ok ", "green") if is_ok else Text("NO ", "red")
        stdout.print(Text.assemble(mark, f" {subject:<11}", plain(detail)), soft_wrap=True)
    for cure in cures:
        stdout.print(Text.assemble("\n", ("To do: ", "bold"), plain(cure)), soft_wrap=True)
