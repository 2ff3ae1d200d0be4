"""Settings from code, TOML and the environment."""

import copy
import dataclasses
import pickle

import pytest

from otel_loopguard import Budget, Convergence, LoopGuardProcessor, Policy, PolicyError, Price, ToolPolicy, load_policy
from otel_loopguard.detectors import DeadEnd, SemanticOscillation, ToolRepeat

FULL = """
version = 1
mode = "observe"
[budget]
max_iterations = 20
max_steps = false
[convergence]
patience = 3
[detectors.tool_repeat]
stop_after = 9
[detectors.dead_end]
enabled = false
[tools.poll]
exempt = true
[prices."gpt-4.1"]
input = 2
output = 8
[loops."délai"]
mode = "enforce"
budget.max_tokens = 1000
"""


@pytest.fixture
def policy_file(tmp_path):
    def write(text, encoding="utf-8"):
        path = tmp_path / "loopguard.toml"
        path.write_bytes(text.encode(encoding))
        return path

    return write


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_file_sets_everything(policy_file, encoding, newline):
    policy = load_policy(policy_file(FULL.replace("\n", newline), encoding))
    assert (policy.mode, policy.convergence) == ("observe", Convergence(patience=3))
    assert policy.budget == Budget(max_iterations=20, max_steps=None)
    assert policy.detectors[:2] == (ToolRepeat(stop_after=9), SemanticOscillation())
    assert (policy.tools, policy.prices) == ({"poll": ToolPolicy(exempt=True)}, {"gpt-4.1": Price(input=2, output=8)})
    assert policy.loops["délai"].budget == Budget(max_iterations=20, max_steps=None, max_tokens=1000)


def test_an_override_in_a_file_inherits_and_can_enforce(policy_file, make_rig):
    rig = make_rig(policy_file(FULL))
    assert rig.run_errors([3] * 9, name="délai").totals.iterations == 4
    assert rig.run_errors([3] * 9, name="other").totals.iterations == 9


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[budget]\nmax_iteration = 3", "unknown key budget.max_iteration. Did you mean 'max_iterations'"),
        ("patience = 3", "unknown key patience"),
        ("[loops.a.convergence]\npatience = '3'", "loops.a.convergence.patience must be a whole number"),
        ("[loops.a.loops.b]", "unknown key loops.a.loops"),
        ("[detectors.repeat]", "unknown key detectors.repeat"),
        ("[prices.gpt-4.1]\ninput = 1", "needs quotes"),
        ("[prices.small]\ninput = 1", "needs both input and output"),
        ("[tools.a]\nignore = ['(']", "not a regular expression"),
        ("budget = 3", "must be a table"),
        ("mode = 'off'", '"enforce" or "observe"'),
        ("version = 2", "version 2 is unknown"),
        ("[budget\n", "line 1"),
        ("[budget]\nmax_seconds = nan", "finite number"),
    ],
)
def test_a_wrong_file_names_itself_the_key_and_the_cause(policy_file, text, cause):
    path = policy_file(text)
    with pytest.raises(PolicyError) as raised:
        LoopGuardProcessor(path)
    assert str(path) in str(raised.value)
    assert cause in str(raised.value)


@pytest.mark.parametrize(
    "build",
    [
        lambda: Budget(max_iterations=0),
        lambda: Budget(max_tokens=True),
        lambda: Convergence(significance=2),
        lambda: ToolRepeat(warn_after=5, stop_after=5),
        lambda: DeadEnd(overlap=0),
        lambda: Price(input=-1, output=1),
        lambda: Policy(detectors=[ToolRepeat]),
        lambda: Policy(budget={"max_steps": 3}),
        lambda: Policy(tools={"poll": True}),
        lambda: LoopGuardProcessor({"mode": "observe"}),
        lambda: LoopGuardProcessor("missing.toml"),
        lambda: LoopGuardProcessor(max_loops=0),
        lambda: LoopGuardProcessor(on_decision="print"),
    ],
)
def test_wrong_settings_raise_at_construction(build):
    with pytest.raises(PolicyError):
        build()


def test_a_policy_is_frozen_and_keyword_only():
    with pytest.raises(dataclasses.FrozenInstanceError):
        Policy().mode = "observe"
    with pytest.raises(TypeError):
        Policy("observe")


