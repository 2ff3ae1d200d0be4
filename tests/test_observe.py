"""`Guard.observe`, which judges a conversation from its messages."""

import json
import uuid

import pytest

from otel_loopguard import Action, Budget, Guard, Policy, Price
from tests.journal.lines import objects


def chat(call_id, arguments, result):
    call = {"id": call_id, "type": "function", "function": {"name": "search", "arguments": json.dumps(arguments)}}
    return [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": call_id, "content": result}]


def responses(call_id, arguments, result):
    return [
        {"type": "reasoning", "id": "rs_1", "summary": []},
        {"type": "function_call", "call_id": call_id, "name": "search", "arguments": json.dumps(arguments)},
        {"type": "function_call_output", "call_id": call_id, "output": result},
    ]


def anthropic(call_id, arguments, result):
    return [
        {"role": "assistant", "content": [{"type": "tool_use", "id": call_id, "name": "search", "input": arguments}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call_id, "content": result}]},
    ]


IDS = {"random": lambda n: f"call_{uuid.uuid4().hex}", "counted": lambda n: f"call_{n}", "constant": lambda n: "call_0"}
TOPICS = ["tides", "comets", "moss", "jazz", "granite", "sonnets", "lentils", "ferries", "owls", "chess", "silk", "ice"]
USER = {"role": "user", "content": "Find the report."}


@pytest.fixture(params=[chat, responses, anthropic])
def shape(request):
    return request.param


@pytest.fixture(params=["named", "unnamed"])
def loop_id(request):
    return uuid.uuid4().hex[:10] if request.param == "named" else None


def stuck(shape, number=0, ids="random"):
    return shape(IDS[ids](number), {"query": "report"}, "No results.")


def healthy(shape, number, ids="random"):
    return shape(IDS[ids](number), {"query": TOPICS[number]}, f"All about {TOPICS[number]} and {TOPICS[number - 5]}.")


@pytest.mark.parametrize("ids", IDS)
def test_a_stuck_loop_is_warned_and_then_stopped(shape, loop_id, ids):
    guard, messages, actions = Guard(), [USER], []
    while len(actions) < 12 and Action.STOP not in actions:
        messages += stuck(shape, len(actions), ids)
        decision = guard.observe(messages, loop_id=loop_id)
        assert guard.observe(messages, loop_id=loop_id).totals.steps == decision.totals.steps == len(actions) + 1
        actions.append(decision.action)
    assert actions[-2:] == [Action.WARN, Action.STOP]
    assert guard.observe(messages, loop_id=loop_id).should_stop
    assert guard.should_stop(loop_id=decision.loop_id)
    assert Guard().observe(messages).should_stop


@pytest.mark.parametrize("ids", IDS)
def test_a_healthy_loop_is_left_alone_whenever_it_is_shown(shape, loop_id, ids):
    guard, messages = Guard(), [USER]
    for number in range(12):
        for message in healthy(shape, number, ids):
            messages.append(message)
            if message.get("type") != "reasoning":
                decision = guard.observe(messages, loop_id=loop_id)
                assert decision.action is Action.CONTINUE
    assert (decision.totals.steps, decision.totals.tool_calls) == (12, 12)


def test_steps_count_once_through_compaction(shape, loop_id):
    guard, steps = Guard(), []
    for number in range(12):
        steps.append(healthy(shape, number))
        summary = {"role": "user", "content": f"Summary {number}"}
        decision = guard.observe([summary, *(each for step in steps[-2:] for each in step)], loop_id=loop_id)
    assert decision.totals.steps == 12


def test_results_alone_are_matched_to_the_calls_that_the_provider_keeps():
    guard, loop_id = Guard(), uuid.uuid4().hex[:10]
    for _ in range(8):
        *reply, result = stuck(responses)
        guard.observe(reply, loop_id=loop_id)
        decision = guard.observe([result], loop_id=loop_id)
    assert decision.reason == "tool_repeat"


@pytest.mark.parametrize("ids", IDS)
@pytest.mark.parametrize("delay", [0, 8])
def test_two_users_with_the_same_words_never_share_a_verdict(shape, ids, delay):
    guard, first, second = Guard(), [USER], [USER]
    for number in range(8 + delay):
        if number < 8:
            first += stuck(shape, number, ids)
            verdict = guard.observe(first)
        if number >= delay:
            second += healthy(shape, number - delay, ids) if number > delay else stuck(shape, 0, ids)
            assert guard.observe(second).action is Action.CONTINUE
    assert verdict.should_stop


@pytest.mark.parametrize("closing", [[], [{"role": "assistant", "content": "I could not find it."}]])
def test_without_an_id_a_users_new_message_begins_a_new_loop(shape, closing):
    guard, messages = Guard(), [USER]
    while not guard.observe(messages).should_stop:
        messages += stuck(shape)
    messages += [*closing, {"role": "user", "content": "Then try the archive."}]
    assert guard.observe(messages).action is Action.CONTINUE
    messages += healthy(shape, 0)
    for each in (guard, Guard()):
        decision = each.observe(messages)
        assert (decision.action, decision.totals.steps) == (Action.CONTINUE, 1)


def test_a_long_history_is_not_counted_again_by_another_guard(shape):
    loop_id = uuid.uuid4().hex[:10]
    messages = [USER, *(each for number in range(200) for each in healthy(shape, number % 12))]
    for _ in range(2):
        assert Guard(Policy(detectors=[])).observe(messages, loop_id=loop_id).totals.steps == 200


def test_replies_without_tools_are_judged_in_a_named_loop():
    guard, messages, loop_id = Guard(), [], uuid.uuid4().hex[:10]
    for steps in range(1, 30):  # noqa: B007
        messages += [
            {"role": "user", "content": "Please continue with the task."},
            {"role": "assistant", "content": "I will now look into the matter and report back."},
        ]
        if (decision := guard.observe(messages, loop_id=loop_id)).should_stop:
            break
    assert decision.should_stop
    assert decision.totals.steps == steps


def test_usage_is_priced_and_the_journal_has_the_steps(tmp_path, loop_id):
    policy = Policy(budget=Budget(max_cost_usd=2.5), prices={"small": Price(input=1, output=0)})
    guard, messages = Guard(policy, journal=tmp_path / "journal.jsonl"), [USER]
    for number in range(3):
        messages += healthy(chat, number)
        decision = guard.observe(
            messages, loop_id=loop_id, usage={"prompt_tokens": 10**6, "completion_tokens": 1}, model="small"
        )
    guard.close()
    assert (decision.reason, decision.should_stop, decision.totals.cost_usd) == ("max_cost_usd", True, 3)
    journal = (tmp_path / "journal.jsonl").read_text()
    assert "max_cost_usd" in journal
    assert "tides" not in journal


@pytest.mark.parametrize("messages", ["hello", None, {"messages": []}, ["hello"]])
def test_what_is_no_list_of_messages_is_refused(messages):
    with pytest.raises(TypeError, match="message"):
        Guard().observe(messages)


@pytest.mark.parametrize(
    ("options", "title"),
    [({}, "conversation"), ({"model": "gpt-5"}, "gpt-5"), ({"model": "gpt-5", "loop_id": "chat-7"}, "chat-7")],
)
def test_a_loop_is_never_listed_under_a_made_up_id(tmp_path, options, title):
    guard = Guard(journal=(journal := tmp_path / "loops.jsonl"))
    guard.observe([USER, *chat("call_1", {"query": "tides"}, "Nothing.")], **options)
    guard.flush()
    assert [each["orchestratorId"] for each in objects(journal, "status", "--all")] == [title]
