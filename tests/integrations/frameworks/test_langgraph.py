import asyncio
import operator
from dataclasses import dataclass
from typing import Annotated, TypedDict

import pytest
from langchain_core.callbacks import UsageMetadataCallbackHandler
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, MessagesState, StateGraph, add_messages
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command, RetryPolicy, Send
from openinference.instrumentation.langchain import LangChainInstrumentor, get_current_span
from opentelemetry.trace import set_span_in_context

from otel_loopguard import Policy, Quota, loop, stop
from otel_loopguard.integrations.langchain import LoopGuardMiddleware
from otel_loopguard.integrations.langgraph import add_loopguard_router, stop_decision
from tests.integrations.frameworks.contract import (
    MODEL,
    ONE_REFUND,
    TOOLS,
    Asks,
    Converses,
    Everything,
    FirstHand,
    Outcome,
    Retries,
    instrumented,
    tracer,
)
from tests.integrations.frameworks.model_server import ANSWER, GUIDANCE

MET = {"loopguard.error_signal": 0}


@pytest.fixture(autouse=True, scope="module")
def _instrumentor():
    with instrumented(LangChainInstrumentor()):
        yield


def model_and_tools(start=lambda builder: builder.add_edge(START, "model"), model=None):
    model, prompt = (model or ChatOpenAI(model=MODEL)).bind_tools(TOOLS), SystemMessage("Be brief.")
    builder = StateGraph(MessagesState)
    builder.add_node("model", lambda state: {"messages": [model.invoke([prompt, *state["messages"]])]})
    builder.add_node("tools", ToolNode(TOOLS, handle_tool_errors=True))
    return start(builder)


def usual_graph(checkpointer=None, builder=None, retries=False, **options):
    builder = builder or model_and_tools(model=options.get("model"))
    if retries:
        builder.nodes["model"].retry_policy = RetryPolicy(initial_interval=0, jitter=False, retry_on=Exception)
    builder.add_conditional_edges("model", tools_condition)
    add_loopguard_router(builder, "tools", "model", **options)
    return builder.compile(checkpointer)


def outcome_of(state):
    return Outcome(state["messages"][-1].content, stop_decision(state), state["messages"])


class TestInvoke(FirstHand, Everything, Asks, Converses, Retries):
    def run(self, task, **options):
        return outcome_of(usual_graph(model=ChatOpenAI(model=MODEL), **options).invoke({"messages": [task]}))

    def ask(self, task, guidance):
        saver, thread = InMemorySaver(), {"configurable": {"thread_id": "1"}}
        asked = stop_decision(usual_graph(saver, on_stop="ask").invoke({"messages": [task]}, thread))
        return asked, outcome_of(usual_graph(saver, on_stop="ask").invoke(Command(resume=guidance or True), thread))

    def converse(self, tasks, on_stop):
        graph = usual_graph(InMemorySaver(), model=ChatOpenAI(model=MODEL), on_stop=on_stop or END)
        for task in tasks:
            graph.invoke({"messages": [task]}, {"configurable": {"thread_id": "1"}})


class TestAinvokeWithoutAModelOrAnInstrumentor(FirstHand, Everything, Retries):
    forbids_tools = False

    @pytest.fixture(autouse=True, scope="class")
    @classmethod
    def _no_instrumentor(cls, _instrumentor):
        LangChainInstrumentor().uninstrument()
        yield
        LangChainInstrumentor().instrument()

    def run(self, task, **options):
        return outcome_of(asyncio.run(usual_graph(**options).ainvoke({"messages": [task]})))


async def to_model(_):
    return "model"


STARTS = {
    "edge": lambda builder: builder.add_edge(START, "model"),
    "function": lambda builder: builder.add_conditional_edges(START, lambda _: "model"),
    "async": lambda builder: builder.add_conditional_edges(START, to_model, ["model"]),
    "map": lambda builder: builder.set_conditional_entry_point(lambda _: True, {True: "model", False: END}),
    "send": lambda builder: builder.add_conditional_edges(START, lambda state: [Send("model", state)], ["model"]),
    "both": lambda builder: builder.add_edge(START, "model").add_conditional_edges(START, lambda _: "model"),
}


class TestAConditionalStart(FirstHand, Everything):
    def run(self, task, **options):
        model = ChatOpenAI(model=MODEL, streaming=True, stream_usage=True)
        graph = usual_graph(builder=model_and_tools(STARTS["map"], model), model=model, **options)
        return outcome_of(graph.invoke({"messages": [task]}))


