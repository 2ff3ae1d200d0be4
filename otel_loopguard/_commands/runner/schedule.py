"""`loopguard schedule`, and its `install`, `list` and `remove`."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from ..output import JsonOption, fail, print_json, say, warn
from . import plan
from .cli import LoopArgument
from .cron_line import crontab_line
from .crontab import Crontab
from .lock import only_crontab_editor
from .loop_file import LoopFile, read_only_loop, slug_of


class _PrintsByDefault(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        is_file = args and args[0] not in self.commands and args[0] != "--help"
        return super().parse_args(ctx, ["print", *args] if is_file else args)


_HELP = "Run loops from your crontab. `schedule FILE` only prints the loop's line."
schedule = typer.Typer(cls=_PrintsByDefault, no_args_is_help=True, help=_HELP)
commands = typer.Typer()
commands.add_typer(schedule, name="schedule")


@schedule.command("print", hidden=True)
def print_line(file: LoopArgument) -> None:
    """Print the crontab line of a scheduled loop, and install nothing."""
    sys.stdout.write(_checked_line(read_only_loop(file)) + "\n")


@schedule.command()
def install(
    file: LoopArgument,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the new crontab, and change nothing.")] = False,
) -> None:
    """Put a loop in your crontab, in place of its earlier line."""
    loop = read_only_loop(file)
    line = _checked_line(loop)
    with only_crontab_editor():
        crontab = Crontab()
        old = [each for each in crontab.entries if each.name == loop.slug or each.runs(loop.path)]
        for entry in old:
            if entry.path and not entry.runs(loop.path) and os.path.lexists(entry.path):
                fail(
                    f"another loop, {entry.path}, is scheduled as {entry.name}. "
                    f"Give this one another name, or run `loopguard schedule remove {entry.name}` first"
                )
        if crontab.has_tag(f"loopforge:{loop.name}"):
            warn(f"loopforge schedules {loop.name} too, so it will run twice. Remove that line with `crontab -e`")
        crontab.replace(old, line)
        if dry_run:
            sys.stdout.buffer.write(bytes(crontab))
        else:
            crontab.write()
            say(f"{'Rescheduled' if old else 'Scheduled'} {loop.slug}: {loop.cron}")


@schedule.command("list")
def list_entries(as_json: JsonOption = False) -> None:
    """List the loops in your crontab."""
    entries = Crontab().entries
    for entry in entries:
        if as_json:
            print_json(entry._asdict())
        else:
            name = entry.name.ljust(max(len(each.name) for each in entries))
            cron = entry.cron.ljust(max(len(each.cron) for each in entries))
            say(f"{name}  {cron}  {entry.path or entry.line}")
        if entry.path and not os.path.lexists(entry.path):
            warn(f"{entry.path} is gone. Install {entry.name} from its new place, or remove it")
    if not entries and not as_json:
        say("No loop is scheduled.")


@schedule.command()
def remove(name: Annotated[str, typer.Argument(metavar="NAME", help="The loop's name, file or folder.")]) -> None:
    """Take a loop out of your crontab."""
    with only_crontab_editor():
        crontab = Crontab()
        old = (
            [each for each in crontab.entries if each.name == name]
            or [each for each in crontab.entries if each.runs(Path(name)) or each.runs(Path(name, "loop.toml"))]
            or [each for each in crontab.entries if each.name == slug_of(name, default="")]
            or fail(f"{name} is not scheduled. `loopguard schedule list` shows what is")
        )
        crontab.replace(old)
        crontab.write()
    for entry in old:
        say(f"Removed {entry.name}: {entry.cron}")


def _checked_line(loop: LoopFile) -> str:
    line = crontab_line(loop)
    plan.refuse_if_unsafe(loop)
    for caution in (*plan.cautions(loop), *plan.missing_programs(loop)):
        warn(caution)
    return line
