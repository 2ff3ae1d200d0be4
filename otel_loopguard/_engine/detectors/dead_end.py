"""Steps that differ from each other but lead nowhere."""

from __future__ import annotations

from dataclasses import dataclass

from ..checks import check_escalation, check_number
from ..decision import Finding, Reason
from ..history import History
from ..steps import Asked, Learnt, Novelty, Outcome, Step, ToolCall
from .protocol import step_numbers, tool_names
from .tool_repeat import is_left_to_tool_repeat

# What a step counts for, by how surely it is futile. With the default of 6, a run stops after 3, 6, 8, 10, 20 or 30.
_CERTAIN, _CLEAR, _LIKELY, _DOUBTFUL, _WEAK, _FAINT = 2.0, 1.0, 0.75, 0.6, 0.3, 0.2
# A stuck agent still reads something new now and then, so that only takes a little off the count.
_KEPT_AFTER_NEWS = 0.85
_SMALL_ACTION = 100
_SHORT_FAILURE = 100
_LONG_REQUEST = 300


@dataclass(frozen=True, slots=True, kw_only=True)
class DeadEnd:
    """Finds a run of steps that bring nothing new, however they vary, and weighs each by how surely it is futile."""

    warn_after: int = 4
    """Clearly futile steps in a row. Doubtful ones count for less, so it takes more of them."""
    stop_after: int = 6
    overlap: float = 0.5
    """The share of its words that a request must reuse to count as a rewording."""

    def __post_init__(self) -> None:
        check_escalation(self, least=2)
        check_number(self, "overlap", above=0, most=1)

    @property
    def steps_needed(self) -> int:
        return round(self.stop_after / _FAINT) + 2

    def __call__(self, history: History, /) -> Finding | None:
        if not history.steps or not history.steps[-1].features["stale_steps"]:
            return None
        streak = history.streak(_does_no_work)
        futile, total = self._futile_steps(streak)
        warn_after, stop_after = history.thresholds(streak, self.warn_after, self.stop_after)
        if total < warn_after or is_left_to_tool_repeat(history, len(futile)):
            return None
        steps, patterns = [step for step, _ in futile], {pattern for _, pattern in futile}
        # A message that names a pattern must be true of every step that it counts.
        pattern = next(iter(patterns)) if len(patterns) == 1 else "nothing_new"
        message, advice = _WORDING[pattern]
        tools = tool_names(steps) or tool_names(streak)
        return Finding(
            reason=Reason.DEAD_END,
            message=message.format(count=len(steps), tools=tools),
            advice=advice.format(count=len(steps), tools=tools),
            evidence={
                "pattern": pattern,
                "tools": tools,
                "steps": len(steps),
                "step_numbers": step_numbers(steps),
                "first_step": steps[0].number,
            },
            may_stop=total >= stop_after and steps[-1] is streak[-1],
        )

    def _futile_steps(self, streak: list[Step]) -> tuple[list[tuple[Step, str]], float]:
        """The futile steps, each with its pattern, and what they count for together."""
        stale = [step for step in streak if step.features["stale_steps"]]
        if not any(step.calls for step in stale):  # talk alone is SemanticOscillation's
            return [], 0
        polled = {call.call_key for step in stale for call in step.calls if call.novelty and call.novelty.is_poll}
        futile: list[tuple[Step, str]] = []
        total = 0.0
        for step in streak:
            if not step.features["stale_steps"]:
                total *= _KEPT_AFTER_NEWS
                if total < _FAINT:
                    futile.clear()
            elif (weighed := self._weigh_step(step, len(polled)))[0]:
                futile.append((step, weighed[1]))
                total += weighed[0]
        return futile, round(total, 2)

    def _weigh_step(self, step: Step, polled_jobs: int) -> tuple[float, str]:
        """A step is as futile as its least futile call."""
        if not step.calls:
            return _CLEAR, "nothing_new"
        calls = [(call, call.novelty) for call in step.calls if call.novelty]
        weights = []
        for call, novelty in [each for each in calls if not each[1].is_note] or calls:
            weight, pattern = self._weigh(call, novelty)
            if novelty.is_poll:
                weight = min(weight, _CLEAR) / max(1, polled_jobs / len(calls))
            weights.append((min(weight, _CLEAR) / 2 if call.outcome is Outcome.TRANSIENT else weight, pattern))
        return min(weights)

    def _weigh(self, call: ToolCall, novelty: Novelty) -> tuple[float, str]:
        if novelty.asked is Asked.SAME:
            return _weigh_repeat(call, novelty), "same_failure" if _is_same_failure(call, novelty) else "nothing_new"
        is_reworded = novelty.asked is Asked.REWORDED and novelty.overlap >= self.overlap
        if novelty.is_note:
            return _WEAK if is_reworded else 0.0, "nothing_new"
        if novelty.learnt is Learnt.OLD:
            return _CLEAR if is_reworded and novelty.overlap == 1 else _DOUBTFUL, "nothing_new"
        surely = _CLEAR if novelty.learnt is Learnt.SAME or (is_reworded and novelty.overlap == 1) else _DOUBTFUL
        if call.outcome is Outcome.NOTHING:
            return (surely, "reworded_search") if is_reworded else _weigh_miss(call, novelty)
        if call.outcome is not Outcome.OK:
            return min(surely, _weigh_failure(call, novelty)), "same_failure"
        if not novelty.is_answer:
            return _FAINT, "nothing_new"
        if is_reworded:
            return surely, "same_answer"
        # A few words may be the right answer for each item of a list that only the prompt holds.
        if call._traits.is_bare:
            return 0.0 if novelty.asked is Asked.NEXT_ITEM else _WEAK, "same_answer"
        return _DOUBTFUL, "same_answer"


