"""Turns any mix of journals and recordings into the lines of one journal."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence

from ..._core.loops.events import Event
from ..._core.policy import Policy
from ..._core.words import counted
from ..._journal.format import to_line
from ..._journal.merging import Merger, looks_like_a_journal
from ..._journal.sources import HeldLines
from ..._outputs.journal_lines import fields_of
from ..._sources.recordings.files import name_of, open_input
from ..._sources.recordings.protobuf_stream import is_protobuf
from ..._sources.recordings.recording import Progress, Recording, open_recording
from ..._sources.transcripts.places import agent_of
from ..replay.player import Replay
from ..replay.results import ReplayedTrace

OnTrace = Callable[[ReplayedTrace], None]


def combine(
    paths: Sequence[str], policy: Policy, lines: HeldLines, progress: Progress, on_trace: OnTrace
) -> tuple[list[str], bool]:
    """Returns warnings, and whether there were any spans."""
    with contextlib.closing(Merger()) as journals, open_recording(progress) as recording:
        for path in paths:
            with open_input(path) as stream:
                head = stream.head
                if not head.strip() or (looks_like_a_journal(head) and not (is_protobuf(head) or agent_of(head))):
                    journals.add(name_of(path), stream)
                else:
                    recording.add_stream(path, stream)
        warnings = [] if recording.is_empty else _replay_into(lines, recording, policy, on_trace, journals.traces)
        lines.extend(journals.lines())
        return [*journals.warnings, *recording.warnings, *warnings], not recording.is_empty


def _replay_into(
    lines: HeldLines, recording: Recording, policy: Policy, on_trace: OnTrace, journalled: set[str]
) -> list[str]:
    left_out = set()

    def write(event: Event) -> None:
        if (fields := fields_of(event)) and (run := fields["traceId"] or fields["loopId"]) in journalled:
            left_out.add(run)
        elif fields:
            lines.append(to_line(fields))

    replay = Replay(recording, policy, write)
    for trace in replay:
        on_trace(trace)
    twice = f"The journal's verdicts count for the {counted(len(left_out), 'recorded run')} that it has too."
    return [*replay.warnings, *([twice] if left_out else [])]
