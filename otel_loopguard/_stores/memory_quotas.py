"""Quotas' balances in this process's memory."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from .._core.loops.events import ReportProblem
from .._core.loops.identity import Account
from .._core.quota import Balance, Quota, Use, Window
from .._system.locks import Serialiser

MAX_KEYS = 1_000_000
QUOTAS_ARE_LOCAL = (
    "Quotas are counted in this process alone, and start again when it exits. To share and keep them, set "
    "LOOPGUARD_REDIS_URL."
)
_NOTHING = Use()


class _Entry(NamedTuple):
    quota: Quota
    window: Window
    balance: Balance


class MemoryQuotas:
    """A `QuotaLedger`. It keeps each key's latest window."""

    def __init__(self, report_problem: ReportProblem) -> None:
        self._report_problem = report_problem
        self._entries: OrderedDict[tuple[str, str, str | None], _Entry] = OrderedDict()
        self._changes = Serialiser()

    def balance(self, account: Account, now_ns: int) -> Balance:
        entry = self._entries.get(account.balance_key)
        return entry.balance if entry and _lasts(entry, now_ns) else Balance()

    def charge(self, account: Account, time_ns: int, use: Use, then: Callable[[Balance], None]) -> None:
        def report(result: tuple[Balance | None, bool]) -> None:
            balance, has_evicted = result
            if has_evicted:
                self._report_problem(
                    "quotas",
                    f"Quotas have more than {MAX_KEYS:,} keys, so the least recently used start again from "
                    "nothing. Count by an attribute with fewer values, or use Redis.",
                )
            if balance is not None:
                then(balance)

        self._changes.run(partial(self._add, account, time_ns, use, _NOTHING), report)

    def grant(self, account: Account, now_ns: int, extra: Use) -> None:
        self._changes.run(partial(self._add, account, now_ns, _NOTHING, extra))

    def balances(self, now_ns: int) -> Iterator[tuple[Account, Balance]]:
        for (_, key, _), entry in list(self._entries.items()):
            if _lasts(entry, now_ns):
                yield Account(entry.quota, key), entry.balance

    def _add(self, account: Account, time_ns: int, used: Use, granted: Use) -> tuple[Balance | None, bool]:
        """The new balance, or None for a window that is over; and whether a live key had to make room."""
        key, window = account.balance_key, account.quota._window(time_ns)
        if (entry := self._entries.get(key)) is not None and _lasts(entry, time_ns):
            if time_ns < entry.window.start * 1_000_000_000:
                return None, False
            # A window runs to its end, though the time zone has changed since it began.
            window = entry.window
        before = entry.balance if entry is not None and entry.window == window else Balance()
        balance = Balance(before.used.plus(used), before.granted.plus(granted) if any(granted) else before.granted)
        self._entries[key] = _Entry(account.quota, window, balance)
        self._entries.move_to_end(key)
        oldest_key, oldest = next(iter(self._entries.items()))
        is_live, is_full = _lasts(oldest, time_ns), len(self._entries) > MAX_KEYS
        if is_full or not is_live:
            del self._entries[oldest_key]
        return balance, is_full and is_live


def _lasts(entry: _Entry, now_ns: int) -> bool:
    return entry.window.end is None or now_ns < entry.window.end * 1_000_000_000
