"""A loop's figures as the journal records them."""

from __future__ import annotations

from msgspec import Struct

from ..amounts import NOTHING, Amounts
from ..decision import Action, Decision, Reason
from ..state import LoopState
from ..steps import Usage


class Tally(Struct, frozen=True, gc=False):
    """A loop's figures at one moment."""

    count_id: int
    """When the count began. It changes with a reset, and is the same in all processes that share the loop."""
    step: int
    """How many steps of its own the loop has begun."""
    totals: Amounts
    inner: Amounts
    """The part of the totals that the loops inside it used."""
    after_stop: Amounts = NOTHING
    """The part that came after a would-be stop."""
    saved: Amounts = NOTHING
    """The part of `after_stop` that no other loop claims, so that it can be added up over loops."""


class Breakdown(Struct, omit_defaults=True):
    """Keeps the parts of a loop's totals that a `Tally` gives."""

    inner: Amounts = NOTHING
    at_stop: Amounts | None = None
    """The totals at its first would-be stop, with the call that caused it, which an enforced run pays for too."""
    saved_elsewhere: Amounts = NOTHING

    def add(self, usage: Usage | None, steps: int, *, is_inner: bool, is_saved: bool) -> None:
        """`is_saved` means that the would-be stop of another loop has claimed it."""
        if not (is_inner or is_saved) or not (usage or steps):
            return
        used = (usage.tokens, usage.cost_usd, usage.estimated_tokens, usage.estimated_cost_usd) if usage else ()
        amounts = Amounts(0, steps, *used)
        if is_inner:
            self.inner += amounts
        if is_saved and self.at_stop is not None:
            self.saved_elsewhere += amounts

    def note(self, decision: Decision, state: LoopState) -> None:
        is_would_be_stop = decision.action is Action.STOP and not decision.enforced
        if is_would_be_stop and decision.reason != Reason.TARGET_MET and self.at_stop is None:
            self.at_stop = _totals(state)

    def tally(self, state: LoopState, step: int) -> Tally:
        totals = _totals(state)
        if self.at_stop is None:
            return Tally(state.started_ns, step, totals, self.inner)
        after_stop = totals - self.at_stop
        return Tally(state.started_ns, step, totals, self.inner, after_stop, after_stop - self.saved_elsewhere)


def _totals(state: LoopState) -> Amounts:
    tokens, estimates = state.input_tokens + state.output_tokens, (state.estimated_tokens, state.estimated_cost_usd)
    return Amounts(state.iterations, state.steps, tokens, state.cost_usd, *estimates)
