"""Measures how well the guard tells loops from healthy runs, through the real SDK.

    python benchmarks/accuracy.py cases [FILE ...] [--guards NAME ...] [--cipher]
    python benchmarks/accuracy.py runs DIR [--guards NAME ...]
    python benchmarks/accuracy.py scored DIR
    python benchmarks/accuracy.py generated

`cases` plays model-labelled cases, by default those in benchmarks/cases. `runs` plays recorded agents, from one
.jsonl.gz file for each source. `scored` plays the loops in DIR/error_trajectories.jsonl, and `generated` plays noisy
ones of a known trend. All compare with the dependency group `peers`. benchmarks/cases/README.md gives the formats.
"""

import argparse
import codecs
import logging
import math
import random
import re
import statistics
import sys
import time
from itertools import groupby
from pathlib import Path

from opentelemetry.sdk.trace import TracerProvider
from tune import figures, read_loops, run_loop, tracer_with, under_loopgain, until_zero
from tune_agents import read, spans_of

from otel_loopguard import LoopGuardProcessor, Policy, should_stop
from otel_loopguard.detectors import DEFAULT_DETECTORS, LENIENT_DETECTORS, STRICT_DETECTORS

PRESETS = {"strict": STRICT_DETECTORS, "default": DEFAULT_DETECTORS, "lenient": LENIENT_DETECTORS}
SECOND = 10**9
# The gain, the noise, and the last of 15 iterations at which a stop counts.
TRENDS = [(0.85, 0.1, 14), (0.85, 0.2, 14), (0.9, 0.1, 14), (1.3, 0.1, 5), (1.0, 0.1, 12)]
# Escapes, JSON's literals and anything with a digit stay as they are.
WORD = re.compile(r"\\u[0-9a-f]{4}|\\.|\b(?:true|false|null)\b|\w*\d\w*|([A-Za-z]{3,})")


class Player:
    """Plays each step as a model span and a tool span, on a clock of its own."""

    def __init__(self, detectors, judge=None):
        provider = TracerProvider(shutdown_on_exit=False)
        self.guard = LoopGuardProcessor(Policy(detectors=detectors, judge=judge), tracer_provider=provider)
        provider.add_span_processor(self.guard)
        self.tracer = provider.get_tracer("accuracy")
        self.clock = time.time_ns()

    def stopped_at(self, steps, actions=("stop",)):
        """The step after which the guard first took one of these actions, counted from 1, or None."""
        with self.tracer.start_as_current_span("agent", attributes={"gen_ai.operation.name": "invoke_agent"}) as root:
            self.clock = time.time_ns()
            for number, step in enumerate(steps, 1):
                self.number = number
                self.play(step)
                reply_goes_on = number < len(steps) and steps[number].get("same_reply")
                if not reply_goes_on and self.guard.decision(root.get_span_context().trace_id).action in actions:
                    return number
        return None

    def play(self, step):
        for attributes, seconds, status in spans_of(step):
            name = attributes["gen_ai.operation.name"]
            span = self.tracer.start_span(name, attributes=attributes, start_time=self.clock)
            span.set_status(status)
            self.clock += int(seconds * SECOND)
            span.end(self.clock)


def stopped_by_openhands(steps, actions=("stop",)):
    """The rules for tool calls of the stuck detector in OpenHands SDK 1.58.2. Each looks at one turn."""

    def has_period(period, length, done, *keys):
        window = steps[max(0, done - length) : done]
        marks = [[step[key] for key in ("thought", "tool", "args", *keys)] for step in window]
        return (
            len(window) == length and len({step["turn"] for step in window}) == 1 and marks[period:] == marks[:-period]
        )

    for done in range(1, len(steps) + 1):
        fails_alike = has_period(1, 4, done) and all(step["is_error"] for step in steps[done - 4 : done])
        if fails_alike or has_period(1, 4, done, "observation") or has_period(2, 6, done, "observation"):
            return done
    return None


def stopped_by_longguard(steps, actions=("stop",)):
    """With its detectors alone, and neither of its budgets."""
    from longguard import AgentStep, CircuitBreaker, GuardConfig

    breaker = CircuitBreaker(GuardConfig(max_steps=sys.maxsize, max_tokens_per_run=sys.maxsize))
    wanted = ("kill", "reflect") if "warn" in actions else ("kill",)
    for number, step in enumerate(steps, 1):
        texts = [step[key] for key in ("thought", "tool", "args", "observation")]
        tokens = sum(step[key] or 0 for key in ("input_tokens", "output_tokens"))
        if breaker.check(AgentStep(number, *texts, tokens_used=tokens)).action in wanted:
            return number
    return None


def stopped_by_unwedge(steps, actions=("stop",)):
    """Without its judge, and afresh at each turn. A hint counts as a warning, and a call for a person as a stop."""
    from unwedge import Guard, GuardConfig
    from unwedge.adapters.generic import turn_from_command
    from unwedge.turns import ToolClass

    wanted = ("escalate", "kill", *(("hint", "verify_hint", "return_hint") if "warn" in actions else ()))
    for _, turn in groupby(enumerate(steps, 1), lambda numbered: numbered[1]["turn"]):
        guard = Guard("task", None, GuardConfig(shadow=False, kill_enabled=True))
        for number, step in turn:
            tool, arguments = step["tool"], step["args"]
            if not tool:
                continue
            # It expects shell commands, and must be told which other tools edit.
            command = arguments if "bash" in tool else f"{tool} {arguments}"
            edits = any(word in tool for word in ("edit", "write", "patch")) and '"view"' not in arguments
            options = {"failed": bool(step["is_error"]), "tool_class": ToolClass.EDIT if edits else None}
            verdict = guard.on_turn(turn_from_command(number, command, step["observation"], **options))
            if verdict.decision.action.value in wanted:
                return number
    return None


