import pytest
from openinference.instrumentation.smolagents import SmolagentsInstrumentor
from smolagents import CodeAgent, OpenAIModel, ToolCallingAgent, tool

from otel_loopguard.integrations.smolagents import LoopGuardCallback, add_loopguard, stop_decision
from tests.integrations.frameworks.contract import (
    MODEL,
    TOOLS,
    Converses,
    Everything,
    Hook,
    Outcome,
    assert_counts_past_the_attribute_limit,
    assert_says_how_to_instrument,
    instrumented,
)
from tests.integrations.frameworks.model_server import ANSWER


@pytest.fixture
def openinference():
    with instrumented(SmolagentsInstrumentor()):
        yield


def make_agent(kind=ToolCallingAgent, **options):
    return kind([tool(each) for each in TOOLS], OpenAIModel(MODEL), verbosity_level=-1, **options)


def with_callback(**options):
    return make_agent(step_callbacks=[LoopGuardCallback()], **options)


def run(task, agent=None, **options):
    agent = agent or with_callback()
    return Outcome(agent.run(task, **options), stop_decision(agent), agent.write_memory_to_messages())


@pytest.mark.usefixtures("openinference")
class TestCallback(Hook):
    calls_before_first_check = 1
    run = staticmethod(run)


@pytest.mark.usefixtures("openinference")
class TestToolCallingAgent(Everything, Converses):
    kind = ToolCallingAgent

    def run(self, task, **options):
        return run(task, add_loopguard(make_agent(self.kind), **options))

    def converse(self, tasks, on_stop):
        agent = add_loopguard(make_agent(self.kind), on_stop=on_stop)
        for task in tasks:
            run(task, agent, reset=False)


class TestCodeAgent(TestToolCallingAgent):
    kind = CodeAgent


def test_it_cannot_ask():
    with pytest.raises(ValueError, match="cannot pause"):
        add_loopguard(make_agent(), on_stop="ask")


@pytest.mark.parametrize("max_steps", [6, 50])
def test_it_stops_a_run_that_has_a_step_limit_of_its_own(server, openinference, max_steps):
    talk = server.begin("stuck")
    assert run(talk.task, max_steps=max_steps).stop.reason == "tool_repeat"
    assert len(talk.requests) == 5


@pytest.mark.parametrize("max_steps", [5, 20])
def test_a_stopped_agent_can_run_again(server, openinference, max_steps):
    agent = with_callback()
    talk = server.begin("stuck", is_history_checked=False)  # at its own limit, smolagents sends no tools
    assert run(talk.task, agent, max_steps=max_steps).stop.reason == "tool_repeat"
    after = run(server.begin("polls").task, agent)
    assert (after.answer, after.stop) == (ANSWER, None)


def test_a_check_that_refuses_the_closing_message_does_not_start_the_tools_again(server, openinference):
    talk = server.begin("stuck", is_history_checked=False)  # it ends at smolagents' own limit
    outcome = run(talk.task, with_callback(final_answer_checks=[lambda *_, **__: False]))
    assert (outcome.stop.reason, talk.tool_calls) == ("tool_repeat", 5)


def test_the_budget_of_a_long_run_is_right(server, telemetry, openinference):
    assert_counts_past_the_attribute_limit(run, server, telemetry)


def test_it_says_how_to_instrument(server, notices):
    assert_says_how_to_instrument(run, server, notices, "SmolagentsInstrumentor")
