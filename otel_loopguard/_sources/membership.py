"""Which loop a span belongs to. Call all of this with the registry's lock held.

Attributes are read when a span inside needs them, not when their span starts: most frameworks set them later.
"""

from __future__ import annotations

from .. import _names as names
from .._engine.policy import Policy
from .._registry.events import Event, LoopStarted
from .._registry.memory import MAX_OPEN_SPANS, Registry
from .._registry.records import Loop, LoopKind, Marks, Node, Owner, Trace
from . import duplicates
from .reading import read_marks
from .values import to_label

_NO_MARKS = Marks()


def marks_of(node: Node) -> Marks:
    span = None if node.is_ended else node.span()
    if span is not None:
        attributes = span.attributes.copy()  # type: ignore[attr-defined]
        if node.report is not None:
            attributes.update(node.report.attributes)
        # A name, an id or a kind is set once, which shows in the count. Only these two are changed later.
        stamp = len(attributes), attributes.get(names.TARGET), attributes.get(names.TURN)
        if stamp != node.marks_stamp:
            node.marks, node.marks_stamp = read_marks(span.name, attributes), stamp
            node.lane = node.call_loop = None
    return node.marks or _NO_MARKS


def joined_id(node: Node, marks: Marks) -> str | None:
    """The `loopguard.id` that begins at this span, as an attribute or in baggage."""
    if marks.loop_id is None and node.baggage_id is not None:
        is_inherited = node.parent is not None and node.parent.baggage_id == node.baggage_id
        return None if is_inherited else to_label(node.baggage_id)
    return marks.loop_id


