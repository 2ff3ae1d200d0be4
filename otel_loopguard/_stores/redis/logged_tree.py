"""Turns a log's entries back into facts, for a `LoopTree`. The same entries give the same tree in any process."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from ..._engine.budget import Grant
from ..._engine.convergence import Score
from ..._engine.decision import Finding
from ..._engine.state import LoopState
from ..._engine.steps import Usage
from ..._loops.events import FaultContained
from ..._loops.facts import (
    MANUAL_STOP,
    CallRefused,
    Fact,
    IdentitySeen,
    IterationMade,
    LoopClosed,
    LoopOpened,
    LoopRestored,
    QuotaChecked,
    ResetRequested,
    ResumeRequested,
    StopRequested,
    UsageReported,
)
from ..._loops.identity import Identity
from ..._loops.loop import Loop
from ..._loops.reference import Key, LoopRef
from ..._loops.tree import LoopTree
from .entries import (
    LINK,
    ROOT,
    STOPS,
    Entry,
    Opening,
    RemoteParent,
    decode_account,
    decode_settings,
    decode_verdict,
    encode_quota_stop,
    id_in_log,
)

MAX_LOOPS_IN_A_LOG = 128
SEVERAL_WRITERS = "*"
LOGGED_SPAN = 0
"""Stands for the span of a loop in a log, so that only an "end" entry closes the loop. No real span has this id."""

# Each stored name in a checkpoint, and its field.
_SAVED = {
    **{name: name for name in ("id", "kind", "rank", "name", "target", "outer", "remote_parent", "ended_ns", "writer")},
    **{name: name for name in ("is_braked", "is_at_root")},
    "rules": "settings",
    "lends_steps": "shares_budget",
}


@dataclass(slots=True)
class LoggedLoop:
    """What the log says of a loop, other than its counts."""

    id: str
    kind: Any
    started_ns: int
    settings: str = "{}"
    rank: int = 0
    name: str | None = None
    target: float | None = None
    outer: str | None = None
    shares_budget: bool = False
    is_braked: bool = False
    """`stop()` has been called for the whole log."""
    is_at_root: bool = False
    """Opened in the process that has the trace's root span."""
    remote_parent: str | None = None
    ended_ns: int = 0
    writer: str | None = None
    """The one process that has seen all of the loop, or else SEVERAL_WRITERS."""

    @property
    def is_link(self) -> bool:
        return self.id.startswith(LINK)

    def note_writer(self, writer: str) -> None:
        self.writer = writer if self.writer in (None, writer) else SEVERAL_WRITERS


