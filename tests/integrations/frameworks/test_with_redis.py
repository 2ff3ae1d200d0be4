"""Hooks, when the guard shares its loops through Redis: one that pauses before the model, and one at a tool call."""

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import after_model
from langchain_openai import ChatOpenAI
from openinference.instrumentation.langchain import LangChainInstrumentor
from pydantic_ai import Agent

from otel_loopguard._guard.redis_commands import send_command
from otel_loopguard.integrations.langchain import LoopGuardMiddleware
from tests.integrations.frameworks import test_langchain, test_pydantic_ai
from tests.integrations.frameworks.contract import MODEL, TOOLS, instrumented, tracer
from tests.support.redis_server import redis_server  # noqa: F401


@pytest.fixture(autouse=True)
def _shared(redis_server, telemetry, monkeypatch):  # noqa: F811
    # A loaded machine can miss the usual deadline.
    monkeypatch.setenv("LOOPGUARD_REDIS_URL", redis_server.patient_url)
    telemetry.use()
    yield
    telemetry.remove_guard()


@pytest.fixture
def openinference():
    with instrumented(LangChainInstrumentor()):
        yield


class TestLangChain(test_langchain.TestInvoke):
    pass


class TestPydanticAI(test_pydantic_ai.TestRun):
    @pytest.fixture(autouse=True)
    def _instrumentation(self):
        Agent.instrument_all()
        yield
        Agent.instrument_all(False)


def test_an_operator_stops_a_running_agent(server, redis_server, openinference):  # noqa: F811
    @after_model
    def operator(state, runtime):
        if len(talk.requests) == 2:
            assert send_command(redis_server.url, "stop", trace_id=span.get_span_context().trace_id).was_running

    talk = server.begin("polls")
    agent = create_agent(ChatOpenAI(model=MODEL), TOOLS, middleware=[operator, LoopGuardMiddleware()])
    with tracer.start_as_current_span("request") as span:
        outcome = test_langchain.run(talk.task, agent)
    assert (outcome.stop.reason, len(talk.requests)) == ("manual", 2)
