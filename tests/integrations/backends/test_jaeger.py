"""A real Jaeger finds the demo's loops by tag. Version 1.31 has no OTLP receiver, so spans go to its Zipkin port."""

import contextlib
import json
import time
from types import SimpleNamespace

import pytest
from opentelemetry.exporter.zipkin.json import ZipkinExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from otel_loopguard import LoopGuardProcessor
from otel_loopguard._commands.demo import scenarios
from tests.integrations.backends.programs import eventually, fill, get_data, panel, running
from tests.support.ports import free_port

SERVICE = "loopguard-demo"
# Each would otherwise listen on every interface.
LISTENERS = (
    "query.http-server.host-port",
    "query.grpc-server.host-port",
    "collector.zipkin.host-port",
    "collector.grpc-server.host-port",
    "collector.http-server.host-port",
    "admin.http.host-port",
    "http-server.host-port",
    "processor.jaeger-binary.server-host-port",
    "processor.jaeger-compact.server-host-port",
    "processor.zipkin-compact.server-host-port",
)


@contextlib.contextmanager
def jaeger_with_demo(pause_seconds=0.0):
    addresses = {name: f"127.0.0.1:{free_port()}" for name in LISTENERS}
    url = f"http://{addresses['query.http-server.host-port']}"
    flags = [f"--{name}={address}" for name, address in addresses.items()]
    flags += [f"--reporter.grpc.host-port={addresses['collector.grpc-server.host-port']}", "--log-level=error"]
    with running("env", "JAEGER_DISABLED=true", "jaeger-all-in-one", *flags):
        eventually(lambda: get_data(f"{url}/api/services") or True)
        tracers, sent = TracerProvider(resource=Resource({"service.name": SERVICE})), InMemorySpanExporter()
        zipkin = ZipkinExporter(endpoint=f"http://{addresses['collector.zipkin.host-port']}/api/v2/spans")
        tracers.add_span_processor(BatchSpanProcessor(zipkin))
        tracers.add_span_processor(SimpleSpanProcessor(sent))
        tracers.add_span_processor(LoopGuardProcessor(scenarios.POLICY, tracer_provider=tracers))
        names = {each.decision.trace_id: each.name for each in scenarios.run_scenarios(tracers, pause_seconds)}
        tracers.shutdown()

        def stored():
            return sum(len(trace["spans"]) for trace in get_data(f"{url}/api/traces", service=SERVICE))

        eventually(lambda: stored() == len(sent.get_finished_spans()))
        yield SimpleNamespace(url=url, names=names)


@pytest.fixture(scope="module")
def jaeger():
    with jaeger_with_demo() as server:
        yield server


def loops_in(jaeger, traces):
    return {jaeger.names[trace["traceID"].zfill(32)] for trace in traces}


@pytest.mark.parametrize(
    ("tags", "loops"),
    [
        (
            {"loopguard.action": "stop"},
            {"solve-system", "cluster-points", "find-root", "fit-model", "stuck-agent", "blocked-agent"},
        ),
        ({"loopguard.action": "warn"}, {"cluster-points", "find-root", "fit-model", "stuck-agent", "blocked-agent"}),
        ({"loopguard.action": "stop", "loopguard.reason": "tool_repeat"}, {"stuck-agent"}),
        ({"loopguard.state": "OSCILLATING"}, {"find-root"}),
        ({"loopguard.loop.name": "polling-agent"}, {"polling-agent"}),
    ],
)
def test_loops_are_found_by_tag(jaeger, tags, loops):
    assert loops_in(jaeger, get_data(f"{jaeger.url}/api/traces", service=SERVICE, tags=json.dumps(tags))) == loops


@pytest.mark.parametrize(("loop", "reason"), [("fit-model", "diverging"), ("stuck-agent", "tool_repeat")])
def test_the_links_of_the_dashboard_find_the_trace(jaeger, loop, reason):
    table = panel("Warnings and stops, with their traces")
    row = {"job": SERVICE, "loopguard_loop_name": loop, "loopguard_action": "stop", "loopguard_reason": reason}
    columns = table["transformations"][0]["options"]["renameByName"]
    now_millis = int(time.time() * 1000)
    values = {f"__data.fields.{columns[label]}": value for label, value in row.items()}
    values |= {"jaeger": jaeger.url, "__from": now_millis - 600_000, "__to": now_millis}
    links = [link for each in table["fieldConfig"]["overrides"] for link in each["properties"][0]["value"]]
    # The search page hands its query to this API.
    found = [get_data(fill(link["url"], values).replace("/search?", "/api/traces?")) for link in links]
    assert [loops_in(jaeger, traces) for traces in found] == [{loop}, {loop}]
