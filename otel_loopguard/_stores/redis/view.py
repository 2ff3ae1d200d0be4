"""Reads verdicts from the logs, by the rules that `_spans.answers` applies to loops in memory."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from enum import Enum, auto
from time import time_ns
from typing import Any, NamedTuple

from ..._engine.decision import ADVICE_PREFIX, Action, Decision, Finding
from ..._sources.answers import GRAVITY
from .entries import LINK, WHOLE, Key
from .fold import SharedLoop
from .ledger import Ledger, Verdict
from .replica import Replica

MAX_LINKS = 16
"""How many of a trace's loops with a `loopguard.id` are looked up for a question about the trace."""


class Reach(Enum):
    """How the last attempt to read the server went."""

    CURRENT = auto()
    LATE = auto()
    """No reply in time. The server may only be busy."""
    DOWN = auto()


class Subject(NamedTuple):
    key: Key
    ledger: Ledger
    loop: SharedLoop


class View:
    """Use it with the syncer's lock held."""

    __slots__ = ("_replicas", "_writer", "reach")

    def __init__(self, replicas: Mapping[Key, Replica], reach: Reach, writer: str) -> None:
        self._replicas, self.reach, self._writer = replicas, reach, writer

    def is_current(self, replica: Replica) -> bool:
        return self.reach is Reach.CURRENT and replica.is_read and not replica.is_unusable

    def ledger(self, replica: Replica) -> Ledger:
        return replica.confirmed if self.is_current(replica) else replica.hopeful

    def whole(self, key: Key) -> Subject | None:
        replica = self._replicas.get(key)
        ledger = replica and self.ledger(replica)
        loop = ledger and ledger.fold.loops.get(WHOLE)
        return Subject(key, ledger, loop) if ledger and loop else None

    def in_trace(self, trace_id: int, via: Any, *, is_inside: bool) -> Subject | None:
        """What a caller who is in none of this process's loops is asking about."""
        whole = self.whole(trace_id)
        if whole is None:
            return None
        fold = whole.ledger.fold
        if host := fold.host(via):
            return whole._replace(loop=host)
        has_own_stop = self.verdict(whole).action is Action.STOP and not whole.loop.is_open and not whole.loop.ended_ns
        if (is_inside and whole.loop.is_open) or (has_own_stop and not self.only_wraps(whole)):
            return whole
        subjects = [self._resolve(whole, loop) for loop in fold.loops.values() if loop.is_open]
        running = [each for each in subjects if each.loop.is_open or self.verdict(each).is_stopped]
        if running:
            return max(reversed(running), key=self._gravity)
        last = None if fold.last_ended is None else fold.loops.get(fold.last_ended)
        return self._resolve(whole, last) if last else next(iter(subjects), whole)

    def verdict(self, subject: Subject) -> Verdict:
        return subject.ledger.verdict(subject.loop, trusts_trend=self._has_every_iteration(subject))

    def only_wraps(self, subject: Subject) -> bool:
        """Whether this is a trace with no work of its own, around a loop whose verdict says the same."""
        whole = subject.loop
        if whole.kind != "trace" or whole.is_open or whole.ended_ns:
            return False
        inner = (subject._replace(loop=each) for each in subject.ledger.fold.loops.values() if each is not whole)
        return self.verdict(subject).summary in (self.verdict(each).summary for each in inner)

    def stop_over(self, subject: Subject | None) -> Finding | None:
        """The enforced stop of the loop or of one around it, counting a deadline that has passed unnoticed."""
        if subject is None:
            return None
        for each in self._outwards(subject):
            verdict, guard = self.verdict(each), each.loop.guard
            if verdict.is_stopped:
                return verdict.finding
            is_running = each.loop.is_open or (each.loop.limits_apply and subject.loop.is_open)
            if is_running and guard.policy.mode == "enforce" and (finding := guard.overtime(time_ns())):
                return finding
        return None

    def decision(self, subject: Subject) -> Decision:
        key, loop = subject.key, subject.loop
        trace_id = f"{key:032x}" if isinstance(key, int) else None
        action, finding, is_stopped = self.verdict(subject)
        return replace(
            loop.guard.decision(loop.name, loop.id or trace_id or str(key), trace_id, ()),
            action=action,
            enforced=is_stopped or loop.guard.policy.mode == "enforce",
            reason=finding.reason if finding else None,
            message=finding.message if finding else "",
            advice=ADVICE_PREFIX + finding.advice if finding and finding.advice else "",
            evidence=dict(finding.evidence) if finding else {},
        )

    def _has_every_iteration(self, subject: Subject) -> bool:
        """With the server down, what there is has to do."""
        replica = self._replicas.get(subject.key)
        if replica is None or replica.is_unusable or self.reach is Reach.DOWN:
            return True
        if self.is_current(replica):
            return not replica.has_pending_iteration
        return replica.is_read and subject.loop.writer == self._writer

    def _outwards(self, subject: Subject) -> Iterator[Subject]:
        fold = subject.ledger.fold
        loop = subject.loop
        for loop in fold.around(subject.loop):
            yield self._resolve(subject, loop)
        if loop.id != WHOLE and WHOLE in fold.loops:
            yield subject._replace(loop=fold.loops[WHOLE])

    def _resolve(self, place: Subject, loop: SharedLoop) -> Subject:
        joined = self.whole(loop.id.removeprefix(LINK)) if loop.id.startswith(LINK) else None
        return joined or Subject(place.key, place.ledger, loop)

    def _gravity(self, subject: Subject) -> tuple[bool, int, bool]:
        return self.stop_over(subject) is not None, GRAVITY[self.verdict(subject).action], subject.loop.kind != "agent"


def linked_ids(ledger: Ledger) -> list[str]:
    """The `loopguard.id` of each loop that is open in a trace, or was the last there to end."""
    fold = ledger.fold
    links = [each.id for each in fold.loops.values() if each.is_open or each.id == fold.last_ended]
    return [link.removeprefix(LINK) for link in links if link.startswith(LINK)][-MAX_LINKS:]
