import asyncio

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    ModelRetryMiddleware,
    ToolRetryMiddleware,
    before_model,
)
from langchain.agents.structured_output import ToolStrategy
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from openai import DefaultAsyncHttpxClient, OpenAI
from openinference.instrumentation import TraceConfig
from openinference.instrumentation.langchain import LangChainInstrumentor

from otel_loopguard import Budget, Policy, loop, wrap
from otel_loopguard.integrations.langchain import LoopGuardMiddleware, stop_decision
from tests.integrations.frameworks.contract import (
    MODEL,
    ONE_REFUND,
    TOOLS,
    Asks,
    Converses,
    Everything,
    FirstHand,
    GivesStructure,
    Outcome,
    Retries,
    Terms,
    instrumented,
)
from tests.integrations.frameworks.model_server import ANSWER, GUIDANCE, LONG_RUN

THREAD = {"configurable": {"thread_id": "1"}}


def make_agent(model=None, on_stop=None, output_type=None, guard=None, retries=False, **options):
    # With the first, errors become results.
    middleware = [ToolRetryMiddleware(max_retries=0), LoopGuardMiddleware(on_stop=on_stop, guard=guard)]
    if retries:
        middleware.insert(0, ModelRetryMiddleware(initial_delay=0))
    model = model or ChatOpenAI(model=MODEL)
    return create_agent(model, TOOLS, middleware=middleware, response_format=output_type, **options)


def outcome_of(state):
    answer = state.get("structured_response") or state["messages"][-1].content
    return Outcome(answer, stop_decision(state), state["messages"])


def run(task, agent=None, config=None, **options):
    return outcome_of((agent or make_agent(**options)).invoke({"messages": [task]}, config))


def ask(task, reply):
    saver = InMemorySaver()
    asked = run(task, make_agent(on_stop="ask", checkpointer=saver), THREAD).stop
    return asked, outcome_of(make_agent(on_stop="ask", checkpointer=saver).invoke(Command(resume=reply), THREAD))


@pytest.fixture
def openinference():
    with instrumented(LangChainInstrumentor()):
        yield


@pytest.mark.usefixtures("openinference")
class TestInvoke(FirstHand, Everything, GivesStructure, Asks, Converses, Retries):
    run = staticmethod(run)

    def ask(self, task, guidance):
        return ask(task, guidance or True)

    def converse(self, tasks, on_stop):
        agent = make_agent(on_stop=on_stop, checkpointer=InMemorySaver())
        for task in tasks:
            run(task, agent, THREAD)


class TestAinvoke(FirstHand, Everything, Retries):
    """With no instrumentor."""

    def run(self, task, **options):
        return self.run_together([task], **options)[0]

    def run_together(self, tasks, **options):
        async def together():
            # The default client is shared, and would outlive this event loop.
            async with DefaultAsyncHttpxClient() as client:
                agent = make_agent(ChatOpenAI(model=MODEL, http_async_client=client), **options)
                return await asyncio.gather(*(agent.ainvoke({"messages": [task]}) for task in tasks))

        return [outcome_of(state) for state in asyncio.run(together())]


def test_a_stopped_thread_keeps_its_decision_and_can_go_on(server, openinference):
    agent, config = make_agent(checkpointer=InMemorySaver()), THREAD
    stopped = run(server.begin("stuck").task, agent, config)
    assert stop_decision(agent.get_state(config).values) == stopped.stop
    after = run(server.begin("polls").task, agent, config)
    assert (after.answer, after.stop, after.searches_in_history) == (ANSWER, None, 5)


def test_a_thread_that_goes_on_without_a_new_message_has_no_stop(server, openinference):
    agent, talk = make_agent(checkpointer=InMemorySaver()), server.begin("stuck")
    assert run(talk.task, agent, THREAD).stop
    talk.script = "polls"  # which answers at once by now
    after = outcome_of(agent.invoke({"messages": []}, THREAD))
    assert (after.answer, after.stop) == (ANSWER, None)


