import asyncio

import pytest
from crewai import LLM, Agent, Crew, Task
from crewai.hooks import HookAborted, clear_all_global_hooks
from crewai.tools import tool
from openinference.instrumentation.crewai import CrewAIInstrumentor
from openinference.instrumentation.openai import OpenAIInstrumentor

from otel_loopguard import Policy, loop
from otel_loopguard.detectors import ToolRepeat
from otel_loopguard.integrations.crewai import register_loopguard_hooks, stop_decision
from tests.integrations.frameworks.contract import (
    MODEL,
    TOOLS,
    Everything,
    Outcome,
    Terms,
    assert_counts_past_the_attribute_limit,
    assert_says_how_to_instrument,
    instrumented,
)
from tests.integrations.frameworks.model_server import ANSWER

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:crewai")

SOONER_THAN_CREWAI = Policy(detectors=[ToolRepeat(warn_after=2, stop_after=3)])


@pytest.fixture(autouse=True)
def _hooks():
    register_loopguard_hooks()
    register_loopguard_hooks()
    yield
    clear_all_global_hooks()


@pytest.fixture
def openinference():
    with instrumented(CrewAIInstrumentor(), OpenAIInstrumentor()):
        yield


def make_agent(**options):
    tools = [tool(each) for each in TOOLS]
    return Agent(role="helper", goal="Help.", backstory="Helps.", llm=LLM(model=MODEL), tools=tools, **options)


def make_crew(*texts, **options):
    agent = make_agent(**options)
    tasks = [Task(description=text, expected_output="An answer.", agent=agent) for text in texts]
    return Crew(agents=[agent], tasks=tasks, **options)


def run(task, on_stop=None):
    register_loopguard_hooks(on_stop=on_stop)
    crew = make_crew(task)
    output = crew.kickoff()
    return Outcome(output.raw, stop_decision(crew.tasks[0]), output.tasks_output[0].messages)


@pytest.mark.usefixtures("openinference")
class TestCrew(Everything):
    calls_after_stop = 1
    has_closing_message = False
    gives_up_after = 5  # by CrewAI's own rule
    run = staticmethod(run)

    def stop_of(self, task):
        crew = make_crew(task)
        try:
            crew.kickoff()
        except HookAborted as error:
            if "Stopped (quota)" not in str(error):
                raise
        return stop_decision(crew.tasks[0])


@pytest.mark.parametrize("cache", [False, True])
def test_it_stops_one_task_and_leaves_the_agent_fit_for_the_next(server, telemetry, openinference, cache):
    telemetry.use(SOONER_THAN_CREWAI)
    stuck, healthy = server.begin("stuck"), server.begin("recovers")
    crew = make_crew(stuck.task, cache=cache)
    crew.kickoff()
    assert stop_decision(crew.tasks[0]).reason == "tool_repeat"
    assert stuck.tool_calls == 3 + cache  # a cached result has no span, and shows only in the next request

    telemetry.use()
    crew.tasks[0].description = healthy.task
    assert (crew.kickoff().raw, stop_decision(crew.tasks[0])) == (ANSWER, None)
    assert healthy.tool_calls == 4


def test_the_final_answer_has_the_output_type(server, telemetry, openinference):
    telemetry.use(SOONER_THAN_CREWAI)
    crew = make_crew(server.begin("stuck").task)
    crew.tasks[0].output_pydantic = Terms
    assert (crew.kickoff().pydantic, stop_decision(crew.tasks[0]).reason) == (Terms(days=30), "tool_repeat")


def test_it_stops_an_asynchronous_crew(server, telemetry, openinference):
    telemetry.use(SOONER_THAN_CREWAI)
    talk = server.begin("stuck")
    crew = make_crew(talk.task)
    asyncio.run(crew.kickoff_async())
    assert (stop_decision(crew.tasks[0]).reason, talk.tool_calls) == ("tool_repeat", 3)


def test_akickoff_has_no_span_of_its_own_and_needs_a_loop(server, telemetry, openinference, notices):
    telemetry.use(SOONER_THAN_CREWAI)
    asyncio.run(make_crew(server.begin("stuck").task).akickoff())
    assert any("otel_loopguard.loop()" in notice for notice in notices())

    talk = server.begin("stuck")
    crew = make_crew(talk.task)
    with loop("support"):
        asyncio.run(crew.akickoff())
    assert (stop_decision(crew.tasks[0]).reason, talk.tool_calls) == ("tool_repeat", 3)


def test_it_stops_an_agent_without_a_crew(server, telemetry, openinference):
    telemetry.use(SOONER_THAN_CREWAI)
    agent = make_agent()
    output = agent.kickoff(server.begin("stuck").task)
    assert stop_decision(agent).reason == "tool_repeat"
    assert str(output.messages).count("No results found.") == 3


def test_the_budget_of_a_long_run_is_right(server, telemetry, openinference):
    assert_counts_past_the_attribute_limit(run, server, telemetry)


def test_it_says_how_to_instrument(server, notices):
    assert_says_how_to_instrument(run, server, notices, "CrewAIInstrumentor")
