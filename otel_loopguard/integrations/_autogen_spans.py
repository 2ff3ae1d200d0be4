"""Tells the guard what AutoGen's spans leave out: model calls, and the arguments and results of tools."""

from __future__ import annotations

from autogen_agentchat.base import Response
from autogen_agentchat.messages import (
    BaseAgentEvent,
    BaseChatMessage,
    ThoughtEvent,
    ToolCallExecutionEvent,
    ToolCallRequestEvent,
)
from opentelemetry.context import Context

from .._own_span import OwnSpan
from .._sources.spans.dialects import genai

AgentItem = BaseAgentEvent | BaseChatMessage | Response


class AgentRun:
    """One agent's loop, for a turn or for all its turns in a team. Content goes to the guard, not onto spans."""

    def __init__(self, name: str, model: str | None, parent: Context | None) -> None:
        self.span = OwnSpan(f"loopguard.agent {name}", parent=parent)
        self.span.report.attributes.update({genai.OPERATION: "invoke_agent", "gen_ai.agent.name": name})
        self.span.report.speaks_for_tools = True
        self.has_called = False
        self._model = model
        self._model_span: OwnSpan | None = None
        self._thought: str | None = None
        self._tool_spans: list[OwnSpan] = []

    @property
    def context(self) -> Context:
        """For the agent's next move. A model span from the client's instrumentor falls inside ours, and counts once."""
        return (self._model_span or self.span).context

    def expect_model_call(self) -> None:
        self._model_span, self._thought = self._child("loopguard.model"), None

    def observe(self, item: AgentItem) -> None:
        if isinstance(item, ThoughtEvent):
            self._thought = item.content
        elif isinstance(item, ToolCallRequestEvent):
            self._end_model_call(item, self._thought)
            for call in item.content:
                span = self._child("loopguard.tool")
                span.report.attributes |= {"gen_ai.tool.name": call.name, "gen_ai.tool.call.arguments": call.arguments}
                self._tool_spans.append(span)
        elif isinstance(item, ToolCallExecutionEvent):
            spans, self._tool_spans = self._tool_spans, []
            for span, result in zip(spans, item.content, strict=False):
                status = "error" if result.is_error else "success"
                span.report.attributes.update({"gen_ai.tool.call.result": result.content, "gen_ai.tool.status": status})
                span.end()
        elif isinstance(item, Response):
            self._end_model_call(item.chat_message, item.chat_message.to_text())

    def end(self, error: BaseException | None = None) -> None:
        for span in filter(None, [self._model_span, *self._tool_spans]):
            span.report.attributes.clear()
            span.end(error)
        self._model_span, self._tool_spans = None, []
        self.span.end(error)

    def _end_model_call(self, message: BaseAgentEvent | BaseChatMessage, thought: str | None) -> None:
        span, self._model_span = self._model_span, None
        if span is None:
            return
        if (usage := message.models_usage) is None:
            # The turn has ended with the tools' results, or with a handoff, and no further call.
            span.span.update_name("loopguard.end_of_turn")
        else:
            self.has_called, span.report.thought = True, thought
            span.report.attributes[genai.OPERATION] = "chat"
            if self._model is not None:
                span.report.attributes[genai.MODEL] = self._model
            if usage.prompt_tokens or usage.completion_tokens:  # a stream that was not asked for usage gives zeros
                counts = {genai.INPUT_TOKENS: usage.prompt_tokens, genai.OUTPUT_TOKENS: usage.completion_tokens}
                span.report.attributes.update(counts)
            if isinstance(message, ToolCallRequestEvent):
                span.report.attributes["gen_ai.response.finish_reasons"] = "tool_calls"
        span.end()

    def _child(self, name: str) -> OwnSpan:
        return OwnSpan(name, parent=self.span.context)
