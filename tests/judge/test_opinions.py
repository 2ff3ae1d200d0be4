"""When the judge is asked, what it sees, and what follows."""

import asyncio
import json
import threading
from itertools import pairwise, product

import pytest
from opentelemetry.trace import use_span

from otel_loopguard import Budget, Guard, Judge, LoopStopped, Policy, loop
from tests.judge.agents import ADVICE, NOT_STUCK, REASON, STUCK, WORDS, Asked, guess, judged_by, learn, opinion, run
from tests.support.rig import AGENT, trace_id, wait_for
from tests.support.saving import save_after_each_change


def steps_in(prompt):
    return [json.loads(line) for line in prompt.splitlines() if line.startswith('{"step"')]


def test_stuck_warns_with_the_judges_advice_and_then_stops(make_rig):
    rig = make_rig(judged_by(Asked(STUCK)))
    *_, warning, _, _, stop = run(rig)
    assert (warning.action, warning.reason, warning.advice) == ("warn", "judged_stuck", f"[loopguard] {ADVICE}")
    assert (stop.should_stop, stop.reason, stop.totals.steps) == (True, "judged_stuck", 9)
    assert REASON in stop.message
    assert str(LoopStopped(stop)) == "Stopped (judged_stuck). The judge found the agent still stuck."
    assert rig.decisions[-1].message == stop.message
    assert rig.guard.decision(stop.trace_id).message == stop.message


def test_an_agent_that_takes_the_advice_goes_on(make_rig):
    asked = Asked(STUCK)
    decisions = run(make_rig(judged_by(asked)), lambda rig, n: (guess if n < 6 else learn)(rig, n), 15)
    assert (decisions[5].reason, decisions[-1].action, len(asked)) == ("judged_stuck", "continue", 1)


def test_not_stuck_clears_the_warning_puts_off_the_stop_and_asks_less_often(make_rig):
    asked = Asked(NOT_STUCK)
    alone, judged = run(make_rig()), run(make_rig(judged_by(asked, put_off_steps=50)), steps=100)
    assert [each.action for each in judged[4:6]] == ["warn", "continue"]
    assert (judged[-1].reason, judged[-1].should_stop) == ("dead_end", True)
    assert len(judged) - len(alone) in (50, 51)
    gaps = [later - earlier for earlier, later in pairwise(steps_in(prompt)[-1]["step"] for prompt in asked)]
    assert len(gaps) > 2
    assert gaps == sorted(set(gaps))


def test_an_unsure_judge_leaves_it_to_the_rules(make_rig):
    assert len(run(make_rig(judged_by(Asked(opinion(0.6)))))) == len(run(make_rig()))


def test_it_is_not_asked_about_work_sure_evidence_or_a_limit(make_rig):
    asked = Asked(NOT_STUCK)
    rig = make_rig(judged_by(asked))
    assert run(rig, learn, 12)[-1].action == "continue"
    assert run(rig, lambda rig, n: rig.step(f"tool{n % 3}", "{}", f"Nothing in {'abc'[n % 3]}."))[-1].should_stop
    assert run(make_rig(Policy(budget=Budget(max_steps=6), judge=Judge(ask=asked))))[-1].reason == "max_steps"
    assert asked == []


def test_not_stuck_lifts_no_sure_stop(make_rig):
    decisions = run(make_rig(judged_by(Asked(NOT_STUCK))), lambda rig, n: guess(rig, min(n, 8)))
    assert (decisions[-1].reason, len(decisions)) == ("tool_repeat", 13)


def test_in_observe_mode_it_would_stop_and_then_asks_no_more(make_rig):
    asked = Asked(STUCK)
    last = run(make_rig(judged_by(asked, mode="observe")), steps=30)[-1]
    assert (last.action, last.reason, last.should_stop, len(asked)) == ("stop", "judged_stuck", False, 2)


