"""Opens journals and recordings as one journal, for `report` and `tune`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from .._engine.policy import Policy
from .._journal.format import to_line
from .._journal.journal import Journal
from .._journal.merging import Merger, looks_like_a_journal
from .._journal.sources import HeldLines
from .._loops.events import Event
from .._outputs.journal_lines import fields_of
from .._policy_file import PolicySource, resolve_policy
from .._recordings.files import STANDARD_INPUT, name_of, open_input
from .._recordings.protobuf_stream import is_protobuf
from .._recordings.recording import Progress, Recording, open_recording
from .._replay.player import Replay

_HEAD_BYTES = 1 << 16
_SECONDS_BETWEEN_REPORTS = 1.0


@dataclass(frozen=True, slots=True)
class Inputs:
    journal: Journal
    """Read to its end. Close it afterwards."""
    warnings: list[str]
    has_recordings: bool


def open_inputs(paths: Sequence[str], policy: PolicySource = None, progress: Progress = lambda line: None) -> Inputs:
    """Recordings are judged by `policy` in observe mode, since nothing in them was stopped.

    Raises `JournalError`, `RecordingError` and `PolicyError`.
    """
    paths = list(dict.fromkeys(paths))
    if len(paths) == 1 and _can_keep_an_index(paths[0]):
        journal = _read_through(Journal(paths[0]), progress)
        return Inputs(journal, journal.problems(with_last_line=True), has_recordings=False)
    lines = HeldLines(None)
    with contextlib.closing(Merger()) as journals, open_recording(progress) as recording:
        for path in paths:
            with open_input(path) as stream:
                if _is_journal(stream.head):
                    journals.add(name_of(path), stream)
                else:
                    recording.add_stream(name_of(path), stream)
        warnings = _replay_into(lines, recording, resolve_policy(policy)) if recording.span_count else []
        journals.write_to(lines)
        warnings = [*journals.warnings, *recording.warnings, *warnings]
        return Inputs(_read_through(Journal(lines), progress), warnings, has_recordings=recording.span_count > 0)


def _is_journal(head: bytes) -> bool:
    return looks_like_a_journal(head[:_HEAD_BYTES]) and not (head.strip() and is_protobuf(head))


def _can_keep_an_index(path: str) -> bool:
    """A journal that is a plain file, in UTF-8 and not packed."""
    if path == STANDARD_INPUT or not os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises for some paths
        return False
    with contextlib.suppress(OSError), Path(path).open("rb") as file:
        head = file.read(_HEAD_BYTES)
        return not head.startswith((b"\x1f\x8b", b"\xff\xfe", b"\xfe\xff")) and _is_journal(head)
    return False


def _replay_into(lines: HeldLines, recording: Recording, policy: Policy) -> list[str]:
    def write(event: Event) -> None:
        if fields := fields_of(event):
            lines.append(to_line(fields))

    loops = {name: replace(each, mode="observe") for name, each in policy.loops.items()}
    replay = Replay(recording, replace(policy, mode="observe", loops=loops), write)
    for _ in replay:
        pass
    return list(replay.warnings)


def _read_through(journal: Journal, progress: Progress) -> Journal:
    while (done := journal.refresh(_SECONDS_BETWEEN_REPORTS)) < 1:
        progress(f"Indexing the journal: {done:.0%}")
    journal.refresh()
    return journal
