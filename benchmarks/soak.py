"""A million spans over 100,000 traces on eight threads, a tenth of the traces never ended.

Quotas, refusals and a tuned risk score are on.

    python benchmarks/soak.py [TRACES]

Exits 1 unless memory levels off, no fault happens, and the stops of loops that stay open all hold.
"""

import gc
import logging
import resource
import sys
from concurrent.futures import ThreadPoolExecutor

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.trace import use_span

from otel_loopguard import LoopGuardProcessor, Policy, Quota, Risk, ToolPolicy, check_call, should_stop

THREADS, PHASES, LIVE_STOPS = 8, 10, 200
MOST_GROWTH = 1.05
USERS = 5000
POLICY = Policy(
    quotas=[Quota(per="user.id", window="day", max_steps=50), Quota(max_tokens=10**12)],
    tools={"search": ToolPolicy(max_identical_calls=3)},
    risk=Risk(warn_at=2, stop_at=2.2, weights={"steps": 1}),
)


class Problems(logging.Handler):
    """Whatever the guard contained, or the SDK caught."""

    def __init__(self):
        super().__init__(logging.ERROR)
        self.count = 0

    def emit(self, record):
        self.count += 1
        print(self.format(record), file=sys.stderr)


def one_trace(tracer, number):
    """Ten spans: a scored loop, an agent or plain traffic."""
    kind = number % 3
    opening = [{"loopguard.name": f"job-{number % 500}"}, {"gen_ai.operation.name": "invoke_agent"}, {}][kind]
    root = tracer.start_span("root", attributes={**opening, "user.id": f"user-{number % USERS}"})
    with use_span(root):
        for i in range(9):
            call = {"gen_ai.tool.name": "search", "gen_ai.tool.call.arguments": "{}"}
            attributes = [
                {"loopguard.error_signal": 20 - i * (number % 2)},
                {**call, "gen_ai.tool.call.result": f"{number} {i * (number % 2)}"},
                {"http.route": "/"},
            ][kind]
            if kind == 1:
                check_call("search", {})
            child = tracer.start_span("child", attributes=attributes)
            if number % 10 or i < 8:
                child.end()
            should_stop(root.get_span_context().trace_id)
    if number % 10:
        root.end()


def main(traces):
    problems = Problems()
    logging.getLogger().addHandler(problems)
    provider, reader = TracerProvider(shutdown_on_exit=False), InMemoryMetricReader()
    meters = MeterProvider(metric_readers=[reader], shutdown_on_exit=False)
    provider.add_span_processor(LoopGuardProcessor(POLICY, tracer_provider=provider, meter_provider=meters))
    tracer = provider.get_tracer("soak")

    live = [tracer.start_span("live") for _ in range(LIVE_STOPS)]
    for root in live:
        with use_span(root):
            tracer.start_span("attempt", attributes={"loopguard.error_signal": 0}).end()

    blocks, size = [], traces // PHASES
    with ThreadPoolExecutor(THREADS) as pool:
        for phase in range(PHASES):
            numbers = range(phase * size, (phase + 1) * size)
            list(
                pool.map(
                    lambda part: [one_trace(tracer, n) for n in part], (numbers[i::THREADS] for i in range(THREADS))
                )
            )
            reader.get_metrics_data()
            gc.collect()
            blocks.append(sys.getallocatedblocks())
            peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            print(f"{numbers.stop * 10:>9,} spans {blocks[-1]:>10,} heap blocks {peak_mb:6.0f} MB at most", flush=True)

    held = sum(should_stop(root.get_span_context().trace_id) for root in live)
    growth = blocks[-1] / blocks[PHASES // 2 - 1]
    print(f"second half: heap x {growth:.3f}; faults: {problems.count}; live stops held: {held} of {LIVE_STOPS}")
    return growth > MOST_GROWTH or problems.count > 0 or held < LIVE_STOPS


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if len(sys.argv) > 1 else 100_000))
