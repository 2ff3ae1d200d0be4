"""Gathers the runs in files of spans and in journals."""

from __future__ import annotations

from collections.abc import Sequence

from .._engine.policy import Policy
from .._recordings.loading import Loader, Progress, name_of
from .._replay.player import replay
from .from_journals import Journals, is_journal
from .from_spans import runs_in
from .runs import RecordedRun, distinct


def read_runs(paths: Sequence[str], policy: Policy, progress: Progress) -> tuple[list[RecordedRun], list[str]]:
    """The runs, and warnings. Raises `RecordingError` or `JournalError`."""
    loader, journals, warnings = Loader(progress), Journals(), []
    for path in paths:
        data = loader.read(path)
        if is_journal(data):
            warnings += journals.add(name_of(path), data)
        else:
            loader.add(path, data)
    replayed = replay(loader.spans, policy, progress)
    runs = distinct([*runs_in(replayed, loader.spans), *journals.runs()])
    if journals.incomplete:
        warnings.append(f"Runs that lack some of their iterations in the journal were left out: {journals.incomplete}")
    skipped_scores = [
        text for each in replayed.loops if "bad_value" in each.decision.blind_spots for text in each.warnings
    ]
    return runs, list(dict.fromkeys([*warnings, *loader.warnings, *skipped_scores]))
