import pytest
from strands import Agent, ModelRetryStrategy, tool
from strands.models.openai import OpenAIModel
from strands.session import FileSessionManager, SnapshotSessionManager
from strands.storage import LocalFileStorage

from otel_loopguard.integrations.strands import LoopGuardHooks, stop_decision
from tests.integrations.frameworks.contract import (
    MODEL,
    TOOLS,
    Asks,
    Converses,
    Everything,
    GivesStructure,
    Outcome,
    Retries,
    Terms,
)
from tests.integrations.frameworks.model_server import ANSWER, GUIDANCE


def make_agent(on_stop=None, **options):
    tools, hooks = [tool(each) for each in TOOLS], [LoopGuardHooks(on_stop=on_stop)]
    return Agent(OpenAIModel(model_id=MODEL), tools=tools, hooks=hooks, callback_handler=None, **options)


def run(task, agent=None, on_stop=None, output_type=None, retries=False, **options):
    agent = agent or make_agent(on_stop, retry_strategy=ModelRetryStrategy(initial_delay=0) if retries else None)
    result = agent(task, structured_output_model=output_type, **options)
    assert result.stop_reason == "end_turn" or output_type
    return Outcome(result.structured_output or str(result).strip(), stop_decision(result), agent.messages)


class TestAgent(Everything, GivesStructure, Asks, Converses, Retries):
    run = staticmethod(run)

    @pytest.fixture(autouse=True)
    def _storage(self, tmp_path):
        self.folder = tmp_path

    def ask(self, task, guidance):
        paused = stored_agent(self.folder, on_stop="ask")(task)
        replies = [
            {"interruptResponse": {"interruptId": each.id, "response": guidance or True}} for each in paused.interrupts
        ]
        return stop_decision(paused), run(replies, stored_agent(self.folder, on_stop="ask"))

    def converse(self, tasks, on_stop):
        for task in tasks:  # this manager stores each message once, when it is added
            run(task, make_agent(on_stop, session_manager=FileSessionManager("1", str(self.folder))))


def stored_agent(folder, **options):
    return make_agent(session_manager=SnapshotSessionManager("1", storage=LocalFileStorage(str(folder))), **options)


def test_after_a_wrong_reply_the_run_asks_again(server):
    agent = make_agent("ask")
    [question] = agent(server.begin("stuck").task).interrupts
    with pytest.raises(Exception, match="extra_steps must be"):
        agent([{"interruptResponse": {"interruptId": question.id, "response": {"extra_steps": -1}}}])
    [question] = agent().interrupts
    assert run([{"interruptResponse": {"interruptId": question.id, "response": GUIDANCE}}], agent).answer == ANSWER


def test_a_stored_session_can_go_on(server, tmp_path):
    state = {}
    run(server.begin("stuck").task, stored_agent(tmp_path), invocation_state=state)
    restored = stored_agent(tmp_path)
    after = run(server.begin("polls").task, restored, invocation_state=state)
    assert (after.answer, after.stop, after.searches_in_history) == (ANSWER, None, 5)


@pytest.mark.parametrize("on_stop", [None, "answer"])
def test_a_structured_output_is_not_made_up(server, on_stop):
    result = make_agent(on_stop)(server.begin("fails_at_last").task, structured_output_model=Terms)
    assert (stop_decision(result).reason, result.structured_output) == ("tool_repeat", None)
