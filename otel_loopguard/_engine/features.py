"""Measures each step against the turn so far, and keeps the history."""

from __future__ import annotations

from dataclasses import dataclass, field

from .history import History
from .novelty.calls import Since, judge_call
from .novelty.comparable import NEW, Comparable, forget_text
from .novelty.traits import FAILURES, is_change, is_stale, traits_of
from .novelty.values import counts_in, counts_off
from .steps import Asked, Content, Learnt, Step, ToolCall
from .text import excerpt, has_digit, lines, repeated_ending, stems, unknown, words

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
_READ_OF_PAST_STEPS = (
    "changes",
    "repeated_calls",
    "times_seen",
    "restated",
    "runaway",
    "waiting",
    "counts_off",
    "stale_steps",
)
_NO_FEATURES = dict.fromkeys(FEATURES, 0.0)
_REMEMBERED_CALLS = 64
_REMEMBERED_LINES = 1800
_REMEMBERED_WORDS = 600
_REMEMBERED_COUNTS = 16
_MOST_TEXT_BYTES = 24_000
# Lower, so that the calls need not be gone through at every step.
_KEPT_TEXT_BYTES = 20_000
_EXAMINED_THOUGHT = 200
_EXAMINED_REQUEST = 300
_EXAMINED_REPLY = 2000
# A thought with this many new words says something, however many old ones stand around them.
_FRESH_WORDS = 12
_RUNAWAY_LENGTH = 2000
_RUNAWAY_LENGTH_AT_THE_CAP = 400
_RESTATED_SHARE = 0.6
_COMPACTED_SHARE = 0.7
_REPEATS = (Learnt.SAME, Learnt.VARIED)
_NO_NOVELTIES = (0,) * 9


