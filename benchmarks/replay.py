"""Time and memory of `loopguard replay` and `loopguard report` on a Collector's file of OTLP JSON Lines.

    .venv/bin/python benchmarks/replay.py [--spans 100000 1000000]

The file has a day of generated traces, 50 of them open at a time, in batches of 512 spans in the order in which they
end. About a third of the spans are of agents and scored loops, and the rest are of requests to a database. Each command
runs in a process of its own, start-up included, and must find every loop and stop. A million spans need 1.5 GB of
temporary space.
"""

import argparse
import itertools
import json
import os
import random
import string
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

OPEN_AT_ONCE, BATCH = 50, 512
DAY_NS = 86_400 * 10**9
LENGTHS = {"healthy": (3, 5, 8, 12, 20, 30), "stuck": (10,), "scored": (3, 8), "unrelated": (4, 9, 19) * 10}
KINDS = [(kind, length) for kind, lengths in LENGTHS.items() for length in lengths]
VALUE_KEYS = {str: "stringValue", int: "intValue", float: "doubleValue"}

chance = random.Random(0)
WORDS = ["".join(chance.choices(string.ascii_lowercase, k=chance.randint(3, 9))) for _ in range(20_000)]


def words(count):
    return " ".join(chance.choices(WORDS, k=count))


def calls(steps, is_stuck):
    exchange = words(4), words(80)
    for step in range(steps):
        query, result = exchange if is_stuck else (words(4), words(80))
        reply = [{"role": "assistant", "parts": [{"type": "text", "content": words(20)}]}]
        chat = {"operation.name": "chat", "output.messages": json.dumps(reply)}
        usage = {"usage.input_tokens": 900 + 150 * step, "usage.output_tokens": 70, "usage.cost": 0.004}
        tool = {"operation.name": "execute_tool", "tool.name": "search"}
        content = {"tool.call.arguments": json.dumps({"query": query}), "tool.call.result": result}
        for call in (chat | usage, tool | content):
            yield call["operation.name"], {f"gen_ai.{key}": value for key, value in call.items()}


def plan(kind, length):
    """The name and attributes of each span of a trace. The root is last."""
    if kind == "unrelated":
        return [("SELECT", {"db.system.name": "postgresql"})] * length + [("GET /", {"http.route": "/"})]
    if kind == "scored":
        attempts = [("attempt", {"loopguard.error_signal": left}) for left in reversed(range(length))]
        return [*attempts, ("fix-tests", {"loopguard.name": "fix-tests"})]
    agent = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": "support"}
    identity = {"gen_ai.conversation.id": words(3), "user.id": words(2)}
    return [*calls(length, kind == "stuck"), ("invoke_agent", agent | identity)]


def encoded(attributes):
    return [{"key": key, "value": {VALUE_KEYS[type(value)]: value}} for key, value in attributes.items()]


def trace(kind, length, clock):
    """Each span ends when it is asked for."""
    spans, trace_id, root_id = plan(kind, length), chance.randbytes(16).hex(), chance.randbytes(8).hex()
    began = ended = next(clock)
    for left, (name, attributes) in zip(reversed(range(len(spans))), spans, strict=True):
        ids = {"spanId": chance.randbytes(8).hex(), "parentSpanId": root_id} if left else {"spanId": root_id}
        started, ended = ended if left else began, next(clock)
        times = {"startTimeUnixNano": str(started), "endTimeUnixNano": str(ended)}
        yield {"traceId": trace_id, **ids, "name": name, "kind": 1, **times, "attributes": encoded(attributes)}


def interleaved(count, made):
    """At least `count` spans, of whole traces. `made` counts the traces of each kind."""
    clock, kinds, running = itertools.count(time.time_ns() - DAY_NS, DAY_NS // count), itertools.cycle(KINDS), []
    while count > 0 or running:
        while count > 0 and len(running) < OPEN_AT_ONCE:
            kind, length = next(kinds)
            made[kind] += 1
            count -= 1 + length * (2 if kind in ("healthy", "stuck") else 1)
            running.append(trace(kind, length, clock))
        if span := next(chosen := chance.choice(running), None):
            yield span
        else:
            running.remove(chosen)


def write_recording(path, count):
    made = Counter()
    spans, resource = interleaved(count, made), {"attributes": encoded({"service.name": "shop"})}
    with path.open("w", encoding="utf-8") as file:
        while batch := list(itertools.islice(spans, BATCH)):
            group = {"resource": resource, "scopeSpans": [{"scope": {"name": "benchmark"}, "spans": batch}]}
            print(json.dumps({"resourceSpans": [group]}, separators=(",", ":")), file=file)
    return made


def measure(arguments, output):
    """CPU seconds, and peak resident MB. A child's peak starts at its parent's, so this process loads little."""
    settings = {name: value for name, value in os.environ.items() if not name.startswith("LOOPGUARD_")}
    settings |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(output.with_name("bytecode"))}
    with output.open("wb") as file:
        child = subprocess.Popen([sys.executable, "-m", "otel_loopguard", *arguments], stdout=file, env=settings)
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"loopguard {arguments[0]} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def last_line(path):
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 100_000))
        return file.read().splitlines()[-1].decode()


def measure_recording(folder, count):
    recording, output = folder / "traces.jsonl", folder / "output"
    # A small run first compiles the modules, as an install does. That takes more memory than any replay.
    write_recording(recording, 100)
    measure(["report", str(recording)], output)
    made = write_recording(recording, count)
    loops, stopped = made.total() - made["unrelated"], made["stuck"]
    print(f"{count:,} spans, {made.total():,} traces, {recording.stat().st_size / 1e6:.0f} MB", flush=True)
    for command, expected in (
        (["replay"], [f" {loops:,} loops: {stopped:,} stopped"]),
        (["report", "--json"], [f'"loops": {loops},', f'"stopped": {stopped},']),
    ):
        seconds, peak = measure([*command, str(recording)], output)
        if not all(each in last_line(output) for each in expected):
            sys.exit(
                f"loopguard {command[0]} did not find {loops} loops and {stopped} stops: {last_line(output)[:500]}"
            )
        print(
            f"  {command[0]}: {seconds:.1f} s of CPU, {count / seconds:,.0f} spans a second, {peak:.0f} MB", flush=True
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--spans", type=int, nargs="+", default=[100_000], metavar="N", help="the files' sizes")
    for spans in parser.parse_args().spans:
        with tempfile.TemporaryDirectory() as folder:
            measure_recording(Path(folder), spans)
