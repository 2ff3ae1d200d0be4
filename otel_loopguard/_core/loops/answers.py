"""Which loop a question is about, and what the answer is. Nothing here changes a loop or takes a lock."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, NamedTuple

from ..decision import Action, Decision, Finding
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
    return unopened.decision(verdict, trace_id=f"{subject.trace_id:032x}")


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
