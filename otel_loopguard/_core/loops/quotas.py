"""Charges usage to quotas, and says what their balances mean for a loop."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Protocol

from ..amounts import NOTHING
from ..decision import Action
from ..quota import Balance, Use
from ..state import GO_ON, Verdict
from .answers import FindTree, Question, find_loop
from .events import Event, QuotaCharged, UsageAdded
from .facts import Fact, IdentitySeen, QuotaChecked
from .identity import Account
from .store import Recorder


class QuotaLedger(Protocol):
    """Keeps a balance for each quota's label, key and window. Span hooks call it, so it must not block or do I/O."""

    def balance(self, account: Account, now_ns: int) -> Balance: ...

    def charge(self, account: Account, time_ns: int, use: Use, then: Callable[[Balance], None]) -> None:
        """`then` is given the balance that this charge has made, now or later."""

    def grant(self, account: Account, now_ns: int, extra: Use) -> None: ...

    def balances(self, now_ns: int) -> Iterator[tuple[Account, Balance]]: ...


def charge_quotas(ledger: QuotaLedger, recorder: Recorder, event: Event) -> None:
    """With its first two arguments given, a `Listener`."""
    if type(event) is not UsageAdded or not event.accounts or not (event.steps or event.usage):
        return
    use = event.use

    def judge(accounts: list[Account], balance: Balance) -> None:
        loop, time_ns = event.loop, event.time_ns
        account = max(accounts, key=lambda each: each.quota._standing(balance).share)
        quota, before = account.quota, balance._replace(used=balance.used.plus(use.negated()))
        standing, share_before = quota._standing(balance), quota._standing(before).share
        recorder.publish([QuotaCharged(loop, time_ns, account, standing, share_before)])
        if standing.share >= 1 or share_before < quota.warn_at <= standing.share:
            verdict = _verdict(account, balance, loop.policy.mode == "enforce", time_ns)
            recorder.record([QuotaChecked(loop, time_ns, event.span_id, verdict=verdict)])

    for accounts in by_balance(event.accounts):
        ledger.charge(accounts[0], event.time_ns, use, partial(judge, accounts))


def by_balance(accounts: Iterable[Account]) -> Iterable[list[Account]]:
    groups: dict[object, list[Account]] = {}
    for account in accounts:
        groups.setdefault(account.balance_key, []).append(account)
    return groups.values()


def used_up(ledger: QuotaLedger, accounts: Iterable[Account], now_ns: int) -> list[Account]:
    return [each for each in accounts if each.quota._standing(ledger.balance(each, now_ns)).share >= 1]


def quota_stop(ledger: QuotaLedger, accounts: Iterable[Account], is_enforced: bool, now_ns: int) -> Verdict:
    """Read afresh for each question, so that it holds before a request's first call, and lifts when it renews."""
    for account in used_up(ledger, accounts, now_ns):
        return _verdict(account, ledger.balance(account, now_ns), is_enforced, now_ns)
    return GO_ON


def unrecorded_stop(find: FindTree, question: Question) -> list[Fact]:
    """Facts that record a quota's stop of the caller, unless a call of the same request has brought it about.

    The evidence has `turned_away` if the request had done no work yet.
    """
    verdict, own, tree = question.quota, question.loop, find(question.key)
    if own is None or not question.is_inside or not verdict or not verdict.finding or verdict.action is not Action.STOP:
        return []
    around = [loop for ref in own.outwards() if (loop := find_loop(find, ref))]
    has_worked = tree is not None and tree.root.tally().totals != NOTHING
    # Observed, a later loop of the request goes on, and all that it spends comes after a stop.
    goes_on = not verdict.is_stopped and own.kind != "trace" and has_worked
    told = [*(list(tree.loops.values()) if tree and not goes_on else ()), *(around if has_worked else ())]
    if any(loop.quota.action is Action.STOP for loop in told):
        return []
    if not has_worked:
        evidence = {**verdict.finding.evidence, "turned_away": True}
        verdict = verdict._replace(finding=replace(verdict.finding, evidence=evidence))
    # A loop that has not opened may never be closed, so the request takes its place.
    ref = next((each.ref for each in around if each.is_open and each.quota.action is not Action.STOP), own.outermost)
    about = ref, question.now_ns, question.span_id
    identity = question.identity._replace(accounts=question.accounts)
    return [IdentitySeen(*about, identity=identity), QuotaChecked(*about, verdict=verdict)]


def _verdict(account: Account, balance: Balance, is_enforced: bool, now_ns: int) -> Verdict:
    finding = account.quota._finding(account.quota._standing(balance), now_ns)
    if finding.may_stop:
        return Verdict(Action.STOP, finding, is_enforced)
    return Verdict(Action.WARN, finding)
