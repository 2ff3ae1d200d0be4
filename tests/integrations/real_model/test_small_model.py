"""The LangChain middleware with a model that nobody has scripted. Its words are printed, and not judged."""

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import wrap_model_call
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI
from openinference.instrumentation.langchain import LangChainInstrumentor
from opentelemetry.sdk.trace import SpanLimits, TracerProvider

from otel_loopguard import Budget, LoopGuardProcessor, Policy, ToolPolicy
from otel_loopguard.detectors import ToolRepeat
from otel_loopguard.integrations.langchain import LoopGuardMiddleware, stop_decision

POLICY = Policy(
    tools={"refund": ToolPolicy(max_identical_calls=1)},
    budget=Budget(max_steps=8),
    detectors=[ToolRepeat(warn_after=2, stop_after=3)],
)


@pytest.fixture(scope="module")
def model(base_url):
    return ChatOpenAI(base_url=base_url, api_key="unused", temperature=0, extra_body={"max_tokens": 48})


@pytest.fixture(autouse=True)
def _guard(_clean_environment):
    provider = TracerProvider(span_limits=SpanLimits(max_span_attributes=10_000))
    provider.add_span_processor(LoopGuardProcessor(POLICY, tracer_provider=provider))
    LangChainInstrumentor().instrument(tracer_provider=provider)
    yield
    LangChainInstrumentor().uninstrument()
    provider.shutdown()


def run(model, tool, examples, question):
    """Without examples and `tool_choice`, a model this small writes prose and calls nothing."""
    history, sent = [], []
    for number, (asked, order, result) in enumerate(examples):
        call = {"name": tool.__name__, "args": {"order": order}, "id": f"example{number}"}
        history += [HumanMessage(asked), AIMessage("", tool_calls=[call]), ToolMessage(result, tool_call_id=call["id"])]

    @wrap_model_call
    def require_a_call(request, handler):
        sent.append(request)
        forced = request.override(tool_choice="required", model_settings={"parallel_tool_calls": False})
        return handler(forced if request.tools else request)

    agent = create_agent(model, [tool], middleware=[LoopGuardMiddleware(on_stop="answer"), require_a_call])
    state = agent.invoke({"messages": [*history, HumanMessage(question)]})
    stop = stop_decision(state)
    print(f"\n{len(sent)} model calls, {stop and stop.reason}: {state['messages'][-1].text!r}")
    return state, sent


def test_a_model_that_loops_is_advised_and_stopped_and_then_answers(model):
    def track(order: str) -> str:
        """Find the parcel of an order."""
        return "Error: the carrier does not answer."

    examples = [("Where is my lamp?", "lamp", "In Leeds."), ("Where is my sofa?", "sofa", "In Oslo.")]
    state, sent = run(model, track, examples, "Where is my kettle?")
    answer = state["messages"][-1]
    assert stop_decision(state).reason == "tool_repeat"
    assert any(each.messages[-1].type == "tool" and "\n\n[loopguard] " in each.messages[-1].text for each in sent[:-1])
    assert (sent[-1].tools, answer.tool_calls) == ([], [])
    assert answer.usage_metadata["output_tokens"] > 0
    assert not any("[loopguard]" in message.text for message in state["messages"][:-1])


def test_a_model_that_refunds_again_and_again_pays_once(model):
    paid = []

    def refund(order: str) -> str:
        """Pay an order back."""
        paid.append(order)
        return "Refunded."

    examples = [("Refund my lamp.", "lamp", "Refunded."), ("Refund my sofa.", "sofa", "Refunded.")]
    state, _ = run(model, refund, examples, "Refund my kettle.")
    calls = [call for message in state["messages"][3 * len(examples) :] for call in getattr(message, "tool_calls", [])]
    asked_for = [call["args"]["order"] for call in calls]
    assert len(asked_for) > len(paid)
    assert sorted(paid) == sorted(set(asked_for))
    assert stop_decision(state)
