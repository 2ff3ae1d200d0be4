"""`LoopGuardGuardrail` in the real proxy. Two of them share a Redis, as workers do, and take requests in turn."""

import itertools
import json
import subprocess
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest
import yaml

from otel_loopguard import stop_decision
from tests.integrations.clients.agents import APIS, Chat, Messages, Responses, StoredResponses, calls_by_choice
from tests.integrations.clients.provider import ANSWER
from tests.integrations.clients.proxy import proxies, write_config
from tests.journal.lines import objects
from tests.support.redis_server import RedisServer, wait_until
from tests.support.rig import ROOT

EXAMPLE = ROOT / "examples" / "gateway" / "config.yaml"
POLICIES = {
    "limits": "[budget]\nmax_tokens = 1000\n[tools.refund]\nmax_identical_calls = 1\n",
    "quotas": "".join(
        f'[[quotas]]\nper = "{per}"\nmax_tokens = {tokens}\nwindow = "day"\n'
        for per, tokens in {"user.id": 200, "litellm.team": 500, "litellm.key": 300}.items()
    ),
    "blind": "[tools.search]\nexempt = true\n",
}
# Virtual keys need a database, so a key here is its own record: "sk-TEAM-USER".
AUTH = """
from litellm.proxy._types import UserAPIKeyAuth

async def check(request, api_key):
    _, team, user = api_key.split("-", 2)
    return UserAPIKeyAuth(api_key=api_key, team_id=team, user_id=user)
"""


