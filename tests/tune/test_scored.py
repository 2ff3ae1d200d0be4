import gzip
import json
import os
import random

import pytest

from otel_loopguard import Budget, Policy, load_policy, loop
from tests.replay.recordings import command, finished, json_of, protobuf, raw_span, request_of
from tests.support.rig import SHARED_DATA, needs_shared_data, trace_id

FLAT = [3] * 12
LATE = [3] * 8 + [0]


def recording(*groups):
    """Unguarded runs, from pairs of a loop name and its runs' errors."""
    spans = []
    for number, (name, errors) in enumerate(((name, errors) for name, runs in groups for errors in runs), 1):
        spans.append(raw_span(number * 1000, 0, 0, 10**9, trace_id=number, **({"loop_name": name} if name else {})))
        spans += [
            raw_span(n, number * 1000, n * 10**6, trace_id=number, error_signal=error)
            for n, error in enumerate(errors, 1)
        ]
    return request_of(spans)


def tuned(data, *options):
    return {line["loop_name"]: line for line in json_of(command("tune", "--json", *options, "-", stdin=data))}


def run_to_the_end(rig, errors, name="work"):
    with rig.named(name):
        for error in errors:
            rig.iteration(error)


@pytest.fixture(params=["spans", "journal"])
def record(request, make_rig, tmp_path):
    """Runs a script under a live guard, and gives what that left behind."""

    def record(mode, script, times=20, **settings):
        rig = make_rig(Policy(mode=mode, **settings), journal=tmp_path / "journal")
        for _ in range(times):
            script(rig)
        assert rig.guard.force_flush()
        return protobuf(finished(rig)) if request.param == "spans" else (tmp_path / "journal").read_bytes()

    return record


def test_each_name_gets_a_rule_that_a_live_guard_then_follows(make_rig, tmp_path):
    output = tmp_path / "loopguard.toml"
    report = tuned(recording(("never", [FLAT] * 20), ("late", [LATE] * 20)), "--output", output)

    assert report["never"]["current"] == {"iterations": 120, "abandoned": 0}
    assert report["never"]["tuned"] == {"iterations": 20, "abandoned": 0}
    assert report["late"]["current"] == {"iterations": 120, "abandoned": 20}
    assert report["late"]["tuned"] == {"iterations": 180, "abandoned": 0}
    rig = make_rig(output)
    assert rig.run_errors(FLAT, name="never").totals.iterations == 1
    assert rig.run_errors(LATE, name="late").reason == "target_met"
    assert rig.run_errors(FLAT, name="other").totals.iterations == 6
    assert "# Before: 120 iterations, 20 abandoned. Now: 180 iterations, 0 abandoned." in output.read_text()


def test_patience_beats_a_fixed_cap_where_some_runs_keep_improving():
    line = tuned(recording(("work", [FLAT, list(range(11, -1, -1))] * 15)))["work"]
    assert line["settings"] == {"patience": 1, "divergence_patience": 2, "max_iterations": 50}
    assert (line["tuned"]["iterations"], line["fixed_cap"]["iterations"]) == (15 * 2 + 15 * 12, 30 * 12)


def test_the_miss_cost_sets_the_trade_off():
    data = recording(("work", [FLAT, LATE] * 15))
    assert tuned(data, "--miss-cost", 2)["work"]["tuned"] == {"iterations": 30, "abandoned": 15}
    assert tuned(data, "--miss-cost", 100)["work"]["tuned"]["abandoned"] == 0


def test_figures_are_held_out_so_a_lone_breakthrough_is_missed():
    line = tuned(recording(("work", [FLAT] * 29 + [[3, 3, 0]])), "--miss-cost", 1000)["work"]
    assert line["fixed_cap"]["max_iterations"] == 3  # which abandons none of these very runs
    assert (line["fixed_cap"]["abandoned"], line["tuned"]["abandoned"]) == (1, 1)
    assert line["outcome"] == "no_gain"


def test_the_order_of_the_runs_plays_no_part():
    chance = random.Random(0)
    runs = [[chance.randrange(6) for _ in range(10)] for _ in range(40)]
    assert tuned(recording(("work", runs))) == tuned(recording(("work", runs[::-1])))


@pytest.mark.parametrize("runs", [[FLAT] * 19, [[0]] * 50 + [FLAT] * 3])
def test_too_little_data_changes_nothing(tmp_path, runs):
    output = tmp_path / "loopguard.toml"
    assert tuned(recording(("work", runs)), "--output", output)["work"]["outcome"] == "too_little_data"
    assert load_policy(output) == Policy()
    assert "too little data" in output.read_text()


def test_observed_runs_are_learnt_from(record):
    line = tuned(record("observe", lambda rig: run_to_the_end(rig, FLAT)))["work"]
    assert (line["runs"], line["cut_short"], line["settings"]["max_iterations"]) == (20, 0, 1)


