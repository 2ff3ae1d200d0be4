"""What an agent or an operator can ask of `loopguard serve`, besides judging spans."""

from __future__ import annotations

from collections.abc import Mapping
from time import time_ns
from typing import Any, Literal

from ..._engine.budget import Grant
from ..._engine.quota import Balance
from ..._engine.state import LoopState
from ..._loops.identity import Account
from ..._loops.quotas import quota_stop
from ..._recordings.player import Player
from ..._sources.call_checks import CallCheck
from ..._sources.control import Control
from ..._sources.identity import accounts_for
from ..._sources.reading import read_identity
from .ingester import SpanIngester
from .targets import Target

Verb = Literal["stop", "reset", "resume"]

_VERDICT_KEYS = ("action", "reason", "message", "advice", "evidence", "enforced", "should_stop")


class Operations:
    """Thread-safe. With Redis, a method that changes something can raise `UnreachableError`."""

    def __init__(self, ingester: SpanIngester) -> None:
        self._ingester, self._sharing = ingester, ingester.sharing

    def decision(self, target: Target, attributes: Mapping[str, str] | None = None) -> dict[str, Any]:
        """`attributes` say whom the next call is for, so that a quota can stop a request before its first span."""
        ingester, named = self._ingester, dict(attributes or {})
        accounts = accounts_for(ingester.policy.quotas, [named], *read_identity(named))
        answer = ingester.decision(target, accounts)
        if answer["should_stop"] or (answer["loop_id"] and not attributes):
            return answer
        verdict = quota_stop(ingester.quotas, accounts, ingester.policy, time_ns())
        if verdict.finding is None:
            return answer
        stop = LoopState(ingester.policy, 0).decision(verdict).to_dict()
        return answer | {key: stop[key] for key in _VERDICT_KEYS}

    def command(self, verb: Verb, target: Target, grant: Grant | None = None) -> bool:
        """Returns whether it reached a loop."""
        if self._sharing:
            return self._sharing.command(verb, target, grant)
        group, target = self._ingester.resolve(target)
        if group is None or not group.has_work:
            return False

        def act(player: Player) -> None:
            control = Control(player.tracker)
            if verb == "resume":
                control.resume(grant or Grant(), *target.ids)
            else:
                (control.stop if verb == "stop" else control.reset)(*target.ids)

        self._ingester.command(group, act)
        return True

    def check_call(self, target: Target, tool: str, arguments: object) -> CallCheck:
        group, target = self._ingester.resolve(target)
        checks: list[CallCheck] = []

        def check(player: Player) -> None:
            checks[1:] = [Control(player.tracker).check_call(tool, arguments, *target.ids)]

        self._ingester.command(group or self._ingester.group_for(target.key), check)
        return checks[0]

    def balances(self) -> list[tuple[Account, Balance]]:
        return self._sharing.balances() if self._sharing else list(self._ingester.quotas.balances(time_ns()))

    def grant_to_quota(self, label: str, key: str, grant: Grant) -> list[tuple[Account, Balance]]:
        """Returns the account's new balance, or nothing if the key has used none of that quota."""
        quotas = self._ingester.quotas
        accounts = [account for account, _ in self.balances() if (account.quota.label, account.key) == (label, key)]
        for account in accounts:
            quotas.grant(account, time_ns(), grant.use)
        if self._sharing:
            self._sharing.send([*accounts])
        return [(account, quotas.balance(account, time_ns())) for account in accounts]
