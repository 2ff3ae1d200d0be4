"""How often one call has been made in a turn, for tools that have `max_identical_calls`."""

from __future__ import annotations

from typing import Literal, NamedTuple, Protocol

from .._engine.text import stable_key
from .answers import FindTree, find_loop
from .reference import Address, LoopRef

ClaimEvent = Literal["succeeded", "failed", "released"]


class ClaimKey(NamedTuple):
    address: Address
    """The loop whose turn it is."""
    call: str
    """A hash of the turn and the call, which is the same in every process."""
    resets: int


class Claims(NamedTuple):
    """A failure may be told twice, by the tool's span and by `release()`, and gives back one claim."""

    claimed: int = 0
    succeeded: int = 0
    failed: int = 0
    released: int = 0

    @property
    def in_use(self) -> int:
        return self.claimed - max(self.failed, self.released)

    def after(self, event: ClaimEvent) -> Claims:
        if event == "released":
            return self._replace(released=self.released + 1)
        was_claimed = self.claimed > self.succeeded + self.failed
        if event == "failed":
            return self._replace(failed=self.failed + was_claimed)
        # A call that ran without asking counts too.
        return self._replace(claimed=self.claimed + (not was_claimed), succeeded=self.succeeded + 1)


class ClaimLedger(Protocol):
    def claim(self, key: ClaimKey, limit: int) -> bool:
        """Take one of the `limit` claims, if one is free. It may wait for a server: no span hook calls it."""

    def note(self, key: ClaimKey, event: ClaimEvent) -> None:
        """Span hooks call this, so it must not block or do I/O."""


def claim_key(find: FindTree, loop: LoopRef, call_key: int) -> ClaimKey:
    """Sub-agents share their supervisor's turn."""
    scope = [loop]
    while scope[0].kind == "agent" and (outer := scope[0].outer) and _holds_the_turn(outer):
        scope.insert(0, outer)
    loops = [each for ref in scope if (each := find_loop(find, ref))]
    turn = next((each.turn for each in loops if each.turn is not None), None)
    resets = sum(each.resets for each in loops[:1])
    call = stable_key(repr((scope[0].address, turn, call_key)))
    return ClaimKey(scope[0].address, f"{call % (1 << 64):016x}", resets)


def _holds_the_turn(outer: LoopRef) -> bool:
    """Agents right under a local trace or a named loop may each be the whole of another turn."""
    return outer.kind in ("agent", "joined") or outer.remote_parent is not None
