"""What `loopguard serve` spends on each span and each question, and the memory that a loop takes.

    python benchmarks/serve.py [--loops N] [--runs FILE] [--json]

The first cases compare its CPU time with that of the Python SDK making and encoding the same agents' spans. --runs is
gzipped JSON Lines of recorded runs, each with `steps` that have `thought`, `tool`, `args`, `observation`,
`input_tokens` and `output_tokens`. Without it the steps are invented.

It runs the real command on loopback and reads its CPU time from /proc, so it needs Linux. The cases with Redis run
when there is a server to start: REDIS_SERVER, or else valkey-server or redis-server on PATH.
"""

import argparse
import gzip
import json
import os
import shutil
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import set_span_in_context
from overhead import invented_steps

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.integrations.serve.replica import Replica
from tests.replay.recordings import as_json, otlp, protobuf
from tests.serve.scenes import Scene

ITERATIONS = 20
BATCH = 256
SDK_BATCH = 512
ROUNDS = 7


def loops(count):
    """For each loop: its iterations, each of three spans, and last its own named span."""
    for trace_id in range(1, count + 1):
        scene = Scene(trace_id)
        with scene.span(name="work"):
            for number in range(ITERATIONS):
                with scene.span(error_signal=0.9**number):
                    scene.chat()
                    scene.tool(f"{number} " + "x" * 250)
        yield [scene.spans[start : start + 3] for start in range(0, len(scene.spans), 3)]


def turns(count):
    """The loops take turns, so a batch has one iteration of each of many."""
    return [iteration for turn in zip(*loops(count), strict=True) for iteration in turn]


def batched(spans):
    return [spans[start : start + BATCH] for start in range(0, len(spans), BATCH)]


