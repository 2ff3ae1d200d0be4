"""What the tracker has been told of one trace, and how to tell it more."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from weakref import ref

from opentelemetry.context import Context

from ... import _names as names
from ..._recordings.span import RecordedSpan
from ..._recordings.trees import PlaceholderSpan
from ..._sources.dialects import genai
from ..._sources.tracker import Tracker
from .arrivals import Arrival, has_remote_parent
from .families import NO_PARENT, Family, Role, Top, cast, survey, tops_of

UNNAMED = "unnamed loop"
_MAX_STAND_INS = 5000
_ROOT_ID = 2**64  # one more than any span's
_NO_CONTEXT = Context()


@dataclass(slots=True)
class Plan:
    """The next spans for the tracker. Making one changes nothing."""

    layout: Layout
    spans: dict[int, Arrival]
    tops: dict[int, Top]
    families: dict[int, Family]
    roles: dict[int, Role]
    withheld: dict[int, Arrival]
    is_exact: bool
    """Whether the result is that of playing the whole trace again, given that the spans end in order."""

    def cast_list(self) -> list[RecordedSpan]:
        """The spans, with a stand-in for each parent that is missing. A stand-in's end is never played."""
        spans = [arrival.span for arrival in self.spans.values()]
        if not spans:
            return spans
        trace_id = self.layout.trace_id
        times = min(span.start_ns for span in spans), max(span.end_ns for span in spans)
        missing = {top.missing_id for top in self.tops.values()} - {NO_PARENT}
        stand_ins = [_stand_in(trace_id, each, self.roles.get(each), *times) for each in sorted(missing)]
        if not self.has_root:
            stand_ins.append(PlaceholderSpan("", trace_id, _ROOT_ID, 0, *times))
        return [*stand_ins, *spans]

    @property
    def has_root(self) -> bool:
        return any(not arrival.span.parent_id for arrival in self.spans.values())


