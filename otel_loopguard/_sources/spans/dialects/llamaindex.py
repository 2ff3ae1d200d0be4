"""LlamaIndex's own spans. They cut their content short, so they show that a tool was called and no more."""

from __future__ import annotations

import re

from opentelemetry.sdk.trace import ReadableSpan

from ...._core.steps import ToolCall
from ...values import Attributes
from ..calls import Kind, ModelCall, make_tool_call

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


def read_tool(span: ReadableSpan, attributes: Attributes) -> ToolCall:
    name = _TOOL_NAME.match(str(attributes[_SUMMARY]))
    return make_tool_call(span, name and name[1], None, None)
