"""The CPU time of one call of `loopguard hook`, beside unwedge's hook and the start of a bare Python.

Needs the `peers` group. Each hook has a session of its own with the same calls, and they take turns.
"""

import argparse
import json
import random
import resource
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path


def cpu_ms(command, event, home):
    def used():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    before = used()
    environment = {"HOME": home, "UNWEDGE_MODE": "stop"}
    subprocess.run(
        command, input=json.dumps(event).encode(), env=environment, cwd=home, capture_output=True, check=True
    )
    return (used() - before) * 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=60)
    ours = [sys.executable, "-I", "-m", "otel_loopguard", "hook", "codex"]
    runs = {
        "python -c pass": ([sys.executable, "-c", "pass"], "PostToolUse"),
        "loopguard, before a call": (ours, "PreToolUse"),
        "loopguard, after a call": (ours, "PostToolUse"),
        "unwedge, after a call": ([Path(sys.executable).with_name("unwedge"), "hook"], "PostToolUse"),
    }
    times, draw = defaultdict(list), random.Random(0)
    words = ["".join(draw.choices("abcdefghijklmnop", k=6)) for _ in range(5000)]
    with tempfile.TemporaryDirectory() as home:
        for number in range(parser.parse_args().calls):
            event = {"session_id": "s1", "turn_id": "t1", "cwd": home, "tool_name": "Bash", "tool_use_id": f"c{number}"}
            event["tool_input"] = {"command": f"cat src/{draw.choice(words)}.py"}
            event["tool_response"] = "\n".join(" ".join(draw.choices(words, k=7)) for _ in range(40))
            for name, (command, kind) in runs.items():
                times[name].append(cpu_ms(command, event | {"hook_event_name": kind}, home))
        if logs := [*Path(home).rglob("*.log")]:
            sys.exit(f"A hook failed: {logs[0].read_text()}")
    for name, each in times.items():
        first, whole, last = map(statistics.median, (each[:15], each, each[-15:]))
        print(f"{name:<26}{whole:6.1f} ms   first 15 calls {first:6.1f}   last 15 {last:6.1f}")


if __name__ == "__main__":
    main()