@pytest.mark.parametrize("start", STARTS)
def test_no_way_from_start_passes_a_quota(server, telemetry, start):
    telemetry.use(Policy(quotas=[Quota(per="user.id", max_steps=2)]))
    graph = usual_graph(builder=model_and_tools(STARTS[start]), on_stop="answer")
    for calls in (3, 0):
        talk = server.begin("long")
        with tracer.start_as_current_span("request", attributes={"user.id": "ada"}):
            state = asyncio.run(graph.ainvoke({"messages": [talk.task]}))
        assert (stop_decision(state).reason, len(talk.requests)) == ("quota", calls)
    assert [message.type for message in state["messages"]] == ["human", "ai"]


def test_a_stopped_run_does_not_call_the_function_of_its_first_edge():
    """It may ask a model which way to go."""
    graph = usual_graph(builder=model_and_tools(lambda builder: builder.add_conditional_edges(START, lambda _: 1 / 0)))
    with tracer.start_as_current_span("request"):
        stop()
        assert stop_decision(graph.invoke({"messages": ["Hello."]})).reason == "manual"


@pytest.mark.parametrize("kind", [Annotated[list, add_messages], Annotated[list, operator.add], list], ids=str)
@pytest.mark.parametrize("start", ["edge", "map"])
@pytest.mark.parametrize("on_stop", ["apologise", "answer", END])
def test_a_thread_that_goes_on_with_no_new_message_leaves_its_stop_behind(kind, start, on_stop):
    def adding(state, *messages):
        return {"messages": (state["messages"] if kind is list else []) + list(messages)}

    def model(state):
        if any("[loopguard]" in message.text and "topped" in message.text for message in state["messages"]):
            return adding(state, AIMessage("Done."))
        return adding(state, AIMessage("", tool_calls=[{"name": "search", "args": {}, "id": "1"}]))

    def tools(state):
        tracer.start_span("check", set_span_in_context(get_current_span()), attributes=MET).end()
        return adding(state, ToolMessage("Nothing.", tool_call_id="1"))

    builder = STARTS[start](StateGraph(TypedDict("State", {"messages": kind})).add_node(model).add_node(tools))
    builder.add_node("apologise", lambda state: adding(state, AIMessage("Sorry."), AIMessage("Try later.")))
    graph, thread = usual_graph(InMemorySaver(), builder, on_stop=on_stop), {"configurable": {"thread_id": "1"}}
    stopped = graph.invoke({"messages": [HumanMessage("Search.")]}, thread)
    state = graph.invoke({}, thread)
    assert (stop_decision(stopped).reason, stop_decision(state)) == ("target_met", None)
    assert [each.text for each in state["messages"]] == [*(each.text for each in stopped["messages"]), "Done."]


def with_one_node(node):
    return StateGraph(MessagesState).add_node("inner", node).add_edge(START, "inner").compile()


def around_a_subgraph():
    builder = StateGraph(MessagesState).add_edge(START, "model")
    nodes = model_and_tools().nodes
    builder.add_node("model", with_one_node(nodes["model"].runnable)).add_node("tools", nodes["tools"].runnable)
    return usual_graph(builder=builder)


NESTINGS = {
    "none": usual_graph,
    "as a node": lambda: with_one_node(usual_graph()),
    "invoked by a node": lambda: with_one_node(lambda state: usual_graph().invoke(state)),
    "invoked with the node's config": lambda: with_one_node(lambda state, config: usual_graph().invoke(state, config)),
    "around the model's graph": around_a_subgraph,
}


@pytest.mark.parametrize("nesting", NESTINGS)
def test_each_call_counts_once_wherever_the_graph_is(server, nesting):
    totals = stop_decision(NESTINGS[nesting]().invoke({"messages": [server.begin("stuck").task]})).totals
    assert (totals.steps, totals.tool_calls, totals.tokens) == (5, 5, 1600)


def test_inside_another_graph_it_keeps_that_graphs_callbacks(server):
    outer = with_one_node(usual_graph())
    usage = UsageMetadataCallbackHandler()
    state = outer.invoke({"messages": [server.begin("stuck").task]}, {"callbacks": [usage]})
    assert [each["total_tokens"] for each in usage.usage_metadata.values()] == [stop_decision(state).totals.tokens]