def cpu_seconds(replica):
    fields = Path(f"/proc/{replica.process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def resident_bytes(replica):
    return int(Path(f"/proc/{replica.process.pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def redis_usage(server):
    info = server.client.info() if server else {}
    return info.get("used_cpu_user", 0) + info.get("used_cpu_sys", 0), info.get("used_memory", 0)


def measure(batches, count, *, is_json=False, redis=None):
    bodies = [as_json(otlp(batch)) if is_json else protobuf(batch) for batch in batches]
    spans, replica = sum(map(len, batches)), Replica(*(["--redis-url", redis.url] if redis else []))
    try:
        replica.ask(2**100)
        before = cpu_seconds(replica), resident_bytes(replica), time.perf_counter(), *redis_usage(redis)
        for body in bodies:
            replica.post(body, "application/json" if is_json else "application/x-protobuf")
        after = cpu_seconds(replica), resident_bytes(replica), time.perf_counter(), *redis_usage(redis)
        cpu, memory, wall, redis_cpu, redis_memory = (new - old for old, new in zip(before, after, strict=True))
        answers = [replica.ask(1 + index % count) for index in range(1000)]
        assert {each["totals"]["iterations"] for each in answers} == {ITERATIONS}
        figures = {
            "spans_a_cpu_second": round(spans / cpu),
            "spans_a_wall_second": round(spans / wall),
            "cpu_us_a_question": round((cpu_seconds(replica) - after[0]) / len(answers) * 1e6),
            "kib_a_loop": round(memory / count / 1024),
        }
        if redis:
            figures["redis_cpu_us_a_span"] = round(redis_cpu / spans * 1e6)
            figures["redis_cpu_us_a_question"] = round((redis_usage(redis)[0] - after[3]) / len(answers) * 1e6)
            figures["redis_kib_a_loop"] = round(redis_memory / count / 1024)
            redis.client.flushall()
        return figures
    finally:
        replica.close()


def questions_during_a_large_request(spans):
    body, replica, waits = protobuf(spans), Replica(), []
    try:
        replica.ask(2**100)
        thread = threading.Thread(target=replica.post, args=(body,))
        thread.start()
        while thread.is_alive():
            started = time.perf_counter()
            replica.ask(2**100)
            waits.append((time.perf_counter() - started) * 1000)
    finally:
        replica.close()
    waits.sort()
    return {"mib": round(len(body) / 2**20, 1), "p50_ms": round(waits[len(waits) // 2]), "longest_ms": round(waits[-1])}


def read_runs(path):
    if path is None:
        keys = ("thought", "args", "observation", "input_tokens")
        steps = [
            {"tool": "bash", "output_tokens": 200, **dict(zip(keys, each, strict=True))}
            for each in invented_steps(4000)
        ]
        return [steps[start : start + 40] for start in range(0, len(steps), 40)]
    with gzip.open(path, "rt") as lines:
        return [json.loads(line)["steps"] for line in lines][:100]


def run_agent(tracer, steps):
    """Yields after each step."""
    agent = tracer.start_span("invoke_agent", attributes={"gen_ai.operation.name": "invoke_agent"})
    inside = set_span_in_context(agent)
    for step in steps:
        reply = [{"role": "assistant", "parts": [{"type": "text", "content": step["thought"] or ""}]}]
        usage = {f"gen_ai.usage.{key}": step[key] or 0 for key in ("input_tokens", "output_tokens")}
        chat = {"gen_ai.operation.name": "chat", "gen_ai.output.messages": json.dumps(reply), **usage}
        tracer.start_span("chat", inside, attributes=chat).end()
        if step["tool"] is not None:
            call = {"name": step["tool"], "call.arguments": step["args"], "call.result": step["observation"]}
            tool = {"gen_ai.operation.name": "execute_tool", **{f"gen_ai.tool.{key}": call[key] for key in call}}
            tracer.start_span("execute_tool", inside, attributes=tool).end()
        yield True
    agent.end()


def make_and_encode(runs, at_once, flushes):
    """With `flushes`, each step of each agent is an export of its own."""
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    exports = []

    def take_a_step(agent):
        goes_on = next(agent, False)
        if flushes:
            exports.append(exporter.get_finished_spans())
            exporter.clear()
        return goes_on

    for start in range(0, len(runs), at_once):
        running = [run_agent(provider.get_tracer("benchmark"), steps) for steps in runs[start : start + at_once]]
        while running:
            running = list(filter(take_a_step, running))
    spans = exporter.get_finished_spans()
    exports += [spans[start : start + SDK_BATCH] for start in range(0, len(spans), SDK_BATCH)]
    return list(map(protobuf, exports)), sum(map(len, exports))


def against_the_sdk(runs, at_once, *, flushes=False):
    """The median of interleaved rounds, each with new traces."""
    replica, ratios, costs = Replica(), [], []
    try:
        replica.ask(2**100)
        for _ in range(ROUNDS):
            started = time.process_time()
            bodies, spans = make_and_encode(runs, at_once, flushes)
            sdk, before = time.process_time() - started, cpu_seconds(replica)
            for body in bodies:
                replica.post(body)
            serve = cpu_seconds(replica) - before
            ratios.append(serve / sdk)
            costs.append(serve / spans * 1e6)
    finally:
        replica.close()
    return {"times_the_sdk": round(statistics.median(ratios), 2), "cpu_us_a_span": round(statistics.median(costs))}


def cases(count, runs):
    yield "agents, one after another", against_the_sdk(runs, 1)
    yield "agents, 100 at once", against_the_sdk(runs, 100)
    yield "agents, a flush each step", against_the_sdk(runs[:25], 25, flushes=True)
    iterations = turns(count)
    spans = [span for iteration in iterations for span in iteration]
    yield "batches", measure(batched(spans), count)
    yield "batches, JSON", measure(batched(spans), count, is_json=True)
    yield "a request an iteration", measure(iterations, count)
    yield "questions during one request", questions_during_a_large_request(spans)
    if os.environ.get("REDIS_SERVER") or shutil.which("valkey-server") or shutil.which("redis-server"):
        from tests.support.redis_server import RedisServer

        with tempfile.TemporaryDirectory() as folder, RedisServer(folder) as server:
            yield "batches, Redis", measure(batched(spans), count, redis=server)
            yield "a request an iteration, Redis", measure(iterations, count, redis=server)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--loops", type=int, default=200, help="how many run at once")
    parser.add_argument("--runs", type=Path, help="recorded runs of agents")
    parser.add_argument("--json", action="store_true", help="one object a line")
    arguments = parser.parse_args()
    for name, figures in cases(arguments.loops, read_runs(arguments.runs)):
        text = "  ".join(f"{key}={value:,}" for key, value in figures.items())
        print(json.dumps({"case": name, **figures}) if arguments.json else f"{name:32}{text}", flush=True)


if __name__ == "__main__":
    main()
