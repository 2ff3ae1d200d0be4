"""Shares a replica's work through Redis, and answers for traces that other processes hold.

A log counts each span once, in the loop where it was first seen, and cannot take that back. So while one replica has
had all of a trace, its own verdict counts, and it writes that down as an answer whenever the log would give another.
Once a second writer or an operator has a part in the trace, and for every `loopguard.id`, the log's verdict counts.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..._engine.budget import Grant
from ..._engine.decision import Decision, Reason
from ..._engine.quota import Balance
from ..._loops.events import Decided, Event, IterationEnded, LoopEnded, LoopStarted, Refused, ReportProblem, UsageAdded
from ..._loops.facts import Fact
from ..._loops.identity import Account
from ..._loops.reference import Key, LoopRef
from ..._stores.redis.client import LogClient
from ..._stores.redis.commands import CommandError, Verb, read_quotas, send_command
from ..._stores.redis.recorder import QuotaStopped
from .group import TraceGroup
from .targets import Target, UnreachableError

# An exporter waits off its agent's path, so it can wait longer than a question.
_SEND_SECONDS = 1.0
_WORK = ("open", "iteration", "usage")


class Sharing:
    """An `Output`. Thread-safe.

    Raises:
        PolicyError: The URL is wrong.
    """

    def __init__(self, url: str, expiry_seconds: float, report_problem: ReportProblem) -> None:
        self._client = LogClient(url, report_problem, lambda: expiry_seconds)
        self._url, self.quotas = url, self._client.quotas
        self.flush, self.close = self._client.flush, self._client.close

    def listen(self, event: Event) -> None:
        if isinstance(event, LoopStarted | IterationEnded | UsageAdded | Refused | Decided | LoopEnded):
            self._client.record(replace(event, loop=_without_root_time(event.loop)))

    def add_detail(self, events: Sequence[Event], group: TraceGroup) -> None:
        """What the log needs besides the events that the other outputs get."""
        while group.published.joined_again:
            self.listen(group.published.joined_again.pop(0))
        for event in events:
            if isinstance(event, Decided) and event.verdict.reason == Reason.QUOTA and event.verdict.is_stopped:
                decided = replace(event, loop=_without_root_time(event.loop))
                self._client.record(QuotaStopped(decided, tuple(group.accounts)))

    def send(self, keys: list[Key | Account]) -> None:
        self._client.sync(keys, _SEND_SECONDS)

    def read(self, keys: list[Key | Account]) -> None:
        self._client.sync(keys)

    def command(self, verb: Verb, target: Target, grant: Grant | None) -> bool:
        """Every replica follows it from the log, this one too."""
        try:
            trace_id = target.trace_id or None
            return send_command(self._url, verb, trace_id=trace_id, loop_id=target.loop_id, grant=grant).is_known
        except CommandError as error:
            raise UnreachableError(str(error)) from None

    def balances(self) -> list[tuple[Account, Balance]]:
        try:
            return read_quotas(self._url)
        except CommandError as error:
            raise UnreachableError(str(error)) from None

    def commands(self, key: Key) -> list[tuple[str, Fact]]:
        """An operator's, as far as they have been read."""
        return self._client.commands(key)

    def write_answer(self, trace_id: int, own: Decision, *, is_joined: bool) -> None:
        client = self._client
        if not client.is_sole_writer(trace_id):
            return
        has_answer = any(entry.kind == "answer" for entry in client.entries(trace_id))
        if has_answer or _verdict_in(client.decision(trace_id)) != _verdict_in(own):
            commands = [name for name, _ in client.commands(trace_id)][-1:]
            client.append(trace_id, "answer", {"decision": own.to_dict(), "is_joined": is_joined, "after": commands})

    def decision(self, key: Key, own: Decision, *, is_joined: bool) -> dict[str, Any]:
        """`is_joined` says that `own` is about a loop with a `loopguard.id`."""
        client = self._client
        if isinstance(key, str):
            return self._of_joined(key, own).to_dict()
        answer: dict[str, Any]
        if own.observed and client.is_sole_writer(key):
            answer = {"decision": own.to_dict(), "is_joined": is_joined}
        elif not (answer := self._latest_answer(key)):
            return client.decision(key).to_dict()
        if not answer["is_joined"]:
            return dict(answer["decision"])
        loop_id, shared = answer["decision"]["loop_id"], client.decision(key)
        if shared.loop_id != loop_id:
            client.sync([loop_id])
            shared = self._of_joined(loop_id, own)
        return replace(shared, trace_id=f"{key:032x}", blind_spots=own.blind_spots).to_dict()

    def _of_joined(self, loop_id: str, own: Decision) -> Decision:
        shared = self._client.decision(loop_id)
        return replace(shared, trace_id=own.trace_id, blind_spots=own.blind_spots) if shared.observed else own

    def _latest_answer(self, trace_id: int) -> dict[str, Any]:
        """That of the one process that has had all of the trace, unless an operator has acted since."""
        entries = self._client.entries(trace_id)
        latest = next((entry for entry in reversed(entries) if entry.kind == "answer"), None)
        if latest is None or any(entry.kind in _WORK and entry.writer != latest.writer for entry in entries):
            return {}
        commands = [name for name, _ in self._client.commands(trace_id)][-1:]
        return dict(latest.data) if latest.data.get("after", []) == commands else {}


def _without_root_time(loop: LoopRef) -> LoopRef:
    """To a log, a root that began at another time is a new run. Here it is only a placeholder that was replaced."""
    return replace(loop, root_ns=None, outer=loop.outer and _without_root_time(loop.outer))


def _verdict_in(decision: Decision) -> Decision:
    return replace(decision, blind_spots=(), trace_id=None, totals=replace(decision.totals, seconds=0.0))
