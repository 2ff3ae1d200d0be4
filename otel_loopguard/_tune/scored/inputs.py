"""Gathers the runs in files of spans and in journals."""

from __future__ import annotations

from collections.abc import Sequence

from ..._engine.policy import Policy
from ..._recordings.files import name_of, open_input
from ..._recordings.recording import Progress, open_recording
from ..._replay.player import Replay
from .from_journals import Journals, is_journal
from .from_spans import runs_in
from .runs import RecordedRun, distinct


def read_runs(paths: Sequence[str], policy: Policy, progress: Progress) -> tuple[list[RecordedRun], list[str]]:
    """The runs, and warnings. Raises `RecordingError` or `JournalError`."""
    journals, warnings = Journals(), []
    with open_recording(progress) as recording:
        for path in paths:
            with open_input(path) as stream:
                if is_journal(stream.head):
                    warnings += journals.add(name_of(path), stream.read())
                else:
                    recording.add_stream(name_of(path), stream)
        traces = list(Replay(recording, policy))
    loops = sorted((loop for trace in traces for loop in trace.finished), key=lambda loop: loop.start_order)
    runs = distinct([*runs_in(loops, [span for trace in traces for span in trace.spans]), *journals.runs()])
    if journals.incomplete:
        warnings.append(f"Runs that lack some of their iterations in the journal were left out: {journals.incomplete}")
    skipped_scores = [text for each in loops if "bad_value" in each.decision.blind_spots for text in each.warnings]
    return runs, list(dict.fromkeys([*warnings, *recording.warnings, *skipped_scores]))
