"""Plays the spans that one export has of a trace that is still running."""

from ..._core.loops.adoption import ParentsAwaited
from ..._core.loops.arrivals import AwaitedParent
from ..._core.loops.facts import CallsMade, IterationMade
from ..._core.loops.reference import LoopRef
from ..._sources.recordings.nodes import SpanNode
from ..._sources.recordings.ordering import MISSING_ROOT_ID, RecordedTrace
from ..._sources.recordings.player import NO_CONTEXT, Player
from ..._sources.recordings.span import RecordedSpan
from ..._sources.spans.identity import identity_of
from ..._sources.spans.membership import place_inside
from ..._sources.spans.open_spans import OpenSpan
from ..._sources.spans.reading import Report
from ..._sources.spans.tracker import Tracker
from .late_charges import LateCharges
from .late_loops import LateLoops
from .parents import MAX_KEPT, Inheritance, Parents, note_latest
from .placing import Work, innermost_loop, place
from .recorder import SpanRecorder
from .trace_memory import TraceMemory

_MAX_LEVELS = 16


class PartPlayer(Player):
    def __init__(
        self,
        tracker: Tracker,
        recorder: SpanRecorder,
        trace: RecordedTrace,
        memory: TraceMemory,
        charges: LateCharges,
    ) -> None:
        super().__init__(tracker, trace)
        self._recorder, self._memory, self._charges = recorder, memory, charges
        tree = recorder.store.get(trace.id)
        self._parents = Parents(tree.arrivals.awaited if tree and tree.arrivals else {})
        self._loops = LateLoops(recorder.guard, trace.id)
        self._arrived: dict[int, AwaitedParent] = {}
        self._placed: dict[int, OpenSpan] = {}
        """The placeholders that the tracker has now."""
        self._top_id = 0
        """The missing span above the one that is being played. 0 if that leads to the root."""

    def play_all(self, nodes: list[SpanNode]) -> None:
        started_ns = min(node.span.start_ns for node in nodes)
        self._trace_loop = self._loops.trace_loop(started_ns)
        for node in nodes:
            if node.span.span_id in self._parents.awaited:
                path = self.trace.outwards(node)
                self._arrived[node.span.span_id] = self._parents.arrive(path, self._depth_of(node))
        for loop, other in self._parents.merged:
            self._loops.adopt(loop, [other], nodes[-1].span.end_ns, self._memory.latest_facts)
        try:
            for node in nodes:
                self._recorder.play(self, node)
        finally:
            self._finish(nodes[-1].span)

    def play(self, node: SpanNode) -> None:
        _, *above = path = self.trace.outwards(node)
        self._top_id = path[-1].parent_id
        parent = self._parents.edit(self._top_id)
        is_loose = node.is_work and not node.marks.loop_id and not any(_holds(each, node) for each in above)
        if is_loose:
            self._place(node, parent, is_remote=path[-1].span.has_remote_parent or not self._top_id)
        self._placeholder().trace_loop = self._loop_around(path, parent)
        around = (each.span for each in above if each.is_open_around(node))
        self._open_around(node, around, self._top_id or MISSING_ROOT_ID)
        opened = self.tracker.spans.spans[self.trace.id, node.span.span_id]
        self._end(node.span)
        self._note(opened, parent, is_loose=is_loose)
        if is_loose and parent.loop is not None and not self._recorder.guard.find_loop(parent.loop):
            parent.loop = None  # the span only repeated a call that another loop has
        if node.marks.target is not None and not node.is_work and opened.loop is None and parent.loop is not None:
            self._loops.describe(parent.loop, node.span.end_ns, target=node.marks.target)

    def _place(self, node: SpanNode, parent: AwaitedParent, *, is_remote: bool) -> None:
        work = Work(node, self._top_id, 0 if is_remote else self._depth_of(node))
        tree = self._recorder.store.get(self.trace.id)
        place(work, parent, self._parents.awaited.values(), tree, self._trace_loop)
        if not node.is_tool:
            parent.works, parent.depth = parent.works + 1, max(parent.depth, work.depth or 1)
        note_latest(parent, node.span.start_ns, node.span.end_ns)
        self._adopt_finished(parent, node.span.start_ns)

    def _depth_of(self, node: SpanNode) -> int:
        depth, parent = 1, self.trace.nodes.get(node.span.parent_id)
        while parent is not None and depth < _MAX_LEVELS:
            depth, parent = depth + 1, self.trace.nodes.get(parent.span.parent_id)
        return depth

    def _loop_around(self, path: list[SpanNode], parent: AwaitedParent) -> LoopRef:
        """The loop that the outermost span of `path` is in."""
        inheritances = filter(None, (self._parents.inheritances.get(each.span.span_id) for each in reversed(path)))
        inherited = [loop for each in inheritances for loop in each.loops]
        loop = parent.loop or (
            inherited[0] if inherited else innermost_loop(self._parents.awaited.values(), path[-1].span)
        )
        inside = {each.id for each in inherited}
        while loop is not None and any(each.id in inside for each in loop.outwards()):
            loop = loop.outer
        return self._loops.for_tracker(loop or self._trace_loop)

    def _placeholder(self) -> OpenSpan:
        top_id, table, memory = self._top_id, self.tracker.spans, self._memory
        if top_id not in self._placed:
            key = self.trace.id, top_id or MISSING_ROOT_ID
            span = memory.placeholders.get(top_id) or OpenSpan(table, key, key[1], None, memory.calls, self.tracker)
            known = self._parents.edit(top_id)
            span.contains, span.usage = known.contains, known.usage
            if named := dict(self._charges.look_up(top_id).whose):
                span.report = Report(named)
                span.set_marks(span.marks, named)
            self._placed[top_id] = memory.placeholders[top_id] = table.spans[key] = span
        return self._placed[top_id]

    def _start(self, span: RecordedSpan) -> None:
        key, table = (self.trace.id, span.span_id), self.tracker.spans
        inheritance = self._parents.inheritances.get(span.span_id)
        if inheritance is None:
            self.tracker.start(span, NO_CONTEXT)
        else:
            self._inherit(table.add(span, key, NO_CONTEXT, self.tracker), inheritance, span)
        if (known := self._arrived.get(span.span_id)) is not None:
            opened = table.spans[key]
            opened.contains |= known.contains
            opened.usage = known.usage
            if placeholder := self._memory.placeholders.pop(span.span_id, None):
                placeholder.parent = opened
            for each in opened.outwards():
                each.read_marks()
            loop = known.loop or next(reversed(known.finished), self._trace_loop)
            self._loops.identify(loop, identity_of(opened), span.end_ns)
            self._charges.settle(span.end_ns)  # while the loop is open, so that it ends with a quota's stop

    def _inherit(self, opened: OpenSpan, inheritance: Inheritance, span: RecordedSpan) -> None:
        loop = place_inside(opened, "call").loop
        if (provisional := inheritance.takes_over) is not None:
            loop = opened.loop = loop.replace(id=provisional.id, is_provisional=True)
            self._loops.take_over(loop, span.end_ns)
        self._loops.adopt(loop, inheritance.adopts, span.end_ns, self._memory.latest_facts)

    def _note(self, ended: OpenSpan, parent: AwaitedParent, *, is_loose: bool) -> None:
        """Keep what the parent will need of a span that has just been played."""
        recorder = self._recorder
        if is_loose:
            self._memory.latest_facts += [fact for fact in recorder.facts if isinstance(fact, CallsMade)]
        if is_loose and (scores := [fact.score for fact in recorder.facts if isinstance(fact, IterationMade)]):
            parent.scores = (*parent.scores, *scores)[-MAX_KEPT:]
        if (loop := ended.loop) and loop.kind != "joined" and sum(bool(each.loop) for each in ended.outwards()) == 1:
            parent.finished = (*parent.finished, loop)[-MAX_KEPT:]

    def _adopt_finished(self, parent: AwaitedParent, time_ns: int) -> None:
        if parent.loop is not None and parent.finished:
            self._loops.adopt(parent.loop, [AwaitedParent(finished=parent.finished)], time_ns)
            parent.finished = ()

    def _finish(self, last: RecordedSpan) -> None:
        parents, tops = self._parents, [node for node in self.trace.nodes.values() if node.span.has_remote_parent]
        for span_id, placeholder in self._placed.items():
            self.tracker.spans.spans.pop(placeholder.key, None)
            parent = parents.edit(span_id)
            parent.contains, parent.usage = placeholder.contains, placeholder.usage
            self._adopt_finished(parent, last.end_ns)
            if not parent.ended_ns and not parent.contains:
                parents.remove(span_id)
        # Another process may never send its span, so only a scored loop stays open for that process's next request.
        for parent_id in {node.parent_id for node in tops} & parents.awaited.keys():
            if not parents.awaited[parent_id].scores and (parent := parents.remove(parent_id)).role == "owner":
                self._loops.close(parent.loop, last.end_ns)
        for loop in parents.forget_oldest():
            self._loops.close(loop, last.end_ns, "abandoned")
        if root := next(iter(self.trace.roots), None):
            self._loops.close_trace(root.span, parents.awaited.get(0))
            for span_id in list(parents.awaited):
                parents.remove(span_id)
        elif tops and not parents.awaited:
            self._loops.close_request(last)
        placeholders = self._memory.placeholders
        self._memory.placeholders = {key: placeholders[key] for key in placeholders.keys() & parents.awaited.keys()}
        if tree := self._recorder.store.get(self.trace.id):
            about, calls = (tree.root.ref, last.end_ns), self._memory.last_calls()
            self._recorder.guard.record([ParentsAwaited(*about, changes=parents.changes, last_calls=calls)])


def _holds(above: SpanNode, work: SpanNode) -> bool:
    """Whether a span that has come is the work's loop."""
    marks = above.marks
    return bool(marks.name or marks.loop_id or (marks.agent and not work.is_iteration))
