"""What every command prints with. Users' text is data here: never markup, and never a terminal escape."""

import json
import re
import sys
from typing import Annotated, NoReturn

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

EXIT_BAD_INPUT = 2

JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, one object a line.")]

stdout = Console(markup=False, highlight=False, emoji=False)
stderr = Console(markup=False, highlight=False, emoji=False, stderr=True)

ACTION_STYLES = {"continue": "green", "warn": "yellow", "stop": "red"}

_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(value: object) -> str:
    """One line, with control characters spelled out."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), str(value))


def plain(value: object, style: str = "") -> Text:
    return Text(printable(value), style=style)


def plain_table(*headings: str) -> Table:
    """A heading that starts with > is that of a column of numbers."""
    table = Table(box=None, pad_edge=False, header_style="dim")
    for heading in headings:
        is_number = heading.startswith(">")
        table.add_column(heading.lstrip(">"), justify="right" if is_number else "left", overflow="fold")
    return table


def say(value: object = "", style: str = "") -> None:
    """One line of the command's result."""
    stdout.print(plain(value, style), soft_wrap=True)


def note(value: object, style: str = "") -> None:
    """One line that is no part of the result."""
    stderr.print(plain(value, style), soft_wrap=True)


def print_json(*values: object) -> None:
    """Each on a line of its own."""
    sys.stdout.writelines(json.dumps(value) + "\n" for value in values)


def warn(message: object) -> None:
    stderr.print(Text.assemble(("warning: ", "yellow"), printable(message)), soft_wrap=True)


def print_error(message: object) -> None:
    stderr.print(Text.assemble(("error: ", "red"), printable(message)), soft_wrap=True)


def fail(message: object) -> NoReturn:
    """End the command because of what it was given. Say the cause and the cure."""
    print_error(message)
    raise typer.Exit(EXIT_BAD_INPUT)
