"""What the commands for loop files share."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from .output import fail

LoopArgument = Annotated[Path, typer.Argument(metavar="FILE", help="A loop.toml, or a folder that holds one.")]


@contextlib.contextmanager
def as_bad_input() -> Iterator[None]:
    from .._runner.loop_file import LoopError

    try:
        yield
    except LoopError as error:
        fail(error)
