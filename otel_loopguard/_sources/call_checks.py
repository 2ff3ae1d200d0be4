"""Whether a tool call may run, asked before it does."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from time import time_ns

from .._engine.decision import REFUSAL_PREFIX
from .._engine.fingerprints import fingerprint_call
from .._engine.steps import ToolCall
from .._loops.answers import find_loop
from .._loops.blind_spots import BlindSpot
from .._loops.claims import claim_key
from .._loops.facts import BlindSpotSeen, CallRefused, CallsMade
from .._loops.reference import LoopRef
from .tracker import Tracker
from .values import to_arguments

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


def check_in_loop(
    tracker: Tracker, ref: LoopRef, span_id: int | None, turn: str | None, tool: str, arguments: object
) -> CallCheck:
    store, now_ns = tracker.store, time_ns()
    loop = find_loop(store.find, ref)
    policy = loop.state.policy if loop else ref.policy
    limit = policy.tools[tool].max_identical_calls if tool in policy.tools else None
    if limit is None and not policy.refuse_warned_calls:
        return CallCheck()
    call_key = fingerprint_call(ToolCall(tool, to_arguments({} if arguments is None else arguments)), policy).call_key
    if call_key is None:
        if limit is not None:
            store.apply([BlindSpotSeen(ref, now_ns, span_id, spot=_UNKNOWN_ARGUMENTS)], tracker.publish)
        return CallCheck()
    if turn is not None:
        store.apply([CallsMade(ref, now_ns, span_id, turn=turn)], tracker.publish)
    if policy.refuse_warned_calls and loop and loop.assembler and call_key in loop.assembler.warned_calls:
        reason = "warned_call"
        message = f"you were warned that this call to {tool} brings nothing new. Try something else, or answer."
    elif limit is None:
        return CallCheck()
    elif store.claims.claim(key := claim_key(store.find, ref, call_key), limit):
        return CallCheck(_releases=[partial(store.claims.note, key, "released")])
    else:
        reason = "max_identical_calls"
        times = "once" if limit == 1 else f"{limit} times"
        message = f"{tool} has already been called {times} with these arguments. Use that result; do not call it again."
    store.apply([CallRefused(ref, now_ns, span_id, tool=tool, reason=reason)], tracker.publish)
    return CallCheck(policy.mode != "enforce", reason, REFUSAL_PREFIX + message)
