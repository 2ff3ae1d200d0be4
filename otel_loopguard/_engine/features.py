"""Measures each step against the turn so far, and keeps the history."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from .hints import ToolKind, mentions_trouble, tool_kind
from .history import History
from .novelty.calls import RECENT_CALLS, Since, judge_call
from .novelty.comparable import Comparable
from .novelty.values import counts_off
from .steps import Asked, Learnt, Novelty, Outcome, Step, ToolCall
from .text import excerpt, has_digit, line_keys, repeated_ending, stems, words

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
_NO_FEATURES = dict.fromkeys(FEATURES, 0.0)
_REMEMBERED_CALLS = 64
_REMEMBERED_LINES = 1200
_REMEMBERED_WORDS = 300
_EXAMINED_THOUGHT = 200
_EXAMINED_REPLY = 2000
# A thought with this many new words says something, however many old ones stand around them.
_FRESH_WORDS = 12
_RUNAWAY_LENGTH = 2000
_RUNAWAY_LENGTH_AT_THE_CAP = 400
_RESTATED_SHARE = 0.6
_COMPACTED_SHARE = 0.7
_REPORT_LENGTH = 400

_Term = TypeVar("_Term", int, str)


@dataclass(slots=True)
class RecentTerms(Generic[_Term]):
    """Between `size` and twice that many of the latest terms. Old ones go, so it never comes to know everything."""

    size: int
    newer: set[_Term] = field(default_factory=set)
    older: set[_Term] = field(default_factory=set)

    def unknown(self, terms: set[_Term]) -> set[_Term]:
        return terms - self.newer - self.older

    def add(self, terms: Iterable[_Term]) -> None:
        if len(self.newer) >= self.size:
            self.older, self.newer = self.newer, set()
        self.newer.update(terms)


@dataclass(slots=True)
class Meter:
    """Builds the history of one turn. The open step is measured against the steps before it, never against itself."""

    history: History
    length: int
    wait_seconds: float
    step_index: int = 0
    since: Since = field(default_factory=Since)
    stale_steps_before: float = 0
    past: list[Comparable] = field(default_factory=list)
    lines: RecentTerms[int] = field(default_factory=lambda: RecentTerms(_REMEMBERED_LINES))
    requests: RecentTerms[str] = field(default_factory=lambda: RecentTerms(_REMEMBERED_WORDS))
    thoughts: RecentTerms[str] = field(default_factory=lambda: RecentTerms(_REMEMBERED_WORDS))
    # What the open step will add to those.
    open_calls: list[Comparable] = field(default_factory=list)
    open_lines: set[int] = field(default_factory=set)
    open_request: set[str] = field(default_factory=set)
    open_thought: set[str] = field(default_factory=set)
    open_new_lines: int = 0
    thought_length: int = 0

    def begin_step(self, step: Step) -> None:
        steps = self.history.steps
        if steps:
            self._remember(steps[-1])
            if step.tokens and step.tokens < _COMPACTED_SHARE * (steps[-1].tokens or 0):
                self.since.pause = self.step_index + 1
                self.lines = RecentTerms(_REMEMBERED_LINES)
        steps.append(step)
        del steps[: -self.length]
        self.step_index += 1
        step.features = _NO_FEATURES

    def set_thought(self, thought: str | None, *, hit_token_cap: bool) -> None:
        step, text = self.history.steps[-1], thought or ""
        step.thought, self.thought_length = thought and excerpt(thought), len(text)
        terms = self.open_thought = stems(words(excerpt(text, _EXAMINED_REPLY if step.is_reply else _EXAMINED_THOUGHT)))
        new = self.thoughts.unknown(terms)
        stale = 1 - len(new) / len(terms) if terms else 0.0
        # A number that has not come up before is progress, however stock the words around it.
        is_fresh = len(new) >= _FRESH_WORDS or (new and has_digit("".join(new)))
        is_said_again = thought is not None and (step.is_reply or not terms) and self._says_it_again(step)
        restated = 1.0 if is_said_again else 0.0 if is_fresh else stale
        shortest = _RUNAWAY_LENGTH_AT_THE_CAP if hit_token_cap else _RUNAWAY_LENGTH
        runaway = len(text) >= shortest and repeated_ending(text) >= shortest
        step.features = {**step.features, "stale_thought": stale, "restated": restated, "runaway": float(runaway)}

    def judged(self, call: ToolCall) -> ToolCall:
        """A copy of a measured call of the open step, with its novelty."""
        content = call._content
        if content is None:
            return call
        report = call.name, call.arguments, call.result, call.is_error, call.started_ns, call.ended_ns
        judged = ToolCall(*report, call.call_key, call.result_key, call.outcome, None, content)
        latest, lines = Comparable(judged, content, self.step_index), line_keys(content.result)
        new_lines = self.lines.unknown(lines)
        self.open_new_lines += len(new_lines - self.open_lines if self.open_lines else new_lines)
        judged.novelty, same = judge_call(latest, self.past, len(lines), len(new_lines), self.since)
        if same:
            judged.result_key = same.call.result_key
        self.open_calls.append(latest)
        self.open_lines |= lines
        self.open_request.update(latest.request_words)
        return judged

    def update_features(self) -> None:
        step = self.history.steps[-1]
        features = step.features = dict(step.features)
        features["waiting"] = float(step.waited_seconds >= self.wait_seconds)
        features["characters_written"] = float(self.thought_length)
        is_stale = self._add_call_features(step, features) if step.calls else self._is_stale_reply(step)
        # "Run 3 of 10" repeats a call on purpose, and says when it will end.
        is_planned = (
            is_stale and step.calls and step.thought and not features["errors"] and self._counts_off(step.thought)
        )
        features["counts_off"] = float(bool(is_planned))
        is_stale = is_stale and not is_planned
        features["stale_steps"] = self.stale_steps_before + 1 if is_stale else 0.0

    def _add_call_features(self, step: Step, features: dict[str, float]) -> bool:
        """Returns whether no call brought anything new."""
        written = read = errors = repeated_calls = repeated_results = stale = changes = times = 0
        for call in step.calls:
            written += len(call.arguments or "")
            read += len(call.result or "")
            errors += call.is_error or call.outcome is Outcome.FAILED or call.outcome is Outcome.TRANSIENT
            if novelty := call.novelty:
                repeated_calls += novelty.asked is Asked.SAME
                repeated_results += novelty.learnt is Learnt.SAME or novelty.learnt is Learnt.VARIED
                times = max(times, novelty.times)
                if _is_stale(call, novelty):
                    stale += 1
                else:
                    changes += _is_change(call)
        count, lines, request = len(step.calls), self.open_lines, self.open_request
        stale_lines = 1 - self.open_new_lines / len(lines) if lines else 0.0
        stale_words = 1 - len(self.requests.unknown(request)) / len(request) if request else 0.0
        features["calls"] = float(count)
        features["characters_written"] += written
        features["characters_read"] = float(read)
        features["times_seen"] = float(times)
        features["errors"] = errors / count
        features["changes"] = changes / count
        features["repeated_calls"] = repeated_calls / count
        features["repeated_results"] = repeated_results / count
        features["stale_arguments"] = max(stale_words, repeated_calls / count)
        features["stale_result"] = max(stale_lines, repeated_results / count)
        return stale == count

    def _counts_off(self, thought: str) -> bool:
        if not has_digit(thought := excerpt(thought, _EXAMINED_THOUGHT)):
            return False
        earlier = [excerpt(step.thought, _EXAMINED_THOUGHT) for step in self.history.steps[:-1] if step.thought]
        return counts_off(thought, earlier)

    def _is_stale_reply(self, step: Step) -> bool:
        return step.is_reply and step.features["restated"] >= _RESTATED_SHARE

    def _says_it_again(self, step: Step) -> bool:
        """Whether the thought is empty, or an earlier one to the letter."""
        return not (step.thought or "").strip() or any(each.thought == step.thought for each in self.history.steps[:-1])

    def _remember(self, step: Step) -> None:
        features = step.features
        self.stale_steps_before = features["stale_steps"]
        # A new failure ends a run of stale steps, but going back to an old one after it is still a repeat.
        has_moved = not features["stale_steps"] and (features["errors"] < 1 or features["repeated_calls"])
        if features["waiting"] or (step.calls and has_moved):
            self.since.progress = self.step_index
        if features["waiting"]:
            self.since.pause = self.step_index
        for call in self.open_calls:
            self.past.append(call)
            if len(self.past) > RECENT_CALLS:
                self.past[-RECENT_CALLS - 1].free_memory()
        del self.past[:-_REMEMBERED_CALLS]
        self.lines.add(self.open_lines)
        self.requests.add(self.open_request)
        self.thoughts.add(self.open_thought)
        self.open_calls, self.open_lines, self.open_request = [], set(), set()
        self.open_new_lines = 0


def _is_change(call: ToolCall) -> bool:
    """Whether a call that is not stale seems to have changed something, and not just read it."""
    result = call.result or ""
    sends_more = len(call.arguments or "") > len(result)
    writes = sends_more or tool_kind(call.name) is ToolKind.WRITES
    return writes and call.outcome is Outcome.OK and not mentions_trouble(result[:_REPORT_LENGTH].lower())


def _is_stale(call: ToolCall, novelty: Novelty) -> bool:
    """Whether the call neither learnt anything nor did any work."""
    if novelty.is_note:
        return True
    if novelty.learnt is Learnt.NEW:
        return False
    if novelty.asked is Asked.SAME:
        return True
    if call.outcome is Outcome.OK and not novelty.is_answer:
        return novelty.asked is Asked.REWORDED and novelty.overlap == 1
    if novelty.asked is Asked.LISTED_ITEM:
        # Each item of a list may rightly get the same short answer, but not the same page or complaint.
        longest = 4 if call.outcome in (Outcome.FAILED, Outcome.TRANSIENT) else 15
        return call.outcome is not Outcome.NOTHING and len(words((call.result or "")[:_REPORT_LENGTH])) > longest
    return True
