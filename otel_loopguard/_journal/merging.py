"""Makes one journal of several files, or of a stream."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from .journal import Journal
from .reader import cannot_read
from .sources import HeldLines


def merged(paths: Iterable[Path]) -> Journal:
    lines = HeldLines(None)
    for path in paths:
        try:
            with path.open("rb") as file:
                for line in file:
                    lines.append(line)
        except OSError as error:
            raise cannot_read(path, error) from None
    return Journal(lines)
