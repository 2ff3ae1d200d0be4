"""The loops of one trace, or one joined loop, and the rules by which facts change them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from .._engine.decision import Action
from .._engine.state import LoopState
from .._engine.steps import Usage
from . import blind_spots
from .blind_spots import BlindSpot
from .events import BlindSpotFound, Decided, Event, FaultContained, IterationEnded, LoopEnded, LoopStarted, UsageAdded
from .facts import (
    AgentsScored,
    BlindSpotSeen,
    CallsMade,
    Ending,
    Fact,
    IterationMade,
    LoopClosed,
    LoopOpened,
    LoopRestored,
    ModelCallMoved,
    ResetRequested,
    RoundMade,
    StopRequested,
    UsageReported,
    VerdictReported,
)
from .loop import Loop
from .reference import Address, Key, LoopRef

Judges = Callable[[Loop], bool]
"""False for a loop of which other processes may have facts. It counts, but its trend and limits give no verdict."""

MAX_ENDED_LOOPS = 128
_MAX_LISTED = 10_000
_WORK = (CallsMade, UsageReported, IterationMade, RoundMade)


class LoopTree:
    """One thread at a time may call `apply`. Any may read."""

    def __init__(self, key: Key, first: LoopRef) -> None:
        self.key = key
        self.root = Loop(next(each for each in first.outwards() if each.key == key and each.kind in _ROOT_KINDS))
        self.loops = {self.root.ref.id: self.root}
        self.listed: dict[Address, LoopRef] = {}
        """The open loops, with the joined ones that have had work in this trace."""
        self.last_ended: LoopRef | None = None
        self._ended: list[str] = []
        self._events: list[Event] = []
        self._changed: dict[Loop, None] = {}
        self._fact = Fact(first, 0)
        self._judges: Judges | None = None

    def apply(self, *facts: Fact, judges: Judges | None = None) -> list[Event]:
        """The facts of one span go in together, so that only the verdict after all of them is announced."""
        events: list[Event] = []
        self._events, self._judges = events, judges
        for fact in facts:
            self._fact = fact
            try:
                _RULES[type(fact)](self, fact)
            except Exception as error:
                events.append(FaultContained("engine", error))
        self._announce_changes()
        self._judges = None
        return events

    # What each fact does. A fact about a loop of another tree only opens and charges the loops around it.

    def _open(self, fact: LoopOpened) -> None:
        loop = self.loops.get(fact.loop.id) if fact.loop.key == self.key else None
        if loop is not None and fact.overrules:
            loop.describe(fact.loop, overrules=True)
            if loop.is_open:
                self._start(loop, fact.time_ns)  # the outputs may be another processor's now
        self._enter(fact)

    def _add_calls(self, fact: CallsMade) -> None:
        if loop := self._enter(fact):
            assembler = loop.assemble()
            steps, calls = assembler.steps, assembler.calls
            try:
                assembler.add(fact)
            finally:
                self._take_steps(loop)
                self._charge(loop.ref, fact.usage, assembler.steps - steps, assembler.calls - calls)
            state = loop.state
            lacks_usage = fact.tools and loop.own_steps > 1 and not state.input_tokens and state.cost_usd is None
            if lacks_usage and limits_usage(loop.ref):
                self._note(loop, blind_spots.NO_USAGE)

    def _move_call(self, fact: ModelCallMoved) -> None:
        if loop := self._enter(fact):
            loop.assemble().forget_last_model()
            self._take_steps(loop)
            self._charge(loop.ref, fact.usage and _negated(fact.usage), -1, 0)

    def _add_usage(self, fact: UsageReported) -> None:
        self._enter(fact)
        self._charge(fact.loop, fact.usage, fact.steps, fact.tool_calls)

    def _add_iteration(self, fact: IterationMade) -> None:
        if not (loop := self._enter_loop(fact.loop, has_work=True)):
            return
        state, score = loop.state, fact.score
        if score is not None and state.trend is not None and score.higher_is_better != state.trend.higher_is_better:
            self._note(loop, blind_spots.MIXED_SIGNALS)
            score = None
        if score is not None and score.target is None and loop.ref.target is not None:
            score = score._replace(target=loop.ref.target)
        if loop.assembler is not None:
            loop.assembler.close_if_answered()
            loop.assembler.set_turn(fact.turn)
            self._take_steps(loop)
        state_before = state.trend.state if state.trend else None
        state.add_iteration(score, fact.time_ns, judges=self._may_judge(loop))
        self._changed[loop] = None
        trend = state.trend if score else None
        progressed = trend is not None and trend.progressed
        if progressed and loop.assembler is not None:
            loop.restart_detectors()
        if fact.agents:
            self._score_agents(fact.agents, progressed=progressed)
        tokens, cost = state.input_tokens + state.output_tokens, state.cost_usd
        self._events.append(
            IterationEnded(
                loop.ref,
                fact.time_ns,
                fact.span_id,
                fact.started_ns,
                state.iterations,
                fact.status,
                score,
                trend.target if trend else None,
                state.state,
                state_before,
                trend.gain if trend else None,
                progressed,
                state.verdict,
                fact.worker,
                tokens - loop.tokens_at_iteration,
                None if cost is None else cost - loop.cost_at_iteration,
            )
        )
        loop.tokens_at_iteration, loop.cost_at_iteration = tokens, cost or 0.0

    def _add_agents_score(self, fact: AgentsScored) -> None:
        self._score_agents(fact.agents, progressed=fact.progressed)

    def _add_round(self, fact: RoundMade) -> None:
        if loop := self._enter(fact):
            loop.assemble().detection.add_round(fact.round)
            self._take_steps(loop)

    def _add_blind_spot(self, fact: BlindSpotSeen) -> None:
        if loop := self._enter(fact):
            self._note(loop, fact.spot)

    def _close(self, fact: LoopClosed) -> None:
        self._announce_changes()
        ref, loop = fact.loop, self._own(fact.loop)
        if loop is None:
            if not fact.was_work and self.listed.pop(ref.address, None) is not None:
                self.last_ended = ref
            return
        loop.has_span = False
        if not (fact.was_work and fact.may_resume) or loop.state.verdict.is_stopped:
            was_only_work = fact.was_work and not loop.has_work and ref.kind == "named"
            self._end(loop, fact.ending, may_resume=fact.may_resume, was_only_work=was_only_work)

    def _stop(self, fact: StopRequested) -> None:
        for loop in self._within(fact.loop):
            if loop.is_open or loop.ref.id == fact.loop.id:
                loop.state.stop(fact.finding, is_forced=True)
                self._changed[loop] = None

    def _reset(self, fact: ResetRequested) -> None:
        for loop in self._within(fact.loop):
            loop.restart(fact.time_ns)
            self._changed[loop] = None

    def _take_verdict(self, fact: VerdictReported) -> None:
        if loop := self._own(fact.loop):
            action, finding, _ = fact.verdict
            if finding is not None and action is Action.STOP:
                loop.state.stop(finding)
            else:
                loop.state.warn(finding)
            self._changed[loop] = None

    def _restore(self, fact: LoopRestored) -> None:
        ref = fact.loop
        loop = self._own(ref) or self.loops.setdefault(ref.id, Loop(ref))
        if fact.is_restart:
            loop.restart(fact.time_ns)
        before, state = loop.state, LoopState.from_dict(ref.policy, fact.saved)
        has_progressed = state.trend and (not before.trend or state.trend.best_iteration > before.trend.best_iteration)
        is_lifted = before.verdict.action is Action.STOP and state.verdict.action is not Action.STOP
        if has_progressed or is_lifted:
            loop.restart_detectors()
        loop.state, loop.limits_apply = state, loop.limits_apply or fact.limits_apply
        loop.has_work |= bool(state.iterations or state.steps)
        loop.tokens_at_iteration = state.input_tokens + state.output_tokens - _tokens_since_iteration(loop, before)
        loop.cost_at_iteration += (state.cost_usd or 0.0) - (before.cost_usd or 0.0)
        if fact.is_open and loop.has_span and not loop.is_started:
            self._start(loop, loop.state.started_ns)
        self._changed[loop] = None

    # Opening and ending.

    def _own(self, ref: LoopRef) -> Loop | None:
        return self.loops.get(ref.id) if ref.key == self.key else None

    def _within(self, ref: LoopRef) -> list[Loop]:
        """This tree's part of a loop and those inside it, innermost first."""
        loops = reversed(self.loops.values())
        return [loop for loop in loops if any(each.address == ref.address for each in loop.ref.outwards())]

    def _enter(self, fact: Fact) -> Loop | None:
        """Open the loops that a fact names. Returns the innermost, if it is this tree's."""
        return self._enter_loop(fact.loop, has_work=isinstance(fact, _WORK))

    def _enter_loop(self, ref: LoopRef, *, has_work: bool) -> Loop | None:
        if ref.outer is not None:
            self._enter_loop(ref.outer, has_work=ref.outer.kind != "trace")
        if ref.key != self.key:
            if ref.kind == "joined" and isinstance(self.key, int):
                self._list(ref)
            return None
        loop = self.loops.get(ref.id) or self.loops.setdefault(ref.id, Loop(ref))
        loop.describe(ref)
        loop.has_work |= has_work
        if not loop.is_open and _starts(loop, is_work=has_work):
            self._start(loop, self._fact.time_ns if loop.is_started else loop.state.started_ns)
        if ref.shares_budget and ref.outer is not None and ref.outer.kind == "trace":
            # Agents that run one after another, each within its limits, can still be one runaway trace.
            self.root.limits_apply = True
        return loop

    def _start(self, loop: Loop, time_ns: int) -> None:
        self._set_open(loop, is_open=True)
        self._events.append(LoopStarted(loop.ref, time_ns))

    def _end(self, loop: Loop, ending: Ending, *, may_resume: bool = False, was_only_work: bool = False) -> None:
        if not loop.is_open:
            return
        last_ended, fact = self.last_ended, self._fact
        self._set_open(loop, is_open=False)
        if was_only_work:
            self.last_ended = last_ended
        if loop.assembler is not None:
            (loop.assembler.close_if_answered if may_resume else loop.assembler.close)()
            self._take_steps(loop)
        if ending != "abandoned":
            loop.state.check_budget(fact.time_ns, judges=self._may_judge(loop))
        self._announce(loop)
        self._events.append(
            LoopEnded(loop.ref, fact.time_ns, fact.span_id, loop.decision(), self._depth(loop), ending, was_only_work)
        )
        if not may_resume:
            loop.assembler = None

    def _set_open(self, loop: Loop, *, is_open: bool) -> None:
        loop.is_open, loop.is_started, loop.limits_apply = is_open, True, True
        if is_open:
            self._list(loop.ref)
            return
        self.listed.pop(loop.ref.address, None)
        self.last_ended = loop.ref
        if loop is not self.root:
            self._ended.append(loop.ref.id)
        if len(self._ended) > MAX_ENDED_LOOPS:
            self.loops.pop(self._ended.pop(0), None)

    def _list(self, ref: LoopRef) -> None:
        self.listed[ref.address] = ref
        if len(self.listed) > _MAX_LISTED:
            del self.listed[next(iter(self.listed))]

    # Counting and announcing.

    def _take_steps(self, loop: Loop) -> None:
        assembler = loop.assemble()
        detection, loop.own_steps = assembler.detection, assembler.steps
        self._events += assembler.ended
        self._events += [FaultContained("detector", error) for error in detection.take_faults()]
        for spot in assembler.blind_spots:
            self._note(loop, spot)
        assembler.ended, assembler.blind_spots = [], []
        if detection.finding is not None and detection.is_final:
            loop.state.stop(detection.finding)
        else:
            loop.state.warn(detection.finding)
        self._changed[loop] = None

    def _charge(self, innermost: LoopRef, usage: Usage | None, steps: int, tool_calls: int) -> None:
        fact, inner = self._fact, None
        if innermost.key == self.key:
            self._events.append(UsageAdded(innermost, fact.time_ns, fact.span_id, usage, steps, tool_calls))
        for ref in innermost.outwards():
            if ref.kind == "trace" and inner is not None and not inner.shares_budget:
                steps = 0  # it has a step limit of its own, which the trace's must not undercut
            if loop := self._own(ref):
                loop.state.add_usage(usage, steps, tool_calls)
                if loop.limits_apply:
                    loop.state.check_budget(fact.time_ns, judges=self._may_judge(loop))
                    self._changed[loop] = None
            inner = ref

    def _score_agents(self, agents: Sequence[LoopRef], *, progressed: bool) -> None:
        for agent in filter(None, map(self._own, agents)):
            agent.is_scored_outside = True
            if progressed:
                agent.restart_detectors()
                self._changed[agent] = None

    def _note(self, loop: Loop, spot: BlindSpot) -> None:
        if spot.code not in loop.blind_spots:
            loop.blind_spots += (spot.code,)
            self._events.append(BlindSpotFound(loop.ref, self._fact.time_ns, *spot))

    def _announce_changes(self) -> None:
        changed, self._changed = self._changed, {}
        for loop in changed:
            verdict = loop.state.verdict
            if verdict is loop.announced:
                continue
            is_repeat = any(each.announced.says_the_same_as(verdict) for each in changed)
            if not loop.is_started and (is_repeat or (isinstance(self._fact, StopRequested) and self.listed)):
                loop.announced = verdict  # the trace only wraps loops whose own stops say the same
            if self._announce(loop) and verdict.is_stopped and not loop.has_span and loop is self.root:
                self._end(loop, "completed")

    def _announce(self, loop: Loop) -> bool:
        """Tell the outputs, if the loop's verdict has changed."""
        verdict, fact = loop.state.verdict, self._fact
        if verdict.says_the_same_as(loop.announced):
            return False
        loop.announced = verdict
        if not loop.is_started:
            if verdict.finding is None:
                return False
            self._start(loop, loop.state.started_ns)
        decided = Decided(
            loop.ref, fact.time_ns, fact.span_id, loop.decision(), verdict, self._depth(loop), loop.own_steps
        )
        self._events.append(decided)
        return True

    def _may_judge(self, loop: Loop) -> bool:
        return self._judges is None or self._judges(loop)

    def _depth(self, loop: Loop) -> int:
        around = list(loop.ref.outwards())[1:]
        return sum(ref.kind != "trace" or (ref.key == self.key and self.root.is_started) for ref in around)


