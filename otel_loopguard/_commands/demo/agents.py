"""Four scripted agents. Their spans follow the GenAI conventions, as a real framework's do."""

import json
import math
from collections.abc import Iterator
from itertools import combinations, count, repeat
from typing import Any, NamedTuple

from opentelemetry.trace import SpanKind, Tracer

_MODEL = "scripted"
_USD_PER_INPUT_TOKEN, _USD_PER_OUTPUT_TOKEN = 3e-6, 15e-6
_SYSTEM_PROMPT_TOKENS = 900
_CHARACTERS_PER_TOKEN = 4


class Call(NamedTuple):
    worker: str
    tool: str
    arguments: dict[str, str]
    result: str


Script = Iterator[tuple[str, Call | None]]
"""What the model says in each step, and the tool that it calls. With no tool, it is the final answer."""


def stuck_agent() -> Script:
    """Searches for a page that does not exist, again and again."""
    search = Call("help-centre", "search", {"query": "refund policy"}, "No results found.")
    return repeat(("I will look up the refund policy.", search))


def blocked_agent() -> Script:
    """Never makes the same call twice, but each gets the same refusal, under a new request id."""
    options = ("now", "force", "yes", "retry", "no-cache", "verbose", "wait", "all", "fast", "hard")
    for (first, second), request in zip(combinations(options, 2), count(4711, 137)):
        refusal = f"Error: the release branch is frozen, so nothing can be deployed (request {request:x})."
        command = f"deploy --{first} --{second}"
        yield "I will try it another way.", Call("deployer", "deploy", {"command": command}, refusal)


def mailing_agent() -> Script:
    """Gets the same answer every time, but each call does something new."""
    for team in ("billing", "design", "legal", "payroll", "sales", "security", "support", "travel"):
        yield f"Next is {team}.", Call("mailer", "send_mail", {"to": f"{team}@example.com"}, "sent")
    yield "Every team has been told.", None


def polling_agent() -> Script:
    """Makes the same call as often as the stuck one does, but the answer moves on each time."""
    yield "I will start a build.", Call("builder", "start_build", {"branch": "main"}, "started")
    for status in ("queued", "running 20%", "running 45%", "running 70%", "running 90%", "done"):
        yield "I will check on the build.", Call("build-monitor", "build_status", {"branch": "main"}, status)
    yield "The build has passed.", None


def trace_step(tracer: Tracer, conversation: list[str], text: str, call: Call | None) -> None:
    """Makes the spans of one step, and adds it to the conversation, whose length sets the input tokens."""
    parts: list[object] = [{"type": "text", "content": text}]
    if call:
        parts.append({"type": "tool_call", "name": call.tool, "arguments": call.arguments})
    output = json.dumps([{"role": "assistant", "parts": parts}])
    read, written = _SYSTEM_PROMPT_TOKENS + _tokens("\n".join(conversation)), _tokens(output)
    chat: dict[str, Any] = {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": _MODEL,
        "gen_ai.output.messages": output,
        "gen_ai.usage.input_tokens": read,
        "gen_ai.usage.output_tokens": written,
        "gen_ai.usage.cost": read * _USD_PER_INPUT_TOKEN + written * _USD_PER_OUTPUT_TOKEN,
    }
    tracer.start_span(f"chat {_MODEL}", kind=SpanKind.CLIENT, attributes=chat).end()
    if call:
        attributes = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": call.tool,
            "gen_ai.tool.call.arguments": json.dumps(call.arguments),
            "gen_ai.tool.call.result": call.result,
            "loopguard.worker": call.worker,
        }
        tracer.start_span(f"execute_tool {call.tool}", attributes=attributes).end()
        conversation += [text, call.result]


def _tokens(text: str) -> int:
    return math.ceil(len(text) / _CHARACTERS_PER_TOKEN)
