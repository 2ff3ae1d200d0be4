"""Whether a tool call may run, asked before it does."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue

from .._core.decision import REFUSAL_PREFIX
from .._core.fingerprints import fingerprint_call
from .._core.loops import answers
from .._core.loops.answers import Question
from .._core.loops.blind_spots import BlindSpot
from .._core.loops.commands import whole_tree
from .._core.loops.events import Event
from .._core.loops.facts import BlindSpotSeen, CallClaimed, CallRefused, CallsMade, ClaimReleased
from .._core.loops.reference import LoopRef
from .._core.steps import ToolCall
from .._sources.values import to_arguments
from .core import GuardCore

_MAX_WAIT_SECONDS = 5
_UNKNOWN_ARGUMENTS = BlindSpot(
    "no_content",
    "check_call() was given arguments that cannot be compared, so max_identical_calls does not hold for them. Pass "
    "them as JSON text, or as a dict of plain values, with nothing redacted.",
)


@dataclass(frozen=True, slots=True)
class CallCheck:
    """The answer of `check_call`. It is true when the call is allowed."""

    allowed: bool = True
    reason: str | None = None
    """"max_identical_calls" or "warned_call". In observe mode it is set although the call is allowed."""
    message: str = ""
    """For the model, in place of the tool's result."""
    _releases: list[Callable[[], None]] = field(default_factory=list, repr=False, compare=False)

    def __bool__(self) -> bool:
        return self.allowed

    def release(self) -> None:
        """Say that the call failed or never ran, so that it does not count. A failed tool span says so too."""
        while self._releases:
            self._releases.pop()()


def check_call(guard: GuardCore, question: Question, tool: str, arguments: object) -> CallCheck:
    if not isinstance(tool, str) or not tool:
        raise TypeError(f'check_call() takes the tool\'s name first, such as "refund", not {tool!r}')
    guard.say_if_unknown(question)
    if not question.key:
        return CallCheck()
    ref = question.loop if question.span_id is not None else answers.subject_of(guard.store.get, question)
    ref = ref or whole_tree(question, guard.policy)
    loop, about = guard.find_loop(ref), (ref, question.now_ns, question.span_id)
    policy = loop.ref.policy if loop else ref.policy
    limit = policy.tools[tool].max_identical_calls if tool in policy.tools else None
    if limit is None and not policy.refuse_warned_calls:
        return CallCheck()
    call_key = fingerprint_call(ToolCall(tool, to_arguments({} if arguments is None else arguments)), policy).call_key
    if call_key is None:
        if limit is not None:
            guard.record([BlindSpotSeen(*about, spot=_UNKNOWN_ARGUMENTS)])
        return CallCheck()
    if question.turn is not None:
        guard.record([CallsMade(*about, turn=question.turn)])
    if policy.refuse_warned_calls and loop and loop.assembler and call_key in loop.assembler.warned_calls:
        reason = "warned_call"
        message = f"you were warned that this call to {tool} brings nothing new. Try something else, or answer."
    elif limit is None:
        return CallCheck()
    elif release := _claim(guard, ref, call_key, limit, question.now_ns):
        return CallCheck(_releases=[release])
    else:
        reason = "max_identical_calls"
        times = "once" if limit == 1 else f"{limit} times"
        message = f"{tool} has already been called {times} with these arguments. Use that result; do not call it again."
    guard.record([CallRefused(*about, tool=tool, reason=reason)])
    return CallCheck(policy.mode != "enforce", reason, REFUSAL_PREFIX + message)


def _claim(guard: GuardCore, ref: LoopRef, call_key: int, limit: int, now_ns: int) -> Callable[[], None] | None:
    """If one of the `limit` claims was free, the way to give it back."""
    holder, call = answers.limited_call(guard.store.get, ref, call_key)
    claim_id = secrets.randbits(63)
    applied: SimpleQueue[Sequence[Event]] = SimpleQueue()
    guard.record([CallClaimed(holder, now_ns, call=call, claim_id=claim_id, limit=limit)], applied.put)
    with suppress(Empty):  # a signal handler has interrupted this thread's own change of the tree
        applied.get(timeout=_MAX_WAIT_SECONDS)
    guard.store.catch_up([holder.key])
    if (loop := guard.find_loop(holder)) is None or loop.limited_calls.holding(claim_id) is None:
        return None
    return partial(guard.record, [ClaimReleased(holder, now_ns, claim_id=claim_id)])
