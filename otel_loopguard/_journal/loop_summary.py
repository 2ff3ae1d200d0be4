"""What the lines of one loop say. Its size does not grow with their number."""

from __future__ import annotations

import operator

from msgspec import Struct, field
from msgspec.structs import astuple

from .._core.amounts import NOTHING, Amounts
from .._core.policy_change import Origin
from .format import Evidence, Record, to_timestamp
from .guessed_totals import GuessedTotals
from .words import describe
from .work import Work

_MAX_PROCESSES = _MAX_COUNTS = 100
_MAX_VERDICTS = _MAX_REFUSALS = 50


class RecordedVerdict(Struct):
    time: float
    iteration: int
    step: int
    iteration_offset: int
    step_offset: int
    """What to add to the numbers in its message and evidence; likewise for iterations."""
    action: str | None
    reason: str | None
    enforced: bool
    message: str | None
    evidence: Evidence
    origin: Origin | None
    excerpt: dict[str, str] | None

    @property
    def is_stop(self) -> bool:
        """Meeting the target is not one."""
        return self.action == "stop" and self.reason != "target_met"

    @property
    def key(self) -> str:
        """Names it in feedback."""
        return f"{to_timestamp(self.time)} {self.reason}"


class Spending(Struct, frozen=True, omit_defaults=True):
    usage: Amounts = NOTHING
    """With the loops inside it."""
    inner: Amounts = NOTHING
    """The part that they used."""
    after_stop: Amounts = NOTHING
    """After its would-be stop."""
    saved: Amounts = NOTHING
    """The same, less what the would-be stops of the loops inside it saved."""

    @property
    def own(self) -> Amounts:
        """Can be added up over loops."""
        return self.usage - self.inner

    def __add__(self, other: Spending) -> Spending:
        return Spending(*map(operator.add, astuple(self), astuple(other)))


