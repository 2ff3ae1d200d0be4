"""Puts the commands together. Each command imports its heavy parts only when it runs."""

import gc
import io
import sys
from importlib.metadata import version
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from .._core.checks import InputError
from . import control, dashboard, journal, serve, set_settings
from .demo import cli as demo
from .doctor import cli as doctor
from .hook import cli as hook
from .output import fail, say
from .replay import cli as replay
from .runner import cli as runner
from .scan import cli as scan
from .tune import cli as tune

_GROUPS = {
    "Start here": ("demo", "doctor"),
    "Coding agents": ("scan", "install", "uninstall", "hook"),
    "See what happened": ("dashboard", "report", "status", "metrics", "history", "graph", "prune"),
    "Improve the policy": ("replay", "feedback", "tune", "set"),
    "Running loops": ("serve", "stop", "resume", "reset", "quotas"),
    "Loops around a command": ("init", "lint", "list-rules", "run", "eval", "schedule"),
}
_GROUP_OF = {name: group for group, names in _GROUPS.items() for name in names}


class _Commands(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        for name, command in self.commands.items():
            command.rich_help_panel = _GROUP_OF[name]  # type: ignore[attr-defined]
        _hide_types_of_flags(self, ctx)
        return super().parse_args(ctx, args)

    def list_commands(self, ctx: Any) -> list[str]:
        return list(_GROUP_OF)

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except InputError as error:
            fail(error)


def _hide_types_of_flags(command: Any, ctx: Any) -> None:
    """Typer would show `<bool>` after each, as if it took a value."""
    for parameter in command.get_params(ctx):
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    for inner in getattr(command, "commands", {}).values():
        _hide_types_of_flags(inner, ctx)


app = typer.Typer(cls=_Commands, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for module in (demo, hook, doctor, scan, replay, tune, journal, dashboard, serve, control, set_settings, runner):
    app.add_typer(module.commands)


def _print_version(wanted: bool) -> None:
    if wanted:
        say(f"loopguard {version('otel-loopguard')}")
        raise typer.Exit


@app.callback()
def _options(
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Stop AI-agent loops at the right moment."""


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a loop's name may not fit the terminal's encoding
    gc.freeze()  # what has been imported is never garbage, and each collection would go through it
    app(prog_name="loopguard")
