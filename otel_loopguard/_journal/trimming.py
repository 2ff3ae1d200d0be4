"""Keeps a journal under a size, by dropping its oldest loops."""

import contextlib
import glob
import itertools
import os
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from .appending import locked
from .reader import lines_between
from .replacing import replace_journal

_SUFFIX = ".trimming"
_MAX_CARRIED_STEPS = 50_000  # this runs in the host, and each takes memory
_Place = tuple[int, int]
"""A line's offset and length."""


def trim_journal(path: Path, max_bytes: int) -> None:
    """If the journal is larger than that, keep the newest lines that fit in half of it, and their loops' past.

    Raises `OSError` and `JournalError`.
    """
    if path.stat().st_size <= max_bytes:
        return
    path = path.resolve()
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        # Every writer sees the journal fill up at the same moment, and one copy is enough.
        with contextlib.suppress(BlockingIOError), locked(folder, waits=False), path.open("rb") as journal:
            if (size := os.fstat(journal.fileno()).st_size) > max_bytes:
                for left_by_a_killed_writer in path.parent.glob(f".{glob.escape(path.name)}.*{_SUFFIX}"):
                    left_by_a_killed_writer.unlink(missing_ok=True)
                replace_journal(path, journal, _SUFFIX, _kept_lines(journal, size, max_bytes), rest=journal)
    finally:
        os.close(folder)


def _kept_lines(journal: BinaryIO, size: int, max_bytes: int) -> Iterator[bytes]:
    journal.seek(size - max_bytes // 2 - 1)
    journal.readline()
    cut = journal.tell()
    for start, length in _lines_to_carry(journal, cut, size, room=max_bytes // 4):
        journal.seek(start)
        yield journal.read(length)
    journal.seek(cut)
    while block := journal.read(1 << 16):
        yield block


def _lines_to_carry(journal: BinaryIO, cut: int, size: int, room: int) -> list[_Place]:
    """The lines before the cut of the loops that go on after it.

    Where all do not fit, feedback comes first. Then come a loop's best iteration and its first and last line of each
    kind, which hold its totals and verdicts, and then the latest of the rest.
    """
    newest = (line for _, _, line in lines_between(journal, cut, size) if line)
    kept = {each.lower() for line in newest for each in (line.loop_id, line.trace_id) if each}
    latest: deque[_Place] = deque(maxlen=_MAX_CARRIED_STEPS)
    feedback: set[_Place] = set()
    first: dict[object, _Place] = {}
    last: dict[object, _Place] = {}
    best: dict[str, tuple[float, _Place]] = {}
    for start, text, line in lines_between(journal, 0, cut):
        if line is None or line.loop_id.lower() not in kept:
            continue
        latest.append(place := (start, len(text)))
        kind = line.loop_id, line.event, line.count_id, line.action, line.reason
        first.setdefault(kind, place)
        last[kind] = place
        if line.event in ("feedback", "outcome"):
            feedback.add(place)
        if line.value is not None:
            scored = -line.value if line.higher_is_better else line.value, place
            best[line.loop_id] = min(scored, best.get(line.loop_id, scored))
    outline = {*first.values(), *last.values(), *(place for _, place in best.values())}
    places = sorted({*feedback, *outline, *latest}, key=lambda each: (each in feedback, each in outline, each))[::-1]
    sizes = itertools.accumulate(length for _, length in places)
    return sorted(place for place, total in zip(places, sizes, strict=True) if total <= room)
