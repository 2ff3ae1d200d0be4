"""The Vercel AI SDK up to version 6. Later versions follow the GenAI conventions."""

from opentelemetry.sdk.trace import ReadableSpan

from ...messages.parsing import read_messages
from ...messages.request_tail import read_request
from ...usage import first_amount, make_usage
from ...values import Attributes, first_value, parse_json, to_label
from ..calls import Kind, ModelCall, ToolReport

_OPERATION = "ai.operationId"

KEYS = frozenset({_OPERATION})

# By the last part of the operation, as in "ai.streamText.doStream".
_KINDS: dict[str, Kind] = {
    "generateText": "agent",
    "streamText": "agent",
    "doGenerate": "model",
    "doStream": "model",
    "doEmbed": "usage",
    "toolCall": "tool",
}


def kind(span_name: str, attributes: Attributes) -> Kind | None:
    return _KINDS.get((to_label(attributes[_OPERATION]) or "").rpartition(".")[2])


def agent_name(span_name: str, attributes: Attributes) -> object:
    return attributes.get("ai.telemetry.functionId")


def read_model(span: ReadableSpan, attributes: Attributes) -> ModelCall:
    call = ModelCall(
        model=to_label(first_value(attributes, "ai.response.model", "ai.model.id")),
        usage=make_usage(
            first_amount(attributes, "ai.usage.inputTokens", "ai.usage.promptTokens", "ai.usage.tokens"),
            first_amount(attributes, "ai.usage.outputTokens", "ai.usage.completionTokens"),
            first_amount(attributes, "ai.usage.inputTokenDetails.cacheReadTokens", "ai.usage.cachedInputTokens"),
            first_amount(attributes, "ai.usage.inputTokenDetails.cacheWriteTokens"),
        ),
        read_input=lambda: read_request(attributes.get("ai.prompt.messages")),
        provider=to_label(attributes.get("ai.model.provider")),
    )
    call.set_finish_reasons(attributes.get("ai.response.finishReason"))
    reply = {
        "role": "assistant",
        "content": first_value(attributes, "ai.response.text", "ai.response.object"),
        "tool_calls": parse_json(attributes.get("ai.response.toolCalls")),
    }
    return call.set_reply(read_messages([reply]))


def read_tool(span: ReadableSpan, attributes: Attributes) -> ToolReport:
    arguments = first_value(attributes, "ai.toolCall.args", "ai.toolCall.input")
    result = first_value(attributes, "ai.toolCall.result", "ai.toolCall.output")
    return ToolReport(attributes.get("ai.toolCall.name"), arguments, result)
