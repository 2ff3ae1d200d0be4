"""Time and memory of reading a journal, and what writing one adds to a span.

    .venv/bin/python benchmarks/journal.py [--events 150000 1000000]

The journal is made of copies of real records: agents and scored loops, 50 of them open at a time. Each command runs
in a process of its own, and its CPU time, start-up included, is divided by that of `json.loads` on each line. It
needs 900 MB of temporary space, and exits 1 if a target is missed.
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
from collections.abc import Iterator
from datetime import datetime, timedelta, timezone
from pathlib import Path

from opentelemetry.sdk.trace import TracerProvider

from otel_loopguard import Budget, LoopGuardProcessor, Policy

OPEN_AT_ONCE = 50
FIRST_TARGET, AGAIN_TARGET, MAX_GROWTH = 4.0, 1.0, 1.5
LOOPGUARD = ["-m", "otel_loopguard"]
# Until the page has been sent its first list of loops.
DASHBOARD = """
import json, sys
from pathlib import Path
from websockets.sync.client import connect
from otel_loopguard._server.dashboard import running_dashboard
with running_dashboard(Path(sys.argv[-1]), host="127.0.0.1", port=0) as url:
    with connect(url.replace("http", "ws") + "/ws", proxy=None, max_size=None) as socket:
        while not json.loads(socket.recv()).get("totals", {}).get("loops"):
            pass
"""
AGAIN = {
    "status again": [*LOOPGUARD, "status"],
    "metrics": [*LOOPGUARD, "metrics", "fix-tests"],
    "report": [*LOOPGUARD, "report"],
    "graph": [*LOOPGUARD, "graph"],
    "history": [*LOOPGUARD, "history"],
    "dashboard": ["-c", DASHBOARD],
}
# A child's peak memory starts at its parent's, so a small process launches each command.
LAUNCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], capture_output=True, check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
"""


def guard_loops(journal: Path | None, iterations: int, steps: int = 0, *, is_stuck: bool = False) -> float:
    """A scored loop, or an agent. Returns the CPU seconds of all threads."""
    provider = TracerProvider(shutdown_on_exit=False)
    policy = Policy(mode="observe", budget=Budget(max_iterations=None))
    provider.add_span_processor(guard := LoopGuardProcessor(policy, tracer_provider=provider, journal=journal))
    tracer, started = provider.get_tracer("benchmark"), time.process_time()
    agent = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": "support"}
    with tracer.start_as_current_span("loop", attributes=agent if steps else {"loopguard.name": "fix-tests"}):
        for left in reversed(range(iterations)):
            tracer.start_span("attempt", attributes={"loopguard.error_signal": left, "loopguard.worker": "coder"}).end()
        for step in range(steps):
            topic = "refunds" if is_stuck else words(step)
            chat = {"operation.name": "chat", "usage.input_tokens": 900, "usage.output_tokens": 70, "usage.cost": 0.004}
            tool = {"operation.name": "execute_tool", "tool.name": "search"}
            for attributes in (chat, tool | {"tool.call.arguments": topic, "tool.call.result": words(topic)}):
                tracer.start_span("call", attributes={f"gen_ai.{key}": each for key, each in attributes.items()}).end()
    assert guard.force_flush()
    provider.shutdown()
    return time.process_time() - started


def words(seed: object) -> str:
    chance = random.Random(str(seed))
    return " ".join("".join(chance.choices(string.ascii_lowercase, k=6)) for _ in range(8))


def real_loops(path: Path) -> list[list[dict]]:
    """Of every ten, six are healthy agents, one is stuck, and three are scored loops."""
    loops = []
    for iterations, steps in [(0, 3), (0, 5), (0, 8), (0, 12), (0, 20), (0, 30), (0, 25), (3, 0), (8, 0), (15, 0)]:
        guard_loops(path, iterations, steps, is_stuck=steps == 25)
        loops.append([json.loads(line) for line in path.read_text().splitlines()])
        path.unlink()
    return loops