@pytest.fixture(scope="module")
def redis(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture(scope="module")
def all_proxies(_provider, redis, tmp_path_factory):
    folder = tmp_path_factory.mktemp("proxy")
    guardrails = {"plain": {}, "answer": {"on_stop": "answer"}, "raise": {"on_stop": "raise"}}
    for name, text in POLICIES.items():
        (folder / f"{name}.toml").write_text(f"version = 1\n{text}")
        guardrails[name] = {"policy": f"{name}.toml"}
    guardrails = {name: {**own, "redis_url": f"{redis.url}?socket_timeout=5"} for name, own in guardrails.items()}
    guardrails |= {"alone": {}, "blind": {"policy": "blind.toml"}, "journal": {"journal": "loops.jsonl"}}
    (folder / "keys.py").write_text(AUTH)
    config = write_config(folder, _provider.url, guardrails, custom_auth="keys.check")
    with proxies(folder, config, config, EXAMPLE) as started:
        yield started
    lines = [line for each in started for line in each.log.read_text().splitlines()]
    assert [line for line in lines if "could not be read" in line or "Skipping guardrail" in line] == []


@pytest.fixture
def workers(all_proxies):
    return all_proxies[:2]


@pytest.fixture
def make_agent(workers):
    def make(api, guardrail="plain", *, session=None, urls=None, **options):
        agent, turns = (
            api(workers[0].url, max_retries=0, **options),
            itertools.cycle(urls or [each.url for each in workers]),
        )
        headers = {"x-litellm-session-id": session} if session else {}
        agent.options = {"extra_body": {"guardrails": [guardrail]}, "extra_headers": headers}
        request = agent.request

        def to_the_next_worker():
            agent.client.base_url = next(turns) + ("" if api is Messages else "/v1")
            return request()

        agent.request = to_the_next_worker
        return agent

    return make


def every_way(test):
    test = pytest.mark.parametrize("is_streamed", [False, True], ids=["whole", "streamed"])(test)
    return pytest.mark.parametrize("api", APIS)(test)


@every_way
def test_a_stuck_loop_is_advised_and_stopped_and_a_healthy_one_is_left_alone(make_agent, provider, api, is_streamed):
    agent = make_agent(api, is_streamed=is_streamed)
    agent.run("stuck", steps=5)
    assert stop_decision(agent.ask()).reason == stop_decision(agent.go_on()).reason == "tool_repeat"
    assert provider.advice_counts == [0, 0, 0, 1, 1]
    if api is StoredResponses:
        agent = make_agent(api, is_streamed=is_streamed)
    assert stop_decision(agent.run("healthy")) is None
    assert (agent.text, provider.refusals) == (ANSWER, [])
    assert not any("block_binding" in json.dumps(each) for each in provider.requests)


@every_way
def test_on_stop_answer(make_agent, provider, api, is_streamed):
    agent = make_agent(api, "answer", is_streamed=is_streamed)
    assert stop_decision(agent.run("stuck")).reason == "tool_repeat"
    assert (agent.text, provider.refusals) == (ANSWER, [])
    assert provider.requests[-1]["tool_choice"] in ("none", {"type": "none"})


@pytest.mark.parametrize("api", [Chat, Responses, Messages])
def test_on_stop_raise(make_agent, api):
    with pytest.raises((openai.BadRequestError, anthropic.BadRequestError), match="tool_repeat"):
        make_agent(api, "raise").run("stuck")


@every_way
def test_a_limited_tool_runs_once(make_agent, provider, api, is_streamed):
    for script, reason in {"refunds_again": "refused_calls", "refunds_twice_at_once": None}.items():
        agent = make_agent(api, "limits", is_streamed=is_streamed)
        stop = stop_decision(agent.run(script))
        assert (agent.ran, stop and stop.reason, provider.refusals) == (["refund", "search"], reason, [])


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_limited_call_is_in_one_choice_only(make_agent, is_streamed):
    agent = make_agent(Chat, "limits", is_streamed=is_streamed)
    agent.options["n"] = 5
    reply = agent.run("refunds_in_other_choices", steps=1)
    assert calls_by_choice(reply) == [["search"], [], ["refund"], ["search"], []]
    assert reply.choices[1].message.content == ANSWER


@every_way
def test_a_sessions_turns_share_its_budget(make_agent, provider, api, is_streamed):
    session = str(uuid.uuid4())
    agents = [make_agent(api, "limits", session=session, is_streamed=is_streamed) for _ in range(2)]
    stops = [stop_decision(each.run("healthy")) for each in agents]
    assert [stop and stop.should_stop for stop in stops] == [None, True]
    assert len(provider.requests) == 10


def test_another_key_cannot_reach_a_session(make_agent):
    for key in ("sk-red-ann", "sk-blue-bob"):
        assert stop_decision(make_agent(Chat, "limits", session="session-one", api_key=key).run("healthy")) is None


def test_a_stuck_sub_agent_does_not_stop_its_parent(make_agent):
    parent, helper = (make_agent(Messages, session="shared-session") for _ in range(2))
    helper.options["extra_headers"]["x-claude-code-agent-id"] = "helper"
    parent.run("healthy", steps=2)
    assert stop_decision(helper.run("stuck")).reason == "tool_repeat"
    assert stop_decision(parent.go_on()) is None


def test_quotas_by_user_key_and_team(make_agent, provider):
    def requests_allowed(key, user):
        provider.clear()
        agent = make_agent(Chat, "quotas", api_key=key)
        agent.options["user"] = user
        assert stop_decision(agent.run("healthy")).reason == "quota"
        return len(provider.requests)

    callers = [
        ("sk-a-1", "ann"),
        ("sk-a-1", "ann"),
        ("sk-a-1", "bob"),
        ("sk-a-2", "cy"),
        ("sk-a-3", "di"),
        ("sk-b-4", "ed"),
    ]
    assert list(itertools.starmap(requests_allowed, callers)) == [2, 0, 1, 2, 0, 2]


def test_a_call_that_times_out_is_charged(make_agent, provider):
    agent = make_agent(Chat, "quotas", api_key="sk-patient-ivy")
    agent.options["extra_body"] |= {"timeout": 0.2, "num_retries": 0}
    provider.in_step = never = threading.Event()
    with pytest.raises(openai.APIStatusError):
        agent.run("healthy")
    never.set()
    del agent.options["extra_body"]["timeout"]
    assert stop_decision(agent.go_on(steps=1)).reason == "quota"


def test_workers_without_redis_give_the_same_advice(make_agent, provider):
    assert stop_decision(make_agent(Chat, "alone").run("stuck")).reason == "tool_repeat"
    assert (provider.advice_counts, provider.refusals) == ([0, 0, 0, 1, 1], [])


def test_lost_advice_does_not_cost_the_conversation(make_agent, provider):
    agent = make_agent(Messages)
    agent.run("stuck", steps=4)
    agent.options["extra_body"] = {"guardrails": ["blind"]}
    agent.go_on()
    assert (agent.text, provider.refusals) == (ANSWER, [])


def test_codexs_summary_request_is_not_stopped(make_agent):
    agent = make_agent(Responses)
    agent.run("stuck", steps=5)
    agent.options["extra_headers"]["x-codex-turn-metadata"] = '{"request_kind": "compaction"}'
    assert stop_decision(agent.ask()) is None


def test_calling_a_request_a_summary_does_not_pass_a_quota(make_agent):
    agent = make_agent(Responses, "quotas", api_key="sk-summaries-sue")
    assert stop_decision(agent.run("healthy")).reason == "quota"
    agent.options["extra_headers"]["x-codex-turn-metadata"] = '{"request_kind": "compaction"}'
    with pytest.raises(openai.BadRequestError, match="quota"):
        agent.ask()
    agent.options["extra_headers"]["x-codex-turn-metadata"] = "[1]"
    assert stop_decision(agent.ask()).reason == "quota"


def test_requests_that_share_a_call_id_are_each_counted(make_agent, workers, provider):
    agents = [make_agent(Chat, "quotas", api_key="sk-ids-ida", urls=[workers[0].url]) for _ in range(3)]
    for agent in agents:
        agent.options["extra_headers"]["x-litellm-call-id"] = "the-same"
    provider.in_step = threading.Barrier(2)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda agent: agent.run("healthy", steps=1), agents[:2]))
    provider.in_step = None
    assert stop_decision(agents[2].run("healthy", steps=1)).reason == "quota"


