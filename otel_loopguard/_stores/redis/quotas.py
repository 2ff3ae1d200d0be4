"""Quotas' balances in Redis: one hash for each quota, key and window."""

from __future__ import annotations

import itertools
import json
import secrets
from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import asdict, dataclass, field, fields
from time import monotonic, time_ns
from typing import Any, NamedTuple
from urllib.parse import quote

from ..._core.loops.events import ReportProblem
from ..._core.loops.identity import Account
from ..._core.quota import Balance, Quota, Use, Window
from ..memory_quotas import MAX_KEYS, Counter, Counters, QuotaKey
from .connection import Call
from .scripts import CHARGE, READ_EVICTION_POLICY, SHARE_WINDOW
from .syncer import CALLS_IN_A_TRIP, Exchange, Syncer, Work

MAX_CACHED_KEYS = 100_000
_MAX_WAITING = 1_000
_SECONDS_KEPT_AFTER_WINDOW = 3600
_SECONDS_BETWEEN_CHECKS = 5.0
_UNUSABLE_KEY = (
    "In Redis, a key holds something that is not a quota's count, so that quota is counted in this process alone. "
    "Choose another LOOPGUARD_REDIS_PREFIX."
)
_MAY_BE_EVICTED = (
    "Redis has maxmemory-policy {}, so when it is full it can drop a quota's count, which then starts again from "
    "nothing. Use a server with noeviction."
)


@dataclass(slots=True, eq=False)
class _Batch:
    """Charges that are sent together. Once it has a number it does not change, so a second sending counts once."""

    number: int = 0
    added: Balance = field(default_factory=Balance)


class _Waiting(NamedTuple):
    """A charge that has yet to be judged."""

    then: Callable[[Balance], None]
    batch: _Batch
    added: Balance
    """What its batch had added up to, with it."""
    local_balance: Balance


@dataclass(slots=True)
class _Counter(Counter):
    created_at: bytes = b""
    confirmed: Balance = field(default_factory=Balance)
    batches: list[_Batch] = field(default_factory=list)


