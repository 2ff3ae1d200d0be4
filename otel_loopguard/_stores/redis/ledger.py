"""One log, as a process holds it: the newest entries, and the sum of those before them.

Entries reach the server in one order, which every process sees. They are folded in the order of their spans'
ends, so that a slow writer does not turn steady progress into a see-saw.
"""

from __future__ import annotations

import copy
from bisect import insort
from operator import attrgetter
from typing import Any, NamedTuple

from ..._engine.decision import ADVICE_PREFIX, Action, Decision, Finding, Reason
from .entries import LINK, WHOLE, Entry, dump_finding, entry_id, load_finding
from .fold import MAX_LOOPS_IN_A_TRACE, Fold, SharedLoop

WINDOW = 64
"""An entry can be this many late, and still be put in its place."""
_CLOCK_SKEW_NS = 5_000_000_000
_BY_TIME = attrgetter("time_ns")
_TRENDS = (Reason.STALLED, Reason.OSCILLATING, Reason.DIVERGING)


class Verdict(NamedTuple):
    action: Action = Action.CONTINUE
    finding: Finding | None = None
    is_stopped: bool = False

    @classmethod
    def of(cls, decision: Decision) -> Verdict:
        if decision.reason is None:
            return cls()
        advice = decision.advice.removeprefix(ADVICE_PREFIX)
        finding = Finding(reason=decision.reason, message=decision.message, advice=advice, evidence=decision.evidence)
        return cls(decision.action, finding, decision.should_stop)

    @property
    def summary(self) -> tuple[Action, str | None, bool]:
        """What must change for a verdict to be announced."""
        return self.action, self.finding.reason if self.finding else None, self.is_stopped

    @property
    def is_manual(self) -> bool:
        return self.finding is not None and self.finding.reason == Reason.MANUAL

    @property
    def is_a_trend(self) -> bool:
        return self.finding is not None and self.finding.reason in _TRENDS


GO_ON = Verdict()


class Announcement(NamedTuple):
    """A verdict that one process has told its outputs of. A stop holds from then on, whatever comes in late."""

    verdict: Verdict = GO_ON
    id: str = ""
    writer: str = ""
    iteration: int = 0


_NO_ANNOUNCEMENT = Announcement()


def dump_verdict(verdict: Verdict, iteration: int) -> list[Any]:
    return [verdict.action.value, dump_finding(verdict.finding), verdict.is_stopped, iteration]


