"""A wrapped client's limited calls, when the program checks them too, and when a reply has several choices."""

import subprocess
import sys
import uuid
from functools import partial

import pytest

from otel_loopguard import Guard, Policy, ToolPolicy, check_call, loop, stop_decision, wrap
from tests.integrations.clients.agents import SCHEMA, Chat, calls_by_choice
from tests.integrations.clients.provider import ANSWER
from tests.support.redis_server import RedisServer

ONE_REFUND = Policy(tools={"refund": ToolPolicy(max_identical_calls=1)})
WORKER = """
import sys
from opentelemetry.sdk.trace import TracerProvider
from otel_loopguard import LoopGuardProcessor, Policy, ToolPolicy, check_call

provider, policy = TracerProvider(), Policy(tools={"refund": ToolPolicy(max_identical_calls=1)})
provider.add_span_processor(LoopGuardProcessor(policy, redis_url=sys.argv[1]))
for _ in range(2):
    with provider.get_tracer("worker").start_as_current_span("job", attributes={"gen_ai.conversation.id": sys.argv[2]}):
        print(check_call("refund", {"order": 7}).allowed)
"""


def may_refund(**options):
    return check_call("refund", {"order": 7}, **options)


@pytest.fixture(params=["trace", "loop", "joined loop", "agent", "conversation"])
def around(request, make_rig):
    rig, name = make_rig(ONE_REFUND), uuid.uuid4().hex
    ways = {
        "trace": rig.span,
        "loop": partial(loop, "support"),
        "joined loop": partial(loop, "support", loop_id=name),
        "agent": rig.agent,
        "conversation": partial(rig.span, attributes={"gen_ai.conversation.id": name}),
    }
    with ways[request.param]():
        yield


@pytest.mark.parametrize("has_default", [False, True])
def test_the_programs_own_check_is_of_the_same_call_once_in_each_turn(provider, around, has_default, monkeypatch):
    if has_default:
        monkeypatch.setitem(SCHEMA, "properties", {"order": {"default": 7}})
    agent = Chat(provider.url, wrap)
    for _ in range(2):
        agent.run("refunds_again", steps=1)
        assert [may_refund().allowed, may_refund().allowed] == [True, False]
        assert stop_decision(agent.go_on()).reason == "refused_calls"


def test_a_check_after_the_calls_result_is_of_a_second_call(provider, around):
    agent = Chat(provider.url, wrap)
    agent.run("refunds_twice_at_once", steps=1)
    agent.go_on()
    assert (agent.text, may_refund().allowed) == (ANSWER, False)


def test_the_programs_release_gives_the_clients_claim_back(provider, around):
    agent = Chat(provider.url, wrap)
    agent.run("refunds_again", steps=1)
    may_refund().release()
    agent.go_on(steps=2)
    assert (agent.ran, may_refund().allowed, may_refund().allowed) == (["refund", "search", "refund"], True, False)


def test_a_check_from_outside_the_trace_is_of_the_same_call(provider, make_rig):
    rig = make_rig(ONE_REFUND)
    with rig.span() as span:
        Chat(provider.url, wrap).run("refunds_again", steps=1)
        check = partial(Guard(ONE_REFUND).check_call, "refund", {"order": 7}, span.get_span_context().trace_id)
        assert [check().allowed, check().allowed] == [True, False]


def test_a_workers_check_is_of_the_same_call(provider, make_rig, tmp_path):
    conversation = {"gen_ai.conversation.id": uuid.uuid4().hex}
    with RedisServer(tmp_path) as redis:
        url = f"{redis.url}?socket_timeout=30"
        with make_rig(ONE_REFUND, redis_url=url).span(attributes=conversation):
            Chat(provider.url, wrap).run("refunds_again", steps=1)
        worker = subprocess.run([sys.executable, "-c", WORKER, url, *conversation.values()], capture_output=True)
    assert worker.stdout.split() == [b"True", b"False"], worker.stderr


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_limited_call_is_in_one_choice_only(provider, is_streamed):
    agent = Chat(provider.url, partial(wrap, policy=ONE_REFUND), is_streamed=is_streamed)
    agent.options["n"] = 5
    reply = agent.run("refunds_in_other_choices", steps=1)
    assert calls_by_choice(reply) == [["search"], [], ["refund"], ["search"], []]
    assert reply.choices[1].message.content == ANSWER
    assert (reply.choices[4].finish_reason, "was refused" in reply.choices[4].message.content) == ("stop", True)
    assert (stop_decision(agent.go_on()), agent.text) == (None, ANSWER)


@pytest.mark.parametrize("is_streamed", [False, True])
def test_many_choices_stop_no_run_and_a_stop_leaves_a_call_in_none(provider, is_streamed):
    agent = Chat(provider.url, partial(wrap, policy=ONE_REFUND), is_streamed=is_streamed)
    agent.options["n"] = 8
    reply = agent.run("refunds_again")
    assert (agent.ran, stop_decision(reply).reason) == (["refund", "search"], "refused_calls")
    assert calls_by_choice(reply) == [[]] * 8


def test_a_run_that_goes_on_from_another_choice_counts_the_step_once(provider, rig):
    agent = Chat(provider.url, wrap)
    agent.options["n"] = 2
    agent.run("healthy", steps=0)
    with loop("support") as run:
        for _ in range(3):
            reply = agent.ask()
            del reply.choices[0]
            agent.add_results([(call_id, f"About {given}") for call_id, _, given in agent.keep(reply)])
        assert run.decision.totals.steps == 3
