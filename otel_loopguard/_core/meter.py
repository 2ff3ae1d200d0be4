"""Grades each step against the turn so far, and keeps the counts that the detectors read."""

from msgspec import Struct, field

from .fingerprints import CallPrint, ContentPrint, ThoughtPrint
from .grades import PASSAGE_SIZE, grade_call, is_poll
from .hints import ToolKind
from .history import LONGEST_CYCLE, STALE_WEIGHT, Grade, StepRecord
from .memory import Memory, Seen
from .steps import Asked, Learnt, Novelty, Outcome

FEATURES = (
    "calls",
    "characters_written",
    "characters_read",
    "errors",
    "changes",
    "repeated_calls",
    "repeated_results",
    "times_seen",
    "stale_arguments",
    "stale_result",
    "stale_thought",
    "restated",
    "runaway",
    "waiting",
    "counts_off",
    "stale_steps",
)
_KEPT_AFTER = {Grade.NEW: 0.5, Grade.ALIKE: 0.75}
_KEPT_STEPS = 16
_CIRCLING_REPEATS = 2
_NAMED_CALLS = 8
_FRESH_WORDS = 12
_RESTATED_SHARE = 0.6
_COMPACTED_SHARE = 0.7
_LONGEST_PLAN = 100
_CALLS_FOR_A_SEARCH = 3
_NO_STEP = StepRecord(0)


class _OpenStep(Struct, array_like=True):
    """The sums from which the newest step's features and grade are worked out."""

    calls: int = 0
    unknown_calls: int = 0
    written: int = 0
    read: int = 0
    errors: int = 0
    changes: int = 0
    repeated_calls: int = 0
    repeated_results: int = 0
    times_seen: int = 0
    stale_arguments: float = 0.0
    stale_result: float = 0.0
    stale_thought: float = 0.0
    lowest_grade: Grade = Grade.FUTILE
    keys: set[int] = set()
    only_pauses: bool = True
    only_thinks: bool = True
    says_something_new: bool = False
    counts_off: bool = False
    is_waiting: bool = False


