"""AutoGen: `LoopGuardAgent(AssistantAgent(...))` and, for a team, `LoopGuardTermination(*agents)`."""

from __future__ import annotations

import copy
import json
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from typing import Any

from autogen_agentchat.agents import AssistantAgent, BaseChatAgent
from autogen_agentchat.base import Response, TaskResult, TerminatedException, TerminationCondition
from autogen_agentchat.messages import (
    BaseAgentEvent,
    BaseChatMessage,
    HandoffMessage,
    ModelClientStreamingChunkEvent,
    StopMessage,
    TextMessage,
    ToolCallExecutionEvent,
    ToolCallRequestEvent,
)
from autogen_core import CancellationToken
from autogen_core.model_context import UnboundedChatCompletionContext
from autogen_core.models import AssistantMessage
from opentelemetry.trace import get_current_span

from .._core.decision import ADVICE_PREFIX, Decision
from .._own_span import OwnSpan
from .._processor import newest_processor
from ._autogen_parts import CheckedWorkbench, add_note
from ._autogen_spans import AgentItem, AgentRun
from ._hook import Hook, OnStop, current_stop
from ._host import attached, contained, may_fail, warn
from ._tool_choice import WithToolChoice
from ._verdict import METADATA_KEY, Ending, Verdict, stop_in

__all__ = ["LoopGuardAgent", "LoopGuardTermination", "stop_decision"]

_NO_TERMINATION = (
    "A LoopGuardAgent is in a team that has no LoopGuardTermination for it, so each of its turns is judged alone and "
    "the team is never stopped. Pass termination_condition=LoopGuardTermination(agent) | your_condition."
)


class LoopGuardAgent(BaseChatAgent):
    """Asks the guard before each model call and each tool call.

    Args:
        agent: Use the wrapper in its place. Like the agent, it serves one run at a time.
        model: The model's name, for prices. AutoGen does not report it.
        on_stop: "answer", "raise", or a function from the decision to the text that ends the turn.
    """

    def __init__(self, agent: AssistantAgent, *, model: str | None = None, on_stop: OnStop = None) -> None:
        if not isinstance(agent, AssistantAgent):
            raise TypeError(f"LoopGuardAgent wraps an AssistantAgent, not {agent!r}")
        super().__init__(agent.name, agent.description)
        self._agent, self._model = agent, model
        self._hook = Hook(on_stop, cure="")  # it makes its own spans
        self._team: LoopGuardTermination | None = None

    @property
    def produced_message_types(self) -> Sequence[type[BaseChatMessage]]:
        return list(dict.fromkeys([*self._agent.produced_message_types, TextMessage]))

    async def on_messages(self, messages: Sequence[BaseChatMessage], cancellation_token: CancellationToken) -> Response:
        stream = self.on_messages_stream(messages, cancellation_token)
        return [item async for item in stream if isinstance(item, Response)][-1]

    async def on_messages_stream(
        self, messages: Sequence[BaseChatMessage], cancellation_token: CancellationToken
    ) -> AsyncGenerator[AgentItem, None]:
        run, team = self._begin_turn()
        stream = (
            self._guard(run, messages, cancellation_token)
            if run
            else self._agent.on_messages_stream(messages, cancellation_token)
        )
        response: Response | None = None
        try:
            async with aclosing(stream) as items:
                async for item in items:
                    if isinstance(item, Response):
                        response = item
                    else:
                        yield item
        except BaseException as error:
            _end_turn(run, team, error)
            raise
        _end_turn(run, team, None)
        if response is not None:
            yield response

    async def on_reset(self, cancellation_token: CancellationToken) -> None:
        await self._agent.on_reset(cancellation_token)

    async def on_pause(self, cancellation_token: CancellationToken) -> None:
        await self._agent.on_pause(cancellation_token)

    async def on_resume(self, cancellation_token: CancellationToken) -> None:
        await self._agent.on_resume(cancellation_token)

    async def save_state(self) -> Mapping[str, Any]:
        return await self._agent.save_state()

    async def load_state(self, state: Mapping[str, Any]) -> None:
        await self._agent.load_state(state)

    async def close(self) -> None:
        await self._agent.close()

    def _begin_turn(self) -> tuple[AgentRun | None, LoopGuardTermination | None]:
        with contained():
            if newest_processor() is None:
                current_stop()  # which says so
                return None, None
            # A team gives the span of each turn an agent id, and `run()` does not.
            attributes = getattr(get_current_span(), "attributes", None)
            is_in_team = None if attributes is None else "gen_ai.agent.id" in attributes
            if self._team is not None and is_in_team is not False:
                return self._team._run_of(self), self._team
            if is_in_team:
                warn(_NO_TERMINATION)
            return AgentRun(self.name, self._model, None), None
        return None, None

    async def _guard(
        self, run: AgentRun, messages: Sequence[BaseChatMessage], token: CancellationToken
    ) -> AsyncGenerator[AgentItem, None]:
        # A copy for this turn, so that the application's agent keeps its own tools.
        agent = copy.copy(self._agent)
        agent._workbench = [CheckedWorkbench(each) for each in agent._workbench]
        events: list[BaseAgentEvent | BaseChatMessage] = []
        await self._remember(messages)
        verdict = await self._consult(run)
        if not verdict.ending:
            async with aclosing(_observed(run, agent.on_messages_stream([], token))) as items:
                async for item in items:
                    yield item
                    if isinstance(item, Response):
                        return
                    if not isinstance(item, ModelClientStreamingChunkEvent):
                        events.append(item)
                    if isinstance(item, ToolCallExecutionEvent) and (verdict := await self._consult(run)).ending:
                        break
        async with aclosing(self._end(run, agent, verdict, token)) as items:
            async for item in items:
                yield Response(chat_message=item, inner_messages=events) if isinstance(item, BaseChatMessage) else item

    async def _end(
        self, run: AgentRun, agent: AssistantAgent, verdict: Verdict, token: CancellationToken
    ) -> AsyncGenerator[AgentItem, None]:
        """The chunks of the last message, if it is streamed, and then the message."""
        metadata = {METADATA_KEY: json.dumps(verdict.metadata[METADATA_KEY], default=str)}
        if verdict.ending is Ending.ANSWER:
            # What the model says is kept only if it is an answer.
            agent._model_context = UnboundedChatCompletionContext(await agent.model_context.get_messages())
            client: Any = WithToolChoice(agent._model_client, ("create", "create_stream"), "none")
            agent._model_client, agent._memory = client, None
            with may_fail():
                async with aclosing(_observed(run, agent.on_messages_stream([], token))) as items:
                    async for item in items:
                        if isinstance(item, Response) and item.chat_message.to_text().strip():
                            await self._agent.model_context.add_message((await agent.model_context.get_messages())[-1])
                            yield item.chat_message.model_copy(update={"metadata": metadata})
                            return
                        if isinstance(item, Response | ToolCallRequestEvent):
                            break
                        yield item
        await self._agent.model_context.add_message(AssistantMessage(content=verdict.closing, source=self.name))
        yield TextMessage(content=verdict.closing, source=self.name, metadata=metadata)

    async def _consult(self, run: AgentRun) -> Verdict:
        with attached(run.span.context):
            verdict = self._hook.before_model(has_called=run.has_called, expects_spans=False)
        with contained():
            if verdict.note:
                await add_note(self._agent.model_context, verdict.note)
            if verdict.ending is not Ending.CLOSE:
                run.expect_model_call()
        return verdict

    async def _remember(self, messages: Sequence[BaseChatMessage]) -> None:
        """In the agent's place, since a note may have to follow them, or the turn may not be taken."""
        for message in messages:
            for each in (*(message.context if isinstance(message, HandoffMessage) else ()), message.to_model_message()):
                await self._agent.model_context.add_message(each)


