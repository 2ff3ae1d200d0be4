"""Which loop a span belongs to: the one that its id names, else the nearest named one or agent, else its trace."""

from time import time_ns
from typing import Literal

from msgspec import Struct

from ..._core import names
from ..._core.loops.reference import LoopKind, LoopRef
from ..._core.policy import Policy
from ..values import to_label, to_loop_id
from .duplicates import LOOP, WORK_OF_ITS_OWN, mark_loop_inside
from .open_spans import OpenSpan, skip_ended_parents
from .reading import NO_MARKS

Purpose = Literal["call", "iteration", "question"]


class Place(Struct):
    loop: LoopRef
    target: float | None = None
    """The nearest `loopguard.target` between the span and its loop."""
    turn: str | None = None
    """The nearest `loopguard.turn`, as far out as a joined loop, which has turns of its own."""
    agents: tuple[LoopRef, ...] = ()
    """For an iteration: the agents between it and its loop."""


def place_of_work(span: OpenSpan, purpose: Purpose) -> Place:
    """For a call or an iteration that has just ended."""
    marks = span.marks
    if marks.name is not None and span.parent and span.parent.marks.name == marks.name:
        skip_ended_parents(span)  # the iteration before it is no loop, though it has the loop's name
    place = Place(trace_loop(span)) if span.parent is None else place_inside(span.parent, purpose)
    if marks is NO_MARKS and not span.baggage:
        return place
    if loop_id := _joined_id(span):
        return Place(_joined(place.loop, span, loop_id, marks.name))
    # A name on the iterations themselves names their loop, which helps when its span is not to be had.
    if marks.name is not None and place.loop.name is None and not span.contains & WORK_OF_ITS_OWN:
        policy = _policy(span, marks.name, span.owner.recorder.policy)
        place.loop = place.loop.replace(name=marks.name, title=marks.name, policy=policy)
    return place


def place_inside(span: OpenSpan, purpose: Purpose) -> Place:
    """For whatever happens inside a span. A question leaves no mark."""
    marked, nearest = [], None
    while True:
        marks = span.read_marks()
        if marks is not NO_MARKS or span.baggage:
            marked.append(span)
            if nearest is None and (marks.agent or marks.name or _joined_id(span)):
                nearest = span
        if span.parent is None:
            break
        span = span.parent
    place = Place(trace_loop(span))
    for span in reversed(marked):
        if (loop := _loop_at(span, place.loop, purpose if span is nearest else None)) is not place.loop:
            if loop is not span.loop and loop.span_id in (span.id, None) and purpose != "question":
                _note_loop(span, loop)
            if purpose == "iteration" and loop.kind == "agent":
                place.loop, place.agents = loop, (*place.agents, loop)
            else:
                place = Place(loop, turn=None if loop.kind == "joined" else place.turn)
        if span.marks.target is not None:
            place.target = span.marks.target
        if span.marks.turn:
            place.turn = span.marks.turn
    if place.agents:
        place.loop = place.agents[0].outer or place.loop
    return place


def trace_loop(top: OpenSpan) -> LoopRef:
    """The trace as a loop, as seen from under one of its root spans."""
    known, policy = top.trace_loop, top.owner.recorder.policy
    if known is not None and not top.is_ended and known.policy is policy:
        return known
    trace = top.trace
    root = trace.root if top.is_ended and top.id not in trace.roots else top
    span_id = root.id if root else None
    if known is None:
        span, started_ns = top.span(), _started_ns(top)
        known = LoopRef(
            "trace",
            f"{trace.id:032x}",
            trace.id,
            policy,
            started_ns,
            title=(span and to_label(span.name)) or "trace",
            span_id=span_id,
            target=top.read_marks().target,
            remote_parent=(span.parent.span_id, started_ns) if span and span.parent else None,
        )
    elif known.span_id != span_id or known.policy is not policy:
        known = known.replace(span_id=span_id, policy=policy)
    top.trace_loop = known
    return known


