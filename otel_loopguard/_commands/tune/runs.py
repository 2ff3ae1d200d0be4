"""Reads the runs in journals and recordings, and tells which of them a guard cut short."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from ..._core import names
from ..._core.policy import Policy
from ..._journal.journal import Journal
from ..._journal.runs import FinishedRun
from ..._sources.recordings.recording import Progress
from ..output import warn
from ..replay.results import ReplayedTrace
from ..report.inputs import open_inputs

_RUNS_BETWEEN_REPORTS = 1000


def read_runs(
    files: Sequence[str], policy: Policy, select: Callable[[Journal], Iterable[FinishedRun]], progress: Progress
) -> Iterator[FinishedRun]:
    live = _LiveStops(policy)
    inputs = open_inputs(files, policy, progress, live.note)
    for message in inputs.warnings:
        warn(message)
    with closing(inputs.journal):
        for count, run in enumerate(live.put_back(select(inputs.journal)), 1):
            if count % _RUNS_BETWEEN_REPORTS == 0:
                progress(f"Measuring runs: {count:,}")
            yield run


class _LiveStops:
    """The stops that a live guard enforced. A recording is replayed in observe mode, which loses them."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._loops: dict[str, tuple[str | None, set[str]]] = {}
        """Each one's name, and the ids under which it can be stopped. That of its trace is for a person's brake."""
        self._judged: set[str] = set()
        self._when_made: dict[str, list[float]] = defaultdict(list)
        self._when_ended: dict[str, list[float]] = defaultdict(list)
        """Without its event or span, a stop is known only from the loop's span, and so at its end."""

    def note(self, trace: ReplayedTrace) -> None:
        for span in trace.spans:
            self._note_verdict(span.values, span.end_ns, self._when_made if span.is_decision else self._when_ended)
            for event in span.events:
                if event.name == names.DECISION_EVENT:
                    self._note_verdict(event.attributes or {}, event.timestamp, self._when_made)
        for replayed in trace.finished:
            loop, stop = replayed.loop, replayed.stop
            self._loops[loop.id] = loop.name, {*(each.id for each in loop.outwards()), f"{loop.trace_id:032x}"}
            # `loopguard serve` writes nothing on the spans. Its only sign is a loop that ends where it is stopped.
            ends_at_its_stop = stop and stop.decision.totals.iterations and not replayed.after_stop.iterations
            if ends_at_its_stop and loop.id not in self._judged and self._policy._for(loop.name).mode == "enforce":
                self._when_made[loop.id].append(_seconds(replayed.timeline[-1].time_ns))

    def put_back(self, runs: Iterable[FinishedRun]) -> Iterator[FinishedRun]:
        """Spans do not say that a run without a stop was enforced, so one stop marks all the runs of its name."""
        enforced_names = {name for name, ids in self._loops.values() if self._stop_times(ids)}
        for run in runs:
            if run.name in enforced_names and run.loop_id in self._loops:
                run = replace(run, was_enforced=True, stop_times=self._stop_times(self._loops[run.loop_id][1]))
            yield run

    def _stop_times(self, ids: Iterable[str]) -> list[float]:
        return [time for each in ids for time in self._when_made.get(each) or self._when_ended.get(each, [])]

    def _note_verdict(self, attributes: Mapping[str, Any], time_ns: int, stops: dict[str, list[float]]) -> None:
        if isinstance(loop_id := attributes.get(names.LOOP_ID), str):
            self._judged.add(loop_id)
            if attributes.get(names.ACTION) == "stop" and attributes.get(names.MODE) == "enforce":
                stops[loop_id].append(_seconds(time_ns))


def _seconds(time_ns: int) -> float:
    """In whole microseconds, as a journal has them."""
    return time_ns // 1000 / 1e6
