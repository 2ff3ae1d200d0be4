"""`loopguard lint` and `list-rules`."""

from pathlib import Path
from typing import Annotated

import typer
from rich.text import Text

from ..._core.words import counted
from ..output import EXIT_BAD_INPUT, JsonOption, plain, print_error, print_json, say, stdout, warn
from .loop_file import LoopError, LoopFile, find_loops, read_loop
from .rules import PENALTIES, RULES, Finding, Severity, findings_in

commands = typer.Typer()

_STYLES = {"minor": "cyan", "major": "yellow", "critical": "red"}
_GRADES = {"A": 90, "B": 80, "C": 70, "D": 60, "F": 0}


@commands.command()
def lint(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[PATH]...", help="Loop files, or folders to search. Defaults to this folder."),
    ] = None,
    score: Annotated[bool, typer.Option("--score", help="Grade each loop from A to F.")] = False,
    fail_at: Annotated[
        Severity, typer.Option(case_sensitive=False, help="Exit with 1 for a finding this bad or worse.")
    ] = Severity.MAJOR,
    as_json: JsonOption = False,
) -> None:
    """Say what each loop.toml lacks, and how to fix it."""
    status = 0
    for file in dict.fromkeys(file for path in paths or [Path()] for file in find_loops(path)):
        try:
            loop = read_loop(file)
        except LoopError as error:
            status = EXIT_BAD_INPUT
            if as_json:
                print_json({"path": str(file), "error": str(error)})
            print_error(error)  # the other files still get their report
            continue
        findings = findings_in(loop)
        _report(loop, findings, shows_score=score, as_json=as_json)
        if any(PENALTIES[finding.severity] >= PENALTIES[fail_at.value] for finding in findings):
            status = status or 1
    raise typer.Exit(status)


@commands.command()
def list_rules(as_json: JsonOption = False) -> None:
    """List what `lint` looks for."""
    for code, (severities, finds) in RULES.items():
        if as_json:
            print_json({"code": code, "severities": severities.split("/"), "finds": finds})
        else:
            style = _STYLES[severities.partition("/")[0]]
            stdout.print(Text.assemble(f"{code}  ", (f"{severities:<13}", style), finds), soft_wrap=True)


def _report(loop: LoopFile, findings: list[Finding], *, shows_score: bool, as_json: bool) -> None:
    for warning in loop.warnings:
        warn(f"{loop.path}: {warning}")
    score = max(0, 100 - sum(PENALTIES[finding.severity] for finding in findings))
    grade = next(letter for letter, least in _GRADES.items() if score >= least)
    if as_json:
        listed = [each._asdict() for each in findings]
        print_json({"path": str(loop.path), "loop": loop.name, "grade": grade, "score": score, "findings": listed})
        return
    count = counted(len(findings), "finding") if findings else "no findings"
    graded = f", grade {grade} ({score}/100)" if shows_score else ""
    stdout.print(Text.assemble(plain(loop.path, "bold"), f": {count}{graded}"), soft_wrap=True)
    for code, severity, message, fix in findings:
        stdout.print(Text.assemble(f"  {code} ", (f"{severity:<9}", _STYLES[severity]), plain(message)), soft_wrap=True)
        say(f"{'fix:':>15} {fix}", "dim")
