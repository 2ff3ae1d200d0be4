"""One change to a trace's loops, made under the registry's lock, and the events that it leaves for the outputs."""

from __future__ import annotations

from .._registry.events import BlindSpotFound, Decided, Ending, Event, LoopEnded
from .._registry.memory import Registry
from .._registry.records import Loop, Owner, Trace
from . import blind_spots
from .assembly import StepAssembler
from .blind_spots import BlindSpot
from .membership import Locator


class Update:
    __slots__ = ("_locator", "_owner", "events", "now_ns", "registry", "trace")

    def __init__(self, registry: Registry, trace: Trace, owner: Owner, now_ns: int) -> None:
        self.registry, self.trace, self.now_ns = registry, trace, now_ns
        self.events: list[Event] = []
        self._owner = owner
        self._locator: Locator | None = None

    @property
    def locator(self) -> Locator:
        if self._locator is None:
            self._locator = Locator(self.registry, self.trace, self._owner, self.now_ns, self.events)
        return self._locator

    def announce(self, loop: Loop, *, cause: Loop | None = None) -> None:
        """Tell the outputs if the loop's verdict has changed. `cause` is an inner loop whose usage did it."""
        guard = loop.guard
        if guard.finding is None and loop.announced[1] is None:
            return
        verdict = (guard.action, guard.finding.reason if guard.finding else None, guard.is_stopped)
        if verdict == loop.announced:
            return
        loop.announced = verdict
        self.locator.watch(loop)
        if not loop.is_started:
            if guard.finding is None or (cause is not None and cause.announced == verdict):
                return  # the trace only wraps that loop, whose own stop says the same
            loop.anchor = self.trace.root
            self.locator.start(loop, guard.started_ns)
        self.events.append(Decided(loop, self.now_ns, loop.decision()))
        has_no_span = loop.anchor is None if loop.kind == "joined" else loop.kind == "trace" and self.trace.is_finished
        if guard.is_stopped and has_no_span:
            self.end(loop, "completed")

    def end(self, loop: Loop, ending: Ending, *, may_resume: bool = False) -> None:
        """`may_resume` keeps the detectors' history, for a loop that goes on in a later request."""
        if not loop.is_open:
            return
        loop.is_open = False
        assembler: StepAssembler | None = loop.assembler
        if assembler is not None:
            if assembler.blind_scope is not None and assembler.wants_tools:
                self.note(loop, blind_spots.no_content(assembler.blind_scope))
            if may_resume:
                assembler.close_if_answered(self.events)
            else:
                assembler.close(self.events)
        loop.guard.check_budget(self.now_ns)
        self.announce(loop)
        self.events.append(LoopEnded(loop, self.now_ns, loop.decision() if self._owner.wants_detail else None, ending))
        if loop.anchor is not None:
            loop.anchor.lane, loop.anchor = None, None
        if not may_resume:
            loop.assembler = None
            loop.guard.release_history()
        self.trace.open_loops.pop(loop, None)
        self.trace.last_ended = loop
        if loop.kind == "joined" and (holder := self.registry.traces.get(loop.id)):
            self.registry.touch(holder)

    def note(self, loop: Loop, spot: BlindSpot) -> None:
        if spot.code not in loop.blind_spots:
            loop.blind_spots += (spot.code,)
            self.events.append(BlindSpotFound(loop, self.now_ns, *spot))
