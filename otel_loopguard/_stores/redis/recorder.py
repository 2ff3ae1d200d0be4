"""Turns a tree's events, and commands, into the entries of logs."""

from __future__ import annotations

import secrets
from collections.abc import Callable
from dataclasses import asdict
from itertools import groupby
from operator import attrgetter
from time import time_ns as now_ns
from typing import Any, NamedTuple

from ..._engine.decision import Reason
from ..._engine.steps import Usage
from ..._loops.claims import ClaimEvent, ClaimKey
from ..._loops.events import Decided, IterationEnded, LoopEnded, LoopStarted, Refused, UsageAdded
from ..._loops.facts import LoopOpened, ResetRequested, ResumeRequested, StopRequested
from ..._loops.identity import Account
from ..._loops.reference import Key, LoopRef
from .cached_log import CachedLog
from .claims import claim_name
from .entries import (
    LINK,
    ROOT,
    Entry,
    Kind,
    Opening,
    encode_quota_stop,
    encode_remote_parent,
    encode_settings,
    encode_verdict,
    entry_id,
    id_in_log,
)
from .logged_tree import MAX_LOOPS_IN_A_LOG


class ClaimNoted(NamedTuple):
    claim: ClaimKey
    event: ClaimEvent


class QuotaStopped(NamedTuple):
    """With the quotas that a resume from any process may grant more of."""

    decided: Decided
    accounts: tuple[Account, ...]


Command = StopRequested | ResetRequested | ResumeRequested
_AboutALoop = LoopStarted | IterationEnded | UsageAdded | Refused | Decided | LoopEnded | LoopOpened | Command
Recorded = _AboutALoop | ClaimNoted | QuotaStopped


