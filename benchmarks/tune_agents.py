"""Measures `loopguard tune --false-stop-rate`.

    python benchmarks/tune_agents.py recorded --data DIR    each source in DIR/agent_runs with 100 successful runs
    python benchmarks/tune_agents.py maze                   a generated game, in which good runs often repeat a move
    python benchmarks/tune_agents.py speed                  the time to tune 10,000 runs, with no index yet

Runs are dealt into four folds by task. For each fold, the other three are recorded in observe mode and tuned on, and a
real processor then runs the fold under the policy file that was written. The step cap keeps the same promise.
"""

import argparse
import gzip
import json
import logging
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.trace import StatusCode

from otel_loopguard import LoopGuardProcessor, Policy

RATE, FOLDS = 0.02, 4
AGENT = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": "agent"}
MOVES = {"north": (0, -1), "south": (0, 1), "west": (-1, 0), "east": (1, 0)}


def maze_run(number, size=6, limit=60):
    """A player of some skill heads for the far corner, and walks into walls on the way."""
    chance = random.Random(number)
    goal, place, move, steps = (size - 1, size - 1), (0, 0), None, []
    free = {(x, y) for x in range(size) for y in range(size) if chance.random() > 0.15} | {place, goal}
    skill, stubbornness = chance.random(), chance.uniform(0.2, 0.75)
    while place != goal and len(steps) < limit:
        if move is None or chance.random() > stubbornness:
            move = chance.choice(["south", "east"] if chance.random() < skill else list(MOVES))
        ahead = place[0] + MOVES[move][0], place[1] + MOVES[move][1]
        place, seen = (ahead, f"You are in room {ahead}.") if ahead in free else (place, "A wall is in the way.")
        steps.append({"thought": f"I go {move}.", "tool": "move", "args": move, "observation": seen})
    return {"task": str(number), "success": place == goal, "steps": steps}


def spans_of(step):
    """The attributes of its model span and its tool span, each with its seconds and its status."""
    if not step.get("same_reply"):
        parts = [{"type": "text", "content": step["thought"]}] if step["thought"] else []
        chat = {
            "gen_ai.operation.name": "chat",
            "gen_ai.output.messages": json.dumps([{"role": "assistant", "parts": parts}]),
            "gen_ai.usage.input_tokens": step.get("input_tokens"),
            "gen_ai.usage.output_tokens": step.get("output_tokens"),
            "loopguard.turn": step.get("turn"),
        }
        yield {key: value for key, value in chat.items() if value is not None}, 1, StatusCode.UNSET
    if step["tool"] is not None:
        tool = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": step["tool"],
            "gen_ai.tool.call.arguments": step["args"],
            "gen_ai.tool.call.result": step["observation"],
        }
        yield tool, step.get("seconds", 0.1), StatusCode.ERROR if step.get("is_error") else StatusCode.UNSET