def _loop_at(span: OpenSpan, outer: LoopRef, purpose: Purpose | None) -> LoopRef:
    """The loop that begins at this span, or else `outer`. `purpose` is given for the nearest such span."""
    marks = span.marks
    loop_id = _joined_id(span) if span.baggage else marks.loop_id
    if marks.name is not None and (span.loop is None or span.loop.kind != "agent"):
        if named_id := marks.loop_id or _baggage_id_named(span, marks.name):
            return _joined(outer, span, named_id, marks.name, holds_it_open=not span.is_ended)
        return _loop_of_span("named", span, marks.name, _joined(outer, span, loop_id, None) if loop_id else outer)
    if loop_id:
        return _joined(outer, span, loop_id, marks.agent)
    # Frameworks nest several spans for one agent, so only one that makes calls of its own is a loop.
    if marks.agent and (span.loop or purpose == "call" or (purpose == "question" and not span.contains & LOOP)):
        return _loop_of_span("agent", span, marks.agent, outer)
    return outer


def _joined(outer: LoopRef, span: OpenSpan, loop_id: str, name: str | None, *, holds_it_open: bool = False) -> LoopRef:
    around = next((each for each in outer.outwards() if each.key == loop_id), None)
    if around is not None and (name is None or around.span_id is not None):
        return around
    outer = (around and around.outer) or outer
    span_id, known = span.id if holds_it_open else None, span.loop
    if known is not None and (known.key, known.outer, known.span_id) == (loop_id, outer, span_id):
        return known
    if name is None and (tree := span.owner.recorder.store.get(loop_id)):
        name, policy = tree.root.ref.name, tree.root.ref.policy
    else:
        policy = _policy(span, name, span.owner.recorder.policy)
    started_ns, target = _started_ns(span), span.marks.target if holds_it_open else None
    return LoopRef("joined", loop_id, outer.trace_id, policy, started_ns, name, name or loop_id, outer, span_id, target)


def _loop_of_span(kind: LoopKind, span: OpenSpan, name: str, outer: LoopRef) -> LoopRef:
    known, span_id, target = span.loop, None if span.is_ended else span.id, span.marks.target
    if known is not None and known.kind == kind:
        is_current = known.outer is outer and known.span_id == span_id and known.target == target
        return known if is_current else known.replace(outer=outer, span_id=span_id, target=target)
    base = outer.policy if kind == "agent" else span.owner.recorder.policy
    policy = _policy(span, name, base)
    shares_budget = kind == "agent" and policy is base
    loop_id = f"{span.id:016x}"
    return LoopRef(
        kind, loop_id, outer.trace_id, policy, _started_ns(span), name, name, outer, span_id, target, shares_budget
    )


def _note_loop(span: OpenSpan, loop: LoopRef) -> None:
    if span.loop is None and span.parent is not None:
        mark_loop_inside(span.parent)
    span.loop = loop


def _policy(span: OpenSpan, name: str | None, base: Policy) -> Policy:
    base = base._for(name) if name in base.loops else span.owner.recorder.policy._for(name, base)
    own = span.report.policy if span.report else None
    return base if own is None else own._for(name, own._over(base))


def _joined_id(span: OpenSpan) -> str | None:
    """The `loopguard.id` that begins at this span, as an attribute or in baggage."""
    if span.marks.loop_id is not None or not span.baggage:
        return span.marks.loop_id
    loop_id = _baggage_id(span)
    return None if span.parent is not None and _baggage_id(span.parent) == loop_id else loop_id


def _baggage_id_named(span: OpenSpan, name: str) -> str | None:
    """Baggage reaches every span below, but a loop of another name is one inside the joined loop."""
    loop_id = _baggage_id(span)
    if loop_id is None or span.loop is not None:
        return loop_id if span.loop and span.loop.kind == "joined" else None
    tree = span.owner.recorder.store.get(loop_id)
    return loop_id if tree is None or tree.root.ref.name in (None, name) else None


def _baggage_id(span: OpenSpan) -> str | None:
    return to_loop_id(span.baggage.get(names.ID)) if span.baggage else None


def _started_ns(span: OpenSpan) -> int:
    live = span.span()
    return (live and live.start_time) or time_ns()
