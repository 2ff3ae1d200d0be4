"""Four agents. The model is a script; the tools are real functions, and the spans follow the GenAI conventions."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import chain, combinations, count, repeat

from opentelemetry.trace import SpanKind, Tracer

MODEL = "scripted"
_USD_PER_INPUT_TOKEN, _USD_PER_OUTPUT_TOKEN = 3e-6, 15e-6
_SYSTEM_PROMPT_TOKENS = 900
_CHARACTERS_PER_TOKEN = 4
_DEPLOY_OPTIONS = ("now", "force", "yes", "retry", "no-cache", "verbose", "wait", "all", "fast", "hard")
_WORKERS = {
    "search": "help-centre",
    "deploy": "deployer",
    "send_mail": "mailer",
    "start_build": "builder",
    "build_status": "build-monitor",
}


@dataclass(frozen=True, slots=True)
class Reply:
    """What the model says. With no tool, it is the final answer."""

    text: str
    tool: str | None = None
    arguments: Mapping[str, str] = field(default_factory=dict)


@dataclass(slots=True)
class Agent:
    model: Callable[[str], Reply]
    """Answers the latest message."""
    tools: Mapping[str, Callable[..., str]]
    messages: list[str]

    def step(self, tracer: Tracer) -> bool:
        """Call the model, then the tool that it asks for. False once it has answered."""
        reply = self._chat(tracer)
        self.messages.append(reply.text)
        if reply.tool is None:
            return False
        attributes = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": reply.tool,
            "gen_ai.tool.call.arguments": json.dumps(reply.arguments),
            "loopguard.worker": _WORKERS[reply.tool],
        }
        with tracer.start_as_current_span(f"execute_tool {reply.tool}", attributes=attributes) as span:
            self.messages.append(self.tools[reply.tool](**reply.arguments))
            span.set_attribute("gen_ai.tool.call.result", self.messages[-1])
        return True

    def _chat(self, tracer: Tracer) -> Reply:
        request = {"gen_ai.operation.name": "chat", "gen_ai.request.model": MODEL}
        with tracer.start_as_current_span(f"chat {MODEL}", kind=SpanKind.CLIENT, attributes=request) as span:
            reply = self.model(self.messages[-1])
            parts: list[object] = [{"type": "text", "content": reply.text}]
            if reply.tool is not None:
                parts.append({"type": "tool_call", "name": reply.tool, "arguments": reply.arguments})
            output = json.dumps([{"role": "assistant", "parts": parts}])
            read, written = _SYSTEM_PROMPT_TOKENS + _tokens("\n".join(self.messages)), _tokens(output)
            span.set_attributes(
                {
                    "gen_ai.output.messages": output,
                    "gen_ai.usage.input_tokens": read,
                    "gen_ai.usage.output_tokens": written,
                    "gen_ai.usage.cost": read * _USD_PER_INPUT_TOKEN + written * _USD_PER_OUTPUT_TOKEN,
                }
            )
            return reply


def _tokens(text: str) -> int:
    return math.ceil(len(text) / _CHARACTERS_PER_TOKEN)


def stuck_agent() -> Agent:
    """Searches for a page that does not exist, again and again."""
    pages = {"Shipping": "Orders leave within two days.", "Warranty": "Parts are covered for a year."}

    def search(query: str) -> str:
        found = [title for title, text in pages.items() if query.lower() in f"{title} {text}".lower()]
        return ", ".join(found) or "No results found."

    def model(message: str) -> Reply:
        if message in pages:
            return Reply(f"It is on the page {message}.")
        return Reply("I will look up the refund policy.", "search", {"query": "refund policy"})

    return Agent(model, {"search": search}, ["What is the refund policy?"])


def blocked_agent() -> Agent:
    """Never makes the same call twice, but each gets the same refusal, under a new request id."""
    options, requests = map(" --".join, combinations(_DEPLOY_OPTIONS, 2)), count(4711, 137)

    def deploy(command: str) -> str:
        return f"Error: the release branch is frozen, so nothing can be deployed (request {next(requests):x})."

    def model(message: str) -> Reply:
        return Reply("I will try it another way.", "deploy", {"command": f"deploy --{next(options)}"})

    return Agent(model, {"deploy": deploy}, ["Deploy the fix."])


def mailing_agent() -> Agent:
    """Gets the same answer every time, but each call does something new."""
    teams = ["billing", "design", "legal", "payroll", "sales", "security", "support", "travel"]

    def model(message: str) -> Reply:
        if not teams:
            return Reply("Every team has been told.")
        return Reply(f"Next is {teams[0]}.", "send_mail", {"to": f"{teams.pop(0)}@example.com"})

    return Agent(model, {"send_mail": lambda to: "sent"}, ["Tell each team of the outage."])


def polling_agent() -> Agent:
    """Makes the same call as often as the stuck one does, but the answer moves on each time."""
    stages = ("queued", "running 20%", "running 45%", "running 70%", "running 90%", "done")
    statuses = chain(stages, repeat("done"))

    def model(message: str) -> Reply:
        if message == "done":
            return Reply("The build has passed.")
        if message == "started" or message in stages:
            return Reply("I will check on the build.", "build_status", {"branch": "main"})
        return Reply("I will start a build.", "start_build", {"branch": "main"})

    tools = {"start_build": lambda branch: "started", "build_status": lambda branch: next(statuses)}
    return Agent(model, tools, ["Build the main branch, and tell me when it is done."])
