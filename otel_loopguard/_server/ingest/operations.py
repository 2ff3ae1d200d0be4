"""What an agent or an operator can ask of `loopguard serve`, besides judging spans."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from time import time_ns
from typing import Any, NamedTuple

from ..._core.budget import Grant
from ..._core.loops.answers import Question, subject_of
from ..._core.loops.identity import Account, Identity
from ..._core.loops.quotas import QuotaLedger, quota_stop, unrecorded_stop
from ..._core.loops.reference import Key
from ..._core.quota import Balance
from ..._core.state import LoopState
from ..._guard.call_checks import CallCheck, check_call
from ..._guard.core import CommandError, GuardCore, Verb
from ..._guard.ids import question_about
from ..._guard.redis_commands import read_quotas, search_traces
from ..._sources.spans.identity import accounts_for
from ..._sources.spans.reading import read_identity
from .late_loops import LateLoops

_SPAN_ID = re.compile("[0-9a-f]{16}")
_VERDICT_KEYS = ("action", "reason", "message", "advice", "evidence", "enforced", "should_stop")


class Target(NamedTuple):
    trace_id: int = 0
    loop_id: str | None = None
    """A `loopguard.id`, or any loop's id that the guard has given. It goes before the trace's id."""


class Operations:
    """Thread-safe. With Redis, a method that changes something can raise `CommandError`."""

    def __init__(self, guard: GuardCore, quotas: QuotaLedger, redis_url: str | None) -> None:
        self._guard, self._quotas, self._redis_url = guard, quotas, redis_url

    def decision(self, target: Target, attributes: Mapping[str, str] | None = None) -> dict[str, Any]:
        """`attributes` say whom the next call is for, so that a quota can stop a request before its first span."""
        policy, named = self._guard.policy, dict(attributes or {})
        answer = self._guard.decision(self._question(target)).to_dict()
        accounts = accounts_for(policy.quotas, [named], *read_identity(named))
        if named and accounts and answer["reason"] == "quota" and not answer["totals"]["steps"]:
            # It was turned away before, perhaps under another name.
            return self._guard.decision(self._question(target)._replace(accounts=accounts)).to_dict()
        if not accounts or answer["should_stop"] or (answer["loop_id"] and not named):
            return answer
        self._guard.store.catch_up(accounts)
        verdict = quota_stop(self._quotas, accounts, policy.mode == "enforce", time_ns())
        if verdict.finding is None:
            return answer
        if target.trace_id and not target.loop_id:
            request = LateLoops(self._guard, target.trace_id).trace_loop(now_ns := time_ns())
            identity = Identity(*read_identity(named))
            asked = Question(target.trace_id, now_ns, request, True, accounts, quota=verdict, identity=identity)
            if facts := unrecorded_stop(self._guard.store.get, asked):
                self._guard.record(facts)
        stop = LoopState.begin(policy, 0).decision(verdict).to_dict()
        return answer | {key: stop[key] for key in _VERDICT_KEYS}

    def command(self, verb: Verb, target: Target, grant: Grant | None = None) -> bool:
        """Returns whether it reached a loop."""
        guard, question = self._guard, self._question(target)
        if self._redis_url and target.loop_id and _SPAN_ID.fullmatch(target.loop_id) and not guard.knows(question):
            guard.store.catch_up(search_traces(self._redis_url, target.loop_id))
            question = self._question(target)
        self._catch_up([question.key], "Redis did not answer, so nothing was done. Send it again.")
        if not guard.knows(question):
            return False
        guard.command(verb, question, grant)
        self._catch_up([question.key], "Redis did not answer. Only this replica has the command, until it does.")
        return True

    def control(self, verb: Verb, loop_id: str, trace_id: str | None, grant: Grant) -> dict[str, Any] | None:
        """The dashboard's `Control`."""
        target = Target(int(trace_id or "0", 16), loop_id)
        return self.decision(target) if self.command(verb, target, grant) else None

    def check_call(
        self, target: Target, tool: str, arguments: object, conversation: str | None, turn: str | None
    ) -> CallCheck:
        question = self._guard.caught_up(self._question(target))
        if isinstance(question.key, int) and question.loop is None:
            question = self._inside_trace(question, question.key)
        question = question._replace(identity=Identity(None, conversation), turn=turn)
        return check_call(self._guard, question, tool, arguments)

    def balances(self) -> list[tuple[Account, Balance]]:
        return read_quotas(self._redis_url) if self._redis_url else list(self._quotas.balances(time_ns()))

    def grant_to_quota(self, label: str, key: str, grant: Grant) -> list[tuple[Account, Balance]]:
        """Returns the account's new balance, or nothing if the key has used none of that quota."""
        accounts = [account for account, _ in self.balances() if (account.quota.label, account.key) == (label, key)]
        for account in accounts:
            self._quotas.grant(account, time_ns(), grant.use)
        self._catch_up(accounts, "Redis did not answer. Only this replica has the grant, until it does.")
        return [(account, self._quotas.balance(account, time_ns())) for account in accounts]

    def _question(self, target: Target) -> Question:
        if target.loop_id and target.trace_id:
            self._guard.store.catch_up([target.trace_id])  # an inner loop's id is found only in a trace that is here
        return question_about(self._guard.store, target.trace_id or None, target.loop_id)

    def _inside_trace(self, question: Question, trace_id: int) -> Question:
        """The caller's span is still open, so its trace keeps the claim, whichever loop the call turns out to be in."""
        tree, subject = self._guard.store.get(trace_id), subject_of(self._guard.store.get, question)
        loop = self._guard.find_loop(subject) if subject else None
        has_claims = tree is not None and bool(tree.root.limited_calls.turns)
        if loop is not None and (loop.ref.is_provisional or (loop.ref.kind == "joined" and not has_claims)):
            return question
        return question._replace(loop=LateLoops(self._guard, trace_id).trace_loop(question.now_ns), span_id=0)

    def _catch_up(self, keys: Sequence[Key | Account], otherwise: str) -> None:
        if not self._guard.store.catch_up(keys):
            raise CommandError(otherwise)
