"""OpenLLMetry, which is the GenAI conventions plus its own older attributes."""

from opentelemetry.sdk.trace import ReadableSpan

from ...messages.parsing import read_flattened, read_flattened_request
from ...values import Attributes, first_value, to_label
from ..calls import Kind, ModelCall, ToolReport
from . import genai

_KIND = "traceloop.span.kind"
_REQUEST_TYPE = "llm.request.type"

KEYS = frozenset({_KIND, _REQUEST_TYPE})

_KINDS: dict[str, Kind] = {
    "tool": "tool",
    "agent": "agent",
    "chat": "model",
    "completion": "model",
    "embedding": "usage",
}


def kind(span_name: str, attributes: Attributes) -> Kind | None:
    return _KINDS.get(to_label(first_value(attributes, _REQUEST_TYPE, _KIND)) or "")


def agent_name(span_name: str, attributes: Attributes) -> object:
    return first_value(attributes, "gen_ai.agent.name", "traceloop.entity.name")


def read_model(span: ReadableSpan, attributes: Attributes) -> ModelCall:
    call = genai.read_model(span, attributes)
    if not call.has_content:
        call.set_reply(read_flattened(attributes, "gen_ai.completion."))
        call.read_input = lambda: read_flattened_request(attributes, "gen_ai.prompt.")
    return call


def read_tool(span: ReadableSpan, attributes: Attributes) -> ToolReport:
    return ToolReport(
        first_value(attributes, "gen_ai.tool.name", "traceloop.entity.name"),
        first_value(attributes, "gen_ai.tool.call.arguments", "traceloop.entity.input"),
        first_value(attributes, "gen_ai.tool.call.result", "traceloop.entity.output"),
    )
