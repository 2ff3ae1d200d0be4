"""The words and policy lines that the dashboard and the manual share."""

import json
import shlex
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from otel_loopguard import Budget, Policy, Reason, load_policy, loop
from otel_loopguard._commands.app import app
from otel_loopguard._commands.hook.policy import hook_policy
from otel_loopguard._commands.tune.policy_text import write_policy
from otel_loopguard._core.explanations import EXPLANATIONS, PATTERNS, evidence_in_words, settings_for, steps_in
from tests.dashboard import why_page
from tests.journal.lines import metrics, run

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


def _talk(rig, index):
    rig.chat(f"Part {index}.")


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
    ("tool_repeat", None, lambda rig, _: rig.step('find, "order"')),
    ("tool_repeat", None, _cycle),
    ("dead_end", None, _reworded),
    ("semantic_oscillation", None, lambda rig, _: rig.step(thought="I should think about the refund policy again.")),
    ("token_velocity", None, lambda rig, index: rig.step("read", {"page": index}, f"p{index}", tokens=500 * 2**index)),
    ("stagnation", None, lambda rig, _: rig.timed("round", {"loopguard.progress": False})),
    ("stalled", None, _scored([9, 5])),
    ("oscillating", None, _scored([20, 4, *[16, 5] * 20])),
    ("diverging", None, _scored([2**power for power in range(40)])),
    ("max_iterations", "max_iterations = 3", _scored(range(99, 1, -1))),
    ("max_steps", "max_steps = 2", lambda rig, index: rig.chat(f"Part {index}.")),
    ("max_tokens", "max_tokens = 150", lambda rig, index: rig.chat(f"Part {index}.")),
    ("max_cost_usd", "max_cost_usd = 0.5", lambda rig, index: rig.chat(f"Part {index}.", **COST)),
]


def run_until_stopped(rig, work):
    with rig.named(NAME):
        for index in range(300):
            work(rig, index)
            if rig.guard.should_stop():
                break
        decision = rig.guard.decision()
    rig.guard.force_flush()
    return index, decision


def followed(journal, policy=None):
    """Do as the journal's advice says: run its command, or its Python on `policy`."""
    change = metrics(journal, NAME)["verdicts"][-1]["change"]
    if policy is not None:
        exec(change["text"], names := {"policy": policy})
        return names["policy"]
    result = CliRunner().invoke(app, shlex.split(change["text"])[1:])
    assert result.exit_code == 0, result.output
    return shlex.split(change["text"])[2]


@pytest.fixture
def journal(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "loops.jsonl"


@pytest.mark.parametrize("form", ["file", "code"])
@pytest.mark.parametrize(("reason", "budget", "work"), RUNS)
def test_the_advice_gives_the_loop_more_room(make_rig, journal, form, reason, budget, work):
    (path := journal.with_name("my policy.toml")).write_text(f"# Mine.\n[budget]\n{budget or ''}\n")
    policy = replace(load_policy(path)) if form == "code" else None
    stopped_at, decision = run_until_stopped(make_rig(policy or path, journal=journal), work)
    assert decision.reason == reason
    assert decision.evidence.get("pattern") in (None, *PATTERNS)
    assert run_until_stopped(make_rig(followed(journal, policy)), work)[0] >= 1.5 * stopped_at
    assert path.read_text().startswith("# Mine.")


@pytest.mark.parametrize("form", ["file", "code"])
@pytest.mark.parametrize(
    ("settings", "work"),
    [
        ("[{own}.budget]\nmax_steps = 3", _talk),
        ("[budget]\nmax_steps = 3\n[{own}]\nmax_refusals = 9", _talk),
        ("[tools.search]\nstop_after = 3\n[{own}.tools.search]\nstop_after = 4", lambda rig, _: rig.step("search")),
        ("[tools.refund]\nmax_identical_calls = 1\n[{own}]\nmax_refusals = 3", _refund),
    ],
)
def test_the_advice_changes_the_setting_that_holds(make_rig, journal, form, settings, work):
    (path := journal.with_name("policy.toml")).write_text(settings.format(own=f"loops.{json.dumps(NAME)}"))
    policy = replace(load_policy(path)) if form == "code" else None
    stopped_at, _ = run_until_stopped(make_rig(policy or path, journal=journal), work)
    assert run_until_stopped(make_rig(followed(journal, policy)), work)[0] >= 1.5 * stopped_at


def test_the_advice_for_no_policy_makes_a_file(make_rig, journal):
    def work(rig, _):
        rig.step("search")

    stopped_at, _ = run_until_stopped(make_rig(journal=journal), work)
    assert "loopguard set policy.toml tools.search.stop_after=10" in run(journal, "metrics", NAME).stdout
    assert run_until_stopped(make_rig(followed(journal)), work)[0] > stopped_at


def test_the_advice_for_a_loops_own_policy(make_rig, journal):
    rig = make_rig(Policy(budget=Budget(max_iterations=99)), journal=journal)

    def attempts(policy):
        with loop(NAME, policy=policy, tracer_provider=rig.provider) as job:
            count = sum(1 for _ in job)
        rig.guard.force_flush()
        return count

    assert attempts(policy := Policy(budget=Budget(max_iterations=3))) == 3
    assert "`loop()`" in metrics(journal, NAME)["verdicts"][-1]["change"]["how"]
    shown = CliRunner().invoke(app, ["metrics", NAME, "--journal", str(journal)]).stdout
    assert "\n\nWas this wrong? Put this before" in shown
    assert attempts(followed(journal, policy)) == 6


@pytest.mark.parametrize(("setting", "cause"), [("budget.max_step=3", "max_steps"), ("mode=observe", "must be TOML")])
def test_a_wrong_setting_leaves_the_file_as_it_was(tmp_path, setting, cause):
    (path := tmp_path / "policy.toml").write_text("max_refusals = 3\n")
    result = CliRunner().invoke(app, ["set", str(path), setting])
    assert (result.exit_code, cause in " ".join(result.stderr.split())) == (2, True), result.stderr
    assert (path.read_text(), list(tmp_path.iterdir())) == ("max_refusals = 3\n", [path])


def test_a_private_policy_is_never_readable_by_others_while_it_is_rewritten(tmp_path):
    (path := tmp_path / "policy.toml").touch(0o600)
    modes = []
    write_policy(path, "max_refusals = 3\n", lambda draft: modes.append(draft.stat().st_mode))
    assert (modes, path.read_text()) == ([path.stat().st_mode], "max_refusals = 3\n")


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
    assert settings_for("max_tokens", evidence) == settings_for("tool_repeat", evidence) == {}


def test_the_advice_for_a_coding_agent_changes_the_file_that_its_hook_reads(make_rig, journal, monkeypatch, tmp_path):
    for name in ("HOME", "XDG_CONFIG_HOME", "XDG_STATE_HOME"):
        monkeypatch.setenv(name, str(tmp_path / name))

    def work(rig, _):
        rig.step("search")

    stopped_at, _ = run_until_stopped(make_rig(hook_policy(tmp_path), journal=journal), work)
    assert followed(journal).startswith(str(tmp_path))
    assert run_until_stopped(make_rig(hook_policy(tmp_path)), work)[0] > stopped_at
