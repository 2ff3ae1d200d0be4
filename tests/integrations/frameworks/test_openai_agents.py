import asyncio
import gc
from contextlib import closing
from time import time_ns

import pytest
from agents import (
    Agent,
    AgentsException,
    MaxTurnsExceeded,
    ModelRetrySettings,
    ModelSettings,
    OpenAIChatCompletionsModel,
    OpenAIResponsesModel,
    RunConfig,
    Runner,
    RunState,
    SQLiteSession,
    function_tool,
    set_trace_processors,
)
from agents.extensions.handoff_filters import remove_all_tools
from openai import AsyncOpenAI, RateLimitError
from openinference.instrumentation.openai import OpenAIInstrumentor
from openinference.instrumentation.openai_agents import OpenAIAgentsInstrumentor

from otel_loopguard import Budget, LoopStopped, Policy
from otel_loopguard.integrations.openai_agents import LoopGuardModel, stop_decision
from tests.integrations.frameworks.contract import (
    MODEL,
    ONE_REFUND,
    TOOLS,
    AsksOffTheEventLoop,
    Converses,
    Everything,
    FirstHand,
    GivesStructure,
    Obeys,
    Outcome,
    RetriesBeforeAsking,
    Terms,
    _refunds,
    assert_counts_past_the_attribute_limit,
    instrumented,
)
from tests.integrations.frameworks.model_server import ANSWER

set_trace_processors([])


@pytest.fixture
def openinference():
    with instrumented(OpenAIAgentsInstrumentor()):
        yield
    set_trace_processors([])


def make_agent(model=MODEL, on_stop=None, guard=None, retries=False, **options):
    if retries:
        retry = ModelRetrySettings(max_retries=1, backoff={"initial_delay": 0}, policy=lambda _: True)
        options["model_settings"] = ModelSettings(retry=retry)
    tools = [function_tool(tool) for tool in TOOLS]
    return Agent("helper", model=LoopGuardModel(model, on_stop=on_stop, guard=guard), tools=tools, **options)


def outcome_of(result):
    return Outcome(result.final_output, stop_decision(result), result.to_input_list())


class Runs:
    api = OpenAIResponsesModel
    calls_before_pause = 6
    raises = AgentsException

    async def start(self, agent, task, **options):
        return await Runner.run(agent, task, max_turns=30, **options)

    def run(self, task, **options):
        return self.run_together([task], **options)[0]

    def run_together(self, tasks, **options):
        async def together():
            async with AsyncOpenAI() as client:
                agent = make_agent(self.api(MODEL, client), **options)
                return await asyncio.gather(*(self.start(agent, task) for task in tasks))

        return [outcome_of(result) for result in asyncio.run(together())]

    def converse(self, tasks, on_stop):
        async def turns():
            async with AsyncOpenAI() as client:
                with closing(SQLiteSession("1")) as session:
                    for task in tasks:
                        await self.start(make_agent(self.api(MODEL, client), on_stop), task, session=session)

        asyncio.run(turns())

    def ask(self, task, guidance, **options):
        async def pause_and_reply():
            async with AsyncOpenAI() as client:
                agent = make_agent(self.api(MODEL, client), on_stop="ask", **options)
                paused = await self.start(agent, task)
                state = paused.to_state()
                for call in paused.interruptions:
                    state.reject(call, rejection_message=guidance) if guidance else state.approve(call)
                return stop_decision(paused), outcome_of(await self.start(agent, state))

        return asyncio.run(pause_and_reply())


@pytest.mark.usefixtures("openinference")
class TestRun(Runs, FirstHand, Everything, GivesStructure, AsksOffTheEventLoop, Converses, RetriesBeforeAsking):
    pass


class TestRunStreamed(Runs, FirstHand, Everything, GivesStructure, AsksOffTheEventLoop, Converses, RetriesBeforeAsking):
    """With no instrumentor."""

    async def start(self, agent, task, **options):
        result = Runner.run_streamed(agent, task, max_turns=30, **options)
        assert [event async for event in result.stream_events()]
        return result


@pytest.mark.usefixtures("openinference")
class TestChatCompletionsWithTheClientInstrumentedToo(Runs, Obeys, Converses):
    api = OpenAIChatCompletionsModel

    @pytest.fixture(autouse=True)
    def _client_spans(self):
        with instrumented(OpenAIInstrumentor()):
            yield


def test_a_stopped_history_can_be_continued(server, openinference):
    history = Runner.run_sync(make_agent(), server.begin("stuck").task).to_input_list()
    talk = server.begin("polls")
    result = Runner.run_sync(make_agent(), [*history, {"role": "user", "content": talk.task}])
    assert (result.final_output, stop_decision(result)) == (ANSWER, None)
    assert talk.requests[0]["input"][-2].keys() <= {"role", "type", "status", "content"}


def test_the_wrapper_does_not_change_the_request(server, openinference):
    talks = server.begin("polls"), server.begin("polls")
    for talk, model in zip(talks, ["gpt-5", LoopGuardModel("gpt-5")], strict=True):
        Runner.run_sync(Agent("helper", model=model), talk.task)
    plain, wrapped = ({**talk.requests[0], "input": None} for talk in talks)
    assert plain.keys() == wrapped.keys()
    assert {**plain, "prompt_cache_key": None} == {**wrapped, "prompt_cache_key": None}