class Ledger:
    __slots__ = ("_base", "_fold", "_horizon_ns", "_retired", "announced", "epoch", "root_ns", "version", "window")

    def __init__(self) -> None:
        self.epoch = 0
        """Rises with each reset, and when a new trace takes the id of an old one."""
        self.root_ns: int | None = None
        self.window: list[Entry] = []
        self.announced: dict[str, Announcement] = {}
        self.version = object()
        self._base: dict[str, Any] | None = None
        self._retired = self._horizon_ns = 0
        self._fold: Fold | None = None

    @property
    def fold(self) -> Fold:
        if self._fold is None:
            self._fold = self._fold_of(self.window)
        return self._fold

    def add(self, entry: Entry) -> None:
        self.version = object()
        if entry.kind == "restore":
            self._restore(entry.data)
        elif entry.kind == "root":
            self._new_root(entry.time_ns)
        elif self._is_outdated(entry):
            return
        elif entry.kind == "verdict":
            host = self.fold.host(entry.via) if entry.loop == WHOLE else None
            self._announce(host.id if host else entry.loop, _announcement(entry.data, entry.id, entry.writer))
        elif entry.kind == "reset":
            # It takes effect where it arrives, whatever the clock of the operator's machine says.
            self._retire([*self.window, entry], [])
            self._next_epoch(entry.time_ns)
        else:
            self._insert(entry)

    def announcement(self, loop_id: str) -> Announcement:
        return self.announced.get(loop_id, _NO_ANNOUNCEMENT)

    def verdict(self, loop: SharedLoop, *, trusts_trend: bool = True) -> Verdict:
        """The loop's own verdict. A trend is not to be trusted while other processes' iterations may be missing."""
        guard, told = loop.guard, self.announcement(loop.id)
        said = told.verdict
        if said.action is Action.STOP and guard.policy.mode != "enforce" and not said.is_manual:
            said = said._replace(is_stopped=False)  # by a worker that had not yet read the loop's rules
        own = Verdict(guard.action, guard.finding, guard.is_stopped)
        if own.is_a_trend and not trusts_trend:
            limit = guard._reached_limit()
            own = Verdict(Action.STOP, limit, guard.policy.mode == "enforce") if limit else said
        if said.action is Action.STOP and (said.is_stopped or not own.is_stopped):
            return said
        if own.action is Action.CONTINUE and said.action is Action.WARN and not said.is_a_trend:
            # A detector's warning stands until its process lifts it, or the loop makes measured progress.
            has_progressed = guard.trajectory is not None and guard.trajectory.best_iteration > told.iteration
            return own if has_progressed else said
        return own

    def copy(self) -> Ledger:
        other = copy.copy(self)
        other.window, other.announced, other._fold = self.window.copy(), self.announced.copy(), None
        return other

    def dump(self) -> dict[str, Any]:
        return {**self._dump_past(), "window": self.window}

    @classmethod
    def load(cls, saved: dict[str, Any]) -> Ledger:
        ledger = cls()
        ledger._load_past(saved)
        ledger._load_announcements(saved)
        ledger.window = [Entry(*row[: len(Entry._fields)]) for row in saved["window"]]
        return ledger

    def entries_to_restore(self, writer: str) -> list[Entry]:
        """All that is known, for a server that has lost it. What several processes restore is merged."""
        past = self._dump_past()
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
        if entry.kind == "brake" and window:
            entry = entry._replace(time_ns=max(entry.time_ns, window[-1].time_ns))
        insort(window, entry, key=_BY_TIME)
        if window[-1] is not entry or (entry.kind == "open" and any(entry.loop in _needs(each) for each in window)):
            self._fold = None
        elif self._fold is not None:
            self._fold.apply(entry)
        if len(window) >= 2 * WINDOW:
            self._retire(window[:WINDOW], window[WINDOW:])

    def _retire(self, entries: list[Entry], rest: list[Entry]) -> None:
        self._base = self._fold_of(entries).dump()
        self._retired += len(entries)
        self._horizon_ns = entries[-1].time_ns if rest else 0
        self.window, self._fold = rest, None

    def _fold_of(self, entries: list[Entry]) -> Fold:
        fold = Fold.load(self._base)
        opens: dict[str | None, list[Entry]] = {}
        for entry in self.window:
            if entry.kind == "open" and not entry.loop.startswith(LINK):
                opens.setdefault(entry.loop, []).append(entry)
        opened: set[str] = set()

        def apply(entry: Entry) -> None:
            # Whatever the clocks say, a loop is opened before the work in it.
            for loop_id in _needs(entry):
                for opening in opens.pop(loop_id, ()):
                    if opening.id not in opened:
                        apply(opening)
            if entry.kind == "open":
                if entry.id in opened:
                    return
                opened.add(entry.id)
            fold.apply(entry)

        for entry in entries:
            apply(entry)
        return fold

    def _new_root(self, root_ns: int) -> None:
        if self.root_ns is not None and root_ns <= self.root_ns:
            return
        if self.root_ns is not None or 0 < self.fold.last_work_ns < root_ns - _CLOCK_SKEW_NS:
            self.window = [entry for entry in self.window if entry.time_ns >= root_ns and entry.root_ns is None]
            self._base = self._fold = None
            self._horizon_ns = 0
            self._next_epoch(root_ns)
        self.root_ns = root_ns

    def _next_epoch(self, time_ns: int) -> None:
        self.epoch, self.announced = max(self.epoch + 1, time_ns), {}

    def _announce(self, loop_id: str, new: Announcement) -> None:
        old = self.announcement(loop_id).verdict
        if old.action is not Action.STOP or (new.verdict.is_manual and not old.is_manual):
            self.announced.pop(loop_id, None)
            self.announced[loop_id] = new
            if len(self.announced) > 2 * MAX_LOOPS_IN_A_TRACE:
                kept = self.fold.loops
                self.announced = {name: each for name, each in self.announced.items() if name in kept}

    def _restore(self, saved: dict[str, Any]) -> None:
        if (saved["epoch"], saved["retired"]) > (self.epoch, self._retired):
            if saved["epoch"] > self.epoch:
                self.announced = {}
            self._load_past(saved)
            self._fold = None
            self.window = [
                entry for entry in self.window if entry.time_ns > self._horizon_ns and not self._is_outdated(entry)
            ]
        if saved["epoch"] == self.epoch:
            self.root_ns = self.root_ns or saved["root_ns"]
            self._load_announcements(saved)

    def _dump_past(self) -> dict[str, Any]:
        return {
            "epoch": self.epoch,
            "root_ns": self.root_ns,
            "base": self._base,
            "retired": self._retired,
            "horizon_ns": self._horizon_ns,
            "announced": {
                loop_id: [dump_verdict(each.verdict, each.iteration), each.id, each.writer]
                for loop_id, each in self.announced.items()
            },
        }

    def _load_past(self, saved: dict[str, Any]) -> None:
        self.epoch, self.root_ns, self._base = saved["epoch"], saved["root_ns"], saved["base"]
        self._retired, self._horizon_ns = saved["retired"], saved["horizon_ns"]

    def _load_announcements(self, saved: dict[str, Any]) -> None:
        for loop_id, row in saved["announced"].items():
            self._announce(loop_id, _announcement(*row))


def _needs(entry: Entry) -> tuple[str | None, ...]:
    """The loops that an entry names, other than one that it opens."""
    return entry.data[5] if entry.kind == "open" else entry.loop, entry.via and entry.via[0]


def _announcement(data: list[Any], announcement_id: str, writer: str) -> Announcement:
    action, finding, is_stopped, iteration = data
    return Announcement(Verdict(Action(action), load_finding(finding), is_stopped), announcement_id, writer, iteration)
