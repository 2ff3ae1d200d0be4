"""Charges each call to its quotas once, however often it is played, and also when its user is named only later."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from ..._engine.policy import Policy
from ..._engine.quota import Use
from ..._engine.steps import Usage
from ..._loops.events import Event, Publish, UsageAdded
from ..._loops.facts import Fact, QuotaChecked
from ..._loops.identity import Account
from ..._loops.quotas import QuotaLedger
from ..._recordings.player import Player
from ..._sources.tracker import Tracker

_NOTHING = Use()


class CountingPlayer(Player):
    """Its sums are part of a checkpoint, so they go back with it."""

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self.used: dict[Account, Use] = {}

    @contextmanager
    def reading(self, quotas: QuotaLedger | None) -> Iterator[Tracker]:
        """The ledger is lent for a moment, so that no checkpoint copies it."""
        self.tracker.quotas = quotas
        try:
            yield self.tracker
        finally:
            self.tracker.quotas = None

    def keep(self, events: Sequence[Event]) -> None:
        super().keep(events)
        for event in events:
            if isinstance(event, UsageAdded) and event.accounts:
                self.used |= {each: self.used.get(each, _NOTHING).plus(event.use) for each in event.accounts}


class Charges:
    """What one group has been charged. Nothing is given back, as each call was made for someone."""

    def __init__(self) -> None:
        self._charged: dict[Account, Use] = {}
        self._due: list[UsageAdded] = []
        self.verdicts: deque[QuotaChecked] = deque()
        """What the quotas say of the charges. Redis's thread adds to it, without the group's lock."""

    def count(self, events: Sequence[Event], player: CountingPlayer) -> None:
        """Call it with the events that have just been played."""
        latest = {account: event for event in events if isinstance(event, UsageAdded) for account in event.accounts}
        for account, event in latest.items():
            used, charged = player.used[account], self._charged.get(account, _NOTHING)
            more = Use(*(max(0, now - before) for now, before in zip(used, charged, strict=True)))  # type: ignore[arg-type]
            if more.steps or more.tokens or round(more.cost_usd, 10):
                self._charged[account] = charged.plus(more)
                usage = Usage(more.tokens, cost_usd=more.cost_usd)
                self._due.append(replace(event, usage=usage, steps=more.steps, accounts=(account,)))

    def take_due(self) -> list[UsageAdded]:
        due, self._due = self._due, []
        return due

    def apply(self, facts: Sequence[Fact], publish: Publish) -> None:
        """In place of a store, for `charge_quotas`."""
        self.verdicts += [fact for fact in facts if isinstance(fact, QuotaChecked)]

    def absorb(self, other: Charges) -> None:
        for account, charged in other._charged.items():
            self._charged[account] = self._charged.get(account, _NOTHING).plus(charged)
