"""Quotas' balances in Redis: one hash for each quota, key and window."""

from __future__ import annotations

import itertools
import json
import secrets
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import dataclass, field, fields
from functools import partial
from queue import SimpleQueue
from time import monotonic, time_ns
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote

from ..._core.loops.events import ReportProblem
from ..._core.loops.identity import Account
from ..._core.quota import Balance, Quota, Use, Window
from ..._system.locks import Serialiser
from ..memory_quotas import MAX_KEYS
from .connection import Call
from .scripts import CHARGE, READ_EVICTION_POLICY, SHARE_WINDOW
from .syncer import Exchange, Syncer

MAX_CACHED_KEYS = 100_000
_KEYS_IN_A_CALL = 64
_MAX_WAITING = 1_000
_MAX_WAIT_SECONDS = 30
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

_Result = TypeVar("_Result")
_Then = Callable[[Balance], None]


class QuotaKey(NamedTuple):
    label: str
    key: str
    window: Window

    @property
    def name(self) -> str:
        return f"quota:{_quoted(self.label)}:{_quoted(self.key)}:{self.window.start}-{self.window.end or ''}"


@dataclass(slots=True, eq=False)
class _Batch:
    """Charges that are sent together. Once it has a number it does not change, so a second sending counts once."""

    number: int = 0
    sendings: int = 0
    added: Balance = field(default_factory=Balance)


class _Waiting(NamedTuple):
    """A charge that has yet to be judged."""

    then: _Then
    batch: _Batch
    added: Balance
    """What its batch had added up to, with it."""
    local_balance: Balance


@dataclass(slots=True)
class _Counter:
    account: Account
    created_at: bytes = b""
    confirmed: Balance = field(default_factory=Balance)
    balance: Balance = field(default_factory=Balance)
    """With the batches."""
    batches: list[_Batch] = field(default_factory=list)


