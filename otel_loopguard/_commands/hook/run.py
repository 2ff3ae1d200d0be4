"""`loopguard hook AGENT`: one event on standard input, and any answer on standard output."""

import gc
import os
import sys
from time import time_ns


def run_hook(agent: str) -> None:
    """Whatever goes wrong, the agent sees no output and the exit code 0."""
    now_ns = time_ns()
    gc.disable()  # collections would only slow the imports of so short a process
    try:
        os.write(sys.stdout.fileno(), answer_event(agent, sys.stdin.buffer.read(), now_ns))
    except Exception as error:
        from .files import log

        log(f"loopguard hook {agent} let an event pass unguarded: {type(error).__name__}: {error}")
    os._exit(0)  # all is written, and tidying up would take a tenth of the call's time


def answer_event(agent: str, data: bytes, now_ns: int) -> bytes:
    import json
    from pathlib import Path

    from msgspec import convert, msgpack

    from ...integrations._coding_agents.agents import AGENTS, HookEvent
    from ...integrations._coding_agents.session import Notes, Session
    from .guard import open_guard
    from .policy import hook_policy

    if agent not in AGENTS:
        raise LookupError(f"the agents are {', '.join(AGENTS)}")
    # msgspec refuses half of a surrogate pair, which JavaScript leaves where it cuts a result short.
    event = convert(json.loads(data.decode(errors="replace")), HookEvent)
    # Claude Code's `cwd` follows the agent's `cd`, out of the project too.
    event.cwd = os.environ.get("CLAUDE_PROJECT_DIR", event.cwd) if agent == "claude-code" else event.cwd
    with open_guard(hook_policy(Path(event.cwd).absolute())) as (guard, table):
        key = repr((agent, event.session_id))
        notes = msgpack.decode(saved, type=Notes) if (saved := table.get(key)) else Notes()
        answer = Session(guard, AGENTS[agent], notes, event, now_ns).answer()
        table.put(key, msgpack.encode(notes))
    return json.dumps(answer).encode() if answer else b""
