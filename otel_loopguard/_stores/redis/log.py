"""One log, as a process holds it: the newest entries, a checkpoint of those before them, and what was announced.

Entries reach the server in one order, which every process sees. They are counted in the order of their spans' ends,
so that a slow writer does not turn steady progress into a see-saw.
"""

from __future__ import annotations

import copy
from bisect import insort
from operator import attrgetter
from typing import Any, NamedTuple

from ..._engine.decision import Action, Reason
from ..._engine.state import GO_ON, LoopState, Verdict
from ..._loops.reference import Key
from .claims import LoggedClaims
from .entries import LINK, ROOT, STOPS, Entry, Opening, decode_verdict, encode_verdict, entry_id
from .logged_tree import MAX_LOOPS_IN_A_LOG, LoggedTree

WINDOW = 64
"""An entry can be this many late, and still be put in its place."""
TREND_REASONS = (Reason.STALLED, Reason.OSCILLATING, Reason.DIVERGING)
_CLOCK_SKEW_NS = 5_000_000_000


class Announcement(NamedTuple):
    """A verdict that one process has told its outputs of. A stop holds from then on, whatever comes in late."""

    verdict: Verdict = GO_ON
    iteration: int = 0
    id: str = ""
    writer: str = ""


class LoopLog:
    def __init__(self, key: Key) -> None:
        self.key = key
        self.epoch = 0
        """Rises with each reset, and when a new trace takes the id of an old one."""
        self.root_ns: int | None = None
        self.window: list[Entry] = []
        self.lifts: list[Entry] = []
        """The latest entries that resumed or restarted a loop."""
        self.claims = LoggedClaims()
        self._announced: dict[str, Announcement] = {}
        self._checkpoint: dict[str, Any] | None = None
        self._retired = self._horizon_ns = 0
        self._logged: LoggedTree | None = None

    @property
    def is_empty(self) -> bool:
        return not self.window and self._checkpoint is None

    @property
    def logged(self) -> LoggedTree:
        if self._logged is None:
            self._logged = self._add_up(self.window)
        return self._logged

    def add(self, entry: Entry) -> None:
        if entry.kind == "restore":
            self._restore(entry.data)
        elif entry.kind == "root":
            self._begin_trace(entry.time_ns)
        elif self._is_outdated(entry):
            return
        elif entry.kind == "verdict":
            host = self.logged.host(entry.remote_parent) if entry.loop == ROOT else None
            loop_id = host.id if host else entry.loop
            if entry.time_ns >= self.lifted_ns(loop_id):
                self._announce(loop_id, Announcement(*decode_verdict(entry.data), entry.id, entry.writer))
        elif entry.kind == "claim":
            self.claims.add(entry)
        elif entry.kind in ("resume", "restart"):
            self._lift(entry)
        elif entry.kind == "reset":
            # It takes effect where it arrives, whatever the clock of the operator's machine says.
            self._retire([*self.window, entry], [])
            self._begin_epoch(entry.time_ns)
        else:
            self._insert(entry)

    def announcement(self, loop_id: str) -> Announcement:
        return self._announced.get(loop_id) or Announcement()

    def last_lift(self, loop_id: str) -> Entry | None:
        """The entry that last resumed this loop, or restarted it or one around it."""
        if not self.lifts or (loop := self.logged.loops.get(loop_id)) is None:
            return None
        around = [each.id for each in self.logged.outwards(loop)]
        lifts = reversed(self.lifts)
        return next((each for each in lifts if each.loop in (around if each.kind == "restart" else [loop_id])), None)

    def lifted_ns(self, loop_id: str) -> int:
        """A verdict from before then no longer holds."""
        return lift.time_ns if (lift := self.last_lift(loop_id)) else 0

    def verdict(self, loop_id: str, state: LoopState, *, trusts_trend: bool) -> Verdict:
        """What the counts say, weighed against what has been announced, which includes every detector's verdict."""
        announcement, is_enforced = self.announcement(loop_id), state.policy.mode == "enforce"
        said, counted = announcement.verdict, state.verdict
        if said.is_stopped and not is_enforced and said.reason != Reason.MANUAL:
            said = said._replace(is_stopped=False)  # by a worker that had not yet read the loop's settings
        if counted.reason in TREND_REASONS and not trusts_trend:
            limit = state.reached_limit()
            counted = Verdict(Action.STOP, limit, is_enforced) if limit else said
        if said.action is Action.STOP and (said.is_stopped or not counted.is_stopped):
            return said
        if counted.action is Action.CONTINUE and said.action is Action.WARN and said.reason not in TREND_REASONS:
            # A detector's warning stands until its process lifts it, or the loop makes measured progress.
            has_progressed = state.trend is not None and state.trend.best_iteration > announcement.iteration
            return counted if has_progressed else said
        return counted

    def copy(self) -> LoopLog:
        other = copy.copy(self)
        other.window, other._announced = self.window.copy(), self._announced.copy()
        other.claims = self.claims.copy()
        is_quicker = self._logged is not None and len(self._logged.loops) < len(self.window) / 4
        other._logged = LoggedTree.from_checkpoint(self.key, self.logged.to_checkpoint()) if is_quicker else None
        return other

    def to_checkpoint(self) -> dict[str, Any]:
        return {**self._save_past(), "window": self.window}

    @classmethod
    def from_checkpoint(cls, key: Key, saved: dict[str, Any]) -> LoopLog:
        log = cls(key)
        log._load_past(saved)
        log._merge(saved)
        log.window = [Entry.from_row(row) for row in saved["window"]]
        return log

    def entries_to_restore(self, writer: str) -> list[Entry]:
        """All that is known, for a server that has lost it. What several processes restore is merged."""
        past = self._save_past()
        head = Entry("restore", entry_id("restore", past), 0, writer, data=past)
        return [head, *(entry._replace(epoch=self.epoch, is_restored=True) for entry in self.window)]

    def _is_outdated(self, entry: Entry) -> bool:
        if entry.root_ns is not None and self.root_ns is not None and entry.root_ns != self.root_ns:
            return True
        is_from_before = entry.epoch is not None and entry.epoch < self.epoch
        if entry.is_restored and entry.kind not in ("open", "end"):  # which a reset does not undo
            return is_from_before or entry.time_ns <= self._horizon_ns
        if entry.kind in ("iteration", "usage"):
            return is_from_before and entry.time_ns < self.epoch
        return is_from_before and entry.kind == "verdict"

    def _insert(self, entry: Entry) -> None:
        window = self.window
        if entry.kind in STOPS and window:
            entry = entry._replace(time_ns=max(entry.time_ns, window[-1].time_ns))
        elif entry.kind == "open" and not entry.loop.startswith(LINK):
            entry = self._after_stops(entry)
        insort(window, entry, key=attrgetter("time_ns"))
        is_in_order = len(window) > 1 and window[-1] is entry
        if not is_in_order or (entry.kind == "open" and any(entry.loop in _needs(each) for each in window)):
            self._logged = None
        elif self._logged is not None:
            self._logged.add(entry)
        if len(window) >= 2 * WINDOW:
            cut = WINDOW + (window[WINDOW].kind == "iteration")  # which stays with the usage of its span
            self._retire(window[:cut], window[cut:])

    def _after_stops(self, opening: Entry) -> Entry:
        """An agent is first known by its first call. As in memory, a stop from before then is not its own."""
        stopped_ns = next((each.time_ns for each in reversed(self.window) if each.kind in STOPS), 0)
        if stopped_ns <= opening.time_ns or opening.loop in self.logged.loops:
            return opening
        return opening._replace(time_ns=stopped_ns, started_ns=opening.started_ns or opening.time_ns)

    def _lift(self, entry: Entry) -> None:
        """Like a reset, it takes effect where it arrives."""
        horizon_ns = self.window[-1].time_ns if self.window else self._horizon_ns
        entry = entry._replace(time_ns=max(entry.time_ns, horizon_ns, *(each.time_ns + 1 for each in self.lifts[-1:])))
        self._retire([*self.window, entry], [])
        self._horizon_ns, self.lifts = horizon_ns, [*self.lifts[1 - MAX_LOOPS_IN_A_LOG :], entry]
        for loop_id in self.logged.loops:
            if self.last_lift(loop_id) is entry:
                self._announced[loop_id] = Announcement(id=entry.id)
                if entry.kind == "restart":
                    self.claims.forget(loop_id)

    def _retire(self, entries: list[Entry], rest: list[Entry]) -> None:
        self._checkpoint = self._add_up(entries).to_checkpoint()
        self._retired += len(entries)
        self._horizon_ns = entries[-1].time_ns if rest else 0
        self.window = rest
        # The tree still holds the loops that the log has dropped.
        if not rest or (self._logged is not None and len(self._logged.tree.loops) > MAX_LOOPS_IN_A_LOG):
            self._logged = None

    def _add_up(self, entries: list[Entry]) -> LoggedTree:
        if self._checkpoint is not None and any(each["id"] == ROOT for each in self._checkpoint["loops"]):
            logged = LoggedTree.from_checkpoint(self.key, self._checkpoint)
        else:
            logged = LoggedTree(self.key, entries[0].time_ns if entries else 0)
        openings: dict[str | None, list[Entry]] = {}
        for entry in self.window:
            if entry.kind == "open" and not entry.loop.startswith(LINK):
                openings.setdefault(entry.loop, []).append(entry)
        opened: set[str] = set()

        def add(entry: Entry) -> None:
            # Whatever the clocks say, a loop is opened before the work in it.
            for loop_id in _needs(entry):
                for opening in openings.pop(loop_id, ()):
                    add(opening)
            if entry.id not in opened:
                logged.add(entry)
            if entry.kind == "open":
                opened.add(entry.id)

        for entry in entries:
            add(entry)
        return logged

    def _begin_trace(self, root_ns: int) -> None:
        if self.root_ns is not None and root_ns <= self.root_ns:
            return
        if self.root_ns is not None or 0 < self.logged.last_work_ns < root_ns - _CLOCK_SKEW_NS:
            self.window = [entry for entry in self.window if entry.time_ns >= root_ns and entry.root_ns is None]
            self._checkpoint = self._logged = None
            self._horizon_ns = 0
            self._begin_epoch(root_ns)
        self.root_ns = root_ns

    def _begin_epoch(self, time_ns: int) -> None:
        self.epoch, self._announced, self.lifts, self.claims = max(self.epoch + 1, time_ns), {}, [], LoggedClaims()

    def _announce(self, loop_id: str, new: Announcement) -> None:
        old = self.announcement(loop_id).verdict
        is_firmer = new.verdict.is_stopped and (not old.is_stopped or new.verdict.reason == Reason.MANUAL != old.reason)
        if old.action is not Action.STOP or is_firmer:
            self._announced[loop_id] = new
            if len(self._announced) > 2 * MAX_LOOPS_IN_A_LOG:
                self._announced = {name: each for name, each in self._announced.items() if name in self.logged.loops}

    def _restore(self, saved: dict[str, Any]) -> None:
        if (saved["epoch"], saved["retired"]) > (self.epoch, self._retired):
            if saved["epoch"] > self.epoch:
                self._begin_epoch(saved["epoch"])
            self._load_past(saved)
            self._logged = None
            self.window = [
                entry for entry in self.window if entry.time_ns > self._horizon_ns and not self._is_outdated(entry)
            ]
        if saved["epoch"] == self.epoch:
            self.root_ns = self.root_ns or saved["root_ns"]
            self._merge(saved)

    def _save_past(self) -> dict[str, Any]:
        return {
            "epoch": self.epoch,
            "root_ns": self.root_ns,
            "base": self._checkpoint,
            "retired": self._retired,
            "horizon_ns": self._horizon_ns,
            "lifts": self.lifts,
            "claims": self.claims.to_checkpoint(),
            "announced": {
                loop_id: [encode_verdict(each.verdict, each.iteration), each.id, each.writer]
                for loop_id, each in self._announced.items()
            },
        }

    def _load_past(self, saved: dict[str, Any]) -> None:
        self.epoch, self.root_ns, self._checkpoint = saved["epoch"], saved["root_ns"], saved["base"]
        self._retired, self._horizon_ns = saved["retired"], saved["horizon_ns"]

    def _merge(self, saved: dict[str, Any]) -> None:
        """Of two processes that remember the log, only the one that saw the last lift knows what still holds."""
        self.claims.merge(saved.get("claims", {}))
        lifts = [Entry.from_row(row) for row in saved.get("lifts", ())]
        ours, theirs = (each[-1].time_ns if each else 0 for each in (self.lifts, lifts))
        if theirs > ours:
            self.lifts, self._announced = lifts, {}
        if theirs >= ours:
            for loop_id, (data, announcement_id, writer) in saved["announced"].items():
                self._announce(loop_id, Announcement(*decode_verdict(data), announcement_id, writer))


def save_with_verdict(counts: LoopState, verdict: Verdict, *, is_from_detectors: bool = False) -> dict[str, Any]:
    """For `LoopState.from_dict`."""
    action, finding, is_stopped, _ = encode_verdict(verdict, 0)
    warning = finding if verdict.action is Action.WARN and not is_from_detectors else None
    return {**counts.to_dict(), "action": action, "finding": finding, "is_stopped": is_stopped, "warning": warning}


def _needs(entry: Entry) -> tuple[str | None, ...]:
    """The loops that an entry names, other than one that it opens."""
    named = Opening(*entry.data).outer if entry.kind == "open" else entry.loop
    return named, entry.remote_parent and entry.remote_parent[0]
