import asyncio

import pytest
from pydantic_ai import Agent, DeferredToolRequests, ModelMessagesTypeAdapter, ModelRetry, Tool, ToolDenied
from pydantic_ai.exceptions import RunCancelled
from pydantic_ai.models.fallback import FallbackModel

from otel_loopguard.integrations.pydantic_ai import LoopGuardCapability, stop_decision
from tests.integrations.frameworks.contract import (
    MODEL,
    TOOLS,
    Asks,
    Converses,
    Everything,
    FirstHand,
    GivesStructure,
    Outcome,
    RetriesBeforeAsking,
    Terms,
    refund,
)
from tests.integrations.frameworks.model_server import ANSWER


def retried(order: str, currency: str = "EUR") -> str:
    try:
        return refund(order)
    except OSError as error:
        raise ModelRetry(str(error)) from error


@pytest.fixture(autouse=True)
def _instrumentation():
    Agent.instrument_all()
    yield
    Agent.instrument_all(False)


def make_agent(on_stop=None, guard=None, retries=False, **options):
    tools, capabilities = (
        [*TOOLS[:2], Tool(retried, name="refund")],
        [LoopGuardCapability(on_stop=on_stop, guard=guard)],
    )
    name = f"openai-chat:{MODEL}"
    return Agent(
        FallbackModel(name, name) if retries else name, name="helper", tools=tools, capabilities=capabilities, **options
    )


class TestRun(FirstHand, Everything, GivesStructure, Asks, Converses, RetriesBeforeAsking):
    calls_before_pause = 6
    raises = RunCancelled

    async def run_async(self, agent, task, **options):
        result = await agent.run(task, **options)
        return Outcome(result.output, stop_decision(result), result.all_messages())

    def run(self, task, **options):
        return self.run_together([task], **options)[0]

    def run_together(self, tasks, **options):
        async def together():
            async with make_agent(**options) as agent:
                return await asyncio.gather(*(self.run_async(agent, task) for task in tasks))

        return asyncio.run(together())

    def ask(self, task, guidance, **options):
        async def pause_and_reply():
            async with make_agent("ask", output_type=[str, DeferredToolRequests], **options) as agent:
                paused = await agent.run(task)
                replies = {
                    call.tool_call_id: ToolDenied(guidance) if guidance else True for call in paused.output.approvals
                }
                results = paused.output.build_results(approvals=replies)
                outcome = await self.run_async(
                    agent, None, message_history=paused.all_messages(), deferred_tool_results=results
                )
                return stop_decision(paused), outcome

        return asyncio.run(pause_and_reply())

    def converse(self, tasks, on_stop):
        async def turns():
            history = []
            async with make_agent(on_stop) as agent:
                for task in tasks:
                    outcome = await self.run_async(agent, task, message_history=history)
                    stored = ModelMessagesTypeAdapter.dump_json(outcome.history)
                    history = ModelMessagesTypeAdapter.validate_json(stored)

        asyncio.run(turns())


class TestRunStream(TestRun):
    @pytest.fixture(autouse=True)
    def _instrumentation(self):
        """None."""

    async def run_async(self, agent, task, **options):
        async with agent.run_stream(task, **options) as result:
            output = await result.get_output()
        return Outcome(output, stop_decision(result), result.all_messages())


def test_a_structured_output_is_not_made_up(server):
    talk = server.begin("stuck")
    with pytest.raises(RunCancelled, match="tool_repeat") as raised:
        make_agent(output_type=Terms).run_sync(talk.task)
    assert stop_decision(raised.value).reason == "tool_repeat"
    assert len(talk.requests) == 5
    history = raised.value.all_messages()
    after = make_agent(output_type=Terms).run_sync(server.begin("polls").task, message_history=history)
    assert after.output == Terms(days=30)


def test_a_validator_that_refuses_the_closing_message_does_not_keep_the_run_going(server):
    agent = make_agent()

    @agent.output_validator
    def refuse(output: str) -> str:
        raise ModelRetry("Cite a source.")

    with pytest.raises(RunCancelled, match="tool_repeat") as raised:
        agent.run_sync(server.begin("stuck").task)
    assert stop_decision(raised.value).reason == "tool_repeat"


def test_a_stopped_history_can_be_stored_and_continued(server):
    stored = make_agent().run_sync(server.begin("stuck").task).all_messages_json()
    history = ModelMessagesTypeAdapter.validate_json(stored)
    result = make_agent().run_sync(server.begin("polls").task, message_history=history)
    assert (result.output, stop_decision(result)) == (ANSWER, None)
