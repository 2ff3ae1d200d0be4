"""Gathers the runs in files of spans and in journals."""

from __future__ import annotations

from collections.abc import Sequence

from ..._engine.policy import Policy
from ..._recordings.recording import Progress
from ..._replay.player import Replay
from ..._report.combining import open_by_kind
from .from_journals import runs_in_journals
from .from_spans import runs_in_replay
from .runs import RecordedRun, distinct


def read_runs(paths: Sequence[str], policy: Policy, progress: Progress) -> tuple[list[RecordedRun], list[str]]:
    """The runs, and warnings. Raises `RecordingError` or `JournalError`."""
    with open_by_kind(paths, progress) as (journals, recording):
        replayed, skipped_scores = runs_in_replay(Replay(recording, policy))
        journalled, incomplete = runs_in_journals(journals)
    left_out = f"Runs that lack some of their iterations in the journal were left out: {incomplete}"
    warnings = [*journals.warnings, *([left_out] if incomplete else []), *recording.warnings, *skipped_scores]
    return distinct([*replayed, *journalled]), list(dict.fromkeys(warnings))
