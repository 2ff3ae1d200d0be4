"""Totals from lines without a `countId`: those of releases before 0.3, and of other programs.

Such a loop's iterations, its steps with its inner loops, and its verdicts each give some of the same usage. Each can
miss a part, so the largest is taken.
"""

from msgspec import Struct

from .._core.amounts import NOTHING, Amounts
from .format import Record

_ONE_STEP = Amounts(steps=1)


class GuessedTotals(Struct, omit_defaults=True):
    by_iterations: Amounts = NOTHING
    by_steps: Amounts = NOTHING
    by_verdicts: Amounts = NOTHING
    at_stop: Amounts | None = None
    """At the first would-be stop."""
    stopped_by: str | None = None
    steps_since_stop: int = 0
    after_stop_by_steps: Amounts = NOTHING
    after_stop_by_verdicts: Amounts = NOTHING

    @property
    def after_stop(self) -> Amounts:
        return self.after_stop_by_verdicts.or_more(self.after_stop_by_steps)

    def add(self, record: Record, *, is_first_stop: bool) -> None:
        if record.event == "iteration":
            self.by_iterations += record.usage
        elif record.event == "step":
            self.by_steps += record.usage
            self.steps_since_stop += self.at_stop is not None
            if self.steps_since_stop > 1:  # the step that caused the stop is written after it
                self.after_stop_by_steps += record.usage + _ONE_STEP
        else:
            self.by_verdicts = self.by_verdicts.or_more(record.totals)
            if is_first_stop and not record.enforced:
                self.at_stop, self.stopped_by = record.totals, record.process
            elif self.at_stop is not None and self.stopped_by == record.process:
                self.after_stop_by_verdicts = self.after_stop_by_verdicts.or_more(record.totals - self.at_stop)

    def usage(self, inner: Amounts) -> Amounts:
        return self.by_verdicts.or_more(self.by_iterations).or_more(self.by_steps + inner)
