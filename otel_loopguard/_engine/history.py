"""The recent past of one loop, which detectors read."""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from .masking import mask_volatile
from .steps import Outcome, Round, Step, ToolCall
from .text import NUMBER_BITS, canonical_arguments, excerpt, stable_key, term_set, what_is_asked, words
from .tool_policy import ToolPolicy

MAX_CYCLE_STEPS = 5
_NO_MATCHES = [0] * MAX_CYCLE_STEPS
_REMEMBERED_CALLS = 48
_KEY = struct.Struct("<q")
_CALL_KEYS = struct.Struct("<2q")
_SHORTEST_LIST = 20
_WORK_LIST_LENGTH = 1500


@dataclass(frozen=True, slots=True)
class Cycle:
    """The last `length` steps have now happened `rounds` times in a row."""

    length: int
    rounds: int


class _Keys(bytearray):
    """The latest 64-bit keys. A set would take ten times the memory, and an array is slow to search."""

    __slots__ = ()

    def add(self, *keys: int) -> None:
        self += _CALL_KEYS.pack(*keys)
        del self[: -_REMEMBERED_CALLS * _CALL_KEYS.size]

    def has(self, key: int | None) -> bool:
        return key is not None and self.find(_KEY.pack(key)) >= 0

    def times(self, key: int | None) -> int:
        return 0 if key is None else self.count(_KEY.pack(key))


class History:
    """The latest steps and rounds of the current turn, oldest first. Read it; do not change it."""

    __slots__ = (
        "_last_failure",
        "_length",
        "_matches",
        "_matches_before",
        "_seen",
        "_tools",
        "_wait_seconds",
        "_watches_repeats",
        "_work_list",
        "rounds",
        "steps",
    )

    def __init__(
        self,
        *,
        length: int,
        watches_repeats: bool,
        wait_seconds: float,
        tools: Mapping[str, ToolPolicy],
    ) -> None:
        self.steps: list[Step] = []
        self.rounds: list[Round] = []
        self._length, self._watches_repeats = length, watches_repeats
        self._wait_seconds, self._tools = wait_seconds, tools
        self._seen = _Keys()
        self._work_list = ""
        """The last good result, which may list the things that the agent is working through."""
        self._last_failure: int | None = None
        """Set while calls fail. The gist of the last one."""
        # For each cycle length, how many steps in a row have equalled the step that long before.
        self._matches = self._matches_before = _NO_MATCHES

    def _begin_step(self, step: Step) -> None:
        steps = self.steps
        if steps:
            self._retire(steps[-1])
        steps.append(step)
        if len(steps) > self._length:
            del steps[0]
        self._matches_before, self._matches = self._matches, _NO_MATCHES

    def _add_call(self, call: ToolCall) -> None:
        step = self.steps[-1]
        self._compare(call)
        step.calls += (call,)
        keys = frozenset([each._key for each in step.calls] if len(step.calls) > 1 else (call._key,))
        was_stale = step._is_stale
        if None in keys or step.waited_seconds >= self._wait_seconds:
            step._key, step._is_stale = None, False
        else:
            step._key = hash(keys)
            step._is_stale = self._seen.has(call._key) and (was_stale or len(step.calls) == 1)
        self._matches = _NO_MATCHES
        if step._is_stale:
            step._times_before = self._seen.times(call._key)
            earlier = self.steps[-2 : -2 - MAX_CYCLE_STEPS : -1]
            before = self._matches_before
            self._matches = [before[back] + 1 if each._key == step._key else 0 for back, each in enumerate(earlier)]
            self._matches += _NO_MATCHES[len(earlier) :]
        if (
            call.result
            and call._outcome is Outcome.OK
            and not call._has_old_result
            and len(call.result) > _SHORTEST_LIST
        ):
            self._work_list = call.result[:_WORK_LIST_LENGTH]

    def _add_round(self, round_: Round) -> None:
        if round_.finding:
            round_._terms = term_set(words(round_.finding))
            round_.finding = excerpt(round_.finding)
        self.rounds.append(round_)
        if len(self.rounds) > self._length:
            del self.rounds[0]

    def _retire(self, step: Step) -> None:
        for call in step.calls:
            if call._key is not None:
                self._seen.add(call._key, call.result_key or 0)

    def _compare(self, call: ToolCall) -> None:
        if call._key is None:
            return
        arguments, listed = canonical_arguments(call.arguments or ""), set(words(self._work_list))
        if call._outcome is Outcome.OK:
            self._last_failure = None
            call._has_old_result = call._is_answer and self._seen.has(call.result_key)
        elif call._shows_one_failure:
            gist = call.result_key
            if call._outcome is not Outcome.NOTHING and call.name not in self._tools and len(call.result or "") <= 400:
                quoted = set(words(arguments)) - listed
                said = words(mask_volatile(call.result or "", failed_again=False))
                gist = stable_key(" ".join(word for word in said if word not in quoted))
            call._has_old_result = self._seen.has(call.result_key) or gist == self._last_failure
            self._last_failure = gist
        if call._outcome is Outcome.NOTHING or (call._has_old_result and call._outcome is Outcome.OK):
            text, call._is_phrase = what_is_asked(arguments)
            asked = words(text)
            call._terms = term_set(asked)
            call._item_terms = term_set([word for word in asked if word in listed]) | (call._terms & NUMBER_BITS)

    def _thought_terms(self, step: Step) -> int:
        # Worked out on demand, because a step that learnt something never needs them.
        if not step._thought_terms and step.thought:
            step._thought_terms = term_set(words(step.thought))
        return step._thought_terms

    def _streak(self, belongs: Callable[[Step], bool]) -> list[Step]:
        """The unbroken run of such steps that ends with the newest."""
        start = len(self.steps)
        while start and belongs(self.steps[start - 1]):
            start -= 1
        return self.steps[start:]

    def _is_idle(self, step: Step) -> bool:
        """Whether the step only talked, or only repeated calls."""
        if step.calls:
            return step._is_stale
        return step._is_settled and step.waited_seconds < self._wait_seconds

    def _cycle(self) -> Cycle | None:
        """The shortest cycle that explains the longest run of repeated steps."""
        best, longest = None, 0
        for length, matches in enumerate(self._matches, 1):
            if matches >= length and matches + length > longest:
                best, longest = Cycle(length, 1 + matches // length), matches + length
        return best

    def _is_left_to_tool_repeat(self, steps: int) -> bool:
        """Whether the last `steps` steps are one exact cycle, for which ToolRepeat's thresholds decide."""
        return self._watches_repeats and any(
            matches >= max(1, steps - length) for length, matches in enumerate(self._matches, 1)
        )

    def _thresholds(self, steps: list[Step], warn_after: int, stop_after: int) -> tuple[int, int]:
        """The most patient thresholds that a tool in `steps` has of its own, else the ones given."""
        if not self._tools:
            return warn_after, stop_after
        policies = (self._tools.get(call.name) for step in steps for call in step.calls)
        own = [(p.warn_after, p.stop_after) for p in policies if p and p.warn_after and p.stop_after]
        return max(own, default=(warn_after, stop_after))