def _weigh_miss(call: ToolCall, novelty: Novelty) -> tuple[float, str]:
    """For a request about something else that has found nothing either."""
    # A bare "404 Not Found" reads the same for every missing thing, so twice is not one failure twice.
    if novelty.is_verbatim and call._traits.names_an_argument:
        return _DOUBTFUL, "same_failure"
    if call._traits.names_a_page:
        return _DOUBTFUL, "found_nothing"
    return _WEAK if call.is_error or novelty.asked is not Asked.NEXT_ITEM else 0.0, "found_nothing"


def _weigh_failure(call: ToolCall, novelty: Novelty) -> float:
    """For another request that has failed as an earlier one did."""
    if novelty.asked is Asked.LISTED_ITEM:
        return _WEAK if call._traits.result_length <= _SHORT_FAILURE else _DOUBTFUL
    is_real_attempt = call._traits.arguments_length > _LONG_REQUEST and novelty.overlap < 1
    return _DOUBTFUL if is_real_attempt else _CLEAR


def _does_no_work(step: Step) -> bool:
    if step.features["waiting"] or step.features["changes"]:
        return False
    if step.features["repeated_calls"] and not step.features["stale_steps"]:  # what it watches has moved
        return False
    return all(call.novelty for call in step.calls) if step.calls else bool(step.features["stale_steps"])


def _weigh_repeat(call: ToolCall, novelty: Novelty) -> float:
    if novelty.learnt is not Learnt.SAME:
        return {Learnt.VARIED: _LIKELY, Learnt.OLD: _FAINT}.get(novelty.learnt, 0.0)
    if call.outcome is not Outcome.OK:
        return _CERTAIN if novelty.repeats and novelty.times > 1 else _CLEAR
    if novelty.repeats:
        return _CERTAIN if novelty.repeats > 1 else _CLEAR
    # After a compaction it is right to read each thing once more, and one click may serve many pages.
    is_small_action = not novelty.is_answer and call._traits.arguments_length < _SMALL_ACTION
    if not novelty.times or is_small_action:
        return _FAINT
    return _CLEAR if novelty.times > 1 else _DOUBTFUL


def _is_same_failure(call: ToolCall, novelty: Novelty) -> bool:
    return novelty.learnt is Learnt.SAME and (call.is_error or call.outcome is Outcome.FAILED)


_WORDING = {
    "same_failure": (
        "{count} steps ({tools}) each failed as an earlier one had.",
        "Your last {count} tries with {tools} failed with errors that you had already seen, so what you vary is "
        "not the cause. Read the error and deal with what it names, or report that you are blocked.",
    ),
    "reworded_search": (
        "{count} rewordings of one search ({tools}) found nothing.",
        "You have reworded the same search {count} times and found nothing. It is probably not there. Look "
        "somewhere else, or say that you could not find it.",
    ),
    "found_nothing": (
        "{count} different requests ({tools}) found nothing.",
        "Your last {count} requests with {tools} all found nothing. Stop guessing: list what is there, or say "
        "that you could not find it.",
    ),
    "same_answer": (
        "{count} different requests ({tools}) got an answer that had come before.",
        "Your last {count} requests with {tools} got the same answer, whatever you asked. Read that answer and act "
        "on it, use another tool, or report that you are blocked.",
    ),
    "nothing_new": (
        "{count} steps ({tools}) brought nothing new.",
        "Your last {count} steps taught you nothing new. Sum up what you know, then do something that you have "
        "not tried, or give your answer.",
    ),
}