def test_scores_and_their_target_are_kept(record):
    def script(rig):
        with loop("work", target=0.9) as run:
            for attempt, score in zip(run, [0.5] * 8 + [0.95, 0.99], strict=False):
                attempt.report(score=score)

    line = tuned(record("observe", script))["work"]
    assert (line["current"]["abandoned"], line["tuned"]) == (20, {"iterations": 180, "abandoned": 0})


def test_runs_that_the_guard_stopped_prove_nothing(record):
    data = record("enforce", lambda rig: rig.run_errors(LATE))
    line = tuned(data)["work"]
    assert (line["cut_short"], line["outcome"]) == (20, "too_little_data")
    assert "LOOPGUARD_MODE=observe" in command("tune", "-", stdin=data).stderr


def test_an_outer_budget_cuts_the_inner_run_short(record):
    def script(rig):
        with rig.named("outer"), rig.named("work"):
            while not rig.guard.should_stop():
                with rig.span("attempt", {"loopguard.error_signal": 3, "gen_ai.usage.input_tokens": 100}):
                    pass

    limit = {"outer": Policy(budget=Budget(max_tokens=300))}
    assert tuned(record("enforce", script, times=2, loops=limit))["work"]["cut_short"] == 2


def test_a_stop_by_hand_cuts_a_run_short_in_observe_mode_too(record):
    def script(rig):
        with rig.named("outer") as root, rig.named("work"):
            rig.iteration(3)
            rig.iteration(3)
            rig.guard.stop(trace_id(root))

    assert tuned(record("observe", script, times=2))["work"]["cut_short"] == 2


def test_an_outer_stop_after_the_inner_loop_ended_does_not(record):
    def script(rig):
        with rig.named("outer"), rig.span("attempt", {"loopguard.error_signal": 0}):
            run_to_the_end(rig, [3, 3])

    assert tuned(record("enforce", script, times=2))["work"]["cut_short"] == 0


def test_a_stop_that_was_not_heeded_cuts_nothing_short(record):
    assert tuned(record("enforce", lambda rig: run_to_the_end(rig, FLAT), times=2))["work"]["cut_short"] == 0


def test_a_run_that_ends_just_where_the_policy_stops_it_is_taken_as_cut_short():
    assert tuned(recording(("work", [[3] * 6] * 20)))["work"]["outcome"] == "too_little_data"


def test_cut_runs_count_against_an_earlier_stop_and_never_for_it():
    quick = [[3, 0]] * 20
    assert tuned(recording(("work", quick + [[3] * 6] * 200)))["work"]["outcome"] == "no_gain"
    assert tuned(recording(("work", [FLAT] * 20 + [[3, 3, 3] + [2] * 6] * 20)))["work"]["tuned"]["abandoned"] == 0


@pytest.mark.parametrize(("mode", "cut_short"), [("observe", 0), ("enforce", 3)])
def test_a_loop_that_was_reset_is_several_runs(make_rig, tmp_path, mode, cut_short):
    rig = make_rig(Policy(mode=mode), journal=tmp_path / "journal")
    for number in range(3):
        if number:
            rig.guard.reset(loop_id=f"tuned-job-{mode}")
        for _ in range(6):
            rig.iteration(3, id=f"tuned-job-{mode}")
    assert rig.guard.force_flush()
    (line,) = json_of(command("tune", "--json", tmp_path / "journal"))
    assert (line["runs"], line["cut_short"], line["current"]["iterations"]) == (3, cut_short, 18)


def test_journals_can_be_split_packed_torn_and_given_with_the_same_runs_as_spans(make_rig, tmp_path):
    rig = make_rig(Policy(mode="observe"), journal=tmp_path / "journal")
    for _ in range(3):
        run_to_the_end(rig, FLAT)
    assert rig.guard.force_flush()
    lines = (tmp_path / "journal").read_bytes().splitlines(keepends=True)
    (tmp_path / "old").write_bytes(gzip.compress(b"".join(lines[:8])))
    (tmp_path / "new").write_bytes((b"".join(lines[8:]) + b'{"v":1,"time').decode().encode("utf-16"))
    (tmp_path / "spans").write_bytes(protobuf(finished(rig)))

    for names in (["new", "old"], ["new", "old", "spans", "journal"]):
        result = command("tune", "--json", *(tmp_path / name for name in names))
        assert [(line["runs"], line["cut_short"]) for line in json_of(result)] == [(3, 0)]
        assert "torn" in result.stderr


def test_a_journal_run_with_no_end_is_cut_short_and_one_with_a_gap_is_left_out():
    def line(loop_id, number):
        fields = {"loopId": loop_id, "loopName": "work", "iterationNum": number, "value": 3}
        return json.dumps({"timestamp": "2030-01-01T00:00:00Z", "event": "iteration", **fields}) + "\n"

    result = command("tune", "--json", "-", stdin=line("a", 1) + line("a", 2) + line("b", 1) + line("b", 3))
    assert [(each["runs"], each["cut_short"]) for each in json_of(result)] == [(1, 1)]
    assert "left out: 1" in result.stderr


