"""What `loopguard replay` prints."""

import pickle
import sqlite3
from collections.abc import Iterator
from typing import Any

from ..._core.decision import Action, Decision
from ..._core.loops.events import Decided, StepEnded
from ..._core.words import counted, dollars
from .results import Counts, ReplayedLoop, ReplayedTrace, TimelineEvent, is_cut_off

Line = tuple[str, Action | None]
"""Plain text, and the action that colours it."""

_SHOWN_WHOLE = 30
_CONTEXT = 3
_MAX_TOOLS = 4


class Printout:
    """Loops are shown in the order of their starts, so their lines are kept on disk until the replay ends."""

    def __init__(self, database: sqlite3.Connection, *, as_json: bool) -> None:
        self.traces = self.loops = self.stopped = self._met_target = 0
        self._database, self._as_json = database, as_json
        database.execute("CREATE TABLE entries (place TEXT, entry BLOB)")

    def add(self, trace: ReplayedTrace) -> None:
        self.traces += 1
        if self._as_json:
            self._insert((trace.number,), trace.to_dict())
        for loop in trace.finished:
            self.loops += 1
            self.stopped += is_cut_off(loop.decision)
            self._met_target += loop.stop is not None and not is_cut_off(loop.decision)
            if not self._as_json:
                self._insert(loop.start_order, list(describe_loop(loop)))

    def summary(self, after_stop: Counts) -> str:
        text = f"{counted(self.traces, 'trace')}, {counted(self.loops, 'loop')}: {self.stopped:,} stopped"
        text += f", {self._met_target:,} met the target." if self._met_target else "."
        has_stops = self.stopped or self._met_target
        return f"{text} After the stops: {describe_amounts(after_stop)}." if has_stops else text

    def __iter__(self) -> Iterator[Any]:
        """Each trace's object, or each loop's lines, in the order in which they began."""
        for (entry,) in self._database.execute("SELECT entry FROM entries ORDER BY place, rowid"):
            yield pickle.loads(entry)

    def _insert(self, place: tuple[int, ...], entry: object) -> None:
        padded = "".join(f"{number:024}" for number in place)  # a time can be too large for SQLite's integers
        self._database.execute("INSERT INTO entries VALUES (?, ?)", (padded, pickle.dumps(entry)))


def describe_loop(replayed: ReplayedLoop) -> Iterator[Line]:
    loop, decision = replayed.loop, replayed.decision
    traces = [f"{trace_id:032x}" for trace_id in replayed.stretches]
    where = f"trace {traces[0]}" if len(traces) == 1 else f"{len(traces):,} traces with the id {loop.id}"
    inside = f", inside {outer.title}" if (outer := replayed.outer) else ""
    yield f"{loop.title} ({where}{inside})", None
    yield from _describe_timeline(replayed.timeline, replayed.started_ns)
    yield f"  Verdict: {_verdict(decision)}", decision.action
    if decision.evidence:
        yield "  Evidence: " + ", ".join(f"{key}={value}" for key, value in decision.evidence.items()), None
    for line in decision.excerpt._lines() if decision.excerpt else ():
        yield f"  {line}", None
    if decision.best_iteration is not None:
        advice = ". Roll back to it" if decision.rollback else ""
        yield f"  Best: {decision.best_value:g}, at iteration {decision.best_iteration}{advice}", None
    if replayed.stop is not None or replayed.after_stop != Counts():
        whose = "the stop" if replayed.stop else "an outer loop's stop"
        yield f"  After {whose}: {describe_amounts(replayed.after_stop)}", None
    if decision.blind_spots:
        yield f"  Blind spots: {', '.join(decision.blind_spots)}", Action.WARN
    if replayed.ending == "unknown":
        yield "  The span around this loop is not in the recording, so the loop may have gone on.", None


def _describe_timeline(timeline: list[TimelineEvent], started_ns: int) -> Iterator[Line]:
    """A long one keeps its ends, and each verdict with what led up to it."""
    marks = [_CONTEXT - 1, len(timeline) - 1, *(at for at, event in enumerate(timeline) if isinstance(event, Decided))]
    shown = {index for mark in marks for index in range(mark - _CONTEXT, mark + 1)}
    skipped = 0
    for index, event in enumerate(timeline):
        if len(timeline) > _SHOWN_WHOLE and index not in shown:
            skipped += 1
            continue
        if skipped:
            yield f"{'':13}... {skipped:,} more", None
            skipped = 0
        text, action = _describe_event(event)
        yield f"{(event.time_ns - started_ns) / 1e9:10.2f}s  {text}", action


def _describe_event(event: TimelineEvent) -> Line:
    if isinstance(event, Decided):
        decision = event.decision
        return "the warning cleared" if decision.action is Action.CONTINUE else _verdict(decision), decision.action
    if isinstance(event, StepEnded):
        more = f" and {len(event.tools) - _MAX_TOOLS} more" if len(event.tools) > _MAX_TOOLS else ""
        parts = [f"step {event.number}", ", ".join(event.tools[:_MAX_TOOLS]) + more or "no tool"]
    elif event.score is None:
        parts = [f"iteration {event.number}"]
    else:
        noun = "score" if event.score.higher_is_better else "error"
        parts = [f"iteration {event.number}", f"{noun} {event.score.value:g}", str(event.state)]
    if event.tokens:
        parts.append(counted(event.tokens, "token"))
    if event.status != "success":
        parts.append(event.status)
    return "  ".join(parts), None


def _verdict(decision: Decision) -> str:
    return f"{decision.action} ({decision.reason}). {decision.message}" if decision.reason else str(decision.action)


def describe_amounts(amounts: Counts) -> str:
    counts = {
        "iteration": amounts.iterations,
        "step": amounts.steps,
        "tool call": amounts.tool_calls,
        "token": amounts.input_tokens + amounts.output_tokens,
    }
    parts = [counted(count, noun) for noun, count in counts.items() if count]
    if amounts.cost_usd:
        parts.append(dollars(amounts.cost_usd))
    return ", ".join(parts) or "nothing"
