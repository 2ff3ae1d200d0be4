"""Which loop a span belongs to, from the spans around it."""

from __future__ import annotations

from time import time_ns
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from ..._core import names
from ..._core.loops.answers import FindTree, find_loop
from ..._core.loops.loop import Loop
from ..._core.loops.reference import LoopKind, LoopRef
from ..._core.policy import Policy
from ..values import to_label, to_loop_id
from . import duplicates
from .marks import NO_MARKS, Marks
from .open_spans import OpenSpan

Purpose = Literal["call", "iteration", "question"]


class Place(Struct):
    loop: LoopRef
    target: float | None = None
    """The nearest `loopguard.target` between the span and its loop; likewise the turn."""
    turn: str | None = None
    agents: tuple[LoopRef, ...] = ()
    """For an iteration: the agents between it and its loop."""


class LoopResolver:
    """A span belongs to the loop that its id names, else the nearest named one or agent, else its trace."""

    def __init__(self, find: FindTree) -> None:
        self._find = find

    def find(self, loop: LoopRef) -> Loop | None:
        return find_loop(self._find, loop)

    def place_of_work(self, span: OpenSpan, purpose: Purpose) -> Place:
        """For a call or an iteration that has just ended."""
        marks, parent = span.marks, span.parent
        place = Place(trace_loop(span)) if parent is None else self.place_inside(parent, purpose)
        if marks is NO_MARKS and not span.baggage:
            return place
        if loop_id := _joined_id(span, marks):
            return Place(self._joined(place.loop, span, loop_id, marks.name, holds_it_open=False))
        # A name on the iterations themselves names their loop, which helps when its span is not to be had.
        is_unnamed = place.loop.name is None and not span.contains & duplicates.WORK_OF_ITS_OWN
        if marks.name is not None and is_unnamed:
            policy = _policy(span, marks.name, span.owner.recorder.policy)
            return replace(place, loop=place.loop.replace(name=marks.name, title=marks.name, policy=policy))
        return place

    def place_inside(self, innermost: OpenSpan, purpose: Purpose) -> Place:
        """For whatever happens inside a span. A question leaves no mark."""
        marked, nearest, top = _marked_spans(innermost)
        loop, target, turn = trace_loop(top), None, None
        if not marked:
            return Place(loop)
        agents: tuple[LoopRef, ...] = ()
        while marked:
            span, marks = marked.pop()
            inner = self._loop_at(span, marks, loop, purpose if span is nearest else None)
            if inner is not loop:
                if inner is not span.loop and inner.span_id in (span.id, None) and purpose != "question":
                    _note_loop(span, inner)
                if inner.kind == "agent" and purpose == "iteration":
                    agents += (inner,)
                else:
                    target, turn, agents = None, None, ()
            loop, target, turn = inner, target if marks.target is None else marks.target, marks.turn or turn
        return Place((agents and agents[0].outer) or loop, target, turn, agents)

    def _loop_at(self, span: OpenSpan, marks: Marks, outer: LoopRef, purpose: Purpose | None) -> LoopRef:
        """The loop that begins at this span, or else `outer`. `purpose` is given for the nearest such span."""
        loop_id = _joined_id(span, marks)
        if marks.name is not None and (span.loop is None or span.loop.kind != "agent"):
            # Baggage reaches every span below, but a loop of another name is one inside the joined loop.
            from_baggage = _baggage_id(span)
            if marks.loop_id or (from_baggage and self._may_be_named(from_baggage, marks.name, span)):
                joined_id = marks.loop_id or from_baggage or ""
                return self._joined(outer, span, joined_id, marks.name, holds_it_open=not span.is_ended)
            if loop_id:
                outer = self._joined(outer, span, loop_id, None, holds_it_open=False)
            return _loop_of_span("named", span, marks.name, outer)
        if loop_id:
            return self._joined(outer, span, loop_id, marks.agent, holds_it_open=False)
        # Frameworks nest several spans for one agent, so only one that makes calls of its own is a loop.
        wraps_a_loop = span.contains & duplicates.LOOP
        if marks.agent and (span.loop or purpose == "call" or (purpose == "question" and not wraps_a_loop)):
            return _loop_of_span("agent", span, marks.agent, outer)
        return outer

    def _may_be_named(self, loop_id: str, name: str, span: OpenSpan) -> bool:
        if span.loop is not None:
            return span.loop.kind == "joined"
        tree = self._find(loop_id)
        return tree is None or tree.root.ref.name in (None, name)

    def _joined(
        self, outer: LoopRef, span: OpenSpan, loop_id: str, name: str | None, *, holds_it_open: bool
    ) -> LoopRef:
        around = next((each for each in outer.outwards() if each.key == loop_id), None)
        if around is not None and (name is None or around.span_id is not None):
            return around
        outer = (around and around.outer) or outer
        span_id, known = span.id if holds_it_open else None, span.loop
        if known is not None and (known.key, known.outer, known.span_id) == (loop_id, outer, span_id):
            return known
        tree = self._find(loop_id)
        if tree is not None and name is None:
            name, policy = tree.root.ref.name, tree.root.ref.policy
        else:
            policy = _policy(span, name, span.owner.recorder.policy)
        started_ns, target = _started_ns(span), span.marks.target if holds_it_open else None
        return LoopRef(
            "joined", loop_id, outer.trace_id, policy, started_ns, name, name or loop_id, outer, span_id, target
        )


