"""The loops that a run of entries adds up to. Deterministic: the same entries give the same loops in any process."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import Any

from ..._engine.convergence import Score
from ..._engine.decision import Action
from ..._engine.guard import Guard
from ..._engine.steps import Usage
from .entries import LINK, WHOLE, Entry, policy_from
from .snapshot import dump_guard, load_guard

MAX_LOOPS_IN_A_TRACE = 128
SEVERAL = "*"


@dataclass(slots=True)
class SharedLoop:
    id: str
    kind: str
    guard: Guard = field(repr=False)
    rules: str = "{}"
    rank: int = 0
    """How good a claim the opener had to set the name, rules and target."""
    name: str | None = None
    target: float | None = None
    outer: str | None = None
    lends_steps: bool = False
    """Whether its steps count towards the trace's limit."""
    limits_apply: bool = False
    is_open: bool = False
    is_braked: bool = False
    is_at_root: bool = False
    """Opened in the process that has the trace's root span."""
    remote_parent: str | None = None
    ended_ns: int = 0
    limit_ns: int | None = None
    """When its own usage reached a limit."""
    writer: str | None = None
    """The one process whose own view of the loop is complete, or else SEVERAL."""


_SAVED = tuple(each.name for each in fields(SharedLoop) if each.name != "guard")


