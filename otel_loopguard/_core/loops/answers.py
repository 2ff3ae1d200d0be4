"""Which loops a question or a command is about, and the answer. Nothing here changes a loop or takes a lock."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, NamedTuple

from ..decision import Action, Decision, Finding
from ..policy import Policy
from ..state import GO_ON, LoopState, Verdict
from .blind_spots import BlindSpot
from .identity import NOBODY, Account, Identity
from .loop import GRAVITY, Loop, graver
from .reference import Key, LoopRef
from .tree import LoopTree

FindTree = Callable[[Key], LoopTree | None]


class Question(NamedTuple):
    key: Key
    now_ns: int
    loop: LoopRef | None = None
    """The caller's loop, which may not have opened yet. From outside, the trace, while its root span is open."""
    is_inside: bool = False
    accounts: tuple[Account, ...] = ()
    """The quotas that the caller's next call would be charged to."""
    span_id: int | None = None
    """The caller's span, and the turn that it is in."""
    turn: str | None = None
    named: Literal["trace", "loop"] | None = None
    """Whether the caller gave the id of a trace or of a loop. None if it gave neither."""
    remote_parent: int | None = None
    """The span in another process that the caller is right under."""
    quota: Verdict | None = None
    """What the quotas say now, if they were read."""
    if_unknown: BlindSpot | None = None
    """Why the guard cannot have seen the loop, if it turns out that it has not."""
    identity: Identity = NOBODY
    """Whom the caller works for."""


def should_stop(find: FindTree, question: Question) -> bool:
    subject = subject_of(find, question)
    if subject is None:
        return False
    return _quota(find_loop(find, subject), question).is_stopped or _stop_over(find, subject, question) is not None


def decision(find: FindTree, question: Question) -> Decision:
    subject = subject_of(find, question)
    if subject is None:
        return Decision()
    loop = find_loop(find, subject)
    quota = _quota(loop, question)
    while loop and loop.is_scored_outside and loop.state.verdict.finding is None and loop.ref.outer:
        loop = find_loop(find, loop.ref.outer)
    verdict = loop.state.verdict if loop else GO_ON
    if not verdict.is_stopped and (stop := _stop_over(find, subject, question)):
        verdict = Verdict(Action.STOP, stop, is_stopped=True)
    verdict = graver(verdict, quota)
    if loop is not None:
        return loop.with_judges_words(loop.decision(verdict))
    unopened = LoopState.begin(subject.policy, subject.started_ns)
    return unopened.decision(verdict, trace_id=f"{subject.trace_id:032x}" if subject.trace_id else None)


def find_loop(find: FindTree, ref: LoopRef) -> Loop | None:
    tree = find(ref.key)
    return tree.loops.get(ref.id) if tree else None


def subject_of(find: FindTree, question: Question) -> LoopRef | None:
    """Inside a loop, that loop. From anywhere else, the open loop that is worst off, or else the last to end."""
    tree, own = find(question.key), question.loop
    if tree is None or (own is not None and own.kind != "trace"):
        return own
    if isinstance(question.key, str) or (question.is_inside and tree.root.is_open):
        return own or tree.root.ref
    listed = [(ref, loop) for ref in list(tree.listed.values()) if (loop := find_loop(find, ref))]
    # A joined loop that has ended in another trace is still listed here.
    candidates = [(ref, loop) for ref, loop in listed if loop.is_open or loop.state.verdict.is_stopped]
    if not candidates:
        return tree.last_ended or (listed[0][0] if listed else own or tree.root.ref)

    def gravity(candidate: tuple[LoopRef, Loop]) -> tuple[bool, int, bool]:
        ref, loop = candidate
        return _stop_over(find, ref, question) is not None, GRAVITY[loop.verdict().action], ref.kind != "agent"

    return max(reversed(candidates), key=gravity)[0]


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


def _quota(loop: Loop | None, question: Question) -> Verdict:
    return question.quota or (loop.quota if loop else GO_ON)


def _stop_over(find: FindTree, subject: LoopRef, question: Question) -> Finding | None:
    """The enforced stop of this loop or of one around it, counting a deadline that has passed unnoticed."""
    inner_runs = inner_shares_budget = False
    for ref in subject.outwards():
        loop = find_loop(find, ref)
        if isinstance(question.key, str) and ref is not subject and not (loop and loop.is_open):
            return None  # a joined loop outlives the loops that were around it
        if loop is not None and loop.state.verdict.is_stopped:
            return loop.state.verdict.finding
        if loop is not None and loop.is_started:
            runs = loop.is_open
        elif ref.kind == "trace" and ref is not subject:
            runs = inner_runs and inner_shares_budget
        else:
            runs = ref.span_id is not None and (loop is None or loop.has_span)
        if runs and (loop.state.budget if loop else ref.policy.budget).max_seconds is not None:
            state = loop.state if loop else LoopState.begin(ref.policy, ref.started_ns)
            if state.is_enforced and (overtime := state.overtime(question.now_ns)):
                return overtime
        inner_runs, inner_shares_budget = runs, ref.shares_budget
    return None
