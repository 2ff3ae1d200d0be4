"""The Claude Agent SDK: `ClaudeAgentOptions(hooks=loopguard_hooks())`."""

import threading
from time import time_ns
from typing import Any

from anyio import to_thread
from claude_agent_sdk import HookMatcher
from msgspec import convert

from .._guard.guard import Guard
from .._guard.policy_file import PolicySource
from .._processor import default_processor
from .._system.latest import Latest
from ._coding_agents.agents import CLAUDE_CODE, Answer, HookEvent
from ._coding_agents.session import Notes, Session
from ._host import guard_for

__all__ = ["loopguard_hooks"]


def loopguard_hooks(policy: PolicySource = None, *, guard: Guard | None = None) -> dict[Any, list[HookMatcher]]:
    """Hooks that advise on a warning, refuse a limited call, and end the turn on a stop. They need no spans.

    Args:
        policy: A `Policy` or the path of one. With neither this nor `guard`, the processor's applies, if there is one.
        guard: In place of `policy`, a guard with its own journal, `on_decision` or Redis.
    """
    own = guard_for(policy, guard) or default_processor()
    sessions: Latest[str, tuple[Notes, threading.Lock]] = Latest()

    def answer(event: HookEvent, notes: Notes, lock: threading.Lock) -> Answer:
        with lock:
            return Session(own._core, CLAUDE_CODE, notes, event, time_ns()).answer()

    async def hook(fields: Any, tool_use_id: str | None, context: object) -> Any:
        try:
            event = convert(fields, HookEvent)
            session = sessions[event.session_id] = sessions.pop(event.session_id, (Notes(), threading.Lock()))
            return await to_thread.run_sync(answer, event, *session)  # it may read the transcript, or ask Redis
        except Exception as error:
            own._problems.fault("hook", error)
            return {}

    return {event: [HookMatcher(hooks=[hook])] for event in CLAUDE_CODE.events}
