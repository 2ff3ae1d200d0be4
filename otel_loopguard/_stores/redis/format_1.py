"""Makes a tree of a key that 0.1.0 or 0.2.0 wrote: a log of entries, after a checkpoint of the earlier ones."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import fields
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

from ..._core.budget import Budget, Grant
from ..._core.convergence import Convergence, Score, ScoreTrend
from ..._core.decision import Action, Finding, Reason, State
from ..._core.line_fit import LineFit
from ..._core.loops import facts
from ..._core.loops.encoding import save_tree
from ..._core.loops.identity import Identity
from ..._core.loops.loop import Loop
from ..._core.loops.reference import Key, LoopRef
from ..._core.loops.sharing import host_of
from ..._core.loops.tree import LoopTree
from ..._core.policy import Policy
from ..._core.state import GO_ON, LoopState, Verdict
from ..._core.steps import Usage
from .quotas import decode_account

_CLAIM_COUNTS = ("claimed", "succeeded", "failed", "released")
_ROOT = ""
_LINK = "id:"
"""Before a `loopguard.id`, it marks the place in a trace of a loop that has a key of its own."""
_LIFTS = ("reset", "restart", "resume")
_NO_PATIENCE = 10**15
# A setting at its default was not stored. These never change, whatever the defaults of `Policy` become.
_DEFAULTS: dict[str, Any] = {
    "mode": "enforce",
    "unenforced_share": 0,
    "max_iterations": 50,
    "max_steps": 500,
    **dict.fromkeys(("max_tokens", "max_cost_usd", "max_seconds", "target")),
    "patience": 5,
    "warn_after": 3,
    "divergence_patience": 2,
    "divergence_ratio": 1.3,
    "trend_patience": 2.0,
    "flat_gain": 0.95,
    "recovery_steps": 3,
    "min_improvement": 0.0,
    "significance": 0.05,
    "fast_reduction": 0.1,
    "oscillation_scatter": 0.1,
    "gain_smoothing": 0.5,
}
_COUNTS = (
    *("started_ns", "latest_ns", "iterations", "steps", "tool_calls", "refused_calls"),
    *("input_tokens", "output_tokens", "cached_tokens", "cost_usd"),
)


class _Entry(NamedTuple):
    kind: str
    id: str
    time_ns: int
    writer: str
    loop: str = _ROOT
    data: Any = None
    root_ns: int | None = None
    """When the trace's root span began, if the writer had that span."""
    remote_parent: tuple[str, int] | None = None
    epoch: int | None = None
    """The last reset that the writer knew of."""
    is_restored: bool = False
    is_passed_on: bool = False
    """Usage of an inner loop that has a key of its own."""
    started_ns: int | None = None


def imported_tree(key: Key, checkpoint: bytes, lines: list[bytes]) -> bytes:
    """As `save_tree` gives it."""
    past: dict[str, Any] = json.loads(checkpoint) if checkpoint else {"epoch": 0, "retired": 0, "horizon_ns": 0}
    entries = [_Entry(*row) for row in (*past.get("window", ()), *map(json.loads, lines))]
    # After a loss of data, each process wrote back the past that it knew.
    pasts = [past, *(entry.data for entry in entries if entry.kind == "restore")]
    past = max(pasts, key=lambda each: (each["epoch"], each["retired"]))
    # A seeded generator can give a trace id to a later run, which then has the key.
    root_ns = max([past.get("root_ns") or 0, *(entry.time_ns for entry in entries if entry.kind == "root")])
    if (past.get("root_ns") or root_ns) != root_ns:
        past, pasts = {"epoch": 0, "horizon_ns": 0}, []
    entries = [entry for entry in entries if entry.root_ns in (None, root_ns)]
    log = _Log(key, past, min((entry.time_ns for entry in entries if entry.time_ns), default=0))
    for each in pasts:
        if each["epoch"] == past["epoch"]:
            log.remember(each)
    for entry in _in_order(entries):
        log.add(entry)
    log.tree.root_ns = root_ns or None
    return save_tree(log.finished())


def _in_order(entries: list[_Entry]) -> Iterator[_Entry]:
    """Between one lifted stop and the next, work counted in the order in which it ended."""
    for is_lift, group in groupby(entries, lambda entry: entry.kind in _LIFTS):
        arrived = list(group)
        yield from arrived if is_lift else (entry for _, entry in sorted(_timed(arrived), key=itemgetter(0)))


