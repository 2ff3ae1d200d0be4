"""Time and memory of `loopguard scan`, against `json.loads` on the same lines.

    .venv/bin/python benchmarks/scan.py [--files 100 400] [--folder DIR]

Each generated transcript has the lines of a real run in `tests/scan/transcripts`, with new ids and new content. It has
ten turns of 1 to 40 steps, and one turn in fifty is stuck. A result is a piece of Python's standard library, of 500
characters in the median and 2,000 in the mean. `--folder` measures transcripts of your own instead.
"""

import argparse
import json
import random
import re
import sysconfig
import tempfile
import time
from pathlib import Path

from replay import measure

RUNS = Path(__file__).parent.parent / "tests" / "scan" / "transcripts"
COMMAND, RESULT = "echo invoice 1042 is in the archive", "invoice 1042 is in the archive"
ID = re.compile(r"[0-9a-f]{32}|[0-9a-f]{8}-[0-9a-f-]{27}|\d{13}_0")
SOURCE = "".join(path.read_text("utf-8") for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-p]*.py")))

chance = random.Random(0)


def parts_of(agent):
    """The lines before the prompt, those from it to the first step, and those of one step."""
    lines = (RUNS / f"{agent}-stuck.jsonl").read_text().splitlines(keepends=True)
    mark = {"claude-code": '"type":"assistant"', "codex": '"type":"function_call"', "gemini": '"type":"gemini"'}[agent]
    starts = [number for number, line in enumerate(lines) if mark in line and '"toolCalls"' not in line]
    prompt = next(number for number, line in enumerate(lines) if "Find it." in line)
    return "".join(lines[:prompt]), "".join(lines[prompt : starts[0]]), "".join(lines[starts[1] : starts[2]])


def with_new_ids(lines):
    salt = f"{chance.getrandbits(48):012x}"
    return ID.sub(lambda found: found[0][:-12] + salt, lines)


def piece(length):
    start = chance.randrange(len(SOURCE) - length)
    return json.dumps(SOURCE[start : start + length])[1:-1]


def write_transcript(path, head, prompt, step):
    """Returns how many of its turns are stuck."""
    stuck = 0
    with path.open("w", encoding="utf-8") as file:
        file.write(with_new_ids(head))
        for turn in range(10):
            is_stuck = chance.random() < 0.02
            stuck += is_stuck
            file.write(with_new_ids(prompt))
            for number in range(20 if is_stuck else chance.randint(1, 40)):
                lines = with_new_ids(step).replace('"input_tokens":1800', f'"input_tokens":{turn * 100 + number + 1}')
                if not is_stuck:
                    command = "grep -n " + " ".join(re.findall(r"[a-z_]+", piece(100)))
                    result = piece(min(30_000, int(chance.lognormvariate(6.2, 1.7))))
                    lines = lines.replace(COMMAND, command).replace(RESULT, result)
                file.write(lines)
    return stuck


def seconds_to_parse(folder):
    started = time.process_time()
    for path in folder.rglob("*.jsonl"):
        with path.open("rb") as file:
            for line in file:
                json.loads(line)
    return time.process_time() - started


def compare(title, folder, output):
    parsing = seconds_to_parse(folder)
    seconds, peak = measure(["scan", "--json", str(folder)], output)
    found, size = json.loads(output.read_text()), sum(path.stat().st_size for path in folder.rglob("*.jsonl"))
    print(
        f"{title}: {size / 1e6:.0f} MB, {found['steps']:,} steps, {len(found['loops'])} loops. "
        f"{seconds:.1f} s of CPU, {seconds / parsing:.1f} times json.loads, {peak:.0f} MB of memory",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--files", type=int, nargs="+", default=[200], metavar="N")
    parser.add_argument("--folder", type=Path, metavar="DIR")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "output")
        measure(["scan", str(RUNS)], output)  # compiles the modules, as an install does
        if options.folder:
            compare(str(options.folder), options.folder, output)
        for agent in () if options.folder else ("claude-code", "codex", "gemini"):
            for count in options.files:
                with tempfile.TemporaryDirectory() as folder:
                    parts = parts_of(agent)
                    stuck = sum(write_transcript(Path(folder, f"{number}.jsonl"), *parts) for number in range(count))
                    compare(f"{agent}, {count} files, {stuck} stuck turns", Path(folder), output)
