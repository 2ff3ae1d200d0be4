"""A judge behind an OpenAI-compatible endpoint, in a program and in the commands."""

import json
import socket
import threading

import pytest

from otel_loopguard import Judge, Policy, PolicyError, Price, load_policy
from tests.judge.agents import ADVICE, NOT_STUCK, REASON, STUCK, Asked, completion, endpoint, judged_by, opinion, run
from tests.replay.recordings import command, finished, json_of, protobuf
from tests.serve.scenes import Server
from tests.support.rig import wait_for


def policy_file(folder, url):
    (folder / "policy.toml").write_text(f'[judge]\nmodel = "small"\nbase_url = "{url}"\n')
    return folder / "policy.toml"


@pytest.fixture
def recording(rig, tmp_path):
    run(rig, steps=12)
    (tmp_path / "spans.pb").write_bytes(protobuf(finished(rig)))
    return tmp_path / "spans.pb"


def test_its_usage_is_counted_apart(make_rig, monkeypatch, tmp_path):
    monkeypatch.setenv("LOOPGUARD_JUDGE_API_KEY", "key")
    with endpoint(lambda _: completion(STUCK)) as (url, requests):
        judge = Judge(model="small", base_url=url, wait_seconds=60)
        policy = Policy(judge=judge, prices={"small": Price(input=10, output=100)})
        rig = make_rig(policy, journal=tmp_path / "journal.jsonl")
        stop = run(rig)[-1]
    assert [(path, key, body["model"]) for path, key, body in requests] == [
        ("/v1/chat/completions", "Bearer key", "small")
    ] * 2
    assert (stop.reason, stop.totals.tokens, rig.total("loopguard.tokens")) == ("judged_stuck", 990, 990)
    totals = [rig.total(f"loopguard.judge.{name}") for name in ("calls", "tokens", "cost.usd")]
    assert totals == [2, 2100, pytest.approx(0.03)]
    rig.guard.flush()
    report = command("report", tmp_path / "journal.jsonl").stdout
    assert "used 990 tokens" in report
    assert "the judge used 2,100 tokens and $0.0300 in 2 calls" in report


def test_a_server_that_refuses_the_options_is_asked_without_them_and_gets_no_key_of_openais(make_rig, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "key")
    with endpoint(lambda body: (400, "{}") if "response_format" in body else completion(STUCK)) as (url, requests):
        assert run(make_rig(judged_by(base_url=url, model="small")))[-1].reason == "judged_stuck"
    assert {key for _, key, _ in requests} == {None}


def assert_the_rules_go_on(make_rig, caplog, policy, cause):
    rig = make_rig(policy)
    for _ in range(2):
        stop = run(rig)[-1]
        assert (stop.reason, stop.totals.steps) == ("dead_end", len(run(make_rig())))
    assert [cause in message for message in caplog.messages] == [True]
    assert "hunter2" not in caplog.text


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        (completion("I like hunter2."), "not JSON"),
        (completion(opinion(95)), "not JSON"),
        (completion(None), "not JSON"),
        ((200, "<html>hunter2"), "Check base_url"),
        ((200, "[]"), "Check base_url"),
        ((401, "hunter2"), "Set LOOPGUARD_JUDGE_API_KEY"),
        ((500, "hunter2"), "answered 500"),
    ],
)
def test_nonsense(make_rig, caplog, response, cause):
    with endpoint(lambda _: response) as (url, _):
        assert_the_rules_go_on(make_rig, caplog, judged_by(base_url=url, model="small"), cause)


def test_an_endpoint_that_is_down(make_rig, caplog):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        policy = judged_by(base_url=f"http://127.0.0.1:{closed.getsockname()[1]}", model="small")
        assert_the_rules_go_on(make_rig, caplog, policy, "ConnectionError")


def test_an_endpoint_that_never_answers(make_rig, caplog):
    is_over = threading.Event()
    with endpoint(lambda _: is_over.wait() and completion(STUCK)) as (url, _):
        try:
            policy = judged_by(base_url=url, model="small", timeout_seconds=0.05)
            assert_the_rules_go_on(make_rig, caplog, policy, "timeout_seconds")
        finally:
            is_over.set()


@pytest.mark.parametrize(("ask", "cause"), [(lambda _: int("hunter2"), "ValueError"), (lambda _: {}, "must be text")])
def test_a_function_that_fails(make_rig, caplog, ask, cause):
    assert_the_rules_go_on(make_rig, caplog, judged_by(ask), cause)


def test_replay_waits_for_each_opinion_and_shows_its_words(recording, tmp_path):
    with endpoint(lambda _: completion(STUCK)) as (url, _):
        result = command("replay", recording, "--json", "--policy", policy_file(tmp_path, url))
    [trace] = json_of(result)
    assert (trace["action"], trace["reason"]) == ("stop", "judged_stuck")
    assert REASON in result.stdout
    assert "2,100 tokens in 2 calls" in result.stderr


@pytest.mark.parametrize(
    ("respond", "is_ok"),
    [
        (lambda body: completion(STUCK if "Error" in str(body) else NOT_STUCK), True),
        (lambda _: completion(STUCK), False),
        (lambda _: (404, ""), False),
    ],
)
def test_doctor_tries_it_on_invented_runs(recording, tmp_path, respond, is_ok):
    with endpoint(respond) as (url, requests):
        found = json.loads(command("doctor", recording, "--json", "--policy", policy_file(tmp_path, url)).stdout)
    assert found["checks"]["judge"]["ok"] == is_ok
    assert any("judge" in cure for cure in found["cures"]) != is_ok
    assert "log_in" not in str(requests)


def test_serve(rig):
    trace_id = run(rig, steps=6)[-1].trace_id
    with Server.running:
        server = Server(judged_by(Asked(STUCK), wait_seconds=0))
        server.send(finished(rig)[:-1])
        wait_for(lambda: ADVICE in server.http.get(f"/v1/decisions/{trace_id}").raise_for_status().text)


def test_an_override_can_keep_a_loop_from_the_judge(make_rig, tmp_path):
    with endpoint(lambda _: completion(STUCK)) as (url, requests):
        path = policy_file(tmp_path, url)
        path.write_text(path.read_text() + "[loops.helper]\njudge.max_calls_per_loop = 0\n")
        assert run(make_rig(path))[-1].reason == "dead_end"
    assert requests == []


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ('model = "m"', "judge.base_url must be"),
        ('base_url = "http://127.0.0.1/v1"', "judge.model must be"),
        ('api_key = "hunter2"', "LOOPGUARD_JUDGE_API_KEY"),
        ('model = "m"\nbase_url = "http://me:hunter2@127.0.0.1/v1"', "LOOPGUARD_JUDGE_API_KEY"),
    ],
)
def test_wrong_settings(tmp_path, lines, message):
    (tmp_path / "policy.toml").write_text(f"[judge]\n{lines}\n")
    with pytest.raises(PolicyError, match=message) as raised:
        load_policy(tmp_path / "policy.toml")
    assert "hunter2" not in str(raised.value)
