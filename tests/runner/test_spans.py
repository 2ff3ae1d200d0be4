import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from otel_loopguard import loop


@pytest.fixture
def receiver():
    """The address of an OTLP/HTTP receiver, and the spans that it has got, by path."""
    spans = {}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if self.path.endswith("/traces"):
                request = ExportTraceServiceRequest.FromString(
                    gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
                )
                scopes = [scope for resource in request.resource_spans for scope in resource.scope_spans]
                spans.setdefault(self.path, []).extend(span for scope in scopes for span in scope.spans)
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", spans
        server.shutdown()


def test_each_iteration_is_a_span_that_its_commands_can_join(project, receiver, monkeypatch):
    address, received = receiver
    trace_id, parent_id = "ab" * 16, "cd" * 8
    for name in ("OTEL_EXPORTER_OTLP_ENDPOINT", "LANGFUSE_HOST", "LANGFUSE_BASE_URL"):
        monkeypatch.setenv(name, address)
    monkeypatch.setenv("LANGFUSE_PUBLIC_KEY", "pk-lf-test")
    monkeypatch.setenv("LANGFUSE_SECRET_KEY", "sk-lf-test")
    monkeypatch.setenv("TRACEPARENT", f"00-{trace_id}-{parent_id}-01")
    project.loop("echo $TRACEPARENT >> parents; echo private words", "test $I = 2")
    with project.start() as process:
        stdout, stderr = process.communicate(timeout=60)
    assert json.loads(stdout)["trace_id"] == trace_id, stderr

    assert set(received) == {"/v1/traces", "/api/public/otel/v1/traces"}
    for spans in received.values():
        (root,) = (span for span in spans if span.name == "job")
        attempts = [span for span in spans if span.parent_span_id == root.span_id and span.name == "attempt"]
        assert root.parent_span_id.hex() == parent_id
        given = [line.split("-")[1:3] for line in project.read("parents").split()]
        assert given == [[trace_id, span.span_id.hex()] for span in attempts]
        assert [event.name for event in attempts[0].events].count("loopguard.stage") == 2
        assert "private words" not in str(spans)


@pytest.mark.parametrize(
    ("tables", "reason"),
    [
        ({"handback": {"on": ["verify-failed-twice"]}}, "verify_failed"),
        ({"verify": "true", "handback": {"on": ["no-progress"]}, "progress": {"no_progress_limit": 3}}, "stagnation"),
        ({"check": {"patience": 2}}, "stalled"),
        ({"agent": {"command": "echo NEEDS-HUMAN"}, "handback": {"on": ["needs-human"]}}, "needs_human"),
        ({"learn": {"command": "false"}}, "learn_failed"),
        ({"verify": "true", "handback": {"on": ["no-progress"]}, "progress": {"no_progress_limit": 1}}, "stagnation"),
    ],
)
def test_the_journal_has_the_reason(project, tables, reason):
    project.loop("echo private words", iterations=9, **tables)
    project.run("--journal", "journal.jsonl")
    entries = [json.loads(line) for line in project.read("journal.jsonl").splitlines()]
    assert f'"{reason}"' in json.dumps(entries[-1])
    assert "private words" not in str(entries)


@pytest.mark.parametrize(
    ("act", "seconds", "status"),
    [("true", None, "success"), ("false", None, "failed"), ("touch pid; exec sleep 100", 600, "timeout")],
)
@pytest.mark.usefixtures("an_hour_passes")
def test_the_journal_has_how_the_agent_ended(project, act, seconds, status):
    project.loop(act, iterations=1, budget={"max_seconds": seconds})
    project.run("--journal", "journal.jsonl")
    entries = [json.loads(line) for line in project.read("journal.jsonl").splitlines()]
    assert [each["status"] for each in entries if each["event"] == "iteration"] == [status]


def test_limits_hold_with_the_sdk_turned_off(project, monkeypatch):
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    project.loop()
    assert project.ending() == ("max-iterations", 3)
    project.loop("echo NEEDS-HUMAN", handback={"on": ["needs-human"]})
    assert project.ending() == ("needs-human", 1)


def test_a_handback_leaves_the_other_loops_of_its_trace_running(project, monkeypatch):
    project.loop("echo NEEDS-HUMAN", handback={"on": ["needs-human"]})
    with loop("sibling") as sibling:
        monkeypatch.setenv("TRACEPARENT", f"00-{sibling.trace_id}-{'cd' * 8}-01")
        outcome = project.run()
        assert (outcome["reason"], outcome["trace_id"]) == ("needs-human", sibling.trace_id)
        assert not sibling.decision.should_stop


def test_a_request_in_the_last_iteration_is_the_reason_and_its_usage_counts(project):
    act = """echo '{"cost_usd": 2}'; echo NEEDS-HUMAN"""
    project.loop(act, iterations=1, agent={"reports_usage": True}, handback={"on": ["needs-human"]})
    outcome = project.run("--journal", "journal.jsonl")
    assert (outcome["reason"], outcome["cost_usd"]) == ("needs-human", 2)
    end = json.loads(project.read("journal.jsonl").splitlines()[-1])
    assert (end["reason"], end["totalIterations"]) == ("needs_human", 1)


@pytest.mark.parametrize(
    ("tables", "advice"),
    [
        ({"handback": {"on": ["verify-failed-twice"]}}, "The verify step has failed."),
        ({"handback": {"on": ["no-progress"]}, "progress": {"no_progress_limit": 2}}, "no progress lately"),
    ],
)
def test_the_agent_is_warned_before_a_handback(project, tables, advice):
    project.loop("cat > prompt$I", **tables)
    assert project.run()["iterations"] == 2
    assert [advice in text for text in (project.read("prompt1"), project.read("prompt2"))] == [False, True]
    assert advice in project.stderr