class Meter(Struct, array_like=True):
    steps: list[StepRecord] = []
    memory: Memory = field(default_factory=Memory)
    open: _OpenStep = field(default_factory=_OpenStep)
    before: StepRecord = field(default_factory=lambda: _NO_STEP)
    """The step whose counts the newest one carries on."""
    idle_steps: int = 0
    """Steps in a row, before the newest, that brought nothing new."""
    numbers: tuple[int, ...] = ()
    """Of the last thought that had any."""
    has_news_since_compaction: bool = False
    futile_searches: int = 0
    """Rewritten queries that brought old passages, and the short calls between them, which may do the rewriting."""

    def begin_step(self, step: StepRecord) -> None:
        if self.steps:
            self._close(self.steps[-1], step.tokens)
        self.steps = [*self.steps[1 - _KEPT_STEPS :], step]
        self.open = _OpenStep()

    def set_thought(self, thought: ThoughtPrint) -> None:
        step, sums = self.steps[-1], self.open
        sums.stale_thought, new_words, step.is_verbatim = self.memory.add_thought(thought)
        sums.written += thought.length
        sums.says_something_new = new_words > 0
        step.is_empty, step.is_runaway = not thought.length, thought.is_runaway
        if step.is_empty or step.is_verbatim:
            step.restated = 1.0
        # Another number is progress, however stock the words around it.
        elif new_words < _FRESH_WORDS and not (new_words and thought.numbers and thought.numbers != self.numbers):
            step.restated = sums.stale_thought
        if thought.numbers:
            sums.counts_off = not step.is_verbatim and _counts_off(self.numbers, thought.numbers)
            self.numbers = thought.numbers

    def add_call(self, call: CallPrint, *, is_waiting: bool) -> Novelty | None:
        step, sums, content = self.steps[-1], self.open, call.content
        if is_waiting:
            self.memory.excuse_repeats()
        if call.name not in step.tools and len(step.tools) < _NAMED_CALLS:
            step.tools += (call.name,)
        if call.call_key is not None and len(step.call_keys) < _NAMED_CALLS:
            step.call_keys += (call.call_key,)
        sums.calls += 1
        sums.written += call.arguments_length
        sums.read += call.result_length
        if content is None:
            sums.unknown_calls += 1
            sums.errors += call.is_error
            step.is_poll = False
            return None
        seen = self.memory.add_call(call.name, content)
        novelty, grade, step.is_poll = seen.novelty, grade_call(content, seen), is_poll(content, seen)
        self._count_search(content, seen, grade)
        has_failed = content.has_failed or content.outcome is Outcome.TRANSIENT
        sums.errors += has_failed
        sums.changes += content.is_write and not has_failed and grade is Grade.NEW
        sums.repeated_calls += novelty.asked is Asked.SAME
        sums.repeated_results += novelty.learnt is Learnt.SAME or (novelty.learnt is Learnt.VARIED and bool(grade))
        sums.times_seen = max(sums.times_seen, novelty.times)
        sums.stale_arguments += novelty.overlap
        sums.stale_result += seen.known if novelty.learnt is Learnt.NEW else 1.0
        sums.lowest_grade = min(sums.lowest_grade, grade)
        step.is_circling |= novelty.repeats >= _CIRCLING_REPEATS and not content.is_status
        sums.only_pauses &= content.kind is ToolKind.PAUSES
        sums.only_thinks &= content.kind is ToolKind.THINKS and novelty.learnt is not Learnt.NEW
        sums.keys.add(content.request_key * 31 + content.result_key)
        step.has_failed = sums.errors == sums.calls
        step.may_pass |= content.outcome is Outcome.TRANSIENT
        if seen.failures > novelty.repeats + 1:
            step.failures = max(step.failures, seen.failures)
        return novelty

    def withdraw_unknown_call(self) -> None:
        self.open.calls -= 1
        self.open.unknown_calls -= 1

    def grade_step(self, wait_seconds: float) -> None:
        """Work out the newest step's grade and counts from what it has so far."""
        step, sums = self.steps[-1], self.open
        sums.is_waiting = step.waited_seconds >= wait_seconds
        grade = self._grade(step)
        step.grade = min(grade, Grade.PATIENT) if sums.is_waiting else grade
        step.staleness = (sums.stale_arguments + sums.stale_result) / 2 / sums.calls if sums.calls else step.restated
        is_comparable = sums.calls and not (sums.unknown_calls or sums.is_waiting or self._is_planned())
        step.key = sum(sums.keys) if is_comparable else None
        step.matches = self._matches(step) if step.grade else ()
        step.futile_count, step.stale_count = self._counts(step.grade)

    def _count_search(self, call: ContentPrint, seen: Seen, grade: Grade) -> None:
        if call.is_query and grade is Grade.FUTILE:
            if seen.last is not seen.same:
                self.futile_searches += min(_CALLS_FOR_A_SEARCH, seen.calls_since_last)
        elif grade is Grade.NEW and (call.kind is not ToolKind.UNKNOWN or call.size > PASSAGE_SIZE):
            self.futile_searches = 0

    def _counts(self, grade: Grade) -> tuple[float, float]:
        sums, futile, stale = self.open, self.before.futile_count, self.before.stale_count
        if grade <= Grade.ALIKE:
            # Words alone, in a reply or to a thinking tool, clear nothing unless they are new.
            kept = 1 if sums.only_thinks and grade else _KEPT_AFTER[grade]
            return kept * futile, kept * stale
        if grade is Grade.FUTILE:
            futile = max(futile + 1, self.futile_searches)
        return 0 if sums.is_waiting else futile, stale + (1 if grade is Grade.PATIENT else STALE_WEIGHT)

    def features(self) -> dict[str, float]:
        if not self.steps:
            return {}
        step, sums, calls = self.steps[-1], self.open, self.open.calls or 1
        return {
            "calls": float(sums.calls),
            "characters_written": float(sums.written),
            "characters_read": float(sums.read),
            "errors": sums.errors / calls,
            "changes": sums.changes / calls,
            "repeated_calls": sums.repeated_calls / calls,
            "repeated_results": sums.repeated_results / calls,
            "times_seen": float(sums.times_seen),
            "stale_arguments": sums.stale_arguments / calls,
            "stale_result": sums.stale_result / calls,
            "stale_thought": sums.stale_thought,
            "restated": step.restated,
            "runaway": float(step.is_runaway),
            "waiting": float(sums.is_waiting),
            "counts_off": float(self._is_planned()),
            "stale_steps": self.idle_steps + 1.0 if step.grade else 0.0,
        }

    def _grade(self, step: StepRecord) -> Grade:
        sums = self.open
        if not sums.calls:
            if not step.is_reply or step.restated < _RESTATED_SHARE:
                return Grade.NEW
            return Grade.ALIKE if sums.says_something_new and not step.is_verbatim else Grade.FUTILE
        if sums.unknown_calls or self._is_planned():
            return Grade.NEW
        return max(sums.lowest_grade, Grade.ALIKE if sums.only_thinks else Grade.NEW)

    def _is_planned(self) -> bool:
        """Whether the model repeats calls on purpose: "run 3 of 10", or a pause between words that move on."""
        sums = self.open
        is_planned = sums.counts_off or (sums.only_pauses and sums.says_something_new)
        return is_planned and sums.repeated_calls > 0 and not sums.errors

    def _matches(self, step: StepRecord) -> tuple[int, ...]:
        if step.key is None:
            return ()
        earlier = self.steps[-2 : -2 - LONGEST_CYCLE : -1]
        counts = (*self.before.matches, *[0] * LONGEST_CYCLE)
        matches = tuple(count + 1 if each.key == step.key else 0 for each, count in zip(earlier, counts, strict=False))
        return matches if any(matches) else ()

    def _close(self, step: StepRecord, next_tokens: int | None) -> None:
        self.before, self.idle_steps = step, self.idle_steps + 1 if step.grade else 0
        if not step.grade:
            self.memory.calls_since_news, self.has_news_since_compaction = self.open.calls, True
        if self.open.is_waiting or self._is_planned():
            self.memory.excuse_repeats()
            self.memory.forget_failures()
            self.futile_searches = 0
        if next_tokens and next_tokens < _COMPACTED_SHARE * (step.tokens or 0) and self.has_news_since_compaction:
            self.memory.excuse_repeats()
            self.has_news_since_compaction = False


def _counts_off(before: tuple[int, ...], now: tuple[int, ...]) -> bool:
    """Whether one number has fallen, or has risen towards another that stays."""
    changed = [(old, new) for old, new in zip(before, now, strict=False) if old != new]
    if len(before) != len(now) or len(changed) != 1:
        return False
    [(old, new)] = changed
    return new < old or any(new <= end <= _LONGEST_PLAN for end in set(now) & set(before))