def test_after_a_no_the_final_answer_has_the_nodes_tools_and_system_prompt(server):
    saver, thread, talk = InMemorySaver(), {"configurable": {"thread_id": "1"}}, server.begin("stuck")
    for given in ({"messages": [talk.task]}, Command(resume=False)):
        state = usual_graph(saver, on_stop="ask", model=ChatOpenAI(model=MODEL)).invoke(given, thread)
    assert (outcome_of(state).answer, talk.tools_allowed(5)) == (ANSWER, [])


def test_after_a_wrong_reply_the_run_still_waits(server):
    graph, thread = usual_graph(InMemorySaver(), on_stop="ask"), {"configurable": {"thread_id": "1"}}
    graph.invoke({"messages": [server.begin("stuck").task]}, thread)
    with pytest.raises(ValueError, match="extra_steps must be"):
        graph.invoke(Command(resume={"extra_steps": -1}), thread)
    assert outcome_of(graph.invoke(Command(resume=GUIDANCE), thread)).answer == ANSWER


@pytest.mark.parametrize("name", ["answer", "ask"])
def test_a_node_of_that_name_is_still_the_way_out(server, name):
    builder = model_and_tools()
    builder.add_conditional_edges("model", tools_condition)
    add_loopguard_router(builder, "tools", "model", on_stop=name)
    builder.add_node(name, lambda _: {"messages": [("ai", "From my node.")]})
    builder.compile()
    outcome = outcome_of(builder.compile().invoke({"messages": [server.begin("stuck").task]}))
    assert (outcome.answer, outcome.stop.reason) == ("From my node.", "tool_repeat")


@pytest.mark.parametrize("kind", [Annotated[list, add_messages], Annotated[list, operator.add], list], ids=str)
@pytest.mark.parametrize("has_tools", [True, False])
def test_with_any_reducer_advice_is_given_once_and_not_streamed(kind, has_tools):
    seen = []

    def work(state):
        seen.append(state["messages"])
        tracer.start_span(
            "check", set_span_in_context(get_current_span()), attributes={"loopguard.error_signal": 4}
        ).end()
        call = {"name": "search", "args": {}, "id": str(len(seen))}
        added = [AIMessage("", tool_calls=[call]), ToolMessage("Nothing.", tool_call_id=call["id"])]
        return {
            "messages": (state["messages"] if kind is list else []) + (added if has_tools else [AIMessage("Draft.")])
        }

    builder = StateGraph(TypedDict("State", {"messages": kind})).add_node(work).add_edge(START, "work")
    add_loopguard_router(builder, "work", "work")
    stream = builder.compile().stream({"messages": [HumanMessage("Write.")]}, stream_mode="messages")
    ours = [message.text for message, _ in stream if "[loopguard]" in message.text]
    assert [text.partition(")")[0] for text in ours] == ["[loopguard] Stopped (stalled"]
    [advised] = [message for message in seen[-1] if "[loopguard]" in message.text]
    assert advised.type == ("tool" if has_tools else "human")
    assert len(seen[-1]) == 1 + (len(seen) - 1) * (1 + has_tools) + (not has_tools)


def test_a_tool_nodes_own_wrapper_still_runs(server):
    wrapped = []
    builder = StateGraph(MessagesState)
    add_loopguard_router(builder, "tools", "model")
    builder.add_node(
        "model", lambda state: {"messages": [ChatOpenAI(model=MODEL).bind_tools(TOOLS).invoke(state["messages"])]}
    )
    builder.add_node(ToolNode(TOOLS, wrap_tool_call=lambda request, run: wrapped.append(1) or run(request)))
    builder.add_edge(START, "model").add_conditional_edges("model", tools_condition)
    state = asyncio.run(builder.compile().ainvoke({"messages": [server.begin("stuck").task]}))
    assert (len(wrapped), stop_decision(state).reason) == (5, "tool_repeat")


def test_a_tool_node_without_its_private_names_is_left_as_it_is_with_a_notice(server, notices, monkeypatch):
    builder = model_and_tools()
    with monkeypatch.context() as patch:
        patch.delattr(ToolNode, "_afunc")
        graph = usual_graph(builder=builder)
    assert stop_decision(graph.invoke({"messages": [server.begin("stuck").task]})).reason == "tool_repeat"
    [notice] = notices()
    assert "wrap_tool_call=" in notice


