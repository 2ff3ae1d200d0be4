"""LlamaIndex: `LoopGuardAgent(tools=tools, llm=llm, on_stop="answer")` in place of a `FunctionAgent`."""

import copy
import secrets
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, cast

from llama_index.core.agent.workflow import AgentInput, AgentOutput, AgentStream, AgentWorkflow, FunctionAgent, ToolCall
from llama_index.core.llms import ChatMessage, TextBlock
from llama_index.core.tools import AsyncBaseTool, ToolOutput
from llama_index.core.workflow import Context, HumanResponseEvent, InputRequiredEvent, StopEvent, step
from llama_index_instrumentation import get_dispatcher
from llama_index_instrumentation.span import active_span_id
from pydantic import Field

from .._core.decision import Decision
from ._hook import Hook
from ._host import contained, mark_as_agent, off_the_event_loop
from ._tool_choice import WithToolChoice, no_tool
from ._tools import acheck_tool, tell_turn, turn_of
from ._verdict import METADATA_KEY, Verdict, stop_in
from ._words import OnStop, check_on_stop, with_note

__all__ = ["LoopGuardAgent", "LoopGuardWorkflow", "stop_decision"]

_CURE = "Call LlamaIndexInstrumentor().instrument(), from openinference.instrumentation.llama_index."
_CONVERSATION = "loopguard_conversation"
_IS_CLOSING = "loopguard_is_closing"
_CHAT_METHODS = ("achat_with_tools", "astream_chat_with_tools")

_Next = StopEvent | AgentInput | ToolCall | None


class LoopGuardAgent(FunctionAgent):
    """A `FunctionAgent` that asks the guard before each model call and each tool call.

    Args:
        on_stop: "answer", "ask", "raise", or a function from the decision to the text that ends the run.
    """

    on_stop: Any = Field(default=None, exclude=True)

    def __init__(self, *args: Any, on_stop: OnStop = None, **kwargs: Any) -> None:
        check_on_stop(on_stop, can_pause=True)
        super().__init__(*args, on_stop=on_stop, **kwargs)

    async def take_step(
        self, ctx: Any, llm_input: list[ChatMessage], tools: Sequence[AsyncBaseTool], memory: Any
    ) -> AgentOutput:
        _claim_run()
        history: list[ChatMessage] = list(await ctx.store.get(self.scratchpad_key, default=[]))
        if (conversation := await ctx.store.get(_CONVERSATION, default=None)) is None:
            await ctx.store.set(_CONVERSATION, conversation := secrets.token_hex(12))
        talk = (each for each in llm_input if "tool_calls" not in each.additional_kwargs)
        tell_turn(lambda: turn_of(conversation, ((each.role, each.content) for each in talk)))
        verdict = await self._verdict(ctx, history)
        if verdict.note:
            history = _noted(history, verdict.note)
            await ctx.store.set(self.scratchpad_key, list(history))
        if verdict.ending is None:
            return await super().take_step(ctx, llm_input, tools, memory)
        output = None
        if verdict.ending == "answer":
            with verdict.model_call():
                agent = copy.copy(self)
                vars(agent)["llm"] = WithToolChoice(self.llm, _CHAT_METHODS, no_tool(self.llm.class_name()))
                output = await FunctionAgent.take_step(agent, ctx, llm_input, tools, memory)
        if output is None or output.tool_calls or not str(output).strip():
            output = await self._close(ctx, history, verdict.closing)
        output[METADATA_KEY] = verdict.metadata[METADATA_KEY]
        return output

    @step
    async def parse_agent_output(self, ctx: Context, ev: AgentOutput) -> _Next:
        return cast("_Next", await FunctionAgent.parse_agent_output(_parser_for(self, ev), ctx, ev))

    async def _verdict(self, ctx: Context, history: list[ChatMessage]) -> Verdict:
        hook = Hook(self.on_stop, _CURE, pauses_before="model")
        # After the reply the step starts again, perhaps from a stored context, as a loop that knows of no stop.
        question = await ctx.store.get(METADATA_KEY, default=None)
        if question is None:
            verdict = await off_the_event_loop(hook.before_model, has_called=bool(history))
            if verdict.ending != "ask":
                return verdict
            await ctx.store.set(METADATA_KEY, question := verdict.question)
        asking = InputRequiredEvent(**{"prefix": question["question"], **question})
        reply = await ctx.wait_for_event(HumanResponseEvent, asking, f"loopguard-{len(history)}", timeout=None)
        verdict = await off_the_event_loop(hook.after_reply, question, reply.get("response"))
        await ctx.store.set(METADATA_KEY, None)
        return verdict

    async def _close(self, ctx: Context, history: list[ChatMessage], text: str) -> AgentOutput:
        message = ChatMessage(role="assistant", content=text)
        await ctx.store.set(self.scratchpad_key, [*history, message])
        if self.streaming:
            ctx.write_event_to_stream(AgentStream(delta=text, response=text, current_agent_name=self.name))
        output = AgentOutput(response=message, current_agent_name=self.name)
        output[_IS_CLOSING] = True
        return output

    async def _call_tool(self, ctx: Context, tool: AsyncBaseTool, tool_input: dict[str, Any]) -> ToolOutput:
        return await _checked(tool, tool_input, partial(super()._call_tool, ctx, tool, tool_input))


