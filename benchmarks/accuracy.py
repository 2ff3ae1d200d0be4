"""Measures how well the detectors tell loops from healthy runs, through the real SDK.

    python benchmarks/accuracy.py cases [FILE ...] [--cipher]
    python benchmarks/accuracy.py runs DIR

`cases` plays model-labelled cases, by default those in benchmarks/cases. `runs` plays recorded runs, from one
.jsonl.gz file for each source. Both print a row for each preset. benchmarks/cases/README.md gives the formats.
"""

import argparse
import codecs
import gzip
import json
import logging
import re
import statistics
import time
from pathlib import Path

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.trace import StatusCode

from otel_loopguard import LoopGuardProcessor, Policy
from otel_loopguard.detectors import DEFAULT_DETECTORS, LENIENT_DETECTORS, STRICT_DETECTORS

PRESETS = {"strict": STRICT_DETECTORS, "default": DEFAULT_DETECTORS, "lenient": LENIENT_DETECTORS}
SECOND = 10**9
# Escapes, JSON's literals and anything with a digit stay as they are.
WORD = re.compile(r"\\u[0-9a-f]{4}|\\.|\b(?:true|false|null)\b|\w*\d\w*|([A-Za-z]{3,})")


class Player:
    """Plays each step as a model span and a tool span, on a clock of its own."""

    def __init__(self, detectors):
        provider = TracerProvider(shutdown_on_exit=False)
        self.guard = LoopGuardProcessor(Policy(detectors=detectors), tracer_provider=provider)
        provider.add_span_processor(self.guard)
        self.tracer = provider.get_tracer("accuracy")
        self.clock = time.time_ns()

    def stopped_at(self, steps):
        """The step after which the guard said stop, counted from 1, or None."""
        with self.tracer.start_as_current_span("agent", attributes={"gen_ai.operation.name": "invoke_agent"}) as root:
            self.clock = time.time_ns()
            for number, step in enumerate(steps, 1):
                self.play(step)
                reply_goes_on = number < len(steps) and steps[number].get("same_reply")
                if not reply_goes_on and self.guard.should_stop(root.get_span_context().trace_id):
                    return number
        return None

    def play(self, step):
        if not step.get("same_reply"):
            parts = [{"type": "text", "content": step["thought"]}] if step["thought"] else []
            model = {
                "gen_ai.operation.name": "chat",
                "gen_ai.output.messages": json.dumps([{"role": "assistant", "parts": parts}]),
                "gen_ai.usage.input_tokens": step["input_tokens"],
                "gen_ai.usage.output_tokens": step["output_tokens"],
                "loopguard.turn": step["turn"],
            }
            self.emit(model, seconds=1)
        if step["tool"] is not None:
            tool = {
                "gen_ai.operation.name": "execute_tool",
                "gen_ai.tool.name": step["tool"],
                "gen_ai.tool.call.arguments": step["args"],
                "gen_ai.tool.call.result": step["observation"],
            }
            self.emit(tool, seconds=step.get("seconds", 0.1), is_error=step["is_error"])

    def emit(self, attributes, seconds, is_error=False):
        known = {key: value for key, value in attributes.items() if value is not None}
        span = self.tracer.start_span(known["gen_ai.operation.name"], attributes=known, start_time=self.clock)
        if is_error:
            span.set_status(StatusCode.ERROR)
        self.clock += int(seconds * SECOND)
        span.end(self.clock)


def read(path):
    with gzip.open(path, "rt", encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def in_cipher(step):
    """The step in a language that no word list knows."""

    def turn(found):
        return codecs.encode(found[1], "rot13") if found[1] else found[0]

    return step | {key: WORD.sub(turn, step[key]) for key in ("thought", "args", "observation")}


def score_cases(paths, cipher):
    print("| Cases | Preset | Loops stopped in time | Loops stopped at all | Healthy runs left alone |")
    print("|---|---|---|---|---|")
    for path in paths:
        for preset, detectors in PRESETS.items():
            player = Player(detectors)
            stops = [
                (case, player.stopped_at([in_cipher(step) if cipher else step for step in case["steps"]]))
                for case in read(path)
            ]
            loops = [(case, stop) for case, stop in stops if case["expect"] == "stop"]
            in_time = [case["stop_from"] <= (stop or 0) <= case["stop_by"] for case, stop in loops]
            at_all = [stop is not None for _, stop in loops]
            left_alone = [stop is None for case, stop in stops if case["expect"] == "continue"]
            shares = " | ".join(f"{sum(each)} of {len(each)}" for each in (in_time, at_all, left_alone))
            print(f"| {path.name.removesuffix('.jsonl.gz')} | {preset} | {shares} |", flush=True)


def score_runs(folder):
    """False stops are pooled. Savings are the mean over sources, so that no big source decides."""
    sources = [read(path) for path in sorted(folder.glob("*.jsonl.gz"))]
    if not sources:
        raise SystemExit(f"{folder} holds no .jsonl.gz file of recorded runs")
    print("| Preset | Successful runs stopped | Failed runs' steps saved |\n|---|---|---|")
    for preset, detectors in PRESETS.items():
        player, false_stops, savings = Player(detectors), [], []
        for runs in sources:
            saved = total = 0
            for run in runs:
                steps = len(run["steps"])
                cut = steps - (player.stopped_at(run["steps"]) or steps)
                if run["success"]:
                    false_stops.append(cut > 0)
                else:
                    saved, total = saved + cut, total + steps
            savings += [saved / total] if total else []
        print(f"| {preset} | {statistics.fmean(false_stops):.2%} | {statistics.fmean(savings):.2%} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    cases = commands.add_parser("cases")
    cases.add_argument("files", nargs="*", type=Path, default=sorted(Path(__file__).parent.glob("cases/*.jsonl.gz")))
    cases.add_argument("--cipher", action="store_true", help="put every word into ROT13 first")
    commands.add_parser("runs").add_argument("folder", type=Path)
    arguments = parser.parse_args()
    logging.disable(logging.CRITICAL)
    if arguments.command == "cases":
        score_cases(arguments.files, arguments.cipher)
    else:
        score_runs(arguments.folder)
