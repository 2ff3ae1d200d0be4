"""Tells the claims how calls went, for the tools that have `max_identical_calls`."""

from __future__ import annotations

from ..._core.loops.answers import limited_call
from ..._core.loops.facts import CallsMade, Fact, LimitedCallEnded
from ..._core.loops.store import Recorder


def note_claims(recorder: Recorder, facts: list[Fact]) -> None:
    for fact in facts:
        for call in fact.tools if isinstance(fact, CallsMade) else ():
            tool = fact.loop.policy.tools.get(call.name)
            if tool is None or tool.max_identical_calls is None or call.call_key is None:
                continue
            if not call.was_refused:
                holder, limited = limited_call(recorder.store.get, fact.loop, call.call_key)
                recorder.record([LimitedCallEnded(holder, fact.time_ns, call=limited, has_failed=call.is_error)])