def _marked_spans(innermost: OpenSpan) -> tuple[list[tuple[OpenSpan, Marks]], OpenSpan | None, OpenSpan]:
    """From the inside out, the spans that say anything; the first that may begin a loop; and the root."""
    marked, nearest, span = [], None, innermost
    while True:
        marks = span.read_marks()
        if marks is not NO_MARKS or span.baggage:
            marked.append((span, marks))
            if nearest is None and (marks.name or marks.agent or _joined_id(span, marks)):
                nearest = span
        if span.parent is None:
            return marked, nearest, span
        span = span.parent


def trace_loop(top: OpenSpan) -> LoopRef:
    """The trace as a loop, as seen from under one of its root spans."""
    trace, known = top.trace, top.trace_loop
    if known is not None and not top.is_ended and known.policy is top.owner.recorder.policy:
        return known
    root = trace.root if top.is_ended and top.id not in trace.roots else top
    span_id = root.id if root else None
    if known is None:
        span = top.span()
        title, started_ns = (span and to_label(span.name)) or "trace", _started_ns(top)
        parent = span.parent if span else None
        known = LoopRef(
            "trace",
            f"{trace.id:032x}",
            trace.id,
            top.owner.recorder.policy,
            started_ns,
            title=title,
            span_id=span_id,
            target=top.read_marks().target,
            remote_parent=parent and (parent.span_id, started_ns),
        )
    elif known.span_id != span_id or known.policy is not top.owner.recorder.policy:
        known = known.replace(span_id=span_id, policy=top.owner.recorder.policy)
    top.trace_loop = known
    return known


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
        duplicates.mark_loop_inside(span.parent)
    span.loop = loop


def _policy(span: OpenSpan, name: str | None, base: Policy) -> Policy:
    base = base._for(name) if name in base.loops else span.owner.recorder.policy._for(name, base)
    own = span.report.policy if span.report else None
    return base if own is None else own._for(name, own._over(base))


def _joined_id(span: OpenSpan, marks: Marks) -> str | None:
    """The `loopguard.id` that begins at this span, as an attribute or in baggage."""
    if marks.loop_id is not None or not span.baggage:
        return marks.loop_id
    loop_id = _baggage_id(span)
    return None if span.parent is not None and _baggage_id(span.parent) == loop_id else loop_id


def _baggage_id(span: OpenSpan) -> str | None:
    return to_loop_id(span.baggage.get(names.ID)) if span.baggage else None


def _started_ns(span: OpenSpan) -> int:
    live = span.span()
    return (live and live.start_time) or time_ns()
