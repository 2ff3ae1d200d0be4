"""`loopguard set`."""

from pathlib import Path
from typing import Annotated

import tomlkit
import typer

from .._core.checks import InputError
from .._guard.policy_file import load_policy
from .._system.encodings import decode
from .._system.toml import merged, read_toml
from .output import fail, say, warn
from .runner.loop_file import read_only_loop
from .tune.policy_text import with_settings, write_policy

commands = typer.Typer()


@commands.command("set")
def set_settings(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A loop.toml, or a policy file, which may be new.")],
    settings: Annotated[list[str], typer.Argument(metavar="KEY=VALUE", help="TOML, such as budget.max_steps=900.")],
) -> None:
    """Change settings in a policy file or a loop.toml, and keep the rest of it."""
    try:
        table, text = (read_toml(file), decode(file.read_bytes())) if file.exists() else ({}, "")
    except InputError as error:
        fail(f"{file}: {error}")
    for setting in settings:
        try:
            table = merged(table, tomlkit.parse(setting).unwrap())
        except ValueError:
            fail(f"{setting!r} must be TOML, such as budget.max_steps=900 or 'mode=\"observe\"'.")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        write_policy(file, with_settings(text, table), read_only_loop if "act" in table else load_policy)
    except (InputError, OSError) as error:
        cause = getattr(error, "strerror", None) or str(error).partition(".tmp: ")[2] or error
        fail(f"{file} was not changed: {cause}")
    for warning in read_only_loop(file).warnings if "act" in table else ():
        warn(warning)
    say(f"Changed {file}.")