def test_a_session_has_a_name_in_the_report(make_agent, workers):
    make_agent(Chat, "journal", session="listed", urls=[workers[0].url]).run("healthy")
    journal = workers[0].log.with_name("loops.jsonl")
    wait_until(lambda: journal.exists() and "loop_end" in journal.read_text())
    assert {each["name"] for each in objects(journal, "report")[0]["agents"]} == {"session", "gpt-4o-mini"}


def test_redis_holds_no_content(make_agent, redis):
    make_agent(StoredResponses).run("healthy")
    values = [redis.client.hget(name, "bookmark") for name in redis.key_names() if "{step:" in name]
    assert values
    assert not [value for value in values if b"tides" in value or b"refund policy" in value]


def test_a_request_does_not_fail_with_redis(make_agent, redis, workers):
    redis.kill()
    assert stop_decision(make_agent(Chat, urls=[workers[0].url]).run("stuck")).reason == "tool_repeat"
    redis.start()


def test_the_example_stops_the_node_agent(all_proxies):
    manual = (ROOT / "docs" / "clients.md").read_text(encoding="utf-8").partition("```yaml\n")[2].partition("```")[0]
    assert yaml.safe_load(manual)["guardrails"] == yaml.safe_load(EXAMPLE.read_text())["guardrails"]
    command = ["env", f"GATEWAY_URL={all_proxies[2].url}", "node", ROOT / "examples" / "node_agent" / "gateway.js"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    *steps, last = result.stdout.splitlines() or [result.stderr]
    assert last.startswith("[loopguard] Stopped (tool_repeat)")
    assert (len(steps), result.returncode) == (5, 1)
