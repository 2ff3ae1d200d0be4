"""`loopguard run`."""

import json
import os
import sys
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from rich.text import Text

from ..._core.words import counted, dollars
from ..journal_option import JournalOption
from ..output import JsonOption, fail, plain, print_json, stdout
from . import plan
from .lock import require_posix
from .loop_file import read_only_loop
from .records import RunResult
from .terminal import tell, warn

commands = typer.Typer()

LoopArgument = Annotated[Path, typer.Argument(metavar="FILE", help="A loop.toml, or a folder that holds one.")]


@commands.command()
def run(
    file: LoopArgument,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the plan, and run nothing.")] = False,
    journal: JournalOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run a loop.toml until it reaches its goal (exit status 0) or is handed back to a person (1)."""
    loop = read_only_loop(file)
    for caution in plan.cautions(loop):
        warn(caution)
    plan.refuse_if_unsafe(loop)
    for problem in plan.missing_programs(loop):
        (warn if dry_run else fail)(problem)
    if dry_run:
        _print_plan(plan.describe(loop), as_json)
        return
    require_posix()
    from ..telemetry import export_to_langfuse, guarded_provider
    from .run import Runner

    with guarded_provider("loopguard-run", None, journal, tell, warn) as provider:
        if os.environ.get("LANGFUSE_PUBLIC_KEY") and os.environ.get("LANGFUSE_SECRET_KEY"):
            export_to_langfuse(provider)
            tell("The LANGFUSE_ keys are set, so the spans go to Langfuse.")
        result = Runner(loop, provider).run()
    for line in [json.dumps(asdict(result))] if as_json else _in_words(result):
        tell(line, sys.stdout)
    if result.reason == "error":
        tell(f"error: {result.message}")
    raise typer.Exit(result.exit_code)


def _print_plan(plan: dict[str, str], as_json: bool) -> None:
    if as_json:
        print_json({label.replace(" ", "_"): text for label, text in plan.items()})
        return
    width = max(map(len, plan)) + 2
    for label, text in plan.items():
        stdout.print(Text.assemble((label.ljust(width), "bold"), plain(text)), soft_wrap=True)


def _in_words(result: RunResult) -> Iterator[str]:
    count = counted(result.iterations, "iteration")
    if result.reason == "goal-reached":
        yield f"{result.loop}: goal reached after {count}."
    else:
        owner = f" to {result.owner}" if result.owner else ""
        yield f"{result.loop}: handed back{owner} after {count} ({result.reason})."
        if result.reason != "error":
            yield result.message
    if result.tokens is not None:
        yield f"Used {result.tokens:,} tokens{f' and {dollars(result.cost_usd)}' if result.cost_usd else ''}."
    if result.branch:
        best = f"the best iteration, {result.best_iteration}" if result.best_iteration else "the start: nothing beat it"
        yield f"Branch {result.branch} is at {best}."
    if result.last_branch:
        yield f"What came later is on {result.last_branch}."
    if result.worktree:
        yield f"Work that no commit holds is in {result.worktree}."
