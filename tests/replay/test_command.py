import json
import re
import subprocess
import sys

import pytest

from otel_loopguard import Policy, decision, should_stop
from otel_loopguard._commands.replay import player
from otel_loopguard._sources.recordings import recording
from tests.replay.recordings import (
    command,
    finished,
    json_of,
    on_the_clock,
    protobuf,
    raw_span,
    replayed,
    request_of,
    run_stuck_agent,
)
from tests.support.rig import AGENT


def test_the_timeline_has_the_verdict_its_evidence_and_what_came_after(rig):
    run_stuck_agent(rig)
    result = command("replay", "-", stdin=protobuf(finished(rig)))
    text = result.stdout
    marks = [
        "step 3  search",
        "warn (tool_repeat)",
        "step 4",
        "step 5",
        "stop (tool_repeat)",
        "step 6",
        "Verdict: stop",
    ]
    assert [text.index(mark) for mark in marks] == sorted(text.index(mark) for mark in marks)
    assert "repeats=5" in text
    assert "After the stop: 3 steps, 3 tool calls, 330 tokens" in text
    assert (result.exit_code, result.stderr) == (0, "")


def test_the_repeated_call_is_shown_but_json_has_no_content(rig):
    run_stuck_agent(rig)
    data = protobuf(finished(rig))
    assert re.search(r"Call: search .*secret.*\n  Result: .*private", command("replay", "-", stdin=data).output)
    printed = json.dumps(replayed(data))
    assert "secret" not in printed
    assert "private" not in printed


def test_a_long_timeline_is_shortened_around_its_verdicts(rig):
    run_stuck_agent(rig, steps=100)
    text = command("replay", "-", stdin=protobuf(finished(rig))).stdout
    assert ("step 5 " in text, "step 50 " in text, "step 100 " in text, "... 91 more" in text) == (
        True,
        False,
        True,
        True,
    )


def test_names_stay_text():
    spans = [raw_span(1, loop_name="[red]a\x1b[2J\nb"), raw_span(2, 1, error_signal=1)]
    assert "[red]a\\x1b[2J\\nb (trace" in command("replay", "-", stdin=request_of(spans)).stdout


def test_fail_on_stop_does_not_fail_for_a_met_target(rig):
    rig.run_errors([2, 0])
    assert command("replay", "--fail-on-stop", "-", stdin=protobuf(finished(rig))).exit_code == 0
    run_stuck_agent(rig)
    assert command("replay", "--fail-on-stop", "-", stdin=protobuf(finished(rig))).exit_code == 1


def test_the_policy_comes_from_the_flag_or_the_environment(rig, tmp_path, monkeypatch):
    run_stuck_agent(rig)
    data = protobuf(finished(rig))
    (policy := tmp_path / "policy.toml").write_text('mode = "observe"\n[budget]\nmax_tokens = 200\n')
    assert replayed(data, "--policy", policy)[0]["reason"] == "max_tokens"
    monkeypatch.setenv("LOOPGUARD_POLICY", str(policy))
    assert replayed(data)[0]["reason"] == "max_tokens"
    policy.write_text("[budget]\nmax_token = 1\n")
    result = command("replay", "-", stdin=data)
    assert (result.exit_code, "Did you mean 'max_tokens'" in result.stderr) == (2, True)


def test_the_gravest_verdict_speaks_for_the_trace(rig):
    with rig.span():
        rig.run_errors([1, 0], name="good")
        rig.run_errors([3] * 9, name="flat")
    rig.run_errors([3, 3, 3, 3, 2])
    with rig.span("unrelated"):
        pass
    traces = replayed(protobuf(finished(rig)))
    verdicts = [(trace["action"], trace["reason"], [loop["action"] for loop in trace["loops"]]) for trace in traces]
    assert verdicts == [
        ("stop", "stalled", ["stop", "stop"]),
        ("warn", "stalled", ["continue"]),
        ("continue", None, []),
    ]


