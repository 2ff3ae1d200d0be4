import json

import pytest

PLAIN = [{"usage": {"input_tokens": 50, "output_tokens": 10}, "cost_usd": 0.25}] * 2
CLAUDE_USAGE = {
    "input_tokens": 5,
    "cache_creation_input_tokens": 15,
    "cache_read_input_tokens": 80,
    "output_tokens": 20,
}
CLAUDE = [
    {"type": "assistant", "message": {"content": "The file says GOAL-REACHED", "usage": CLAUDE_USAGE}},
    {"type": "result", "result": "Fixed it\nNEEDS-HUMAN", "total_cost_usd": 0.5, "usage": CLAUDE_USAGE},
]
CODEX = [
    {"type": "item.completed", "item": {"type": "agent_message", "text": "Fixed it\nNEEDS-HUMAN"}},
    {"type": "turn.completed", "usage": {"input_tokens": 100, "cached_input_tokens": 80, "output_tokens": 20}},
]
REPORTS = {"reports_usage": True}


def printing(project, events):
    return f"cat {project.write('events', ''.join(json.dumps(each) + chr(10) for each in events))}"


@pytest.mark.parametrize("events", [PLAIN, CLAUDE, CODEX, [CLAUDE]])
def test_the_token_limit(project, events):
    project.loop(printing(project, events), iterations=None, agent=REPORTS, budget={"max_tokens": 300})
    outcome = project.run()
    assert (outcome["reason"], outcome["iterations"], outcome["tokens"]) == ("budget-exceeded", 3, 360)
    assert "warning" not in project.stderr


@pytest.mark.parametrize("events", [PLAIN, CLAUDE, [{"cost_usd": 0.5}]])
def test_the_cost_limit(project, events):
    project.loop(printing(project, events), iterations=None, agent=REPORTS, budget={"max_cost_usd": 1})
    outcome = project.run()
    assert (outcome["reason"], outcome["iterations"], outcome["cost_usd"]) == ("budget-exceeded", 2, 1)


def test_the_policys_prices_give_a_cost(project, monkeypatch):
    monkeypatch.setenv("LOOPGUARD_POLICY", str(project.write("policy.toml", "prices.big = {input = 1, output = 0}")))
    act = printing(project, [{"model": "big", "usage": {"prompt_tokens": 500_000, "completion_tokens": 1}}])
    project.loop(act, agent=REPORTS, budget={"max_cost_usd": 1})
    assert project.ending() == ("budget-exceeded", 2)


@pytest.mark.parametrize("events", [CLAUDE, CODEX])
def test_the_agents_words_are_found_in_its_json(project, events):
    project.loop(printing(project, events), handback={"on": ["needs-human"]})
    assert project.ending() == ("needs-human", 1)
    assert project.rows()[0][1] == "Fixed it"


def test_limits_that_are_not_enforced_are_named_at_the_start(project):
    project.loop(printing(project, PLAIN), budget={"max_tokens": 1, "max_cost_usd": 0.01})
    assert project.ending() == ("max-iterations", 3)
    assert project.stderr.startswith("warning: budget.max_tokens and budget.max_cost_usd are not enforced")


def test_tokens_without_a_price_still_reach_a_cost_limit(project):
    project.loop(printing(project, CODEX), iterations=None, agent=REPORTS, budget={"max_cost_usd": 0.005})
    assert project.ending() == ("budget-exceeded", 2)


@pytest.mark.parametrize("events", [[], [{"cost_usd": 0}], [{"cost_usd": float("nan")}], [{"cost_usd": -1}]])
def test_a_loop_whose_only_limit_is_blind_hands_back(project, events):
    project.loop(printing(project, events), iterations=None, agent=REPORTS, budget={"max_cost_usd": 1})
    assert project.ending() == ("usage-unknown", 1)
    assert "no usage that counts towards budget.max_cost_usd" in project.stderr


def test_a_tools_output_is_not_usage(project):
    events = [{"type": "tool_result", "input": 7, "output": "4200"}, {"input_tokens": 5, "output_tokens": 1}]
    project.loop(printing(project, events), iterations=1, agent=REPORTS)
    assert project.run()["tokens"] == 6


@pytest.mark.parametrize(
    ("last", "cost"), [({"model": "small"}, 10.1), ({"model": "small", "cost_usd": 0.5}, 10.5), ({}, 20)]
)
def test_each_line_has_its_own_models_price(project, monkeypatch, last, cost):
    prices = "prices.big = {input = 10, output = 0}\nprices.small = {input = 0.1, output = 0}"
    monkeypatch.setenv("LOOPGUARD_POLICY", str(project.write("policy.toml", prices)))
    usage = {"usage": {"input_tokens": 1_000_000}}
    project.loop(printing(project, [{"model": "big", **usage}, usage | last]), iterations=1, agent=REPORTS)
    assert project.run()["cost_usd"] == pytest.approx(cost)


def test_a_line_with_a_cost_does_not_make_an_unpriced_one_free(project):
    events = [{"cost_usd": 0.01}, {"model": "unheard-of", "usage": {"input_tokens": 1_000_000}}]
    project.loop(printing(project, events), agent=REPORTS, budget={"max_cost_usd": 1})
    assert project.ending() == ("budget-exceeded", 1)


@pytest.mark.parametrize("events", [[{"cost_usd": 5}], []], ids=["over the limit", "no usage"])
def test_passing_checks_are_the_goal_whatever_the_iteration_used(project, events):
    project.loop(printing(project, events), "true", iterations=None, agent=REPORTS, budget={"max_cost_usd": 1})
    assert project.ending() == ("goal-reached", 1)


def test_a_run_that_ends_in_an_error_still_gives_its_usage(project):
    project.loop(printing(project, PLAIN), agent=REPORTS, check={"command": "./gone.sh"})
    outcome = project.run()
    assert (outcome["reason"], outcome["tokens"], outcome["cost_usd"]) == ("error", 120, 0.5)


def test_a_subagents_running_total_is_not_added_up(project):
    progress = {"type": "system", "subtype": "task_progress", "usage": {"total_tokens": 9000, "tool_uses": 2}}
    events = [{"type": "system", "subtype": "init", "model": "claude-sonnet-4-5"}, progress, progress, *CLAUDE]
    project.loop(printing(project, events), iterations=1, agent=REPORTS)
    outcome = project.run()
    assert (outcome["tokens"], outcome["cost_usd"]) == (120, 0.5)
