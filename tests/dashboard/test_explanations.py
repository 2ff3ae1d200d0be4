"""The words and policy lines that the dashboard and the manual share."""

import pytest

from otel_loopguard import Budget, Policy, Reason, load_policy
from otel_loopguard._core.explanations import EXPLANATIONS, PATTERNS, evidence_in_words, policy_lines, steps_in
from tests.dashboard import why_page

NAME = 'desk "A".eu\n\x7f]'
COST = {"gen_ai.usage.cost": 0.3}


def _scored(errors):
    return lambda rig, index: rig.iteration(errors[min(index, len(errors) - 1)])


def _cycle(rig, index):
    rig.step(("open", "close.all")[index % 2], result=("It is open now.", "It is shut again.")[index % 2])


def _reworded(rig, index):
    rig.step("search", {"query": f"refund policy for late orders {'please ' * index}"}, "No results found.")


def _failing_check(rig, index):
    rig.step("edit_file", {"line": index, "text": f"limit = {index}"}, f"Changed line {index} of settings.py.")
    failure = "AssertionError: the total of the basket should have been 70, but checkout.py made it 63"
    rig.step("run_tests", result=failure, is_error=True)


def _refund(rig, index):
    rig.chat(f"Try {index}.")
    if rig.guard.check_call("refund", {"order": 7}).allowed:
        rig.tool("refund", {"order": 7}, "Refunded.")


def _hand_over(rig, index):
    with rig.agent(("billing", "shipping")[index % 2]):
        rig.chat("This question is for the other team, so I am passing it to them.")


RUNS = [
    ("agent_loop", None, _hand_over),
    ("dead_end", None, _failing_check),
    ("dead_end", None, lambda rig, _: rig.step("job_status", result="Still in the queue.", seconds=30)),
    ("semantic_oscillation", None, lambda rig, index: rig.chat(f"Part {index}. " + "And then we go round. " * 200)),
    ("tool_repeat", None, lambda rig, _: rig.step("find order")),
    ("tool_repeat", None, _cycle),
    ("dead_end", None, _reworded),
    ("semantic_oscillation", None, lambda rig, _: rig.step(thought="I should think about the refund policy again.")),
    ("token_velocity", None, lambda rig, index: rig.step("read", {"page": index}, f"p{index}", tokens=500 * 2**index)),
    ("stagnation", None, lambda rig, _: rig.timed("round", {"loopguard.progress": False})),
    ("stalled", None, _scored([9, 5])),
    ("oscillating", None, _scored([20, 4, *[16, 5] * 20])),
    ("diverging", None, _scored([2**power for power in range(40)])),
    ("max_iterations", Budget(max_iterations=3), _scored(range(99, 1, -1))),
    ("max_steps", Budget(max_steps=2), lambda rig, index: rig.chat(f"Part {index}.")),
    ("max_tokens", Budget(max_tokens=150), lambda rig, index: rig.chat(f"Part {index}.")),
    ("max_cost_usd", Budget(max_cost_usd=0.5), lambda rig, index: rig.chat(f"Part {index}.", **COST)),
]


def run_until_stopped(rig, work):
    with rig.named(NAME):
        for index in range(300):
            work(rig, index)
            if rig.guard.should_stop():
                break
        return index, rig.guard.decision()


@pytest.mark.parametrize(("reason", "budget", "work"), RUNS)
def test_the_policy_lines_give_the_loop_more_room(make_rig, tmp_path, reason, budget, work):
    stopped_at, decision = run_until_stopped(make_rig(Policy(budget=budget or Budget())), work)
    assert decision.reason == reason
    assert decision.evidence.get("pattern") in (None, *PATTERNS)
    (tmp_path / "policy.toml").write_text(policy_lines(reason, decision.evidence, NAME), encoding="utf-8")
    policy = load_policy(tmp_path / "policy.toml")
    assert list(policy.loops) == ([] if policy.tools else [NAME])
    assert run_until_stopped(make_rig(policy), work)[0] >= 1.5 * stopped_at


def test_the_policy_lines_allow_more_refusals(make_rig, tmp_path):
    once = "[tools.refund]\nmax_identical_calls = 1\n"
    (path := tmp_path / "policy.toml").write_text(once)
    stopped_at, decision = run_until_stopped(make_rig(path), _refund)
    assert decision.reason == "refused_calls"
    path.write_text(once + policy_lines(decision.reason, decision.evidence, NAME), encoding="utf-8")
    assert run_until_stopped(make_rig(path), _refund)[0] > stopped_at


def test_the_lines_for_a_tool_do_not_hide_its_other_settings_behind_a_table_of_the_loop():
    assert policy_lines("tool_repeat", {"tools": "refund"}, NAME) == "[tools.refund]\nstop_after = 10"


def test_the_manual_says_what_the_dashboard_says():
    assert why_page.PAGE.read_text(encoding="utf-8") == why_page.up_to_date_text(), why_page.__doc__


def test_every_reason_is_explained():
    assert [reason for reason in Reason if reason not in EXPLANATIONS] == []


def test_unknown_keys_are_spelled_out():
    evidence = {"apology_count": 3, "lastWord": "sorry", "is_rude": False, "spent_usd": 0.5, "": "x"}
    assert evidence_in_words("mine", evidence) == [
        ("Apology count", 3),
        ("Last word", "sorry"),
        ("Is rude", "no"),
        ("Spent in US dollars", 0.5),
        ("", "x"),
    ]


@pytest.mark.parametrize(
    ("steps", "runs"),
    [("3,5,7-9", [(3, 3), (5, 5), (7, 9)]), ("4", [(4, 4)]), (4, []), ("", []), ("many", []), ("1-", []), ("²", [])],
)
def test_the_steps_of_the_evidence(steps, runs):
    assert steps_in({"step_numbers": steps}) == runs


@pytest.mark.parametrize("evidence", [{}, {"used": "lots", "tools": ""}, {"used": 1e300}, {"used": -1}])
def test_no_lines_are_offered_on_evidence_that_is_of_no_use(evidence):
    assert policy_lines("max_tokens", evidence) == policy_lines("tool_repeat", evidence) == ""