def _timed(entries: list[_Entry]) -> Iterator[tuple[int, _Entry]]:
    """Whatever the clocks said, a loop opened before its work, and anything but work took effect as it arrived."""
    opened_ns, latest_ns = {_ROOT: 0}, 0
    for entry in entries:
        if entry.kind == "open":
            time_ns = 0 if entry.loop == _ROOT else entry.time_ns
            opened_ns.setdefault(entry.loop, time_ns)
        elif entry.kind in ("claim", "verdict", "brake", "stop"):
            time_ns = latest_ns
        else:
            time_ns = max(entry.time_ns, opened_ns.get(entry.loop, 0))
        latest_ns = max(latest_ns, time_ns)
        yield time_ns, entry


class _Log:
    """Turns entries into facts."""

    def __init__(self, key: Key, past: dict[str, Any], started_ns: int) -> None:
        self._key, self._epoch, self._horizon_ns = key, past["epoch"], past["horizon_ns"]
        root = LoopRef.of_tree(key, _policy("{}"), started_ns)
        self.tree = LoopTree({root.id: Loop.begin(root)}, root.id)
        self._refs, self._ranks = {_ROOT: root}, {_ROOT: 0}
        self._announced: dict[str, tuple[Verdict, int]] = {}
        self._lifted_ns: dict[str, int] = {}
        self._claims: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._has_root_span = False
        saved_loops = past["base"]["loops"] if past.get("base") else []
        for saved in saved_loops:
            self._restore(saved)
        for saved in sorted(saved_loops, key=lambda each: each["ended_ns"]):
            if saved["ended_ns"] and not saved["is_open"]:
                self._close(saved["id"], saved["ended_ns"])

    def remember(self, past: dict[str, Any]) -> None:
        for name, counts in past.get("claims", {}).items():
            self._count_claims(name, Counter(dict(zip(_CLAIM_COUNTS, counts, strict=True))) | self._claims[name])
        for loop_id, (data, *_) in past.get("announced", {}).items():
            self._announce(loop_id, data)

    def add(self, entry: _Entry) -> None:
        kind, loop_id, time_ns = entry.kind, entry.loop, entry.time_ns
        is_from_before = entry.epoch is not None and entry.epoch < self._epoch
        if entry.is_restored and kind not in ("open", "end") and (is_from_before or time_ns <= self._horizon_ns):
            return
        if is_from_before and (kind == "verdict" or (kind in ("iteration", "usage") and time_ns < self._epoch)):
            return
        if kind != "open" and loop_id == _ROOT and (host := self._host(entry)):
            loop_id = host.ref.id
        if kind == "open":
            self._open(entry, *entry.data)
        elif kind == "usage":
            self._add_usage(entry, loop_id)
        elif kind == "claim":
            self._claim(*entry.data)
        elif kind == "verdict" and time_ns >= self._lifted_ns.get(loop_id, 0):
            self._announce(loop_id, entry.data)
        elif loop_id in self._refs:
            self._add_to_loop(entry, loop_id)

    def finished(self) -> LoopTree:
        """With the verdicts that were announced, which include the detectors'."""
        for loop_id, (said, iteration) in self._announced.items():
            if (loop := self._loop(loop_id)) is None:
                continue
            state = loop.state
            if said.action is Action.STOP and (said.is_stopped or not state.verdict.is_stopped):
                is_forced = state.is_enforced or said.reason == Reason.MANUAL
                state.verdict = said._replace(is_stopped=said.is_stopped and is_forced)
            elif said.action is Action.WARN and state.verdict.finding is None and not state.trend:
                state.warn(said.finding)
            elif said.action is Action.WARN and state.trend and state.trend.best_iteration <= iteration:
                state.warn(state.verdict.finding or said.finding)
        for loop in self.tree.loops.values():
            loop.announced = loop.verdict()
        self.tree.is_observed = any(self._ranks.values())
        return self.tree

    def _loop(self, loop_id: str) -> Loop | None:
        return self.tree.root if loop_id == _ROOT else self.tree.loops.get(loop_id)

    def _ref(self, loop_id: str | None) -> LoopRef:
        """As it is now, inside the loops around it as they are now."""
        ref = self._refs.get(loop_id or _ROOT, self._refs[_ROOT])
        if ref.outer is None:
            return ref
        outer_id = _LINK + ref.outer.id if ref.outer.kind == "joined" else ref.outer.id
        return ref.replace(outer=self._ref(_ROOT if ref.outer.outer is None else outer_id))

    def _host(self, entry: _Entry, *, is_named: bool = False) -> Loop | None:
        parent = entry.remote_parent
        return host_of(self.tree, (int(parent[0], 16), parent[1]), is_named=is_named) if parent else None

    def _open(self, entry: _Entry, kind: Any, name: str | None, settings: str, *rest: Any) -> None:
        target, rank, outer_id, shares_budget = rest
        loop_id, trace_id = entry.loop, self._key if isinstance(self._key, int) else 0
        if (ref := self._refs.get(loop_id)) is None:
            host = self._host(entry, is_named=kind == "named") if outer_id == _ROOT else None
            outer, parent = self._ref(host.ref.id if host else outer_id), entry.remote_parent
            started_ns = entry.started_ns or entry.time_ns
            ref = LoopRef(kind, loop_id.removeprefix(_LINK), trace_id, _policy(settings), started_ns, outer=outer)
            ref = ref.replace(shares_budget=shares_budget, remote_parent=parent and (int(parent[0], 16), parent[1]))
        if rank > self._ranks.get(loop_id, 0):
            self._ranks[loop_id], ref = rank, ref.replace(policy=_policy(settings), name=name or ref.name)
        if target is not None and (rank == self._ranks.get(loop_id) or ref.target is None):
            ref = ref.replace(target=target)
        self._has_root_span |= loop_id == _ROOT and entry.root_ns is not None and entry.remote_parent is None
        # The ids of root spans were not stored.
        self._refs[loop_id] = ref.replace(
            title=ref.name or ref.title, span_id=int(loop_id, 16) if kind in ("named", "agent") else 0
        )
        self.tree.apply([facts.LoopOpened(self._ref(loop_id), entry.time_ns, overrules=True)])

    def _restore(self, saved: dict[str, Any]) -> None:
        loop_id, state = saved["id"], saved["guard"]
        parent = saved["remote_parent"] and (saved["remote_parent"], 0)
        opening = _Entry("open", "", state["started_ns"], "", loop_id, remote_parent=parent)
        settings = saved["rules"], saved["target"], saved["rank"], saved["outer"] or None, saved["lends_steps"]
        self._open(opening, saved["kind"], saved["name"], *settings)
        self._has_root_span |= loop_id == _ROOT and saved["is_at_root"]
        if (loop := self._loop(loop_id)) is None:
            return
        if saved["is_open"] or saved["ended_ns"]:
            self.tree.apply([facts.UsageReported(self._ref(loop_id), 0, usage=None, steps=0, tool_calls=0)])
        loop.limits_apply = saved["limits_apply"]
        _restore_state(loop.state, state)
        if saved.get("quota"):
            self._stop_by_quota(loop, saved["quota"])

    def _add_to_loop(self, entry: _Entry, loop_id: str) -> None:
        kind, ref, time_ns, loop = entry.kind, self._ref(loop_id), entry.time_ns, self._loop(loop_id)
        # A worker's last span did not end a trace whose root span was open elsewhere.
        if kind == "end" and (loop_id != _ROOT or entry.root_ns is not None or not self._has_root_span):
            self._close(loop_id, time_ns)
        elif kind == "iteration":
            self.tree.apply([facts.IterationMade(ref, time_ns, score=entry.data and Score(*entry.data))])
        elif kind == "refusal" and loop:
            loop.state.add_refusal()
        elif kind == "quota" and loop:
            self._stop_by_quota(loop, entry.data)
        elif kind in ("brake", "stop"):
            finding = _finding(entry.data) if entry.data else facts.MANUAL_STOP
            self.tree.apply([facts.StopRequested(ref, time_ns, finding=finding)])
        elif kind in _LIFTS:
            is_resume = kind == "resume"
            grant = Grant(**entry.data) if is_resume else None
            lift = facts.ResumeRequested(ref, time_ns, grant=grant) if grant else facts.ResetRequested(ref, time_ns)
            self.tree.apply([lift])
            for each in [loop] if loop and is_resume else self.tree.within(ref):
                lifted = _ROOT if each is self.tree.root else each.ref.id
                self._announced.pop(lifted, None)
                self._lifted_ns[lifted] = time_ns
                for name in [] if is_resume else [name for name in self._claims if name.startswith(f"{lifted}/")]:
                    del self._claims[name]
            if kind == "reset":
                self._epoch = max(self._epoch + 1, time_ns)

    def _close(self, loop_id: str, time_ns: int) -> None:
        self.tree.apply([facts.LoopClosed(self._ref(loop_id), time_ns)])
        if loop_id == _ROOT and self._has_root_span:
            self._refs[_ROOT] = self._refs[_ROOT].replace(span_id=None)

    def _add_usage(self, entry: _Entry, loop_id: str) -> None:
        steps, tool_calls, input_tokens, output_tokens, cached_tokens, cost_usd = entry.data
        ref = placed = self._ref(loop_id)
        if ref.is_in_a_joined_loop and isinstance(self._key, int):
            ref = _up_to_link(ref)  # the loops around a link were charged by entries of their own
        if loop_id not in self._refs or entry.is_passed_on:
            ref = LoopRef("named", "", 0, ref.policy, entry.time_ns, outer=ref)  # any loop that is not this tree's
        usage = Usage(input_tokens, output_tokens, cached_tokens, cost_usd=cost_usd)
        self.tree.apply([facts.UsageReported(ref, entry.time_ns, usage=usage, steps=steps, tool_calls=tool_calls)])
        if loop := self.tree.own(placed):
            loop.describe(placed)

    def _claim(self, name: str, limit_or_event: int | str) -> None:
        counts = self._claims[name]
        was_claimed = counts["claimed"] > counts["succeeded"] + counts["failed"]
        if isinstance(limit_or_event, int):
            counts["claimed"] += _held(counts) < limit_or_event
        elif limit_or_event == "released":
            counts["released"] += 1
        elif limit_or_event == "failed":
            counts["failed"] += was_claimed
        else:
            counts.update(claimed=not was_claimed, succeeded=1)
        self._count_claims(name, counts)

    def _count_claims(self, name: str, counts: Counter[str]) -> None:
        loop_id, _, call = name.partition("/")
        key, self._claims[name] = int.from_bytes(bytes.fromhex(call), "big", signed=True), counts
        (self._loop(loop_id) or self.tree.root).limited_calls.imported[key] = _held(counts)

    def _announce(self, loop_id: str, data: list[Any]) -> None:
        old, new = self._announced.get(loop_id, (GO_ON, 0))[0], _verdict(*data[:3])
        if old.action is not Action.STOP or (new.is_stopped and (not old.is_stopped or new.reason == Reason.MANUAL)):
            self._announced[loop_id] = new, data[3]

    @staticmethod
    def _stop_by_quota(loop: Loop, data: list[Any]) -> None:
        loop.quota, loop.identity = _verdict(*data[0][:3]), Identity(accounts=tuple(map(decode_account, data[1])))


