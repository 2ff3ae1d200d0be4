"""The facts and rules for a loop whose own span comes after its work.

Until that span comes, the work is counted in a provisional loop, which the span then takes over as it is. A loop that
exists apart from it takes its totals, latest work and stop instead, and becomes the loop around it.
"""

from collections.abc import Mapping, Set

from ..convergence import Score
from ..decision import Finding
from .arrivals import FINGERPRINT_BYTES, REMEMBERED_SPANS, Arrivals, AwaitedParent, ReportedCall, Uncharged
from .change import Change
from .events import Event, StepEnded, TotalsChanged
from .facts import CallsMade, Fact, UsageReported
from .loop import Loop
from .reference import Address


class SpanReceived(Fact, frozen=True, kw_only=True):
    """Goes before the facts of a span that can be sent again. A tree that has had the span ignores them all."""

    fingerprint: bytes


class ParentsAwaited(Fact, frozen=True, kw_only=True):
    changes: Mapping[int, AwaitedParent | None]
    """By span id. None for one that has come."""
    last_calls: tuple[ReportedCall, ...]


class ChargesDeferred(Fact, frozen=True, kw_only=True):
    changes: Mapping[tuple[int, str], Uncharged | None]
    """To `Arrivals.uncharged`."""


class LoopTakenOver(Fact, frozen=True, kw_only=True):
    """The provisional loop with this id has this name, policy and target from now on."""


class LoopAdopted(Fact, frozen=True, kw_only=True):
    """`child` turns out to be inside `loop`. Its figures come along, because the two may be in different trees."""

    child: UsageReported
    have_counted: Set[Address]
    """The loops whose totals have the child's already."""
    scores: tuple[Score | None, ...] = ()
    stop: Finding | None = None
    calls: tuple[CallsMade, ...] = ()
    """Its latest, for the detectors."""


def receive(change: Change, fact: SpanReceived) -> None:
    arrivals = change.tree.arrivals = change.tree.arrivals or Arrivals(first_span_id=fact.span_id)
    arrivals.fingerprints = (arrivals.fingerprints + fact.fingerprint)[-REMEMBERED_SPANS * FINGERPRINT_BYTES :]
    arrivals.latest_ns = max(arrivals.latest_ns, fact.time_ns)


def await_parents(change: Change, fact: ParentsAwaited) -> None:
    arrivals = change.tree.arrivals = change.tree.arrivals or Arrivals()
    others = [(span_id, each) for span_id, each in arrivals.awaited.items() if span_id not in fact.changes]
    changed = [(span_id, each) for span_id, each in fact.changes.items() if each is not None]
    arrivals.awaited = dict([*others, *changed])
    arrivals.last_calls = fact.last_calls


def defer_charges(change: Change, fact: ChargesDeferred) -> None:
    arrivals = change.tree.arrivals = change.tree.arrivals or Arrivals()
    arrivals.uncharged = {key: each for key, each in {**arrivals.uncharged, **fact.changes}.items() if each}


def take_over(change: Change, fact: LoopTakenOver) -> None:
    if loop := change.tree.own(fact.loop):
        loop.describe(fact.loop, overrules=True)
        if fact.loop.target is not None:
            loop.state.set_target(fact.loop.target)
        loop.state.check_budget(loop.state.latest_ns)
        _tell_outputs(change, loop)


def adopt(change: Change, fact: LoopAdopted) -> None:
    """No `UsageAdded` comes of it, since the quotas and the metrics have had the child's."""
    tree, child, adopter = change.tree, fact.child, change.enter(fact.loop, has_work=True)
    for loop in filter(None, map(tree.own, fact.loop.outwards())):
        if loop.ref.address not in fact.have_counted:
            loop.state.tool_calls += child.tool_calls
            loop.state.add_usage(child.usage, child.steps, is_inner=True, is_saved=False)
            loop.state.check_budget(loop.state.latest_ns)
            change.changed.append(loop)
            _tell_outputs(change, loop)
    if adopter is not None:
        if fact.stop is not None:
            adopter.state.stop(fact.stop)
        if fact.calls:
            _hand_to_detectors(change, adopter, fact)
        for score in fact.scores:
            adopter.state.add_iteration(score and score.or_target(adopter.ref.target), fact.time_ns)
    if fact.loop.address not in fact.have_counted and (moved := tree.own(child.loop)):
        moved.ref = moved.ref.replace(outer=fact.loop)
        _tell_outputs(change, moved)


def _tell_outputs(change: Change, loop: Loop) -> None:
    if loop.is_started:
        change.events.append(TotalsChanged(loop.ref, loop.state.latest_ns, loop.tally(), is_corrected=True))


def _hand_to_detectors(change: Change, adopter: Loop, fact: LoopAdopted) -> None:
    events: list[Event] = []
    for calls in fact.calls:
        adopter.add_calls(calls, events)
    adopter.close_step(fact.time_ns, events, may_resume=True)
    # The child has told the outputs of the steps that were its own.
    since_ns = fact.child.loop.started_ns
    change.events += [event for event in events if not (isinstance(event, StepEnded) and event.started_ns >= since_ns)]
