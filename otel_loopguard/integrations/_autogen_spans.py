"""Tells the guard what AutoGen's spans leave out: model calls, and the arguments and results of tools."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from autogen_agentchat import messages
from autogen_agentchat.base import Response
from autogen_agentchat.messages import BaseAgentEvent, BaseChatMessage
from opentelemetry.context import Context

from .._own_span import OwnSpan
from .._sources.spans.dialects import genai
from ._host import attached, contained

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

    def expect_model_call(self) -> None:
        self._model_span, self._thought = OwnSpan("loopguard.model", parent=self.span.context), None

    async def follow(self, stream: AsyncGenerator[AgentItem, None]) -> AsyncGenerator[AgentItem, None]:
        """A model span from the client's instrumentor falls inside ours, and counts once."""
        async with aclosing(stream):
            while True:
                # Only around each move: a context that is attached across a `yield` would leak into the caller.
                with attached((self._model_span or self.span).context):
                    item = await anext(stream, None)
                if item is None:
                    return
                with contained():
                    self._observe(item)
                yield item

    def _observe(self, item: AgentItem) -> None:
        if isinstance(item, messages.ThoughtEvent):
            self._thought = item.content
        elif isinstance(item, messages.ToolCallRequestEvent):
            self._end_model_call(item, self._thought)
            for call in item.content:
                span = OwnSpan("loopguard.tool", parent=self.span.context)
                span.report.attributes |= {"gen_ai.tool.name": call.name, "gen_ai.tool.call.arguments": call.arguments}
                self._tool_spans.append(span)
        elif isinstance(item, messages.ToolCallExecutionEvent):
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
            self.has_called, span.report.thought, told = True, thought, span.report.attributes
            told.update({genai.OPERATION: "chat", genai.MODEL: self._model})
            if usage.prompt_tokens or usage.completion_tokens:  # a stream that was not asked for usage gives zeros
                told.update({genai.INPUT_TOKENS: usage.prompt_tokens, genai.OUTPUT_TOKENS: usage.completion_tokens})
            if isinstance(message, messages.ToolCallRequestEvent):
                told["gen_ai.response.finish_reasons"] = "tool_calls"
        span.end()
