"""OpenInference."""

import re

from opentelemetry.sdk.trace import ReadableSpan

from ...messages.parsing import Message, read_flattened, read_flattened_request
from ...messages.request_tail import read_request
from ...usage import first_amount, make_usage, with_rates
from ...values import Attributes, first_value, to_label
from ..calls import Kind, ModelCall, ToolReport

_KIND = "openinference.span.kind"
# The kind is written last, so a span that reaches the attribute limit can lose it.
_FIRST_MESSAGE = "llm.input_messages.0.message.role"

KEYS = frozenset({_KIND, _FIRST_MESSAGE})

_TIER = re.compile(r'"service_tier": ?"(\w+)"')
_CACHE_WRITE_1H = re.compile(r'"ephemeral_1h_input_tokens": ?(\d{1,12})')
_TAIL = 2000

# Haystack's results show only in the repr() of its messages.
_HAYSTACK_CALL = "<ChatRole.ASSISTANT"
_HAYSTACK_RESULT = "ToolCallResult(result="
_HAYSTACK_ORIGIN = ", origin=ToolCall("

_KINDS: dict[str, Kind] = {
    "LLM": "model",
    "EMBEDDING": "usage",
    "TOOL": "tool",
    "RETRIEVER": "retrieval",
    "AGENT": "agent",
}


def kind(span_name: str, attributes: Attributes) -> Kind | None:
    # LlamaIndex gives its models' private helpers the kind LLM too.
    if "._prepare" in span_name:
        return None
    return _KINDS.get((to_label(attributes.get(_KIND, "LLM")) or "").upper())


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
            first_amount(attributes, "llm.token_count.total"),
        ),
        provider=to_label(first_value(attributes, "llm.provider", "llm.system")),
        read_input=lambda: _input_messages(attributes),
    )
    if call.usage and isinstance(reply := attributes.get("output.value"), str):
        # Only the provider's own response has these, near its end.
        tier, kept = _TIER.search(reply[-_TAIL:]), _CACHE_WRITE_1H.search(reply[-_TAIL:])
        with_rates(call.usage, kept and int(kept[1]), tier and tier[1])
    call.set_finish_reasons(attributes.get("llm.finish_reason"))
    return call.set_reply(read_flattened(attributes, "llm.output_messages."))


def read_tool(span: ReadableSpan, attributes: Attributes) -> ToolReport:
    name, arguments = attributes.get("tool.name"), attributes.get("input.value")
    documents = [value for key, value in attributes.items() if key.endswith(".document.content")]
    return ToolReport(name, arguments, documents or attributes.get("output.value"))


def _input_messages(attributes: Attributes) -> list[Message]:
    request = attributes.get("input.value")
    if isinstance(request, str) and request.startswith('{"messages": ["ChatMessage(_role'):
        pieces = request[max(0, request.rfind(_HAYSTACK_CALL)) :].split(_HAYSTACK_RESULT)[1:]
        if pieces:
            return [Message("tool", results=[(None, piece.rpartition(_HAYSTACK_ORIGIN)[0]) for piece in pieces])]
    messages = read_request(request)
    # The flattened messages are the first to go when a span reaches the attribute limit.
    if any(message.role for message in messages):
        return messages
    return read_flattened_request(attributes, "llm.input_messages.") or messages
