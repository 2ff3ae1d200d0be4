"""The rules that a tree needs only when several processes change it. A shared store calls `apply_shared`."""

import dataclasses
from collections.abc import Sequence

from msgspec.structs import replace

from ..policy import UNKNOWN_MODEL
from . import facts
from .answers import FindTree, Question, find_loop
from .events import Event
from .facts import Fact
from .loop import Loop
from .reference import LoopRef
from .tree import LoopTree

_COMMANDS = (facts.StopRequested, facts.ResetRequested, facts.ResumeRequested)
_CLAIMS = (facts.CallClaimed, facts.LimitedCallEnded)


def apply_shared(tree: LoopTree, batch: Sequence[Fact]) -> list[Event]:
    if is_command(batch):
        return tree.apply(batch)
    tree.is_observed = True
    if isinstance(tree.key, int):
        if tree.root_ns is None and is_root(trace := batch[0].loop.outermost):
            tree.root_ns = trace.started_ns
        batch = [placed for fact in batch if (placed := _placed_fact(tree, fact))]
    if tree.is_loaded:
        for ref in {ref: None for fact in batch for ref in fact.loop.outwards()}:
            _choose_settings(tree, ref)
        batch = [_priced(tree, fact) for fact in batch]
    return tree.apply(batch)


def is_command(batch: Sequence[Fact]) -> bool:
    return isinstance(batch[0], _COMMANDS)


def is_root(ref: LoopRef) -> bool:
    """Whether this is a trace as seen from under its open root span."""
    return ref.kind == "trace" and ref.span_id is not None and ref.remote_parent is None


def descriptions(find: FindTree, asker: LoopRef) -> list[Fact]:
    """A coordinator may do no work of its own, and still its settings and its target are the loop's."""
    news: list[Fact] = []
    for ref in (asker.outermost, asker) if asker.kind == "named" else (asker.outermost,):
        loop = find_loop(find, ref)
        lacks_root = is_root(ref) and (loop is None or not is_root(loop.ref))
        lacks_target = ref.target is not None and (loop is None or loop.ref.target is None)
        if ref.span_id is not None and not ref.is_loaded and (lacks_root or lacks_target):
            news.append(facts.LoopOpened(ref, ref.started_ns))
    return news


def placed_question(find: FindTree, question: Question) -> Question:
    """A caller under a span of another process is inside whichever loop that span is in."""
    if isinstance(question.key, str) or (tree := find(question.key)) is None:
        return question
    if question.loop is not None and question.is_inside:
        return question._replace(loop=_placed(tree, question.loop))
    if question.loop is None and question.remote_parent is not None:
        host = host_of(tree, (question.remote_parent, question.now_ns))
        return question._replace(loop=host.ref if host else None, is_inside=True)
    return question


def host_of(tree: LoopTree, remote_parent: tuple[int, int], *, is_named: bool = False) -> Loop | None:
    """The named loop that sent the work under a remote parent. `is_named` if the work is a named loop itself.

    The parent is often a span inside that loop, which the tree does not know. Then it is the innermost named loop
    that was open when the work began, unless several were open side by side.
    """
    parent_id, began_ns = remote_parent
    if (parent := tree.loops.get(f"{parent_id:016x}")) and parent.ref.kind == "named":
        return parent
    named = [
        loop
        for loop in list(tree.loops.values())
        if loop.ref.kind == "named" and (loop.is_open or loop.state.latest_ns > began_ns)
        if _remote_parent_id(loop.ref) != parent_id
    ]
    candidates = [loop for loop in named if _remote_parent_id(loop.ref) is None]
    if not candidates and not is_named:  # workers' named loops are siblings far more often than they are nested
        candidates = [loop for loop in named if loop.ref.started_ns <= began_ns]
    outers = {ref.id for loop in candidates if loop.ref.outer for ref in loop.ref.outer.outwards()}
    innermost = [loop for loop in candidates if loop.ref.id not in outers]
    return innermost[0] if len(innermost) == 1 else None


