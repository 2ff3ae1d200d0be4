"""Tells the outputs each thing once, however often it is played.

A loop keeps the id under which it was first published, although its own span may later give it another.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

from ..._engine.decision import Decision
from ..._engine.state import GO_ON, Verdict
from ..._loops.answers import FindTree, find_loop
from ..._loops.events import (
    Decided,
    Event,
    IterationEnded,
    LoopEnded,
    LoopStarted,
    OutcomeReported,
    Refused,
    Resumed,
    StepEnded,
    TotalsChanged,
    UsageAdded,
)
from ..._loops.facts import Ending
from ..._loops.reference import Address, Key, LoopRef
from ..._recordings.orphans import PLACEHOLDER_NAME

_WITH_TALLY = IterationEnded, StepEnded, Decided, LoopEnded
_LoopEvent = LoopStarted | IterationEnded | UsageAdded | StepEnded | Decided | LoopEnded


@dataclass(slots=True, eq=False)
class PublishedLoop:
    """A loop as the outputs know it."""

    ref: LoopRef
    played: LoopRef
    """The same loop as it was last played."""
    time_ns: int
    is_open: bool = False
    verdict: Verdict = GO_ON
    decision: Decision = Decision(observed=True)  # noqa: RUF009


class EventDeduplicator:
    def __init__(self) -> None:
        self._loops: dict[Address, PublishedLoop] = {}
        """By their addresses as they were last played."""
        self._ids: set[Address] = set()
        self._work: dict[object, tuple[int, PublishedLoop | None]] = {}
        """When each piece of work ended, and the loop that it was published under."""
        self._fresh: list[Event] = []
        self.joined_again: list[Event] = []
        """The work of joined loops that was played again. Redis may know it only as its trace's."""

    def add(self, events: Sequence[Event]) -> list[Event]:
        """For the events of spans that are played for the first time."""
        for event in events:
            self._publish(event)
        return self._take_fresh()

    def correct(self, events: Sequence[Event], find: FindTree) -> list[Event]:
        """For the events of spans that were played again, with new ones among them."""
        self.joined_again = []
        events = [event for event in events if not isinstance(event, Refused | Resumed)]  # a command's, told at once
        earlier = [self._work.get(_name_of_work(event)) for event in events]
        heard = {event.loop.address: event for event in events if isinstance(event, _LoopEvent)}
        gone = self._find_gone(heard, find)
        for kind in (IterationEnded, StepEnded):
            for event, work in zip(events, earlier, strict=True):
                if isinstance(event, kind) and work:
                    self._hand_on(work[1], event, gone)
        # What a loop went through on the way is no news. From the first new work after all that is known, it is.
        last_known = max((index for index, work in enumerate(earlier) if work), default=-1)
        news = (index for index, event in enumerate(events) if index > last_known and _name_of_work(event))
        first_news = next(news, len(events))
        verdicts = {event.loop.address: event for event in events[:first_news] if isinstance(event, Decided)}
        for index, (event, work) in enumerate(zip(events, earlier, strict=True)):
            for verdict in verdicts.values() if index == first_news else ():
                self._publish(verdict)
            if not work and (index >= first_news or not isinstance(event, LoopStarted | Decided | LoopEnded)):
                self._publish(event)
        endings = {event.loop.address: event for event in events if isinstance(event, LoopEnded)}
        # Innermost first, since publishing a loop publishes those around it.
        for address, event in sorted(heard.items(), key=lambda item: -len(list(item[1].loop.outwards()))):
            self._catch_up(event, endings.get(address), find)
        for published in gone:  # it was never a loop: its work has turned out to be another's
            self._decide(published, published.time_ns, GO_ON, Decision(observed=True))
            self._end(published, published.time_ns, "completed")
        return self._take_fresh()

    def find_played(self, published_id: str) -> LoopRef | None:
        return next((each.played for each in self._loops.values() if each.ref.id == published_id), None)

    def abandon(self, keys: Container[Key], find: FindTree) -> list[Event]:
        for address in [address for address in reversed(self._loops) if address[0] in keys]:
            published = self._loops.pop(address)
            self._ids.discard(published.ref.address)
            if loop := find_loop(find, published.played):
                published.decision = loop.decision()
            self._end(published, published.time_ns, "abandoned")
        return self._take_fresh()

    def absorb(self, other: EventDeduplicator) -> None:
        self._loops |= other._loops
        self._ids |= other._ids
        self._work |= other._work

    def let_go(self, before_ns: float) -> None:
        """Nothing that ended before this time will be played again."""
        self._work = {name: work for name, work in self._work.items() if work[0] >= before_ns}
        self._loops = {key: each for key, each in self._loops.items() if each.is_open or each.time_ns >= before_ns}
        self._ids = {each.ref.address for each in self._loops.values()}

    def _find_gone(self, heard: Container[Address], find: FindTree) -> dict[PublishedLoop, None]:
        """Take out the open loops that playing again has not opened."""
        gone: dict[PublishedLoop, None] = {}
        for address, published in list(self._loops.items()):
            if published.is_open and address not in heard:
                loop = find_loop(find, published.played)
                if loop is None or not loop.is_started:
                    gone[self._loops.pop(address)] = None
        return gone

    def _hand_on(
        self, before: PublishedLoop | None, event: IterationEnded | StepEnded, gone: dict[PublishedLoop, None]
    ) -> None:
        """A new loop is the old one that had its work. A joined loop has an id of its own."""
        if event.loop.kind == "joined":
            self._introduce(event.loop, event.time_ns)
            self.joined_again.append(event)
        elif before is not None and before in gone and event.loop.address not in self._loops:
            self._loops[event.loop.address] = before
            del gone[before]

    def _publish(self, event: Event) -> None:
        if not isinstance(event, _LoopEvent):
            if isinstance(event, OutcomeReported):
                self._work[_name_of_work(event)] = event.time_ns, None
            if isinstance(event, OutcomeReported | Refused | Resumed) and (
                known := self._loops.get(event.loop.address)
            ):
                event = replace(event, loop=known.ref)
            self._fresh.append(event)
            return
        published = self._loops.get(event.loop.address)
        # A call alone shows nothing yet, and its parent may still put it in another loop.
        if published or isinstance(event, IterationEnded | StepEnded | Decided):
            published = self._introduce(event.loop, event.time_ns)
        if isinstance(event, IterationEnded | StepEnded | UsageAdded):
            self._work[_name_of_work(event)] = event.time_ns, published
            ref = published.ref if published else event.loop
            self._fresh.append(event if ref is event.loop else replace(event, loop=ref))
        elif published is None:
            return
        elif isinstance(event, LoopStarted):
            self._start(published, event.time_ns)
        elif isinstance(event, Decided):
            self._decide(published, event.time_ns, event.verdict, event.decision, event)
        else:
            published.decision = event.decision
            self._end(published, event.time_ns, event.ending, event.success)

    def _catch_up(self, last: _LoopEvent, ended: LoopEnded | None, find: FindTree) -> None:
        """Bring the outputs to where playing again has left a loop."""
        loop = find_loop(find, last.loop)
        if loop is None or not loop.is_started or (last.loop.address not in self._loops and not loop.announced.finding):
            return
        published = self._introduce(loop.ref, last.time_ns)
        if loop.is_open:
            self._start(published, last.time_ns)
        self._decide(published, last.time_ns, loop.announced, loop.decision())
        if not loop.is_open:
            self._end(published, last.time_ns, ended.ending if ended else "completed", loop.success)

    def _introduce(self, ref: LoopRef, time_ns: int) -> PublishedLoop:
        """Publish the loop's start, unless that has been done, and note what is now known of it."""
        published = self._loops.get(ref.address)
        if published is not None and published.played is ref:
            published.time_ns = time_ns
            return published
        outer = ref.outer
        if outer is not None and (outer.kind != "trace" or outer.address in self._loops):
            outer = self._introduce(outer, time_ns).ref
        known = published.ref if published else ref
        if published is None and ref.kind != "joined" and ref.address in self._ids:
            known = replace(ref, kind="agent", id=f"{time_ns:016x}")  # an earlier loop has kept this one's id
        # Readers keep the first title, so give none until the name is known.
        name, title = (None, "") if ref.title.startswith(PLACEHOLDER_NAME) else (ref.name, ref.title)
        outer = None if outer is not None and outer.address == known.address else outer
        shown = replace(ref, kind=known.kind, id=known.id, name=name, title=title, outer=outer)
        if published is None:
            published = self._loops[ref.address] = PublishedLoop(shown, ref, time_ns)
            self._ids.add(shown.address)
            self._start(published, ref.started_ns)
        published.ref, published.played, published.time_ns = shown, ref, time_ns
        return published

    def _start(self, published: PublishedLoop, time_ns: int) -> None:
        if not published.is_open:
            published.is_open = True
            self._fresh.append(LoopStarted(published.ref, time_ns))

    def _decide(
        self, published: PublishedLoop, time_ns: int, verdict: Verdict, decision: Decision, event: Decided | None = None
    ) -> None:
        published.decision = decision
        if not verdict.says_the_same_as(published.verdict):
            published.verdict = verdict
            event = event or Decided(published.ref, time_ns, None, decision, verdict, 0, decision.totals.steps)
            self._fresh.append(replace(event, loop=published.ref))

    def _end(self, published: PublishedLoop, time_ns: int, ending: Ending, success: bool | None = None) -> None:
        if published.is_open:
            published.is_open = False
            self._fresh.append(LoopEnded(published.ref, time_ns, None, published.decision, 0, ending, success=success))

    def _take_fresh(self) -> list[Event]:
        fresh, self._fresh = self._fresh, []
        # A loop that is played again has other totals, so the journal must add up what was published.
        fresh = [each for each in fresh if not isinstance(each, TotalsChanged)]
        return [replace(each, tally=None) if isinstance(each, _WITH_TALLY) else each for each in fresh]


def _name_of_work(event: Event) -> object:
    """What an event is known by when it is played again, or None if it is no work."""
    if isinstance(event, StepEnded):  # it has no span of its own
        return event.loop.trace_id, event.started_ns, event.tokens
    if isinstance(event, OutcomeReported):
        return event.loop.trace_id, event.time_ns, "outcome"
    if isinstance(event, IterationEnded):
        return event.loop.trace_id, event.span_id
    if isinstance(event, UsageAdded):  # a joined loop must hear of a call that its trace has had already
        return event.loop.trace_id, event.span_id, frozenset(each.key for each in event.loop.outwards())
    return None
