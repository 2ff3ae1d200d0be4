"""Which calls have been made in a turn, for tools that have `max_identical_calls`."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from msgspec import Struct

from ..text import stable_key
from .reference import LoopRef

_MAX_CALLS_IN_A_TURN = 10_000
_REMEMBERED_TURNS = 256
_REMEMBERED_FAILURES = 16
_REMEMBERED_OFFERS = 256

CallOutcome = Literal["done", "failed", "unknown"]


class Turn(NamedTuple):
    """The user's turn that a run works on."""

    conversation: str | None = None
    label: str = ""
    """Empty for a run that goes on with the conversation's latest turn."""


class LimitedCall(NamedTuple):
    key: int
    """A hash of the tool's name and of what the tool gets."""
    key_as_written: int | None
    """The one that the detectors know it by, as Redis keys of format 1 do."""
    turn: str | None = None
    """It counts when the loop that keeps the claims has no turn of its own."""
    conversation: str | None = None
    is_workers: bool = False
    """It is made for another process, and nothing shows for which of that one's agents, loops or turns."""


class Offer(NamedTuple):
    """Where a wrapped client has claimed a call, which its caller will make and may check again."""

    loop_id: str
    key: int


class Claim(Struct, omit_defaults=True):
    """One allowed call. It counts until it is known to have failed."""

    id: int
    made_ns: int
    asked_in: int | None = None
    """The span in which it was checked."""
    conversation: str | None = None
    outcome: CallOutcome | None = None
    reported_by: int | None = None
    """Its tool span."""
    released_ns: int = 0
    refused_ns: int = 0
    """When a duplicate of it was first refused."""
    is_workers: bool = False
    is_offered: bool = False
    """A wrapped client made it, and the caller's own check has not taken it over."""

    @property
    def counts(self) -> bool:
        return self.outcome != "failed" and not self.released_ns


class LimitedCalls(Struct, omit_defaults=True):
    """The claims of the latest turns. Many may be under way at once, as when one trace runs a batch of agents."""

    turns: dict[str, dict[int, list[Claim]]] = {}
    imported: dict[int, int] = {}
    """How many claims Redis keys of format 1 had. Their keys are hashes of the turn and the call together."""
    latest_turn: str | None = None
    seen: Turn | None = None
    """This loop's own turn, as its spans show it. A hook's word, in `told`, goes before it."""
    told: Turn | None = None
    offers: dict[int, Offer] = {}
    """By the key that the call has without its tool's schema, which the caller's check lacks."""

    def claims_on(self, loop: LoopRef, turn: str | None, call: LimitedCall) -> list[Claim]:
        self.latest_turn = turn or self.latest_turn
        calls = self.turns.setdefault(turn or "", {})
        claims = calls.setdefault(call.key, [])
        if self.imported:
            stored = self.imported.pop(stable_key(repr(((loop.key, loop.id), turn, call.key_as_written))), 0)
            claims += [Claim(0, 0) for _ in range(stored)]
        if len(self.turns) > _REMEMBERED_TURNS:
            del self.turns[next(iter(self.turns))]
        if len(calls) > _MAX_CALLS_IN_A_TURN:
            del calls[next(iter(calls))]
        return claims

    def add_offer(self, key: int, offer: Offer) -> None:
        self.offers[key] = offer
        if len(self.offers) > _REMEMBERED_OFFERS:
            del self.offers[next(iter(self.offers))]

    def of_call(self, key: int) -> list[Claim]:
        """In any turn."""
        return [claim for calls in list(self.turns.values()) for claim in calls.get(key, ())]

    def find(self, key: int, claim_id: int) -> Claim | None:
        return next((claim for claim in self.of_call(key) if claim.id == claim_id), None)

    def report(self, key: int, span_id: int, times: tuple[int, int], outcome: CallOutcome) -> bool:
        """Take a tool span's word for the claim that it belongs to. False if it belongs to none."""
        claims, (started_ns, ended_ns) = self.of_call(key), times
        if any(claim.reported_by == span_id for claim in claims):
            return True
        waiting = [each for each in claims if each.reported_by is None and not 0 < each.released_ns < started_ns]
        own = [claim for claim in waiting if claim.asked_in == span_id]
        # The span's clock may be another machine's, so the time only narrows the choice.
        likely = own or [claim for claim in waiting if claim.made_ns <= ended_ns] or waiting
        if not likely:
            return False
        is_certain = len(likely) == 1 and (own or not 0 < likely[0].refused_ns <= ended_ns)
        if is_certain or outcome != "failed":  # or else it may be the span of a duplicate, while this call still runs
            likely[0].reported_by, likely[0].outcome = span_id, likely[0].outcome or outcome
        return True


def take(claims: list[Claim], claim: Claim, limit: int, elsewhere: Sequence[Claim] = ()) -> None:
    """Add the claim, if the limit leaves room for it. Those that are kept `elsewhere` count too."""
    offered = next((each for each in claims if each.is_offered and each.counts and each.outcome is None), None)
    if offered is not None and not (claim.is_offered or claim.outcome):
        claims.remove(offered)
    counted = [each for each in (*claims, *elsewhere) if each.counts]
    if len(counted) >= limit:
        for each in counted:
            each.refused_ns = each.refused_ns or claim.made_ns
        return
    claims.append(claim)
    if sum(not each.counts for each in claims) > _REMEMBERED_FAILURES:
        claims.remove(next(each for each in claims if not each.counts))


def turn_holders(loop: LoopRef) -> list[LoopRef]:
    """From the outermost loop that has this one's turn, inwards to this one. Sub-agents share their supervisor's."""
    loops = [loop]
    while (outer := loops[0].outer) and (
        loops[0].is_provisional or (loops[0].kind == "agent" and _holds_the_turn(outer))
    ):
        loops.insert(0, outer)
    return loops


def _holds_the_turn(outer: LoopRef) -> bool:
    """Agents right under a local trace or a named loop may each be the whole of another turn."""
    return outer.kind in ("agent", "joined") or outer.is_provisional or outer.remote_parent is not None


_CONVERSATION = "conversation:"


def conversation_key(conversation_id: str) -> str:
    """Of a tree that only keeps claims, for the turns that take several traces. Its loop never opens."""
    return f"{_CONVERSATION}{stable_key(conversation_id) % 2**64:016x}"


def is_conversation(key: object) -> bool:
    return isinstance(key, str) and key.startswith(_CONVERSATION)
