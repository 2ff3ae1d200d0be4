"""Replicas that share one Redis."""

import random
import time

import pytest

from tests.replay.recordings import command
from tests.serve.scenes import AGENT, STALL, Scene, Server
from tests.serve.test_any_order import POLICY, add_part, deliveries
from tests.serve.test_operations import request
from tests.support.redis_server import wait_until
from tests.support.rig import trace_id


@pytest.fixture
def pair(start, redis_server):
    return [start("--redis-url", redis_server.patient_url, "--expiry-seconds", 600) for _ in range(2)]


def comes_to(replica, key, **wanted):
    def has_them():
        decision = replica.ask(key)
        return wanted.items() <= {**decision, **decision["totals"]}.items()

    wait_until(has_them, 15)


def test_a_replica_answers_for_anothers_running_loop(pair):
    owner, other = pair
    for number, span in enumerate(Scene().errors(*STALL, parent=99), 1):
        owner.send([span, span])
        comes_to(other, 1, iterations=number, should_stop=number == 6)


def test_a_replica_knows_of_a_detectors_stop_and_the_key_expires_with_the_loop(pair, redis_server):
    (owner, other), scene = pair, Scene()
    with scene.span(AGENT):
        for _ in range(8):
            scene.chat()
            scene.tool()
    owner.send(scene.spans[:-1])
    comes_to(other, 1, reason="tool_repeat", should_stop=True, input_tokens=720)
    owner.send(scene.spans[-1:])
    comes_to(other, 1, reason="tool_repeat", should_stop=True, input_tokens=720, loop_name="agent")
    (key,) = redis_server.client.keys()
    wait_until(lambda: 0 < redis_server.client.ttl(key) <= 600, 15)


def test_replicas_that_take_turns_decide_as_one_server_does(redis_server):
    pair = [Server(POLICY, redis_url=redis_server.patient_url) for _ in range(2)]
    for seed in range(1, 25):
        chance, scene, alone = random.Random(seed), Scene(seed), Server(POLICY)
        add_part(scene, chance, 0)
        for number, batch in enumerate(deliveries(scene.spans, chance)):
            pair[number % 2].send(batch)
            alone.send(batch)
            assert [gist(each.ask(seed)) for each in pair] == [gist(alone.ask(seed))] * 2


def gist(decision):
    return [decision[key] for key in ("should_stop", "action", "reason", "state", "best_value")], {
        **decision["totals"],
        "seconds": None,
    }


def test_a_trace_that_is_split_between_replicas_counts_each_span_once(pair):
    scene = Scene()
    with scene.span():
        scene.errors(*STALL)
    for index, span in enumerate(scene.spans):
        pair[index % 2].send([span])
    pair[0].send(scene.spans)
    for each in pair:
        comes_to(each, 1, iterations=6, reason="stalled", should_stop=True)


def test_a_loop_id_is_one_loop_across_replicas(pair):
    for number in range(1, 7):
        scene = Scene(number, 10**18 + number * 10**9)
        with scene.span(id="job"):
            scene.errors(4)
        for span in scene.spans:
            pair[number % 2].send([span])
    for each in pair:
        for key in ("job", 6):
            comes_to(each, key, iterations=6, reason="stalled", should_stop=True)


def test_the_operators_stop_and_reset_reach_every_replica(pair, redis_server, monkeypatch):
    monkeypatch.setenv("LOOPGUARD_REDIS_URL", redis_server.patient_url)
    scene = Scene(clock=time.time_ns() - 10**10)
    pair[0].send(scene.errors(8, 4, parent=99))
    comes_to(pair[1], 1, iterations=2)
    assert command("stop", f"{1:032x}").exit_code == 0
    pair[0].send(scene.errors(2, parent=99))
    for each in pair:
        comes_to(each, 1, reason="manual", should_stop=True)

    assert command("reset", f"{1:032x}").exit_code == 0
    comes_to(pair[0], 1, should_stop=False, iterations=0)
    scene.clock = time.time_ns()
    pair[0].send([*scene.spans, *scene.errors(1, parent=99)])
    for each in pair:
        comes_to(each, 1, should_stop=False, iterations=1)


