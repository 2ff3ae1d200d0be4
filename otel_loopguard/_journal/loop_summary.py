"""What the records of one loop add up to. Its size does not grow with their number."""

from __future__ import annotations

import dataclasses
import json
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .amounts import NOTHING, Amounts, Work, totals_of, usage_of
from .format import Record
from .words import describe

_MAX_PROCESSES = 100
_MAX_VERDICTS = 50
_MAX_RECENT_SPANS = 8


class Best(NamedTuple):
    number: int
    value: float
    output_ref: str | None


class RecordedVerdict(NamedTuple):
    time: float
    iteration: int
    step: int
    iteration_offset: int
    step_offset: int
    best_number: int | None
    best_value: float | None
    action: str | None
    reason: str | None
    enforced: bool
    message: str | None
    evidence: dict[str, bool | float | str] | None


class Stop(NamedTuple):
    """A loop's first stop, made or only observed. Meeting the target is not one."""

    time: float
    reason: str
    enforced: bool
    process: str | None
    step: int
    """The step that was open."""


@dataclass(slots=True, eq=False)
class LoopSummary:
    id: str
    started: float
    updated: float
    name: str | None = None
    policy_name: str | None = None
    """The name that a policy knows it by. `name` may be only that of its span."""
    pattern: str | None = None
    trace_id: str | None = None
    parent_id: str | None = None
    """The loop around it in its own process, or its trace, which may have no records."""
    parent_span_id: str | None = None
    """The span, in another process, that it ran under."""
    user: str | None = None
    conversation: str | None = None

    first_process: str | None = None
    processes: list[str] = field(default_factory=list)
    """Those that have the loop open."""
    ending: str | None = None
    ended: float = 0.0
    ended_by: str | None = None

    state: str | None = None
    value: float | None = None
    target: float | None = None
    higher_is_better: bool = False
    met_target: bool = False
    """Since its stop, if it has one."""
    is_enforced: bool = True
    enforced_stop_time: float | None = None
    blind_spots: Sequence[str] = ()
    tool_calls: int = 0
    refusals: int = 0
    observed_refusals: int = 0
    latest_refusals: list[tuple[int, str, str | None, bool]] = field(default_factory=list)
    """Each one's step, tool and reason, and whether it was enforced."""
    last_resume: tuple[float, str] | None = None
    """Its time, and words for the verdict that follows it."""
    last_tools: Sequence[str] = ()
    last_step_end: float | None = None
    last_step_ms: float | None = None
    last_iteration_time: float = 0.0
    recent_spans: list[str] = field(default_factory=list)
    """Of its latest iterations."""
    marks: dict[str, tuple[int, bool]] = field(default_factory=dict)
    """The latest answers, each with the offset of its line.

    "success" and "right" are feedback. The program gave "reported_success" for this loop, and "trace_success" for its
    whole trace.
    """

    # `nesting` keeps these.
    outer_id: str | None = None
    caller_id: str | None = None
    is_caller_certain: bool = False
    is_named_worker: bool = False
    """Whether the outer loop's own records name this loop as a worker, and so have counted its work."""
    path: list[str] = field(default_factory=list)
    """The names of the loops around it, and its own."""

    iterations: Work = field(default_factory=Work)
    steps: Work = field(default_factory=Work)
    verdicts: list[RecordedVerdict] = field(default_factory=list)
    best: Best | None = None
    stop: Stop | None = None
    totals: Amounts = NOTHING
    """The guard's own count."""
    totals_at_stop: Amounts = NOTHING
    counted_after_stop: Amounts = NOTHING
    """By the guard, which includes inner loops, but says so only now and then."""
    steps_after_stop: Amounts = NOTHING
    self_reported: Amounts = NOTHING
    """What iterations said that they had used, and no model call showed."""
    usage: Amounts = NOTHING
    """With the loops inside it."""
    saved: Amounts = NOTHING
    """Spent after its would-be stop, less what is put down to the would-be stops of the loops inside it."""
    from_inner: dict[str, Amounts] = field(default_factory=dict)
    to_outer: dict[str, Amounts] = field(default_factory=dict)

    @property
    def title(self) -> str:
        return self.name or self.id

    @property
    def work(self) -> Work:
        """The steps of an agent stand for the iterations that it does not have."""
        return self.iterations if self.iterations.count or not self.steps.count else self.steps

    @property
    def is_agent(self) -> bool:
        return not self.iterations.count and bool(self.steps.count or self.pattern == "agent")

    @property
    def named_workers(self) -> Work:
        return self.iterations if self.iterations.workers else self.steps

    @property
    def outcome(self) -> str | None:
        if self.stop:
            return "stopped" if self.stop.enforced else "would_stop"
        if self.met_target:
            return "target_met"
        return "warned" if self.verdicts and any(each.action == "warn" for each in self.verdicts) else None

    @property
    def first_stop(self) -> RecordedVerdict | None:
        """The verdict behind `stop`, which is kept however many follow."""
        return next((each for each in self.verdicts if each.action == "stop" and each.reason != "target_met"), None)

    @property
    def success(self) -> bool | None:
        """Feedback overrules what the program said. A loop that met its target has succeeded."""
        for question in ("success", "reported_success", "trace_success") if self.marks else ():
            if question in self.marks:
                return self.marks[question][1]
        return self.met_target or None

    @property
    def marked_right(self) -> bool | None:
        return self.marks["right"][1] if self.stop and "right" in self.marks else None

    @property
    def stop_was_right(self) -> bool | None:
        if self.stop and self.marked_right is None and self.success:
            return False
        return self.marked_right

    @property
    def spent_after_stop(self) -> Amounts:
        """What an enforced stop saved is not known, so only a would-be stop has any."""
        return self.counted_after_stop.or_more(self.steps_after_stop)

    def add(self, record: Record, offset: int, place: int) -> None:
        event, time = record.event, record.time
        self.name = record.orchestrator or self.name or record.loop_name
        self.policy_name = record.loop_name or self.policy_name
        self.trace_id = record.trace_id or self.trace_id
        self.parent_id = self.parent_id or record.parent_id
        self.state = record.state or self.state
        if (started := time - (record.duration_ms or 0.0) / 1000) < self.started:
            self.started = max(0.0, started)
        if event == "step":
            self._add_step(record, offset, place)
        elif event == "iteration":
            self._add_iteration(record, offset, place)
        elif event == "loop_start":
            self._start(record)
        elif event == "refusal":
            self._add_refusal(record)
        elif event == "resume":
            self.last_resume = time, f"It was {describe(record)}."
        else:
            self._add_verdict(record)
        if event == "loop_end":
            self._end(record, offset)
        elif record.process and record.process not in self.processes and self._is_work_after_end(record):
            self._open(record)
        if time > self.updated:
            self.updated = time

    def pack(self) -> str:
        return _ENCODER.encode(_values_of(self))

    @classmethod
    def unpack(cls, text: str) -> LoopSummary:
        values = zip(FIELD_NAMES, json.loads(text), strict=True)
        return cls(*(_RESTORE[name](value) if name in _RESTORE else value for name, value in values))

    def _start(self, record: Record) -> None:
        self.pattern = record.pattern or self.pattern
        if self.first_process is None:
            self.parent_span_id = record.parent_span_id
        self._note_people(record)
        last = self.verdicts[-1] if self.verdicts else None
        if last and last.action == "stop" and last.enforced and record.time > last.time:
            # A later process has taken up the same id, and knows nothing of that stop.
            self._note(record, "continue", "The loop started again.")
        self._open(record)

    def _add_step(self, record: Record, offset: int, place: int) -> None:
        self.steps.add(record, offset, place)
        self.last_step_end, self.last_step_ms = record.time, record.duration_ms
        if record.tools:
            self.tool_calls += len(record.tools)
            self.last_tools = record.tools
        if (stop := self.stop) and not stop.enforced and self.steps.last_number > stop.step:
            self.steps_after_stop = self.steps_after_stop.plus(usage_of(record, steps=1))

    def _add_iteration(self, record: Record, offset: int, place: int) -> None:
        self.iterations.add(record, offset, place)
        self.last_iteration_time = record.time
        if record.span_id:
            self.recent_spans.append(record.span_id)
            del self.recent_spans[:-_MAX_RECENT_SPANS]
        # Usage that an iteration reports itself is written as a step that lasts just as long.
        if self.last_step_end == record.time and self.last_step_ms == record.duration_ms:
            self.self_reported = self.self_reported.plus(usage_of(record))
        if (value := record.value) is not None:
            self.value, self.target, self.higher_is_better = value, record.target, record.higher_is_better
            self.met_target |= record.state == "TARGET_MET"
            best = self.best
            if best is None or (value > best.value if self.higher_is_better else value < best.value):
                self.best = Best(self.iterations.last_number, value, record.output_ref)

    def _add_refusal(self, record: Record) -> None:
        self.refusals += record.enforced
        self.observed_refusals += not record.enforced
        self.latest_refusals.append(
            (self.steps.last_number + 1, ", ".join(record.tools), record.reason, record.enforced)
        )
        del self.latest_refusals[:-_MAX_VERDICTS]

    def _add_verdict(self, record: Record) -> None:
        totals = totals_of(record)
        self.totals = self.totals.or_more(totals)
        self.is_enforced &= record.enforced and not record.was_let_run
        self.blind_spots = record.blind_spots or self.blind_spots
        self._note_people(record)
        if (stop := self.stop) and not stop.enforced and stop.process == record.process:
            self.counted_after_stop = self.counted_after_stop.or_more(totals.beyond(self.totals_at_stop))
        if record.reason == "target_met":
            self.met_target = True
        elif record.action == "stop":
            self._add_stop(record, totals)
        last = self.verdicts[-1] if self.verdicts else None
        if record.event == "loop_end":
            is_repeat = last and (last.action, last.reason) == (record.action, record.reason)
            clears_warning = last and last.action == "warn" and record.action == "continue"
            if is_repeat or not (record.reason or record.error or clears_warning):
                return
        message = record.message or record.error
        if record.action != "stop" and record.event == "decision":
            self.enforced_stop_time = None  # it was lifted
            if self.last_resume and self.last_resume[0] == record.time:
                message = message or self.last_resume[1]
        self._note(record, record.action, message)

    def _add_stop(self, record: Record, totals: Amounts) -> None:
        if record.enforced and self.enforced_stop_time is None:
            self.enforced_stop_time = record.time
        if self.stop is None:
            reason, step = record.reason or "unknown", self.steps.last_number + 1
            self.stop = Stop(record.time, reason, record.enforced, record.process, step)
            self.totals_at_stop, self.met_target = totals, False

    def _note(self, record: Record, action: str | None, message: str | None) -> None:
        iterations, steps, best = self.iterations, self.steps, self.best
        verdict = RecordedVerdict(
            record.time,
            iterations.last_number,
            steps.last_number + 1,  # a verdict is about the open step, whose record is still to come
            iterations.number_offset,
            steps.number_offset,
            best.number if best else None,
            best.value if best else None,
            action,
            record.reason,
            record.enforced,
            message,
            record.evidence,
        )
        self.verdicts.append(verdict)
        if len(self.verdicts) > _MAX_VERDICTS:
            del self.verdicts[1 if self.verdicts[0] is self.first_stop else 0]

    def _note_people(self, record: Record) -> None:
        self.user, self.conversation = record.user or self.user, record.conversation or self.conversation

    def _is_work_after_end(self, record: Record) -> bool:
        """Another process can carry on with a loop that one has ended. A stop by hand carries nothing on."""
        return self.ending is None or (record.event not in ("decision", "resume") and record.time > self.ended)

    def _open(self, record: Record) -> None:
        if self.ending is not None and record.time < self.ended and record.process != self.ended_by:
            return  # written late, by a process that had joined before the end
        if self.ending is not None and record.event != "loop_start" and record.process == self.ended_by:
            return  # a span that outlived its loop
        self.ending = None
        self.first_process = self.first_process or record.process
        if record.process and record.process not in self.processes:
            self.processes = [*self.processes[1 - _MAX_PROCESSES :], record.process]

    def _end(self, record: Record, offset: int) -> None:
        if record.success is not None:
            self.marks["reported_success"] = offset, record.success
        self.processes = [each for each in self.processes if each != record.process]
        if record.status == "abandoned" and (self.processes or self.ending):
            return  # only one process has given up on it
        self.ending = "completed" if record.status in (None, "success") else record.status
        self.ended, self.ended_by, self.processes = record.time, record.process, []


FIELD_NAMES = tuple(each.name for each in dataclasses.fields(LoopSummary))
_values_of = operator.attrgetter(*FIELD_NAMES)
_ENCODER = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=Work.pack)
# By a field's type, what makes it again from JSON.
_RESTORE_TYPE: dict[object, Callable[[Any], Any]] = {
    "Work": Work.unpack,
    "Amounts": Amounts._make,
    "Best | None": lambda best: best and Best(*best),
    "Stop | None": lambda stop: stop and Stop(*stop),
    "list[RecordedVerdict]": lambda verdicts: [RecordedVerdict(*each) for each in verdicts],
    "dict[str, Amounts]": lambda shares: {kind: Amounts(*each) for kind, each in shares.items()},
}
_RESTORE = {
    each.name: _RESTORE_TYPE[each.type] for each in dataclasses.fields(LoopSummary) if each.type in _RESTORE_TYPE
}
