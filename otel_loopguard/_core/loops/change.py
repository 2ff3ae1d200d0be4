"""What the rules for facts share: opening a loop, charging it, announcing its verdict, and ending it."""

from msgspec import Struct

from ..amounts import Amounts
from ..budget import Grant
from ..decision import Action, Reason
from ..excerpts import excerpt_of
from ..state import Verdict
from ..steps import Usage
from .arrivals import Arrivals
from .events import Decided, Event, LoopEnded, LoopStarted, TotalsChanged, UsageAdded
from .facts import Ending, Fact, StopRequested
from .identity import NOBODY
from .loop import Loop
from .reference import Address, Key, LoopRef

MAX_ENDED_LOOPS = 128
_MAX_LISTED = 10_000


class Unannounced(Struct, omit_defaults=True):
    """What a command did to a loop: it began, got a verdict, was resumed or ended."""

    loop_id: str
    time_ns: int
    depth: int = 0
    verdict: Verdict | None = None
    grant: Grant | None = None
    has_ended: bool = False


class Loops(Struct, omit_defaults=True, eq=False):
    """What a tree holds."""

    loops: dict[str, Loop]
    root_id: str
    listed: dict[Address, LoopRef] = {}
    """The open loops, with the joined ones that have had work in this trace."""
    last_ended: LoopRef | None = None
    ended: list[str] = []
    would_be_stops: dict[Address, str] = {}
    """For each loop that enforcing would have stopped, the id of the loop that announced that stop."""
    arrivals: Arrivals | None = None
    """Only for spans that come over the network."""
    is_loaded: bool = False
    # Only a shared tree has the rest.
    is_observed: bool = False
    """It has had more than commands."""
    root_ns: int | None = None
    """When the trace's root span began. It tells apart two runs with one trace id."""
    unannounced: list[Unannounced] = []

    @property
    def root(self) -> Loop:
        return self.loops[self.root_id]

    @property
    def key(self) -> Key:
        return self.loops[self.root_id].ref.key

    def own(self, ref: LoopRef) -> Loop | None:
        loop = self.loops.get(ref.id)
        return loop if loop is not None and loop.ref.key == ref.key else None

    def within(self, ref: LoopRef) -> list[Loop]:
        """This tree's part of a loop and of those inside it, innermost first."""
        loops = reversed(self.loops.values())
        return [loop for loop in loops if any(each.address == ref.address for each in loop.ref.outwards())]


