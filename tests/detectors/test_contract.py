"""What findings say, what a detector of one's own can read, and the settings for one tool."""

import json
import os
import random
import subprocess
import sys
import tracemalloc

import pytest
from msgspec import msgpack

from otel_loopguard import Policy, PolicyError, Risk, ToolPolicy
from otel_loopguard._core.detection import Detection
from otel_loopguard._core.fingerprints import fingerprint_call, fingerprint_thought
from otel_loopguard._core.loops.facts import CallsMade, ModelReply
from otel_loopguard._core.loops.reference import LoopRef
from otel_loopguard._core.loops.steps import StepAssembler, StepSetup
from otel_loopguard._core.recent_text import RecentText
from otel_loopguard._core.steps import Usage
from otel_loopguard.detectors import (
    DEFAULT_DETECTORS,
    FEATURES,
    LENIENT_DETECTORS,
    STRICT_DETECTORS,
    Finding,
    LongStall,
    ToolCall,
    ToolRepeat,
)
from tests.detectors.runs import each_time, prose, repeated, run, step
from tests.detectors.test_structure import HEALTHY, LOOPS

FAILS = step("run", "make", "no rule for target", is_error=True)
FAILS_TOO = step("run", "make all", "the compiler is missing", is_error=True)


def test_evidence_names_the_steps_that_the_message_counts(rig):
    verdict, _ = run(rig, [step("read", "a", "first"), *repeated(FAILS, times=9)])
    assert (verdict.evidence["step_numbers"], verdict.evidence["repeats"]) == ("2-6", 5)
    verdict, _ = run(rig, [FAILS, FAILS_TOO, FAILS, step("read", "a", "first"), FAILS_TOO, FAILS, FAILS, FAILS_TOO])
    assert (verdict.evidence["step_numbers"], verdict.evidence["steps"]) == ("5-8", 4)
    assert verdict.message == "4 steps (run) each failed as an earlier one had."


def test_going_back_to_an_earlier_failed_call_does_not_clear_a_warning(rig):
    verdict, _ = run(rig, [FAILS_TOO, step("read", "a", "first"), FAILS, FAILS, FAILS, FAILS_TOO])
    assert verdict.action == "warn"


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
    detectors = [ToolRepeat(warn_after=80, stop_after=90), *DEFAULT_DETECTORS[1:-1], LongStall(stop_after=240)]
    assert run(make_rig(Policy(detectors=detectors)), repeated(FAILS, times=100))[1] == 90


def test_the_presets_stop_sooner_and_later(make_rig):
    presets = (STRICT_DETECTORS, DEFAULT_DETECTORS, LENIENT_DETECTORS)
    for steps in (repeated(FAILS), LOOPS["a refusal of every tool"]):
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


def play(steps, *, saves=False, policy=Policy()):  # noqa: B008
    """The assembler after the steps, and its verdict and features after each. `saves` reloads it after each fact."""
    loop, assembler, seen = LoopRef("agent", "a", 1, policy, 0), StepAssembler(), []

    def report(found):
        assert not isinstance(found, Exception)

    setup = StepSetup(loop, policy, RecentText(), report)
    for number, ((tool, arguments, result), options) in enumerate(steps, 1):
        thought = fingerprint_thought(options.get("thought"), policy, calls_tools=bool(tool))
        facts = [CallsMade(loop, number, model=ModelReply(thought, Usage(options.get("tokens", 9)), number, number))]
        if tool:
            text = arguments if isinstance(arguments, str) else json.dumps(arguments)
            call = ToolCall(tool, text, result, options.get("is_error", False), number, number)
            facts.append(CallsMade(loop, number, tools=(fingerprint_call(call, policy),)))
        for fact in facts:
            assembler.add(fact, setup)
            if saves:
                assembler = msgpack.decode(msgpack.encode(assembler), type=StepAssembler)
        detection = assembler.detection
        seen.append((detection.finding, detection.is_final, detection.meter.features()))
    return assembler, seen


