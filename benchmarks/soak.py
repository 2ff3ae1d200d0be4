"""A million spans over 100,000 traces on eight threads, a tenth of the traces never ended.

Quotas, refusals, a tuned risk score and a judge are on. One trace in 50 also runs a wrapped client's loop.

    python benchmarks/soak.py [TRACES [OPEN_LOOPS]]    # needs openai

Exits 1 unless memory levels off, no fault happens, and the stops of loops that stay open all hold.
"""

import gc
import json
import logging
import resource
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import httpx2
from openai import OpenAI
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.trace import use_span

from otel_loopguard import Judge, LoopGuardProcessor, Policy, Quota, Risk, ToolPolicy, check_call, should_stop, wrap

THREADS, PHASES, WRAPPED_EVERY = 8, 10, 50
MOST_GROWTH = 1.05
USERS = 5000
replies, questions = count(), count()


def judge(prompt):
    next(questions)
    return '{"stuck": 0.9, "reason": "It polls without end.", "advice": "Give up."}'


POLICY = Policy(
    judge=Judge(ask=judge),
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


def stuck_model(request):
    number = next(replies)
    function = {"name": "look_up", "arguments": json.dumps({"query": f"refund policy, wording {number}"})}
    message = {"role": "assistant", "tool_calls": [{"id": f"call-{number}", "type": "function", "function": function}]}
    choices = [{"index": 0, "message": message, "finish_reason": "tool_calls"}]
    usage = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}
    return httpx2.Response(200, json={"id": f"reply-{number}", "model": "gpt-4o", "choices": choices, "usage": usage})


def wrapped_loop(client):
    messages = [{"role": "user", "content": "Find the refund policy."}]
    for _ in range(12):
        message = client.chat.completions.create(model="gpt-4o", messages=messages).choices[0].message
        if not message.tool_calls:
            return
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "No results found."}
        messages += [message.model_dump(exclude_none=True), result]


def one_trace(tracer, client, number):
    """Ten spans: a scored loop, an agent or plain traffic."""
    if number % WRAPPED_EVERY == 0:
        wrapped_loop(client)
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


def main(traces=100_000, open_loops=2000):
    problems = Problems()
    logging.getLogger().addHandler(problems)
    provider, reader = TracerProvider(shutdown_on_exit=False), InMemoryMetricReader()
    meters = MeterProvider(metric_readers=[reader], shutdown_on_exit=False)
    provider.add_span_processor(LoopGuardProcessor(POLICY, tracer_provider=provider, meter_provider=meters))
    tracer = provider.get_tracer("soak")
    client = wrap(
        OpenAI(
            api_key="none",
            base_url="http://127.0.0.1",
            http_client=httpx2.Client(transport=httpx2.MockTransport(stuck_model)),
        )
    )

    live = [tracer.start_span("live") for _ in range(open_loops)]
    for root in live:
        with use_span(root):
            tracer.start_span("attempt", attributes={"loopguard.error_signal": 0}).end()

    blocks, size = [], traces // PHASES
    with ThreadPoolExecutor(THREADS) as pool:
        for phase in range(PHASES):
            numbers = range(phase * size, (phase + 1) * size)
            list(
                pool.map(
                    lambda part: [one_trace(tracer, client, n) for n in part],
                    (numbers[i::THREADS] for i in range(THREADS)),
                )
            )
            reader.get_metrics_data()
            gc.collect()
            blocks.append(sys.getallocatedblocks())
            peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            print(f"{numbers.stop * 10:>9,} spans {blocks[-1]:>10,} heap blocks {peak_mb:6.0f} MB at most", flush=True)

    held = sum(should_stop(root.get_span_context().trace_id) for root in live)
    growth = blocks[-1] / blocks[PHASES // 2 - 1]
    print(f"second half: heap x {growth:.3f}; faults: {problems.count}; live stops held: {held} of {open_loops}")
    print(f"wrapped calls: {next(replies):,}; questions to the judge: {next(questions):,}")
    return growth > MOST_GROWTH or problems.count > 0 or held < open_loops


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
