"""`loopguard init`, `lint`, `list-rules` and `run`. It also brings in `schedule` and `eval`."""

from __future__ import annotations

import json
import os
import shlex
import sys
from dataclasses import asdict
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

import typer
from rich.text import Text

from ..._core.words import counted, dollars
from ..output import EXIT_BAD_INPUT, fail, plain, print_error, print_json, printable, say, stdout, warn
from . import schedule_cli as schedule
from .eval_cli import evaluate
from .schedule_cli import LoopArgument

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider

    from .loop_file import LoopFile
    from .rules import LintFinding
    from .run import RunResult

commands = typer.Typer()

_SEVERITY_STYLES = {"minor": "cyan", "major": "yellow", "critical": "red"}


class Severity(str, Enum):
    MINOR = "minor"
    MAJOR = "major"
    CRITICAL = "critical"


@commands.command()
def init(name: Annotated[Path, typer.Argument(metavar="NAME", help="The loop's name, and its new folder.")]) -> None:
    """Write a complete loop around an agent's command. It overwrites nothing."""
    from .scaffold import write_loop

    path = write_loop(name)
    say(f"Wrote {path}. Put your agent and your tests in [act] and [verify], then:")
    say(f"  loopguard run {shlex.quote(str(path))} --dry-run")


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
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object for each loop.")] = False,
) -> None:
    """Say what each loop.toml lacks, and how to fix it."""
    from . import rules
    from .loop_file import LoopError, find_loops, read_loop

    files = dict.fromkeys(file for path in paths or [Path()] for file in find_loops(path))
    failing, status = rules.SEVERITIES[rules.SEVERITIES.index(fail_at.value) :], 0
    for file in files:
        try:
            loop = read_loop(file)
        except LoopError as error:
            status = EXIT_BAD_INPUT
            if as_json:
                print_json({"path": str(file), "error": str(error)})
            print_error(error)  # the other files still get their report
            continue
        for warning in loop.warnings:
            warn(f"{file}: {warning}")
        findings = rules.lint(loop)
        status = max(status, int(any(finding.severity in failing for finding in findings)))
        grade, points = rules.grade(findings), rules.score(findings)
        if as_json:
            listed = [each._asdict() for each in findings]
            print_json({"path": str(file), "loop": loop.name, "grade": grade, "score": points, "findings": listed})
        else:
            _print_findings(loop, findings, f", grade {grade} ({points}/100)" if score else "")
    raise typer.Exit(status)


@commands.command()
def list_rules(
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object for each rule.")] = False,
) -> None:
    """List what `lint` looks for."""
    from .rules import RULES

    for code, (severities, finds) in RULES.items():
        if as_json:
            print_json({"code": code, "severities": severities.split("/"), "finds": finds})
        else:
            style = _SEVERITY_STYLES[severities.partition("/")[0]]
            stdout.print(Text.assemble(f"{code}  ", (f"{severities:<13}", style), finds), soft_wrap=True)


@commands.command()
def run(
    file: LoopArgument,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the plan, and run nothing.")] = False,
    journal: Annotated[
        Path | None, typer.Option(envvar="LOOPGUARD_JOURNAL", metavar="FILE", help="Append the loop's events here.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the outcome as one JSON object.")] = False,
) -> None:
    """Run a loop.toml until it reaches its goal (exit status 0) or is handed back to a person (1)."""
    from . import plan
    from .loop_file import read_only_loop

    loop = read_only_loop(file)
    for caution in plan.cautions(loop):
        warn(caution)
    plan.refuse_if_unsafe(loop)
    for problem in plan.missing_programs(loop):
        (warn if dry_run else fail)(problem)
    if dry_run:
        _print_plan(plan.describe(loop), as_json)
        return
    if os.name != "posix":
        fail("`loopguard run` needs process groups, which Windows lacks. Run it under WSL.")
    from ..telemetry import guarded_provider
    from .run import Runner

    with guarded_provider("loopguard-run", None, journal, _say, _warn) as provider:
        _export_to_langfuse(provider)
        result = Runner(loop, _say, _warn).run(provider)
    if as_json:
        _tell(json.dumps(asdict(result)), sys.stdout)
    else:
        _print_result(result)
    if result.reason == "error":
        _tell(f"error: {printable(result.message)}", sys.stderr)
    raise typer.Exit(result.exit_code)


commands.add_typer(schedule.commands, name="schedule")
commands.command("eval")(evaluate)


def _export_to_langfuse(provider: TracerProvider) -> None:
    if os.environ.get("LANGFUSE_PUBLIC_KEY") and os.environ.get("LANGFUSE_SECRET_KEY"):
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        from ...export import LangfuseExporter

        try:
            provider.add_span_processor(BatchSpanProcessor(LangfuseExporter()))
        except ValueError as error:
            fail(error)
        _say("The LANGFUSE_ keys are set, so the spans go to Langfuse.")


def _say(line: str) -> None:
    _tell(printable(line), sys.stderr)


def _warn(line: str) -> None:
    _tell(f"warning: {printable(line)}", sys.stderr)


def _tell(line: str, stream: TextIO) -> None:
    """Not with Rich, which exits on a closed pipe: a run must still commit its work and clean up."""
    try:
        print(line, file=stream, flush=True)
    except OSError:
        # Python flushes again as it exits, and a failure then would replace the exit status.
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


def _print_findings(loop: LoopFile, findings: list[LintFinding], grade: str) -> None:
    count = counted(len(findings), "finding") if findings else "no findings"
    stdout.print(Text.assemble(plain(loop.path, "bold"), f": {count}{grade}"), soft_wrap=True)
    for finding in findings:
        severity = (f"{finding.severity:<9}", _SEVERITY_STYLES[finding.severity])
        stdout.print(Text.assemble(f"  {finding.code} ", severity, plain(finding.message)), soft_wrap=True)
        say(f"{'fix:':>15} {finding.fix}", "dim")


def _print_plan(plan: dict[str, str], as_json: bool) -> None:
    if as_json:
        print_json({label.replace(" ", "_"): text for label, text in plan.items()})
        return
    width = max(map(len, plan)) + 2
    for label, text in plan.items():
        stdout.print(Text.assemble((label.ljust(width), "bold"), plain(text)), soft_wrap=True)


def _print_result(result: RunResult) -> None:
    count = counted(result.iterations, "iteration")
    if result.reason == "goal-reached":
        lines = [f"{result.loop}: goal reached after {count}."]
    else:
        owner = f" to {result.owner}" if result.owner else ""
        lines = [f"{result.loop}: handed back{owner} after {count} ({result.reason})."]
        lines += [] if result.reason == "error" else [result.message]
    if result.tokens is not None:
        lines.append(f"Used {result.tokens:,} tokens{f' and {dollars(result.cost_usd)}' if result.cost_usd else ''}.")
    if result.branch:
        best = f"the best iteration, {result.best_iteration}" if result.best_iteration else "the start: nothing beat it"
        lines.append(f"Branch {result.branch} is at {best}.")
    if result.last_branch:
        lines.append(f"What came later is on {result.last_branch}.")
    if result.worktree:
        lines.append(f"Work that no commit holds is in {result.worktree}.")
    for line in lines:
        _tell(printable(line), sys.stdout)
