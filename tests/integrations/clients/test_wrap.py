"""`wrap`, with the real OpenAI and Anthropic clients."""

import asyncio
import gc
import json
import logging
import re
import threading
from functools import partial

import anthropic
import anyio
import httpx
import httpx2
import openai
import pytest
from openinference.instrumentation.openai import OpenAIInstrumentor

from otel_loopguard import Budget, Guard, Judge, LoopStopped, Policy, Quota, ToolPolicy, loop, stop_decision, wrap
from otel_loopguard._guard.reporter import Reply
from otel_loopguard.integrations._run import Run
from tests.integrations.clients.agents import (
    APIS,
    EVENT_LOOP,
    Chat,
    Conversations,
    Messages,
    Responses,
    StoredResponses,
)
from tests.integrations.clients.provider import ANSWER, LAST_CALL
from tests.journal.lines import objects
from tests.support.redis_server import wait_until
from tests.support.rig import ROOT

ONE_REFUND = Policy(tools={"refund": ToolPolicy(max_identical_calls=1)})


@pytest.fixture(autouse=True)
def _nothing_is_unreadable(caplog):
    yield
    assert not [each for each in caplog.get_records("call") if "could not be read" in each.getMessage()]


@pytest.fixture(params=APIS, ids=lambda api: api.__name__)
def api(request):
    return request.param


@pytest.fixture(params=["whole", "async streamed"])
def make_agent(request, api, provider):
    def make(**options):
        way = {"is_streamed": "streamed" in request.param, "is_async": "async" in request.param}
        return api(provider.url, partial(wrap, **options), **way)

    return make


@pytest.mark.parametrize("make_agent", ["whole", "streamed", "async", "async streamed"], indirect=True)
def test_a_stuck_loop_is_advised_and_stopped_and_the_user_can_go_on(make_agent, provider):
    agent = make_agent()
    agent.run("stuck", steps=0)
    while (stop := stop_decision(agent.ask())) is None:  # each request is sent twice
        agent.go_on(steps=1)
        assert len(agent.ran) < 9
    asked = len(provider.requests)
    assert stop.reason == stop_decision(agent.go_on()).reason == "tool_repeat"
    assert agent.text.startswith("[loopguard] Stopped (tool_repeat).")
    assert len(provider.requests) == asked
    assert provider.advice_counts == [0] * 6 + [1] * (asked - 6)

    assert stop_decision(agent.run("healthy")) is None
    assert (agent.text, provider.refusals) == (ANSWER, [])


def test_a_healthy_loop_is_left_alone(make_agent, provider):
    agent = make_agent()
    assert stop_decision(agent.run("healthy")) is None
    assert (agent.text, len(agent.ran)) == (ANSWER, 6)
    assert "loopguard" not in json.dumps(provider.requests)


def test_usage_is_counted(make_agent):
    stop = stop_decision(make_agent(policy=Policy(budget=Budget(max_tokens=300))).run("healthy"))
    assert (stop.reason, stop.totals.steps, stop.totals.tokens, stop.totals.estimated_tokens) == (
        "max_tokens",
        3,
        330,
        0,
    )
    assert stop.totals.cost_usd > 0


@pytest.mark.parametrize("script", ["stuck", "never_answers", "fails_at_last"])
def test_on_stop_answer_makes_one_call_with_the_tools_forbidden(make_agent, provider, script):
    agent = make_agent(on_stop="answer")
    assert stop_decision(agent.run(script)).reason == "tool_repeat"
    assert agent.text == ANSWER if script == "stuck" else agent.text.startswith("[loopguard] Stopped")
    assert [LAST_CALL in json.dumps(each) for each in provider.requests[-2:]] == [False, True]
    assert provider.requests[-1]["tool_choice"] in ("none", {"type": "none"})
    assert stop_decision(agent.run("healthy")) is None
    assert provider.refusals == ["no answer"] * (script == "fails_at_last")


def test_on_stop_raise(make_agent):
    agent = make_agent(on_stop="raise")
    with pytest.raises(LoopStopped, match="tool_repeat"):
        agent.run("stuck")
    with pytest.raises(LoopStopped) as raised:
        agent.ask()
    assert raised.value.decision.should_stop
    assert stop_decision(agent.run("healthy")) is None


