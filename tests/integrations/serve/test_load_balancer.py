"""Two replicas on one Redis, behind the nginx of docs/serve.md, which gives each request to the next."""

import re
import socket
import subprocess
import time

import pytest

from tests.integrations.serve.replica import Client
from tests.serve.scenes import AGENT, Scene
from tests.support.ports import free_port
from tests.support.redis_server import redis_cluster, wait_until
from tests.support.rig import ROOT

POLICY = """
[budget]
max_tokens = 1000
[[quotas]]
per = "user.id"
max_tokens = 800
[tools.refund]
max_identical_calls = 1
"""
AROUND = """
daemon off; master_process off; pid nginx.pid; events {}
http {
    access_log off;
    client_body_temp_path body; proxy_temp_path proxy;
    fastcgi_temp_path other; uwsgi_temp_path other; scgi_temp_path other;
    DOCUMENTED
}
"""


@pytest.fixture(params=["one server", "cluster"])
def redis_url(request, tmp_path):
    if request.param == "cluster":
        with redis_cluster(tmp_path) as nodes:
            yield nodes[0].patient_url
    else:
        yield request.getfixturevalue("redis_server").patient_url


@pytest.fixture
def replicas(redis_url, start, tmp_path):
    (policy := tmp_path / "policy.toml").write_text(POLICY)
    return [start("--redis-url", redis_url, "--policy", policy) for _ in range(2)]


@pytest.fixture
def balancer(replicas, tmp_path):
    port, addresses = free_port(), (each.url.removeprefix("http://") for each in replicas)
    documented = re.search(r"```nginx\n(.*?)```", (ROOT / "docs" / "serve.md").read_text(), re.DOTALL)[1]
    config = re.sub(r"10\.0\.0\.\d:8765", lambda _: next(addresses), documented)
    config = config.replace("listen 8765", f"listen 127.0.0.1:{port}")
    (tmp_path / "nginx.conf").write_text(AROUND.replace("DOCUMENTED", config))
    with subprocess.Popen(["nginx", "-p", tmp_path, "-c", "nginx.conf", "-e", "nginx.log"]) as nginx:
        try:
            wait_until(lambda: is_listening(port))
            yield Client(f"http://127.0.0.1:{port}")
        finally:
            nginx.kill()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def agent(trace_id, steps, *, is_stuck=False, user=None):
    scene = Scene(trace_id, time.time_ns() - 10**10)
    with scene.span(AGENT):
        for step in range(steps):
            scene.chat().values.update({"user.id": user} if user else {})
            scene.tool("same" if is_stuck else f"page {step} of {'abcdefghijkl'[step] * 9}")
    return scene.spans


def may_refund(client, **target):
    check = {**target, "tool": "refund", "arguments": {"order": 7}}
    return client.http.post(f"{client.url}/v1/check", json=check).json()["allowed"]


def test_limits_and_a_repeat_hold_when_a_replica_is_killed_in_mid_run(balancer, replicas):
    runs = {1: agent(1, 12), 2: agent(2, 12, user="ann"), 3: agent(3, 12, is_stuck=True)}
    targets, stops = ({"trace_id": "1"}, {"loop_id": "job"}), {}
    assert [may_refund(balancer, **each) for each in targets for _ in range(2)] == [True, False] * 2
    for number in range(24):
        if number == 7:
            replicas[0].process.kill()
            replicas[0].process.wait()
        # With three requests for each trace, and three traces, a trace's spans go to each replica in turn.
        for trace_id in sorted(runs.keys() - stops.keys()):
            balancer.send([runs[trace_id][number]])
            balancer.send([runs[trace_id][number]])  # as if the first reply had been lost
            if (decision := balancer.ask(trace_id))["should_stop"]:
                stops[trace_id] = decision["reason"], decision["totals"]["steps"]
    assert stops == {1: ("max_tokens", 10), 2: ("quota", 8), 3: ("tool_repeat", 5)}
    assert [may_refund(balancer, **each) for each in targets] == [False, False]
    assert [row["used"] for row in balancer.http.get(f"{balancer.url}/v1/quotas").json()["quotas"]] == [800]


def test_a_limited_call_is_refused_after_a_restart(start, redis_server, tmp_path):
    (policy := tmp_path / "policy.toml").write_text(POLICY)
    for wanted in ([True, False], [False, False]):
        server = start("--redis-url", redis_server.patient_url, "--policy", policy)
        assert [may_refund(server, loop_id="job") for _ in range(2)] == wanted
        server.process.kill()
