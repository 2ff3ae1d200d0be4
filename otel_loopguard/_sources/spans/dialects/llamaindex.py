"""LlamaIndex's own spans. They cut their content short, so they show that a tool was called and no more."""

import re

from opentelemetry.sdk.trace import ReadableSpan

from ...values import Attributes
from ..calls import Kind, ModelCall, ToolReport

_SUMMARY = "llamaindex.step.input_summary"
_TOOL_NAME = re.compile(r"ToolCall\(tool_name='([^']*)'")

KEYS = frozenset({_SUMMARY})


def kind(span_name: str, attributes: Attributes) -> Kind | None:
    # Every span under a step has that step's attributes.
    return "tool" if span_name.endswith(".call_tool") else None


def agent_name(span_name: str, attributes: Attributes) -> object:
    return None


def read_model(span: ReadableSpan, attributes: Attributes) -> ModelCall:
    return ModelCall()


def read_tool(span: ReadableSpan, attributes: Attributes) -> ToolReport:
    name = _TOOL_NAME.match(str(attributes[_SUMMARY]))
    return ToolReport(name and name[1], None, None)
