"""Content in its awkward forms."""

import enum
import json

import pytest

from otel_loopguard import decision


class Word(str, enum.Enum):
    LLM = "LLM"
    TOOL = "tool"


def flattened_call(rig, result):
    call = "llm.output_messages.0.message.tool_calls.0.tool_call.function."
    answer = {"llm.input_messages.0.message.role": Word.TOOL, "llm.input_messages.0.message.content": result}
    rig.timed("llm", {"openinference.span.kind": Word.LLM, f"{call}name": "poll", f"{call}arguments": "{}", **answer})


@pytest.mark.parametrize(("result", "reason"), [("the same", "tool_repeat"), (None, None)])
def test_a_role_may_be_an_enum_and_a_result_that_is_missing_is_not_equal(rig, result, reason):
    with rig.span():
        for _ in range(8):
            flattened_call(rig, result)
        assert decision().reason == reason


def test_a_failure_that_says_nothing_is_seen_to_repeat(rig):
    with rig.span():
        for _ in range(6):
            rig.step("search", {"query": "refund"}, None, is_error=True)
        assert (decision().reason, decision().blind_spots) == ("tool_repeat", ())


def test_long_names_stay_apart(rig):
    names = set()
    for number in range(3):
        with rig.agent("x" * 300 + str(number)):
            rig.chat()
            names.add(decision().loop_name)
    assert [len(name) for name in names] == [200] * 3


@pytest.mark.parametrize("size", [100, 400_000])
@pytest.mark.parametrize("words", [[], [{"type": "text", "content": "And this one?"}]], ids=["silent", "same words"])
@pytest.mark.parametrize("sort_keys", [False, True])
def test_a_person_who_sends_photos_is_not_stopped(rig, size, words, sort_keys):
    reply, history = "Yes, this photo is sharp enough to print at full size.", []
    with rig.span():
        for turn in range(12):
            history.append({"role": "user", "parts": [*words, {"type": "blob", "content": f"{turn}{'A' * size}"}]})
            rig.chat(reply, 900 * (turn + 1), **{"gen_ai.input.messages": json.dumps(history, sort_keys=sort_keys)})
            history.append({"role": "assistant", "parts": [{"type": "text", "content": reply}]})
        assert decision().reason is None


@pytest.mark.parametrize(
    ("parts", "blind_spots"), [([], ()), ([{"type": "text", "content": ""}], ()), ([{"type": "text"}], ("no_content",))]
)
def test_an_empty_reply_is_not_missing_content(rig, parts, blind_spots):
    with rig.span():
        for _ in range(3):
            rig.chat(**{"gen_ai.output.messages": json.dumps([{"role": "assistant", "parts": parts}])})
        assert decision().blind_spots == blind_spots


def test_records_with_a_text_field_are_not_taken_for_content_blocks(rig):
    with rig.span():
        for done in range(8):
            tasks = [{"text": f"task {n}", "status": "done" if n < done else "open"} for n in range(8)]
            rig.step("list_tasks", "{}", json.dumps(tasks), thought=f"Task {done} is next.")
        assert not decision().should_stop
