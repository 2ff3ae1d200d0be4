"""AutoGen: `LoopGuardAgent(AssistantAgent(...))` and, for a team, `LoopGuardTermination(*agents)`."""

from __future__ import annotations

import copy
import json
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from typing import Any

from autogen_agentchat import messages as chat
from autogen_agentchat.agents import AssistantAgent, BaseChatAgent
from autogen_agentchat.base import Response, TaskResult, TerminatedException, TerminationCondition
from autogen_agentchat.messages import BaseAgentEvent, BaseChatMessage, TextMessage
from autogen_core import CancellationToken
from autogen_core.model_context import UnboundedChatCompletionContext
from autogen_core.models import AssistantMessage
from opentelemetry.trace import get_current_span

from .._core.decision import ADVICE_PREFIX, Decision
from .._own_span import OwnSpan
from ._autogen_parts import CheckedWorkbench, add_note
from ._autogen_spans import AgentItem, AgentRun
from ._hook import Hook, current_stop
from ._host import attached, contained, current_processor, off_the_event_loop, warn
from ._tool_choice import WithToolChoice
from ._verdict import METADATA_KEY, Verdict, stop_in
from ._words import OnStop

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
        self._agent, self._model, self._hook = agent, model, Hook(on_stop)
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
        if current_processor() is None:
            current_stop()  # which says so
            async for item in self._agent.on_messages_stream(messages, cancellation_token):
                yield item
            return
        team = self._team_of_turn()
        run = team._run_of(self) if team else AgentRun(self.name, self._model, None)
        try:
            async with aclosing(self._take_turn(run, messages, cancellation_token)) as items:
                async for item in items:
                    if not isinstance(item, Response):
                        yield item
        except BaseException as error:
            with contained():
                (team._end if team else run.end)(error)
            raise
        if team is None:
            with contained():
                run.end()
        yield item  # the response, after which the caller need not come back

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

    def _team_of_turn(self) -> LoopGuardTermination | None:
        """A team gives the span of each turn an agent id, and `run()` does not."""
        attributes = getattr(get_current_span(), "attributes", None)
        if attributes is not None and "gen_ai.agent.id" not in attributes:
            return None
        if attributes is not None and self._team is None:
            warn(_NO_TERMINATION)
        return self._team

    async def _take_turn(
        self, run: AgentRun, messages: Sequence[BaseChatMessage], token: CancellationToken
    ) -> AsyncGenerator[AgentItem, None]:
        # A copy for this turn, so that the application's agent keeps its own tools.
        agent = copy.copy(self._agent)
        agent._workbench = [CheckedWorkbench(each) for each in agent._workbench]
        events: list[BaseAgentEvent | BaseChatMessage] = []
        for message in messages:  # in the agent's place, since a note may follow them, or the turn may not be taken
            handed_over = message.context if isinstance(message, chat.HandoffMessage) else ()
            for each in (*handed_over, message.to_model_message()):
                await agent.model_context.add_message(each)
        verdict = await self._consult(run)
        if not verdict.ending:
            async with aclosing(run.follow(agent.on_messages_stream([], token))) as items:
                async for item in items:
                    yield item
                    if isinstance(item, Response):
                        return
                    if not isinstance(item, chat.ModelClientStreamingChunkEvent):
                        events.append(item)
                    if isinstance(item, chat.ToolCallExecutionEvent) and (verdict := await self._consult(run)).ending:
                        break
        async with aclosing(self._end(run, agent, verdict, token)) as items:
            async for item in items:
                yield Response(chat_message=item, inner_messages=events) if isinstance(item, BaseChatMessage) else item

    async def _end(
        self, run: AgentRun, agent: AssistantAgent, verdict: Verdict, token: CancellationToken
    ) -> AsyncGenerator[AgentItem, None]:
        """The chunks of the last message, if it is streamed, and then the message."""
        metadata = {METADATA_KEY: json.dumps(verdict.metadata[METADATA_KEY], default=str)}
        if verdict.ending == "answer":
            # What the model says is kept only if it is an answer.
            agent._model_context = UnboundedChatCompletionContext(await agent.model_context.get_messages())
            client: Any = WithToolChoice(agent._model_client, ("create", "create_stream"), "none")
            agent._model_client, agent._memory = client, None
            with verdict.model_call():
                async with aclosing(run.follow(agent.on_messages_stream([], token))) as items:
                    async for item in items:
                        if isinstance(item, Response) and item.chat_message.to_text().strip():
                            await self._agent.model_context.add_message((await agent.model_context.get_messages())[-1])
                            yield item.chat_message.model_copy(update={"metadata": metadata})
                            return
                        if isinstance(item, Response | chat.ToolCallRequestEvent):
                            break
                        yield item
        await self._agent.model_context.add_message(AssistantMessage(content=verdict.closing, source=self.name))
        yield TextMessage(content=verdict.closing, source=self.name, metadata=metadata)

    async def _consult(self, run: AgentRun) -> Verdict:
        with attached(run.span.context):
            verdict = await off_the_event_loop(self._hook.before_model, has_called=run.has_called, expects_spans=False)
        with contained():
            if verdict.note:
                await add_note(self._agent.model_context, verdict.note)
            if verdict.ending != "close":
                run.expect_model_call()
        return verdict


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

    async def __call__(self, messages: Sequence[BaseAgentEvent | BaseChatMessage]) -> chat.StopMessage | None:
        if self._terminated:
            raise TerminatedException("Termination condition has already been reached")
        # An earlier run's closing message can come back as part of a task.
        closing = next((each for each in messages if each.source in self._runs and METADATA_KEY in each.metadata), None)
        if closing is None:
            self._claim_agents()
            return None
        self._terminated = True
        stop = _stop_of(closing)
        text = ADVICE_PREFIX + stop._stop_text() if stop else closing.to_text()
        return chat.StopMessage(content=text, source="loopguard")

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
