"""The real frameworks and instrumentors whose spans are tested, and what the guard must make of each.

tests/integrations/dialects runs them live and records tests/captures, which test_captures.py replays.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from tests.support.rig import ROOT

CAPTURES = ROOT / "tests" / "captures"
CAPTURE_CONTENT = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
IN_SPANS, IN_EVENTS = {CAPTURE_CONTENT: "SPAN_ONLY"}, {CAPTURE_CONTENT: "EVENT_ONLY"}
LATEST = {"OTEL_SEMCONV_STABILITY_OPT_IN": "gen_ai_latest_experimental"}
HIDDEN = {"OPENINFERENCE_HIDE_INPUTS": "true", "OPENINFERENCE_HIDE_OUTPUTS": "true"}


class Counts(NamedTuple):
    steps: int
    tool_calls: int
    input_tokens: int


# What the scripted model asks for and charges, by its script.
ASKED = {"stuck": Counts(10, 9, 4250), "polls": Counts(6, 6, 1950)}


@dataclass(frozen=True)
class Setup:
    agent: str
    """A function of tests/integrations/dialects/agents.py, or a version of the Vercel AI SDK."""
    instrumentors: tuple[str, ...] = ()
    """By the names of their entry points."""
    variables: dict = field(default_factory=dict)
    cure: str | None = None
    """Where the spans have no content: what the notice must name. Another set-up has that cure applied."""
    has_tokens: bool = True
    has_tool_calls: bool = True
    environment: str = "newest"

    def asked(self, script):
        usual = ASKED[script]
        if self.agent == "smolagents":  # its answer is a tool call too
            return usual._replace(tool_calls=usual.tool_calls + 1)
        # CrewAI ends a repeat itself.
        return Counts(6, 5, 1950) if (self.agent, script) == ("crewai", "stuck") else usual

    @property
    def has_log_events(self):
        return self.variables.get(CAPTURE_CONTENT) in ("EVENT_ONLY", "true")


def assert_read_rightly(setup, script, action, totals, notices):
    asked = setup.asked(script)
    assert action == ("stop" if script == "stuck" and setup.cure is None else "continue")
    assert totals["tool_calls"] == (asked.tool_calls if setup.has_tool_calls else 0)
    assert totals["input_tokens"] == (asked.input_tokens if setup.has_tokens else 0)
    assert totals["steps"] == asked.steps or not setup.has_tokens  # those have no model spans
    assert [setup.cure in notice for notice in set(notices)] == [True] if setup.cure else not notices


OPENAI, LANGCHAIN, ANTHROPIC = (f"openinference.{name}" for name in ("openai", "langchain", "anthropic"))

SETUPS = {
    "agent-framework": Setup("agent_framework", variables={"ENABLE_SENSITIVE_DATA": "true"}),
    "agent-framework-default": Setup("agent_framework", cure="ENABLE_SENSITIVE_DATA=true"),
    "agno-openinference": Setup("agno", ("openinference.agno",)),
    "anthropic": Setup("anthropic_loop", variables={"ANTHROPIC_OPEN_TELEMETRY_TRACES_CONTENT_MODE": "content"}),
    "anthropic-default": Setup("anthropic_loop", cure="TRACES_CONTENT_MODE=content", has_tool_calls=False),
    "anthropic-openinference": Setup("anthropic_loop", (ANTHROPIC,)),
    "anthropic-otel": Setup("anthropic_loop", ("opentelemetry.genai.anthropic",), IN_SPANS),
    "autogen": Setup("autogen", cure="otel_loopguard.integrations.autogen", has_tokens=False),
    "crewai-openinference": Setup("crewai", ("openinference.crewai", OPENAI), environment="sdk-1.45"),
    "google-adk": Setup("google_adk", variables=IN_SPANS | LATEST, environment="sdk-1.45"),
    "google-adk-default": Setup("google_adk", cure=f"{CAPTURE_CONTENT}=SPAN_ONLY", environment="sdk-1.45"),
    "google-adk-events": Setup("google_adk", variables=IN_EVENTS | LATEST, environment="sdk-1.45"),
    "google-adk-older-events": Setup("google_adk", variables={CAPTURE_CONTENT: "true"}, environment="sdk-1.45"),
    "haystack": Setup("haystack_traced", variables={"HAYSTACK_CONTENT_TRACING_ENABLED": "true"}),
    "haystack-default": Setup("haystack_traced", cure="HAYSTACK_CONTENT_TRACING_ENABLED=true", has_tokens=False),
    "haystack-openinference": Setup("haystack", ("openinference.haystack",)),
    "langchain-langfuse": Setup("langchain_with_langfuse"),
    "langchain-openinference": Setup("langchain", (LANGCHAIN,)),
    "langchain-openinference-hidden": Setup("langchain", (LANGCHAIN,), HIDDEN, cure="OPENINFERENCE_HIDE_INPUTS"),
    "langchain-openinference-and-openai": Setup("langchain", (LANGCHAIN, OPENAI)),
    "langchain-openinference-and-openllmetry": Setup("langchain", (LANGCHAIN, "opentelemetry.langchain")),
    "langchain-openllmetry": Setup("langchain", ("opentelemetry.langchain",)),
    "langchain-otel": Setup("langchain", ("opentelemetry.genai.langchain",), IN_SPANS),
    "llamaindex-openinference": Setup("llamaindex", ("openinference.llama_index",)),
    "llamaindex-own": Setup("llamaindex_traced", cure="openinference-instrumentation-llama-index", has_tokens=False),
    "openai-agents-openinference": Setup("openai_agents", ("openinference.openai_agents",)),
    "openai-agents-openinference-and-openai": Setup("openai_agents", ("openinference.openai_agents", OPENAI)),
    "openai-langfuse": Setup("openai_loop_with_langfuse"),
    "openai-openinference": Setup("openai_loop", (OPENAI,)),
    "openai-otel": Setup("openai_loop", ("opentelemetry.genai.openai",), IN_SPANS),
    "openai-otel-default": Setup(
        "openai_loop", ("opentelemetry.genai.openai",), cure=f"{CAPTURE_CONTENT}=SPAN_ONLY", has_tool_calls=False
    ),
    "openai-otel-mcp": Setup("openai_loop_with_mcp", ("opentelemetry.genai.openai",), IN_SPANS),
    "openai-otel-events": Setup("openai_loop", ("opentelemetry.genai.openai",), IN_EVENTS),
    "pydantic-ai": Setup("pydantic_ai"),
    "pydantic-ai-mcp": Setup("pydantic_ai_with_mcp"),
    "pydantic-ai-mcp-prefixed": Setup("pydantic_ai_with_prefixed_mcp"),
    "smolagents-openinference": Setup("smolagents", ("openinference.smolagents",)),
    "strands": Setup("strands", environment="sdk-1.45"),
    "vercel-ai-6": Setup("6", environment="node"),
    "vercel-ai-7": Setup("7", environment="node"),
}
