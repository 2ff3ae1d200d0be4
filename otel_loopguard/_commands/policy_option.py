"""`--policy`."""

from pathlib import Path
from typing import Annotated

import typer

PolicyOption = Annotated[Path | None, typer.Option(metavar="FILE", help="A policy file. Defaults to LOOPGUARD_POLICY.")]