class LoopSummary(Struct, omit_defaults=True, eq=False):
    id: str
    started: float
    updated: float
    revision: int = 0
    name: str | None = None
    policy_name: str | None = None
    """The name that a policy knows it by. `name` may be only that of its span."""
    pattern: str | None = None
    trace_id: str | None = None
    parent_id: str | None = None
    """The loop around it in its own process, or its trace, which may have no lines."""
    parent_span_id: str | None = None
    """The span, in another process, that it ran under."""
    parent_trace_id: str | None = None
    user: str | None = None
    conversation: str | None = None

    first_process: str | None = None
    processes: list[str] = []
    """Those that have the loop open."""
    ending: str | None = None
    ended: float = 0.0
    ended_by: str | None = None

    state: str | None = None
    verdicts: list[RecordedVerdict] = []
    stop: RecordedVerdict | None = None
    """The first, made or only observed. Meeting the target is not one."""
    met_target: bool = False
    """Since its stop, if it has one."""
    is_enforced: bool = True
    enforced_stop_time: float | None = None
    turned_away: int = 0
    """Requests that a quota stopped before they had done any work."""
    blind_spots: tuple[str, ...] = ()
    last_resume: tuple[float, str] | None = None
    """Its time, and words for the verdict that follows it."""
    marks: dict[str, tuple[int, bool]] = {}
    """The latest answers, each with the offset of its line.

    "success" and "right" are feedback. The program gave "reported_success" for this loop, and "trace_success" for its
    whole trace. Any other key is that of one stop.
    """

    iterations: Work = field(default_factory=Work)
    last_iteration_time: float = 0.0
    value: float | None = None
    target: float | None = None
    higher_is_better: bool = False
    best: tuple[int, float, str | None] | None = None
    """The iteration's number, value and output."""
    steps: Work = field(default_factory=Work)
    last_step: tuple[float, float | None] | None = None
    """Its end and duration."""
    last_tools: tuple[str, ...] = ()
    tool_calls: int = 0
    refusals: int = 0
    observed_refusals: int = 0
    latest_refusals: list[tuple[int, str, str | None, bool]] = []
    """Each one's step, tool and reason, and whether it was enforced."""

    counts: dict[str, Spending] = {}
    """The guard's latest figures, by `countId`."""
    guessed: GuessedTotals | None = None
    self_reported: Amounts = NOTHING
    """What iterations said that they had used, and no model call showed."""

    # `nesting` sets these.
    outer_id: str | None = None
    caller_id: str | None = None
    is_caller_certain: bool = False
    cut_off_by: str | None = None
    """The reason of the stop, of a loop around it, that it ended under."""
    spending: Spending = Spending()
    uncounted: Amounts = NOTHING
    """The part of its usage that was in other processes, and that its guard did not see."""

    @property
    def title(self) -> str:
        return self.name or self.id

    @property
    def agent(self) -> str:
        """What the report groups by. An id is no name."""
        return "(unnamed)" if self.pattern == "joined" and self.title == self.id else self.title

    @property
    def work(self) -> Work:
        """The steps of an agent stand for the iterations that it does not have."""
        return self.iterations if self.iterations.count or not self.steps.count else self.steps

    @property
    def is_agent(self) -> bool:
        return not self.iterations.count and bool(self.steps.count or self.pattern == "agent")

    @property
    def is_resumed(self) -> bool:
        """A joined loop ends at its stop. After a resume it waits for work."""
        return self.pattern == "joined" and self.last_resume is not None and self.last_resume[0] >= self.updated

    @property
    def named_workers(self) -> Work:
        return self.iterations if self.iterations.workers else self.steps

    @property
    def outcome(self) -> str | None:
        if self.stop:
            return "stopped" if self.stop.enforced else "would_stop"
        if self.met_target:
            return "target_met"
        return "warned" if any(each.action == "warn" for each in self.verdicts) else None

    @property
    def reason(self) -> str | None:
        """Of its stop, or else of its latest verdict."""
        if self.stop:
            return self.stop.reason or "unknown"
        return self.verdicts[-1].reason if self.verdicts else None

    @property
    def success(self) -> bool | None:
        """Feedback overrules what the program said. A loop that met its target has succeeded."""
        for question in ("success", "reported_success", "trace_success"):
            if question in self.marks:
                return self.marks[question][1]
        return self.met_target or None

    @property
    def marked_right(self) -> bool | None:
        return self.mark_of(self.stop) if self.stop else None

    def mark_of(self, stop: RecordedVerdict) -> bool | None:
        """Feedback that names no stop is about the first."""
        keys = (stop.key, "right") if stop == self.stop else (stop.key,)
        return max((self.marks[key] for key in keys if key in self.marks), default=(0, None))[1]

    @property
    def stop_was_right(self) -> bool | None:
        if self.stop and self.marked_right is None and self.success:
            return False
        return self.marked_right

    def add(self, record: Record, offset: int) -> int | None:
        """Returns the number of an iteration or a step."""
        event, time, number, stop = record.event, record.time, None, self.stop
        self.name = record.orchestrator_id or self.name or record.loop_name
        self.policy_name = record.loop_name or self.policy_name
        self.trace_id = record.trace_id or self.trace_id
        is_corrected = event == "totals" and record.orchestrator_id is not None
        self.parent_id = record.parent_id if is_corrected else self.parent_id or record.parent_id
        self.state = record.state or self.state
        self.user, self.conversation = record.user_id or self.user, record.conversation_id or self.conversation
        self.started = max(0.0, min(self.started, time - (record.duration_ms or 0.0) / 1000))
        self.updated = max(self.updated, time)
        if event == "step":
            number = self._add_step(record)
        elif event == "iteration":
            number = self._add_iteration(record)
        elif event == "loop_start":
            self._start(record)
        elif event == "refusal":
            self._add_refusal(record)
        elif event == "resume":
            self.last_resume = time, f"It was {describe(record)}."
        elif event != "totals":
            self._add_verdict(record)
        if record.count_id:
            self._take_totals(record.count_id, record)
        elif event in ("step", "iteration", "decision", "loop_end"):
            self.guessed = self.guessed or GuessedTotals()
            self.guessed.add(record, is_first_stop=self.stop is not stop)
        if event == "loop_end":
            self._end(record, offset)
        elif event == "totals" and record.status:
            self._end(record, offset)
            self.ended_by = None  # any process may go on with it, and no `loop_start` will say so
        elif record.process and record.process not in self.processes and self._shows_work(record):
            self._open(record)
        return number

    def _take_totals(self, count_id: str, record: Record) -> None:
        """Processes that share a count can write their lines out of order, so a line with less is an earlier one."""
        totals, counts = record.totals, self.counts
        if count_id not in counts or _progress(totals) >= _progress(counts[count_id].usage):
            counts[count_id] = Spending(totals, record.inner, record.after_stop, record.saved)
        if len(counts) > _MAX_COUNTS:
            oldest = next(each for each in counts if each)
            counts[""] = counts.get("", Spending()) + counts.pop(oldest)

    def _add_step(self, record: Record) -> int:
        self.last_step = record.time, record.duration_ms
        self.last_tools = record.tools or self.last_tools
        self.tool_calls += len(record.tools)
        return self.steps.add(record)

    def _add_iteration(self, record: Record) -> int:
        number, self.last_iteration_time = self.iterations.add(record), record.time
        # Usage that an iteration reports itself is written as a step that lasts just as long.
        if self.last_step == (record.time, record.duration_ms):
            self.self_reported += record.usage
        if (value := record.value) is not None:
            self.value, self.target, self.higher_is_better = value, record.target, record.higher_is_better
            self.met_target |= record.state == "TARGET_MET"
            if self.best is None or (value > self.best[1] if self.higher_is_better else value < self.best[1]):
                self.best = number, value, record.output_ref
        return number

    def _add_refusal(self, record: Record) -> None:
        self.refusals += record.enforced
        self.observed_refusals += not record.enforced
        refusal = self.steps.last_number + 1, ", ".join(record.tools), record.reason, record.enforced
        self.latest_refusals = [*self.latest_refusals[1 - _MAX_REFUSALS :], refusal]

    def _add_verdict(self, record: Record) -> None:
        self.is_enforced &= record.enforced and not record.unenforced
        self.turned_away += record.event == "decision" and record.enforced and "turned_away" in record.evidence
        self.blind_spots = record.blind_spots or self.blind_spots
        verdict = self._verdict(record, record.action, record.message or record.error)
        if record.reason == "target_met":
            self.met_target = True
        elif record.action == "stop":
            if record.enforced and self.enforced_stop_time is None:
                self.enforced_stop_time = record.time
            if self.stop is None:
                self.stop, self.met_target = verdict, False
        elif record.event == "decision":
            self.enforced_stop_time = None  # it was lifted
            if self.last_resume and self.last_resume[0] == record.time:
                verdict.message = verdict.message or self.last_resume[1]
        if record.event == "decision" or self._is_news(record):
            self._note(verdict)

    def _is_news(self, end: Record) -> bool:
        """A `loop_end` usually repeats the last verdict."""
        action, reason = (self.verdicts[-1].action, self.verdicts[-1].reason) if self.verdicts else (None, "")
        clears_warning = action == "warn" and end.action == "continue"
        return (action, reason) != (end.action, end.reason) and bool(end.reason or end.error or clears_warning)

    def _verdict(self, record: Record, action: str | None, message: str | None) -> RecordedVerdict:
        steps, iterations = self.steps, self.iterations
        if record.step_num is None:  # it is about the open step, whose line is still to come
            offsets, numbers = (iterations.offset, steps.offset), (iterations.last_number, steps.last_number + 1)
        else:
            offsets = iterations.offset_of(record, record.total_iterations), steps.offset_of(record, record.step_num)
            numbers = offsets[0] + record.total_iterations, offsets[1] + record.step_num
        return RecordedVerdict(
            record.time,
            *numbers,
            *offsets,
            action,
            record.reason,
            record.enforced,
            message,
            record.evidence,
            record.policy,
            record.excerpt,
        )

    def _note(self, verdict: RecordedVerdict) -> None:
        self.verdicts.append(verdict)
        if len(self.verdicts) > _MAX_VERDICTS:
            del self.verdicts[1 if self.verdicts[0] == self.stop else 0]

    def _start(self, record: Record) -> None:
        self.pattern = record.pattern or self.pattern
        if record.value is not None:  # the errors that `loopguard run` began with
            self.best = 0, record.value, record.output_ref
        if self.first_process is None:
            self.parent_span_id, self.parent_trace_id = record.parent_span_id, record.parent_trace_id or record.trace_id
        last = self.verdicts[-1] if self.verdicts else None
        if last and last.action == "stop" and last.enforced and record.time > last.time:
            # A later process has taken up the same id, and knows nothing of that stop.
            self._note(self._verdict(record, "continue", "The loop started again."))
        self._open(record)

    def _shows_work(self, record: Record) -> bool:
        """Another process can go on with a loop that one has ended. Stopping or resuming it is not going on."""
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


def _progress(totals: Amounts) -> tuple[int, int, int]:
    """What only grows. An estimate falls when counts replace it."""
    return totals.tokens - totals.estimated_tokens, totals.steps, totals.iterations
