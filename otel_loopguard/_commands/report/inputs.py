"""Opens journals and recordings as one journal, for `report` and `tune`."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ..._core.policy import Policy
from ..._journal.journal import Journal
from ..._journal.merging import HEAD_BYTES, looks_like_a_journal
from ..._journal.sources import HeldLines

if TYPE_CHECKING:
    from .combining import OnTrace

_START = re.compile(rb'\s*(?:\{ *"|$)')


class Inputs(NamedTuple):
    journal: Journal
    """Read to its end. Close it afterwards."""
    warnings: list[str]
    has_recordings: bool


def open_inputs(
    paths: Sequence[str], policy: Policy, progress: Callable[[str], None], on_trace: OnTrace = lambda trace: None
) -> Inputs:
    """Recordings are judged by `policy` in observe mode, and `on_trace` is given each of their traces."""
    paths = list(dict.fromkeys(paths))
    if len(paths) == 1 and _can_keep_an_index(paths[0]):
        (journal := Journal(paths[0])).catch_up(progress)
        return Inputs(journal, journal.problems(with_last_line=True), has_recordings=False)
    # Imported only now, because the readers of recordings take longer to load than a report on an index does.
    from .combining import combine

    lines = HeldLines(None)
    warnings, has_recordings = combine(paths, policy, lines, progress, on_trace)
    (journal := Journal(lines)).catch_up(progress)
    return Inputs(journal, warnings, has_recordings)


def _can_keep_an_index(path: str) -> bool:
    """A journal that is a plain file, and is not packed."""
    with contextlib.suppress(OSError, ValueError):
        if path != "-" and Path(path).is_file():
            with Path(path).open("rb") as file:
                return _START.match(head := file.read(HEAD_BYTES)) is not None and looks_like_a_journal(head)
    return False
