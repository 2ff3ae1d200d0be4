"""When the judge is asked about a turn, and what follows from its opinion. Times are a `Detection`'s moments."""

from dataclasses import replace
from typing import NamedTuple, TypeVar

from msgspec import Struct

from ..decision import Decision, Finding, Reason
from ..history import StepRecord
from .settings import Judge

STUCK_FROM, NOT_STUCK_BELOW = 0.7, 0.5
_FIRST_STEP = 6
_GAPS = (5, 7, 14, 28, 40)
"""The steps to the next question, after each one that did not end in a warning."""
_STEPS_TO_RECOVER = 3
_STEPS_FOR_AN_ANSWER = 8
_NEWEST_WEIGHT = 0.25
_LITTLE_IS_NEW = 0.85
_NEWS_BELOW, _OLD_FROM = 0.5, 0.7
"""Of one step's staleness."""

_Verdict = TypeVar("_Verdict", Finding, Decision)


class Opinion(NamedTuple):
    stuck: float
    """How likely that is, from 0 to 1."""
    reason: str
    advice: str

    def added_to(self, verdict: _Verdict, advice_prefix: str = "") -> _Verdict:
        advice = advice_prefix + self.advice if self.advice else verdict.advice
        return replace(verdict, message=f"{verdict.message} {self.reason}".strip(), advice=advice)


class Review(Struct, omit_defaults=True):
    """`finding` and `is_final` are as a `Detection` has them."""

    finding: Finding | None = None
    is_final: bool = False
    question: int | None = None
    """The number, in its loop, of the question that awaits its answer."""
    moment: int = 0
    step: int = 0
    staleness: float = 0.0
    """A mean that favours the newest steps."""
    steps_with_news: int = 0
    """In a row."""
    asked_at: int = 0
    due_at: int = _FIRST_STEP
    gaps: int = 0
    doubted_at: int = 0
    cleared_until: int = 0
    steps_put_off: int = 0

    @property
    def is_due(self) -> bool:
        """Whether to ask about the newest step."""
        is_doubtful = self.staleness >= _LITTLE_IS_NEW or self.doubted_at >= self.moment
        return is_doubtful and self.moment >= self.due_at and not self.steps_with_news

    def excuses(self, finding: Finding, moment: int, judge: Judge | None) -> bool:
        """Whether a detector's finding gives way to the judge's "not stuck"."""
        if judge is None or not finding.is_doubtful:
            return False
        self.steps_put_off += finding.may_stop and moment != self.doubted_at
        self.doubted_at = moment
        return moment <= self.cleared_until and self.steps_put_off <= judge.put_off_steps

    def add_step(self, step: StepRecord, moment: int) -> None:
        if moment == self.moment:
            return
        self.moment, self.step = moment, step.number
        staleness = 1.0 if step.grade or step.staleness >= _OLD_FROM else step.staleness
        self.staleness += _NEWEST_WEIGHT * (staleness - self.staleness)
        self.steps_with_news = self.steps_with_news + 1 if staleness < _NEWS_BELOW else 0
        if self.steps_with_news >= _STEPS_TO_RECOVER and not self.is_final:
            self.finding = None

    def ask(self, number: int) -> None:
        self.question, self.asked_at = number, self.moment
        self.due_at = self.moment + _GAPS[-1]  # in case the process that asks is lost

    def take(self, opinion: Opinion | None, judge: Judge) -> None:
        """None is for a question that got no opinion."""
        self.question, steps_since = None, self.moment - self.asked_at
        has_moved_on = steps_since and self.steps_with_news >= min(steps_since, _STEPS_TO_RECOVER)
        if opinion is not None and opinion.stuck >= STUCK_FROM and not has_moved_on:
            self.is_final, self.due_at = self.finding is not None, self.moment + _STEPS_TO_RECOVER
            self.finding = opinion.added_to(self._finding(opinion)) if judge.record_words else self._finding(opinion)
            return
        self.finding, self.due_at = None, self.moment + _GAPS[self.gaps]
        self.gaps = min(self.gaps + 1, len(_GAPS) - 1)
        is_cleared = opinion is not None and opinion.stuck < NOT_STUCK_BELOW and not has_moved_on
        self.cleared_until = self.due_at + _STEPS_FOR_AN_ANSWER if is_cleared else 0

    def _finding(self, opinion: Opinion) -> Finding:
        return Finding(
            reason=Reason.JUDGED_STUCK,
            message=f"The judge found the agent {'still ' if self.is_final else ''}stuck.",
            advice="Your last steps have led nowhere. Try another way, or say what is done and what blocks you.",
            evidence={"stuck": opinion.stuck, "step_numbers": f"{max(1, self.step - _FIRST_STEP + 1)}-{self.step}"},
        )