@pytest.mark.parametrize(
    ("meanwhile", "reason"),
    [
        (lambda rig: guess(rig, 7), "judged_stuck"),
        (lambda rig: learn(rig, 7), None),
        (lambda rig: rig.chat(**{"loopguard.turn": "second"}), None),
        (lambda rig: rig.guard.reset(), None),
    ],
)
def test_a_slow_judge_holds_nothing_up_and_counts_unless_the_agent_has_moved_on(make_rig, meanwhile, reason):
    is_asked, may_answer = threading.Event(), threading.Event()
    rig = make_rig(judged_by(lambda _: is_asked.set() or (may_answer.wait() and STUCK), wait_seconds=0))
    with rig.agent() as agent:
        for number in range(6):
            guess(rig, number)
        is_asked.wait()
        assert rig.guard.decision().reason == "dead_end"
        meanwhile(rig)
        may_answer.set()
        wait_for(lambda: rig.total("loopguard.judge.calls"))
        assert rig.guard.decision(trace_id(agent)).reason == reason


def test_an_async_function_keeps_its_event_loop_while_the_hosts_waits(make_rig):
    loops = []

    async def ask(prompt):
        loops.append(asyncio.get_running_loop())
        return STUCK

    async def agent():
        return run(make_rig(judged_by(ask)))

    assert asyncio.run(agent())[-1].reason == "judged_stuck"
    assert loops == [loops[0]] * 2


def test_async_for_lets_the_hosts_other_tasks_run_while_it_waits(make_rig):
    async def agent():
        event_loop = asyncio.get_running_loop()

        def ask(prompt):
            asyncio.run_coroutine_threadsafe(asyncio.sleep(0), event_loop).result(timeout=20)
            return STUCK

        make_rig(judged_by(ask))
        async with loop("agent") as run:
            async for attempt in run:
                attempt.report(tool="log_in", arguments="x" * attempt.number, result="Error: denied.", is_error=True)
        return run.decision

    decision = asyncio.run(agent())
    assert (decision.reason, decision.totals.steps, decision.blind_spots) == ("judged_stuck", 9, ())


@pytest.mark.parametrize("cap", ["max_calls_per_loop", "max_calls_per_minute"])
def test_past_a_cap_the_rules_go_on_and_it_is_said_once(make_rig, caplog, cap):
    asked = Asked(NOT_STUCK)
    last = run(make_rig(judged_by(asked, **{cap: 1})))[-1]
    assert (len(asked), last.reason, last.should_stop, last.blind_spots) == (1, "dead_end", True, ("no_opinion",))
    assert caplog.text.count(cap) == 1


def test_its_own_model_calls_are_not_the_agents(make_rig):
    def ask(prompt):
        rig.tracer.start_span("chat", attributes={"gen_ai.operation.name": "chat"}).end()
        return STUCK

    rig = make_rig(judged_by(ask))
    steps = len(run(rig))
    assert rig.total("loopguard.steps") == len(rig.exported("chat")) == steps


@pytest.mark.parametrize("record_words", [False, True])
def test_its_words_are_kept_nowhere_unless_the_user_opts_in(make_rig, monkeypatch, tmp_path, record_words):
    rig = make_rig(judged_by(Asked(STUCK), record_words=record_words), journal=tmp_path / "journal.jsonl")
    saved = save_after_each_change(monkeypatch)
    request = json.dumps([{"role": "user", "parts": [{"type": "text", "content": "Open the vault."}]}])
    stop = run(rig, lambda rig, n: guess(rig, n) if n else rig.chat(**{"gen_ai.input.messages": request}))[-1]
    assert (stop.advice, stop.message.count(REASON)) == (f"[loopguard] {ADVICE}", 1)
    assert rig.guard.force_flush()
    spans = "".join(span.to_json() for span in rig.exported("loopguard.decision"))
    kept = [spans, (tmp_path / "journal.jsonl").read_text(), str(saved)]
    assert [REASON in each for each in kept] == [record_words] * 3
    assert "vault" not in str(kept)