@pytest.mark.parametrize("case", list({**LOOPS, **HEALTHY})[::3])
def test_saved_state_gives_the_same_verdicts(case):
    steps, policy = {**LOOPS, **HEALTHY}[case][:25], Policy(risk=Risk(stop_after=20))
    assert play(steps, saves=True, policy=policy) == play(steps, policy=policy)


def test_whatever_a_detector_gives_as_evidence_can_be_saved():
    class Share(float):
        """As NumPy's floats are."""

    finding = Finding(reason="odd", message="cut \ud83d", evidence={"share": Share(0.5), "hash": 2**70, "is_odd": True})
    saved, *_ = play([step("get")], saves=True, policy=Policy(detectors=[lambda history: finding]))[1][-1]
    assert (saved.message, saved.evidence) == ("cut ?", {"share": 0.5, "hash": str(2**70), "is_odd": True})


@pytest.mark.parametrize("length", [2, 30])
def test_saved_state_holds_no_text_even_for_a_detector_that_reads_it(length):
    steps = repeated(step("get", "secret request", "secret result", thought="secret thought"), times=length)
    assembler, _ = play(steps, policy=Policy(detectors=[*DEFAULT_DETECTORS, lambda history: None]))
    assert b"secret" not in msgpack.encode(assembler)


@pytest.mark.parametrize("first_letter", ["a", "\u4e00"], ids=["ASCII", "Han"])
def test_a_long_loop_holds_little_memory(first_letter):
    rng, letters = random.Random(5), [chr(ord(first_letter) + index) for index in range(26)]
    pool = "".join(rng.choices([*letters, *" " * 5, "\n"], k=300_000))

    def text(length):
        start = rng.randrange(len(pool) - length)
        return pool[start : start + length]

    sizes = ((rng.choice([30, 2000]), rng.choice([100, 900, 13_000])) for _ in range(100))
    assembler, _ = play([step("bash", text(asked), text(read), thought=text(5000)) for asked, read in sizes])
    saved = msgpack.encode(assembler)
    msgpack.decode(saved, type=StepAssembler)  # The first decoding of a type caches its description.
    tracemalloc.start()
    try:
        loaded = msgpack.decode(saved, type=StepAssembler)
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert loaded == assembler
    assert len(saved) < 7500
    assert held < 18_000


def test_nothing_is_measured_that_nothing_reads():
    assembler, _ = play(repeated(FAILS), policy=Policy(detectors=()))
    assert (assembler.steps, assembler.detection) == (20, Detection())


def test_a_journal_has_the_features_even_without_detectors(make_rig, tmp_path):
    rig = make_rig(Policy(detectors=()), journal=tmp_path / "loops.jsonl")
    run(rig, repeated(FAILS, times=3))
    rig.guard.force_flush()
    lines = map(json.loads, (tmp_path / "loops.jsonl").read_text().splitlines())
    assert [line["features"]["times_seen"] for line in lines if line["event"] == "step"] == [0, 1, 2]


def test_features_are_still_measured_after_a_stop():
    finding, is_final, features = play(repeated(FAILS, times=9))[1][-1]
    assert (finding.evidence["repeats"], is_final, features["stale_steps"]) == (5, True, 8)


def test_a_finding_says_whether_it_is_doubtful():
    assert not play(repeated(FAILS, times=3))[0].detection.finding.is_doubtful
    assert play(LOOPS["a refusal of every tool"][:9])[0].detection.finding.is_doubtful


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
        assert len(play(steps, saves=True)[1]) == len(steps)


def test_keys_are_the_same_in_another_process():
    code = (
        "from otel_loopguard import Policy; from otel_loopguard.detectors import ToolCall;"
        "from otel_loopguard._core.fingerprints import fingerprint_call;"
        "call = fingerprint_call(ToolCall('get', '{}', 'held'), Policy()); print(call)"
    )
    environment = {**os.environ, "PYTHONHASHSEED": "12"}
    printed = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=True)
    call = fingerprint_call(ToolCall("get", "{}", "held"), Policy())
    assert printed.stdout.strip() == str(call)