def test_a_tool_node_that_has_the_public_wrapper_checks_each_call_once(server, telemetry):
    telemetry.use(Policy(tools=ONE_REFUND))
    builder, talk = model_and_tools(), server.begin("refunds")
    del builder.nodes["tools"]
    builder.add_node(ToolNode(TOOLS, wrap_tool_call=LoopGuardMiddleware().wrap_tool_call))
    usual_graph(builder=builder).invoke({"messages": [talk.task]})
    assert (talk.last_result(1), "refused" in talk.last_result(3)) == ("Refunded.", True)


@pytest.mark.parametrize("kind", [Annotated[list, add_messages], Annotated[list, operator.add], list], ids=str)
def test_with_any_reducer_the_history_holds_what_the_final_answer_was_sent(server, kind):
    def adding(state, messages):
        return {"messages": (state["messages"] if kind is list else []) + messages}

    model, talk = ChatOpenAI(model=MODEL).bind_tools(TOOLS), server.begin("stuck")
    builder = StateGraph(TypedDict("State", {"messages": kind})).add_edge(START, "model")
    builder.add_node("model", lambda state: adding(state, [model.invoke(state["messages"])]))
    builder.add_node("tools", lambda state: adding(state, ToolNode(TOOLS).invoke(state)["messages"]))
    state = usual_graph(builder=builder, model=model, on_stop="answer").invoke({"messages": [HumanMessage(talk.task)]})
    assert [each.text for each in state["messages"]] == [
        *(each["content"] or "" for each in talk.requests[5]["messages"]),
        ANSWER,
    ]


@pytest.mark.parametrize("start", [name for name in STARTS if name != "function"])  # which names no nodes
def test_the_drawing_shows_where_it_leads(start):
    graph = usual_graph(builder=model_and_tools(STARTS[start])).get_graph()
    edges = {(edge.source, edge.target) for edge in graph.edges}
    assert {(START, "model"), ("tools", "loopguard"), ("loopguard", "model"), ("loopguard", END)} <= edges


def test_before_the_tools_it_keeps_advice_back_and_answers_the_calls_that_it_stops(server):
    builder = model_and_tools()
    builder.add_conditional_edges("model", tools_condition, {"tools": "check", END: END})
    add_loopguard_router(builder, None, "tools", name="check")
    builder.add_edge("tools", "model")
    talk = server.begin("stuck")
    *_, call, result, closing = builder.compile().invoke({"messages": [talk.task]})["messages"]
    assert not any(talk.advice_counts)
    assert result.tool_call_id == call.tool_calls[0]["id"]
    assert "tool_repeat" in closing.content


def test_messages_without_a_reducer_are_kept(server):
    class State(TypedDict):
        messages: list

    model, tools = ChatOpenAI(model=MODEL).bind_tools(TOOLS), ToolNode(TOOLS)
    builder = StateGraph(State)
    builder.add_node("model", lambda state: {"messages": [*state["messages"], model.invoke(state["messages"])]})
    builder.add_node("tools", lambda state: {"messages": state["messages"] + tools.invoke(state)["messages"]})
    builder.add_edge(START, "model").add_edge("model", "tools")
    add_loopguard_router(builder, "tools", "model")
    outcome = outcome_of(builder.compile().invoke({"messages": [HumanMessage(server.begin("stuck").task)]}))
    assert (outcome.stop.reason, outcome.searches_in_history) == ("tool_repeat", 5)


@dataclass
class Draft:
    revisions: int = 0
    is_published: bool = False
    loopguard: dict | None = None


def scored_graph(heard, parent_of_score):
    def revise(state):
        heard.append(state.loopguard and state.loopguard["action"])
        tracer.start_span("check", parent_of_score(), attributes={"loopguard.error_signal": 4}).end()
        return {"revisions": state.revisions + 1}

    builder = StateGraph(Draft).add_node(revise).add_node("publish", lambda _: {"is_published": True})
    builder.add_edge(START, "revise")
    add_loopguard_router(builder, "revise", "revise", on_stop="publish")
    return builder.compile()


def test_a_scored_graph_without_messages_hears_the_warning_and_leaves_by_on_stop():
    heard = []
    state = scored_graph(heard, lambda: set_span_in_context(get_current_span())).invoke(Draft())
    assert state["is_published"]
    assert (stop_decision(state).reason, stop_decision(state).totals.iterations) == ("stalled", state["revisions"])
    assert heard.count("warn") == 1


def test_scores_that_go_to_an_outer_loop_stop_the_graph_too():
    with loop("drafts"):
        state = scored_graph([], lambda: None).invoke(Draft())
    assert stop_decision(state).reason == "stalled"
