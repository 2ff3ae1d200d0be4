"""What a run prints. Not with Rich, which exits on a closed pipe: a run must still commit its work and clean up."""

import os
import sys
from pathlib import Path
from typing import TextIO

from ..output import printable


def tell(line: str, stream: TextIO | None = None) -> None:
    """On standard error, unless `stream` is given."""
    stream = stream or sys.stderr
    try:
        print(printable(line), file=stream, flush=True)
    except OSError:
        # Python flushes again as it exits, and a failure then would replace the exit status.
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


def warn(line: str) -> None:
    tell(f"warning: {line}")
