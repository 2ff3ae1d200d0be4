import asyncio

import pytest
from llama_index.core.memory import ChatMemoryBuffer
from llama_index.core.workflow import HumanResponseEvent, InputRequiredEvent
from llama_index.llms.openai import OpenAI
from openai import DefaultAsyncHttpxClient
from openinference.instrumentation.llama_index import LlamaIndexInstrumentor

from otel_loopguard.integrations.llama_index import LoopGuardAgent, LoopGuardWorkflow, stop_decision
from tests.integrations.frameworks.contract import (
    MODEL,
    TOOLS,
    Asks,
    Converses,
    Everything,
    Outcome,
    Terms,
    instrumented,
)


@pytest.fixture(autouse=True, scope="module")
def _instrumentor():
    with instrumented(LlamaIndexInstrumentor()):
        yield


def new_memory():
    return ChatMemoryBuffer(token_limit=10**6, tokenizer_fn=str.split)


class TestAgent(Everything, Asks, Converses):
    def make(self, llm, **options):
        return LoopGuardAgent(tools=TOOLS, llm=llm, streaming=False, **options)

    def run(self, task, **options):
        return self.ask(task, None, **{"on_stop": None, **options})[1]

    def ask(self, task, guidance, on_stop="ask", memory=None, **options):
        memory = memory or new_memory()

        async def main():
            async with DefaultAsyncHttpxClient() as client:
                llm = OpenAI(MODEL, async_http_client=client, max_retries=0, additional_kwargs=self.llm_options)
                asked = None
                handler = self.make(llm, on_stop=on_stop, **options).run(task, memory=memory, max_iterations=50)
                async for event in handler.stream_events():
                    if isinstance(event, InputRequiredEvent):
                        asked = stop_decision(event)
                        handler.ctx.send_event(HumanResponseEvent(response=guidance or True))
                output = await handler
            answer = output.get_pydantic_model(Terms) or str(output)
            return asked, Outcome(answer, stop_decision(output), [str(each) for each in memory.get_all()])

        return asyncio.run(main())

    llm_options = {}  # noqa: RUF012

    def converse(self, tasks, on_stop):
        memory = new_memory()
        for task in tasks:
            self.ask(task, None, on_stop, memory)


class TestStreamingWorkflow(TestAgent):
    llm_options = {"stream_options": {"include_usage": True}}  # noqa: RUF012

    def make(self, llm, **options):
        return LoopGuardWorkflow([LoopGuardAgent(tools=TOOLS, llm=llm, **options)])


def test_the_structured_output_takes_its_own_call_after_the_final_answer(server):
    talk = server.begin("stuck")
    outcome = TestAgent().run(talk.task, on_stop="answer", output_cls=Terms)
    assert (outcome.answer, outcome.stop.reason, len(talk.requests)) == (Terms(days=30), "tool_repeat", 7)


def test_a_structured_output_is_not_made_up(server):
    talk = server.begin("stuck")
    outcome = TestAgent().run(talk.task, output_cls=Terms)
    assert (outcome.answer[:19], len(talk.requests)) == ("[loopguard] Stopped", 5)
