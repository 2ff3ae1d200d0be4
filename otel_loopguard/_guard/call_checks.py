"""Whether a tool call may run, asked before it does."""

import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue
from time import time_ns
from typing import Any, Literal

from .._core.decision import REFUSAL_PREFIX
from .._core.loops import answers
from .._core.loops.answers import Question
from .._core.loops.claim_places import offered_places, places_of, turn_facts
from .._core.loops.claims import CallOutcome, LimitedCall, Offer, Turn
from .._core.loops.events import Event, Refused
from .._core.loops.facts import CallClaimed, CallRefused, CallsMade, ClaimSettled
from .._core.loops.reference import LoopRef
from .._core.loops.sharing import is_root
from .._core.policy import Policy
from .._sources.call_keys import limited_call, limits_calls, outcome_of_failure
from .._sources.values import to_label
from .core import GuardCore

_MAX_WAIT_SECONDS = 5
_ALREADY_CALLED = "{tool} has already been called {times} with these arguments. Use that result; do not call it again."
_MAY_HAVE_RUN = (
    "{tool} may already have run with these arguments, and nobody knows whether it did. Do not call it again. "
    "Check first whether it took effect, or tell the user that you cannot be sure."
)

CheckedBy = Literal["caller", "client", "client's other choice"]
"""Whoever will make the call, or a wrapped client before that. A reply's choices are one attempt, however many."""
_Places = list[tuple[LoopRef, LimitedCall]]


@dataclass(frozen=True, slots=True)
class CallCheck:
    """The answer of `check_call`. It is true when the call is allowed."""

    allowed: bool = True
    reason: str | None = None
    """"max_identical_calls" or "warned_call". In observe mode it is set although the call is allowed."""
    message: str = ""
    """For the model, in place of the tool's result."""
    _settle: Callable[[CallOutcome | None], None] = field(default=lambda _: None, repr=False, compare=False)

    def __bool__(self) -> bool:
        return self.allowed

    def release(self) -> None:
        """Say that the call clearly failed or never ran, so that it does not count. A failed tool span says so too."""
        self._settle(None)

    def _fail(self, failure: object) -> None:
        """Release it, unless this exception or text shows that the call may have run."""
        self._settle(outcome_of_failure(failure))


def check_call(
    guard: GuardCore,
    question: Question,
    tool: str,
    arguments: object,
    *,
    read_schema: Callable[[], Any] = lambda: None,
    read_turn: Callable[[], Turn | None] = lambda: None,
    checked_by: CheckedBy = "caller",
    claim_id: int = 0,
) -> CallCheck:
    """A hook can give the tool's JSON Schema and the user's turn. They are read only where a limit needs them."""
    if not isinstance(tool, str) or not tool:
        raise TypeError(f'check_call() takes the tool\'s name first, such as "refund", not {tool!r}')
    guard.say_if_unknown(question)
    if not question.key:
        return CallCheck()
    ref = question.loop if question.span_id is not None else answers.subject_of(guard.store.get, question)
    ref = ref or answers.whole_tree(question, guard.policy)
    policy = _policy_for(guard, question, ref, tool)
    loop, about = guard.find_loop(ref), (ref, question.now_ns, question.span_id)
    limit = policy.tools[tool].max_identical_calls if tool in policy.tools else None
    if limits_calls(policy):  # for any tool, since it may be a sub-agent that shares the turn
        note_turn(guard, question, ref, read_turn())
    if limit is None and not policy.refuse_warned_calls:
        return CallCheck()
    schema = limit and read_schema()
    call = limited_call(tool, arguments, policy, schema)._replace(conversation=question.identity.conversation_id)
    if question.turn is not None:
        guard.record([CallsMade(*about, turn=question.turn)])
    if policy.refuse_warned_calls and loop and loop.assembler and call.key_as_written in loop.assembler.warned_calls:
        reason = "warned_call"
        message = f"you were warned that this call to {tool} brings nothing new. Try something else, or answer."
    elif limit is None:
        return CallCheck()
    else:
        plain_key = limited_call(tool, arguments, policy).key if schema else call.key
        offer = None if checked_by == "caller" else (plain_key, Offer(ref.id, call.key))
        offered = [] if offer else offered_places(guard.store.get, ref, call._replace(key=plain_key))
        places, claim_id = offered or places_of(guard.store.get, ref, call), claim_id or secrets.randbits(63)
        settle = partial(_settle, guard, places, claim_id)
        if (refusal := _claim(guard, question, places, claim_id, limit, offer)) is None:
            return CallCheck(_settle=settle)
        settle(None)  # one of the places may have granted it
        reason = "max_identical_calls"
        message = refusal.format(tool=tool, times="once" if limit == 1 else f"{limit} times")
    events: list[Event] = []
    if checked_by != "client's other choice":
        guard.record([CallRefused(*about, tool=to_label(tool) or tool, reason=reason)], events.extend)
    # A shared loop has the mode of the process that began it.
    is_enforced = next((each.is_enforced for each in events if isinstance(each, Refused)), policy.mode == "enforce")
    return CallCheck(not is_enforced, reason, REFUSAL_PREFIX + message)