class LoggedTree:
    def __init__(self, key: Key, started_ns: int) -> None:
        self.key, self.last_work_ns = key, 0
        self.root = LoggedLoop(ROOT, "trace", started_ns)
        self.loops = {ROOT: self.root}
        self._refs: dict[tuple[str, bool], LoopRef] = {}
        self.tree = LoopTree(key, self.ref(self.root))

    def add(self, entry: Entry) -> None:
        loop = self.loops.get(entry.loop)
        if entry.kind == "open":
            self._open(entry, Opening(*entry.data))
        elif entry.kind in ("iteration", "usage", "refusal"):
            self._add_work(entry)
        elif entry.kind == "end" and loop and (entry.root_ns is not None or not loop.is_at_root):
            # A worker's last span does not end a loop whose root span is open elsewhere.
            if self.is_open(loop):
                self._apply(LoopClosed(self.ref(loop), entry.time_ns))
                loop.ended_ns, self._refs = entry.time_ns, {}
        elif entry.kind == "quota" and loop:
            self._apply(*_quota_facts(self.ref(loop), entry.time_ns, entry.data))
        elif command := self.command(entry):
            self._apply(command)
            if loop is self.root and entry.kind != "stop":
                self.root.is_braked = entry.kind == "brake"
            for each in self.loops.values():
                if loop is self.root or loop in self.outwards(each):
                    each.note_writer(entry.writer if entry.kind == "stop" else SEVERAL_WRITERS)

    def command(self, entry: Entry) -> Fact | None:
        """The fact of an entry that an operator made."""
        if (loop := self.loops.get(entry.loop)) is None:
            return None
        if entry.kind in STOPS:
            finding = Finding._from_row(entry.data) if entry.data else MANUAL_STOP
            return StopRequested(self.ref(loop), entry.time_ns, finding=finding)
        if entry.kind == "resume":
            return ResumeRequested(self.ref(loop), entry.time_ns, grant=Grant(**entry.data))
        return ResetRequested(self.ref(loop), entry.time_ns) if entry.kind in ("reset", "restart") else None

    def counts(self, loop: LoggedLoop) -> Loop | None:
        """The tree's loop. A link has none."""
        return self.tree.root if loop is self.root else self.tree.loops.get(loop.id)

    def is_open(self, loop: LoggedLoop) -> bool:
        if loop.is_link:
            return (loop.id.removeprefix(LINK),) * 2 in self.tree.listed
        counted = self.counts(loop)
        return counted is not None and counted.is_open

    def host(self, remote_parent: RemoteParent | None, *, of_named_loop: bool = False) -> LoggedLoop | None:
        """The named loop in another process that work under a remote parent belongs to.

        The parent is often a span inside that loop, of which the log knows nothing. Then it is the innermost
        named loop that was open when the work began, unless several are open side by side.
        """
        if remote_parent is None:
            return None
        parent, began_ns = remote_parent
        if (exact := self.loops.get(parent)) and exact.kind == "named":
            return exact
        named = [
            loop
            for loop in self.loops.values()
            if loop.kind == "named" and (self.is_open(loop) or loop.ended_ns > began_ns)
            if loop.remote_parent != parent
        ]
        # Workers' own named loops are siblings far more often than one is inside the other.
        named = [loop for loop in named if loop.is_at_root] or ([] if of_named_loop else named)
        outers = {outer.id for loop in named for outer in self.outwards(loop)[1:]}
        innermost = [loop for loop in named if loop.id not in outers]
        return innermost[0] if len(innermost) == 1 else None

    def outwards(self, loop: LoggedLoop) -> list[LoggedLoop]:
        """The loop, and those around it up to the root."""
        chain = {loop.id: loop}  # by id, since span ids that are used again can make a ring
        while (outer := self.loops.get(loop.outer or ROOT, self.root)).id not in chain:
            loop = chain[outer.id] = outer
        return list({**chain, ROOT: self.root}.values())

    def ref(self, loop: LoggedLoop, *, ends_at_link: bool = False) -> LoopRef:
        if (key := (loop.id, ends_at_link and any(each.is_link for each in self.outwards(loop)))) not in self._refs:
            self._refs[key] = self._new_ref(loop, ends_at_link=ends_at_link)
        return self._refs[key]

    def _new_ref(self, loop: LoggedLoop, *, ends_at_link: bool) -> LoopRef:
        trace_id, ref = self.key if isinstance(self.key, int) else 0, None
        for each in reversed(self.outwards(loop)):
            policy = decode_settings(each.settings)
            kind, loop_id = each.kind, each.id.removeprefix(LINK)
            if each is self.root:
                kind, loop_id = ("trace", f"{trace_id:032x}") if trace_id else ("joined", str(self.key))
            ref = LoopRef(
                kind,
                loop_id,
                trace_id,
                policy,
                each.started_ns,
                each.name,
                outer=None if ends_at_link and each.is_link else ref,
                span_id=None if each.ended_ns and each.is_at_root else LOGGED_SPAN,
                target=each.target,
                shares_budget=each.shares_budget,
            )
        assert ref is not None
        return ref

    def to_checkpoint(self) -> dict[str, Any]:
        last = self.tree.last_ended
        return {
            "loops": [self._save(loop) for loop in self.loops.values()],
            "last_ended": last and (id_in_log(last) if last.key == self.key else LINK + last.id),
            "last_work_ns": self.last_work_ns,
        }

    @classmethod
    def from_checkpoint(cls, key: Key, saved: dict[str, Any]) -> LoggedTree:
        logged = cls(key, 0)
        for each in saved["loops"]:
            described = {field: each[name] for name, field in _SAVED.items()}
            logged.loops[each["id"]] = LoggedLoop(started_ns=each["guard"]["started_ns"], **described)
        logged.root, logged.last_work_ns, logged._refs = logged.loops[ROOT], saved["last_work_ns"], {}
        logged.tree = LoopTree(key, replace(logged.ref(logged.root), span_id=LOGGED_SPAN))
        openings: list[Fact] = []
        endings: list[Fact] = []
        for each in saved["loops"]:
            loop = logged.loops[each["id"]]
            ref, has_ended = replace(logged.ref(loop), span_id=LOGGED_SPAN), bool(loop.ended_ns) and not each["is_open"]
            if loop.is_link:
                openings.append(LoopOpened(ref, 0))
            else:
                has_begun, limits_apply = each["is_open"] or has_ended, each["limits_apply"]
                openings.append(LoopRestored(ref, 0, saved=each["guard"], is_open=has_begun, limits_apply=limits_apply))
            if each.get("quota"):
                openings += _quota_facts(ref, 0, each["quota"])
            if has_ended:
                endings.append(LoopClosed(ref, loop.ended_ns, ending="abandoned"))
        logged._apply(*openings, *sorted(endings, key=lambda fact: fact.time_ns))
        return logged

    def _save(self, loop: LoggedLoop) -> dict[str, Any]:
        counted = self.counts(loop)
        accounts = counted.identity.accounts if counted else ()
        state = counted.state if counted else LoopState(decode_settings(loop.settings), loop.started_ns)
        return {
            **{name: getattr(loop, field) for name, field in _SAVED.items()},
            "is_open": self.is_open(loop),
            "limits_apply": counted is None or counted.limits_apply,
            "limit_ns": None,
            "guard": state.to_dict(),
            "quota": encode_quota_stop(counted.quota, accounts) if counted and accounts else None,
        }

    def _open(self, entry: Entry, opening: Opening) -> None:
        loop = self.loops.get(entry.loop) or self._add_loop(entry, opening)
        if opening.rank > loop.rank:
            loop.kind, loop.rank, loop.settings = opening.kind, opening.rank, opening.settings
            loop.name = opening.name or loop.name
        loop.name = loop.name or opening.name
        if opening.target is not None and (opening.rank >= loop.rank or loop.target is None):
            loop.target = opening.target
        loop.is_at_root |= entry.root_ns is not None and entry.remote_parent is None
        if opening.kind != "trace":
            loop.note_writer(entry.writer)
        self._refs = {}
        self._apply(LoopOpened(self.ref(loop), entry.time_ns, overrules=True))

    def _add_loop(self, entry: Entry, opening: Opening) -> LoggedLoop:
        is_outermost = opening.outer == ROOT
        host = self.host(entry.remote_parent, of_named_loop=opening.kind == "named") if is_outermost else None
        if host:
            host.writer = SEVERAL_WRITERS
        if len(self.loops) >= MAX_LOOPS_IN_A_LOG:
            inner = (loop for loop in self.loops.values() if loop is not self.root)
            del self.loops[min(inner, key=self.is_open).id]
        loop = self.loops[entry.loop] = LoggedLoop(entry.loop, opening.kind, entry.started_ns or entry.time_ns)
        loop.outer, loop.shares_budget = host.id if host else opening.outer, opening.shares_budget
        loop.remote_parent = entry.remote_parent and entry.remote_parent[0]
        return loop

    def _add_work(self, entry: Entry) -> None:
        self.last_work_ns = max(self.last_work_ns, entry.time_ns)
        host = self.host(entry.remote_parent) if entry.loop == ROOT else None
        loop, writer = host or self.loops.get(entry.loop), SEVERAL_WRITERS if host else entry.writer
        if entry.kind == "usage":
            self._add_usage(entry, loop, writer)
        elif loop is not None and entry.kind == "refusal":
            loop.note_writer(writer)
            self._apply(CallRefused(self.ref(loop), entry.time_ns, tool="", reason=""))
        elif loop is not None:
            loop.note_writer(writer)
            score = entry.data and Score(*entry.data)
            self._apply(IterationMade(self.ref(loop), entry.time_ns, started_ns=entry.time_ns, score=score))

    def _add_usage(self, entry: Entry, loop: LoggedLoop | None, writer: str) -> None:
        """`loop` is None if it was dropped to make room. The trace still pays for it."""
        steps, tool_calls, input_tokens, output_tokens, cached_tokens, cost_usd = entry.data
        usage = Usage(input_tokens, output_tokens, cached_tokens, cost_usd=cost_usd)
        chain = self.outwards(loop or self.root)
        for each in chain:
            each.note_writer(writer)
        # The loops around a link are charged by entries of their own.
        ref = self.ref(chain[0], ends_at_link=True)
        if loop is None or entry.is_passed_on:
            ref = LoopRef("named", "", 0, ref.policy, entry.time_ns, outer=ref)  # any loop that is not this tree's
        self._apply(UsageReported(ref, entry.time_ns, usage=usage, steps=steps, tool_calls=tool_calls))
        if any(each.is_link for each in chain):
            self._apply(LoopOpened(self.ref(chain[0]), entry.time_ns))  # back in its place in the trace

    def _apply(self, *facts: Fact) -> None:
        for event in self.tree.apply(facts):
            if isinstance(event, FaultContained):
                raise event.error


def _quota_facts(loop: LoopRef, time_ns: int, data: list[Any]) -> list[Fact]:
    verdict, accounts = decode_verdict(data[0])[0], tuple(map(decode_account, data[1]))
    return [
        IdentitySeen(loop, time_ns, identity=Identity(accounts=accounts)),
        QuotaChecked(loop, time_ns, verdict=verdict),
    ]
