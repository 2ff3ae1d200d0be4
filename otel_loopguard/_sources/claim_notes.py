"""Tells the claims how calls went, for the tools that have `max_identical_calls`."""

from __future__ import annotations

from .._loops.claims import claim_key
from .._loops.facts import CallsMade, Fact
from .._loops.store import LoopStore


def note_claims(store: LoopStore, facts: list[Fact]) -> None:
    for fact in facts:
        for call in fact.tools if isinstance(fact, CallsMade) else ():
            tool = fact.loop.policy.tools.get(call.name)
            if tool is None or tool.max_identical_calls is None or call.call_key is None:
                continue
            if not call.was_refused:
                key = claim_key(store.find, fact.loop, call.call_key)
                store.claims.note(key, "failed" if call.is_error else "succeeded")
