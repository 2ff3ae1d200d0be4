"""Gathers the runs in files of spans and in journals."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from ..._engine.policy import Policy
from ..._journal.merging import HEAD_BYTES, Merger, looks_like_a_journal
from ..._recordings.files import name_of, open_input
from ..._recordings.protobuf_stream import is_protobuf
from ..._recordings.recording import Progress, open_recording
from ..._replay.player import Replay
from .from_journals import runs_in_journals
from .from_spans import runs_in_replay
from .runs import RecordedRun, distinct


def read_runs(paths: Sequence[str], policy: Policy, progress: Progress) -> tuple[list[RecordedRun], list[str]]:
    """The runs, and warnings. Raises `RecordingError` or `JournalError`."""
    with contextlib.closing(Merger()) as journals, open_recording(progress) as recording:
        for path in paths:
            with open_input(path) as stream:
                head = stream.head
                if head.strip() and looks_like_a_journal(head[:HEAD_BYTES]) and not is_protobuf(head):
                    journals.add(name_of(path), stream)
                else:
                    recording.add_stream(name_of(path), stream)
        replayed, skipped_scores = runs_in_replay(Replay(recording, policy))
        journalled, incomplete = runs_in_journals(journals)
    left_out = f"Runs that lack some of their iterations in the journal were left out: {incomplete}"
    warnings = [*journals.warnings, *([left_out] if incomplete else []), *recording.warnings, *skipped_scores]
    return distinct([*replayed, *journalled]), list(dict.fromkeys(warnings))
