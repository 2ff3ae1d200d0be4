"""How often one call has been made in a turn, for tools that have `max_identical_calls`."""

from __future__ import annotations

from typing import NamedTuple

from msgspec import Struct

from ..text import stable_key
from .reference import LoopRef

MAX_CALLS_IN_A_TURN = 10_000
_REMEMBERED_TURNS = 16
_REMEMBERED_IDS = 64


class LimitedCall(NamedTuple):
    key: int
    """A hash of the tool's name and the arguments."""
    inner_turn: str | None
    """That of the sub-agent which makes it. It counts when the loop that keeps the claims knows of no turn."""


class Claims(Struct, array_like=True):
    """Of one call. A failure may be told twice, by the tool's span and by `release()`, and gives back one claim."""

    claimed: int = 0
    succeeded: int = 0
    failed: int = 0
    released: int = 0
    ids: tuple[int, ...] = ()
    """Those of the latest claims that were granted."""

    def take(self, claim_id: int, limit: int) -> None:
        if self.claimed - max(self.failed, self.released) < limit:
            self.claimed, self.ids = self.claimed + 1, (*self.ids, claim_id)[-_REMEMBERED_IDS:]

    def end(self, *, has_failed: bool) -> None:
        was_claimed = self.claimed > self.succeeded + self.failed
        if has_failed:
            self.failed += was_claimed
        else:
            self.claimed += not was_claimed  # a call that ran without asking counts too
            self.succeeded += 1


class LimitedCalls(Struct, omit_defaults=True):
    """The claims of one loop's latest turns, which may overlap in time."""

    turns: dict[str, dict[int, Claims]] = {}
    imported: dict[int, Claims] = {}
    """From Redis keys of format 1, which do not say of which turn a claim is."""

    def claims_on(self, loop: LoopRef, turn: str | None, call_key: int) -> Claims:
        calls = self.turns.setdefault(turn or "", {})
        key = stable_key(repr(((loop.key, loop.id), turn, call_key)))
        claims = calls.setdefault(key, self.imported.pop(key, Claims()))
        if len(self.turns) > _REMEMBERED_TURNS:
            del self.turns[next(iter(self.turns))]
        if len(calls) > MAX_CALLS_IN_A_TURN:
            del calls[next(iter(calls))]
        return claims

    def holding(self, claim_id: int) -> Claims | None:
        newest_first = (each for calls in reversed([*self.turns.values()]) for each in reversed([*calls.values()]))
        return next((claims for claims in newest_first if claim_id in claims.ids), None)


def turn_holders(loop: LoopRef) -> list[LoopRef]:
    """From the loop that keeps this one's claims, inwards to this one. Sub-agents share their supervisor's turn."""
    loops = [loop]
    while (outer := loops[0].outer) and (
        loops[0].is_provisional or (loops[0].kind == "agent" and _holds_the_turn(outer))
    ):
        loops.insert(0, outer)
    return loops


def _holds_the_turn(outer: LoopRef) -> bool:
    """Agents right under a local trace or a named loop may each be the whole of another turn."""
    return outer.kind in ("agent", "joined") or outer.is_provisional or outer.remote_parent is not None