def read(path):
    with gzip.open(path, "rt", encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def play(runs, policy, journal=None):
    """How many steps of each run the guard lets through."""
    provider, guard = TracerProvider(shutdown_on_exit=False), LoopGuardProcessor(policy, journal=journal)
    provider.add_span_processor(guard)
    tracer, counts = provider.get_tracer("benchmark"), []
    for run in runs:
        with tracer.start_as_current_span("invoke_agent", attributes=AGENT) as span:
            count = 0
            while count < len(run["steps"]) and not guard.should_stop():
                for attributes, _, status in spans_of(run["steps"][count]):
                    call = tracer.start_span(attributes["gen_ai.operation.name"], attributes=attributes)
                    call.set_status(status)
                    call.end()
                count += 1
            span.set_attribute("loopguard.success", run["success"] and count == len(run["steps"]))
        counts.append(count)
        if len(counts) % 20 == 0:
            guard.force_flush()  # the journal drops events rather than hold up a program that is this fast
    provider.shutdown()
    return counts


def tune(folder):
    command = [sys.executable, "-m", "otel_loopguard", "tune", "runs.jsonl", "--output", "policy.toml"]
    subprocess.run([*command, "--false-stop-rate", str(RATE)], cwd=folder, check=True, capture_output=True)
    return folder / "policy.toml"


def shares(runs, counts):
    """Of the successful runs stopped, and of the failed runs' steps saved."""
    saved = [(run, max(0, len(run["steps"]) - count)) for run, count in zip(runs, counts, strict=True)]
    failed_steps = sum(len(run["steps"]) for run in runs if not run["success"])
    stopped = statistics.fmean(steps > 0 for run, steps in saved if run["success"])
    return stopped, sum(steps for run, steps in saved if not run["success"]) / failed_steps


def held_out(runs):
    """The shares under the default policy, the step cap and the tuned policy."""
    folds = [zlib.crc32((run.get("task") or run["id"].split("/")[1]).encode()) % FOLDS for run in runs]
    tested, capped, tuned = [], [], []
    for fold in range(FOLDS):
        train = [run for run, each in zip(runs, folds, strict=True) if each != fold]
        test = [run for run, each in zip(runs, folds, strict=True) if each == fold]
        with tempfile.TemporaryDirectory() as folder:
            play(train, Policy(mode="observe"), Path(folder, "runs.jsonl"))
            tuned += play(test, tune(Path(folder)))
        lengths = sorted(len(run["steps"]) for run in train if run["success"])
        capped += [lengths[-int(RATE * (len(lengths) + 1))]] * len(test)
        tested += test
    return [share for counts in (play(tested, Policy()), capped, tuned) for share in shares(tested, counts)]


def show_accuracy(sources):
    print(f"{'stopped, saved':20}{'default':>16}{'step cap':>16}{'tuned':>16}")
    rows = []
    for name, runs in sources:
        rows.append(held_out(runs))
        print(f"{name:20}" + "".join(f"{share:8.1%}" for share in rows[-1]), flush=True)
    print(f"{'mean':20}" + "".join(f"{statistics.fmean(column):8.1%}" for column in zip(*rows, strict=True)))


def recorded(data):
    for path in sorted(data.glob("agent_runs/*.jsonl.gz")):
        runs = read(path)
        if sum(run["success"] for run in runs) >= 100:
            yield path.name.removesuffix(".jsonl.gz"), runs


def show_speed(count, different=500):
    """Recording takes far longer than tuning, so the journal is of a few runs, copied under other ids."""
    with tempfile.TemporaryDirectory() as folder:
        journal, copies = Path(folder, "runs.jsonl"), max(1, count // different)
        runs = [maze_run(number, size=4, limit=30) for number in range(different)]
        count, steps = different * copies, sum(play(runs, Policy(mode="observe"), journal)) * copies
        text = journal.read_text(encoding="utf-8")
        with journal.open("w", encoding="utf-8") as file:
            file.writelines(re.sub(r'(Id":")[0-9a-f]{4}', rf"\g<1>{copy:04x}", text) for copy in range(copies))
        before, started = os.times(), time.monotonic()
        policy = tune(Path(folder))
        after = os.times()
        assert f"{count:,} runs" in policy.read_text(encoding="utf-8")
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    print(f"{count:,} runs, {steps:,} steps: {cpu:.1f} s of CPU time, {time.monotonic() - started:.1f} s in all")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=["recorded", "maze", "speed"])
    parser.add_argument("--data", type=Path, metavar="DIR")
    parser.add_argument("--runs", type=int, metavar="N", help="400 for maze and 10,000 for speed, unless given")
    options = parser.parse_args()
    for name in [name for name in os.environ if name.startswith("LOOPGUARD_")]:
        del os.environ[name]
    logging.disable(logging.WARNING)
    if options.measure == "speed":
        show_speed(options.runs or 10_000)
    elif options.measure == "maze":
        show_accuracy([("maze", [maze_run(number) for number in range(options.runs or 400)])])
    elif options.data is None:
        parser.error("recorded needs --data")
    else:
        show_accuracy(recorded(options.data))


if __name__ == "__main__":
    main()
