"""The Langfuse SDK's observations."""

from collections.abc import Mapping

from opentelemetry.sdk.trace import ReadableSpan

from ...messages.parsing import Message, read_messages
from ...messages.request_tail import read_request
from ...usage import first_amount, provider_usage
from ...values import Attributes, parse_json, to_content, to_label
from ..calls import Kind, ModelCall, ToolReport

_PREFIX = "langfuse.observation."
_TYPE = _PREFIX + "type"

KEYS = frozenset({_TYPE})

_KINDS: dict[str, Kind] = {
    "generation": "model",
    "embedding": "usage",
    "tool": "tool",
    "retriever": "retrieval",
    "agent": "agent",
}


def kind(span_name: str, attributes: Attributes) -> Kind | None:
    return _KINDS.get(to_label(attributes[_TYPE]) or "")


def agent_name(span_name: str, attributes: Attributes) -> object:
    return span_name


def read_model(span: ReadableSpan, attributes: Attributes) -> ModelCall:
    call = ModelCall(
        model=to_label(attributes.get(_PREFIX + "model.name")),
        usage=provider_usage(parse_json(attributes.get(_PREFIX + "usage_details")), _cost(attributes)),
        read_input=lambda: read_request(attributes.get(_PREFIX + "input")),
    )
    output = attributes.get(_PREFIX + "output")
    return call.set_reply(read_messages(output) or [Message("assistant", to_content(output) or "")])


def read_tool(span: ReadableSpan, attributes: Attributes) -> ToolReport:
    is_error = attributes.get(_PREFIX + "level") == "ERROR"
    result = attributes.get(_PREFIX + "output", attributes.get(_PREFIX + "status_message"))
    return ToolReport(span.name, attributes.get(_PREFIX + "input"), result, is_error)


def _cost(attributes: Attributes) -> float | None:
    details = parse_json(attributes.get(_PREFIX + "cost_details"))
    if not isinstance(details, Mapping) or not details:
        return None
    total = first_amount(details, "total")
    return sum(first_amount(details, key) or 0 for key in details) if total is None else total
