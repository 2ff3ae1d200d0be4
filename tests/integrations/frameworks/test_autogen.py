import asyncio

import pytest
from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.conditions import MaxMessageTermination, TextMentionTermination
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_core.tools import FunctionTool
from autogen_ext.models.openai import OpenAIChatCompletionClient
from openinference.instrumentation.openai import OpenAIInstrumentor

from otel_loopguard import Budget, Policy, Price
from otel_loopguard.integrations.autogen import LoopGuardAgent, LoopGuardTermination, stop_decision
from tests.integrations.frameworks.contract import (
    MODEL,
    TOOLS,
    Converses,
    Everything,
    GivesStructure,
    Obeys,
    Outcome,
    instrumented,
    tracer,
)
from tests.integrations.frameworks.model_server import ANSWER

pytestmark = pytest.mark.filterwarnings("ignore:Resolved model mismatch")


def make_agent(client, name="helper", on_stop=None, output_type=None, **options):
    offered = TOOLS[:2] if output_type else TOOLS  # a strict tool may have no defaults
    tools = [FunctionTool(each, each.__doc__, strict=bool(output_type)) for each in offered]
    agent = AssistantAgent(name, client, tools=tools, output_content_type=output_type, **options)
    return LoopGuardAgent(agent, model=MODEL, on_stop=on_stop)


def make_team(*agents, **options):
    condition = LoopGuardTermination(*agents) | TextMentionTermination(ANSWER)
    return RoundRobinGroupChat(list(agents), termination_condition=condition, **options)


def with_client(work, **options):
    async def main():
        client = OpenAIChatCompletionClient(model=MODEL, **options)
        try:
            return await work(client)
        finally:
            await client.close()

    return asyncio.run(main())


async def outcome_of(runner, task):
    result = await runner.run(task=task)
    return Outcome(result.messages[-1].content, stop_decision(result), await runner.save_state())


class Runs:
    def make(self, client, **options):
        return make_agent(client, max_tool_iterations=20, **options)

    def run(self, task, **options):
        return self.run_together([task], **options)[0]

    def run_together(self, tasks, **options):
        return with_client(
            lambda client: asyncio.gather(*(outcome_of(self.make(client, **options), task) for task in tasks))
        )


class TestAgent(Runs, Everything, GivesStructure, Converses):
    def converse(self, tasks, on_stop):
        async def turns(client):
            state = None
            for task in tasks:
                agent = self.make(client, on_stop=on_stop)
                if state:
                    await agent.load_state(state)
                state = (await outcome_of(agent, task)).history

        with_client(turns)


class TestTeam(Runs, Everything):
    def make(self, client, **options):
        return make_team(make_agent(client, **options))

    def test_a_stop_can_raise(self, server):
        with pytest.raises(RuntimeError, match=r"^LoopStopped: Stopped \(tool_repeat\)"):
            self.run(server.begin("stuck").task, on_stop="raise")


class TestWithTheClientInstrumentedToo(Runs, Obeys):
    @pytest.fixture(autouse=True)
    def _client_spans(self):
        with instrumented(OpenAIInstrumentor()):
            yield


def test_a_streaming_agent_is_counted_and_stopped(server):
    talk = server.begin("stuck")
    outcome = with_client(
        lambda client: outcome_of(make_agent(client, max_tool_iterations=20, model_client_stream=True), talk.task),
        stream_options={"include_usage": True},
    )
    Obeys().assert_advised_then_stopped(talk, outcome)


def test_a_final_answer_is_streamed_and_kept(server):
    async def work(client):
        agent = make_agent(client, on_stop="answer", max_tool_iterations=20, model_client_stream=True)
        items = [item async for item in agent.run_stream(task=server.begin("stuck").task)]
        return items, await agent.save_state()

    [*_, chunk, message, _], state = with_client(work, stream_options={"include_usage": True})
    assert (chunk.type, chunk.content, message.content) == ("ModelClientStreamingChunkEvent", ANSWER, ANSWER)
    assert state["llm_context"]["messages"][-1]["content"] == ANSWER


def test_content_stays_off_the_spans(server, telemetry):
    Runs().run(server.begin("stuck").task)
    exported = "".join(span.to_json() for span in telemetry.spans)
    assert "No results found" not in exported
    assert "refund policy" not in exported


def test_an_outer_loop_counts_each_call_once(server, telemetry):
    talk = server.begin("polls")
    with tracer.start_as_current_span("request", attributes={"loopguard.name": "support"}):
        TestTeam().run(talk.task)
        totals = telemetry.guard.decision().totals
    assert (totals.steps, totals.tool_calls, totals.input_tokens) == (6, 6, talk.input_tokens)


def test_a_team_shares_one_budget_and_can_run_again(server, telemetry):
    telemetry.use(Policy(budget=Budget(max_cost_usd=0.8), prices={MODEL: Price(input=1000, output=1000)}))
    first, second = server.begin("long"), server.begin("long")

    async def twice(client):
        team = make_team(make_agent(client, "writer"), make_agent(client, "critic"))
        return [await team.run(task=talk.task) for talk in (first, second)]

    for talk, result in zip((first, second), with_client(twice), strict=True):
        assert (stop_decision(result).reason, len(talk.requests)) == ("max_cost_usd", 3)
        assert "max_cost_usd" in result.stop_reason


def test_an_agent_can_be_in_two_teams(server):
    async def each_in_turn(client):
        agent = make_agent(client)
        teams = [make_team(agent, max_turns=8), make_team(agent, max_turns=8)]
        return [await team.run(task=server.begin("stuck").task) for team in teams]

    assert all("tool_repeat" in result.stop_reason for result in with_client(each_in_turn))


def test_a_failed_run_ends_its_spans_and_raises_the_error(server, telemetry):
    with pytest.raises(RuntimeError, match="the script has no such task"):
        with_client(lambda client: make_team(make_agent(client)).run(task="[stuck:0]"))
    ours = {span.name: span.status.is_ok for span in telemetry.spans if span.name.startswith("loopguard")}
    assert ours == {"loopguard.model": False, "loopguard.agent helper": False, "loopguard.team": False}


def test_it_says_when_the_team_lacks_the_termination(server, notices):
    def work(client):
        team = RoundRobinGroupChat([make_agent(client)], termination_condition=MaxMessageTermination(3))
        return team.run(task=server.begin("stuck").task)

    with_client(work)
    [notice] = notices()
    assert "LoopGuardTermination" in notice


def test_it_refuses_what_it_cannot_guard():
    with pytest.raises(TypeError, match="AssistantAgent"):
        LoopGuardAgent("helper")
    with pytest.raises(TypeError, match="LoopGuardAgents"):
        LoopGuardTermination()