class Layout:
    """Stand-ins stay open until their spans come. All hang under one more, which stands in for the root."""

    __slots__ = (
        "_families",
        "_over_iterations",
        "_remote_parent_id",
        "_roles",
        "_stand_ins",
        "_withheld",
        "has_root",
        "is_empty",
        "played",
        "trace_id",
    )

    def __init__(self, trace_id: int, before: Layout | None = None) -> None:
        self.trace_id = trace_id
        self.is_empty, self.has_root = True, False
        self.played: set[int] = set()
        self._stand_ins: dict[int, RecordedSpan] = {}
        self._families: dict[int, Family] = {}
        self._roles: dict[int, Role] = {}
        self._withheld: dict[int, Arrival] = {}
        self._over_iterations: set[int] = set()
        self._remote_parent_id: int | None = before._remote_parent_id if before else None

    def awaits(self, span_id: int) -> bool:
        return span_id in self._stand_ins

    def plan(self, new: Iterable[Arrival], known: Mapping[int, Arrival]) -> Plan:
        """`known` has the new spans, and may have earlier ones."""
        spans, is_exact = self._gather(new, known)
        tops = tops_of(spans)
        families = survey(spans, tops, self._families)
        roles, waiting = cast(families)
        withheld: dict[int, Arrival] = {}
        for span_id in waiting:
            is_exact &= span_id in spans
            while span_id in spans:
                withheld[span_id] = spans.pop(span_id)
                span_id = withheld[span_id].span.parent_id
        if withheld:
            tops = tops_of(spans)
            families = survey(spans, tops, self._families)
            roles, _ = cast(families)
        is_exact = is_exact and (self.is_empty or self._still_holds(spans, tops, roles))
        return Plan(self, spans, tops, families, roles, withheld, is_exact)

    def adopt(self, plan: Plan) -> None:
        """Call it before the plan's spans are played."""
        self._families, self._roles, self._withheld = plan.families, plan.roles, plan.withheld
        while len(self._families) > _MAX_STAND_INS:
            del self._families[next(iter(self._families))]
        for span_id, arrival in plan.spans.items():
            if arrival.is_iteration or span_id in self._over_iterations:
                self._over_iterations.discard(span_id)
                self._over_iterations.add(plan.tops[span_id].missing_id)
        if self._remote_parent_id is None and plan.spans:
            # A worker's trace: with Redis, this places its work in a loop that another process holds.
            tops = (each.span for each in plan.spans.values() if each.span.parent_id not in plan.spans)
            self._remote_parent_id = next((span.parent_id for span in tops if has_remote_parent(span)), 0)
        if self.has_root:
            self._remote_parent_id = self._remote_parent_id or _ROOT_ID + 1  # or the trace would start afresh
        self.played.update(plan.spans)
        self.has_root |= plan.has_root
        self.is_empty &= not plan.spans

    def play(self, tracker: Tracker, span: RecordedSpan, *, is_end: bool) -> None:
        if isinstance(span, PlaceholderSpan):
            if not is_end and span.span_id not in self._stand_ins:
                self._open(tracker, span)
        elif is_end:
            tracker.end(span)
            self._stand_ins.pop(span.span_id, None)
            if not span.parent_id and (root := self._stand_ins.get(_ROOT_ID)):
                self._close_stand_ins(tracker, root, span)
        elif span.span_id in self._stand_ins:
            self._take_place(tracker, span)
        elif span.parent_id or _ROOT_ID not in self._stand_ins:
            tracker.start(span, _NO_CONTEXT)
        else:
            self._stand_ins[span.span_id] = span.under(_ROOT_ID)
            tracker.start(self._stand_ins[span.span_id], _NO_CONTEXT)

    def _gather(self, new: Iterable[Arrival], known: Mapping[int, Arrival]) -> tuple[dict[int, Arrival], bool]:
        """The spans that the tracker needs, and whether none of their parents has ended there."""
        spans, roots, is_exact = dict(self._withheld), [], True
        for arrival in new:
            if arrival.is_telling or arrival.span.span_id in self._stand_ins:
                spans[arrival.span.span_id] = arrival
            elif not arrival.span.parent_id:
                roots.append(arrival)
        if spans or not self.is_empty:
            spans.update((root.span.span_id, root) for root in roots)
        for arrival in list(spans.values()):
            parent_id = arrival.span.parent_id
            while parent_id in known and parent_id not in spans and parent_id not in self.played:
                spans[parent_id] = known[parent_id]
                parent_id = known[parent_id].span.parent_id
            is_exact &= parent_id not in self.played
        return spans, is_exact

    def _still_holds(self, spans: Mapping[int, Arrival], tops: Mapping[int, Top], roles: Mapping[int, Role]) -> bool:
        """Whether these spans bear out all that the stand-ins have let the tracker believe."""
        root = self._stand_ins.get(_ROOT_ID)
        if root is None:
            return not spans
        if any(roles.get(each) != self._roles.get(each) for each in (*roles, *self._roles) if each in self._stand_ins):
            return False
        for span_id, top in tops.items():
            if top.missing_id == NO_PARENT or spans[span_id].span.start_ns < root.start_ns:
                return False
            if span_id in self._stand_ins and _changes_work(top, roles, has_scores=span_id in self._over_iterations):
                return False
        return True

    def _open(self, tracker: Tracker, span: RecordedSpan) -> None:
        if span.span_id == _ROOT_ID and self._remote_parent_id:
            parent_id = self._remote_parent_id
            span = PlaceholderSpan("", self.trace_id, _ROOT_ID, parent_id, span.start_ns, 0, has_remote_parent=True)
        if len(self._stand_ins) >= _MAX_STAND_INS:
            oldest = self._stand_ins.pop(next(each for each in self._stand_ins if each != _ROOT_ID))
            self._over_iterations.discard(oldest.span_id)
            tracker.end(_ended(oldest, span.start_ns))
        self._stand_ins[span.span_id] = span
        tracker.start(span, _NO_CONTEXT)

    def _take_place(self, tracker: Tracker, span: RecordedSpan) -> None:
        """The stand-in's node has noted what ended inside it, so the span inherits it."""
        with tracker.registry.lock:
            trace = tracker.registry.traces.get(self.trace_id)
            if trace is not None and (node := trace.nodes.get(span.span_id)) and not node.is_root:
                node.span, node.parent = ref(span), trace.nodes.get(span.parent_id) or node.parent

    def _close_stand_ins(self, tracker: Tracker, root: RecordedSpan, real_root: RecordedSpan) -> None:
        """For a trace that cannot be played again."""
        del self._stand_ins[_ROOT_ID]
        while self._stand_ins:
            tracker.end(_ended(self._stand_ins.popitem()[1], real_root.end_ns))
        tracker.end(
            PlaceholderSpan("", self.trace_id, _ROOT_ID, 0, root.start_ns, real_root.end_ns, status=real_root.status)
        )


def _changes_work(top: Top, roles: Container[int], *, has_scores: bool) -> bool:
    return top.has_marks or top.missing_id in roles or (top.has_target and has_scores)


def _stand_in(trace_id: int, span_id: int, role: Role | None, started_ns: int, ended_ns: int) -> PlaceholderSpan:
    if role is None:
        return PlaceholderSpan("", trace_id, span_id, _ROOT_ID, started_ns, ended_ns)
    as_agent = {genai.OPERATION: "invoke_agent", "gen_ai.agent.name": UNNAMED}
    attributes = as_agent if role.kind == "agent" else {names.NAME: role.name or UNNAMED}
    return PlaceholderSpan("", trace_id, span_id, _ROOT_ID, role.started_ns, ended_ns, attributes=attributes)


def _ended(stand_in: RecordedSpan, end_ns: int) -> PlaceholderSpan:
    return PlaceholderSpan("", stand_in.trace_id, stand_in.span_id, _ROOT_ID, stand_in.start_ns, end_ns)