class LoopGuardWorkflow(AgentWorkflow):
    """An `AgentWorkflow` for `LoopGuardAgent`s. It runs their tools, so it is the one to ask before each."""

    @step
    async def parse_agent_output(self, ctx: Context, ev: AgentOutput) -> _Next:
        return cast("_Next", await AgentWorkflow.parse_agent_output(_parser_for(self, ev), ctx, ev))

    async def _call_tool(self, ctx: Context, tool: AsyncBaseTool, tool_input: dict[str, Any]) -> ToolOutput:
        return await _checked(tool, tool_input, partial(super()._call_tool, ctx, tool, tool_input))


def stop_decision(output: AgentOutput | InputRequiredEvent) -> Decision | None:
    """The decision that ended or paused this run. None if the run ended by itself."""
    return stop_in({METADATA_KEY: output.get(METADATA_KEY)})


def _parser_for(workflow: Any, output: AgentOutput) -> Any:
    """A structured output takes a model call of its own, which must not follow a closing message."""
    if not output.get(_IS_CLOSING):
        return workflow
    workflow = copy.copy(workflow)
    workflow.output_cls = None
    return workflow


def _claim_run() -> None:
    """OpenInference gives a run no agent span. The run's span is the parent of the step's."""
    with contained():
        for handler in get_dispatcher().span_handlers:
            current = handler.open_spans.get(active_span_id.get() or "")
            run = handler.open_spans.get(current.parent_id or "") if current else None
            if span := getattr(run, "_otel_span", None):
                mark_as_agent(span)


async def _checked(
    tool: AsyncBaseTool, arguments: dict[str, Any], run: Callable[[], Awaitable[ToolOutput]]
) -> ToolOutput:
    name = tool.metadata.get_name()
    permit = await acheck_tool(name, arguments, lambda: tool.metadata.fn_schema)
    if permit.refusal:
        return ToolOutput(content=permit.refusal, tool_name=name, raw_input=arguments, raw_output=None, is_error=True)
    with permit:
        output = await run()
    if output.is_error:
        permit.fail(output.exception or output.content)
    return output


def _noted(messages: list[ChatMessage], note: str) -> list[ChatMessage]:
    *earlier, last = messages
    if last.role == "assistant":
        return [*messages, ChatMessage(role="user", content=note)]
    blocks = list(last.blocks)
    text = block.text if blocks and isinstance(block := blocks[-1], TextBlock) and blocks.pop() else ""
    return [*earlier, last.model_copy(update={"blocks": [*blocks, TextBlock(text=with_note(text, note))]})]
