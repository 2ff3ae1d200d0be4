"""The real SDK with a guard on it, and short ways to emit the spans of loops and agents."""

import json
import time
from pathlib import Path

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import StatusCode

from otel_loopguard import LoopGuardProcessor

ROOT = Path(__file__).parents[2]
SHARED_DATA = ROOT.parent / "shared" / "data"
needs_shared_data = pytest.mark.skipif(not SHARED_DATA.is_dir(), reason="the recorded data is not here")

SECOND = 1_000_000_000
AGENT = {"gen_ai.operation.name": "invoke_agent"}


def trace_id(span):
    return span.get_span_context().trace_id


def wait_for(condition):
    while not condition():  # the test's time-out ends a hang
        time.sleep(0.02)


class Rig:
    def __init__(self, policy=None, *, provider_options=None, **options):
        self.exporter, self.reader, self.decisions = InMemorySpanExporter(), InMemoryMetricReader(), []
        self.provider = TracerProvider(shutdown_on_exit=False, **(provider_options or {}))
        self.meters = MeterProvider(metric_readers=[self.reader], shutdown_on_exit=False)
        options.setdefault("on_decision", self.decisions.append)
        self.guard = LoopGuardProcessor(policy, tracer_provider=self.provider, meter_provider=self.meters, **options)
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.provider.add_span_processor(self.guard)
        self.tracer = self.provider.get_tracer("tests")
        self.clock = time.time_ns()

    def span(self, name="root", attributes=None, **options):
        return self.tracer.start_as_current_span(name, attributes=attributes, **options)

    def named(self, name, **more):
        return self.span(name, {"loopguard.name": name, **{f"loopguard.{key}": value for key, value in more.items()}})

    def agent(self, name="helper"):
        return self.span(f"invoke_agent {name}", {**AGENT, "gen_ai.agent.name": name})

    def iteration(self, error_signal=None, **more):
        with self.span("attempt") as span:
            for key, value in {"error_signal": error_signal, **more}.items():
                if value is not None:
                    span.set_attribute(f"loopguard.{key}", value)

    def run_errors(self, errors, key="error_signal", **loop_attributes):
        """Iterate until the guard says stop. Returns its decision."""
        with self.named(loop_attributes.pop("name", "work"), **loop_attributes) as root:
            for error in errors:
                self.iteration(**{key: error})
                if self.guard.should_stop(trace_id(root)):
                    break
            return self.guard.decision(trace_id(root))

    def timed(self, name, attributes, seconds=0.01, is_error=False, tracer=None):
        """A span on the rig's own clock, so that a test can take minutes in no time."""
        given = {key: value for key, value in attributes.items() if value is not None}
        span = (tracer or self.tracer).start_span(name, attributes=given, start_time=self.clock)
        if is_error:
            span.set_status(StatusCode.ERROR)
        self.clock += int(seconds * SECOND)
        span.end(self.clock)

    def chat(self, thought="Next.", tokens=100, seconds=0.01, **attributes):
        reply = [{"role": "assistant", "parts": [{"type": "text", "content": thought}]}]
        usual = {
            "gen_ai.operation.name": "chat",
            "gen_ai.output.messages": json.dumps(reply),
            "gen_ai.usage.input_tokens": tokens,
            "gen_ai.usage.output_tokens": None if tokens is None else 10,
        }
        self.timed("chat", {**usual, **attributes}, seconds)

    def tool(self, name, arguments, result, is_error=False, seconds=0.01):
        attributes = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": name,
            "gen_ai.tool.call.arguments": json.dumps(arguments) if isinstance(arguments, dict) else arguments,
            "gen_ai.tool.call.result": result,
        }
        self.timed(f"execute_tool {name}", attributes, seconds, is_error)

    def step(self, tool=None, arguments="{}", result="ok", *, thought="Next.", tokens=100, **tool_options):
        self.chat(thought, tokens)
        if tool is not None:
            self.tool(tool, arguments, result, **tool_options)

    def exported(self, name):
        if name == "loopguard.decision":  # on a busy machine, its thread can outlast the hook
            self.guard.force_flush()
        return [span for span in self.exporter.get_finished_spans() if span.name == name]

    def events(self, name):
        return [event for span in self.exporter.get_finished_spans() for event in span.events if event.name == name]

    def points(self, metric_name):
        data = self.reader.get_metrics_data()
        scopes = [scope for resource in data.resource_metrics for scope in resource.scope_metrics]
        metrics = [metric for scope in scopes for metric in scope.metrics if metric.name == metric_name]
        return [point for metric in metrics for point in metric.data.data_points]

    def total(self, metric_name, **labels):
        """The sum over the series with these labels, which are given without `loopguard.`."""
        wanted = {f"loopguard.{key}": value for key, value in labels.items()}.items()
        return sum(point.value for point in self.points(metric_name) if wanted <= dict(point.attributes).items())