class LoopGuardTermination(TerminationCondition):
    """Makes one loop of all the turns that each of these agents takes in a team's run, and ends the run on a stop."""

    def __init__(self, *agents: LoopGuardAgent) -> None:
        if not agents or not all(isinstance(agent, LoopGuardAgent) for agent in agents):
            raise TypeError("LoopGuardTermination takes the team's LoopGuardAgents: LoopGuardTermination(agent, ...)")
        self._agents = agents
        self._terminated = False
        self._span: OwnSpan | None = None
        self._runs: dict[str, AgentRun] = {}
        self._claim_agents()

    @property
    def terminated(self) -> bool:
        return self._terminated

    async def __call__(self, messages: Sequence[BaseAgentEvent | BaseChatMessage]) -> StopMessage | None:
        if self._terminated:
            raise TerminatedException("Termination condition has already been reached")
        # An earlier run's closing message can come back as part of a task.
        closing = next((each for each in messages if each.source in self._runs and METADATA_KEY in each.metadata), None)
        if closing is None:
            self._claim_agents()
            return None
        self._terminated = True
        stop = _stop_of(closing)
        return StopMessage(content=ADVICE_PREFIX + stop._stop_text() if stop else closing.to_text(), source="loopguard")

    async def reset(self) -> None:
        """The team calls this whenever a run ends."""
        self._terminated = False
        with contained():
            self._end(None)

    def _claim_agents(self) -> None:
        """An agent can be in several teams, one run at a time. A team shows its task to the condition first."""
        for agent in self._agents:
            agent._team = self

    def _run_of(self, agent: LoopGuardAgent) -> AgentRun:
        # Without an outer span, AutoGen puts each turn in a trace of its own.
        self._span = self._span or OwnSpan("loopguard.team")
        if agent.name not in self._runs:
            self._runs[agent.name] = AgentRun(agent.name, agent._model, self._span.context)
        return self._runs[agent.name]

    def _end(self, error: BaseException | None) -> None:
        span, runs, self._span, self._runs = self._span, self._runs, None, {}
        for run in runs.values():
            run.end(error)
        if span is not None:
            span.end(error)


def stop_decision(result: TaskResult | Response) -> Decision | None:
    """The decision that ended this run. None if the run ended by itself."""
    messages = result.messages[-1:] if isinstance(result, TaskResult) else [result.chat_message]
    return _stop_of(messages[0]) if messages else None


def _stop_of(message: BaseAgentEvent | BaseChatMessage) -> Decision | None:
    stored = message.metadata.get(METADATA_KEY)
    return None if stored is None else stop_in({METADATA_KEY: json.loads(stored)})


async def _observed(run: AgentRun, stream: AsyncGenerator[AgentItem, None]) -> AsyncGenerator[AgentItem, None]:
    async with aclosing(stream):
        while True:
            # Only around each move: a context that is attached across a `yield` would leak into the caller.
            with attached(run.context):
                item = await anext(stream, None)
            if item is None:
                return
            with contained():
                run.observe(item)
            yield item


def _end_turn(run: AgentRun | None, team: LoopGuardTermination | None, error: BaseException | None) -> None:
    with contained():
        if team is not None and error is not None:
            team._end(error)
        elif team is None and run is not None:
            run.end(error)