def test_argument_then_environment_then_default(policy_file, monkeypatch):
    assert LoopGuardProcessor().policy == Policy(mode="enforce")
    monkeypatch.setenv("LOOPGUARD_POLICY", str(policy_file("mode = 'enforce'\nbudget.max_steps = 7")))
    monkeypatch.setenv("LOOPGUARD_MODE", "observe")
    assert LoopGuardProcessor().policy == Policy(mode="observe", budget=Budget(max_steps=7))
    assert LoopGuardProcessor(Policy()).policy == Policy(mode="observe")
    assert LoopGuardProcessor(Policy(mode="enforce")).policy.mode == "enforce"
    monkeypatch.setenv("LOOPGUARD_MODE", "of")
    with pytest.raises(PolicyError, match="LOOPGUARD_MODE"):
        LoopGuardProcessor()


COPIES = {
    "pickle": lambda policy: pickle.loads(pickle.dumps(policy)),
    "deepcopy": copy.deepcopy,
    "copy": copy.copy,
    "replace": lambda policy: dataclasses.replace(
        policy, loops={name: dataclasses.replace(each) for name, each in policy.loops.items()}
    ),
}


@pytest.mark.parametrize("copied", COPIES.values(), ids=COPIES)
def test_a_copy_inherits_what_was_left_out_and_keeps_what_was_given(make_rig, copied):
    loops = {
        "inherits": Policy(long_wait_seconds=3),
        "enforces": Policy(mode="enforce"),
        "has the default": Policy(mode="enforce", convergence=Convergence()),
    }
    policy = Policy(mode="observe", convergence=Convergence(patience=2), loops=loops)
    assert copied(policy) == policy
    rig = make_rig(copied(policy))
    assert [rig.run_errors([3] * 9, name=name).totals.iterations for name in loops] == [9, 3, 6]


@pytest.mark.parametrize("copied", COPIES.values(), ids=COPIES)
def test_the_mode_variable_applies_to_a_copy_that_sets_no_mode(monkeypatch, copied):
    monkeypatch.setenv("LOOPGUARD_MODE", "observe")
    assert LoopGuardProcessor(copied(Policy())).policy.mode == "observe"
    assert LoopGuardProcessor(copied(Policy(mode="enforce"))).policy.mode == "enforce"


@pytest.mark.parametrize(("variable", "in_file", "iterations"), [("observe", "enforce", 9), ("enforce", "observe", 9)])
def test_only_observe_in_the_mode_variable_beats_an_override_in_the_file(
    policy_file, make_rig, monkeypatch, variable, in_file, iterations
):
    monkeypatch.setenv("LOOPGUARD_POLICY", str(policy_file(f"[loops.fix]\nmode = '{in_file}'")))
    monkeypatch.setenv("LOOPGUARD_MODE", variable)
    assert make_rig(None).run_errors([3] * 9, name="fix").totals.iterations == iterations


def test_an_override_in_a_file_keeps_a_tools_guard_against_a_side_effect(policy_file):
    policy = load_policy(policy_file("tools.refund.max_identical_calls = 1\nloops.fix.tools.refund.stop_after = 9"))
    tool = policy.loops["fix"].tools["refund"]
    assert (tool.max_identical_calls, tool.stop_after) == (1, 9)


def test_the_variable_gives_the_address_that_a_files_webhook_leaves_out(policy_file, monkeypatch):
    monkeypatch.setenv("LOOPGUARD_WEBHOOK_URL", "http://127.0.0.1:9/alerts")
    webhook = load_policy(policy_file("webhook.max_per_minute = 3")).webhook
    assert (webhook.url, webhook.max_per_minute) == ("http://127.0.0.1:9/alerts", 3)


@pytest.mark.parametrize("text", [None, 'webhook = "https://a/hunter2"', '[[webhook]]\nurl = "https://a/hunter2"'])
def test_an_error_does_not_show_a_misplaced_webhooks_address(policy_file, text):
    with pytest.raises(PolicyError, match="webhook must be") as raised:
        load_policy(policy_file(text)) if text else Policy(webhook="https://a/hunter2")
    assert "hunter2" not in str(raised.value)