PEERS = {"openhands": stopped_by_openhands, "unwedge": stopped_by_unwedge, "longguard": stopped_by_longguard}


def player_for(guard):
    return PEERS.get(guard) or Player(PRESETS[guard]).stopped_at


def in_cipher(step):
    """The step in a language that no word list knows."""

    def turn(found):
        return codecs.encode(found[1], "rot13") if found[1] else found[0]

    return step | {key: WORD.sub(turn, step[key]) for key in ("thought", "args", "observation")}


def score_cases(paths, guards, cipher):
    print("| Cases | Guard | Loops warned of in time | Stopped in time | Stopped at last | Healthy runs left alone |")
    print("|---|---|---|---|---|---|")
    for path in paths:
        cases = [case | {"steps": list(map(in_cipher, case["steps"]))} if cipher else case for case in read(path)]
        loops = [case for case in cases if case["expect"] == "stop"]
        for guard in guards:
            stopped_at = player_for(guard)
            warnings = [stopped_at(case["steps"], ("warn", "stop")) for case in loops]
            stops = [stopped_at(case["steps"]) for case in loops]
            columns = (
                list(map(is_in_time, loops, warnings)),
                list(map(is_in_time, loops, stops)),
                [(stop or 0) >= case["stop_from"] for case, stop in zip(loops, stops, strict=True)],
                [stopped_at(case["steps"]) is None for case in cases if case["expect"] == "continue"],
            )
            shares = " | ".join(f"{sum(each)} of {len(each)}" for each in columns)
            print(f"| {path.name.removesuffix('.jsonl.gz')} | {guard} | {shares} |", flush=True)


def is_in_time(case, step):
    return case["stop_from"] <= (step or 0) <= case["stop_by"]


def score_runs(folder, guards):
    """False stops are pooled. Savings are the mean over sources, so that no big source decides."""
    sources = [read(path) for path in sorted(folder.glob("*.jsonl.gz"))]
    if not sources:
        raise SystemExit(f"{folder} holds no .jsonl.gz file of recorded runs")
    print("| Guard | Successful runs stopped | Failed runs' steps saved |\n|---|---|---|")
    for guard in guards:
        stopped_at, false_stops, savings = player_for(guard), [], []
        for runs in sources:
            saved = total = 0
            for run in runs:
                steps = len(run["steps"])
                cut = steps - (stopped_at(run["steps"]) or steps)
                if run["success"]:
                    false_stops.append(cut > 0)
                else:
                    saved, total = saved + cut, total + steps
            savings += [saved / total] if total else []
        print(f"| {guard} | {statistics.fmean(false_stops):.2%} | {statistics.fmean(savings):.2%} |", flush=True)


def stop_rules():
    """Each takes a scored loop, and returns how many of its iterations run."""
    tracer = tracer_with(LoopGuardProcessor(Policy()))
    return {
        "otel-loopguard": lambda loop: run_loop(tracer, loop, should_stop),
        "LoopGain": under_loopgain,
        "Until zero": until_zero,
        "Until zero, at most 5": lambda loop: min(5, until_zero(loop)),
        "Run to the end": lambda loop: len(loop["errors"]),
    }


def score_recorded_loops(folder):
    sets = {kind: read_loops(folder, kind) for kind in ("inner", "outer")}
    headings = (f"Iterations of {len(loops):,} {kind} loops | Abandoned" for kind, loops in sets.items())
    print(f"| Rule | {' | '.join(headings)} |\n|---|---|---|---|---|")
    for name, rule in stop_rules().items():
        cells = (f"{figure:,}" for loops in sets.values() for figure in figures(loops, list(map(rule, loops))))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def score_generated_loops():
    rules = stop_rules()
    print("| Gain, noise | By iteration | otel-loopguard stops | LoopGain stops |\n|---|---|---|---|")
    for gain, noise, last in TRENDS:
        chance = random.Random(f"data {gain} {noise}")
        series = ([100 * gain**index * math.exp(chance.gauss(0, noise)) for index in range(15)] for _ in range(400))
        loops = [{"name": "generated", "errors": errors} for errors in series]
        shares = (
            statistics.fmean(rules[name](loop) <= last for loop in loops) for name in ("otel-loopguard", "LoopGain")
        )
        print(f"| {gain}, {noise} | {last} | {' | '.join(f'{share:.1%}' for share in shares)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    cases = commands.add_parser("cases")
    cases.add_argument("files", nargs="*", type=Path, default=sorted(Path(__file__).parent.glob("cases/*.jsonl.gz")))
    cases.add_argument("--cipher", action="store_true", help="put every word into ROT13 first")
    runs = commands.add_parser("runs")
    runs.add_argument("folder", type=Path)
    for command in (cases, runs):
        command.add_argument("--guards", nargs="+", choices=[*PRESETS, *PEERS], default=[*PRESETS, *PEERS])
    commands.add_parser("scored").add_argument("folder", type=Path)
    commands.add_parser("generated")
    arguments = parser.parse_args()
    logging.disable(logging.CRITICAL)
    if arguments.command == "cases":
        score_cases(arguments.files, arguments.guards, arguments.cipher)
    elif arguments.command == "runs":
        score_runs(arguments.folder, arguments.guards)
    elif arguments.command == "scored":
        score_recorded_loops(arguments.folder)
    else:
        score_generated_loops()
