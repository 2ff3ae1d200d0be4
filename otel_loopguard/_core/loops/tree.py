"""The loops of one trace, or one joined loop, and the rule for each kind of fact.

A fact about a loop of another tree only opens and charges the loops around it that are this tree's.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from ..amounts import Amounts
from ..steps import Usage
from . import adoption, blind_spots, claims, facts, opinions
from .change import Change, Loops
from .events import Event, FaultContained, IterationEnded, OutcomeReported, Refused, Resumed, TotalsChanged, UsageAdded
from .facts import Fact
from .identity import NOBODY
from .loop import Loop, graver
from .reference import Key, LoopRef


class LoopTree(Loops):
    """One value, which `encoding` saves and loads whole. One thread at a time may call `apply`. Any may read."""

    @classmethod
    def for_facts(cls, key: Key, batch: Sequence[Fact]) -> LoopTree:
        """An empty tree, whose outermost loop is as these facts describe it."""
        around = (ref for fact in batch for ref in fact.loop.outwards())
        root = next(ref for ref in around if ref.key == key and (ref.kind == "joined" or ref.outer is None))
        return cls({root.id: Loop.begin(root)}, root.id)

    def apply(self, batch: Sequence[Fact]) -> list[Event]:
        """The facts of one span go in together, so that only the verdict after all of them is announced."""
        if not batch:
            return []
        first = batch[0]
        if type(first) is adoption.SpanReceived and self.arrivals and self.arrivals.has(first.fingerprint):
            return []
        if self.is_loaded:
            self.take_policies(ref for fact in batch for ref in fact.loop.outwards())
        change = Change(self, self.loops[self.root_id].ref.key, first)
        if type(batch[-1]) is facts.OuterStopSeen:
            change.outer_stop, batch = batch[-1].loop.address, batch[:-1]
        for fact in batch:
            change.fact = fact
            try:
                _RULES[type(fact)](change, fact)
            except Exception as error:
                change.events.append(FaultContained("engine", error))
            if loop := self.loops.get(fact.loop.id):
                change.changed.append(loop)
        change.announce_changes()
        return change.events

    def take_policies(self, refs: Iterable[LoopRef]) -> None:
        """A policy is not saved, since detectors are code. These bring the ones that this process has for its loops."""
        for ref in refs:
            if not ref.is_loaded and (loop := self.own(ref)) and loop.ref.is_loaded and loop.ref.name == ref.name:
                loop.ref = loop.ref.replace(policy=ref.policy)


def for_outer_trees(batch: Sequence[Fact], events: Sequence[Event]) -> list[Fact]:
    """What the other trees around a loop must be told, once its own tree has made these events of these facts."""
    passed_on: list[Fact] = []
    for event in events:
        if isinstance(event, UsageAdded) and not isinstance(batch[0], facts.CostFound):
            used = event.usage, event.steps, event.tool_calls, event.is_saved
            passed_on.append(facts.UsageReported(event.loop, event.time_ns, event.span_id, *used))
        elif isinstance(event, IterationEnded):
            agents = next(fact.agents for fact in batch if isinstance(fact, facts.IterationMade))
            passed_on.append(facts.AgentsScored(event.loop, event.time_ns, agents=agents, progressed=event.progressed))
    return [*passed_on, *batch]


def _open(change: Change, fact: facts.LoopOpened) -> None:
    if fact.overrules and (loop := change.tree.own(fact.loop)):
        loop.describe(fact.loop, overrules=True)
        if loop.is_open:
            change.start(loop, fact.time_ns)  # the outputs may be another processor's now
    change.enter(fact.loop)


def _add_calls(change: Change, fact: facts.CallsMade) -> None:
    loop = change.enter(fact.loop, has_work=True)
    if loop is None or (fact.report_key and not loop.is_new_report(fact.report_key)):
        return
    steps, calls = loop.add_calls(fact, change.events)
    if steps or calls or fact.usage:
        change.charge(loop.ref, fact.usage, steps, calls)
    lacks_usage = fact.tools and loop.own_steps > 1 and not loop.state.input_tokens and loop.state.cost_usd is None
    if lacks_usage and loop.ref.limits_usage:
        loop.note(blind_spots.NO_MODEL_CALLS, fact.time_ns, change.events)
    if loop.ref.policy.judge:
        opinions.ask_if_due(change, loop)


def _move_call(change: Change, fact: facts.ModelCallMoved) -> None:
    if loop := change.enter(fact.loop):
        loop.assemble().forget_last_model()
        loop.take_steps()
        change.charge(loop.ref, fact.usage and Usage().minus(fact.usage), -1, 0)


def _add_usage(change: Change, fact: facts.UsageReported) -> None:
    change.enter(fact.loop, has_work=True)
    change.charge(fact.loop, fact.usage, fact.steps, fact.tool_calls, fact.is_saved)


def _add_iteration(change: Change, fact: facts.IterationMade) -> None:
    if loop := change.enter(fact.loop, has_work=True):
        stopped = change.outermost_stopped(loop.ref)
        for ref in loop.ref.outwards() if stopped else ():
            if change.credit_stop(ref, Amounts(iterations=1), loop):
                break
        ended = loop.add_iteration(fact, change.events)
        change.events.append(replace(ended, after_stop_of=stopped) if stopped else ended)
        if fact.agents:
            _score_agents(change, fact.agents, ended.progressed)


def _score_agents(change: Change, agents: Sequence[LoopRef], progressed: bool) -> None:
    for agent in filter(None, map(change.tree.own, agents)):
        agent.is_scored_outside = True
        if progressed:
            agent.restart_detectors()
            change.changed.append(agent)


def _add_round(change: Change, fact: facts.RoundMade) -> None:
    if loop := change.enter(fact.loop, has_work=True):
        if loop.ref.policy.detectors:
            loop.assemble().detection.add_round(fact.round, loop.setup(fact.time_ns, change.events))
        loop.take_steps()


def _add_refusal(change: Change, fact: facts.CallRefused) -> None:
    if loop := change.enter(fact.loop, has_work=True):
        is_enforced = loop.state.is_enforced
        change.events.append(Refused(loop.ref, fact.time_ns, fact.span_id, fact.tool, fact.reason, is_enforced))
        loop.add_refusal(fact.tool)


def _add_blind_spot(change: Change, fact: facts.BlindSpotSeen) -> None:
    if loop := change.enter(fact.loop):
        loop.note(fact.spot, fact.time_ns, change.events)


def _identify(change: Change, fact: facts.IdentitySeen) -> None:
    innermost = change.enter(fact.loop)
    for loop in filter(None, map(change.tree.own, fact.loop.outwards())):
        if loop is innermost or loop.identity == NOBODY:
            loop.identity = fact.identity


def _inherit(change: Change, fact: facts.HistoryInherited) -> None:
    if (loop := change.enter(fact.loop)) and not loop.own_steps:
        # Both are changed in place from now on, and a shared store may apply this fact again.
        loop.assemble().inherit(copy.deepcopy(fact.past))
        loop.recent_text = fact.recent_text.copy()


def _take_quota(change: Change, fact: facts.QuotaChecked) -> None:
    if loop := change.tree.own(fact.loop):
        loop.quota = graver(fact.verdict, loop.quota)


def _add_outcome(change: Change, fact: facts.OutcomeSeen) -> None:
    if loop := change.tree.own(fact.loop):
        loop.success = fact.success
        if not loop.is_open:
            change.events.append(OutcomeReported(loop.ref, fact.time_ns, fact.success))


def _close(change: Change, fact: facts.LoopClosed) -> None:
    change.announce_changes()
    tree, ref = change.tree, fact.loop
    if (loop := tree.own(ref)) is None:
        if not fact.was_work and tree.listed.pop(ref.address, None) is not None:
            tree.last_ended = ref
        return
    loop.has_span = False
    if not (fact.was_work and fact.may_resume) or loop.state.verdict.is_stopped:
        was_only_work = fact.was_work and not loop.has_work and ref.kind == "named"
        change.end(loop, fact.ending, may_resume=fact.may_resume, was_only_work=was_only_work)


def _leave(change: Change, fact: facts.LoopLeft) -> None:
    if (loop := change.tree.own(fact.loop)) and loop.is_open and not loop.has_span:
        change.events.append(TotalsChanged(loop.ref, fact.time_ns, loop.tally(), is_idle=True))


def _stop(change: Change, fact: facts.StopRequested) -> None:
    for loop in change.tree.within(fact.loop):
        if loop.is_open or loop.ref.id == fact.loop.id:
            loop.state.stop(fact.finding, is_forced=True)
            change.changed.append(loop)


def _reset(change: Change, fact: facts.ResetRequested) -> None:
    for loop in change.tree.within(fact.loop):
        loop.close_step(fact.time_ns, change.events, may_resume=False)
        if loop.is_open:
            is_idle = loop.ref.kind == "joined" and not loop.has_span
            change.events.append(TotalsChanged(loop.ref, fact.time_ns, loop.tally(), is_idle=is_idle))
        loop.reset(fact.time_ns)
        change.lift_would_be_stop(loop)
        change.changed.append(loop)


def _resume(change: Change, fact: facts.ResumeRequested) -> None:
    if loop := change.tree.own(fact.loop):
        loop.resume(fact.grant, fact.time_ns, is_over_quota=fact.is_over_quota)
        change.lift_would_be_stop(loop)
        change.events.append(Resumed(loop.ref, fact.time_ns, fact.grant))


def _claim(change: Change, fact: facts.CallClaimed) -> None:
    if loop := _keeper(change, fact):
        call, own = fact.call, loop.claims_on(fact.call)
        claim = claims.Claim(fact.claim_id, fact.time_ns, fact.span_id, call.conversation, is_workers=call.is_workers)
        if fact.offer is not None:
            claim.is_offered = True
            loop.limited_calls.add_offer(*fact.offer)
        # A worker's call may be for any of the coordinator's loops, so the claims of each count against the other's.
        loops = change.tree.loops.values() if change.tree.is_loaded and loop.turn is None else ()
        others = [each for other in loops for each in other.limited_calls.of_call(call.key) if each not in own]
        claims.take(own, claim, fact.limit, [each for each in others if each.is_workers != call.is_workers])


def _end_limited_call(change: Change, fact: facts.LimitedCallEnded) -> None:
    loop, span_id = change.tree.own(fact.loop), fact.span_id or fact.times[0]
    if loop is None or loop.limited_calls.report(fact.call.key, span_id, fact.times, fact.outcome):
        return
    if fact.outcome != "failed":  # a call that ran without asking counts too
        claim = claims.Claim(0, fact.time_ns, None, fact.call.conversation, fact.outcome, span_id)
        claims.take(loop.claims_on(fact.call), claim, fact.limit)


def _settle(change: Change, fact: facts.ClaimSettled) -> None:
    if (loop := change.tree.own(fact.loop)) and (claim := loop.limited_calls.find(fact.call.key, fact.claim_id)):
        # The tool's span may have shown a time-out that the framework hid from its hook.
        if fact.outcome is None or (fact.outcome == "failed" and claim.outcome != "unknown"):
            claim.released_ns = claim.released_ns or fact.time_ns
        else:
            claim.outcome = "unknown"


def _begin_turn(change: Change, fact: facts.TurnBegan) -> None:
    if loop := _keeper(change, fact):
        calls = loop.limited_calls
        if fact.source == "inner loop":
            calls.latest_turn = fact.turn.label
        elif fact.source == "hook":
            calls.told = fact.turn
        else:
            calls.seen = fact.turn


def _keeper(change: Change, fact: Fact) -> Loop | None:
    return change.tree.root if claims.is_conversation(change.key) else change.enter(fact.loop)


_RULES: dict[type[Fact], Callable[[Change, Any], None]] = {
    facts.LoopOpened: _open,
    facts.CallsMade: _add_calls,
    facts.ModelCallMoved: _move_call,
    facts.CostFound: lambda change, fact: change.charge(fact.loop, fact.usage, 0, 0),
    facts.UsageReported: _add_usage,
    facts.IterationMade: _add_iteration,
    facts.AgentsScored: lambda change, fact: _score_agents(change, fact.agents, fact.progressed),
    facts.RoundMade: _add_round,
    facts.CallRefused: _add_refusal,
    facts.BlindSpotSeen: _add_blind_spot,
    facts.IdentitySeen: _identify,
    facts.HistoryInherited: _inherit,
    facts.QuotaChecked: _take_quota,
    facts.OutcomeSeen: _add_outcome,
    facts.OpinionGiven: opinions.take_opinion,
    facts.LoopClosed: _close,
    facts.LoopLeft: _leave,
    facts.StopRequested: _stop,
    facts.ResetRequested: _reset,
    facts.ResumeRequested: _resume,
    facts.CallClaimed: _claim,
    facts.LimitedCallEnded: _end_limited_call,
    facts.ClaimSettled: _settle,
    facts.TurnBegan: _begin_turn,
    adoption.SpanReceived: adoption.receive,
    adoption.ParentsAwaited: adoption.await_parents,
    adoption.ChargesDeferred: adoption.defer_charges,
    adoption.LoopTakenOver: adoption.take_over,
    adoption.LoopAdopted: adoption.adopt,
}
