"""What the guard costs, beside a bare span and beside its peers, in one run.

    python benchmarks/overhead.py

Each figure is CPU time: the median ratio of short, interleaved rounds, with metrics on and no exporter.
"""

import gc
import json
import logging
import os
import random
import statistics
import string
import sys
import time
import tracemalloc

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.trace import use_span

from otel_loopguard import Budget, LoopGuardProcessor, Policy, should_stop

os.environ["DO_NOT_TRACK"] = "1"  # read by LoopGain
ROUNDS = 61
AGENT = {"gen_ai.operation.name": "invoke_agent"}
UNLIMITED = Policy(budget=Budget(max_iterations=None, max_steps=None))


def tracer_with(processor):
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(processor)
    return provider.get_tracer("benchmark")


def cpu(work, *arguments):
    start = time.process_time()
    work(*arguments)
    return time.process_time() - start


def median(measure, rounds=ROUNDS):
    return statistics.median(measure() for _ in range(rounds))


def iterations(tracer, key, first, count):
    for i in range(first, first + count):
        with tracer.start_as_current_span("child", attributes={key: 100 * 0.99**i, "a": 1, "b": "x"}):
            pass


def loops(tracer, key):
    """Ten loops of twenty, so that opening and closing a loop is part of the figure."""
    for _ in range(10):
        with tracer.start_as_current_span("root"):
            iterations(tracer, key, 0, 20)


def invented_steps(count):
    """Healthy steps with the mean text lengths of a coding agent: thought 650, arguments 330, result 750."""
    rng = random.Random(0)
    vocabulary = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 9))) for _ in range(3000)]

    def text(length):
        return " ".join(rng.choices(vocabulary, k=length // 6))[:length]

    return [(text(650), json.dumps({"command": text(315)}), text(750), 2000 + 300 * i) for i in range(count)]


def emit(tracer, steps):
    for thought, arguments, result, tokens in steps:
        reply = json.dumps([{"role": "assistant", "parts": [{"type": "text", "content": thought}]}])
        chat = {"operation.name": "chat", "output.messages": reply, "usage.input_tokens": tokens}
        tool = {
            "operation.name": "execute_tool",
            "tool.name": "shell",
            "tool.call.arguments": arguments,
            "tool.call.result": result,
        }
        for attributes in (chat, tool):
            tracer.start_span("call", attributes={f"gen_ai.{key}": value for key, value in attributes.items()}).end()


def agent_run(tracer, steps):
    with tracer.start_as_current_span("agent", attributes=AGENT):
        emit(tracer, steps)


def longguard_run(steps):
    from longguard import AgentStep, CircuitBreaker, GuardConfig

    breaker = CircuitBreaker(GuardConfig(max_steps=sys.maxsize, max_tokens_per_run=sys.maxsize))
    for number, (thought, arguments, result, tokens) in enumerate(steps, 1):
        breaker.check(AgentStep(number, thought, "shell", arguments, result, tokens_used=tokens))


def loopgain_loops():
    from loopgain import LoopGain

    for _ in range(10):
        peer = LoopGain(target_error=0)
        for i in range(20):
            peer.observe(100 * 0.99**i)
            peer.should_continue()


def late_against_early(tracer):
    early, late = tracer.start_span("early"), tracer.start_span("late")
    with use_span(late):
        iterations(tracer, "loopguard.error_signal", 0, 2000)

    def twenty(root, first):
        with use_span(root):
            return cpu(iterations, tracer, "loopguard.error_signal", first, 20)

    ratios = []
    for round_ in range(ROUNDS):
        early.end()
        early = tracer.start_span("early")
        twenty(early, -10)
        ratios.append(twenty(late, 2000 + 20 * round_) / twenty(early, 10))
    return statistics.median(ratios)


def ask_against_a_span(tracer, bare):
    with tracer.start_as_current_span("root") as root:
        iterations(tracer, "loopguard.error_signal", 0, 20)
        trace_id = root.get_span_context().trace_id

        def ask():
            for _ in range(2100):
                should_stop(trace_id)

        return median(lambda: cpu(ask) / 10 / cpu(loops, bare, "other"))


def kilobytes_a_loop(tracer, attributes, fill, count=10):
    """What the guard holds for an open loop: the heap's growth, less that of the same spans without it."""
    roots = []
    gc.collect()
    tracemalloc.start()
    for _ in range(count):
        roots.append(tracer.start_span("root", attributes=attributes))
        with use_span(roots[-1]):
            fill(tracer)
    gc.collect()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return held / count / 1000


def main():
    logging.disable(logging.CRITICAL)
    meters = MeterProvider(metric_readers=[InMemoryMetricReader()], shutdown_on_exit=False)
    bare, tracer = tracer_with(SpanProcessor()), tracer_with(LoopGuardProcessor(UNLIMITED, meter_provider=meters))
    steps, long_run = invented_steps(30), invented_steps(200)

    def against_bare(key):
        return median(lambda: cpu(loops, tracer, key) / cpu(loops, bare, key))

    def added(work):
        return cpu(agent_run, tracer, work) - cpu(agent_run, bare, work)

    def memory(attributes, fill):
        return kilobytes_a_loop(tracer, attributes, fill) - kilobytes_a_loop(bare, attributes, fill)

    def huge_result():
        return added([("Read it.", "{}", random.choice("xyz") * 10_000_000, 100)]) * 1e3

    figures = {
        "a bare span, microseconds": lambda: median(lambda: cpu(loops, bare, "other")) / 210 * 1e6,
        "unrelated span / bare span": lambda: against_bare("other"),
        "scored iteration / bare span": lambda: against_bare("loopguard.error_signal"),
        "LoopGain's observe / bare span": lambda: median(lambda: cpu(loopgain_loops) / cpu(loops, bare, "other")),
        "added cost of an agent step, milliseconds": lambda: median(lambda: added(steps)) / len(steps) * 1e3,
        "added cost of an agent step / LongGuard's check": lambda: median(
            lambda: added(steps) / cpu(longguard_run, steps)
        ),
        "iteration 2,000 / iteration 20": lambda: late_against_early(tracer),
        "should_stop / bare span": lambda: ask_against_a_span(tracer, bare),
        "a step with a 10 MB result, milliseconds": lambda: median(huge_result, 9),
        "scored loop after 200 iterations, KB": lambda: memory(
            None, lambda each: iterations(each, "loopguard.error_signal", 0, 200)
        ),
        "agent loop after 200 steps, KB": lambda: memory(AGENT, lambda each: emit(each, long_run)),
    }
    for label, measure in figures.items():
        print(f"{label:50} {measure():8.2f}", flush=True)


if __name__ == "__main__":
    main()
