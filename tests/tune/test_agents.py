import json
import random

import pytest

from benchmarks.tune_agents import maze_run, play, shares
from otel_loopguard import Budget, Policy, Risk, load_policy
from otel_loopguard._commands.tune.agents import loosening
from otel_loopguard._commands.tune.agents.regression import Example, fit
from otel_loopguard._journal.journal import Journal
from otel_loopguard._journal.runs import finished_runs
from otel_loopguard.detectors import ToolRepeat
from tests.replay.recordings import command, finished, json_of, protobuf

OBSERVE = Policy(mode="observe")


def run_of(success, length, *, errors=0.0, repeats=0, seed=0):
    chance = random.Random(f"{success} {seed}")

    def step(number):
        name = f"{chance.getrandbits(30):x}"
        texts = {"thought": f"Open {name}.", "tool": "read", "args": name, "observation": f"{name} is part {number}."}
        return texts | {"is_error": chance.random() < errors, "input_tokens": 100, "output_tokens": 0}

    return {"success": success, "steps": [step(0)] * repeats + [step(number) for number in range(length)]}


def error_prone(seeds):
    """Failures take as long as successes, so only their errors give them away."""
    return [run_of(seed % 3 > 0, 8, errors=0.05 if seed % 3 else 0.7, seed=seed) for seed in seeds]


@pytest.fixture
def tuned(tmp_path):
    """Records the runs after any earlier ones, and tunes. Gives the report and the policy."""

    def tuned(runs, *options, recorded_under=OBSERVE, rate=0.05):
        journal, output = tmp_path / "runs.jsonl", tmp_path / "policy.toml"
        play(runs, recorded_under, journal)
        result = command("tune", journal, "--false-stop-rate", rate, "--json", "--output", output, "--force", *options)
        (line,) = json_of(result)
        return line | {"stderr": result.stderr}, load_policy(output)

    return tuned


def test_a_score_stops_failures_that_no_cap_could_and_keeps_the_promise(tuned):
    line, policy = tuned(error_prone(range(150)))
    new = error_prone(range(1000, 1150))
    stopped, saved = shares(new, play(new, policy))
    assert stopped <= 0.05 < 0.4 < saved
    assert [each["false_stop_rate"] for each in line["trade_offs"]] == [0.01, 0.02, 0.05]
    assert line["trade_offs"][2]["step_cap"]["saved_steps"] == 0
    assert line["suggested_budget"] == {"max_tokens": 1200}
    assert policy.loops["agent"].budget == Budget()


def test_with_few_failures_a_step_cap_is_chosen(tuned):
    _, policy = tuned([run_of(True, 4, seed=seed) for seed in range(20)] + [run_of(False, 9)])
    assert play([run_of(True, 4), run_of(False, 9)], policy) == [4, 4]


def test_detectors_that_stop_good_games_are_loosened_and_still_end_a_stuck_one(tuned):
    games = [maze_run(number, size=4, limit=30) for number in range(300)]
    line, policy = tuned(games[:150])
    new = games[150:]
    assert shares(new, play(new, Policy()))[0] > 0.2
    assert shares(new, play(new, policy))[0] <= 0.05
    assert "tool_repeat" in line["settings"]["detectors"]
    only_detectors = Policy(detectors=policy.loops["agent"].detectors)
    assert play([run_of(False, 0, repeats=100)], only_detectors)[0] < 50


def test_detectors_that_stop_no_good_run_are_kept(tuned):
    runs = [run_of(True, 9, seed=seed) for seed in range(20)] + [run_of(False, 0, repeats=9)] * 3
    line, policy = tuned(runs)
    assert (line["current"]["saved_steps"], policy.loops["agent"].detectors) == (12, Policy().detectors)


