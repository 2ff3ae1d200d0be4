"""What findings say, what a detector of one's own can read, and the settings for one tool."""

import gc
import json
import os
import random
import subprocess
import sys
import tracemalloc

import pytest

from otel_loopguard import Policy, PolicyError, ToolPolicy
from otel_loopguard._engine.detection import Detection
from otel_loopguard._engine.measuring import measure_call
from otel_loopguard.detectors import (
    DEFAULT_DETECTORS,
    FEATURES,
    LENIENT_DETECTORS,
    STRICT_DETECTORS,
    LongStall,
    ToolCall,
    ToolRepeat,
)
from tests.detectors.runs import NAMES, each_time, prose, repeated, run, step
from tests.detectors.test_structure import HEALTHY, LOOPS

FAILS = step("run", "make", "no rule for target", is_error=True)
FAILS_TOO = step("run", "make all", "the compiler is missing", is_error=True)


def test_evidence_names_the_steps_that_the_message_counts(rig):
    note = step("think", "{}", "ok")
    verdict, _ = run(rig, [step("read", "a", "first"), *repeated(FAILS, times=9)])
    assert (verdict.evidence["step_numbers"], verdict.evidence["repeats"]) == ("2-6", 5)
    news = [step("read", name, prose(random.Random(name))) for name in NAMES]
    verdict, _ = run(rig, [FAILS, FAILS_TOO, FAILS, news[0], FAILS_TOO, news[1], FAILS, FAILS_TOO, FAILS, FAILS, note])
    assert (verdict.evidence["step_numbers"], verdict.evidence["steps"]) == ("3,5,7-10", 6)
    assert verdict.message == "6 steps (run) each failed as an earlier one had."


def test_one_failing_command_is_not_called_a_reworded_search(rig):
    missing = step("bash", "cat build.log", "cat: build.log: No such file or directory", is_error=True)
    verdict, _ = run(rig, each_time(lambda i, rng: [missing, step("think", prose(rng), "ok")]))
    assert (verdict.action, verdict.evidence["pattern"]) == ("stop", "same_failure")


def test_going_back_to_an_earlier_failed_call_does_not_clear_a_warning(rig):
    verdict, _ = run(rig, [FAILS_TOO, step("read", "a", "first"), FAILS, FAILS, FAILS, FAILS_TOO])
    assert verdict.action == "warn"
    assert run(rig, [FAILS_TOO, *repeated(FAILS, FAILS, FAILS, FAILS_TOO)])[1] <= 7


@pytest.mark.parametrize("wrap", [str, lambda text: json.dumps({"content": text})], ids=["plain", "in JSON"])
def test_advice_at_the_end_of_a_result_is_no_news(rig, wrap):
    advice = [""] * 3 + [f'\n\n[loopguard] {prose(random.Random(i))} "{i}" times.' for i in range(9)]
    verdict, count = run(rig, [step("search", "refund", wrap(f"Only shipping.{each}")) for each in advice])
    assert (verdict.reason, count) == ("tool_repeat", 5)


def test_ignored_arguments_do_not_make_a_call_different(make_rig):
    steps = each_time(lambda i, rng: step("pay", {"order": {"id": 7, "memo": prose(rng, 3)}}, "paid"))
    assert run(make_rig(), steps)[0].action == "continue"
    verdict, count = run(make_rig(Policy(tools={"pay": ToolPolicy(ignore_arguments=["memo"])})), steps)
    assert (verdict.reason, count) == ("tool_repeat", 5)


@pytest.mark.parametrize(
    "settings", [{"ignore_arguments": "note"}, {"ignore_arguments": [1]}, {"max_identical_calls": 0}]
)
def test_a_wrong_tool_setting_is_named(settings):
    with pytest.raises(PolicyError, match=next(iter(settings))):
        ToolPolicy(**settings)


def test_an_exempt_tool_may_be_polled_without_end(make_rig):
    rig = make_rig(Policy(detectors=STRICT_DETECTORS, tools={"status": ToolPolicy(exempt=True)}))
    assert run(rig, repeated(step("status", "{}", "running"), times=60))[0].action == "continue"


def test_a_tools_own_threshold_can_outlast_every_detector(make_rig):
    rig = make_rig(Policy(tools={"status": ToolPolicy(stop_after=150)}))
    assert run(rig, repeated(step("status", "{}", "running"), times=200))[1] == 150


def test_a_patient_tool_repeat_outlasts_the_recent_calls(make_rig):
    detectors = [ToolRepeat(warn_after=80, stop_after=90), *DEFAULT_DETECTORS[1:-1], LongStall(stop_after=200)]
    assert run(make_rig(Policy(detectors=detectors)), repeated(FAILS, times=100))[1] == 90


def test_the_presets_stop_sooner_and_later(make_rig):
    presets = (STRICT_DETECTORS, DEFAULT_DETECTORS, LENIENT_DETECTORS)
    for steps in (repeated(FAILS), LOOPS["a counter"]):
        strict, default, lenient = (run(make_rig(Policy(detectors=each)), steps)[1] for each in presets)
        assert strict < default < lenient < len(steps)


