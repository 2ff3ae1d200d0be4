"""The OpenTelemetry GenAI conventions, in attributes or in span events (Strands)."""

from collections.abc import Mapping

from opentelemetry.sdk.trace import ReadableSpan

from ...._core.steps import Usage
from ...messages.parsing import Message, read_messages
from ...messages.request_tail import read_request
from ...usage import MAX_COUNT, first_amount, make_usage, with_rates
from ...values import Attributes, first_value, parse_json, to_label
from ..calls import Kind, ModelCall, ToolReport
from . import gemini_cli

OPERATION = "gen_ai.operation.name"
_TOOL_NAME = "gen_ai.tool.name"
INPUT_TOKENS = "gen_ai.usage.input_tokens"
OUTPUT_TOKENS = "gen_ai.usage.output_tokens"
CACHED_TOKENS = "gen_ai.usage.cache_read.input_tokens"
COST = "gen_ai.usage.cost"
MODEL = "gen_ai.request.model"
_USAGE_KEYS = frozenset({INPUT_TOKENS, OUTPUT_TOKENS, COST, "gen_ai.usage.prompt_tokens"})
_COMPLETION_TOKENS = "gen_ai.usage.completion_tokens"
_INPUT_COST = "gen_ai.usage.input_cost"
_COST_KEYS = ("operation.cost", COST, "gen_ai.cost.total_cost")
_CACHE_READ_KEYS = (CACHED_TOKENS, "gen_ai.usage.cache_read_input_tokens")
_CACHE_WRITE_KEYS = (
    "gen_ai.usage.cache_write.input_tokens",
    "gen_ai.usage.cache_creation.input_tokens",
    "gen_ai.usage.cache_creation_input_tokens",
    "gen_ai.usage.cache_write_input_tokens",
)
_TOTAL_KEYS = ("gen_ai.usage.total_tokens", "llm.usage.total_tokens")
_CACHE_WRITE_1H = "anthropic.usage.cache_creation.ephemeral_1h_input_tokens"
_TIER_KEYS = (
    "openai.response.service_tier",
    "gen_ai.openai.response.service_tier",
    "anthropic.response.service_tier",
    "openai.request.service_tier",
)
_BEYOND_TWO_COUNTS = frozenset(
    {_COMPLETION_TOKENS, _INPUT_COST, *_COST_KEYS, *_CACHE_READ_KEYS, *_CACHE_WRITE_KEYS, *_TOTAL_KEYS, *_TIER_KEYS}
)
# OpenLLMetry passes on Bedrock's count of the input, which leaves the cache out.
_BEDROCK_SCOPE = "opentelemetry.instrumentation.bedrock"

KEYS = _USAGE_KEYS | {OPERATION, _TOOL_NAME}

_KINDS: dict[object, Kind] = {
    "chat": "model",
    "text_completion": "model",
    "generate_content": "model",
    "call_llm": "model",
    "llm_call": "model",
    "embeddings": "usage",
    "execute_tool": "tool",
    gemini_cli.OPERATION: "tool",
    "retrieval": "retrieval",
    "invoke_agent": "agent",
}
# Google ADK adds this span after parallel calls, each of which has its own.
_FALSE_TOOL = "(merged tools)"
_ADK = "gcp.vertex.agent."
# Logfire reports a streamed call twice: in a span that ends as the stream opens, and in a log when it closes.
_LOGFIRE_REQUEST, _LOGFIRE_TYPE = "request_data", "logfire.span_type"
# The response's model is none of these, because Logfire copies it from the request.
_OUTCOME_PREFIXES = ("gen_ai.response.id", "gen_ai.usage.", "gen_ai.output.", "response_data", "error.type")


def kind(span_name: str, attributes: Attributes) -> Kind | None:
    operation = attributes.get(OPERATION)
    if attributes.get(_TOOL_NAME) == _FALSE_TOOL or (_LOGFIRE_REQUEST in attributes and _opens_a_stream(attributes)):
        return None
    if operation is None:
        return "tool" if _TOOL_NAME in attributes else "model"
    if isinstance(operation, str) and operation in _KINDS:
        return _KINDS[operation]
    return None if _USAGE_KEYS.isdisjoint(attributes) else "usage"


def knows_operation(attributes: Attributes) -> bool:
    return to_label(attributes.get(OPERATION)) in _KINDS


def agent_name(span_name: str, attributes: Attributes) -> object:
    return attributes.get("gen_ai.agent.name")