def test_no_advice_is_streamed_as_a_message(server, openinference):
    talk = server.begin("stuck")
    streamed = str(list(make_agent(on_stop="answer").stream({"messages": [talk.task]}, stream_mode="messages")))
    assert any(talk.advice_counts)
    assert ANSWER in streamed
    assert "found.\\n\\n[loopguard]" not in streamed
    assert "HumanMessage(content='[loopguard]" not in streamed


def test_advice_is_given_after_a_message_that_other_middleware_adds(server, openinference):
    remind = before_model(lambda *_: {"messages": [("system", "Cite your pages.")]}, name="remind")
    talk = server.begin("recovers")
    run(talk.task, create_agent(ChatOpenAI(model=MODEL), TOOLS, middleware=[remind, LoopGuardMiddleware()]))
    assert talk.advice_counts == [0, 0, 0, 1, 1]


def test_a_structured_answer_may_come_by_a_tool(server, openinference):
    talk = server.begin("stuck")
    outcome = run(talk.task, on_stop="answer", output_type=ToolStrategy(Terms))
    assert (outcome.answer, outcome.stop.reason, talk.tools_allowed(5)) == (Terms(days=30), "tool_repeat", ["Terms"])


@pytest.mark.parametrize(
    ("kind", "choice"), [("anthropic-chat", {"type": "none"}), ("amazon_bedrock_converse_chat", None)], ids=str
)
def test_tools_are_forbidden_in_the_words_of_the_models_client(server, openinference, kind, choice):
    """These two clients take "none" for the name of a tool."""
    choices = []

    class Model(ChatOpenAI):
        @property
        def _llm_type(self):
            return kind

        def bind_tools(self, tools, tool_choice=None):
            choices.append(tool_choice)
            return super().bind_tools(tools)

    assert run(server.begin("stuck").task, make_agent(Model(model=MODEL), "answer")).answer == ANSWER
    assert choices[-1] == choice


def test_after_a_no_the_model_gives_its_final_answer(server, openinference):
    talk = server.begin("stuck")
    _, outcome = ask(talk.task, False)
    assert (outcome.answer, outcome.stop.reason, talk.tools_allowed(5)) == (ANSWER, "tool_repeat", [])


@pytest.mark.parametrize(("reply", "calls"), [(True, 4), ({"extra_tokens": 700, "guidance": "Be brief."}, 5)], ids=str)
def test_a_budget_that_is_used_up_needs_a_grant(server, telemetry, openinference, reply, calls):
    talk = server.begin("long")
    with loop("support", policy=Policy(budget=Budget(max_tokens=800))):
        _, outcome = ask(talk.task, reply)
    assert (outcome.stop.reason, len(talk.requests)) == ("max_tokens", calls)


def test_a_new_message_takes_the_place_of_a_reply(server, openinference):
    agent = make_agent(on_stop="ask", checkpointer=InMemorySaver())
    assert run(server.begin("stuck").task, agent, THREAD).stop
    after = run(server.begin("polls").task, agent, THREAD)
    assert (after.answer, after.stop) == (ANSWER, None)


@pytest.mark.parametrize(
    ("reply", "error"), [({"approve": True}, "True, False, text"), ({"extra_tokens": "many"}, "extra_tokens must be")]
)
def test_a_wrong_reply_is_refused_and_the_run_still_waits(server, openinference, reply, error):
    agent, talk = make_agent(on_stop="ask", checkpointer=InMemorySaver()), server.begin("stuck")
    assert run(talk.task, agent, THREAD).stop
    for _ in range(2):
        with pytest.raises(ValueError, match=error):
            agent.invoke(Command(resume=reply), THREAD)
    outcome = outcome_of(agent.invoke(Command(resume=GUIDANCE), THREAD))
    assert (outcome.answer, outcome.stop, len(talk.requests)) == (ANSWER, None, 6)


