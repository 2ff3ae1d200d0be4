"""Quotas' balances in this process's memory."""

import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, NamedTuple, TypeVar

from .._core.loops.events import ReportProblem
from .._core.loops.identity import Account
from .._core.quota import Balance, Use, Window
from .._system.locks import Serialiser

MAX_KEYS = 1_000_000
QUOTAS_ARE_LOCAL = (
    "Quotas are counted in this process alone, and start again when it exits. To share and keep them, set "
    "LOOPGUARD_REDIS_URL."
)
_TOO_MANY_KEYS = (
    f"Quotas have more than {MAX_KEYS:,} keys, so the least recently used start again from nothing. Count by an "
    "attribute with fewer values, or use Redis."
)


class QuotaKey(NamedTuple):
    label: str
    key: str
    window: Window


@dataclass(slots=True)
class Counter:
    account: Account
    balance: Balance = field(default_factory=Balance)


_Counter = TypeVar("_Counter", bound=Counter)


class Counters(Generic[_Counter]):
    """What a `QuotaLedger` reads: a counter for each quota, key and window, from the least recently used."""

    def __init__(self, kind: type[_Counter], report_problem: ReportProblem) -> None:
        self._kind, self._report, self._changes = kind, report_problem, Serialiser()
        self._counters: OrderedDict[QuotaKey, _Counter] = OrderedDict()
        self._windows: dict[tuple[str, str | None], Window] = {}
        """By a quota's label and length. A window runs to its end, though the time zone changes meanwhile."""

    def balance(self, account: Account, now_ns: int) -> Balance:
        counter = self._counters.get(self._key(account, now_ns))
        return counter.balance if counter else Balance()

    def balances(self, now_ns: int) -> Iterator[tuple[Account, Balance]]:
        for key, counter in list(self._counters.items()):
            if key == self._key(counter.account, now_ns):
                yield counter.account, counter.balance

    def _key(self, account: Account, time_ns: int) -> QuotaKey:
        quota = account.quota
        return QuotaKey(quota.label, account.key, self._known_window(account, time_ns) or quota._window(time_ns))

    def _known_window(self, account: Account, time_ns: int) -> Window | None:
        window = self._windows.get((account.quota.label, account.quota.window))
        return window if window and window.covers(time_ns) else None

    def _use_counter(self, key: QuotaKey, account: Account) -> _Counter:
        counter = self._counters.get(key) or self._counters.setdefault(key, self._kind(account))
        counter.account = account
        self._counters.move_to_end(key)
        return counter


class MemoryQuotas(Counters[Counter]):
    """A `QuotaLedger`."""

    def __init__(self, report_problem: ReportProblem) -> None:
        super().__init__(Counter, report_problem)

    def charge(self, account: Account, time_ns: int, use: Use, then: Callable[[Balance], None]) -> None:
        self._changes.run(partial(self._add, account, time_ns, Balance(used=use)), then)

    def grant(self, account: Account, now_ns: int, extra: Use) -> None:
        self._changes.run(partial(self._add, account, now_ns, Balance(granted=extra)))

    def _add(self, account: Account, time_ns: int, added: Balance) -> Balance:
        counter = self._use_counter(key := self._key(account, time_ns), account)
        counter.balance, self._windows[key.label, account.quota.window] = counter.balance.plus(added), key.window
        oldest = next(iter(self._counters))
        # A recording's time is in the past, and a span from a machine with a wrong clock may be in the future.
        if oldest.window.has_ended(min(time_ns, time.time_ns())):
            del self._counters[oldest]
        elif len(self._counters) > MAX_KEYS:
            del self._counters[oldest]
            self._report("quotas", _TOO_MANY_KEYS)
        return counter.balance