def test_a_stop_that_comes_during_a_call_keeps_its_tool_from_running(make_agent, provider):
    warnings = []
    guard = Guard(on_decision=warnings.append)
    agent = make_agent(guard=guard, on_stop="answer")
    agent.run("stuck", steps=4)
    provider.in_step = threading.Barrier(1, lambda: guard.stop(loop_id=warnings[0].loop_id))
    assert (stop_decision(agent.go_on()).reason, len(agent.ran)) == ("manual", 4)
    provider.in_step = None
    assert (stop_decision(agent.run("healthy")), provider.refusals) == (None, [])


def test_a_stop_keeps_its_excerpt(provider):
    agent = Chat(provider.url, partial(wrap, policy=Policy(record_excerpts=True)))
    assert stop_decision(agent.run("stuck")).excerpt.result == "Nothing found."


def test_a_policy_for_each_request_leaves_no_threads_behind(tmp_path, monkeypatch, provider):
    monkeypatch.setenv("LOOPGUARD_JOURNAL", str(tmp_path / "loops.jsonl"))
    own = Policy(budget=Budget(max_steps=777))  # another test's policy would bring that test's guard
    kept, plain = Chat(provider.url, partial(wrap, policy=own)), openai.OpenAI(api_key="none")
    before = set(threading.enumerate())
    for steps in range(1, 150):
        wrap(plain, policy=Policy(budget=Budget(max_steps=steps)))
        gc.collect(1)
    assert set(threading.enumerate()) <= before
    kept.run("stuck")
    wait_until(lambda: "tool_repeat" in (tmp_path / "loops.jsonl").read_text())


@pytest.mark.parametrize("script", ["stuck", "refunds_again", "refunds_twice_at_once"])
def test_a_conversation_that_openai_keeps_goes_on_after_a_stop_or_a_refusal(provider, script):
    agent = Conversations(provider.url, partial(wrap, policy=ONE_REFUND))
    agent.run(script)
    assert (stop_decision(agent.run("healthy")), provider.refusals) == (None, [])
    answered = [each["call_id"] for each in provider.requests[-1]["input"] if "output" in each]
    assert answered == list(dict.fromkeys(answered))


def replying(*outputs, **fields):
    """A wrapped client's HTTP client, which gives these outputs of the Responses API in turn."""
    replies = ({"id": f"resp_{number}", "output": output, **fields} for number, output in enumerate(outputs))
    return httpx.Client(transport=httpx.MockTransport(lambda _: httpx.Response(200, json=next(replies))))


def call_of(name, call_id):
    return {"type": "function_call", "call_id": call_id, "name": name, "arguments": "{}"}


def test_an_empty_reply_is_not_taken_for_the_one_before(provider):
    http_client = replying([call_of("refund", "call_a1b2c3d4")], [])
    agent = Responses(provider.url, partial(wrap, policy=ONE_REFUND), http_client=http_client)
    assert (stop_decision(agent.run("any")), agent.ran) == (None, ["refund"])


def test_calls_whose_id_is_their_tools_name_are_told_apart(provider):
    http_client = replying(*[[call_of("search_the_docs", "search_the_docs_0")]] * 20)
    agent = Responses(provider.url, partial(wrap, guard=Guard()), http_client=http_client)
    assert (stop_decision(agent.run("any")).reason, len(agent.ran)) == ("tool_repeat", 5)


def test_a_reply_that_is_made_in_the_background_counts_by_the_next_request(provider, caplog):
    agent = Responses(provider.url, partial(wrap, guard=Guard()), http_client=replying(*[[]] * 5, status="queued"))
    for step in range(5):
        assert stop_decision(agent.ask()) is None
        agent.history.append(call_of("search", f"call_later_{step}"))
        agent.add_results([(f"call_later_{step}", "Nothing found.")])
    assert stop_decision(agent.ask()).totals.steps == 5
    assert caplog.text.count("made in the background") == 1
    caplog.clear()


def test_an_async_callback_runs_on_the_hosts_event_loop_with_a_judge_too(provider):
    event_loops = []

    async def on_decision(decision):
        event_loops.append(asyncio.get_running_loop())

    guard = Guard(Policy(judge=Judge(ask=str, wait_seconds=30)), on_decision=on_decision)
    Chat(provider.url, partial(wrap, guard=guard), is_async=True).run("stuck")
    assert set(event_loops) == {EVENT_LOOP}


def test_on_stop_gives_the_words(make_agent):
    agent = make_agent(on_stop=lambda stop: f"Sorry: {stop.reason}")
    assert stop_decision(agent.run("stuck")).should_stop
    assert agent.text == "Sorry: tool_repeat"