def _up_to_link(ref: LoopRef) -> LoopRef:
    return ref.replace(outer=None if ref.kind == "joined" or ref.outer is None else _up_to_link(ref.outer))


def _policy(stored: str) -> Policy:
    settings = {**_DEFAULTS, **json.loads(stored)}
    if settings["patience"] == _NO_PATIENCE:
        settings["patience"] = None

    def part(kind: type[Budget | Convergence]) -> Any:
        return kind(**{each.name: settings[each.name] for each in fields(kind) if each.name in settings})

    mode, share = settings["mode"], settings["unenforced_share"]
    return Policy(mode=mode, unenforced_share=share, budget=part(Budget), convergence=part(Convergence))


def _finding(row: list[Any]) -> Finding:
    return Finding(reason=row[0], message=row[1], advice=row[2], evidence=dict(row[3]))


def _held(counts: Counter[str]) -> int:
    return counts["claimed"] - max(counts["failed"], counts["released"])


def _verdict(action: str, finding: list[Any] | None, is_stopped: bool) -> Verdict:
    return Verdict(Action(action), _finding(finding), is_stopped) if finding else GO_ON


def _restore_state(state: LoopState, saved: dict[str, Any]) -> None:
    if saved.get("granted"):
        state.resume(Grant(**saved["granted"]), state.started_ns)
    for name in _COUNTS:
        setattr(state, name, saved.get(name, 0))
    state.verdict = _verdict(saved["action"], saved["finding"], saved["is_stopped"])
    state._is_last_scored = saved["is_last_scored"]
    state._trend_warning = saved["warning"] and _finding(saved["warning"])
    if (trend := saved["trajectory"]) is not None:
        fits = {name: trend[name] and LineFit(*trend[name].values()) for name in ("overall", "since_progress")}
        trend = {**trend, **fits, "state": State(trend["state"]), "settings": state.convergence}
        names = (name for name in ScoreTrend.__struct_fields__ if name.lstrip("_") in trend)
        state.trend = ScoreTrend(**{name: trend[name.lstrip("_")] for name in names})