def note_turn(guard: GuardCore, question: Question, ref: LoopRef, told: Turn | None) -> None:
    """A run that checks a call before it has shown a message goes on with the latest turn."""
    turn = told or Turn(question.identity.conversation_id)
    for fact in turn_facts(guard.store.get, ref, question.now_ns, turn, is_told=told is not None):
        guard.record([fact])


def _policy_for(guard: GuardCore, question: Question, ref: LoopRef, tool: str) -> Policy:
    """Another process may have named the loop, and so selected an override. A saved loop has lost any other policy."""
    if tool not in ref.policy.tools and any(tool in override.tools for override in guard.policy.loops.values()):
        placed = guard.caught_up(question).loop or ref
        if placed is not ref:
            ref = next(each for each in placed.outwards() if each.kind != "agent")
    loop = guard.find_loop(ref)
    return ref.policy if loop is None or (loop.ref.is_loaded and loop.ref.name == ref.name) else loop.ref.policy


def _claim(
    guard: GuardCore, question: Question, places: _Places, claim_id: int, limit: int, offer: tuple[int, Offer] | None
) -> str | None:
    """Take a claim in each place in turn. Returns the words for the refusal, if one has none left."""
    for keeper, call in places:
        applied: SimpleQueue[Sequence[Event]] = SimpleQueue()
        about = keeper, question.now_ns, question.span_id
        guard.record([CallClaimed(*about, call=call, claim_id=claim_id, limit=limit, offer=offer)], applied.put)
        with suppress(Empty):  # a signal handler has interrupted this thread's own change of the tree
            applied.get(timeout=_MAX_WAIT_SECONDS)
        is_up_to_date = guard.store.catch_up([keeper.key])
        if (loop := guard.find_loop(keeper)) is None:
            return _MAY_HAVE_RUN
        if loop.limited_calls.find(call.key, claim_id) is None:
            is_unknown = any(each.counts and each.outcome == "unknown" for each in loop.limited_calls.of_call(call.key))
            return _MAY_HAVE_RUN if is_unknown else _ALREADY_CALLED
        if not (is_up_to_date or _is_private(guard, question, keeper)):
            return _MAY_HAVE_RUN
    return None


def _is_private(guard: GuardCore, question: Question, keeper: LoopRef) -> bool:
    """Whether the trace began in this process, and no other is known to have worked in it."""
    tree = guard.store.get(keeper.key)
    is_own_trace = isinstance(keeper.key, int) and is_root(keeper.outermost) and question.span_id != 0
    return is_own_trace and tree is not None and not tree.is_loaded


def _settle(guard: GuardCore, places: _Places, claim_id: int, outcome: CallOutcome | None) -> None:
    for keeper, call in places:
        if guard.find_loop(keeper):
            guard.record([ClaimSettled(keeper, time_ns(), call=call, claim_id=claim_id, outcome=outcome)])