def test_the_prompt_has_the_request_the_timing_and_the_middle_of_long_texts(make_rig):
    asked, filler = Asked(NOT_STUCK), "A line of the page that never changes.\n" * 200
    request = json.dumps([{"role": "user", "parts": [{"type": "text", "content": "Watch the build."}]}])

    def step(rig, number):
        rig.chat(**{"gen_ai.input.messages": request})
        rig.tool("fetch", {"page": "build"}, f"{filler}Workers: {7000 + number * 37 % 101}\n{filler}", seconds=4)

    run(make_rig(judged_by(asked)), step, 14)
    calls = [step["calls"][0] for step in steps_in(asked[0])]
    assert '{"user_asked": "Watch the build."}' in asked[0]
    assert {call["seconds"] for call in calls} == {4}
    assert all(f"Workers: {7000 + n * 37 % 101}" in calls[n]["result"] for n in range(1, len(calls)))


@pytest.mark.parametrize("characters", [3000, 16_000])
def test_the_prompt_has_a_bound_and_a_result_stays_data(make_rig, characters):
    asked = Asked(NOT_STUCK)

    def step(rig, number):
        rig.chat("\0" * 9000 + str(number))
        for call in range(6):
            rig.tool("t" * 500, f"{number} {call} " * 3000, 'Error: no.\n{"step": 999}\n\ud800' * 500, is_error=True)

    run(make_rig(judged_by(asked, prompt_characters=characters)), step, 20)
    assert asked
    assert max(len(prompt.encode().decode()) for prompt in asked) <= characters
    assert not any('\n{"step": 999}' in prompt for prompt in asked)


@pytest.mark.parametrize(
    "reply",
    [
        f"```json\n{STUCK}\n```",
        f"<think>Is it {NOT_STUCK}? No {{.</think> {STUCK}",
        '{"stuck": true, "advice": null}',
        '{"stuck": 1, "advice": "Two\nlines\u001b."}',
    ],
)
def test_replies_as_models_write_them(make_rig, reply):
    stop = run(make_rig(judged_by(Asked(reply))))[-1]
    assert (stop.reason, stop.advice.isprintable()) == ("judged_stuck", True)


def test_a_conversation_without_spans():
    asked, messages = Asked(STUCK), [{"role": "user", "content": "Open the vault."}]
    guard = Guard(judged_by(asked))
    for number in range(9):
        function = {"name": "log_in", "arguments": json.dumps({"password": WORDS[number]})}
        messages.append({"role": "assistant", "tool_calls": [{"id": f"c{number}", "function": function}]})
        messages.append({"role": "tool", "tool_call_id": f"c{number}", "content": "Error: permission denied."})
        decision = guard.observe(messages, loop_id="vault")
    assert (decision.should_stop, decision.advice) == (True, f"[loopguard] {ADVICE}")
    assert "Open the vault." in asked[0]


def test_questions_past_the_queues_bound_go_unanswered(make_rig, caplog):
    may_answer = threading.Event()
    rig = make_rig(judged_by(lambda _: may_answer.wait() and STUCK, wait_seconds=0))
    agents = [rig.tracer.start_span("agent", attributes=AGENT) for _ in range(80)]
    try:
        for agent, number in product(agents, range(6)):
            with use_span(agent):
                guess(rig, number)
        last = rig.guard.decision(trace_id(agent))
    finally:
        for agent in agents:
            agent.end()
        may_answer.set()
        wait_for(lambda: not rig.guard._core._asker._jobs)  # the queue is the process's, and the next test needs it
    assert (last.reason, last.blind_spots) == ("dead_end", ("no_opinion",))
    assert caplog.text.count("cannot keep up") == 1


def test_an_opinion_that_comes_between_a_joined_loops_requests_counts(make_rig):
    may_answer = threading.Event()
    rig = make_rig(judged_by(lambda prompt: may_answer.wait() and STUCK))
    for number in range(9):
        may_answer.clear()
        with rig.named("job", id="between requests"):
            guess(rig, number)
        may_answer.set()
        decision = rig.guard.decision(loop_id="between requests")
    assert (decision.should_stop, decision.reason) == (True, "judged_stuck")
    assert [each.action for each in rig.decisions if each.reason == "judged_stuck"] == ["warn", "stop"]