@pytest.mark.parametrize(("script", "reason"), [("refunds_again", "refused_calls"), ("refunds_twice_at_once", None)])
def test_a_limited_tool_runs_once_in_a_turn(make_agent, provider, script, reason):
    agent = make_agent(policy=ONE_REFUND)
    for turn in (1, 2):
        stop = stop_decision(agent.run(script))
        assert (agent.ran, stop and stop.reason) == (["refund", "search"] * turn, reason)
    assert provider.refusals == []


@pytest.mark.parametrize("loop_id", [None, "retried-job"])
def test_a_limited_tool_runs_once_when_a_turn_is_retried_and_again_after_a_reset(make_rig, provider, loop_id):
    rig = make_rig(ONE_REFUND)

    def refunds():
        agent = Chat(provider.url, wrap)
        with rig.agent():
            agent.run("refunds_again", steps=1)
        return agent.ran.count("refund")

    with loop("support", loop_id=loop_id):
        assert [refunds(), refunds()] == [1, 0]
        rig.guard.reset(loop_id=loop_id)
        assert refunds() == 1


def test_the_same_words_in_a_later_turn_may_make_a_limited_call_again(make_rig, provider, api):
    agent = api(provider.url, wrap)
    with make_rig(ONE_REFUND).span():
        for _ in range(3):
            agent.run("refunds_twice_at_once")
    assert agent.ran.count("refund") == 3


@pytest.mark.parametrize(("attributes", "requests"), [({"tenant": "acme"}, 3), ({}, 7)])
def test_a_quotas_key_comes_from_the_spans_around_or_is_said_to_be_missing(rig, provider, caplog, attributes, requests):
    policy = Policy(quotas=[Quota(per="tenant", max_tokens=300)])
    with rig.span(attributes=attributes):
        Chat(provider.url, partial(wrap, policy=policy)).run("healthy")
    assert (len(provider.requests), caplog.text.count("has no tenant")) == (requests, int(not attributes))


def test_going_back_in_a_turn_charges_no_step_to_a_quota_again(provider):
    agent = Chat(provider.url, partial(wrap, guard=Guard(Policy(quotas=[Quota(max_steps=11)]))))
    agent.run("healthy", steps=6)
    del agent.history[7:]
    assert stop_decision(agent.go_on()) is None


def test_going_back_in_a_turn_charges_no_step_to_the_loop_around_again(rig, provider):
    with loop("support", policy=Policy(budget=Budget(max_tokens=10**6))) as run:
        agent = Chat(provider.url, wrap)
        agent.run("healthy", steps=6)
        del agent.history[7:]
        agent.go_on()
        totals = run.decision.totals
    assert (totals.steps, totals.tool_calls, totals.tokens) == (10, 8, 1100)


def test_going_back_in_a_turn_uses_up_no_limited_call(make_rig, provider):
    with make_rig(Policy(tools={"refund": ToolPolicy(max_identical_calls=2)})).span():
        agent = Chat(provider.url, wrap)
        agent.run("refunds_again", steps=2)
        resource, request = agent.request()
        resource.create(**request, stream=True).close()
        del agent.history[3:]
        assert (stop_decision(agent.go_on()), agent.ran.count("refund")) == (None, 2)


@pytest.mark.parametrize("kind", [Chat, Responses, Messages])
def test_advice_stays_where_it_was_after_each_restart(kind, provider):
    agent = kind(provider.url)
    plain = agent.client
    for script in ("stuck", "healthy"):
        agent.run(script, steps=0)
        for _ in range(7):
            agent.client = wrap(plain, guard=Guard(), on_stop="answer")
            if stop_decision(agent.go_on(steps=1)):
                break
    assert (agent.text, provider.refusals, provider.advice_counts[-1]) == (ANSWER, [], 1)


def test_lost_advice_does_not_cost_the_conversation(provider):
    agent = Messages(provider.url, partial(wrap, guard=Guard()))
    agent.run("stuck", steps=4)
    agent.client = wrap(agent.client, guard=Guard(Policy(detectors=[])))
    agent.go_on()
    assert agent.text == ANSWER
    assert provider.requests[-1]["thinking"]["block_binding"] == {"prefix_mismatch_behavior": "drop_block"}


def test_a_retry_counts_once_and_keeps_its_advice(api, provider):
    provider.failures = [None, 500, None, None, 500, 500]
    stop = stop_decision(api(provider.url, wrap).run("stuck"))
    assert stop.totals.steps == stop.totals.tool_calls == len(provider.requests)
    assert provider.advice_counts[:4] == [0, 0, 0, 1]


