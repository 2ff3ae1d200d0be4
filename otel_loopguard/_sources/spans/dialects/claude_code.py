"""Claude Code, which follows the GenAI conventions but for its tools' content and its costs."""

from dataclasses import replace

from opentelemetry.sdk.trace import ReadableSpan

from ...usage import first_amount, make_usage
from ...values import Attributes, first_value
from ..calls import Kind, ModelCall, ToolReport
from . import genai

# Other libraries use "span.type" too. Each of these is on one kind of span.
KEYS = frozenset({"interaction.sequence", "llm_request.context", "tool_name_safe", "full_command"})

_EXECUTION = "claude_code.tool.execution"
_KINDS: dict[str, Kind] = {
    "claude_code.interaction": "agent",
    "claude_code.llm_request": "model",
    "claude_code.tool": "tool",
}


def kind(span_name: str, attributes: Attributes) -> Kind | None:
    # A failure shows only on this span inside the tool's. The two are then merged, as reports of one call.
    if span_name == _EXECUTION:
        return "tool" if attributes.get("success") is False else None
    return _KINDS.get(span_name)


def agent_name(span_name: str, attributes: Attributes) -> object:
    return attributes.get("gen_ai.agent.name", "claude-code")


def read_model(span: ReadableSpan, attributes: Attributes) -> ModelCall:
    call = genai.read_model(span, attributes)
    usage = call.usage or make_usage(
        first_amount(attributes, "input_tokens"), first_amount(attributes, "output_tokens")
    )
    call.usage = usage and replace(usage, cost_usd=first_amount(attributes, "cost_usd"))
    return call


def read_tool(span: ReadableSpan, attributes: Attributes) -> ToolReport:
    name = first_value(attributes, "gen_ai.tool.name", "tool_name")
    if span.name == _EXECUTION:
        return ToolReport(name, None, attributes.get("error"), is_error=True)
    output = next((event.attributes or {} for event in span.events if event.name == "tool.output"), {})
    arguments = first_value(attributes, "gen_ai.tool.call.arguments", "tool_input", "full_command", "file_path")
    result = first_value(output, "output", "content", "diff")
    if name in ("Edit", "Write") and arguments is not None and result is not None:
        arguments = {"file_path": arguments, "change": result}  # its "output" is what it was asked to write
    return ToolReport(name, arguments, result)