CURRENT = r"""
mode = "observe"
long_wait_seconds = 2.5
[budget]
max_steps = false
[detectors.stagnation]
enabled = false
[tools."get status"]
ignore = ['\d+"s']
[prices."gpt-4.1"]
input = 2
output = 8e-7
[loops.never.budget]
max_tokens = 900
max_iterations = false
[loops.unseen.detectors.stagnation]
"""


def test_the_rest_of_the_current_policy_is_kept(tmp_path):
    (path := tmp_path / "loopguard.toml").write_text(CURRENT)
    before = load_policy(path)
    tuned(recording(("never", [FLAT] * 20)), "--policy", path, "--output", path, "--force")
    (expected := tmp_path / "expected.toml").write_text(CURRENT.replace("max_iterations = false", "max_iterations = 1"))
    assert load_policy(path) == load_policy(expected) != before


def test_a_policy_from_a_pipe_is_not_silently_left_out_of_the_new_file(tmp_path):
    reading, writing = os.pipe()
    os.write(writing, CURRENT.encode())
    os.close(writing)
    options = "--policy", f"/dev/fd/{reading}", "--output", tmp_path / "new.toml"
    result = command("tune", "-", *options, stdin=recording(("work", [FLAT])))
    os.close(reading)
    assert (result.exit_code, "is a pipe" in result.stderr, list(tmp_path.iterdir())) == (2, True, [])


def test_what_loops_without_a_name_learn_does_not_reach_the_named_ones(tmp_path):
    (current := tmp_path / "current.toml").write_text(CURRENT)
    output = tmp_path / "loopguard.toml"
    tuned(recording((None, [FLAT] * 20), ("rare", [FLAT])), "--policy", current, "--output", output)
    policy = load_policy(output)
    limits = [policy._for(name).budget.max_iterations for name in (None, "rare", "unseen", "never")]
    assert limits == [1, 50, 50, None]


@pytest.mark.parametrize(
    "name", ["a.b c", 'x"]\nmode = "observe"\n#', "\\u0041\x00\x7f\x1b[2J", "修复 🙂\u2028", "loops"]
)
def test_any_name_is_quoted(tmp_path, name):
    output = tmp_path / "loopguard.toml"
    data = recording((name, [[3, 3, 3]] * 20), (name + "2", [FLAT]))
    assert "\x1b" not in command("tune", "--output", output, "-", stdin=data).stdout
    policy = load_policy(output)
    assert (policy.mode, list(policy.loops), policy.loops[name].budget.max_iterations) == ("enforce", [name], 1)


def test_the_table_shows_the_trade_off():
    text = command("tune", "-", stdin=recording(("never", [FLAT] * 20))).stdout
    rows = [" ".join(line.split()) for line in text.splitlines()]
    assert rows[2:6] == [
        "current policy 120 0 120",
        "best fixed cap (1) 20 0 20",
        "tuned 20 0 20",
        "Tuned: max_iterations = 1 (was 50).",
    ]
    assert "with --miss-cost 90 20 0 20" in rows


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--output", "old.toml"], "add --force"),
        (["--output", "spans.json", "--force"], "is one of the recordings"),
        (["--output", "."], "is a directory"),
        (["--output", "nowhere/new.toml"], "there is no directory nowhere"),
        (["--miss-cost", "nan"], "--miss-cost must be"),
        (["--miss-cost", "-1"], "--miss-cost must be"),
        (["--policy", "old.toml"], "old.toml: not valid TOML"),
        (["old.toml"], "old.toml: line 1: it is neither JSON nor protobuf"),
    ],
)
def test_bad_input_is_refused_and_no_file_changes(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    before = {"spans.json": recording(("work", [FLAT])), "old.toml": b"mine"}
    for name, content in before.items():
        (tmp_path / name).write_bytes(content)
    result = command("tune", "spans.json", *options)
    assert (result.exit_code, message in result.stderr) == (2, True)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_recording_without_scores_writes_nothing(tmp_path):
    result = command("tune", "-", "--output", tmp_path / "loopguard.toml", stdin=request_of([raw_span(1)]))
    assert (result.exit_code, "nothing to tune" in result.stderr, list(tmp_path.iterdir())) == (2, True, [])


@needs_shared_data
def test_on_recorded_loops_it_spends_no_more_than_loopgain_and_abandons_far_fewer(monkeypatch):
    monkeypatch.setenv("DO_NOT_TRACK", "1")
    pytest.importorskip("loopgain")
    from benchmarks.tune import holds, loopgain, read_loops, reported

    loops = read_loops(SHARED_DATA, "inner")
    report = tuned(recording(*((each["name"], [each["errors"]]) for each in loops)))
    assert holds(reported(report.values(), "tuned"), loopgain(loops))