def _priced(tree: LoopTree, fact: Fact) -> Fact:
    """A worker does not know of the cost limit that another process gave the loop, so it has made no estimate."""
    usage = fact.usage if isinstance(fact, facts.CallsMade | facts.UsageReported) else None
    if usage is None or usage.cost_usd is not None or getattr(fact, "is_fuller_report", False):
        return fact
    if not any(loop.state.budget.max_cost_usd for loop in map(tree.own, fact.loop.outwards()) if loop):
        return fact
    cost = UNKNOWN_MODEL._cost_usd(usage)
    return replace(fact, usage=dataclasses.replace(usage, cost_usd=cost, estimated_cost_usd=cost))


def _remote_parent_id(ref: LoopRef) -> int | None:
    return next((each.remote_parent[0] for each in ref.outwards() if each.remote_parent), None)


def _placed_fact(tree: LoopTree, fact: Fact) -> Fact | None:
    ref = _placed(tree, fact.loop)
    if ref is fact.loop:
        return fact
    if fact.loop.kind != "trace":
        return replace(fact, loop=ref)
    if isinstance(fact, facts.LoopClosed):
        # A worker's task has ended, which does not end a trace whose root span is open in another process.
        return None if tree.is_loaded and _has_open_root(tree) else fact
    if isinstance(fact, _CLAIMS):
        # The trace keeps its workers' claims, because the guess at their host can change.
        turn = fact.call.turn or tree.loops[ref.id].turn
        return replace(fact, loop=ref.outermost, call=fact.call._replace(turn=turn, is_workers=turn is None))
    return replace(fact, loop=ref.outermost if isinstance(fact, facts.ClaimSettled) else ref)


def _placed(tree: LoopTree, ref: LoopRef) -> LoopRef:
    """A worker's loop, inside the loops of the process that sent its task."""
    if is_root(ref.outermost):
        return ref
    trace, *inner = reversed(list(ref.outwards()))
    placed = tree.root.described_by if _has_open_root(tree) else trace
    host = _host_of_work(tree, trace, inner[0] if inner else None)
    if host is None and trace.name is not None and placed.name is None:
        placed = placed.replace(name=trace.name, title=trace.title, policy=trace.policy)
    if host is None and placed is trace:
        return ref
    for around in reversed(list(host.ref.outwards())[:-1]) if host else ():
        placed = around.replace(outer=placed, span_id=_open_span_id(tree, around))
    for own in inner:
        placed = own.replace(outer=placed, remote_parent=own.remote_parent or trace.remote_parent)
    return placed


def _host_of_work(tree: LoopTree, trace: LoopRef, outermost_own: LoopRef | None) -> Loop | None:
    if trace.remote_parent is None or (outermost_own and outermost_own.kind == "joined"):
        return None
    if outermost_own and (known := tree.own(outermost_own)) and known.ref.outer:
        host = tree.own(known.ref.outer)  # a loop stays where it was first placed
        return None if host is tree.root else host
    return host_of(tree, trace.remote_parent, is_named=outermost_own is not None and outermost_own.kind == "named")


def _has_open_root(tree: LoopTree) -> bool:
    return tree.root.has_span and is_root(tree.root.described_by)


def _open_span_id(tree: LoopTree, ref: LoopRef) -> int | None:
    loop = tree.own(ref)
    return None if loop and not loop.has_span else ref.span_id


def _choose_settings(tree: LoopTree, ref: LoopRef) -> None:
    """They are those of the process that names the loop, or else has its root span, or else was first to work."""
    if (loop := tree.own(ref)) is None or ref is loop.described_by:
        return
    rank = 2 if loop.ref.name else int(loop.is_settled or is_root(loop.ref))
    new_rank = 2 if ref.name else int(is_root(ref))
    if new_rank > rank:
        loop.describe(ref, overrules=True)
    loop.is_settled = bool(rank or new_rank)
