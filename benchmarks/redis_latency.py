"""What sharing loops through Redis costs: latency beside a bare GET, the longest wait in an outage, and server load.

    python benchmarks/redis_latency.py [--json]

It starts its own server on loopback: REDIS_SERVER, or else valkey-server or redis-server from PATH.
"""

import argparse
import json
import logging
import statistics
import sys
import tempfile
from pathlib import Path
from time import perf_counter, process_time, thread_time

import redis
from opentelemetry.sdk.trace import TracerProvider

from otel_loopguard import Budget, LoopGuardProcessor, Policy

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.redis_server import RedisServer, wait_until

CALLS = 2000
LOOPS = 200
ENDLESS = Policy(budget=Budget(max_iterations=None, max_steps=None))
MODEL_CALL = {"gen_ai.operation.name": "chat", "gen_ai.usage.input_tokens": 1200, "gen_ai.usage.output_tokens": 150}


class Agent:
    def __init__(self, server):
        provider = TracerProvider(shutdown_on_exit=False)
        self.guard = LoopGuardProcessor(ENDLESS, tracer_provider=provider, redis_url=server.url)
        provider.add_span_processor(self.guard)
        self.tracer, self._error = provider.get_tracer("benchmark"), 1e6

    def loop(self, loop_id=None):
        attributes = {"loopguard.name": "work", **({"loopguard.id": loop_id} if loop_id else {})}
        return self.tracer.start_as_current_span("work", attributes=attributes)

    def iterate(self):
        self._error *= 0.999
        self.tracer.start_span("attempt", attributes={"loopguard.error_signal": self._error}).end()

    def flush(self):
        wait_until(self.guard.force_flush)


def microseconds(call):
    started = perf_counter()
    call()
    return (perf_counter() - started) * 1e6


def percentiles(samples):
    return {"p50_us": round(statistics.median(samples)), "p99_us": round(statistics.quantiles(samples, n=100)[98])}


def latency(server):
    """The calls take turns, so that a busy machine slows all alike."""
    agent, samples = (
        Agent(server),
        {"bare GET": [], "should_stop after an iteration": [], "should_stop, nothing new": []},
    )
    server.client.set("bare", "x")
    with agent.loop("latency"):
        for _ in range(CALLS):
            get, after_iteration, idle = samples.values()
            agent.iterate()
            after_iteration.append(microseconds(agent.guard.should_stop))
            idle.append(microseconds(agent.guard.should_stop))
            get.append(microseconds(lambda: server.client.get("bare")))
    agent.guard.shutdown()
    for name, times in samples.items():
        yield name, percentiles(times)


def first_read(server):
    """By a process that has a connection and has never seen the loop."""
    for length in (10, 1_000, 10_000):
        agent, times = Agent(server), []
        with agent.loop(loop_id := f"length-{length}"):
            for _ in range(length):
                agent.iterate()
                agent.guard.should_stop()
        agent.flush()
        agent.guard.shutdown()
        reader = Agent(server).guard
        reader.should_stop(loop_id="another")
        for _ in range(100):
            reader._core.store.forget(loop_id)
            times.append(microseconds(lambda: reader.should_stop(loop_id=loop_id)))  # noqa: B023
        reader.shutdown()
        size = server.client.memory_usage(f"loopguard:v2:{{id:{loop_id}}}", samples=0)
        yield f"first read of {length:,} iterations", {"p50_us": percentiles(times)["p50_us"], "server_bytes": size}


def load(server):
    """Named loops of 10 and 50 iterations, each with one model call and one should_stop."""
    for length in (10, 50):
        server.client.flushall()
        agent = Agent(server)
        agent.guard.should_stop(loop_id="warm")
        before, cpu_before = server.client.info("all"), process_time()
        hook_seconds = 0.0
        for _ in range(LOOPS):
            with agent.loop():
                for _ in range(length):
                    started = thread_time()
                    agent.tracer.start_span("chat", attributes=MODEL_CALL).end()
                    agent.iterate()
                    hook_seconds += thread_time() - started
                    agent.guard.should_stop()
        agent.flush()
        cpu, after = process_time() - cpu_before, server.client.info("all")
        agent.guard.shutdown()
        used = {name: after[name] - before[name] for name in ("used_memory", "used_cpu_user", "used_cpu_sys")}
        calls = after["cmdstat_evalsha"]["calls"] - before["cmdstat_evalsha"]["calls"]
        iterations = LOOPS * length
        yield (
            f"loops of {length} iterations",
            {
                "server_bytes_a_loop": round(used["used_memory"] / LOOPS),
                "script_calls_an_iteration": round(calls / iterations, 2),
                "server_cpu_us_a_call": round((used["used_cpu_user"] + used["used_cpu_sys"]) / calls * 1e6),
                "client_cpu_us_an_iteration": round(cpu / iterations * 1e6),
                "of_which_us_in_its_two_spans": round(hook_seconds / iterations * 1e6),
            },
        )


def outages(server):
    for name, begin, end in (("frozen", server.freeze, server.thaw), ("killed", server.kill, server.start)):
        agent, times = Agent(server), []
        with agent.loop(name):
            agent.iterate()
            agent.flush()
            begin()
            for _ in range(CALLS):
                agent.iterate()
                times.append(microseconds(agent.guard.should_stop))
            flush = microseconds(agent.guard.force_flush)
            end()
        agent.flush()
        agent.guard.shutdown()
        longest = {"longest_ms": round(max(times) / 1000, 1), "force_flush_ms": round(flush / 1000, 1)}
        yield f"should_stop, server {name}", {**percentiles(times), **longest}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--json", action="store_true", help="one object a line")
    as_json = parser.parse_args().json
    logging.getLogger("otel_loopguard").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder, RedisServer(folder) as server:
        info = server.client.info()
        version = f"valkey {info['valkey_version']}" if "valkey_version" in info else f"redis {info['redis_version']}"
        print(f"{version}, redis-py {redis.__version__}, Python {sys.version.split()[0]}", file=sys.stderr)
        for measure in (latency, first_read, load, outages):
            for name, figures in measure(server):
                text = "  ".join(f"{key}={value:,}" for key, value in figures.items())
                print(json.dumps({"case": name, **figures}) if as_json else f"{name:36}{text}", flush=True)


if __name__ == "__main__":
    main()
