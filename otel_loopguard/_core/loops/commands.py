"""Which loops a command reaches."""

from __future__ import annotations

from ..decision import Action
from ..policy import Policy
from .answers import FindTree, Question, find_loop
from .loop import Loop
from .reference import LoopRef


def whole_tree(question: Question, policy: Policy) -> LoopRef:
    return question.loop.outermost if question.loop else LoopRef.of_tree(question.key, policy, question.now_ns)


def commanded(find: FindTree, question: Question, policy: Policy) -> list[LoopRef]:
    """For a stop or a reset: the one loop that an id names; or a trace, after the joined loops in it."""
    if question.named == "loop" and question.loop is not None and question.loop.kind != "trace":
        return [question.loop]
    tree = find(question.key)
    joined = [ref.key for ref in list(tree.listed.values()) if ref.key != tree.key and find(ref.key)] if tree else []
    return [*(LoopRef.of_tree(key, policy, question.now_ns) for key in joined), whole_tree(question, policy)]


def resumed(find: FindTree, question: Question) -> list[LoopRef]:
    """Every loop of a trace that is open or stopped; or else one loop, and those around it that hold it up."""
    tree, own, now_ns = find(question.key), question.loop, question.now_ns
    if own is not None and own.kind != "trace" and question.named != "trace":
        is_by_id = question.named == "loop"
        # An id reaches no further than the budget that its agent shares.
        around = [ref for ref in own.outwards() if not is_by_id or (own.shares_budget and ref.kind != "named")]
        held_up = [ref for ref in around if ref is not own and _is_held_up(find_loop(find, ref), now_ns)]
        return [*held_up, own]
    if tree is None:
        return []
    joined = [find_loop(find, ref) for ref in (*list(tree.listed.values()), tree.last_ended) if ref]
    loops = dict.fromkeys([*list(tree.loops.values()), *filter(None, joined)])
    return [loop.ref for loop in loops if loop is tree.root or loop.is_open or _is_held_up(loop, now_ns)]


def _is_held_up(loop: Loop | None, now_ns: int) -> bool:
    if loop is None:
        return False
    return loop.verdict().action is Action.STOP or (loop.has_span and loop.state.overtime(now_ns) is not None)