class RedisQuotas:
    """A `QuotaLedger`. A balance is as it was last read, plus what this process has charged since."""

    def __init__(self, syncer: Syncer, report_problem: ReportProblem) -> None:
        self._syncer, self._report = syncer, report_problem
        self._counters: OrderedDict[QuotaKey, _Counter] = OrderedDict()
        self._unsent: dict[QuotaKey, None] = {}
        self._waiting: list[_Waiting] = []
        self._changes = Serialiser()
        self._writer, self._numbers = secrets.token_hex(8), itertools.count(1)
        self._checked_at = -_SECONDS_BETWEEN_CHECKS
        self._knows_eviction_policy = False
        self._windows: dict[tuple[str, str | None], Window] = {}
        """By a quota's label and length: the one that all processes are in."""

    def balance(self, account: Account, now_ns: int) -> Balance:
        counter = self._counters.get(self._key(account, now_ns))
        return counter.balance if counter else Balance()

    def charge(self, account: Account, time_ns: int, use: Use, then: _Then) -> None:
        """`then` waits for the server's count, so that of all processes just one sees a limit crossed."""
        self._changes.run(partial(self._add, account, time_ns, Balance(used=use), then), self._after_adding)

    def grant(self, account: Account, now_ns: int, extra: Use) -> None:
        self._changes.run(partial(self._add, account, now_ns, Balance(granted=extra), None), self._after_adding)

    def balances(self, now_ns: int) -> Iterator[tuple[Account, Balance]]:
        for key, counter in list(self._counters.items()):
            if key == self._key(counter.account, now_ns):
                yield counter.account, counter.balance

    def _key(self, account: Account, time_ns: int) -> QuotaKey:
        quota = account.quota
        return QuotaKey(quota.label, account.key, self._shared_window(quota, time_ns) or quota._window(time_ns))

    def _shared_window(self, quota: Quota, time_ns: int) -> Window | None:
        window = self._windows.get((quota.label, quota.window))
        return window if window and window.start <= time_ns // 10**9 < (window.end or 0) else None

    def _check_all(self) -> None:
        """The server has lost something, so see whether it has lost these."""
        if monotonic() - self._checked_at >= _SECONDS_BETWEEN_CHECKS:
            self._checked_at = monotonic()
            self._changes.run(lambda: self._unsent.update((key, None) for key in self._counters if _lasts(key)))

    # What the syncer calls.

    def unsent(self) -> Collection[Hashable]:
        return list(self._unsent)

    def after_fork(self) -> None:
        for counter in self._counters.values():
            counter.batches = []
        self._writer, self._unsent, self._waiting = secrets.token_hex(8), {}, []

    def exchange(self, asked: Collection[Hashable]) -> Exchange:
        if not self._unsent and not any(isinstance(each, Account | QuotaKey) for each in asked):
            return
        yield from self._share_windows(asked)
        keys = self._run(partial(self._choose, asked))
        if keys and not self._knows_eviction_policy:
            (policy,) = yield [Call(READ_EVICTION_POLICY, keys[0].name)]
            self._knows_eviction_policy = True
            if policy not in (b"", b"noeviction"):
                self._report("quotas", _MAY_BE_EVICTED.format(policy.decode()))
        while keys:
            calls = self._run(partial(self._calls, keys[:_KEYS_IN_A_CALL]))
            replies = (yield list(calls.values())) if calls else []
            if any(isinstance(reply, Exception) for reply in replies):
                self._report("redis", _UNUSABLE_KEY)
            # A batch that is sent for the second time has held up the one behind it.
            done, again = self._run(partial(self._receive, dict(zip(calls, replies, strict=True))))
            self._tell(done)
            keys = [*keys[_KEYS_IN_A_CALL:], *again]

    def _share_windows(self, asked: Collection[Hashable]) -> Exchange:
        unsent = filter(None, map(self._counters.get, list(self._unsent)[:_KEYS_IN_A_CALL]))
        accounts = [*(each for each in asked if isinstance(each, Account)), *(each.account for each in unsent)]
        for quota in dict.fromkeys(account.quota for account in accounts):
            now_ns = time_ns()
            if quota.window not in (None, "minute") and not self._shared_window(quota, now_ns):
                (start, end), now = quota._window(now_ns), now_ns // 10**9
                name = f"window:{_quoted(quota.label)}:{quota.window}"
                (reply,) = yield [Call(SHARE_WINDOW, name, (start, end, now))]
                shared = Window(start, end) if isinstance(reply, Exception) else Window(*map(int, reply))
                self._run(partial(self._use_window, quota, shared))

    def go_on_alone(self) -> None:
        """Judge the charges that wait by this process's own count."""
        if self._waiting:
            self._changes.run(self._stop_waiting, self._tell)

    def _run(self, work: Callable[[], _Result]) -> _Result:
        result: SimpleQueue[_Result] = SimpleQueue()
        self._changes.run(work, result.put)
        return result.get(timeout=_MAX_WAIT_SECONDS)

    def _after_adding(self, is_evicted: bool) -> None:
        if is_evicted:
            self._report("quotas", f"Over {MAX_KEYS:,} keys of quotas are waiting for Redis, so the oldest are lost.")
        if self._syncer.failure or self._syncer.is_closed or len(self._waiting) > _MAX_WAITING:
            self.go_on_alone()
        if not self._syncer.is_closed:
            self._syncer.wake()

    @staticmethod
    def _tell(done: list[tuple[_Then, Balance]]) -> None:
        for then, balance in done:
            then(balance)

    # These run one at a time.

    def _counter(self, key: QuotaKey, account: Account) -> _Counter:
        counter = self._counters.get(key) or self._counters.setdefault(key, _Counter(account))
        counter.account = account
        self._counters.move_to_end(key)
        return counter

    def _use_window(self, quota: Quota, window: Window) -> None:
        """Charges that were made before it was known move into it."""
        self._windows[quota.label, quota.window] = window
        for key in list(self._unsent):
            is_same = key.label == quota.label and self._counters[key].account.quota.window == quota.window
            if is_same and key.window != window and _lasts(key):
                del self._unsent[key]
                guessed, key = self._counters.pop(key), key._replace(window=window)
                counter, self._unsent[key] = self._counter(key, guessed.account), None
                counter.batches += guessed.batches
                counter.balance = _plus(counter.balance, *(each.added for each in guessed.batches))

    def _make_room(self) -> bool:
        """Returns whether charges were lost."""
        oldest = next(iter(self._counters))
        is_unsent = bool(self._counters[oldest].batches)
        is_spare = not is_unsent and (len(self._counters) > MAX_CACHED_KEYS or not _lasts(oldest))
        if is_spare or len(self._counters) > MAX_KEYS:
            del self._counters[oldest]
            self._unsent.pop(oldest, None)
            return is_unsent
        return False

    def _add(self, account: Account, time_ns: int, added: Balance, then: _Then | None) -> bool:
        counter = self._counter(key := self._key(account, time_ns), account)
        if not counter.batches or counter.batches[-1].number:
            counter.batches.append(_Batch())
        batch = counter.batches[-1]
        batch.added, counter.balance = _plus(batch.added, added), _plus(counter.balance, added)
        if then is not None:
            self._waiting.append(_Waiting(then, batch, batch.added, counter.balance))
        self._unsent[key] = None
        return self._make_room()

    def _stop_waiting(self) -> list[tuple[_Then, Balance]]:
        waiting, self._waiting = self._waiting, []
        return [(each.then, each.local_balance) for each in waiting]

    def _choose(self, asked: Collection[Hashable]) -> list[QuotaKey]:
        keys = [each for each in asked if isinstance(each, QuotaKey)]
        for account in asked:
            if isinstance(account, Account):
                self._counter(key := self._key(account, time_ns()), account)
                self._make_room()
                keys.append(key)
        return list(dict.fromkeys([*keys, *itertools.islice(self._unsent, _KEYS_IN_A_CALL)]))

    def _calls(self, keys: list[QuotaKey]) -> dict[QuotaKey, Call]:
        calls = {}
        for key in filter(self._counters.__contains__, keys):
            counter, end = self._counters[key], key.window.end
            batch = counter.batches[0] if counter.batches else _Batch()
            batch.sendings += 1
            batch.number = batch.number or (next(self._numbers) if counter.batches else 0)
            seconds = 0 if end is None else max(0, end - time_ns() // 10**9) + _SECONDS_KEPT_AFTER_WINDOW
            known = counter.created_at, _encode(counter.confirmed)
            account = _encode_account(counter.account)
            arguments = self._writer, batch.number, seconds, account, *known, _encode(batch.added)
            calls[key] = Call(CHARGE, key.name, arguments)
        return calls

    def _receive(self, replies: dict[QuotaKey, Any]) -> tuple[list[tuple[_Then, Balance]], list[QuotaKey]]:
        made: dict[_Batch, Balance] = {}
        again = []
        for key in filter(self._counters.__contains__, replies):
            counter, reply = self._counters[key], replies[key]
            batch = counter.batches.pop(0) if counter.batches and counter.batches[0].number else _Batch()
            if isinstance(reply, Exception):  # the key holds something else, so this process counts alone
                counter.confirmed = made[batch] = _plus(counter.confirmed, batch.added)
            else:
                if counter.created_at not in (b"", reply[0]):
                    self._check_all()
                counter.created_at, counter.confirmed = reply[0], decode_balance(reply[1])
                made[batch] = decode_balance(reply[2] or reply[1])
            counter.balance = _plus(counter.confirmed, *(each.added for each in counter.batches))
            if not counter.batches:
                self._unsent.pop(key, None)
            elif batch.sendings > 1:
                again.append(key)
        done = [each for each in self._waiting if each.batch in made]
        self._waiting = [each for each in self._waiting if each.batch not in made]
        return [(each.then, _plus(made[each.batch], _negated(each.batch.added), each.added)) for each in done], again


def decode_account(stored: list[Any]) -> Account:
    settings, key = stored
    return Account(Quota(**{each.name: settings[each.name] for each in fields(Quota) if each.name in settings}), key)


def _encode_account(account: Account) -> str:
    settings = {each.name: getattr(account.quota, each.name) for each in fields(Quota) if each.init}
    return json.dumps([settings, account.key], separators=(",", ":"), default=str)


def decode_balance(text: bytes) -> Balance:
    steps, tokens, cost_usd, more_steps, more_tokens, more_cost_usd = map(float, text.split())
    return Balance(Use(int(steps), int(tokens), cost_usd), Use(int(more_steps), int(more_tokens), more_cost_usd))


def _encode(balance: Balance) -> str:
    return " ".join(map(repr, (*balance.used, *balance.granted)))


def _plus(total: Balance, *others: Balance) -> Balance:
    for other in others:
        total = Balance(total.used.plus(other.used), total.granted.plus(other.granted))
    return total


def _negated(balance: Balance) -> Balance:
    return Balance(*(use.negated() for use in balance))


def is_present_window(name: str, account: Account, now_ns: int) -> bool:
    """Whether a hash of this name is still being counted in."""
    end = name.rpartition("-")[2]
    return now_ns < int(end) * 10**9 if end.isdigit() else account.quota.window is None


def _quoted(text: str) -> str:
    return quote(text, safe="", errors="backslashreplace")


def _lasts(key: QuotaKey) -> bool:
    return key.window.end is None or time_ns() < key.window.end * 10**9