class RedisQuotas(Counters[_Counter], Work):
    """A `QuotaLedger`. A balance is as it was last read, plus what this process has charged since."""

    def __init__(self, syncer: Syncer, report_problem: ReportProblem) -> None:
        super().__init__(_Counter, report_problem)
        self._syncer, self._numbers = syncer, itertools.count(1)
        self._checked_at, self._knows_eviction_policy = -_SECONDS_BETWEEN_CHECKS, False
        self._writer = secrets.token_hex(8)
        self.unsent: dict[QuotaKey, None] = {}
        self._waiting: list[_Waiting] = []

    def charge(self, account: Account, time_ns: int, use: Use, then: Callable[[Balance], None]) -> None:
        """`then` waits for the server's count, so that of all processes just one sees a limit crossed."""

        def add() -> None:
            counter = self._add(self._key(account, time_ns), account, Balance(used=use))
            batch = counter.batches[-1]
            self._waiting.append(_Waiting(then, batch, batch.added, counter.balance))

        self._changes.run(add, self._send_soon)

    def grant(self, account: Account, now_ns: int, extra: Use) -> None:
        key = self._key(account, now_ns)
        self._changes.run(lambda: self._add(key, account, Balance(granted=extra)), self._send_soon)

    def exchanges(self, asked: Collection[Hashable]) -> Iterator[Exchange]:
        accounts = {self._key(each, time_ns()): each for each in asked if isinstance(each, Account)}
        if not (accounts or self.unsent):
            return
        with self._changes:  # after an outage a million may be unsent, which no question must wait for
            keys = [*asked, *itertools.islice(self.unsent, CALLS_IN_A_TRIP)]
        for key in keys:
            if isinstance(key, QuotaKey) and (counter := self._counters.get(key)):
                accounts.setdefault(key, counter.account)
        if not self._knows_eviction_policy:
            yield self._check_eviction_policy()
        yield from itertools.starmap(self._exchange, accounts.items())

    def go_on_alone(self) -> None:
        """Judge the charges that wait by this process's own count."""

        def take_waiting() -> list[_Waiting]:
            waiting, self._waiting = self._waiting, []
            return waiting

        self._changes.run(take_waiting, lambda waiting: [each.then(each.local_balance) for each in waiting])

    def after_fork(self) -> None:
        for counter in self._counters.values():
            counter.batches = []
        self._writer, self.unsent, self._waiting = secrets.token_hex(8), {}, []

    def _send_soon(self, _: object) -> None:
        if self._syncer.failure or self._syncer.is_closed or len(self._waiting) > _MAX_WAITING:
            self.go_on_alone()
        self._syncer.wake()

    def _check_eviction_policy(self) -> Exchange:
        policy = yield Call(READ_EVICTION_POLICY, "probe")
        self._knows_eviction_policy = True
        if policy not in (b"", b"noeviction"):
            self._report("quotas", _MAY_BE_EVICTED.format(policy.decode()))

    def _exchange(self, key: QuotaKey, account: Account) -> Exchange:
        """Send a key's batches in their order, or else only read its totals."""
        quota, now_ns = account.quota, time_ns()
        if quota.window not in (None, "minute") and not self._known_window(account, now_ns):
            own, name = quota._window(now_ns), f"window:{_quoted(quota.label)}:{quota.window}"
            reply = yield Call(SHARE_WINDOW, name, (*own, now_ns // 10**9))
            self._windows[quota.label, quota.window] = own if isinstance(reply, Exception) else Window(*map(int, reply))
        with self._changes:
            if key.window.covers(now_ns):
                key = self._move(key, self._key(account, now_ns))
            counter = self._use_counter(key, account)
            batches = counter.batches[:] or [_Batch()]
            self._make_room()
        for batch in batches:
            with self._changes:
                if batch in counter.batches and not batch.number:
                    batch.number = next(self._numbers)
            reply = yield self._charge_call(key, counter, batch)
            with self._changes:
                after_batch = self._confirm(key, counter, batch, reply)
                judged = [each for each in self._waiting if each.batch is batch]
                self._waiting = [each for each in self._waiting if each.batch is not batch]
            for each in judged:
                each.then(after_batch.minus(batch.added).plus(each.added))

    def _charge_call(self, key: QuotaKey, counter: _Counter, batch: _Batch) -> Call:
        (start, end), account = key.window, counter.account
        name = f"quota:{_quoted(key.label)}:{_quoted(key.key)}:{start}-{end or ''}"
        seconds = 0 if end is None else max(0, end - time_ns() // 10**9) + _SECONDS_KEPT_AFTER_WINDOW
        described = json.dumps([asdict(account.quota), account.key], separators=(",", ":"), default=str)
        known = counter.created_at, _encode(counter.confirmed)
        return Call(CHARGE, name, (self._writer, batch.number, seconds, described, *known, _encode(batch.added)))

    # These run one at a time.

    def _add(self, key: QuotaKey, account: Account, added: Balance) -> _Counter:
        counter = self._use_counter(key, account)
        if not counter.batches or counter.batches[-1].number:
            counter.batches.append(_Batch())
        batch, self.unsent[key] = counter.batches[-1], None
        batch.added, counter.balance = batch.added.plus(added), counter.balance.plus(added)
        self._make_room()
        return counter

    def _move(self, guessed: QuotaKey, shared: QuotaKey) -> QuotaKey:
        """Charges that were made before the window of all processes was known move into it."""
        if guessed != shared and guessed in self.unsent:
            del self.unsent[guessed]
            old = self._counters.pop(guessed)
            new, self.unsent[shared] = self._use_counter(shared, old.account), None
            new.batches, new.balance = [*new.batches, *old.batches], new.balance.plus(old.balance)
        return shared

    def _confirm(self, key: QuotaKey, counter: _Counter, batch: _Batch, reply: Any) -> Balance:
        """Returns the totals just after the batch."""
        if batch in counter.batches:
            counter.batches.remove(batch)
        if isinstance(reply, Exception):
            self._report("redis", _UNUSABLE_KEY)
            counter.confirmed = after_batch = counter.confirmed.plus(batch.added)
        else:
            if counter.created_at not in (b"", reply[0]):
                self._check_all()
            counter.created_at, counter.confirmed = reply[0], decode_balance(reply[1])
            after_batch = decode_balance(reply[2] or reply[1])
        counter.balance = counter.confirmed.plus(*(each.added for each in counter.batches))
        if not self._counters.get(key, counter).batches:
            self.unsent.pop(key, None)
        return after_batch

    def _check_all(self) -> None:
        """The server has lost something, so see whether it has lost the others."""
        if monotonic() - self._checked_at >= _SECONDS_BETWEEN_CHECKS:
            self._checked_at = monotonic()
            self.unsent.update((key, None) for key in self._counters if not key.window.has_ended(time_ns()))

    def _make_room(self) -> None:
        oldest, counter = next(iter(self._counters.items()))
        is_spare = len(self._counters) > MAX_CACHED_KEYS or oldest.window.has_ended(time_ns())
        if len(self._counters) > MAX_KEYS if counter.batches else is_spare:
            del self._counters[oldest]
            self.unsent.pop(oldest, None)
            if counter.batches:
                self._report("quotas", f"Over {MAX_KEYS:,} keys of quotas wait for Redis, so the oldest are lost.")


def decode_account(stored: list[Any]) -> Account:
    settings, key = stored
    return Account(Quota(**{each.name: settings[each.name] for each in fields(Quota) if each.name in settings}), key)


def decode_balance(text: bytes) -> Balance:
    steps, tokens, cost_usd, more_steps, more_tokens, more_cost_usd = map(float, text.split())
    return Balance(Use(int(steps), int(tokens), cost_usd), Use(int(more_steps), int(more_tokens), more_cost_usd))


def is_present_window(name: str, account: Account, now_ns: int) -> bool:
    """Whether a hash of this name is still being counted in."""
    end = name.rpartition("-")[2]
    return now_ns < int(end) * 10**9 if end.isdigit() else account.quota.window is None


def _encode(balance: Balance) -> str:
    return " ".join(map(repr, (*balance.used, *balance.granted)))


def _quoted(text: str) -> str:
    return quote(text, safe="", errors="backslashreplace")
