"""`--journal`, and opening the file that it names."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from .._journal.journal import Journal
from .._journal.merging import Merger
from .._journal.reader import cannot_read
from .._journal.sources import HeldLines
from .hook.files import journal_file
from .output import fail, note, stderr, warn

JournalOption = Annotated[Path | None, typer.Option(envvar="LOOPGUARD_JOURNAL", metavar="FILE", help="The journal.")]

_QUIET_SECONDS = 1.0


def journal_path(given: Path | None) -> Path:
    if given is None:
        fail("No journal was given. Set LOOPGUARD_JOURNAL, here and for your program, or give --journal FILE.")
    return Path(os.path.expanduser(given))  # noqa: PTH111 - Path.expanduser raises for an unknown user


def journal_to_read(given: Path | None) -> Path:
    """With none given, that of the coding agents, if they have written one."""
    if given is None:
        with contextlib.suppress(OSError, RuntimeError):  # there may be no home, or none that can be read
            if (hooked := journal_file()).exists():
                note(f"Reading your coding agents' journal, {hooked}.")
                return hooked
    return journal_path(given)


@contextlib.contextmanager
def reading(path: Path | None) -> Iterator[Journal]:
    """The journal, read to its end, with a warning for what could not be read."""
    given = journal_to_read(path)
    journal, warnings = _from_stream(given) if _is_stream(given) else (Journal(given), None)
    with journal:
        if stderr.is_terminal and journal.refresh(_QUIET_SECONDS) < 1:
            with stderr.status("Indexing the journal") as line:
                journal.catch_up(line.update)
        journal.refresh()
        for message in journal.problems(with_last_line=True) if warnings is None else warnings:
            warn(message)
        yield journal


def _from_stream(path: Path) -> tuple[Journal, list[str]]:
    try:
        with contextlib.closing(Merger()) as merger, path.open("rb") as stream:
            merger.add(str(path), stream)
            (lines := HeldLines(None)).extend(merger.lines())
    except OSError as error:
        raise cannot_read(path, error) from None
    return Journal(lines), merger.warnings


def _is_stream(path: Path) -> bool:
    try:
        return path.is_fifo() or path.is_char_device()
    except OSError:
        return False