def write_journal(path: Path, events: int) -> None:
    """At the rate of ten million events a week."""
    chance, loops = random.Random(0), itertools.cycle(real_loops(path))
    start = datetime.now(timezone.utc) - (pace := timedelta(weeks=1) / 10_000_000) * events

    def one_after_another() -> Iterator[dict]:
        while True:
            trace_id = f"{chance.getrandbits(128):032x}"
            ids = {"loopId": f"{chance.getrandbits(64):016x}", "traceId": trace_id, "parentLoopId": trace_id}
            for record in next(loops):
                yield record | ids | ({"spanId": f"{chance.getrandbits(64):016x}"} if "spanId" in record else {})

    writers = [one_after_another() for _ in range(OPEN_AT_ONCE)]
    with path.open("w") as file:
        for index in range(events):
            timestamp = (start + pace * index).isoformat().replace("+00:00", "Z")
            file.write(
                json.dumps(next(chance.choice(writers)) | {"timestamp": timestamp}, separators=(",", ":")) + "\n"
            )


def parsing_seconds(journal: Path) -> float:
    started = time.process_time()
    with journal.open(encoding="utf-8") as file:
        for line in file:
            json.loads(line)
    return time.process_time() - started


def measure(arguments: list[str], journal: Path) -> tuple[float, float]:
    """CPU seconds, and peak resident MB."""
    command = [sys.executable, "-S", "-c", LAUNCHER, sys.executable, *arguments, str(journal)]
    command = command if arguments[0] == "-c" else command[:-1]
    # Modules are compiled once, as they are in an installed package.
    caching = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(journal.with_name("bytecode"))}
    output = subprocess.check_output(command, env=os.environ | caching | {"LOOPGUARD_JOURNAL": str(journal)})
    seconds, peak = map(float, output.split())
    return seconds, peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def measure_journal(journal: Path, events: int) -> dict[str, tuple[float, float]]:
    """For each command, its seconds and their ratio to parsing. Each time is the least of three."""
    write_journal(journal, events)
    index, parsing, firsts = journal.with_name(f".{journal.name}.index"), [], []
    for _ in range(3):
        index.unlink(missing_ok=True)
        parsing.append(parsing_seconds(journal))
        firsts.append(measure(AGAIN["status again"], journal))
    results = {"status first": min(firsts), "start-up alone": measure([*LOOPGUARD, "--version"], journal)}
    results |= {name: min(measure(arguments, journal) for _ in range(3)) for name, arguments in AGAIN.items()}
    sizes = f"{journal.stat().st_size / 1e6:.0f} MB, index {index.stat().st_size / 1e6:.0f} MB"
    print(f"\n{events:,} events, {sizes}; json.loads takes {min(parsing):.2f} s")
    print(f"{'command':14} {'seconds':>8} {'ratio':>6} {'peak MB':>8}")
    for name, (seconds, peak) in results.items():
        print(f"{name:14} {seconds:8.2f} {seconds / min(parsing):6.2f} {peak:8.0f}", flush=True)
    return {name: (seconds, seconds / min(parsing)) for name, (seconds, _) in results.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--events", type=int, nargs="+", default=[150_000, 1_000_000], help="The journals' sizes.")
    results = []
    for events in sorted(parser.parse_args().events):
        with tempfile.TemporaryDirectory() as folder:
            results.append(measure_journal(Path(folder, "loops.jsonl"), events))
    with tempfile.TemporaryDirectory() as folder:
        without, with_one = (min(guard_loops(each, 10_000) for _ in range(5)) for each in (None, Path(folder, "j")))
    print(f"\nWriting adds {(with_one - without) * 100:.0f} µs of CPU to an iteration, on both threads together.")
    targets = {
        f"The first status takes at most {FIRST_TARGET:g} times json.loads": all(
            each["status first"][1] <= FIRST_TARGET for each in results
        ),
        "With an index, each command takes no longer than json.loads": all(
            each[name][1] <= AGAIN_TARGET for each in results for name in AGAIN
        ),
        "With an index, status, metrics and history take no longer as the journal grows": all(
            results[-1][name][0] <= MAX_GROWTH * results[0][name][0] for name in ("status again", "metrics", "history")
        ),
    }
    for target, holds in targets.items():
        print(f"{target}: {'holds' if holds else 'DOES NOT HOLD'}")
    return 0 if all(targets.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
