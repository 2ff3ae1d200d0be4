"""Surveys recorded spans."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from ..._core.policy import Policy
from ..._sources.recordings.recording import open_recording
from ..replay.player import Replay
from .survey import Survey


def survey_recordings(paths: Sequence[str], policy: Policy, survey: Survey) -> list[str]:
    """Returns warnings about the files, and raises `RecordingError`."""
    with open_recording() as recording:
        for path in paths:
            recording.add(path)
        for trace in Replay(recording, policy, survey.listen, asking="never"):
            for span in trace.spans:
                with suppress(Exception):  # the replay has reported it
                    survey.add_span(span, span.values, None, policy.prices)
        return list(recording.warnings)
