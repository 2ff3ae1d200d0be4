"""Works on an `AssistantAgent`'s tools and context, since AutoGen has no hook before a tool or a model call."""

from collections.abc import AsyncGenerator, Mapping
from typing import Any

from autogen_core import CancellationToken
from autogen_core.model_context import ChatCompletionContext
from autogen_core.models import FunctionExecutionResultMessage, UserMessage
from autogen_core.tools import StaticStreamWorkbench, TextResultContent, ToolResult, ToolSchema, Workbench

from ._tools import acheck_tool
from ._words import with_note


class CheckedWorkbench(StaticStreamWorkbench):
    """Asks the guard before each call. It is of the one kind whose tools' events the agent passes on."""

    def __init__(self, workbench: Workbench) -> None:
        super().__init__([])
        self._workbench = workbench
        self._parameters: dict[str, object] = {}

    async def list_tools(self) -> list[ToolSchema]:
        tools = await self._workbench.list_tools()
        self._parameters = {tool["name"]: tool.get("parameters") for tool in tools}
        return tools

    async def call_tool_stream(
        self,
        name: str,
        arguments: Mapping[str, Any] | None = None,
        cancellation_token: CancellationToken | None = None,
        call_id: str | None = None,
    ) -> AsyncGenerator[Any, None]:
        permit = await acheck_tool(name, arguments, lambda: self._parameters.get(name))
        if permit.refusal:
            yield ToolResult(name=name, result=[TextResultContent(content=permit.refusal)], is_error=True)
            return
        with permit:
            async for event in self._events(name, arguments, cancellation_token, call_id):
                if isinstance(event, ToolResult) and event.is_error:
                    permit.fail(event.to_text())
                yield event

    async def _events(self, *call: Any) -> AsyncGenerator[Any, None]:
        if isinstance(self._workbench, StaticStreamWorkbench):
            async for event in self._workbench.call_tool_stream(*call):
                yield event
        else:
            yield await self._workbench.call_tool(*call)


async def add_note(context: ChatCompletionContext, note: str) -> None:
    """A context has no way to replace a message, but AutoGen's all give out the ones that they hold."""
    last = next(reversed(await context.get_messages()), None)
    if isinstance(last, FunctionExecutionResultMessage) and last.content:
        result = last.content[-1].model_copy(update={"content": with_note(last.content[-1].content, note)})
        last.content = [*last.content[:-1], result]
    elif isinstance(last, UserMessage) and isinstance(last.content, str):
        last.content = with_note(last.content, note)
    else:
        await context.add_message(UserMessage(content=note, source="loopguard"))
