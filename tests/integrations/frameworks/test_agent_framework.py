import asyncio

import pytest
from agent_framework import Agent, Message
from agent_framework.observability import OBSERVABILITY_SETTINGS
from agent_framework.openai import OpenAIChatCompletionClient
from pydantic import ValidationError

from otel_loopguard.integrations.agent_framework import loopguard_middleware, stop_decision
from tests.integrations.frameworks.contract import MODEL, TOOLS, Asks, Converses, Everything, GivesStructure, Outcome


@pytest.fixture
def _content_on_spans(monkeypatch):
    monkeypatch.setattr(OBSERVABILITY_SETTINGS, "enable_sensitive_data", True)


def with_agent(work, on_stop=None):
    async def main():
        client = OpenAIChatCompletionClient(model=MODEL)
        async with client.client:
            return await work(
                Agent(client, name="helper", tools=TOOLS, middleware=loopguard_middleware(on_stop=on_stop))
            )

    return asyncio.run(main())


def outcome_of(response):
    try:
        answer = response.value or response.text
    except ValidationError:
        answer = response.text
    return Outcome(answer, stop_decision(response), response.to_dict())


class TestRun(Everything, GivesStructure, Asks, Converses):
    calls_before_pause = 6

    async def start(self, agent, task, **options):
        return await agent.run(task, **options)

    def run(self, task, on_stop=None, output_type=None):
        options = {"response_format": output_type} if output_type else {}
        return outcome_of(with_agent(lambda agent: self.start(agent, task, options=options), on_stop))

    def ask(self, task, guidance):
        async def pause_and_reply(agent):
            session = agent.create_session()
            paused = await self.start(agent, task, session=session)
            replies = [each.to_function_approval_response(not guidance) for each in paused.user_input_requests]
            messages = [Message("user", replies), *([Message("user", [guidance])] if guidance else [])]
            return stop_decision(paused), outcome_of(await self.start(agent, messages, session=session))

        return with_agent(pause_and_reply, "ask")

    def converse(self, tasks, on_stop):
        async def turns(agent):
            session = agent.create_session()
            for task in tasks:
                await self.start(agent, task, session=session)
                session = type(session).from_dict(session.to_dict())

        with_agent(turns, on_stop)


@pytest.mark.usefixtures("_content_on_spans")
class TestStreamed(TestRun):
    async def start(self, agent, task, **options):
        stream = agent.run(task, stream=True, **options)
        assert [update async for update in stream]
        return await stream.get_final_response()


def test_content_stays_off_the_spans(server, telemetry):
    assert TestRun().run(server.begin("stuck").task).stop.reason == "tool_repeat"
    assert "No results found" not in "".join(span.to_json() for span in telemetry.spans)
