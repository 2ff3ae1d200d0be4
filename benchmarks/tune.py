"""Measures `loopguard tune`, with its default options, beside LoopGain.

    python benchmarks/tune.py --data DIR [--halves N]

DIR holds error_trajectories.jsonl. Its `inner` loops are written as OTLP and dealt into ten folds. For each fold the
command tunes on the other nine, and a real processor then runs the fold under the policy file that it wrote. The
target is no more iterations than LoopGain, and at most 60% of its abandoned loops. Exits with 1 when it is missed.
"""

import argparse
import json
import logging
import os
import random
import statistics
import sys
import tempfile
from pathlib import Path

from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from typer.testing import CliRunner

from otel_loopguard import LoopGuardProcessor, should_stop
from otel_loopguard._commands.app import app

FOLDS = 10
ABANDONED_SHARE = 0.6


def run_loop(tracer, loop, is_over):
    """Returns how many iterations ran."""
    with tracer.start_as_current_span(loop["name"], attributes={"loopguard.name": loop["name"]}):
        for number, error in enumerate(loop["errors"], 1):
            tracer.start_span("attempt", attributes={"loopguard.error_signal": error}).end()
            if is_over():
                return number
    return len(loop["errors"])


def tracer_with(processor):
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(processor)
    return provider.get_tracer("benchmark")


def record(loops):
    """Give each loop its whole run as OTLP protobuf."""
    exporter = InMemorySpanExporter()
    tracer = tracer_with(SimpleSpanProcessor(exporter))
    for loop in loops:
        run_loop(tracer, loop, lambda: False)
        loop["otlp"] = encode_spans(exporter.get_finished_spans()).SerializeToString()
        exporter.clear()


def tune(loops, folder):
    """The command's report, and the file that it wrote."""
    recording, policy = folder / "traces.pb", folder / "loopguard.toml"
    recording.write_bytes(b"".join(loop["otlp"] for loop in loops))
    result = CliRunner().invoke(app, ["tune", str(recording), "--json", "--force", "--output", str(policy)])
    if result.exit_code:
        sys.exit(result.output or repr(result.exception))
    return [json.loads(line) for line in result.stdout.splitlines()], policy


def figures(loops, counts):
    """Iterations run, and loops stopped before their lowest error."""
    pairs = zip(loops, counts, strict=True)
    return sum(counts), sum(min(loop["errors"][:count]) > min(loop["errors"]) for loop, count in pairs)


def reported(report, row):
    return tuple(sum(line[row][key] for line in report) for key in ("iterations", "abandoned"))


def held_out(loops, folder):
    dealt = random.Random(1).sample(loops, len(loops))
    tested, counts = [], []
    for fold in range(FOLDS):
        _, policy = tune([loop for index, loop in enumerate(dealt) if index % FOLDS != fold], folder)
        tracer = tracer_with(LoopGuardProcessor(policy))
        tested += dealt[fold::FOLDS]
        counts += [run_loop(tracer, loop, should_stop) for loop in dealt[fold::FOLDS]]
    return figures(tested, counts)


def under_loopgain(loop):
    """Returns how many iterations ran."""
    os.environ["DO_NOT_TRACK"] = "1"  # read by LoopGain
    from loopgain import LoopGain

    peer = LoopGain(target_error=0)
    for number, error in enumerate(loop["errors"], 1):
        peer.observe(error)
        if not peer.should_continue():
            return number
    return len(loop["errors"])


def loopgain(loops):
    return figures(loops, list(map(under_loopgain, loops)))


def until_zero(loop):
    return [*loop["errors"][:-1], 0].index(0) + 1


def read_loops(folder, kind):
    lines = (folder / "error_trajectories.jsonl").read_text(encoding="utf-8").splitlines()
    return [loop for loop in map(json.loads, lines) if loop["set"] == kind]


def holds(ours, peer):
    return ours[0] <= peer[0] and ours[1] <= ABANDONED_SHARE * peer[1]


def show_halves(loops, count, folder):
    results = []
    for seed in range(count):
        half = random.Random(seed).sample(loops, len(loops) // 2)
        results.append((reported(tune(half, folder)[0], "tuned"), loopgain(half)))
    print(f"The target holds on {sum(holds(*pair) for pair in results)} of {count} random halves. Against LoopGain:")
    for index, label in enumerate(("iterations", "abandoned")):
        ratios = [ours[index] / max(1, peer[index]) for ours, peer in results]
        print(f"  {label}: median {statistics.median(ratios):.2f}, worst {max(ratios):.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, metavar="DIR")
    parser.add_argument("--halves", type=int, default=0, metavar="N", help="also tune on N random halves of the data")
    options = parser.parse_args()
    for name in [name for name in os.environ if name.startswith("LOOPGUARD_")]:
        del os.environ[name]
    logging.disable(logging.WARNING)
    loops = read_loops(options.data, "inner")
    record(loops)
    with tempfile.TemporaryDirectory() as folder:
        report, _ = tune(loops, Path(folder))
        table = {
            "until zero": figures(loops, list(map(until_zero, loops))),
            "LoopGain": loopgain(loops),
            "default policy": reported(report, "current"),
            "best fixed cap of each name": reported(report, "fixed_cap"),
            "tuned, as the command reports": reported(report, "tuned"),
            "tuned, run on held-out folds": held_out(loops, Path(folder)),
        }
        print(f"{f'{len(loops):,} loops':32}{'iterations':>12}{'abandoned':>11}")
        for label, (iterations, abandoned) in table.items():
            print(f"{label:32}{iterations:>12,}{abandoned:>11,}")
        is_met = all(holds(row, table["LoopGain"]) for label, row in table.items() if label.startswith("tuned"))
        print("The target holds." if is_met else "The target is missed.")
        if options.halves:
            show_halves(loops, options.halves, Path(folder))
    sys.exit(not is_met)


if __name__ == "__main__":
    main()