@dataclass(slots=True)
class Meter:
    """Builds the history of one turn. The open step is measured against the steps before it, never against itself."""

    history: History
    length: int
    wait_seconds: float
    keeps_all: bool
    """Whether the history has the steps' text, and all the features of past steps. No built-in detector needs them."""
    step_index: int = 0
    since: Since = field(default_factory=Since)
    stale_steps_before: float = 0
    past: list[Comparable] = field(default_factory=list)
    text_bytes: int = 0
    """At least what the text of the past and the open calls takes."""
    counts: list[list[int]] = field(default_factory=list)
    """The latest "n of N" in the thoughts."""
    last_thoughts: list[str] = field(default_factory=list)
    # Fingerprints, newest first. Old ones go, so that the meter never comes to know everything.
    lines: str = ""
    requests: str = ""
    stems: str = ""
    thoughts: str = ""
    # Of the open step.
    open_calls: list[Comparable] = field(default_factory=list)
    open_lines: int = 0
    open_requests: int = 0
    """How many of `lines` and `requests` are its own."""
    open_stems: str = ""
    open_thought: str = ""
    thought: str = ""
    """The two ends of the open step's thought."""
    thought_length: int = 0
    tallies: list[tuple[int, ...]] = field(default_factory=list)
    """What each call of the open step adds to its features."""

    def begin_step(self, step: Step) -> None:
        steps = self.history.steps
        if steps:
            self._remember(steps[-1])
            if step.tokens and step.tokens < _COMPACTED_SHARE * (steps[-1].tokens or 0):
                self.since.pause, self.lines = self.step_index + 1, ""
        steps.append(step)
        del steps[: -self.length]
        self.step_index += 1

    def set_thought(self, thought: str | None, hit_token_cap: bool) -> None:
        step, text = self.history.steps[-1], thought or ""
        kept, initial = excerpt(text), text.lstrip()[:1]
        step.thought = thought and (kept if self.keeps_all else initial)
        self.thought, self.thought_length = excerpt(text, _EXAMINED_THOUGHT), len(text)
        examined = excerpt(text, _EXAMINED_REPLY) if step.is_reply else self.thought
        terms = dict.fromkeys(stems(words(examined)))
        new = unknown(map(str.encode, terms), self.stems)
        self.open_stems, self.open_thought = "".join(new), "".join(unknown([kept.encode("utf-8", "replace")], ""))
        restated = stale = 1 - len(new) / len(terms) if terms else 0.0
        if thought is not None and (step.is_reply or not terms) and (not initial or self.open_thought in self.thoughts):
            restated = 1.0
        # A number that has not come up before is progress, however stock the words around it.
        elif len(new) >= _FRESH_WORDS or (new and has_digit(b"".join(new.values()).decode())):
            restated = 0.0
        shortest = _RUNAWAY_LENGTH_AT_THE_CAP if hit_token_cap else _RUNAWAY_LENGTH
        features = step.features = (step.features or _NO_FEATURES).copy()
        features["stale_thought"], features["restated"] = stale, restated
        features["runaway"] = 1.0 if len(text) >= shortest and repeated_ending(text) >= shortest else 0.0

    def set_call(self, index: int, call: ToolCall) -> None:
        """Judge a measured call, and put it at `index` in the open step."""
        arguments, result = (call.arguments, call.result) if self.keeps_all else (None, None)
        judged = ToolCall(
            call.name, arguments, result, call.is_error, call.started_ns, call.ended_ns, call.call_key, call.result_key
        )
        judged.outcome = call.outcome
        novelties = self._compare(call, call._content, judged) if call._content else _NO_NOVELTIES
        has_failed = call.is_error or call.outcome in FAILURES
        self.tallies[index : index + 1] = [(len(call.arguments or ""), len(call.result or ""), has_failed, *novelties)]
        step = self.history.steps[-1]
        step.calls = (*step.calls[:index], judged, *step.calls[index + 1 :])

    def update_features(self) -> dict[str, float]:
        step = self.history.steps[-1]
        features = step.features = (step.features or _NO_FEATURES).copy()
        features["waiting"] = 1.0 if step.waited_seconds >= self.wait_seconds else 0.0
        features["characters_written"] = float(self.thought_length)
        if step.calls:
            is_stale = self._add_call_features(features)
            # "Run 3 of 10" repeats a call on purpose, and says when it will end.
            is_planned = is_stale and not features["errors"] and self._counts_off()
            features["counts_off"] = 1.0 if is_planned else 0.0
            is_stale = is_stale and not is_planned
        else:
            is_stale = step.is_reply and features["restated"] >= _RESTATED_SHARE
        features["stale_steps"] = self.stale_steps_before + 1 if is_stale else 0.0
        return features

    def _compare(self, call: ToolCall, content: Content, judged: ToolCall) -> tuple[int, ...]:
        """Gives `judged` its novelty. Returns the rest of its tally."""
        latest = Comparable.of(call, content, self.step_index)
        result, request = lines(content.result), dict.fromkeys(words(excerpt(content.request, _EXAMINED_REQUEST)))
        new_lines = "".join(unknown(result, self.lines[self.open_lines :]))
        new_words = "".join(unknown(map(str.encode, request), self.requests[self.open_requests :]))
        self.lines = (new_lines + self.lines)[:_REMEMBERED_LINES]
        self.requests = (new_words + self.requests)[:_REMEMBERED_WORDS]
        self.open_lines += len(new_lines)
        self.open_requests += len(new_words)
        novelty, same = judge_call(latest, self.past, len(result), len(new_lines), self.since)
        judged.novelty = latest.novelty = novelty
        if same:
            judged.result_key = latest.result_key = same.result_key
        self._keep(latest)
        terms = len(result), len(new_lines), len(request), len(new_words)
        if novelty is NEW:
            return *terms, is_change(call), 0, 0, 0, 0
        judged._traits, stale = traits_of(call, novelty), is_stale(call, novelty)
        repeats = novelty.asked is Asked.SAME, novelty.learnt in _REPEATS
        return *terms, not stale and is_change(call), stale, *repeats, novelty.times

    def _keep(self, call: Comparable) -> None:
        self.open_calls.append(call)
        self.text_bytes += call.size
        if self.text_bytes > _MOST_TEXT_BYTES:
            self.text_bytes = forget_text(self.past + self.open_calls, self.step_index, _KEPT_TEXT_BYTES)

    def _add_call_features(self, features: dict[str, float]) -> bool:
        """Returns whether no call brought anything new."""
        count = len(self.tallies)
        sums = self.tallies[0] if count == 1 else map(sum, zip(*self.tallies, strict=True))
        written, read, errors, lines, new_lines, words, new_words, changes, stale, calls, results, _ = sums
        features["calls"] = float(count)
        features["characters_written"] += written
        features["characters_read"] = float(read)
        features["errors"] = errors / count
        features["changes"] = changes / count
        features["stale_arguments"] = 1 - new_words / words if words else 0.0
        features["stale_result"] = 1 - new_lines / lines if lines else 0.0
        if calls or results:
            features["times_seen"] = float(max(tally[-1] for tally in self.tallies))
            features["repeated_calls"], features["repeated_results"] = calls / count, results / count
            features["stale_arguments"] = max(features["stale_arguments"], calls / count)
            features["stale_result"] = max(features["stale_result"], results / count)
        return stale == count

    def _counts_off(self) -> bool:
        return has_digit(self.thought) is not None and counts_off(self.thought, self.last_thoughts, self.counts)

    def _remember(self, step: Step) -> None:
        features = step.features
        self.stale_steps_before = features["stale_steps"]
        if features["waiting"]:
            self.since.progress = self.since.pause = self.step_index
        # A new failure ends a run of stale steps, but going back to an old one after it is still a repeat.
        elif step.calls and not features["stale_steps"] and (features["errors"] < 1 or features["repeated_calls"]):
            self.since.progress = self.step_index
        self.past += self.open_calls
        del self.past[:-_REMEMBERED_CALLS]
        if self.thought:
            self.last_thoughts = [*self.last_thoughts[-1:], self.thought]
            if counts := counts_in(self.thought):
                self.counts = (self.counts + counts)[-_REMEMBERED_COUNTS:]
        self.stems = (self.open_stems + self.stems)[:_REMEMBERED_WORDS]
        self.thoughts = (self.open_thought + self.thoughts)[: self.length]
        self.open_calls, self.tallies = [], []
        self.open_lines = self.open_requests = 0
        if not self.keeps_all:
            step.features = {name: features[name] for name in _READ_OF_PAST_STEPS}