class Recorder:
    """`append` fills in an entry's writer."""

    def __init__(self, log: Callable[[Key], CachedLog], append: Callable[[Key, Entry], None]) -> None:
        self._log, self._append = log, append

    def record(self, item: Recorded) -> None:
        if isinstance(item, ClaimNoted):
            data = [claim_name(item.claim), item.event]
            self._append(item.claim.address[0], Entry("claim", secrets.token_hex(8), now_ns(), "", data=data))
        elif isinstance(item, QuotaStopped):
            loop, decided_ns = item.decided.loop, item.decided.time_ns
            self._add(loop, "quota", decided_ns, (decided_ns,), encode_quota_stop(item.decided.verdict, item.accounts))
        else:
            self._add_to_loop(item)

    def _add_to_loop(self, item: _AboutALoop) -> None:
        loop, time_ns = item.loop, item.time_ns
        if isinstance(item, Command):
            self._add_command(item)
        elif isinstance(item, LoopEnded):
            self._add_end(item)
        else:
            self._describe(loop, time_ns)
        if isinstance(item, IterationEnded):
            self._add(loop, "iteration", time_ns, (item.span_id, time_ns), item.score and list(item.score))
        elif isinstance(item, UsageAdded):
            self._add_usage(item)
        elif isinstance(item, Refused):
            self._add(loop, "refusal", time_ns, (item.span_id, time_ns))
        elif isinstance(item, Decided) and item.verdict.reason != Reason.QUOTA:  # which can lapse
            data = encode_verdict(item.verdict, item.decision.totals.iterations)
            lifts = self._log(loop.key).confirmed.lifts
            after_lifts_ns = max(time_ns, lifts[-1].time_ns) if lifts else time_ns  # whatever the clocks say
            self._add(loop, "verdict", after_lifts_ns, (time_ns, data[:3]), data)

    def _describe(self, innermost: LoopRef, time_ns: int) -> None:
        """Put the loop and those around it in their logs, unless they are there as they are now."""
        trace, *inner = reversed(list(innermost.outwards()))
        for loop in (trace, *inner):
            self._open(loop)
        for loop in inner:
            if loop.kind == "joined" and self._is_new(trace.key, LINK + loop.id, trace.root_ns):
                link = list(Opening("joined", loop.name, "{}", None, 1, None, False))
                self._add(trace, "open", time_ns, (time_ns,), link, loop_id=LINK + loop.id)

    def _open(self, loop: LoopRef) -> None:
        root_ns, own_id = _root_ns(loop), id_in_log(loop)
        has_its_span = root_ns is not None or (loop.kind == "joined" and loop.span_id is not None)
        rank = 1 + has_its_span + 2 * bool(loop.name)
        if not self._is_new(loop.key, own_id, root_ns, loop.name, loop.target, rank):
            return
        if loop.kind == "trace" and root_ns is not None:
            self._add(loop, "root", root_ns, (root_ns,))
        outer = None if loop.kind == "joined" else loop.outer
        outer_id = None if outer is None else LINK + outer.id if outer.kind == "joined" else id_in_log(outer)
        settings = encode_settings(loop.policy)
        data = list(Opening(loop.kind, loop.name, settings, loop.target, rank, outer_id, loop.shares_budget))
        self._add(loop, "open", loop.started_ns, (data, root_ns if own_id == ROOT else loop.started_ns), data)

    def _is_new(self, key: Key, *opening: object) -> bool:
        described = self._log(key).described
        if opening in described:
            return False
        if len(described) >= 4 * MAX_LOOPS_IN_A_LOG:
            del described[next(iter(described))]
        described[opening] = None
        return True

    def _add_usage(self, event: UsageAdded) -> None:
        usage = event.usage or Usage()
        counts = event.tool_calls, usage.input_tokens, usage.output_tokens, usage.cached_tokens, usage.cost_usd
        # The span that moves a call to an inner loop has usage of its own too.
        span = (event.span_id, event.time_ns, *(["moved"] if event.steps < 0 else []))
        # Each log charges the loops around, as far as they are its own.
        for hop, (_, (loop, *_)) in enumerate(groupby(event.loop.outwards(), attrgetter("key"))):
            steps = 0 if hop and loop.kind == "trace" else event.steps
            is_passed_on = hop > 0 and loop.kind == "trace"
            self._add(loop, "usage", event.time_ns, (*span, hop), [steps, *counts], is_passed_on=is_passed_on)

    def _add_end(self, event: LoopEnded) -> None:
        loop, trace, time_ns = event.loop, event.loop.outermost, event.time_ns
        if event.ending == "abandoned" and id_in_log(loop) == ROOT:
            return  # other processes may still be at work in it
        self._add(loop, "end", time_ns, (time_ns,))
        if loop.kind == "joined" and trace is not loop:
            self._log(trace.key).described.pop((LINK + loop.id, trace.root_ns), None)
            self._add(trace, "end", time_ns, (time_ns,), loop_id=LINK + loop.id)

    def _add_command(self, command: Command) -> None:
        entry = Entry("reset", secrets.token_hex(8), command.time_ns, "", id_in_log(command.loop))
        if is_brake(command):
            entry = entry._replace(kind="brake")
        elif isinstance(command, StopRequested):
            entry = entry._replace(kind="stop", data=command.finding._to_row())
        elif isinstance(command, ResumeRequested):
            entry = entry._replace(kind="resume", data=asdict(command.grant))
        elif entry.loop != ROOT:
            entry = entry._replace(kind="restart")
        self._append(command.loop.key, entry)

    def _add(
        self,
        loop: LoopRef,
        kind: Kind,
        time_ns: int,
        identity: tuple[Any, ...],
        data: Any = None,
        *,
        loop_id: str | None = None,
        is_passed_on: bool = False,
    ) -> None:
        log, loop_id = self._log(loop.key), id_in_log(loop) if loop_id is None else loop_id
        if kind == "open":
            needs_host = loop.kind in ("named", "agent")
        else:
            needs_host = loop.kind == "trace" and kind not in ("root", "end", "quota") and not is_passed_on
        # A span that is fed again may land in another loop of its trace, and must still count once.
        own_id = entry_id(kind, None if kind in ("iteration", "usage") else loop_id, *identity)
        remote_parent = encode_remote_parent(loop) if needs_host else None
        epoch = log.confirmed.epoch if log.is_read else None
        entry = Entry(kind, own_id, time_ns, "", loop_id, data, _root_ns(loop), remote_parent, epoch)
        self._append(loop.key, entry._replace(is_passed_on=is_passed_on))


def is_brake(fact: object) -> bool:
    """Whether this is `stop()`, for a whole trace or joined loop."""
    return isinstance(fact, StopRequested) and fact.finding.reason == Reason.MANUAL and id_in_log(fact.loop) == ROOT


def _root_ns(loop: LoopRef) -> int | None:
    return None if loop.kind == "joined" else loop.outermost.root_ns