def test_observe_mode_changes_nothing(api, provider):
    decisions = []
    guard = Guard(Policy(mode="observe"), on_decision=decisions.append)
    assert stop_decision(api(provider.url, partial(wrap, guard=guard)).run("stuck")) is None
    assert "loopguard" not in json.dumps(provider.requests)
    assert [each.action for each in decisions] == ["warn", "stop"]


def test_a_quota_turns_a_new_conversation_away(provider):
    guard = Guard(Policy(quotas=[Quota(max_tokens=100, window="day")]))
    Chat(provider.url, partial(wrap, guard=guard)).run("healthy")
    assert stop_decision(Chat(provider.url, partial(wrap, guard=guard)).run("healthy")).reason == "quota"
    assert len(provider.requests) == 1


@pytest.mark.parametrize(("error", "is_paid"), [(httpx2.ReadTimeout, True), (httpx2.ConnectTimeout, False)])
def test_a_call_that_times_out_is_charged(error, is_paid):
    def fail(request):
        raise error("timed out")

    guard, http = Guard(Policy(quotas=[Quota(max_tokens=100)])), httpx2.Client(transport=httpx2.MockTransport(fail))
    with pytest.raises(openai.APITimeoutError):
        Chat("http://127.0.0.1", partial(wrap, guard=guard), http_client=http, max_retries=0).run("healthy")
    assert guard.should_stop(loop_id="next") is is_paid


@pytest.mark.parametrize("kind", [Chat, Responses, Messages])
def test_a_stream_that_a_disconnect_cancels_is_charged_for_its_text(kind, provider, monkeypatch):
    judge = Judge(ask=str, wait_seconds=1)  # so that the guard works in threads, as with Redis
    guard = Guard(Policy(quotas=[Quota(max_tokens=4000)], judge=judge))
    agent = kind(provider.url, partial(wrap, guard=guard), is_async=True)
    agent.run("healthy", steps=6)
    resource, request = agent.request()

    async def read_a_little():
        with anyio.CancelScope() as scope:
            async with await resource.create(**request, stream=True) as stream:
                async for event in stream:
                    if "done.All" in event.model_dump_json():
                        scope.cancel()
                        await anyio.sleep_forever()

    monkeypatch.setattr("tests.integrations.clients.provider._halves", lambda text: [text * 3000])
    provider.may_go_on = threading.Event()
    EVENT_LOOP.run_until_complete(read_a_little())
    provider.may_go_on.set()
    assert guard.should_stop(loop_id="next")


@pytest.mark.parametrize("kind", [Chat, Responses, Messages])
def test_a_stream_is_passed_on_as_it_comes(kind, provider):
    agent = kind(provider.url, partial(wrap, policy=ONE_REFUND))
    agent.run("healthy", steps=6)
    resource, request = agent.request()
    provider.may_go_on = threading.Event()
    stream = resource.create(**request, stream=True)
    for event in stream:
        if "All " in event.model_dump_json():
            provider.may_go_on.set()
    assert provider.may_go_on.is_set()
    assert stop_decision(stream) is None


@pytest.mark.parametrize("kind", [Chat, Responses, Messages])
@pytest.mark.parametrize(("script", "reason"), [("stuck", "tool_repeat"), ("refunds_twice_at_once", None)])
def test_a_stream_that_is_left_unread_is_no_step_and_uses_up_no_call(kind, provider, script, reason):
    agent = kind(provider.url, partial(wrap, policy=ONE_REFUND))
    agent.run(script, steps=0)
    for _ in range(6 if reason else 2):
        resource, request = agent.request()
        resource.create(**request, stream=True).close()
        stop = stop_decision(agent.go_on(steps=1))
    assert (stop and stop.reason, agent.ran.count("refund")) == (reason, int(not reason))


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("has_thread", [False, True])
def test_anthropics_tool_runner(provider, has_thread, is_streamed):
    refunds = []

    @anthropic.beta_tool
    def search(query: str) -> str:
        """Search."""
        return "Nothing found."

    @anthropic.beta_tool
    def refund(order: str) -> str:
        """Refund."""
        refunds.append(order)
        return "Done."

    def run(script):
        task = [{"role": "user", "content": f"Find it. [{script}]"}]
        options = {"tools": [search, refund], "stream": is_streamed} | ({} if has_thread else {"thread": False})
        return client.beta.messages.tool_runner(model="m", max_tokens=9, messages=task, **options).until_done()

    client = wrap(anthropic.Anthropic(base_url=provider.url, api_key="none"), policy=ONE_REFUND, on_stop="answer")
    assert stop_decision(run("stuck")).reason == "tool_repeat"
    assert (provider.advice_counts, provider.refusals) == ([0, 0, 0, 1, 1, 1], [])
    assert provider.requests[-1]["tool_choice"] == {"type": "none"}
    assert (stop_decision(run("refunds_twice_at_once")), refunds) == (None, ["7"])


