import json
import os
import re
import subprocess

import pytest
import requests
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from tests.support.rig import ROOT, trace_id

EXAMPLE = ROOT / "examples" / "node_agent"


def run_agent(scenario, url, token, program="agent.js"):
    variables = {**os.environ, "LOOPGUARD_URL": url, "LOOPGUARD_TOKEN": token}
    return subprocess.run(["node", program, scenario], cwd=EXAMPLE, env=variables, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("scenario", "reason", "status", "name"),
    [
        ("stuck", "tool_repeat", 1, "billing"),
        ("fix", "target_met", 0, "fix-tests"),
        ("stall", "stalled", 1, "fix-tests"),
    ],
)
def test_the_node_example_is_stopped(start, tmp_path, scenario, reason, status, name):
    journal = tmp_path / "journal.jsonl"
    server = start("--journal", journal, token="s3cret")
    done = run_agent(scenario, server.url, "s3cret")
    assert done.returncode == status, done.stderr
    first, *turns = done.stdout.splitlines()
    assert turns[-1].startswith(f"{len(turns)}: stop ({reason})")
    assert len(turns) < 10
    last = server.ask(int(first.split()[1], 16))
    assert (last["reason"], last["loop_name"], last["totals"]["input_tokens"]) == (reason, name, 900 * len(turns))
    assert re.search(rf"\| `{scenario}` \|.*\| `{reason}` \| {status} \|", (EXAMPLE / "README.md").read_text())

    server.close()
    lines = [json.loads(line) for line in journal.read_text().splitlines()]
    assert [line["event"] for line in lines if line["event"].startswith("loop_")] == ["loop_start", "loop_end"]


def test_vercels_stop_when_ends_a_stuck_agent(start):
    server = start(token="s3cret")
    done = run_agent("", server.url, "s3cret", "vercel.js")
    assert done.returncode == 0, done.stderr
    first, *steps = done.stdout.splitlines()
    assert steps[-1].startswith("5: stop (tool_repeat)")
    last = server.ask(int(first.split()[1], 16))
    assert (last["reason"], last["totals"]["tool_calls"], last["totals"]["input_tokens"]) == ("tool_repeat", 5, 4500)


def test_the_node_example_says_when_it_is_turned_away(start):
    done = run_agent("stuck", start(token="s3cret").url, "wrong")
    assert (done.returncode, "LOOPGUARD_TOKEN" in done.stderr) == (2, True)


@pytest.mark.parametrize("compression", [Compression.NoCompression, Compression.Gzip])
def test_pythons_exporter_and_a_policy_file(start, tmp_path, compression):
    policy = tmp_path / "policy.toml"
    policy.write_text("[budget]\nmax_iterations = 7\n")
    server, provider = start("--policy", policy), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(
        BatchSpanProcessor(OTLPSpanExporter(f"{server.url}/v1/traces", compression=compression))
    )
    tracer, attempts = provider.get_tracer("tests"), 0
    with tracer.start_as_current_span("work") as root:
        while not server.ask(trace_id(root))["should_stop"] and attempts < 30:
            attempts += 1
            tracer.start_span("attempt", attributes={"loopguard.error_signal": 0.5**attempts}).end()
            provider.force_flush()
    provider.shutdown()
    assert (attempts, server.ask(trace_id(root))["reason"]) == (7, "max_iterations")


def test_a_sender_hears_that_its_body_is_too_large(start):
    server = start("--max-body-mb", 1)
    with pytest.raises(requests.HTTPError, match="413"):
        server.post(bytes(16 * 2**20))
    assert not server.ask(1)["observed"]
