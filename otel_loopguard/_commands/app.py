"""Puts the commands together. Only the module of the one that runs is imported, and --help imports them all."""

import gc
import io
import sys
from importlib import import_module, metadata
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from .._core.checks import InputError
from .output import fail, say

_GROUPS = {
    "Start here": ("demo", "doctor"),
    "Coding agents": ("scan", "install", "uninstall", "hook"),
    "See what happened": ("dashboard", "report", "status", "metrics", "history", "graph", "prune"),
    "Improve the policy": ("replay", "feedback", "tune", "set"),
    "Running loops": ("serve", "stop", "resume", "reset", "quotas"),
    "Loops around a command": ("init", "lint", "list-rules", "run", "eval", "schedule"),
}
_GROUP_OF = {name: group for group, names in _GROUPS.items() for name in names}
# Any other command NAME is in the module NAME.cli.
_MODULE_OF = {
    **dict.fromkeys(("install", "uninstall"), "hook.cli"),
    **dict.fromkeys(("status", "metrics", "history", "graph", "prune"), "journal"),
    **dict.fromkeys(("stop", "resume", "reset", "quotas"), "control"),
    **dict.fromkeys(("dashboard", "serve"), "serve"),
    **dict.fromkeys(("lint", "list-rules"), "runner.lint"),
    "init": "runner.scaffold",
    "run": "runner.cli",
    "eval": "runner.predictions",
    "schedule": "runner.schedule",
    "feedback": "feedback",
    "set": "set_settings",
}


class _Commands(TyperGroup):
    def list_commands(self, ctx: Any) -> list[str]:
        return list(_GROUP_OF)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name not in _GROUP_OF:
            self.commands = {name: self.get_command(ctx, name) for name in _GROUP_OF}  # for "Did you mean"
            return None
        module = import_module(f".{_MODULE_OF.get(cmd_name, f'{cmd_name}.cli')}", __package__)
        command: Any = typer.main.get_group(module.commands).commands[cmd_name]
        command.rich_help_panel = _GROUP_OF[cmd_name]
        _hide_types_of_flags(command, ctx)
        return command

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _hide_types_of_flags(self, ctx)
        return super().parse_args(ctx, args)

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


def _print_version(wanted: bool) -> None:
    if wanted:
        say(f"loopguard {metadata.version('otel-loopguard')}")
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
