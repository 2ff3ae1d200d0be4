"""The webhook, against a real HTTP server and the Standard Webhooks library."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import standardwebhooks

from otel_loopguard import Policy, PolicyError, Webhook, load_policy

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


def payloads(rig, receiver):
    assert rig.guard.force_flush()
    return [json.loads(body) for _, body in receiver.posts]


def test_a_warning_and_a_stop_are_signed_escaped_and_linked(make_rig, receiver, monkeypatch):
    monkeypatch.setenv("LOOPGUARD_WEBHOOK_URL", receiver.url)
    monkeypatch.setenv("LOOPGUARD_WEBHOOK_SECRET", SECRET)
    monkeypatch.setenv("LOOPGUARD_TRACE_URL", "https://traces.example.com/{trace_id}")
    rig = make_rig()
    rig.run_errors([0])
    verdict = rig.run_errors([3] * 9, name="<!channel> & co")
    assert [each["type"] for each in payloads(rig, receiver)] == ["loop.warned", "loop.stopped"]
    headers, body = receiver.posts[1]
    stop = standardwebhooks.Webhook(SECRET).verify(body, headers)
    assert stop["text"].startswith("loopguard stopped &lt;!channel&gt; &amp; co (stalled).")
    assert stop["text"].endswith(f"\nhttps://traces.example.com/{verdict.trace_id}")
    assert stop["data"]["loop_name"] == "<!channel> & co"


def test_a_failure_is_retried_under_one_id_and_a_refusal_is_not(make_rig, receiver, caplog):
    receiver.statuses = [503, 204, 404]
    rig = make_rig(Policy(webhook=Webhook(url=receiver.url)))
    rig.run_errors([3] * 9)
    assert [each["type"] for each in payloads(rig, receiver)] == ["loop.warned", "loop.warned", "loop.stopped"]
    assert receiver.posts[0][0]["webhook-id"] == receiver.posts[1][0]["webhook-id"]
    assert "it answered 404" in caplog.text
    assert "secret-path" not in caplog.text + repr(rig.guard.policy)


def test_a_log_handler_that_raises_loses_no_later_alert(make_rig, receiver, caplog, monkeypatch):
    receiver.statuses = [404]
    monkeypatch.setattr(caplog.handler, "emit", lambda record: 1 / 0)
    rig = make_rig(Policy(webhook=Webhook(url=receiver.url)))
    rig.run_errors([3] * 9)
    assert [each["type"] for each in payloads(rig, receiver)] == ["loop.warned", "loop.stopped"]


def test_one_stuck_run_is_two_alerts_and_many_are_limited(make_rig, receiver):
    rig = make_rig(Policy(webhook=Webhook(url=receiver.url, max_per_minute=6)))
    with rig.span():
        for _ in range(20):
            rig.run_errors([3] * 9)
    assert len(payloads(rig, receiver)) == 2
    for _ in range(20):
        rig.run_errors([3] * 9)
    sent = payloads(rig, receiver)
    assert [each["type"][5:] for each in sent[2:]] == ["warned", "stopped", "stopped", "stopped"]
    assert sent[2]["data"]["held_back"] == 38


@pytest.mark.parametrize(
    ("lines", "cure"),
    [("", "webhook.url must be"), ('url = "file:///x"', "http://"), ('url = "http://a"\nsecret = "no!"', "base64")],
)
def test_a_wrong_setting_is_refused(tmp_path, lines, cure):
    (tmp_path / "policy.toml").write_text(f"[webhook]\n{lines}")
    with pytest.raises(PolicyError, match=cure):
        load_policy(tmp_path / "policy.toml")