def test_a_route_of_one_replica_stops_and_resumes_anothers_loop(pair):
    (owner, other), scene = pair, Scene(clock=time.time_ns() - 10**10)

    def post(verb, **more):
        return other.http.post(f"{other.url}/v1/{verb}", json={"trace_id": "1", **more})

    assert post("resume").status_code == 404
    with scene.span(name="work"):
        owner.send(scene.errors(*STALL))
        comes_to(other, 1, reason="stalled", should_stop=True)
        assert post("resume", extra_iterations=3).status_code == 200
        comes_to(owner, 1, should_stop=False, iterations=6)
        owner.send(scene.errors(2))
    owner.send(scene.spans)
    for each in pair:
        comes_to(each, 1, should_stop=False, iterations=7)
    assert post("stop").status_code == 200
    comes_to(owner, 1, reason="manual", should_stop=True)


def test_replicas_share_a_quota(start, redis_server, tmp_path):
    (policy := tmp_path / "policy.toml").write_text('[[quotas]]\nper = "user.id"\nmax_tokens = 500\n')
    pair = [start("--redis-url", redis_server.patient_url, "--policy", policy) for _ in range(2)]
    for number, each in enumerate(pair, 1):
        for span in request(number, 3, on_calls={"user.id": "ann"})[: -2 if number == 2 else None] * 2:
            each.send([span])
    for each in pair:
        comes_to(each, 2, reason="quota", should_stop=True)
        assert [row["used"] for row in each.http.get(f"{each.url}/v1/quotas").json()["quotas"]] == [600]
        wait_until(lambda each=each: each.http.get(f"{each.url}/v1/decisions/9?user.id=ann").json()["should_stop"], 15)
    pair[0].http.post(f"{pair[0].url}/v1/resume", json={"trace_id": "2", "extra_tokens": 900}).raise_for_status()
    comes_to(pair[1], 2, should_stop=False)


def test_a_python_coordinator_is_stopped_by_its_workers_in_another_language(start, redis_server, make_rig):
    server, rig = start("--redis-url", redis_server.patient_url), make_rig(redis_url=redis_server.patient_url)
    with rig.named("fix-tests") as root:
        rig.guard.should_stop()
        assert wait_until(rig.guard.force_flush)
        scene = Scene(trace_id(root), time.time_ns())
        for span in scene.errors(*STALL, parent=root.get_span_context().span_id, is_remote=True):
            server.send([span])
        wait_until(rig.guard.should_stop)
        assert (rig.guard.decision().reason, rig.guard.decision().totals.iterations) == ("stalled", 6)


def test_a_replica_goes_on_alone_while_redis_is_frozen_and_catches_up(start, redis_server):
    owner, other = (start("--redis-url", redis_server.url) for _ in range(2))
    spans = Scene().errors(*STALL, parent=99)
    owner.send(spans[:2])
    redis_server.freeze()
    owner.send(spans[2:])
    assert owner.ask(1)["should_stop"]
    redis_server.thaw()
    comes_to(other, 1, iterations=6, should_stop=True)


def test_a_replica_finds_an_inner_loop_that_only_another_has_seen(pair):
    owner, other = pair
    owner.send(Scene().errors(8, 4, parent=99))
    stopped = other.http.post(f"{other.url}/v1/stop", json={"loop_id": owner.ask(1)["loop_id"]})
    assert (stopped.status_code, owner.ask(1)["reason"]) == (200, "manual")


def test_an_export_is_in_redis_with_its_charges_once_it_is_answered(start, redis_server, tmp_path):
    (policy := tmp_path / "policy.toml").write_text('[[quotas]]\nper = "user.id"\nmax_tokens = 500\n')
    killed, other = (start("--redis-url", redis_server.patient_url, "--policy", policy) for _ in range(2))
    killed.send(request(1, 3, on_calls={"user.id": "ann"})[:3])
    killed.process.kill()
    assert other.ask(1)["totals"]["input_tokens"] == 300
    assert [row["used"] for row in other.http.get(f"{other.url}/v1/quotas").json()["quotas"]] == [300]
