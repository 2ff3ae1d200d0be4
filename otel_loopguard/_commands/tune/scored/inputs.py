"""Gathers the runs in files of spans and in journals."""

from collections.abc import Iterable, Sequence

from ...._core.loops.events import IterationEnded
from ...._core.policy import Policy
from ...._sources.recordings.recording import Progress
from ...._sources.recordings.span import ROUNDING_NS
from ...replay.player import Replay
from ...replay.results import ReplayedLoop, ReplayedTrace
from ...report.combining import open_by_kind
from ..live_verdicts import LiveVerdicts
from .from_journals import runs_in_journals
from .runs import RecordedRun, distinct


def read_runs(paths: Sequence[str], policy: Policy, progress: Progress) -> tuple[list[RecordedRun], list[str]]:
    """The runs, and warnings. Raises `RecordingError` or `JournalError`."""
    with open_by_kind(paths, progress) as (journals, recording):
        replayed, skipped_scores = _runs_in_replay(Replay(recording, policy, asking="never"))
        journalled, incomplete = runs_in_journals(journals)
    left_out = f"Runs that lack some of their iterations in the journal were left out: {incomplete}"
    warnings = [*journals.warnings, *([left_out] if incomplete else []), *recording.warnings, *skipped_scores]
    return distinct([*replayed, *journalled]), list(dict.fromkeys(warnings))


def _runs_in_replay(traces: Iterable[ReplayedTrace]) -> tuple[list[RecordedRun], list[str]]:
    """The runs, and the warnings of the loops that had a score which could not be used."""
    live, loops, warnings = LiveVerdicts(), [], []
    for trace in traces:
        live.add(trace.spans)
        for each in trace.finished:
            warnings += each.warnings if "bad_value" in each.decision.blind_spots else []
            lacks_its_named_span = each.ending == "unknown" and each.loop.kind == "named"
            if not lacks_its_named_span and any(isinstance(event, IterationEnded) for event in each.timeline):
                loops.append(each)
    # After all traces are read, since the stop of an outer loop may be marked in another trace.
    return [_run_of(each, live) for each in loops], warnings


def _run_of(replayed: ReplayedLoop, live: LiveVerdicts) -> RecordedRun:
    loop = replayed.loop
    run = RecordedRun(loop.id, loop.name)
    for event in replayed.timeline:
        if isinstance(event, IterationEnded):
            run.add(event.score, event.time_ns // 1000)
    run.is_cut_short = (
        replayed.ending == "unknown"
        or run.was_ended_by(live.stops_us(loop), replayed.ended_ns and (replayed.ended_ns + ROUNDING_NS) // 1000)
        or (loop.id not in live.judged and _ends_where_it_is_stopped(replayed))
    )
    return run


def _ends_where_it_is_stopped(replayed: ReplayedLoop) -> bool:
    """The only sign of a guard that writes nothing on the spans, such as `loopguard serve`."""
    return replayed.stop is not None and replayed.stop.decision.enforced and not replayed.after_stop.iterations