def test_an_outer_stop_counts_the_inner_work_after_it_once(rig):
    with on_the_clock(rig, "outer", {"loopguard.name": "outer"}):
        for _ in range(8):
            with on_the_clock(rig, "attempt", {"loopguard.error_signal": 3}), on_the_clock(rig, "agent", AGENT):
                rig.chat()
    data = protobuf(finished(rig))
    outer, *agents = replayed(data)[0]["loops"]
    assert [outer["after_stop"][key] for key in ("iterations", "steps", "input_tokens")] == [2, 2, 200]
    assert [agent["after_stop"]["steps"] for agent in agents] == [0] * 6 + [1, 1]
    assert {agent["outer_loop_id"] for agent in agents} == {outer["loop_id"]}
    assert "After the stops: 2 iterations, 2 steps, 220 tokens" in command("replay", "-", stdin=data).stdout


def test_a_loop_id_joins_traces_and_each_has_its_own_stretch(rig):
    for _ in range(8):
        rig.iteration(3, id="replayed-job")
    data = protobuf(finished(rig)[::-1])
    traces = replayed(data)
    assert [trace["action"] for trace in traces] == ["continue"] * 3 + ["warn"] * 2 + ["stop"] * 3
    assert [trace["loops"][0]["after_stop"]["iterations"] for trace in traces] == [0] * 6 + [1, 1]
    assert "8 traces with the id replayed-job" in command("replay", "-", stdin=data).stdout


def test_the_last_step_of_a_loop_that_never_ends_is_in_the_timeline(rig):
    rig.chat(**{"loopguard.id": "replayed-chat"})
    (loop,) = replayed(protobuf(finished(rig)))[0]["loops"]
    assert (loop["ending"], [each["event"] for each in loop["timeline"]]) == ("open", ["step"])


def test_missing_content_is_warned_of_once_with_the_switch(rig, tmp_path):
    for _ in range(2):
        with rig.agent():
            rig.step("search", None, None)
    (path := tmp_path / "spans.pb").write_bytes(protobuf(finished(rig)))
    arguments = [sys.executable, "-m", "otel_loopguard", "replay", "--json", path]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    switch = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
    assert result.stderr.count(switch) == 1
    loops = [json.loads(line)["loops"][0] for line in result.stdout.splitlines()]
    assert [(loop["blind_spots"], switch in loop["warnings"][0]) for loop in loops] == [(["no_content"], True)] * 2


def test_a_recording_without_loops_says_so():
    for options, status in (([], 0), (["--fail-on-stop"], 2)):
        result = command("replay", *options, "-", stdin=request_of([raw_span(1)]))
        assert (result.exit_code, "nothing to judge" in result.stderr) == (status, True)


def test_big_input_shows_progress_on_stderr_only(rig, monkeypatch):
    monkeypatch.setattr(recording, "PROGRESS_EVERY", 10)
    monkeypatch.setattr(player, "PROGRESS_EVERY", 10)
    run_stuck_agent(rig)
    result = command("replay", "--json", "-", stdin=protobuf(finished(rig)))
    assert "Reading standard input: 10 spans" in result.stderr
    assert "Replaying: 19 of 19 spans" in result.stderr
    assert json.loads(result.stdout)["steps"] == 8


def test_a_replay_leaves_the_live_guard_and_its_journal_alone(make_rig, tmp_path, monkeypatch):
    make_rig(Policy())
    monkeypatch.setenv("LOOPGUARD_JOURNAL", str(tmp_path / "journal"))
    (trace,) = replayed(request_of([raw_span(1, trace_id=424242), raw_span(2, 1, trace_id=424242, error_signal=0)]))
    assert (trace["action"], should_stop(424242), decision(424242).observed) == ("stop", False, False)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "policy", ["version = 1", "budget.max_steps = 2", "budget.max_tokens = 250", "loops.helper.budget.max_steps = 3"]
)
def test_what_came_after_the_stops_is_what_the_report_calls_saved(rig, tmp_path, policy):
    with on_the_clock(rig, "outer", {"loopguard.name": "outer"}):
        for _ in range(8):
            with on_the_clock(rig, "attempt", {"loopguard.error_signal": 3}), on_the_clock(rig, "agent", AGENT):
                for _ in range(7):
                    rig.step("search")
    (tmp_path / "policy.toml").write_text(policy)
    arguments, data = ("--policy", tmp_path / "policy.toml", "-"), protobuf(finished(rig))
    (report,) = json_of(command("report", "--json", *arguments, stdin=data))
    summary = command("replay", *arguments, stdin=data).stdout.splitlines()[-1]
    assert f" {report['saved_steps']} steps, " in summary
    assert summary.endswith(f" {report['saved_tokens']:,} tokens.")
