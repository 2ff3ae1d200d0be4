"""Serves metrics with the Python Prometheus exporter. Each input line names loops to run, and is echoed after."""

import sys

from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.trace import TracerProvider
from prometheus_client import start_http_server

from otel_loopguard import Budget, LoopGuardProcessor, Policy, loop
from otel_loopguard._commands.demo import scenarios

meters = MeterProvider([PrometheusMetricReader()])


def demo():
    tracers = TracerProvider()
    tracers.add_span_processor(LoopGuardProcessor(scenarios.POLICY, tracer_provider=tracers, meter_provider=meters))
    list(scenarios.run_scenarios(tracers))


def trouble():
    """Dear loops that report nonsense and run into their limit, under a callback that raises."""
    tracers, policy = TracerProvider(), Policy(budget=Budget(max_iterations=2))
    tracers.add_span_processor(
        LoopGuardProcessor(policy, tracer_provider=tracers, meter_provider=meters, on_decision=lambda _: 1 / 0)
    )
    for _ in range(3):
        with loop("trouble") as run:
            for attempt in run:
                attempt.report(error_signal=float("nan"), input_tokens=1_000_000, cost_usd=3)


if __name__ == "__main__":
    start_http_server(int(sys.argv[1]), "127.0.0.1")
    for line in sys.stdin:
        {"demo": demo, "trouble": trouble}[line.strip()]()
        print(line, end="", flush=True)
