"""Makes a turn into the facts of one loop."""

from collections.abc import Iterator
from hashlib import blake2b

from ..._core.fingerprints import fingerprint_call, fingerprint_message, fingerprint_thought
from ..._core.loops.facts import BlindSpotSeen, CallsMade, Fact, LoopClosed, ModelReply, Request
from ..._core.loops.reference import LoopRef
from ..._core.policy import Policy
from ..._core.steps import ToolCall
from ..pricing import price_call
from ..values import to_label, to_text
from . import with_long_turns
from .entries import Call, Result
from .lines import READERS
from .turns import Turn


def policies_by_agent(policy: Policy) -> dict[str, Policy]:
    return {agent: with_long_turns(policy._for(agent)) for agent in READERS}


def loop_of(turn: Turn, policy: Policy) -> LoopRef:
    """Each turn is a trace, whose id is the same whenever it is read."""
    first = next(iter(turn.steps.values()))
    named = ascii((first.key, first.time_ns, turn.prompt.thread)).encode()
    trace_id = int.from_bytes(blake2b(named, digest_size=16).digest(), "big")
    title = f"{turn.agent} sub-agent" if turn.prompt.thread else turn.agent
    return LoopRef("trace", f"{trace_id:032x}", trace_id, policy, first.started_ns, turn.agent, title, span_id=1)


def facts_of(turn: Turn, loop: LoopRef, *, is_priced: bool = True, for_journal: bool = False) -> Iterator[list[Fact]]:
    """Those of each step, and then the loop's end."""
    policy, message = loop.policy, fingerprint_message(turn.prompt.text)
    for step in turn.steps.values():
        usage, spots = price_call(loop, to_label(step.model), step.usage) if is_priced else (step.usage, [])
        calls = [_tool_call(call, step.time_ns, turn.results.get(key)) for key, call in step.calls.items()]
        text = step.text or (None if calls else "")
        thought = fingerprint_thought(text, policy, calls_tools=bool(calls), for_journal=for_journal)
        request, message = Request(1, message), None
        reply = ModelReply(thought, usage, step.started_ns, step.time_ns, len(calls), bool(calls), request)
        prints = tuple([fingerprint_call(call, policy, for_journal=for_journal) for call in calls])
        time_ns = max([step.time_ns, *[call.ended_ns for call in calls]])
        made = CallsMade(loop, time_ns, None, reply, prints, usage, is_for_journal=for_journal)
        yield [made, *[BlindSpotSeen(loop, time_ns, spot=spot) for spot in spots]]
    yield [LoopClosed(loop, turn.latest_ns)]


def _tool_call(call: Call, started_ns: int, result: Result | None) -> ToolCall:
    made = ToolCall(to_label(call.name) or "tool", to_text(call.arguments), None, False, started_ns, started_ns)
    if result:
        made.result, made.is_error, made.ended_ns = result.text, result.is_error, max(result.time_ns, started_ns)
    return made
