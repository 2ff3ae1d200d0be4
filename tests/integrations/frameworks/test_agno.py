import asyncio

import pytest
from agno.agent import Agent
from agno.db.in_memory import InMemoryDb
from agno.models.openai import OpenAIChat
from agno.run.agent import RunOutput
from agno.team import Team
from agno.tools import tool
from openai import AsyncOpenAI
from openinference.instrumentation.agno import AgnoInstrumentor

from otel_loopguard.integrations.agno import add_loopguard, stop_decision
from tests.integrations.frameworks.contract import (
    MODEL,
    TOOLS,
    Asks,
    AsksOffTheEventLoop,
    Converses,
    EndsWell,
    Everything,
    GivesStructure,
    Outcome,
    RetriesBeforeAsking,
    instrumented,
    tracer,
)
from tests.integrations.frameworks.model_server import ANSWER


@pytest.fixture(autouse=True, scope="module")
def _instrumentor():
    with instrumented(AgnoInstrumentor()):
        yield


def make_agent(on_stop=None, output_type=None, client=None, retries=False, **options):
    model = OpenAIChat(id=MODEL, async_client=client, retries=int(retries), delay_between_retries=0)
    agent = Agent(name="helper", model=model, tools=TOOLS, output_schema=output_type, telemetry=False, **options)
    return add_loopguard(agent, on_stop=on_stop)


def outcome_of(output):
    return Outcome(output.content, stop_decision(output), [message.to_dict() for message in output.messages])


class TestRun(Everything, GivesStructure, Asks, Converses, RetriesBeforeAsking):
    calls_before_pause = 6

    def run(self, task, **options):
        return outcome_of(make_agent(**options).run(task))

    def ask(self, task, guidance, **options):
        agent = make_agent("ask", db=InMemoryDb(), **options)
        paused = agent.run(task)
        asked = stop_decision(paused)
        for each in paused.active_requirements:
            each.reject(guidance) if guidance else each.confirm()
        return asked, outcome_of(agent.continue_run(paused, requirements=paused.requirements))

    def converse(self, tasks, on_stop):
        agent = make_agent(on_stop, db=InMemoryDb(), add_history_to_context=True)
        for task in tasks:
            agent.run(task)


class TestStreamed(EndsWell):
    def run(self, task, **options):
        events = make_agent(**options).run(task, stream=True, yield_run_output=True)
        return outcome_of([event for event in events if isinstance(event, RunOutput)][-1])


class TestArun(Everything, AsksOffTheEventLoop, RetriesBeforeAsking):
    calls_before_pause = 6

    async def start(self, agent, task):
        return await agent.arun(task)

    def ask(self, task, guidance, **options):
        async def main():
            async with AsyncOpenAI() as client:
                agent = make_agent("ask", client=client, db=InMemoryDb(), **options)
                paused = await self.start(agent, task)
                asked = stop_decision(paused)
                for each in paused.active_requirements:
                    each.reject(guidance) if guidance else each.confirm()
                return asked, outcome_of(await agent.acontinue_run(paused, requirements=paused.requirements))

        return asyncio.run(main())

    def run(self, task, **options):
        async def main():
            async with AsyncOpenAI() as client:
                return await self.start(make_agent(client=client, **options), task)

        return outcome_of(asyncio.run(main()))


class TestArunStreamed(EndsWell, AsksOffTheEventLoop):
    calls_before_pause = 6
    run, ask = TestArun.run, TestArun.ask

    async def start(self, agent, task):
        events = agent.arun(task, stream=True, yield_run_output=True)
        return [event async for event in events if isinstance(event, RunOutput)][-1]


def test_a_copy_of_the_agent_is_guarded_and_a_shared_model_is_not(server):
    model = OpenAIChat(id=MODEL)
    guarded = add_loopguard(add_loopguard(Agent(model=model, tools=TOOLS, telemetry=False))).deep_copy()
    assert stop_decision(guarded.run(server.begin("stuck").task)).reason == "tool_repeat"
    assert stop_decision(Agent(model=model, tools=TOOLS, telemetry=False).run(server.begin("stuck").task)) is None


def test_it_needs_a_model():
    with pytest.raises(ValueError, match="model="):
        add_loopguard(Agent(telemetry=False))


def test_a_tools_own_hooks_still_run(server):
    names = []

    def note(function_name, function_call, arguments):
        names.append(function_name)
        return function_call(**arguments)

    agent = Agent(model=OpenAIChat(id=MODEL), tools=[tool(tool_hooks=[note])(TOOLS[0])], telemetry=False)
    add_loopguard(agent).run(server.begin("stuck").task)
    assert names == ["search"] * 5


def test_a_team_is_stopped(server):
    team = Team(members=[make_agent()], model=OpenAIChat(id=MODEL), tools=TOOLS, telemetry=False)
    with tracer.start_as_current_span("request"):  # the instrumentor leaves a team's span current
        output = add_loopguard(team, on_stop="answer").run(server.begin("stuck").task)
    assert (output.content, stop_decision(output).reason) == ("All done.", "tool_repeat")


@pytest.mark.parametrize("way", [TestRun, TestArun, TestArunStreamed])
def test_a_call_of_no_tool_cannot_wait_for_a_person_so_the_run_ends_with_an_answer(server, way):
    answered, asked = server.begin("invents_a_tool"), server.begin("invents_a_tool")
    reason = way().run(answered.task, on_stop="answer").stop.reason
    outcome = way().run(asked.task, on_stop="ask")
    assert (len(asked.requests), outcome.answer) == (len(answered.requests) + 1, ANSWER)
    assert outcome.stop.reason == reason