_ROOT_KINDS = ("trace", "joined")
_RULES: dict[type[Fact], Callable[[LoopTree, Any], None]] = {
    LoopOpened: LoopTree._open,
    CallsMade: LoopTree._add_calls,
    ModelCallMoved: LoopTree._move_call,
    UsageReported: LoopTree._add_usage,
    IterationMade: LoopTree._add_iteration,
    AgentsScored: LoopTree._add_agents_score,
    RoundMade: LoopTree._add_round,
    BlindSpotSeen: LoopTree._add_blind_spot,
    LoopClosed: LoopTree._close,
    StopRequested: LoopTree._stop,
    ResetRequested: LoopTree._reset,
    VerdictReported: LoopTree._take_verdict,
    LoopRestored: LoopTree._restore,
}


def for_outer_trees(facts: Sequence[Fact], events: Sequence[Event]) -> list[Fact]:
    """What the other trees around a loop must be told, once its own tree has made these events of these facts."""
    passed_on: list[Fact] = []
    for event in events:
        if isinstance(event, UsageAdded):
            passed_on.append(
                UsageReported(
                    event.loop,
                    event.time_ns,
                    event.span_id,
                    usage=event.usage,
                    steps=event.steps,
                    tool_calls=event.tool_calls,
                )
            )
        elif isinstance(event, IterationEnded):
            agents = next(fact.agents for fact in facts if isinstance(fact, IterationMade))
            passed_on.append(AgentsScored(event.loop, event.time_ns, agents=agents, progressed=event.progressed))
    return [*passed_on, *facts]


def limits_usage(loop: LoopRef) -> bool:
    return any(each.policy.budget.max_tokens or each.policy.budget.max_cost_usd for each in loop.outwards())


def _starts(loop: Loop, *, is_work: bool) -> bool:
    """Whether a loop that is not open opens when a fact names it."""
    is_stopped = loop.state.verdict.is_stopped
    if loop.ref.kind == "joined":
        return not is_stopped
    if loop.ref.kind == "trace":
        return is_work and (not loop.is_started or (loop.has_span and not is_stopped))
    return loop.has_span and not loop.is_started


def _negated(usage: Usage) -> Usage:
    cost = usage.cost_usd and -usage.cost_usd
    return Usage(-usage.input_tokens, -usage.output_tokens, -usage.cached_tokens, -usage.cache_write_tokens, cost)


def _tokens_since_iteration(loop: Loop, state: LoopState) -> int:
    return state.input_tokens + state.output_tokens - loop.tokens_at_iteration
