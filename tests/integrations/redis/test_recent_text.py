"""Text is never stored, so each process keeps its own while others write to the same loop."""

import pytest

from otel_loopguard import Policy
from otel_loopguard.detectors import SemanticOscillation
from tests.integrations.redis.tasks import hand_out, store_of
from tests.judge.agents import REASON, STUCK, WORDS, Asked, guess, judged_by

JOB = {"loopguard.id": "job"}


class Reader:
    """A user's detector, which remembers the last history that it was shown."""

    def __call__(self, history):
        self.steps = [(step.thought, *(call.result for call in step.calls)) for step in history.steps]
        self.streak = [step.number for step in history.streak(lambda step: True)]
        self.rounds = [each.finding for each in history.rounds]


def step(rig, word, turn=None):
    with rig.span("request", {**JOB, **({"loopguard.turn": turn} if turn else {})}):
        rig.step("read", {"page": word}, f"text of {word}", thought=word)
    assert rig.guard.force_flush()


def shown(*words):
    return [(word, f"text of {word}") for word in words]


@pytest.mark.parametrize("asks_first", [True, False], ids=["up to date", "facts are applied again"])
def test_a_detector_sees_each_of_this_processs_steps_once(make_process, asks_first):
    reader = Reader()
    rig, other = make_process(Policy(detectors=[reader])), make_process()
    for word in ("apple", "birch", "cedar"):
        step(other, f"not {word}")
        if asks_first:
            rig.guard.should_stop(loop_id="job")
        step(rig, word)
    assert reader.steps == shown("apple", "birch", "cedar")


def test_another_processs_step_ends_a_streak(make_process):
    reader = Reader()
    rig, other = make_process(Policy(detectors=[reader])), make_process()
    for process, word in [(rig, "apple"), (other, "birch"), (rig, "cedar"), (rig, "delta")]:
        step(process, word)
    assert reader.streak == [3, 4]


@pytest.mark.parametrize(("others_tool", "reasons"), [(None, {"semantic_oscillation"}), ("read", set())])
def test_an_embedder_looks_past_anothers_replies_but_not_past_its_work(make_process, others_tool, reasons):
    policy = Policy(detectors=[SemanticOscillation(embedder=lambda text: [1.0])])
    rig, other = make_process(policy), make_process(Policy(detectors=[SemanticOscillation()]))
    for word in WORDS:
        for process, tools in [(rig, [None, None]), (other, [others_tool])]:
            with process.span("request", JOB):
                for tool in tools:
                    process.step(tool, {"page": word}, word, thought=f"{word}{len(tools)}")
            assert process.guard.force_flush()
    assert {each.reason for each in rig.decisions} == reasons


def test_a_detector_sees_each_of_this_processs_rounds_once(make_process):
    reader = Reader()
    rig, other = make_process(Policy(detectors=[reader])), make_process()
    for process, finding in [(rig, "apple"), (other, "birch"), (rig, "cedar"), (other, "delta"), (rig, "ember")]:
        process.iteration(id="job", finding=finding)
        assert process.guard.force_flush()
    assert reader.rounds == ["apple", "cedar", "ember"]


@pytest.mark.parametrize("how", ["turn", "reset", "resume"])
def test_no_text_outlives_another_processs_fresh_start(make_process, how):
    reader = Reader()
    rig, other = make_process(Policy(detectors=[reader])), make_process()
    step(rig, "apple", "first")
    if how != "turn":
        getattr(other.guard, how)(loop_id="job")
    turn = "second" if how == "turn" else "first"
    step(other, "birch", turn)
    step(other, "cedar", turn)
    step(rig, "delta", turn)
    assert reader.steps == shown("delta")


def test_the_judge_reads_this_processs_steps_and_its_words_outlive_anothers_write(make_process):
    asked = Asked(STUCK)
    rig, other = make_process(judged_by(asked)), make_process()
    for number in range(9):
        with rig.named("job", id="job"):
            guess(rig, number)
            rig.guard.decision()
        assert rig.guard.force_flush()
        other.iteration(id="job", attempt=number)
        assert other.guard.force_flush()
    assert "appleapple" in asked[0]
    assert REASON in rig.guard.decision(loop_id="job").message


def test_an_excerpt_outlives_anothers_write(make_process):
    rig, other = make_process(Policy(record_excerpts=True)), make_process()
    while not rig.guard.should_stop(loop_id="job"):
        step(rig, "apple")
    step(other, "birch")
    assert rig.guard.decision(loop_id="job").excerpt.result == "text of apple"


def test_the_history_of_a_paused_run_counts_once_when_facts_are_applied_again(make_process, monkeypatch):
    reader = Reader()
    rig, other = make_process(Policy(detectors=[reader])), make_process()
    conversation = {"gen_ai.conversation.id": "chat", "loopguard.turn": "first"}
    with rig.span("request", conversation):
        rig.step("read", {"page": "apple"}, "text of apple", thought="apple")
    assert rig.guard.force_flush()
    monkeypatch.setattr(store_of(rig).syncer, "_has_work", lambda: False)  # so that the other saves first
    with rig.span("request", conversation):
        for word in ("birch", "cedar"):
            rig.step("read", {"page": word}, f"text of {word}", thought=word)
        hand_out(other, 5)
        assert rig.guard.force_flush()
    assert reader.steps == shown("apple", "birch", "cedar")