@pytest.mark.parametrize("name", ["get_live_input_mode", "get_retry_advice", "close", "only_this_model_has_it"])
def test_the_wrapper_passes_on_a_method(name):
    model = OpenAIResponsesModel(MODEL, None)
    setattr(model, name, lambda *given: given)
    assert getattr(LoopGuardModel(model), name)(1) == (1,)


def test_a_model_without_the_wrapper_is_not_sent_the_kept_notes(server, openinference):
    history = Runner.run_sync(make_agent(), server.begin("recovers", is_history_checked=False).task).to_input_list()
    talk = server.begin("polls")
    Runner.run_sync(Agent("plain", model=MODEL), [*history, {"role": "user", "content": talk.task}])
    assert "loopguard" not in str(talk.requests[0])


@pytest.mark.parametrize("tracing_disabled", [False, True])
@pytest.mark.parametrize("history", [{}, {"handoff_input_filter": remove_all_tools}, {"nest_handoff_history": True}])
def test_agents_that_hand_off_for_ever_are_stopped_by_the_budget(
    server, telemetry, openinference, history, tracing_disabled
):
    telemetry.use(Policy(budget=Budget(max_steps=4)))
    first, second = Agent("first"), Agent("second")
    first.handoffs, second.handoffs = [second], [first]
    talk = server.begin("hands_off", is_history_checked=False)  # each agent has other tools
    config = RunConfig(model=LoopGuardModel(MODEL), tracing_disabled=tracing_disabled, **history)
    result = Runner.run_sync(first, talk.task, run_config=config)
    assert (stop_decision(result).reason, len(talk.requests)) == ("max_steps", 4)
    assert [span.parent for span in telemetry.spans].count(None) == 1


@pytest.mark.parametrize("budget", [Budget(), Budget(max_steps=4)], ids=["a loop", "a budget"])
def test_handoffs_cannot_wait_for_a_person_so_the_run_ends_with_an_answer(server, telemetry, budget):
    telemetry.use(Policy(budget=budget))
    first, second = Agent("first"), Agent("second")
    first.handoffs, second.handoffs = [second], [first]

    def run(on_stop):
        talk = server.begin("hands_off", is_history_checked=False)
        config = RunConfig(model=LoopGuardModel(MODEL, on_stop=on_stop))
        result = Runner.run_sync(first, talk.task, run_config=config, max_turns=60)
        return stop_decision(result).reason, result.final_output, len(talk.requests)

    reason, _, calls = run("answer")
    assert run("ask") == (reason, ANSWER, calls + 1)


def test_a_structured_output_is_not_made_up(server, openinference):
    with pytest.raises(AgentsException, match="tool_repeat") as raised:
        Runner.run_sync(make_agent(output_type=Terms), server.begin("stuck").task)
    assert stop_decision(raised.value).reason == "tool_repeat"
    assert len(raised.value.run_data.new_items) == 10


def test_the_budget_of_a_long_run_is_right(server, telemetry, openinference):
    assert_counts_past_the_attribute_limit(Runs().run, server, telemetry)


@pytest.mark.parametrize("approvals", [1, 2])
def test_an_approved_refund_runs_once_in_other_processes_with_tracing_off(server, telemetry, approvals):
    telemetry.use(Policy(tools=ONE_REFUND))
    talk, config = server.begin("refunds"), RunConfig(tracing_disabled=True)

    def agent(client):
        made = make_agent(OpenAIResponsesModel(MODEL, client))
        made.tools[2].needs_approval = not talk.requests
        return made

    async def pause_and_approve():
        client = AsyncOpenAI()
        stored = (await Runner.run(agent(client), talk.task, run_config=config)).to_state().to_json()
        for _ in range(approvals):
            state = await RunState.from_json(other := agent(client), stored)
            state.approve(state.get_interruptions()[0])
            await Runner.run(other, state, run_config=config)
        await client.close()

    asyncio.run(pause_and_approve())
    assert (talk.last_result(1), "refused" in talk.last_result(3)) == ("Refunded.", True)
    assert _refunds[f"job-{talk.number}"] == 1


@pytest.mark.parametrize("error", [LoopStopped, MaxTurnsExceeded, RateLimitError])
def test_the_span_of_a_run_that_raised_does_not_last_until_it_is_collected(server, telemetry, error):
    talk = server.begin("stuck", fails_once_at={2} if error is RateLimitError else set())
    with pytest.raises(error) as raised:
        Runner.run_sync(make_agent(on_stop="raise"), talk.task, max_turns=2 if error is MaxTurnsExceeded else 30)
    raised_ns = time_ns()
    assert telemetry.spans or error is MaxTurnsExceeded  # which waits for its tools
    raised.value.__traceback__ = None
    del raised
    gc.collect()
    [span] = [each for each in telemetry.spans if each.name.startswith("invoke_agent")]
    assert span.start_time < span.end_time <= raised_ns


def test_it_refuses_what_is_not_a_model():
    with pytest.raises(TypeError, match="a model's name"):
        LoopGuardModel(None)
