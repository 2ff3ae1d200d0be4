"""Loops that no single agent's span shows: those of several agents, and turns that are cut into pieces."""

import json

import pytest

from otel_loopguard import decision, should_stop
from otel_loopguard._core.loops.tree import LoopTree


def said(*texts, role="user"):
    return {
        "gen_ai.input.messages": json.dumps(
            [{"role": role, "parts": [{"type": "text", "content": each}]} for each in texts]
        )
    }


def stuck_child(rig, job, query):
    with rig.agent("researcher"):
        rig.chat(**said(job))
        rig.tool("search", {"q": query}, "nothing")
        while not should_stop():
            rig.step("search", {"q": query}, "nothing")


def runs_until_stopped(work, most=12):
    for number in range(1, most + 1):
        work(number)
        if should_stop():
            return number
    return None


@pytest.mark.parametrize(
    ("job", "query", "runs"),
    [
        (lambda n: "Find the price.", lambda n: "price", 4),
        (lambda n: "Find the price.", lambda n: f"price {'x' * n}", 4),
        (lambda n: f"Try {n}: please find the price.", lambda n: "price", 4),
        (lambda n: f"Find the price of item {n}.", lambda n: f"item {n}", None),
    ],
    ids=["the same", "the same job", "the same calls", "other jobs"],
)
def test_a_supervisor_that_sends_a_stopped_child_the_same_job(rig, job, query, runs):
    def delegate(number):
        rig.chat(f"Asking about part {number}.")
        stuck_child(rig, job(number), query(number))

    with rig.named("supervisor"):
        assert runs_until_stopped(delegate) == runs
    own = [(each.action, each.reason) for each in rig.decisions if each.loop_name == "supervisor"]
    assert own == ([("warn", "agent_loop"), ("stop", "agent_loop")] if runs else [])


def test_two_agents_that_hand_over_to_each_other(rig):
    def turn(number):
        name, other = ("triage", "billing") if number % 2 else ("billing", "triage")
        with rig.agent(name):
            rig.step(f"transfer_to_{other}", result=f"Now with {other}.", thought=f"This is for {other}.")

    with rig.span():
        assert runs_until_stopped(turn) <= 8
        assert (decision().reason, decision().evidence["agent"]) in [
            ("agent_loop", "billing"),
            ("agent_loop", "triage"),
        ]
    assert [each.action for each in rig.decisions] == ["warn", "stop"]


def test_two_agents_that_only_thank_each_other(rig):
    def turn(number):
        with rig.agent("writer" if number % 2 else "critic"):
            rig.chat("Thank you, the draft is ready for review." if number % 2 else "Thank you, I await the draft.")

    with rig.span():
        assert runs_until_stopped(turn) is not None


def test_agents_that_take_turns_at_new_work_are_left_alone(rig):
    topics = ["tides", "bees", "glass", "maps", "salt", "moss", "kites", "tea", "owls", "ice", "silk", "rust"]

    def turn(number):
        with rig.agent("planner"):
            rig.chat(**said(f"Write on {topics[number - 1]}."))
            rig.tool("transfer_to_writer", {}, "Now with writer.")
        with rig.agent("writer"):
            rig.step("save", {"title": topics[number - 1]}, "saved")

    with rig.span():
        assert runs_until_stopped(turn) is None


def test_one_agent_that_is_run_many_times_is_left_alone(rig):
    def turn(_):
        with rig.agent():
            rig.step("clock")

    with rig.span():
        assert runs_until_stopped(turn) is None


@pytest.mark.parametrize(
    ("message", "seconds", "is_stopped"),
    [
        (lambda n: "Reply with exactly one tool call.", 0, True),
        (lambda n: f"Reply with exactly one tool call ({n}/50).", 0, True),
        (lambda n: "Is my parcel there by now?", 60, False),
        (lambda n: "yes", 0, False),
        (lambda n: f"And what about parcel {n}?", 0, False),
    ],
    ids=["a nudge", "a counted nudge", "a person who waits", "a person who agrees", "new questions"],
)
def test_a_harness_nudge_is_no_new_turn(rig, message, seconds, is_stopped):
    def turn(number):
        rig.clock += seconds * 10**9
        rig.chat("I have looked into it and there is no news.", **said(*map(message, range(number + 1))))

    with rig.agent():
        assert (runs_until_stopped(turn, 16) is not None) == is_stopped


@pytest.mark.parametrize("key", ["gen_ai.conversation.id", "session.id"])
def test_the_traces_between_approvals_are_one_history_but_not_one_budget(rig, key):
    for _ in range(12):
        with rig.span(attributes={key: f"approvals-{key}"}), rig.agent():
            rig.tool("deploy", {}, "permission denied", is_error=True)
            rig.chat("", **{"gen_ai.response.finish_reasons": ["tool_calls"]})
            verdict = decision()
        if verdict.should_stop:
            break
    assert (verdict.should_stop, verdict.totals.tool_calls, verdict.conversation_id) == (True, 1, f"approvals-{key}")


def test_a_history_counts_once_when_a_shared_store_has_to_apply_a_traces_facts_again(rig, monkeypatch):
    apply, batches = LoopTree.apply, []
    monkeypatch.setattr(LoopTree, "apply", lambda tree, facts: batches.append(facts) or apply(tree, facts))
    for calls in (1, 2):
        batches.clear()
        with rig.span(attributes={"session.id": "applied-again"}), rig.agent():
            for _ in range(calls):
                rig.tool("deploy", {}, "pending")
                rig.chat("", **{"gen_ai.response.finish_reasons": ["tool_calls"]})
            verdict = decision()
    for _ in range(4):
        tree = LoopTree.for_facts(int(verdict.trace_id, 16), batches[0])
        for facts in batches:
            apply(tree, facts)
        assert tree.loops[verdict.loop_id].decision().evidence == verdict.evidence


def test_a_users_new_message_in_a_conversation_starts_afresh(rig):
    for _ in range(12):
        with rig.span(attributes={"session.id": "new-messages"}), rig.agent():
            rig.chat(**said("Where is it?"))
            rig.tool("track", {}, "in transit")
    assert not rig.decisions


def test_a_compaction_is_no_new_turn(rig):
    def turn(_):
        rig.step("pwd", result="/app", tokens=900)
        rig.chat("Summary: I am finding my way around.", tokens=1000)
        rig.step("ls", result="a.py b.py", tokens=100)

    with rig.agent():
        assert runs_until_stopped(turn) is not None


def test_a_conversation_that_goes_on_after_a_stop_starts_afresh(rig):
    for steps in (5, 2):
        with rig.span(attributes={"session.id": "goes-on"}), rig.agent():
            for _ in range(steps):
                rig.tool("search", {}, "nothing")
            assert should_stop() == (steps == 5)
