"""The webhook, against a real HTTP server and the Standard Webhooks library."""

import base64
import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import requests
import standardwebhooks
from opentelemetry import context

from otel_loopguard import Policy, PolicyError, Webhook, load_policy
from otel_loopguard.detectors import Finding
from tests.support.rig import wait_for

SECRET = "whsec_" + base64.b64encode(b"k" * 24).decode()


@pytest.fixture
def receiver():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.posts.append((dict(self.headers), self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(server.statuses.pop(0) if server.statuses else 204)
            self.end_headers()

        def log_message(self, *_):
            pass

    server = HTTPServer(("127.0.0.1", 0), Handler)
    server.posts, server.statuses, server.url = [], [], f"http://127.0.0.1:{server.server_port}/secret-path"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def payloads(receiver, count):
    wait_for(lambda: len(receiver.posts) >= count)
    return [json.loads(body) for _, body in receiver.posts]


def test_a_warning_and_a_stop_are_signed_escaped_and_linked(make_rig, receiver, monkeypatch):
    monkeypatch.setenv("LOOPGUARD_WEBHOOK_URL", receiver.url)
    monkeypatch.setenv("LOOPGUARD_WEBHOOK_SECRET", SECRET)
    monkeypatch.setenv("LOOPGUARD_TRACE_URL", "https://traces.example.com/{trace_id}")
    rig = make_rig()
    rig.run_errors([0])
    verdict = rig.run_errors([3] * 9, name="<!channel> & co")
    assert [each["type"] for each in payloads(receiver, 2)] == ["loop.warned", "loop.stopped"]
    headers, body = receiver.posts[1]
    stop = standardwebhooks.Webhook(SECRET).verify(body, headers)
    assert stop["text"].startswith("loopguard stopped &lt;!channel&gt; &amp; co (stalled).")
    assert stop["text"].endswith(f"\nhttps://traces.example.com/{verdict.trace_id}")
    assert stop["data"]["loop_name"] == "<!channel> & co"


def test_the_alert_of_an_agent_has_no_state_or_trend(make_rig, receiver):
    rig = make_rig(Policy(webhook=Webhook(url=receiver.url)))
    with rig.agent():
        for _ in range(3):
            rig.step("search")
    alert = payloads(receiver, 1)[0]
    assert (alert["data"]["state"], alert["data"]["trend"]) == (None, None)


def test_evidence_that_json_cannot_hold_costs_no_alert(make_rig, receiver):
    def endless(history):
        return Finding(reason="endless", message="It has no end.", advice="", evidence={"ratio": float("inf")})

    rig = make_rig(Policy(webhook=Webhook(url=receiver.url), detectors=[endless]))
    with rig.agent():
        rig.step("search")
    assert payloads(receiver, 1)[0]["data"]["evidence"]["ratio"] is None


def test_a_failure_is_retried_under_one_id_and_a_refusal_is_not(make_rig, receiver, caplog):
    receiver.statuses = [503, 204, 404]
    rig = make_rig(Policy(webhook=Webhook(url=receiver.url)))
    rig.run_errors([3] * 9)
    assert [each["type"] for each in payloads(receiver, 3)] == ["loop.warned", "loop.warned", "loop.stopped"]
    assert receiver.posts[0][0]["webhook-id"] == receiver.posts[1][0]["webhook-id"]
    wait_for(lambda: "it answered 404" in caplog.text)
    assert "secret-path" not in caplog.text + repr(rig.guard.policy)


def test_a_log_handler_that_raises_loses_no_later_alert(make_rig, receiver, caplog, monkeypatch):
    receiver.statuses = [404]
    monkeypatch.setattr(caplog.handler, "emit", lambda record: 1 / 0)
    rig = make_rig(Policy(webhook=Webhook(url=receiver.url)))
    rig.run_errors([3] * 9)
    assert [each["type"] for each in payloads(receiver, 2)] == ["loop.warned", "loop.stopped"]


def test_one_stuck_run_is_two_alerts_and_many_are_limited(make_rig, receiver):
    rig = make_rig(Policy(webhook=Webhook(url=receiver.url, max_per_minute=6)))
    with rig.span():
        for _ in range(20):
            rig.run_errors([3] * 9)
    assert len(payloads(receiver, 2)) == 2
    for _ in range(20):
        rig.run_errors([3] * 9)
    rig.guard.shutdown()
    sent = payloads(receiver, 6)
    assert [each["type"][5:] for each in sent[2:]] == ["warned", "stopped", "stopped", "stopped"]
    assert sent[2]["data"]["held_back"] == 38


def test_after_a_410_nothing_is_posted_until_the_address_changes(make_rig, receiver, caplog):
    receiver.statuses = [410]
    rig = make_rig(Policy(webhook=Webhook(url=receiver.url)))
    rig.run_errors([3] * 9, name="before")
    rig.guard.set_policy(Policy(webhook=Webhook(url=f"{receiver.url}/new")))
    rig.run_errors([3] * 9, name="after")
    assert [each["data"]["loop_name"] for each in payloads(receiver, 3)] == ["before", "after", "after"]
    assert caplog.text.count("nothing more is posted") == 1


def test_the_hosts_flush_does_not_wait_for_retries(make_rig, receiver):
    receiver.statuses = [503] * 10
    rig = make_rig(Policy(webhook=Webhook(url=receiver.url)))
    rig.run_errors([3] * 9)
    assert rig.provider.force_flush(600_000)
    assert len(receiver.posts) < 5


def test_instrumentations_are_told_to_make_no_span_of_an_alert(make_rig, receiver, monkeypatch):
    told, send = [], requests.Session.send

    def instrumented(*arguments, **options):
        keys = "suppress_instrumentation", context._SUPPRESS_INSTRUMENTATION_KEY
        told.extend(map(context.get_value, keys))
        return send(*arguments, **options)

    monkeypatch.setattr(requests.Session, "send", instrumented)
    make_rig(Policy(webhook=Webhook(url=receiver.url))).run_errors([3] * 9)
    payloads(receiver, 2)
    assert told == [True] * 4


JOB = """
import asyncio, multiprocessing
from otel_loopguard import LoopGuardProcessor, loop

async def on_decision(decision):
    await asyncio.sleep(0.1)
    print(decision.action.value, flush=True)

guard = LoopGuardProcessor(on_decision=on_decision)

def job():
    with loop("fix") as run:
        for attempt in run:
            attempt.report(error_signal=3)
"""


@pytest.mark.parametrize("start", ["job()", "multiprocessing.get_context('fork').Process(target=job).start()"])
def test_alerts_and_callbacks_finish_at_exit_with_no_provider_to_shut_down(receiver, monkeypatch, start):
    monkeypatch.setenv("LOOPGUARD_WEBHOOK_URL", receiver.url)
    printed = subprocess.run([sys.executable, "-c", JOB + start], capture_output=True, text=True, check=True).stdout
    assert (len(receiver.posts), printed.count("stop")) == (2, 1)


@pytest.mark.parametrize(
    ("lines", "cure"),
    [("", "webhook.url must be"), ('url = "file:///x"', "http://"), ('url = "http://a"\nsecret = "no!"', "base64")],
)
def test_a_wrong_setting_is_refused(tmp_path, lines, cure):
    (tmp_path / "policy.toml").write_text(f"[webhook]\n{lines}")
    with pytest.raises(PolicyError, match=cure):
        load_policy(tmp_path / "policy.toml")


@pytest.mark.parametrize("is_on", [False, True])
def test_it_has_the_repeated_call_only_if_the_policy_says_so(make_rig, receiver, is_on):
    rig = make_rig(Policy(webhook=Webhook(url=receiver.url), record_excerpts=is_on))
    with rig.agent():
        for _ in range(5):
            rig.step("search", "tides", "<!channel>")
    stop = payloads(receiver, 2)[1]
    assert ("Call: search tides\nResult: &lt;!channel&gt;" in stop["text"], "tides" in str(stop["data"])) == (
        is_on,
        is_on,
    )