def _usage(span: ReadableSpan, attributes: Attributes) -> Usage | None:
    if _BEYOND_TWO_COUNTS.isdisjoint(attributes):
        used, made = attributes.get(INPUT_TOKENS), attributes.get(OUTPUT_TOKENS, 0)
        if type(used) is int and type(made) is int and 0 <= used < MAX_COUNT and 0 <= made < MAX_COUNT:
            return Usage(used, made)
    cost = first_amount(attributes, *_COST_KEYS)
    if cost is None and (input_cost := first_amount(attributes, _INPUT_COST)) is not None:
        cost = input_cost + (first_amount(attributes, "gen_ai.usage.output_cost") or 0)
    used = first_amount(attributes, INPUT_TOKENS, "gen_ai.usage.prompt_tokens")
    cached, written = first_amount(attributes, *_CACHE_READ_KEYS), first_amount(attributes, *_CACHE_WRITE_KEYS)
    if used and span.instrumentation_scope and span.instrumentation_scope.name == _BEDROCK_SCOPE:
        used += (cached or 0) + (written or 0)
    made, total = first_amount(attributes, OUTPUT_TOKENS, _COMPLETION_TOKENS), first_amount(attributes, *_TOTAL_KEYS)
    usage = make_usage(used, made, cached, written, cost, total)
    return with_rates(usage, first_amount(attributes, _CACHE_WRITE_1H), first_value(attributes, *_TIER_KEYS))


def read_model(span: ReadableSpan, attributes: Attributes) -> ModelCall:
    model = attributes.get("gen_ai.response.model") or attributes.get(MODEL) or None
    call = ModelCall(
        model and to_label(model),
        _usage(span, attributes),
        read_input=lambda: _input_messages(span, attributes),
        provider=to_label(attributes.get("gen_ai.provider.name") or attributes.get("gen_ai.system")),
        response_id=attributes.get("gen_ai.response.id"),
    )
    is_logfire_log = _LOGFIRE_REQUEST in attributes and attributes.get(_LOGFIRE_TYPE) == "log"
    if is_logfire_log and span.end_time and (seconds := first_amount(attributes, "duration")):
        call.started_ns = max(0, span.end_time - int(seconds * 1e9))  # a log has no length of its own
    call.set_finish_reasons(attributes.get("gen_ai.response.finish_reasons"))
    reply = attributes.get("gen_ai.output.messages") or attributes.get(_ADK + "llm_response")
    if reply is None:
        reply = _event_value(span, "gen_ai.client.inference.operation.details", "gen_ai.output.messages")
    if reply is None and (choice := _event_value(span, "gen_ai.choice", "message")) is not None:
        reply = [{"role": "assistant", "content": parse_json(choice) or choice}]
    return call.set_reply(read_messages(reply))


def read_tool(span: ReadableSpan, attributes: Attributes) -> ToolReport:
    if attributes.get(OPERATION) == "retrieval":
        query, documents = attributes.get("gen_ai.retrieval.query.text"), attributes.get("gen_ai.retrieval.documents")
        return ToolReport(span.name, query, _identified(documents))
    arguments, result = attributes.get("gen_ai.tool.call.arguments"), attributes.get("gen_ai.tool.call.result")
    is_error = attributes.get("gen_ai.tool.status") == "error" or "error.type" in attributes
    if attributes.get(OPERATION) == gemini_cli.OPERATION and arguments is None:
        arguments, result, has_failed = gemini_cli.read_call(attributes)
        is_error |= has_failed
    if arguments is None or result is None:
        arguments, result = _content_elsewhere(span, attributes, arguments, result)
    return ToolReport(attributes.get(_TOOL_NAME), arguments, result, is_error)


def _opens_a_stream(attributes: Attributes) -> bool:
    return attributes.get(_LOGFIRE_TYPE) == "span" and not any(key.startswith(_OUTCOME_PREFIXES) for key in attributes)


def _identified(documents: object) -> object:
    """None for documents that have neither an id nor content, which would all look alike."""
    parsed = parse_json(documents)
    for each in parsed if isinstance(parsed, list | tuple) else ():
        if isinstance(each, Mapping) and not any(value for key, value in each.items() if key != "score"):
            return None
    return documents


def _content_elsewhere(
    span: ReadableSpan, attributes: Attributes, arguments: object, result: object
) -> tuple[object, object]:
    if arguments is None:
        arguments = first_value(attributes, "gen_ai.tool.args", "tool_arguments")
    if result is None:
        result = first_value(attributes, "gen_ai.output", "tool_response")
    # With content off, older versions of Google ADK write "{}" for both.
    if result is None and attributes.get(_ADK + "tool_response", "{}") != "{}":
        arguments, result = attributes.get(_ADK + "tool_call_args"), attributes[_ADK + "tool_response"]
    if arguments is None:
        arguments = _event_value(span, "gen_ai.tool.message", "content")
    if result is None:
        result = _event_value(span, "gen_ai.choice", "message")
    return arguments, result


def _input_messages(span: ReadableSpan, attributes: Attributes) -> list[Message]:
    request = first_value(attributes, "gen_ai.input.messages", _ADK + "llm_request")
    if request is not None:
        return read_request(request)
    return read_request(
        [
            {"role": event.name.split(".")[1], "content": parse_json(content) or content}
            for event in span.events[-4:]
            if event.name in ("gen_ai.user.message", "gen_ai.assistant.message", "gen_ai.tool.message")
            and (content := (event.attributes or {}).get("content"))
        ]
    )


def _event_value(span: ReadableSpan, name: str, key: str) -> object:
    for event in reversed(span.events):
        if event.name == name and event.attributes and key in event.attributes:
            return event.attributes[key]
    return None
