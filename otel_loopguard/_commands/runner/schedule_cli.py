"""`loopguard schedule`, and its `install`, `list` and `remove`."""

from __future__ import annotations

import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperGroup

from ..output import fail, print_json, say, warn

if TYPE_CHECKING:
    from .loop_file import LoopFile

LoopArgument = Annotated[Path, typer.Argument(metavar="FILE", help="A loop.toml, or a folder that holds one.")]


class _PrintsByDefault(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        is_file = args and args[0] not in self.commands and args[0] != "--help"
        return super().parse_args(ctx, ["print", *args] if is_file else args)


commands = typer.Typer(
    cls=_PrintsByDefault,
    no_args_is_help=True,
    help="Run loops from your crontab. `schedule FILE` only prints the loop's line.",
)


@commands.command("print", hidden=True)
def print_line(file: LoopArgument) -> None:
    """Print the crontab line of a scheduled loop, and install nothing."""
    sys.stdout.write(_line_of(file)[1] + "\n")


@commands.command()
def install(
    file: LoopArgument,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the new crontab, and change nothing.")] = False,
) -> None:
    """Put a loop in your crontab, in place of its earlier line."""
    _need_cron()
    from . import schedule

    loop, line = _line_of(file)
    crontab, was_there = schedule.install(loop, line, warn, dry_run=dry_run)
    if dry_run:
        sys.stdout.buffer.write(crontab.encode(errors="surrogateescape"))
    else:
        say(f"{'Rescheduled' if was_there else 'Scheduled'} {loop.slug}: {loop.cron}")


@commands.command("list")
def list_entries(
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object for each loop.")] = False,
) -> None:
    """List the loops in your crontab."""
    _need_cron()
    from . import schedule

    entries = schedule.entries()
    for entry in entries:
        if as_json:
            print_json(asdict(entry))
        else:
            name = entry.name.ljust(max(len(each.name) for each in entries))
            cron = entry.cron.ljust(max(len(each.cron) for each in entries))
            say(f"{name}  {cron}  {entry.path or entry.line}")
        if entry.path and not os.path.lexists(entry.path):
            warn(f"{entry.path} is gone. Install {entry.name} from its new place, or remove it")
    if not entries and not as_json:
        say("No loop is scheduled.")


@commands.command()
def remove(name: Annotated[str, typer.Argument(metavar="NAME", help="The loop's name, file or folder.")]) -> None:
    """Take a loop out of your crontab."""
    _need_cron()
    from . import schedule

    removed = schedule.remove(name)
    for entry in removed:
        say(f"Removed {entry.name}: {entry.cron}")


def _line_of(file: Path) -> tuple[LoopFile, str]:
    from . import plan
    from .crontab import crontab_line
    from .loop_file import read_only_loop

    loop = read_only_loop(file)
    line = crontab_line(loop, warn)
    plan.refuse_if_unsafe(loop)
    for caution in (*plan.cautions(loop), *plan.missing_programs(loop)):
        warn(caution)
    return loop, line


def _need_cron() -> None:
    if os.name != "posix":
        fail("Schedules need cron, which Windows lacks. Run this under WSL.")
