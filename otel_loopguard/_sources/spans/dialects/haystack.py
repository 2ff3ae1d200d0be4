"""Haystack's own spans: those of an agent, and those of a pipeline's generators."""

from collections.abc import Mapping
from typing import Any

from opentelemetry.sdk.trace import ReadableSpan

from ...messages.parsing import MAX_REPLY, read_messages
from ...messages.request_tail import read_request
from ...usage import provider_usage
from ...values import Attributes, first_value, parse_json, to_label
from ..calls import Kind, ModelCall, ToolReport

_AGENT = "haystack.agent.max_steps"
_REQUEST = "haystack.agent.step.llm.input"
_TOOL_NAME = "haystack.tool.name"
_COMPONENT_TYPE = "haystack.component.type"
_COMPONENT_OUTPUT = "haystack.component.output"

KEYS = frozenset({_AGENT, _REQUEST, _TOOL_NAME, _COMPONENT_TYPE})


def kind(span_name: str, attributes: Attributes) -> Kind | None:
    if _COMPONENT_TYPE in attributes:
        return "model" if (to_label(attributes[_COMPONENT_TYPE]) or "").endswith("Generator") else None
    return "agent" if _AGENT in attributes else "tool" if _TOOL_NAME in attributes else "model"


def agent_name(span_name: str, attributes: Attributes) -> object:
    return None


def read_model(span: ReadableSpan, attributes: Attributes) -> ModelCall:
    output = parse_json(first_value(attributes, "haystack.agent.step.llm.output", _COMPONENT_OUTPUT), MAX_REPLY)
    replies = _mappings_in(output, "replies")
    # A generator of plain text lists what it knows of its replies beside them.
    meta = next(iter(_mappings_in(output, "meta")), None) or (replies[0].get("meta") if replies else None)
    meta = meta if isinstance(meta, Mapping) else {}
    call = ModelCall(
        model=to_label(meta.get("model")),
        usage=provider_usage(meta.get("usage")),
        read_input=lambda: read_request(first_value(attributes, _REQUEST, "haystack.component.input")),
    )
    call.set_finish_reasons(meta.get("finish_reason"))
    texts = output.get("replies") if isinstance(output, Mapping) else None
    return call.set_reply(read_messages(replies or [{"role": "assistant", "content": texts}]))


def read_tool(span: ReadableSpan, attributes: Attributes) -> ToolReport:
    return ToolReport(
        attributes[_TOOL_NAME],
        attributes.get("haystack.agent.step.tool.input"),
        attributes.get("haystack.agent.step.tool.output"),
        is_error=bool(attributes.get("haystack.tool.error")),
    )


def _mappings_in(output: object, key: str) -> list[Mapping[str, Any]]:
    items = output.get(key) if isinstance(output, Mapping) else None
    return [item for item in items if isinstance(item, Mapping)] if isinstance(items, list) else []
