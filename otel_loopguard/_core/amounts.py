"""The four things that a loop spends, and arithmetic on them."""

from __future__ import annotations

from typing import Annotated

from msgspec import Meta, Struct

from .steps import Usage

# The bounds keep NaN and infinity in a damaged journal out of its sums.
_Dollars = Annotated[float, Meta(ge=-1e100, le=1e100)]


class Amounts(Struct, frozen=True, omit_defaults=True, rename="camel", gc=False):
    iterations: int = 0
    steps: int = 0
    tokens: int = 0
    cost_usd: _Dollars | None = None
    """None is a cost that is not known, which is not the same as nothing."""
    estimated_tokens: int = 0
    """The part of the tokens that is an estimate; likewise of the cost."""
    estimated_cost_usd: _Dollars = 0.0

    @classmethod
    def of(cls, usage: Usage | None, steps: int) -> Amounts:
        used = (usage.tokens, usage.cost_usd, usage.estimated_tokens, usage.estimated_cost_usd) if usage else ()
        return cls(0, steps, *used)

    def __add__(self, other: Amounts) -> Amounts:
        return Amounts(
            self.iterations + other.iterations,
            self.steps + other.steps,
            self.tokens + other.tokens,
            self.cost_usd if other.cost_usd is None else (self.cost_usd or 0.0) + other.cost_usd,
            self.estimated_tokens + other.estimated_tokens,
            self.estimated_cost_usd + other.estimated_cost_usd,
        )

    def __sub__(self, other: Amounts) -> Amounts:
        """What this has beyond the other. No amount goes below 0."""
        return Amounts(
            max(0, self.iterations - other.iterations),
            max(0, self.steps - other.steps),
            max(0, self.tokens - other.tokens),
            self.cost_usd and max(0.0, self.cost_usd - (other.cost_usd or 0.0)),
            max(0, self.estimated_tokens - other.estimated_tokens),
            max(0.0, self.estimated_cost_usd - other.estimated_cost_usd),
        )

    def or_more(self, other: Amounts) -> Amounts:
        """The larger of each amount."""
        return self + (other - self)


NOTHING = Amounts()


class Tally(Struct, frozen=True, gc=False):
    """A loop's figures at one moment, as the journal records them."""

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
    """What its would-be stop saves. No other loop claims that, so it can be added up over loops."""
