"""OpenInference."""

from __future__ import annotations

from opentelemetry.sdk.trace import ReadableSpan

from ..._engine.steps import ToolCall
from ..._usage import first_amount, make_usage
from ..calls import Kind, ModelCall, make_tool_call
from ..messages import read_flattened, read_messages
from ..values import Attributes, first_value, to_label

_KIND = "openinference.span.kind"
# The kind is written last, so a span that reaches the attribute limit can lose it.
_FIRST_MESSAGE = "llm.input_messages.0.message.role"

KEYS = frozenset({_KIND, _FIRST_MESSAGE})

_KINDS: dict[str, Kind] = {"LLM": "model", "EMBEDDING": "embedding", "TOOL": "tool", "AGENT": "agent"}


def kind(attributes: Attributes) -> Kind | None:
    return _KINDS.get(str(attributes.get(_KIND, "LLM")).upper())


def agent_name(span_name: str, attributes: Attributes) -> object:
    return first_value(attributes, "agent.name", "graph.node.id", "gen_ai.agent.name") or span_name


def read_model(span: ReadableSpan, attributes: Attributes) -> ModelCall:
    call = ModelCall(
        model=to_label(first_value(attributes, "llm.model_name", "embedding.model_name")),
        usage=make_usage(
            first_amount(attributes, "llm.token_count.prompt"),
            first_amount(attributes, "llm.token_count.completion"),
            first_amount(attributes, "llm.token_count.prompt_details.cache_read"),
            first_amount(attributes, "llm.token_count.prompt_details.cache_write"),
            first_amount(attributes, "llm.cost.total"),
        ),
        provider=to_label(first_value(attributes, "llm.provider", "llm.system")),
        read_input=lambda: (
            read_messages(attributes.get("input.value")) or read_flattened(attributes, "llm.input_messages.")
        ),
    )
    call.set_finish_reasons(attributes.get("llm.finish_reason"))
    return call.set_reply(read_flattened(attributes, "llm.output_messages."))


def read_tool(span: ReadableSpan, attributes: Attributes) -> ToolCall:
    name, arguments = attributes.get("tool.name"), attributes.get("input.value")
    return make_tool_call(span, name, arguments, attributes.get("output.value"))