def wandering_run(seed):
    chance = random.Random(seed)
    results = ["Not found", "Error: no access to the store", "ok", "The same long answer about many things."]
    kinds = [
        {
            "thought": chance.choice(["", "Let me think about the problem again.", f"Try {number}."]),
            "tool": chance.choice([None, "search", "search", "write_file"]),
            "args": chance.choice(["red fox", "red fox den", f"page {number}"]),
            "observation": chance.choice(results),
        }
        for number in range(chance.randint(1, 5))
    ]
    steps = chance.choices(kinds, k=24) if seed % 2 else kinds * (24 // len(kinds))
    growth = chance.choice([1, 1, 1, 2])
    return {"success": True, "steps": [step | {"input_tokens": 9 * growth**n} for n, step in enumerate(steps)]}


def test_no_run_is_stopped_at_the_thresholds_that_its_features_call_for(tmp_path):
    runs = [wandering_run(seed) for seed in range(60)]
    play(runs, OBSERVE, tmp_path / "runs.jsonl")
    journal = Journal(tmp_path / "runs.jsonl")
    journal.refresh()
    recorded = list(finished_runs(journal))
    journal.close()
    assert {each.first_stop.reason for each in recorded if each.first_stop} == set(loosening.REASONS)
    for run, each in zip(runs, recorded, strict=True):
        settings = loosening.detector_settings(loosening.needed_thresholds(each.steps, Policy()), Policy())
        lines = [f"detectors.{name}.{key} = {value}" for name in settings for key, value in settings[name].items()]
        (tmp_path / "policy.toml").write_text("\n".join(lines))
        assert play([run], tmp_path / "policy.toml") == [len(run["steps"])]


def test_the_default_max_steps_is_raised_if_good_runs_reach_it(tuned):
    line, _ = tuned([run_of(True, 2, seed=seed) for seed in range(19)] + [run_of(True, 501)])
    assert line["settings"]["budget"] == {"max_steps": 1002}


def test_a_max_steps_of_the_users_is_kept_even_if_it_equals_the_default(tuned, tmp_path):
    (current := tmp_path / "current.toml").write_text("budget.max_steps = 500")
    runs = [run_of(True, 2, seed=seed) for seed in range(19)] + [run_of(True, 501)]
    assert "budget" not in tuned(runs, "--policy", current)[0]["settings"]


@pytest.mark.parametrize("limit", ["max_steps = 5", "max_tokens = 500"])
def test_a_budget_of_the_users_that_breaks_the_promise_is_named_and_kept(tuned, tmp_path, limit):
    (current := tmp_path / "current.toml").write_text(f"[budget]\n{limit}")
    line, policy = tuned([run_of(True, 3 + seed % 4, seed=seed) for seed in range(20)], "--policy", current)
    assert (line["outcome"], policy) == ("no_promise", load_policy(current))
    assert f"({limit.split()[0]} 10)" in (tmp_path / "policy.toml").read_text().replace("\n#", "")


def test_too_few_runs_promise_nothing(tuned, tmp_path):
    line, policy = tuned([run_of(True, 2, seed=seed) for seed in range(48)], rate=0.02)
    assert (line["outcome"], line["successes_needed"], policy) == ("too_little_data", 49, Policy())
    assert "which is 1 more" in command("tune", tmp_path / "runs.jsonl", "--false-stop-rate", 0.02).stdout
    assert tuned([run_of(True, 2)], rate=0.02)[0]["outcome"] == "tuned"


def some_retry(count):
    return [run_of(True, 3, repeats=0 if seed % 4 else 7, seed=seed) for seed in range(count)]


@pytest.mark.parametrize("damaged", ['"other":', '"repeated_calls":-'])
def test_a_run_with_a_missing_or_negative_feature_is_left_out(tmp_path, damaged):
    play([run_of(True, 2, repeats=6)], OBSERVE, journal := tmp_path / "runs.jsonl")
    text = journal.read_text().replace('"repeated_calls":', damaged)
    (line,) = json_of(command("tune", "-", "--false-stop-rate", 0.05, "--json", stdin=text))
    assert line["left_out"] == {"incomplete": 1}


def test_runs_that_outlived_an_enforcing_guard_are_no_fair_sample(tuned):
    line, _ = tuned(some_retry(40), recorded_under=Policy())
    assert (line["outcome"], line["cut_short"], line["left_out"]) == ("too_little_data", 10, {"enforced": 40})
    assert "unenforced_share" in line["stderr"]


def test_nor_are_they_in_a_recording(rig):
    for pages in [[1, 2]] * 20 + [[1] * 9] * 5:
        with rig.agent() as span:
            for page in pages:
                if not rig.guard.should_stop():
                    rig.step("read", {"page": page}, f"Page {page}")
            span.set_attribute("loopguard.success", not rig.guard.should_stop())
    (line,) = json_of(command("tune", "-", "--false-stop-rate", 0.05, "--json", stdin=protobuf(finished(rig))))
    assert (line["outcome"], line["cut_short"], line["left_out"]) == ("too_little_data", 5, {"enforced": 25})


def test_a_stop_that_a_recorded_agent_did_not_heed_cuts_nothing_short(rig):
    with rig.agent() as span:
        for _ in range(9):
            rig.step("read")
        span.set_attribute("loopguard.success", True)
    (line,) = json_of(command("tune", "-", "--false-stop-rate", 0.05, "--json", stdin=protobuf(finished(rig))))
    assert (line["cut_short"], line["successes"], line["current"]["false_stops"]) == (0, 1, 1)


def test_the_unenforced_share_is_a_fair_sample(tuned):
    line, policy = tuned(some_retry(120), recorded_under=Policy(unenforced_share=0.5))
    assert 0.05 < line["current"]["false_stops"] / line["successes"] < 0.5
    assert play(some_retry(1), policy) == [10]


def test_a_rare_run_that_was_cut_short_counts_as_a_false_stop(tuned):
    runs = [run_of(True, 2, seed=seed) for seed in range(90)] + [run_of(False, 0, repeats=9)]
    line, _ = tuned(runs, recorded_under=Policy())
    assert (line["outcome"], line["current"]["false_stops"], line["left_out"]) == ("tuned", 1, {})


def test_tuning_again_replaces_the_rule_and_its_notes_and_keeps_the_users_comments(tuned, tmp_path):
    path = tmp_path / "policy.toml"
    path.write_text("# Ours.\n[loops.agent.detectors.tool_repeat]\nstop_after = 6 # polls\n", encoding="utf-16")
    assert tuned(error_prone(range(60)), "--policy", path)[1].loops["agent"].risk.weights
    (tmp_path / "runs.jsonl").unlink()
    path.write_text("unenforced_share = 0.1\n" + path.read_text())
    _, policy = tuned([run_of(True, 4, seed=seed) for seed in range(20)] + [run_of(False, 9)], "--policy", path)
    assert (policy.loops["agent"].risk.weights, policy.loops["agent"].risk.stop_after) == ({}, 4)
    assert ToolRepeat(stop_after=6) in policy.loops["agent"].detectors
    assert [path.read_text().count(text) for text in ("Written by", "# Ours.", "# polls")] == [1, 1, 1]


@pytest.mark.parametrize(
    "text",
    [
        "loops = {agent = {mode = 'observe'}}",
        "loops.agent.mode = 'observe'\nbudget.max_iterations = 9",
        "[loops.agent]\nmode = 'observe'\n[budget]\n[loops.other]\n[[quotas]]\nwindow = 'day'\nmax_tokens = 9",
    ],
)
def test_any_layout_of_the_current_file_works(tuned, tmp_path, text):
    (current := tmp_path / "current.toml").write_text(text)
    _, policy = tuned([run_of(True, 2, seed=seed) for seed in range(19)] + [run_of(False, 4)], "--policy", current)
    assert (policy.loops["agent"].mode, policy.loops["agent"].risk.stop_after) == ("observe", 2)
    assert (policy.budget, policy.quotas) == (load_policy(current).budget, load_policy(current).quotas)


def test_recordings_work_and_a_rule_for_unnamed_agents_does_not_reach_named_ones(rig, tmp_path):
    for name, success, steps in [(None, True, 2)] * 19 + [(None, False, 4)] * 2 + [(None, None, 2), ("rare", True, 4)]:
        with rig.agent(name) if name else rig.span() as span:
            for number in range(steps):
                rig.step("read", {"page": number}, f"Page {number}")
            if success is not None:
                span.set_attribute("loopguard.success", success)
    output = tmp_path / "policy.toml"
    result = command("tune", "-", "--false-stop-rate", 0.05, "--output", output, stdin=protobuf(finished(rig)))
    policy = load_policy(output)
    assert (policy.risk.stop_after, policy.loops["rare"]._over(policy).risk) == (2, Risk())
    assert "left out 1 of 22 runs. They have no outcome" in result.stderr
    assert "tuned for 5% 0% (0) 50%" in " ".join(result.stdout.split())


def test_report_says_when_runs_have_drifted(tuned, tmp_path):
    tuned(error_prone(range(90)))

    def drift(name, runs):
        play(runs, OBSERVE, tmp_path / name)
        result = command("report", tmp_path / name, "--policy", tmp_path / "policy.toml", "--json")
        return {each["measure"] for each in json.loads(result.stdout)["drift_measures"]}

    assert drift("same", error_prone(range(100, 160))) == set()
    flaky = [run_of(True, 10, errors=0.6, seed=seed) for seed in range(40)]
    assert drift("flaky", flaky) == {"warned_share", "longer_share", "false_stop_rate"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["2"], "such as 0.02 for 2%"),
        (["0"], "must be a share above 0"),
        (["nan"], "must be a share above 0"),
        (["0.02", "--miss-cost", "3"], "Run tune once with each"),
        (["0.02"], "no finished agent run"),
    ],
)
def test_bad_input_is_refused(rig, options, message):
    rig.run_errors([3, 0])
    result = command("tune", "-", "--false-stop-rate", *options, stdin=protobuf(finished(rig)))
    assert (result.exit_code, message in result.stderr) == (2, True)


def test_the_regression_finds_known_weights():
    chance = random.Random(0)
    rows = [(chance.gauss(5, 1), chance.gauss(0, 2), 1.0) for _ in range(4000)]
    model = fit([Example(row, chance.random() < 1 / (1 + 2.71828 ** (5 - row[0] + row[1] / 2)), 1) for row in rows])
    assert model.weights == pytest.approx([1, -0.5, 0], abs=0.1)
    assert model.score((5, 0, 1)) == pytest.approx(0, abs=0.1)
