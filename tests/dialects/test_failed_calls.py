"""Model calls that fail, and are tried again."""

import pytest

from otel_loopguard import decision, reset, should_stop

CHAT = {"gen_ai.operation.name": "chat"}


@pytest.mark.parametrize(("every", "retries"), [(1, 1), (4, 1), (2, 5)])
@pytest.mark.parametrize(
    "failure", [{"attributes": CHAT, "is_error": True}, {"attributes": CHAT | {"error.type": "503"}}]
)
def test_they_do_not_hide_a_repeat(rig, every, retries, failure):
    with rig.agent():
        for step in range(1, 6):
            for _ in range(0 if step % every else retries):
                rig.timed("chat", **failure)
            rig.step("search", result="No results.")
        verdict = decision()
    assert (verdict.action, verdict.reason, verdict.totals.steps) == ("stop", "tool_repeat", 5)


def test_their_tokens_count(rig):
    with rig.agent():
        rig.timed("chat", CHAT | {"gen_ai.usage.input_tokens": 70}, is_error=True)
        rig.chat(tokens=100)
        assert (decision().totals.tokens, decision().totals.steps) == (180, 1)


def test_a_loop_whose_model_never_answers_still_ends(rig):
    with rig.agent():
        for _ in range(rig.guard.policy.budget.max_steps + 11):
            rig.timed("chat", CHAT, is_error=True)
        assert should_stop()


def test_a_reset_starts_their_count_again(rig):
    with rig.agent():
        for _ in range(12):
            rig.timed("chat", CHAT, is_error=True)
        assert decision().totals.steps == 2
        reset()
        rig.timed("chat", CHAT, is_error=True)
        assert decision().totals.steps == 0
