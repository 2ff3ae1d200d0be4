"""Which loop work goes to, while its parent has not come.

An SDK exports a span when it ends, so a parent that has not come is still open. Work under a second such parent is
therefore another loop's, beside the first or inside it, unless that parent can be a wrapper around one step.
"""

from collections.abc import Iterable
from operator import attrgetter
from typing import NamedTuple

from ..._core.loops.arrivals import AwaitedParent
from ..._core.loops.reference import LoopRef
from ..._core.loops.tree import LoopTree
from ..._sources.recordings.nodes import SpanNode, latest_start
from ..._sources.recordings.span import RecordedSpan

# Where parents are lost, each loop would seem to be inside the one before.
_MAX_NESTING = 8


class Work(NamedTuple):
    """A call or an iteration that is in no loop's span so far."""

    node: SpanNode
    parent_id: int
    """The nearest span above it that has not come."""
    depth: int
    """How far below that span it is. 0 if that span is in another process, which may never send it."""


def place(
    work: Work, own: AwaitedParent, others: Iterable[AwaitedParent], tree: LoopTree | None, trace: LoopRef
) -> None:
    """Give `own`, the work's parent, its loop."""
    node = work.node
    if own.loop is not None:
        if own.role == "doubtful" and own.works and not node.is_tool:
            own.loop, own.role = _begin(work, trace if node.is_iteration else own.loop), "owner"
        return
    if tree is None:
        own.loop = _begin(work, trace)
    elif known := tree.loops.get(f"{work.parent_id:016x}"):
        own.loop = known.ref
    elif (ended := tree.last_ended) and ended.key == trace.key and _is_late(node, tree):
        own.loop = ended
    elif running := [each for each in others if each.loop is not None]:
        _place_among(work, own, running, tree)
    elif tree.root.has_work or not work.depth:
        own.loop = trace
    else:
        own.loop = _begin(work, trace)


def innermost_loop(parents: Iterable[AwaitedParent], span: RecordedSpan) -> LoopRef | None:
    """The loop around a span that is under a parent of which nothing is known."""
    earlier = [each for each in parents if each.loop is not None and not _overlaps(span, each)]
    return max(earlier, key=attrgetter("ended_ns")).loop if earlier else None


def _place_among(work: Work, own: AwaitedParent, running: list[AwaitedParent], tree: LoopTree) -> None:
    node = work.node
    asking = [each for each in running if _awaits_tools(each, tree)]
    latest = max(asking if node.is_tool and asking else running, key=attrgetter("ended_ns"))
    ref = latest.loop or tree.root.ref
    loop = tree.own(ref) or tree.root
    depth = max(each.depth for each in running if each.loop is not None and each.loop.id == ref.id)
    is_named_apart = node.is_iteration and loop.ref.name not in (None, node.marks.name)
    if (node.is_tool and depth) or ref.kind == "trace":
        own.loop, own.role = ref, "wrapper"
    elif is_named_apart or (work.depth and _overlaps(node.span, latest)):
        own.loop = _begin(work, ref.outer or ref)
    elif work.depth < depth:
        own.loop, own.role = ref, "wrapper"
    elif latest.works <= 1 and latest not in asking and bool(latest.scores) == node.is_iteration:
        # An exporter's filter may drop every step's wrapper. A second step under this parent shows that it is none.
        own.loop, own.role = ref, "doubtful"
    else:
        own.loop = _begin(work, (ref.outer or ref) if node.is_iteration and latest.scores else ref)


def _begin(work: Work, outer: LoopRef) -> LoopRef:
    node, outer = work.node, [*outer.outwards()][-_MAX_NESTING:][0]
    return LoopRef(
        "named" if node.is_iteration else "agent",
        f"{work.parent_id:016x}",
        outer.trace_id,
        outer.outermost.policy,
        node.span.start_ns,
        title="loop" if node.is_iteration else "agent",
        outer=outer,
        span_id=work.parent_id,
        # The trace's budget then holds, however its work is divided among loops.
        shares_budget=node.marks.name is None,
        is_provisional=True,
    )


def _awaits_tools(parent: AwaitedParent, tree: LoopTree) -> bool:
    loop = tree.own(parent.loop) if parent.loop else None
    return loop is not None and loop.assembler is not None and loop.assembler.awaits_tools


def _overlaps(span: RecordedSpan, parent: AwaitedParent) -> bool:
    return latest_start(span.start_ns) < parent.ended_ns and parent.started_ns < span.end_ns


def _is_late(node: SpanNode, tree: LoopTree) -> bool:
    """The trace has ended, and this was part of it."""
    return not tree.root.has_span and tree.arrivals is not None and node.span.start_ns < tree.arrivals.latest_ns