@pytest.mark.parametrize("http", [httpx, httpx2])
def test_the_users_own_http_client_and_settings_are_kept(provider, http):
    seen = []
    own = http.Client(event_hooks={"request": [seen.append]}, headers={"x-team": "a"})
    agent = Chat(provider.url, wrap, http_client=own, timeout=7)
    agent.client = agent.client.with_options(max_retries=0)
    gc.collect()
    assert stop_decision(agent.run("stuck"))
    assert len(seen) == len(provider.requests)
    assert {(each.extensions["timeout"]["read"], each.headers["x-team"]) for each in seen} == {(7, "a")}
    agent.client.close()
    assert own.is_closed


def test_a_request_that_cannot_be_read_passes_through_and_that_is_said_once(caplog):
    bodies = []

    def answer(request):
        bodies.append(json.loads(request.content))
        return httpx2.Response(200, json={"id": "theirs"})

    plain = openai.OpenAI(
        api_key="none", base_url="http://127.0.0.1", http_client=httpx2.Client(transport=httpx2.MockTransport(answer))
    )
    client = wrap(plain, guard=Guard())
    with caplog.at_level(logging.WARNING):
        assert [client.chat.completions.create(model="m", messages=[7]).id for _ in range(2)] == ["theirs"] * 2
    assert bodies == [{"model": "m", "messages": [7]}] * 2
    assert caplog.text.count("could not be read") == 1
    caplog.clear()


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("kind", [Chat, StoredResponses])
def test_with_an_instrumentor_each_call_counts_once(provider, rig, kind, is_streamed):
    instrumentor = OpenAIInstrumentor()
    instrumentor.instrument(tracer_provider=rig.provider)
    try:
        with rig.named("support"):
            agent = kind(provider.url, wrap, is_streamed=is_streamed)
            agent.options = {"stream_options": {"include_usage": True}} if is_streamed and kind is Chat else {}
            agent.run("healthy")
            totals = rig.guard.decision().totals
        assert (totals.steps, totals.tool_calls, totals.tokens) == (7, 6, 770)
        agent.run("healthy")
    finally:
        instrumentor.uninstrument()
    assert rig.total("loopguard.tokens") == 2 * 770


def test_turns_are_listed_under_their_model(provider, tmp_path):
    guard = Guard(journal=(journal := tmp_path / "loops.jsonl"))
    for api in (Chat, Chat, Messages):
        api(provider.url, partial(wrap, guard=guard)).run("stuck")
    guard.flush()
    agents = objects(journal, "report")[0]["agents"]
    assert {each["name"]: each["stopped"] for each in agents} == {"gpt-4o-mini": 2, "claude-opus-4-6": 1}


def test_it_stands_back_under_a_hook(provider):
    guard = Guard()
    with Run(guard, "agent", None).model_call(Reply()):
        assert stop_decision(Chat(provider.url, partial(wrap, guard=guard)).run("stuck")) is None


def test_wrong_arguments_are_refused():
    client = openai.OpenAI(api_key="none")
    with pytest.raises(TypeError, match="openai or anthropic"):
        wrap(object())
    with pytest.raises(TypeError, match="not both"):
        wrap(client, policy=Policy(), guard=Guard())
    with pytest.raises(ValueError, match="on_stop"):
        wrap(client, on_stop="ask")


def test_the_manuals_programs(provider, monkeypatch, capsys):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{provider.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    tools = [{"type": "function", "function": {"name": "search"}}]
    names = {"task": "Find it. [stuck]", "tools": tools, "run_tool": lambda call: "Nothing found."}
    page = (ROOT / "docs" / "clients.md").read_text(encoding="utf-8")
    for program in re.findall(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL):
        exec(program, names)
    assert capsys.readouterr().out.startswith("Stopped: tool_repeat\nstop [loopguard]")
