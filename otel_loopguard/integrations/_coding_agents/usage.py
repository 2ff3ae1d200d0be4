"""Hook events hold no token counts, so they are read from the transcript's new lines."""

from pathlib import Path

from msgspec import msgpack

from ..._core.loops.facts import BlindSpotSeen, CallsMade, Fact
from ..._core.loops.reference import LoopRef
from ..._core.steps import Usage
from ..._sources.pricing import price_call
from ..._sources.transcripts.entries import Prompt, Reply
from ..._sources.transcripts.lines import Position, read_on
from .agents import AFTER_CALLS, CLAUDE_CODE, PROMPTS, Agent, HookEvent

_REMEMBERED_FILES = 64
_FIRST_READ_BYTES = 16_000_000
"""A session that is resumed may have gigabytes, and the agent waits for the hook."""


def usage_facts(agent: Agent, event: HookEvent, loop: LoopRef, positions: dict[str, bytes], now_ns: int) -> list[Fact]:
    """`positions` says how far each file has been read, and is moved on."""
    try:
        used = _read(agent, event, positions)
    except OSError:
        used = [(event.model, None)] if event.hook_event_name in AFTER_CALLS and loop.limits_usage else []
    facts: list[Fact] = []
    for model, usage in used:
        estimate = None if usage else lambda: (None, None)
        priced, spots = price_call(loop, model, usage, read_text=estimate, may_load=False)
        facts += [CallsMade(loop, now_ns, usage=priced), *(BlindSpotSeen(loop, now_ns, spot=each) for each in spots)]
    return facts


def _read(agent: Agent, event: HookEvent, positions: dict[str, bytes]) -> list[tuple[str | None, Usage | None]]:
    path = event.agent_transcript_path or event.transcript_path or ""
    if agent is CLAUDE_CODE and event.agent_id and not event.agent_transcript_path:
        path = str(Path(path.removesuffix(".jsonl"), "subagents", f"agent-{event.agent_id}.jsonl"))
    saved, used = positions.pop(path, None), list[tuple[str | None, Usage | None]]()
    position = msgpack.decode(saved, type=Position) if saved else Position.start(agent.name)
    position.offset = position.offset or max(0, Path(path).stat().st_size - _FIRST_READ_BYTES)
    for entry in read_on(path, position):
        if agent is CLAUDE_CODE and entry.thread and not event.agent_id:
            continue  # some versions repeat a sub-agent's lines in its parent's file
        if isinstance(entry, Reply) and entry.usage:
            used.append((entry.model, entry.usage))
        elif isinstance(entry, Prompt) and not (saved or entry.is_automatic):
            used.clear()  # that was an earlier turn
    positions[path] = msgpack.encode(position)
    if len(positions) > _REMEMBERED_FILES:
        del positions[next(iter(positions))]
    return used if saved or event.hook_event_name not in PROMPTS else []
