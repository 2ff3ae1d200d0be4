"""`loopguard demo`, run as a user runs it."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import pytest
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as metrics_pb
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2_grpc as metrics_grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as trace_pb
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as trace_grpc
from typer.testing import CliRunner

from otel_loopguard._commands.app import app

COMMAND = [sys.executable, "-m", "otel_loopguard", "demo"]
REASONS = {
    "solve-system": "target_met",
    "cluster-points": "stalled",
    "find-root": "oscillating",
    "fit-model": "diverging",
    "stuck-agent": "tool_repeat",
    "blocked-agent": "dead_end",
    "polling-agent": None,
    "mailing-agent": None,
}


def run_demo(*arguments, **environment):
    return subprocess.run(
        [*COMMAND, *arguments], env={**os.environ, **environment}, capture_output=True, encoding="utf-8", timeout=50
    )


def outcomes(*arguments):
    result = CliRunner().invoke(app, ["demo", "--json", *arguments], catch_exceptions=False)
    assert (result.exit_code, result.stderr) == (0, "")
    return {each["name"]: each for each in map(json.loads, result.stdout.splitlines())}


class Received:
    def __init__(self):
        self.spans, self.metrics = [], set()

    def Export(self, request, context=None):  # noqa: N802 - gRPC's name
        if isinstance(request, trace_pb.ExportTraceServiceRequest):
            self.spans += [span for each in request.resource_spans for one in each.scope_spans for span in one.spans]
            return trace_pb.ExportTraceServiceResponse()
        scopes = [scope for each in request.resource_metrics for scope in each.scope_metrics]
        self.metrics |= {metric.name for scope in scopes for metric in scope.metrics}
        return metrics_pb.ExportMetricsServiceResponse()


@contextlib.contextmanager
def grpc_receiver(received):
    server = grpc.server(ThreadPoolExecutor(2))
    trace_grpc.add_TraceServiceServicer_to_server(received, server)
    metrics_grpc.add_MetricsServiceServicer_to_server(received, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}", "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}
    finally:
        server.stop(None)


@contextlib.contextmanager
def http_receiver(received, paths=("/v1/traces", "/v1/metrics")):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if self.path in paths:
                is_trace = self.path == "/v1/traces"
                kind = trace_pb.ExportTraceServiceRequest if is_trace else metrics_pb.ExportMetricsServiceRequest
                received.Export(kind.FromString(body))
            self.send_response(200 if self.path in paths else 404)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        finally:
            server.shutdown()


def test_each_loop_gets_its_verdict_and_only_a_stop_saves_anything():
    loops = outcomes()
    assert {name: each["decision"]["reason"] for name, each in loops.items()} == REASONS
    assert all(name.endswith("-agent") for name in list(loops)[:4])
    for name, each in loops.items():
        totals = each["decision"]["totals"]
        assert each["used"] == (totals["iterations"] or totals["steps"]) < each["cap"]
        assert each["saved"] == (each["cap"] - each["used"] if REASONS[name] else 0)
        assert each["decision"]["blind_spots"] == []
    assert loops["find-root"]["errors"][:4] == [1.5**3 - 2 * 1.5 + 2, 1, 2, 1]
    assert loops["fit-model"]["decision"]["rollback"]
    assert loops["stuck-agent"]["decision"]["totals"]["cost_usd"] > 0
    assert loops["polling-agent"]["used"] > loops["stuck-agent"]["used"]


def test_observe_mode_lets_the_loops_run_to_the_cap(monkeypatch):
    monkeypatch.setenv("LOOPGUARD_MODE", "observe")
    loops = outcomes()
    assert loops["fit-model"]["used"] == loops["stuck-agent"]["used"] == loops["fit-model"]["cap"]
    assert not any(each["saved"] for each in loops.values())


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_it_fits_80_columns_in_any_encoding_even_when_sampling_is_off(encoding):
    done = run_demo(COLUMNS="80", PYTHONIOENCODING=encoding, OTEL_TRACES_SAMPLER="always_off")
    assert (done.returncode, done.stderr) == (0, "")
    assert max(map(len, done.stdout.splitlines())) <= 80
    assert all(f"stop: {reason}" in done.stdout for reason in REASONS.values() if reason)
    assert "healthy" in done.stdout
    assert "cap of 24" in done.stdout
    assert "5 steps, 19 saved" in done.stdout


def test_the_journal_gets_every_loop_and_its_workers_but_no_content(tmp_path, monkeypatch):
    journal = tmp_path / "loops.jsonl"
    monkeypatch.setenv("LOOPGUARD_JOURNAL", str(journal))
    outcomes()
    text = journal.read_text()
    assert all(name in text for name in (*REASONS, "builder", "build-monitor", "help-centre"))
    assert "refund" not in text


@pytest.mark.parametrize("receiver", [grpc_receiver, http_receiver])
def test_traces_and_metrics_are_exported(receiver):
    received = Received()
    with receiver(received) as environment:
        done = run_demo(**environment)
    assert "Exported traces and metrics to 127.0.0.1" in done.stderr
    assert len({span.trace_id for span in received.spans}) == len(REASONS)
    decisions = [span for span in received.spans if span.name == "loopguard.decision"]
    reasons = {each.value.string_value for span in decisions for each in span.attributes if each.key.endswith("reason")}
    assert reasons == set(REASONS.values()) - {None}
    assert {"loopguard.iterations", "loopguard.decisions", "loopguard.cost.usd"} <= received.metrics


def test_a_receiver_that_takes_only_traces_is_reported_as_such():
    with http_receiver(Received(), paths=["/v1/traces"]) as environment:
        done = run_demo(**environment)
    assert "Exported traces to" in done.stderr
    assert "Could not export metrics to" in done.stderr


def test_an_endpoint_that_never_answers_gives_one_line_without_its_password():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        done = run_demo(OTEL_EXPORTER_OTLP_ENDPOINT=f"http://me:hunter2@127.0.0.1:{silent.getsockname()[1]}")
    assert done.returncode == 0
    assert "The guard stopped 6 loops" in done.stdout
    (line,) = done.stderr.splitlines()
    assert line.startswith("warning: Could not export traces and metrics to 127.0.0.1:")


@pytest.mark.parametrize(
    ("environment", "named"),
    [
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:port"}, "OTEL_EXPORTER_OTLP_ENDPOINT"),
        ({"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "127.0.0.1"}, "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"),
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1", "OTEL_EXPORTER_OTLP_PROTOCOL": "udp"}, "http/protobuf"),
        ({"OTEL_SDK_DISABLED": "true"}, "OTEL_SDK_DISABLED"),
        ({"LOOPGUARD_MODE": "loud"}, "LOOPGUARD_MODE"),
    ],
)
def test_a_wrong_setting_is_named(environment, named):
    result = CliRunner().invoke(app, ["demo"], env=environment)
    assert result.exit_code == 2
    assert named in result.stderr


def test_the_dashboard_serves_while_the_loops_run_and_ends_at_ctrl_c():
    command = [*COMMAND, "--dashboard", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, encoding="utf-8") as demo:
        try:
            url = demo.stderr.readline().split()[-1]
            assert "Four agents" in demo.stdout.readline()
            with urllib.request.urlopen(url) as page:
                assert b"<html" in page.read()
            demo.send_signal(signal.SIGINT)
            assert "Traceback" not in demo.communicate(timeout=30)[1]
            assert demo.returncode == 0
        finally:
            demo.kill()


def test_a_port_in_use_is_reported():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = CliRunner().invoke(app, ["demo", "--dashboard", "--port", str(taken.getsockname()[1])])
    assert result.exit_code == 2
    assert "--port" in result.stderr
