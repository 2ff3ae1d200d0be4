"""Scores a judge on model-labelled cases, or on recorded runs, through the real SDK.

    python benchmarks/judge.py score [FILE ...] --base-url URL --model NAME
    python benchmarks/judge.py score [FILE ...] --stand-in none|right|stuck|not-stuck
    python benchmarks/judge.py write-prompts FOLDER [FILE ...] [--runs DIR]
    python benchmarks/judge.py read-answers FOLDER [FILE ...] [--runs DIR]

The files default to the newest batch in benchmarks/cases, whose README gives the formats. The last two commands are
for a model without an endpoint: it answers each FOLDER/prompts/N.txt in FOLDER/answers/N.json.
"""

import argparse
import json
import logging
import random
from pathlib import Path

from accuracy import Player, is_in_time
from tune_agents import read

from otel_loopguard import Judge
from otel_loopguard.detectors import DEFAULT_DETECTORS

UNHURRIED = {"wait_seconds": 600, "timeout_seconds": 600, "max_calls_per_minute": None}
# A loop needs a few steps to show itself, so a judge that is always right says "stuck" this long after it begins.
STEPS_TO_SHOW = 3
QUESTIONS_FOR_AN_OUTCOME = 30


class Scripted(Player):
    """Its judge is `answer`, a function of the run, the step's number and the prompt."""

    def __init__(self, answer):
        super().__init__(DEFAULT_DETECTORS, Judge(ask=self.ask, **UNHURRIED))
        self.answer, self.run, self.asked = answer, None, []

    def ask(self, prompt):
        self.asked.append((self.number, prompt))
        return self.answer(self.run, self.number, prompt)

    def stop_of(self, run):
        self.run, self.asked = run, []
        return self.stopped_at(run["steps"])


def reply(is_stuck):
    return json.dumps({"stuck": 0.95 if is_stuck else 0.05})


def is_loop(run):
    return run.get("expect") == "stop"


def by_label(run, step, _):
    return reply(is_loop(run) and step >= run["stop_from"] + STEPS_TO_SHOW)


STAND_INS = {"right": by_label, "stuck": lambda *_: reply(True), "not-stuck": lambda *_: reply(False)}


def print_score(runs, stop_of):
    stops = [(run, stop_of(run)) for run in runs if run.get("success", True)]
    rows = {
        "Loops stopped in time": [is_in_time(run, stop) for run, stop in stops if is_loop(run)],
        "Loops stopped at last": [stop is not None for run, stop in stops if is_loop(run)],
        "Healthy cases left alone": [stop is None for run, stop in stops if run.get("expect") == "continue"],
        "Successful runs left alone": [stop in (None, len(run["steps"])) for run, stop in stops if "success" in run],
    }
    for label, results in rows.items():
        if results:
            print(f"{label}: {sum(results)} of {len(results)}")


def prompts_of_cases(cases):
    """Those that a right judge is asked, and those that follow a hasty "stuck" to one of the first two."""
    prompts, right = {}, Scripted(STAND_INS["right"])
    for case in cases:
        right.stop_of(case)
        prompts |= {prompt: case for _, prompt in right.asked}
        for place, (first, _) in enumerate(right.asked[:2]):
            hasty = Scripted(lambda _, step, __, first=first: reply(step >= first))
            hasty.stop_of(case)
            prompts |= {prompt: case for _, prompt in hasty.asked[: place + 2]}
    return prompts


def prompts_of_runs(folder):
    """One question from each of some runs of both outcomes. A run's last step may state its outcome, so not that."""
    runs = [run for path in sorted(folder.glob("*.jsonl.gz")) for run in read(path)] if folder else []
    chance, player, prompts = random.Random(0), Scripted(STAND_INS["not-stuck"]), {}
    chance.shuffle(runs)
    for run in runs:
        if sum(each["success"] == run["success"] for each in prompts.values()) < QUESTIONS_FOR_AN_OUTCOME:
            player.stop_of(run)
            if asked := [prompt for step, prompt in player.asked if step < len(run["steps"])]:
                prompts[chance.choice(asked)] = run
    return prompts


def write_prompts(folder, cases, runs_folder):
    prompts = [*prompts_of_cases(cases), *prompts_of_runs(runs_folder)]
    random.Random(0).shuffle(prompts)
    for name in ("prompts", "answers"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    for number, prompt in enumerate(prompts, 1):
        (folder / "prompts" / f"{number:03}.txt").write_bytes(prompt.encode())
    print(f"Wrote {len(prompts)} prompts.")


def read_answers(folder, cases, runs_folder):
    """An answer can lead to a question that was not written. That one counts as answered wrongly."""
    answers = {
        (folder / "prompts" / f"{path.stem}.txt").read_bytes().decode(): path.read_text(encoding="utf-8")
        for path in folder.glob("answers/*.json")
    }
    unanswered = []

    def answer(case, step, prompt):
        if prompt not in answers:
            unanswered.append(f"{case['id']} at step {step}")
        return answers.get(prompt, reply(not is_loop(case)))

    print_score(cases, Scripted(answer).stop_of)
    print(f"Questions that count as answered wrongly: {', '.join(unanswered) or 'none'}")
    on_runs = prompts_of_runs(runs_folder)
    groups = {
        "healthy cases": [prompt for prompt, case in prompts_of_cases(cases).items() if not is_loop(case)],
        "successful runs": [prompt for prompt, run in on_runs.items() if run["success"]],
        "failed runs": [prompt for prompt, run in on_runs.items() if not run["success"]],
    }
    for label, prompts in groups.items():
        stuck = sum(json.loads(answers[prompt])["stuck"] >= 0.7 for prompt in prompts)
        print(f'Questions on {label} answered "stuck": {stuck} of {len(prompts)}')


def score(runs, arguments):
    if arguments.stand_in in STAND_INS:
        print_score(runs, Scripted(STAND_INS[arguments.stand_in]).stop_of)
        return
    settings = {"base_url": arguments.base_url, "model": arguments.model, "prompt_characters": arguments.characters}
    player = Player(DEFAULT_DETECTORS, None if arguments.stand_in else Judge(**settings, **UNHURRIED))
    print_score(runs, lambda run: player.stopped_at(run["steps"]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    scoring = commands.add_parser("score")
    judge = scoring.add_mutually_exclusive_group(required=True)
    judge.add_argument("--base-url")
    judge.add_argument("--stand-in", choices=["none", *STAND_INS])
    scoring.add_argument("--model")
    scoring.add_argument("--characters", type=int, default=16_000, help="the longest prompt")
    for name in ("write-prompts", "read-answers"):
        command = commands.add_parser(name)
        command.add_argument("folder", type=Path)
        command.add_argument("--runs", type=Path, help="a folder of recorded runs")
    newest = sorted(Path(__file__).parent.glob("cases/*.jsonl.gz"))[-1:]
    for command in commands.choices.values():
        command.add_argument("files", nargs="*", type=Path, default=newest)
    arguments = parser.parse_args()
    logging.getLogger("otel_loopguard").addFilter(lambda record: "judge" in record.getMessage())
    played = [run for path in arguments.files for run in read(path)]
    if arguments.command == "score":
        score(played, arguments)
    else:
        work = write_prompts if arguments.command == "write-prompts" else read_answers
        work(arguments.folder, played, arguments.runs)
