"""Steps that differ from each other but lead nowhere."""

from dataclasses import dataclass

from ..checks import check_escalation, check_number
from ..decision import Finding, Reason
from ..history import Grade, History, StepRecord
from .protocol import step_numbers, tool_names
from .tool_repeat import is_left_to_tool_repeat

_CIRCLING_WEIGHT = 2.5


@dataclass(frozen=True, slots=True, kw_only=True)
class DeadEnd:
    """Warns early of steps that bring little that is new, and stops late for futile ones."""

    warn_after: int = 4
    """The count of futile steps. It also warns when 3 in 4 of twice as many steps look stale."""
    stop_after: int = 20
    """Two fifths are enough if they come in a row, and end in a call that has had one result three times."""
    overlap: float = 0.5
    """The share of a step's request and result that must have been seen before for it to look stale."""

    def __post_init__(self) -> None:
        check_escalation(self, least=2)
        check_number(self, "overlap", above=0, most=1)

    def __call__(self, history: History, /) -> Finding | None:
        # News clears the warning, unless the stop was due, which takes a warning at the step before.
        if len(history._steps) < 2 or not (
            history._steps[-1].grade or history._steps[-2].futile_count >= self.stop_after
        ):
            return None
        latest, recent = history._steps[-1], history._steps[-2 * self.warn_after :]
        steps, count = list(filter(self._looks_stale, recent)), int(latest.futile_count)
        warn_after, stop_after = history._thresholds(steps, self.warn_after, self.stop_after)
        if count >= warn_after:
            steps = [step for step in history._steps if step.grade is Grade.FUTILE][-count:]
        elif len(steps) >= 1.5 * warn_after:
            count = len(steps)
        else:
            return None
        # Talk alone is SemanticOscillation's.
        if not (tools := tool_names(steps)) or is_left_to_tool_repeat(history, count):
            return None
        pattern = "same_failure" if all(step.has_failed for step in steps) else "nothing_new"
        message, advice = _WORDING[pattern]
        return Finding(
            reason=Reason.DEAD_END,
            message=message.format(count=count, tools=tools),
            advice=advice.format(count=count, tools=tools),
            evidence={
                "pattern": pattern,
                "tools": tools,
                "steps": count,
                "step_numbers": step_numbers(steps),
                "first_step": steps[0].number,
            },
            may_stop=_weight(history) >= stop_after and latest.grade is Grade.FUTILE,
            is_doubtful=True,
        )

    def _counts(self, history: History) -> dict[str, float]:
        return {"stop_after": _weight(history)}

    def _looks_stale(self, step: StepRecord) -> bool:
        return step.grade >= Grade.STALE or (step.grade is Grade.ALIKE and step.staleness >= self.overlap)


def _weight(history: History) -> float:
    """The futile count, or more for an unbroken circle. A tool's own thresholds are in plain steps."""
    latest = history._steps[-1]
    if not latest.is_circling or history._own_thresholds(latest.tools):
        return latest.futile_count
    unbroken = len(history._streak(lambda step: step.grade >= Grade.STALE))
    return max(latest.futile_count, _CIRCLING_WEIGHT * min(unbroken, latest.futile_count))


_WORDING = {
    "same_failure": (
        "{count} steps ({tools}) each failed as an earlier one had.",
        "Your last {count} tries with {tools} failed with errors that you had already seen, so what you vary is "
        "not the cause. Read the error and deal with what it names, or report that you are blocked.",
    ),
    "nothing_new": (
        "{count} steps ({tools}) brought nothing new.",
        "Your last {count} steps with {tools} taught you nothing new. If you are working through a list, go on. "
        "Otherwise sum up what you know, then do something that you have not tried, or give your answer.",
    ),
}