class Change(Struct):
    """What the facts of one span do to a tree, and the events that they leave."""

    tree: Loops
    key: Key
    fact: Fact
    events: list[Event] = []
    changed: list[Loop] = []
    """Those whose verdict may be new."""
    outer_stop: Address | None = None
    """A loop in another tree, around those of the facts, that has had a would-be stop."""

    def enter(self, ref: LoopRef, has_work: bool = False) -> Loop | None:
        """Open a loop and those around it. Returns it, if it is this tree's."""
        tree = self.tree
        if (outer := ref.outer) is not None:
            around = self.enter(outer, outer.kind != "trace")
            if ref.shares_budget and around is not None:
                # Agents that run one after another, each within its limits, can still be one runaway trace.
                around.limits_apply = True
        if ref.key != self.key:
            if ref.kind == "joined" and isinstance(self.key, int):
                self._list(ref)
            return None
        loop = tree.loops.get(ref.id) or tree.loops.setdefault(ref.id, Loop.begin(ref))
        if ref is not loop.described_by:
            loop.describe(ref)
        if has_work:
            loop.has_work = True
        if not loop.is_open and (has_work or ref.kind != "trace") and _starts(loop):
            self.start(loop, self.fact.time_ns if loop.is_started else loop.state.started_ns)
        return loop

    def start(self, loop: Loop, time_ns: int) -> None:
        loop.is_open = loop.is_started = loop.limits_apply = True
        self._list(loop.ref)
        self.events.append(LoopStarted(loop.ref, time_ns))

    def end(self, loop: Loop, ending: Ending, *, may_resume: bool = False, was_only_work: bool = False) -> None:
        if not loop.is_open:
            return
        tree, fact = self.tree, self.fact
        loop.is_open = False
        tree.listed.pop(loop.ref.address, None)
        if not was_only_work:
            tree.last_ended = loop.ref
        loop.close_step(fact.time_ns, self.events, may_resume=may_resume)
        if ending != "abandoned":
            loop.state.check_budget(fact.time_ns)
        self._announce(loop)
        about = loop.ref, fact.time_ns, fact.span_id, loop.announced_decision(), self._depth(loop)
        self.events.append(
            LoopEnded(*about, ending, was_only_work, loop.success, loop.state.is_unenforced, loop.tally())
        )
        if loop.ref.outer and (outer := tree.own(loop.ref.outer)) and (run := loop.as_run(fact.time_ns)):
            outer.add_inner_run(run)
            self.changed.append(outer)
        if not may_resume:
            loop.release_history()
        if loop is not tree.root and loop.ref.id != tree.would_be_stops.get(tree.root.ref.address):
            tree.ended.append(loop.ref.id)
        if len(tree.ended) > MAX_ENDED_LOOPS and (oldest := tree.loops.pop(tree.ended.pop(0), None)):
            tree.would_be_stops.pop(oldest.ref.address, None)

    def charge(
        self, innermost: LoopRef, usage: Usage | None, steps: int, tool_calls: int, is_saved: bool = False
    ) -> None:
        """Add usage to a loop and to those around it."""
        key, fact, accounts = self.key, self.fact, NOBODY.accounts
        ref: LoopRef | None = innermost
        counted_steps, stopped = steps, self.outermost_stopped(innermost)
        while ref is not None:
            if ref.key == key and (loop := self.tree.loops.get(ref.id)):
                if ref is innermost:
                    accounts = loop.identity.accounts
                state = loop.state
                state.tool_calls += tool_calls
                if usage or counted_steps:
                    state.add_usage(usage, counted_steps, ref is not innermost, is_saved)
                    if stopped and not is_saved:
                        is_saved = self.credit_stop(loop.ref, Amounts.of(usage, steps), loop)
                    if loop.is_started and not (ref is innermost and loop.is_open):
                        self.events.append(TotalsChanged(loop.ref, fact.time_ns, loop.tally()))
                if loop.limits_apply:
                    state.check_budget(fact.time_ns)
                    self.changed.append(loop)
            if not ref.shares_budget and ref.outer is not None and ref.outer.kind == "trace":
                counted_steps = 0  # it has a step limit of its own, which the trace's must not undercut
            ref = ref.outer
        if innermost.key == key:
            used = usage, steps, tool_calls, accounts
            self.events.append(UsageAdded(innermost, fact.time_ns, fact.span_id, *used, is_saved, stopped))

    def outermost_stopped(self, ref: LoopRef) -> Address | None:
        """Of a loop and those around it, the outermost that has had a would-be stop."""
        if not (self.tree.would_be_stops or self.outer_stop):
            return None
        stopped = (each.address for each in reversed(list(ref.outwards())))
        return next((each for each in stopped if each in self.tree.would_be_stops or each == self.outer_stop), None)

    def credit_stop(self, ref: LoopRef, work: Amounts, reporting: Loop) -> bool:
        """Count work as saved by a loop's would-be stop, if it has one. The caller reports `reporting`'s totals."""
        announcer = self.tree.loops.get(self.tree.would_be_stops.get(ref.address, ""))
        if announcer is None or announcer.state.at_stop is None:
            return False
        announcer.state.saved += work
        if announcer is not reporting:
            self.events.append(TotalsChanged(announcer.ref, announcer.state.latest_ns, announcer.tally()))
        return True

    def lift_would_be_stop(self, loop: Loop) -> None:
        if loop.verdict().action is not Action.STOP:
            self.tree.would_be_stops.pop(loop.ref.address, None)

    def announce_changes(self) -> None:
        tree, changed, self.changed = self.tree, self.changed, []
        for loop in changed:
            if loop.announced is loop.state.verdict is loop.quota or (verdict := loop.verdict()) == loop.announced:
                continue
            inner = next((each for each in changed if each.announced.says_the_same_as(verdict)), None)
            # An inner loop announces it, if the trace has no work of its own.
            if not loop.is_started and inner and verdict.is_would_be_stop:
                tree.would_be_stops.setdefault(loop.ref.address, inner.ref.id)
            elif not loop.is_started and (inner or (isinstance(self.fact, StopRequested) and tree.listed)):
                loop.announced = verdict
            if self._announce(loop) and loop.state.verdict.is_stopped and not loop.has_span and loop is tree.root:
                self.end(loop, "completed")  # no span's end will do it

    def _follows_would_be_stop(self, loop: Loop, verdict: Verdict) -> bool:
        """Whether enforcing would have ended the work before it came to this verdict."""
        stops = self.tree.would_be_stops
        if verdict.is_would_be_stop and verdict.reason == Reason.QUOTA:
            # A request is told of a quota's stop once.
            told = (each for each in self.tree.loops.values() if each.announced.reason == Reason.QUOTA)
            for each in told:
                if each.ref.address in stops and each.identity.accounts == loop.identity.accounts:
                    stops.setdefault(loop.ref.address, each.ref.id)
        is_observed = verdict.is_would_be_stop or (verdict.action is Action.WARN and not loop.state.is_enforced)
        return is_observed and verdict.reason != Reason.TARGET_MET and self.outermost_stopped(loop.ref) is not None

    def _announce(self, loop: Loop) -> bool:
        """Tell the outputs, if the loop's verdict has changed."""
        verdict, fact, text = loop.verdict(), self.fact, loop.recent_text
        if verdict.action is not Action.STOP or not verdict.says_the_same_as(loop.announced):
            text.excerpt = excerpt_of(verdict.finding, text.steps)
        if verdict.says_the_same_as(loop.announced) or self._follows_would_be_stop(loop, verdict):
            return False
        loop.announced = verdict
        if not loop.is_started:
            if verdict.finding is None:
                return False
            self.start(loop, loop.state.started_ns)
        if verdict.is_would_be_stop:
            self.tree.would_be_stops[loop.ref.address] = loop.ref.id
            if verdict.reason != Reason.TARGET_MET and loop.state.at_stop is None:
                loop.state.at_stop = loop.tally().totals
        about = loop.ref, fact.time_ns, fact.span_id, loop.decision()
        self.events.append(Decided(*about, verdict, self._depth(loop), loop.own_steps, loop.tally(), text.excerpt))
        return True

    def _list(self, ref: LoopRef) -> None:
        listed = self.tree.listed
        listed[ref.address] = ref
        if len(listed) > _MAX_LISTED:
            del listed[next(iter(listed))]

    def _depth(self, loop: Loop) -> int:
        if loop.ref.outer is None:
            return 0
        is_in_a_loop = isinstance(self.key, int) and self.tree.root.is_started
        return sum(ref.kind != "trace" or is_in_a_loop for ref in loop.ref.outer.outwards())


def _starts(loop: Loop) -> bool:
    """Whether a loop that is not open opens when a fact names it. A trace waits for work of its own."""
    is_stopped = loop.state.verdict.is_stopped
    if loop.ref.kind == "joined":
        return not is_stopped
    if loop.ref.kind == "trace":
        return not loop.is_started or (loop.has_span and not is_stopped)
    return loop.has_span and not loop.is_started