class Locator:
    """Finds, and where need be opens, the loops around one span."""

    __slots__ = ("_events", "_now_ns", "_owner", "_registry", "_trace", "target", "turn")

    def __init__(self, registry: Registry, trace: Trace, owner: Owner, now_ns: int, events: list[Event]) -> None:
        self._registry, self._trace, self._owner = registry, trace, owner
        self._now_ns, self._events = now_ns, events
        self.target: float | None = None
        """The nearest `loopguard.target` between the span and its loop; likewise the turn."""
        self.turn: str | None = None

    def loop_of(self, node: Node, *, is_call: bool) -> Loop:
        marks = node.marks or _NO_MARKS
        self.target = self.turn = None
        if (marks.loop_id or node.baggage_id) and (loop_id := joined_id(node, marks)):
            return self._joined(loop_id, node, marks.name, is_anchor=False)
        # A name on the iterations themselves names their loop, which helps when its span is not to be had.
        name = None if node.loop and (node.loop.guard.iterations or node.loop.guard.steps) else marks.name
        loop = self._enclosing(node.parent, name, is_call=is_call)
        if loop.kind == "trace" and not loop.is_open:
            self._start_trace_loop(loop, node, name)
        return loop

    def open_loop(self, node: Node) -> Loop | None:
        """The loop that a span with `loopguard.name` is."""
        marks = marks_of(node)
        return None if marks.name is None else self._loop_at(node, marks, None)

    def trace_loop(self) -> Loop:
        trace = self._trace
        if trace.loop is None:
            trace_id = int(trace.key)
            span = trace.root.span() if trace.root else None
            started_ns = (span and span.start_time) or self._now_ns
            owner = trace.root.owner if trace.root else self._owner
            trace.loop = Loop("trace", f"{trace_id:032x}", trace_id, owner, owner.policy, started_ns)
            trace.loop.title = (span and to_label(span.name)) or "trace"
        return trace.loop

    def whole(self) -> Loop:
        """The loop that a trace id, or a `loopguard.id`, stands for as a whole."""
        trace, owner = self._trace, self._owner
        if isinstance(trace.key, int):
            return self.trace_loop()
        if trace.loop is None:
            trace.loop = Loop("joined", trace.key, 0, owner, owner.policy, self._now_ns)
            trace.loop.title, trace.is_finished = trace.key, True
        return trace.loop

    def take_over(self, node: Node) -> None:
        """Give a loop that another processor has only just opened to this one."""
        for each in (node.loop, self._trace.loop):
            if each is not None and each.owner is not self._owner and not (each.guard.iterations or each.guard.steps):
                each.owner = self._owner
                each.restart(self._policy(node, each.name, self._owner.policy), each.guard.started_ns)
                if each.is_open:
                    self.start(each, each.guard.started_ns)

    def start(self, loop: Loop, time_ns: int) -> None:
        loop.is_open = loop.is_started = loop.limits_apply = True
        loop.tally = self._owner.tally_for(loop.name)
        self._events.append(LoopStarted(loop, time_ns))
        self.watch(loop)

    def watch(self, loop: Loop) -> None:
        """List the loop with the trace, and keep `should_stop` off its short cut if time can stop it."""
        open_loops = self._trace.open_loops
        if loop.is_open and loop not in open_loops:
            if len(open_loops) >= MAX_OPEN_SPANS:
                del open_loops[next(iter(open_loops))]
            open_loops[loop] = None
        if loop.guard.policy.budget.max_seconds is not None or loop.guard.is_stopped:
            self._trace.is_alert = True
            if loop.kind == "joined":
                self._registry.alerts.add(loop.id)

    def _enclosing(self, node: Node | None, name: str | None, *, is_call: bool) -> Loop:
        while node is not None:
            marks = marks_of(node)
            if marks is not _NO_MARKS or node.baggage_id is not None:
                if self.target is None:
                    self.target = marks.target
                self.turn = self.turn or marks.turn
                if loop := self._loop_at(node, marks, name):
                    return loop
                if is_call and marks.agent is not None:
                    return node.loop or self._open("agent", node, marks.agent)
            node = node.parent
        return self.trace_loop()

    def _outer_of(self, inner: Node) -> Loop:
        """An agent's span counts only if it has made calls of its own: frameworks nest several for one agent."""
        node = inner.parent
        while node is not None:
            if loop := self._loop_at(node, marks_of(node), None) or node.loop:
                return loop
            node = node.parent
        return self.trace_loop()

    def _loop_at(self, node: Node, marks: Marks, name: str | None) -> Loop | None:
        if node.loop is not None and node.loop.kind == "named":
            return node.loop
        if marks.name is not None:
            if loop_id := marks.loop_id or self._baggage_id_for(node, marks.name):
                return self._joined(loop_id, node, marks.name, is_anchor=not node.is_ended)
            return node.loop or self._open("named", node, marks.name)
        if loop_id := joined_id(node, marks):
            return self._joined(loop_id, node, name or marks.agent, is_anchor=False)
        return None

    def _open(self, kind: LoopKind, node: Node, name: str) -> Loop:
        outer = self._outer_of(node)
        base = outer.guard.policy if kind == "agent" else self._owner.policy
        policy = self._policy(node, name, base)
        span = node.span()
        started_ns = (span and span.start_time) or self._now_ns
        loop = Loop(kind, f"{node.span_id:016x}", int(self._trace.key), self._owner, policy, started_ns)
        loop.name = loop.title = name
        loop.outer, loop.anchor, node.loop = outer, node, loop
        if kind == "agent" and policy is base:
            # Agents that run one after another, each within its limits, can still be one runaway trace.
            outer.limits_apply = True
        mark_loop_inside(node.parent)
        if node.is_ended:
            loop.is_started = True
        else:
            self.start(loop, started_ns)
        return loop

    def _joined(self, loop_id: str, node: Node, name: str | None, *, is_anchor: bool) -> Loop:
        registry = self._registry
        self.trace_loop()
        holder = registry.traces.get(loop_id)
        loop = holder.loop if holder else None
        span = node.span()
        started_ns = (span and span.start_time) or self._now_ns
        if holder is None or loop is None:
            policy = self._policy(node, name, self._owner.policy)
            loop = Loop("joined", loop_id, int(self._trace.key), self._owner, policy, started_ns)
            loop.name, loop.title = name, name or loop_id
            holder = registry.add(loop_id)
            holder.loop, holder.is_finished = loop, True
        loop.trace_id, loop.outer = int(self._trace.key), self._outer_of_joined(node, loop)
        if is_anchor:
            node.loop = loop
            loop.anchor = loop.anchor or node
        if not loop.is_open and not loop.guard.is_stopped:
            self.start(loop, started_ns)
        elif not loop.is_open:
            self._trace.last_ended = loop
        self.watch(loop)
        registry.touch(holder)
        return loop

    def _baggage_id_for(self, node: Node, name: str) -> str | None:
        """Baggage reaches every span below, but a loop of another name is one inside the joined loop."""
        loop_id = to_label(node.baggage_id)
        joined = self._registry.joined(loop_id) if loop_id else None
        return None if joined is not None and joined.name not in (None, name) else loop_id

    def _outer_of_joined(self, node: Node, joined: Loop) -> Loop | None:
        """The loop around it for now: each of its traces has another."""
        ancestor = node.parent
        while ancestor is not None and (ancestor.loop is None or joined in ancestor.loop.outwards()):
            ancestor = ancestor.parent
        whole = self._trace.loop
        return ancestor.loop if ancestor else whole if whole is not None and whole.is_started else None

    def _start_trace_loop(self, loop: Loop, node: Node, name: str | None) -> None:
        root = self._trace.root
        if loop.is_started and (loop.guard.is_stopped or self._trace.is_finished):
            return
        if not loop.is_started and name is not None:
            loop.name = loop.title = name
            loop.guard.policy = self._policy(node, name, self._owner.policy)
        loop.anchor = root
        self.start(loop, self._now_ns if loop.is_started else loop.guard.started_ns)

    def _policy(self, node: Node, name: str | None, base: Policy) -> Policy:
        if name is not None and (override := base.loops.get(name) or self._owner.policy.loops.get(name)):
            base = override._over(base)
        own = node.report.policy if node.report else None
        if own is not None:
            base = own._over(base)
            if name is not None and name in own.loops:
                base = own.loops[name]._over(base)
        return base


def mark_loop_inside(node: Node | None) -> None:
    """Note that these spans only wrap a loop, even if they look like agents."""
    while node is not None and not node.contains & duplicates.LOOP:
        node.contains |= duplicates.LOOP
        node = node.parent
