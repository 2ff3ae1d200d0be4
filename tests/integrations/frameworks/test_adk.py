import asyncio
from itertools import pairwise

import pytest
from google.adk.agents import Agent
from google.adk.agents.run_config import RunConfig, StreamingMode
from google.adk.apps import App
from google.adk.models import BaseLlm, LlmResponse
from google.adk.models.lite_llm import LiteLlm
from google.adk.runners import InMemoryRunner
from google.genai import types

from otel_loopguard.integrations.adk import LoopGuardPlugin, stop_decision
from tests.integrations.frameworks.contract import (
    MODEL,
    TOOLS,
    Asks,
    Converses,
    Everything,
    GivesStructure,
    Outcome,
    Terms,
)
from tests.integrations.frameworks.model_server import ADVICE


@pytest.fixture
def _content_on_spans(monkeypatch, _clean_environment):
    monkeypatch.setenv("OTEL_SEMCONV_STABILITY_OPT_IN", "gen_ai_latest_experimental")
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "SPAN_ONLY")


def make_runner(on_stop=None, output_type=None, model=None):
    agent = Agent(
        name="helper",
        model=model or LiteLlm(f"openai/{MODEL}"),
        tools=TOOLS,
        output_schema=output_type,
        output_key="answer",
        on_tool_error_callback=lambda error, **_: {"error": str(error)},
    )
    app = App(name="support", root_agent=agent, plugins=[LoopGuardPlugin(on_stop=on_stop)])
    runner = InMemoryRunner(app=app)
    runner.auto_create_session = True
    return runner


class TestRun(Everything, GivesStructure, Asks, Converses):
    calls_before_pause = 6
    config = RunConfig()

    async def send(self, runner, message):
        run = runner.run_async(
            user_id="u", session_id="s", new_message=types.UserContent(message), run_config=self.config
        )
        events = [event async for event in run]
        session = await runner.session_service.get_session(app_name="support", user_id="u", session_id="s")
        answer = events[-1].error_message or session.state.get("answer")
        history = [event.model_dump(include={"content", "custom_metadata"}) for event in session.events]
        return events, Outcome(Terms(**answer) if isinstance(answer, dict) else answer, stop_decision(events), history)

    def run(self, task, **options):
        return asyncio.run(self.send(make_runner(**options), task))[1]

    def ask(self, task, guidance):
        async def pause_and_reply():
            runner = make_runner("ask")
            events, paused = await self.send(runner, task)
            [call] = [call for event in events for call in event.get_function_calls() if call.name.startswith("adk_")]
            reply = {"confirmed": not guidance, "payload": {"guidance": guidance}}
            response = types.FunctionResponse(id=call.id, name=call.name, response=reply)
            return paused.stop, (await self.send(runner, types.Part(function_response=response)))[1]

        return asyncio.run(pause_and_reply())

    def converse(self, tasks, on_stop):
        async def turns():
            runner = make_runner(on_stop)
            for task in tasks:
                await self.send(runner, task)

        asyncio.run(turns())


@pytest.mark.usefixtures("_content_on_spans")
class TestStreamed(TestRun):
    config = RunConfig(streaming_mode=StreamingMode.SSE)


def test_advice_stays_on_its_result_where_calls_have_no_ids():
    """As with Gemini."""
    requests = []

    class Model(BaseLlm):
        async def generate_content_async(self, llm_request, stream=False):
            requests.append([content.model_dump() for content in llm_request.contents])
            call = types.Part.from_function_call(name="search", args={"query": "refund policy"})
            yield LlmResponse(content=types.ModelContent(call))

    runner = make_runner(model=Model(model="gemini"))
    for task in ("What is our refund policy?", "Look again."):
        assert asyncio.run(TestRun().send(runner, task))[1].stop
    assert [str(each).count(ADVICE) for each in requests] == [0, 0, 0, 1, 1, 1, 1, 1, 2, 2]
    assert all(later[: len(earlier)] == earlier for earlier, later in pairwise(requests))


def test_content_stays_off_the_spans(server, telemetry):
    assert TestRun().run(server.begin("stuck").task).stop.reason == "tool_repeat"
    assert "No results found" not in "".join(span.to_json() for span in telemetry.spans)