class Fold:
    __slots__ = ("last_ended", "last_work_ns", "loops")

    def __init__(self) -> None:
        self.loops: dict[str, SharedLoop] = {}
        self.last_ended: str | None = None
        self.last_work_ns = 0

    def apply(self, entry: Entry) -> None:
        if entry.kind == "open":
            self._open(entry)
        elif entry.kind in ("iteration", "usage"):
            self._work(entry)
        elif entry.kind == "end":
            self._end(entry)
        elif entry.kind == "brake":
            whole = self._whole(entry)
            whole.is_braked = True
            for loop in self.loops.values():
                if loop.is_open or loop is whole:
                    loop.guard.stop_by_hand()
                    loop.writer = SEVERAL
        elif entry.kind == "reset":
            for loop in self.loops.values():
                loop.guard, loop.writer = _new_guard(loop.rules, entry.time_ns), SEVERAL
                loop.is_braked = False

    def host(self, via: Any, *, of_named_loop: bool = False) -> SharedLoop | None:
        """The named loop in another process that work under a remote parent belongs to.

        The parent is often a span inside that loop, of which the log knows nothing. Then it is the innermost
        named loop that was open when the work began, unless several are open side by side.
        """
        if via is None:
            return None
        parent, began_ns = via
        if (exact := self.loops.get(parent)) and exact.kind == "named":
            return exact
        named = [
            loop
            for loop in self.loops.values()
            if loop.kind == "named" and (loop.is_open or loop.ended_ns > began_ns) and loop.remote_parent != parent
        ]
        # Workers' own named loops are siblings far more often than one is inside the other.
        named = [loop for loop in named if loop.is_at_root] or ([] if of_named_loop else named)
        outers = {outer.id for loop in named for outer in self.around(loop) if outer is not loop}
        innermost = [loop for loop in named if loop.id not in outers]
        return innermost[0] if len(innermost) == 1 else None

    def around(self, loop: SharedLoop | None) -> Iterator[SharedLoop]:
        """The loop, and then those that enclose it."""
        for _ in self.loops:  # reused span ids can make a ring
            if loop is None:
                return
            yield loop
            loop = None if loop.outer is None else self.loops.get(loop.outer)

    def dump(self) -> dict[str, Any]:
        loops = [
            {**{name: getattr(loop, name) for name in _SAVED}, "guard": dump_guard(loop.guard)}
            for loop in self.loops.values()
        ]
        return {"loops": loops, "last_ended": self.last_ended, "last_work_ns": self.last_work_ns}

    @classmethod
    def load(cls, saved: dict[str, Any] | None) -> Fold:
        fold = cls()
        if saved is not None:
            fold.last_ended, fold.last_work_ns = saved["last_ended"], saved["last_work_ns"]
            for each in saved["loops"]:
                loop = SharedLoop(guard=_new_guard(each["rules"], 0), **{name: each[name] for name in _SAVED})
                load_guard(loop.guard, each["guard"])
                fold.loops[loop.id] = loop
        return fold

    def _whole(self, entry: Entry) -> SharedLoop:
        return self.loops.get(WHOLE) or self._add(WHOLE, "trace", entry.time_ns)

    def _add(self, loop_id: str, kind: str, started_ns: int) -> SharedLoop:
        if len(self.loops) >= MAX_LOOPS_IN_A_TRACE:
            inner = (loop for loop in self.loops.values() if loop.id != WHOLE)
            del self.loops[min(inner, key=lambda loop: (loop.is_open, loop.id == self.last_ended)).id]
        loop = self.loops[loop_id] = SharedLoop(loop_id, kind, _new_guard("{}", started_ns))
        return loop

    def _add_inside(self, entry: Entry, kind: str, outer: str | None, *, lends_steps: bool) -> SharedLoop:
        host = self.host(entry.via, of_named_loop=kind == "named") if outer == WHOLE else None
        loop = self._add(entry.loop, kind, entry.time_ns)
        loop.outer, loop.lends_steps = host.id if host else outer, lends_steps
        loop.remote_parent = entry.via and entry.via[0]
        if host:
            host.writer = SEVERAL
        elif lends_steps and outer == WHOLE:
            self._whole(entry).limits_apply = True
        return loop

    def _open(self, entry: Entry) -> None:
        kind, name, rules, target, rank, outer, lends_steps = entry.data
        policy = policy_from(rules)
        loop = self.loops.get(entry.loop) or self._add_inside(entry, kind, outer, lends_steps=lends_steps)
        if rank > loop.rank:
            loop.kind, loop.rank, loop.rules, loop.guard.policy = kind, rank, rules, policy
            loop.name = name or loop.name
            if loop.guard.trajectory:
                loop.guard.trajectory._settings = policy.convergence
        elif loop.name is None:
            loop.name = name
        if target is not None and (rank >= loop.rank or loop.target is None):
            loop.target = target
        loop.is_at_root |= entry.root_ns is not None and entry.via is None
        if kind != "trace":
            loop.is_open = loop.limits_apply = True
            _note_writer(loop, entry.writer)

    def _work(self, entry: Entry) -> None:
        self.last_work_ns = max(self.last_work_ns, entry.time_ns)
        host = self.host(entry.via) if entry.loop == WHOLE else None
        loop = host or (self._whole(entry) if entry.loop == WHOLE else self.loops.get(entry.loop))
        writer = SEVERAL if host else entry.writer
        if loop is None:  # it was dropped to make room, but the trace still pays for it
            if entry.kind == "usage":
                self._add_usage(self._whole(entry), entry, writer, counts_steps=False)
            return
        if loop.id == WHOLE:
            loop.is_open = loop.limits_apply = True
        if entry.kind == "usage":
            self._add_usage(loop, entry, writer, counts_steps=True)
            return
        _note_writer(loop, writer)
        score = entry.data and Score(*entry.data)
        trajectory = loop.guard.trajectory
        if score and trajectory and score.higher_is_better != trajectory.higher_is_better:
            score = None
        if score and score.target is None:
            score.target = loop.target
        guard = loop.guard
        if loop.limit_ns == entry.time_ns:
            # The same span's usage reached a limit, and a met target outranks that.
            guard.action, guard.finding, guard.is_stopped = Action.CONTINUE, None, False
        guard.add_iteration(score, entry.time_ns)

    def _add_usage(self, loop: SharedLoop, entry: Entry, writer: str, *, counts_steps: bool) -> None:
        steps, tool_calls, input_tokens, output_tokens, cached_tokens, cost_usd = entry.data
        usage = Usage(input_tokens, output_tokens, cached_tokens, cost_usd=cost_usd)
        inner, was_stopped = None, loop.guard.action is Action.STOP
        for each in self.around(loop):
            if not counts_steps or (inner and each.id == WHOLE and not inner.lends_steps):
                steps = 0
            _note_writer(each, writer)
            each.guard.add_usage(usage, steps, tool_calls)
            if each.limits_apply and not each.id.startswith(LINK):
                each.guard.check_budget(entry.time_ns)
            inner = each
        if loop.guard.action is Action.STOP and not was_stopped:
            loop.limit_ns = entry.time_ns

    def _end(self, entry: Entry) -> None:
        loop = self.loops.get(entry.loop)
        # A worker's last span does not end a loop whose root is open elsewhere.
        if loop and loop.is_open and (entry.root_ns is not None or not loop.is_at_root):
            loop.is_open, loop.ended_ns, self.last_ended = False, entry.time_ns, loop.id
            loop.guard.check_budget(entry.time_ns)


def _note_writer(loop: SharedLoop, writer: str) -> None:
    loop.writer = writer if loop.writer in (None, writer) else SEVERAL


def _new_guard(rules: str, started_ns: int) -> Guard:
    return Guard(policy_from(rules), started_ns, _no_detector_runs)


def _no_detector_runs(error: Exception) -> None:
    raise error