def test_a_detector_of_your_own_reads_features_and_novelty(make_rig):
    seen = {}

    def watch(history):
        seen[history.steps[-1].number] = history.steps[-1]

    run(make_rig(Policy(detectors=[watch])), [step("get", "a", f"held at 10:0{i}:00", thought="Look.") for i in (1, 2)])
    first, second = seen[1], seen[2]
    assert tuple(second.features) == FEATURES
    assert (first.features["stale_result"], second.features["stale_result"]) == (0, 1)
    assert second.features["characters_written"] == len("Look.a")
    assert (second.calls[0].novelty.asked, second.calls[0].novelty.learnt) == ("same", "same")
    assert first.calls[0].result_key == second.calls[0].result_key


def play(steps, *, saves):
    """The verdict and features after each step, with the state put through JSON between any two calls."""
    policy = Policy()
    detection, seen = Detection(policy), []

    def reloaded():
        return Detection.from_dict(policy, json.loads(json.dumps(detection.to_dict()))) if saves else detection

    for number, ((tool, arguments, result), options) in enumerate(steps, 1):
        detection.begin_step(number, options.get("thought"), options.get("tokens"), 0, is_reply=tool is None)
        detection = reloaded()
        if tool:
            text = arguments if isinstance(arguments, str) else json.dumps(arguments)
            call = ToolCall(tool, text, result, options.get("is_error", False))
            detection.add_call(measure_call(call, policy), 0, is_last=False)
            detection = reloaded()
        detection.settle_step()
        seen.append((detection.finding, detection.is_final, dict(detection.features)))
        assert detection.faults == []
    return seen


@pytest.mark.parametrize("case", list({**LOOPS, **HEALTHY})[::5])
def test_saved_state_gives_the_same_verdicts(case):
    steps = {**LOOPS, **HEALTHY}[case][:14]
    assert play(steps, saves=True) == play(steps, saves=False)


def play_calls(calls):
    policy = Policy()
    detection = Detection(policy)
    for number, (thought, arguments, result) in enumerate(calls, 1):
        detection.begin_step(number, thought, 1000, 0, is_reply=False)
        detection.add_call(measure_call(ToolCall("bash", arguments, result), policy), 0, is_last=True)
    return detection


@pytest.mark.parametrize("first_letter", ["a", "\u4e00", "\U00020000"], ids=["ASCII", "two bytes", "four bytes"])
def test_a_long_loop_holds_little_memory(first_letter):
    rng, letters = random.Random(5), [chr(ord(first_letter) + index) for index in range(26)]
    pool = "".join(rng.choices([*letters, *" " * 5, "\n"], k=300_000))

    def text(length):
        start = rng.randrange(len(pool) - length)
        return pool[start : start + length]

    calls = ((text(5000), text(rng.choice([30, 2000])), text(rng.choice([100, 900, 13_000]))) for _ in range(80))
    tracemalloc.start()
    try:
        detection = play_calls(calls)
        gc.collect()
        before = tracemalloc.get_traced_memory()[0]
        del detection
        held = before - tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert 20_000 < held < 100_000


def long_page(rng, *, compresses):
    vocabulary = prose(rng, 40 if compresses else 2000).split()
    return "\n".join(" ".join(rng.choices(vocabulary, k=10)) for _ in range(160))


def test_a_counter_does_not_hide_a_repeat_of_a_long_result():
    page = long_page(random.Random(1), compresses=True)
    steps = [step("get", "page", f"{page}\nrevision {number}") for number in range(10)]
    seen = play(steps, saves=True)
    assert seen[-1][1]
    assert seen == play(steps, saves=False)


@pytest.mark.parametrize("compresses", [True, False])
def test_a_rising_amount_in_a_long_result_is_not_taken_for_jitter(compresses):
    page = long_page(random.Random(1), compresses=compresses)
    assert play_calls(("", "tail log", f"{page}\nrows: {500 * number}") for number in range(1, 20)).finding is None


def test_features_are_still_measured_after_a_stop():
    *_, (finding, is_final, features) = play(repeated(FAILS, times=9), saves=False)
    assert (finding.evidence["repeats"], is_final, features["stale_steps"]) == (5, True, 8)


def test_no_text_makes_a_detector_fail():
    rng = random.Random(3)
    pieces = [
        "",
        " ",
        "\n",
        "0",
        "7",
        "1.5",
        "9" * 400,
        "٣",
        "²",
        "s",
        "ms",
        "%",
        "/",
        ":",
        "-",
        ",",
        "{",
        "},",
        '"',
        "[",
    ]
    pieces += ["\\u", "\\ud800", "\ud800", "\x00", "2030-01-02", "10:00", " of ", "abc", "错误", "[loopguard] ", "id="]

    def text():
        return "".join(rng.choices(pieces, k=rng.randrange(6)))

    for _ in range(150):
        start, end = text(), text()
        steps = [
            step(rng.choice(["get", "edit", None]), rng.choice(["", text()]), start + text() + end, thought=text())
            for _ in range(12)
        ]
        assert len(play(steps, saves=False)) == len(steps)


def test_keys_are_the_same_in_another_process():
    code = (
        "from otel_loopguard import Policy; from otel_loopguard.detectors import ToolCall;"
        "from otel_loopguard._engine.measuring import measure_call;"
        "call = measure_call(ToolCall('get', '{}', 'held'), Policy()); print(call.call_key, call.result_key)"
    )
    environment = {**os.environ, "PYTHONHASHSEED": "12"}
    printed = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=True)
    call = measure_call(ToolCall("get", "{}", "held"), Policy())
    assert printed.stdout.split() == [str(call.call_key), str(call.result_key)]
