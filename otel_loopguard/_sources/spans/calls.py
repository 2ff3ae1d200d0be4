"""What every dialect reader returns, and the parts that they share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol

from msgspec import Struct
from opentelemetry.sdk.trace import ReadableSpan

from ..._core.steps import ToolCall, Usage
from ..messages.parsing import Message, RequestedCall, block_text
from ..messages.request_tail import results_of
from ..values import Attributes, first_value, parse_json, to_arguments, to_content, to_label, to_text

_WRAPPED_RESULTS = ('{"output": ', '{"type": "tool"', '{"lc": ', '{"content": ', '[{"text": ')

Kind = Literal["agent", "model", "usage", "tool", "retrieval"]
"""A span of the kind `usage` uses tokens but is no step: an embedding, or an operation that we do not know."""


class ModelCall(Struct):
    model: str | None = None
    usage: Usage | None = None
    thought: str | None = None
    """Empty for a reply that is known to hold nothing."""
    requested: Sequence[RequestedCall] = ()
    has_content: bool = False
    wants_tools: bool = False
    """By its finish reason, which shows even when content does not."""
    read_input: Callable[[], list[Message]] = list
    """Put off until it is needed, because requests are long."""
    provider: str | None = None
    hit_token_cap: bool = False
    """The reply was cut short by the request's limit on output tokens."""
    server_calls: Sequence[ToolCall] = ()
    """The calls that the provider ran itself, within this one."""
    started_ns: int | None = None
    """Where the call began before its span did."""
    response_id: object = None
    has_failed: bool = False

    @property
    def calls_tools(self) -> bool:
        return bool(self.requested) or self.wants_tools

    @property
    def gave_nothing(self) -> bool:
        has_reply = self.thought or self.calls_tools or self.server_calls or self.hit_token_cap
        return self.has_failed and not has_reply and not (self.usage and self.usage.output_tokens)

    def set_finish_reasons(self, reasons: object) -> None:
        if reasons is not None:
            text = str(reasons).lower()
            self.wants_tools = "tool" in text
            self.hit_token_cap = "length" in text or "max_tokens" in text or "max_output_tokens" in text

    def set_reply(self, messages: list[Message]) -> ModelCall:
        texts, requested, served = [], [], []
        for message in messages:
            if message.text:
                texts.append(message.text)
            requested += message.calls
            served += message.server_calls
        self.thought, self.requested = "\n".join(texts) or None, requested
        if served:
            results = results_of(served, messages)
            self.server_calls = [ToolCall(c.name, c.arguments, r) for c, r in zip(served, results, strict=True)]
        self.has_content = bool(self.thought or self.requested or self.server_calls)
        if messages and not self.has_content and not self.wants_tools and all(each.is_empty for each in messages):
            self.thought, self.has_content = "", True
        return self


class ToolReport(Struct):
    """A tool call or a retrieval, with its values as the span has them."""

    name: object
    arguments: object
    result: object
    is_error: bool = False

    def as_call(self, span: ReadableSpan, started_ns: int, ended_ns: int, *, has_failed: bool) -> ToolCall:
        is_error, result = self.is_error or has_failed, _unwrap_result(self.result)
        if is_error and not result:
            result = _failure_text(span)
        name = to_label(self.name or span.name) or "tool"
        return ToolCall(name, _unwrap_arguments(self.arguments), result, is_error, started_ns, ended_ns)


class Dialect(Protocol):
    """Each module of `dialects` is one."""

    KEYS: frozenset[str]
    """A span with none of these attributes is not in the dialect."""

    def kind(self, span_name: str, attributes: Attributes) -> Kind | None: ...

    def agent_name(self, span_name: str, attributes: Attributes) -> object: ...

    def read_model(self, span: ReadableSpan, attributes: Attributes) -> ModelCall: ...

    def read_tool(self, span: ReadableSpan, attributes: Attributes) -> ToolReport: ...


def _failure_text(span: ReadableSpan) -> str:
    """That a call failed is a result, even when nothing says why."""
    for event in reversed(span.events):
        if event.name == "exception" and event.attributes:
            return f"{event.attributes.get('exception.type')}: {event.attributes.get('exception.message')}"
    return span.status.description or to_label((span.attributes or {}).get("error.type")) or "error"


def _unwrap_arguments(value: object) -> str | None:
    """The arguments without OpenLLMetry's envelope, whose step numbers and ids change on every call."""
    if isinstance(value, str) and value.startswith('{"input_str"') and (envelope := parse_json(value)):
        return to_arguments(first_value(envelope, "inputs", "input_str"))
    return to_arguments(value)


def _unwrap_result(value: object) -> str | None:
    """The result without the serialised LangChain message around it, whose ids change on every call."""
    if not (isinstance(value, str) and value.startswith(_WRAPPED_RESULTS)):
        return to_content(value)
    parsed: Any = parse_json(value)
    if not isinstance(parsed, dict):
        return block_text(parsed or value)
    is_envelope = parsed.keys() == {"output", "kwargs"}
    inner = parsed["output"] if is_envelope else parsed
    message = (first_value(inner, "kwargs", "data") or inner) if isinstance(inner, dict) else None
    if isinstance(message, dict) and "tool_call_id" in message:
        return block_text(message.get("content"))
    return to_text(inner) if is_envelope else value