@pytest.mark.parametrize("words", [lambda _: 1 / 0, lambda _: None], ids=["raises", "gives nothing"])
def test_a_broken_function_leaves_the_closing_message(server, openinference, notices, words):
    assert run(server.begin("stuck").task, on_stop=words).answer.startswith("[loopguard] Stopped (tool_repeat).")
    [notice] = notices()
    assert "on_stop" in notice


@pytest.mark.parametrize("on_stop", ["anwser", 1, asyncio.sleep])
def test_it_refuses_another_on_stop(on_stop):
    with pytest.raises(ValueError, match='"answer", "ask" or a plain function'):
        LoopGuardMiddleware(on_stop=on_stop)


def test_with_a_policy_and_no_instrumentor_an_approved_refund_is_paid_once(server, telemetry):
    telemetry.remove_guard()
    middleware = [LoopGuardMiddleware(policy=Policy(tools=ONE_REFUND)), HumanInTheLoopMiddleware({"refund": True})]
    agent = create_agent(ChatOpenAI(model=MODEL), TOOLS, middleware=middleware, checkpointer=InMemorySaver())
    for talk in server.begin("refunds"), server.begin("refunds"):
        state = agent.invoke({"messages": [talk.task]}, THREAD)
        while "__interrupt__" in state:
            state = agent.invoke(Command(resume={"decisions": [{"type": "approve"}]}), THREAD)
        assert (talk.last_result(1), "refused" in talk.last_result(3)) == ("Refunded.", True)


def test_with_a_wrapped_client_too_each_call_counts_once(server, telemetry):
    client, talk = wrap(OpenAI()), server.begin("stuck")
    model = ChatOpenAI(model=MODEL, root_client=client, client=client.chat.completions)
    TestInvoke().assert_advised_then_stopped(talk, run(talk.task, make_agent(model)))
    assert [each.action for each in telemetry.decisions] == ["warn", "stop"]


class TestAttributeLimit:
    """The flattened messages of a long run fill the 128 attributes of its model spans."""

    @pytest.fixture(autouse=True)
    def _limit_is_reached(self, telemetry):
        telemetry.use(Policy(budget=Budget(max_tokens=40_000)))
        yield
        LangChainInstrumentor().uninstrument()
        assert sum(bool(span.dropped_attributes) for span in telemetry.spans) > 10

    def assert_stopped_on_time(self, talk, stop):
        assert (stop.reason, stop.totals.tokens) == ("max_tokens", talk.input_tokens + talk.output_tokens)
        assert len(talk.requests) == stop.totals.steps == 37
        assert "attributes_dropped" not in stop.blind_spots

    @pytest.mark.parametrize(
        "model_options", [{"streaming": True, "stream_usage": True}, {"use_responses_api": True}], ids=str
    )
    def test_with_the_middleware_the_budget_is_right(self, server, model_options):
        LangChainInstrumentor().instrument()
        talk = server.begin("long")
        self.assert_stopped_on_time(talk, run(talk.task, make_agent(ChatOpenAI(model=MODEL, **model_options))).stop)

    def test_it_is_right_under_ainvoke_with_outputs_hidden(self, server):
        LangChainInstrumentor().instrument(config=TraceConfig(hide_outputs=True))
        talk = server.begin("long")
        self.assert_stopped_on_time(talk, TestAinvoke().run(talk.task).stop)

    def test_without_the_middleware_it_is_right_or_says_that_it_is_not(self, server, telemetry, notices):
        LangChainInstrumentor().instrument()
        talk = server.begin("long")
        create_agent(ChatOpenAI(model=MODEL), TOOLS).invoke({"messages": [talk.task]})
        last = telemetry.guard.decision(telemetry.spans[-1].context.trace_id)
        assert last.totals.steps == LONG_RUN + 1
        if last.totals.tokens == talk.input_tokens + talk.output_tokens:
            assert (last.reason, last.blind_spots, notices()) == ("max_tokens", (), [])
        else:
            assert last.blind_spots == ("attributes_dropped",)
            [notice] = notices()
            assert "OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT" in notice
