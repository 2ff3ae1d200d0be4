"""The real agents with the installed hook. RECORD_EVENTS=1 keeps their events for the default tests to replay."""

import json
import os
import re
from pathlib import Path

import pytest

from tests.coding_agents.home import SETTINGS, SHELL, Home
from tests.integrations.coding_agents.agent_clis import needs_agent_clis, run_claude, run_codex, run_gemini
from tests.integrations.coding_agents.scripted_model import INPUT_TOKENS, OUTPUT_TOKENS, scripted_model

pytestmark = needs_agent_clis

RECORDED = Path(__file__).parents[2] / "coding_agents" / "recorded"
STUCK = ["ls missing"] * 8
HEALTHY = ["echo the ledger is open", "echo March came to 812", "ls missing", "echo the vendor is Acme", "echo paid"]
each_agent = pytest.mark.parametrize("agent", SETTINGS)


@pytest.fixture
def home(tmp_path):
    return Home(tmp_path)


def run(home, agent, calls, recording=None):
    """With the hook installed over a hook of the user's own. Returns what the person and the model were shown."""
    assert home.loopguard("install", agent).returncode == 0
    events = json.loads((home.path / SETTINGS[agent]).read_text())["hooks"]
    own = [{"hooks": [{"type": "command", "command": 'printf "%s\\n" "$(cat)" >> ~/events.jsonl'}]}]
    settings = home.write(SETTINGS[agent], {"hooks": dict.fromkeys(events, own)})
    assert home.loopguard("install", agent).returncode == 0
    with scripted_model(calls) as model:
        if agent == "codex":  # a person would approve the two hooks
            done = run_codex(home.path, model.url, "--dangerously-bypass-hook-trust")
        elif agent == "gemini":
            done = run_gemini(home.path, model.url)
        else:
            done = run_claude(home.path, model.url, "--output-format", "stream-json", "--verbose")
    assert (done.returncode, home.log()) == (0, ""), done.stderr
    assert home.loopguard("uninstall", agent).returncode == 0
    assert json.loads(settings.read_text())["hooks"] == dict.fromkeys(events, own)
    seen = (home.path / "events.jsonl").read_text().replace(str(home.path), "~")
    seen = seen.replace(re.sub(r"[\W_]", "-", str(home.path)), "-home")  # as Claude Code names a project
    if recording and os.environ.get("RECORD_EVENTS"):
        (RECORDED / f"{agent}-{recording}.jsonl").write_text(seen)
    return done.stdout + done.stderr, model.requests


@each_agent
def test_a_stuck_agent_is_advised_and_then_stopped(home, agent):
    shown, requests = run(home, agent, STUCK, "stuck")
    assert [action for action, _ in home.verdicts()] == ["warn", "stop"]
    assert "[loopguard]" not in requests[2]
    assert "[loopguard]" in requests[4]
    if agent == "codex":
        assert requests[-1].count("This call was refused") == 3
    else:
        assert len(requests) == 5
        assert "[loopguard] Stopped" in shown


@each_agent
def test_a_healthy_agent_is_left_alone(home, agent):
    _, requests = run(home, agent, HEALTHY, "healthy")
    assert (len(requests), "[loopguard]" in requests[-1], home.verdicts()) == (6, False, [])
    assert [line["totalSteps"] for line in home.journal("loop_end")] == [5]


@each_agent
def test_a_limited_call_runs_once(home, agent):
    home.write("work/loopguard.toml", f"[tools.{SHELL[agent]}]\nmax_identical_calls = 1")
    _, requests = run(home, agent, ["echo refund 1042", "echo refund 1042", "echo refund 1043"], "limited")
    assert ["has already been called once" in each for each in requests] == [False, False, True, True]
    assert len(home.journal("refusal")) == 1


def test_a_limited_call_that_failed_runs_again_under_codex(home):
    home.write("work/loopguard.toml", "[tools.Bash]\nmax_identical_calls = 1")
    _, requests = run(home, "codex", ["ls missing", "ls missing", "echo paid", "echo paid"])
    assert ["This call was refused" in each for each in requests] == [False] * 4 + [True]


@each_agent
def test_a_token_limit_reads_the_transcript(home, agent):
    home.write(".config/loopguard/policy.toml", "[budget]\nmax_tokens = 2500")
    run(home, agent, HEALTHY)
    (stop,) = home.journal("decision")
    assert (stop["reason"], stop["totalTokens"] / (INPUT_TOKENS + OUTPUT_TOKENS)) in {("max_tokens", n) for n in (3, 4)}


def test_edits_that_claude_code_itself_turns_down_count(home):
    edit = ("Edit", {"file_path": "missing.py", "old_string": "a", "new_string": "b"})
    _, requests = run(home, "claude-code", [edit] * 8)
    assert (len(requests), home.verdicts()[-1][0]) == (5, "stop")


def test_a_stuck_sub_agent_of_codex_is_refused_alone(home):
    wait = {"cmd": "until grep -q 'Subagent[S]top' ~/events.jsonl; do sleep 1; done", "yield_time_ms": 30_000}
    delegate = ("spawn_agent", {"message": "Look for it."})
    calls = {"Look for it.": STUCK[:6], "Find it.": [delegate, ("exec_command", wait)]}
    _, requests = run(home, "codex", calls)
    assert [line["loopName"] for line in home.journal("decision") if line["decision"] == "stop"] == ["default"]
    assert any("This call was refused" in each for each in requests)


def test_a_stuck_sub_agent_is_stopped_and_its_parent_goes_on(home):
    delegate = ("Agent", {"description": "look", "prompt": "Look for it.", "subagent_type": "general-purpose"})
    calls = {"Look for it.": STUCK, "Find it.": [delegate, "echo the ledger is open"]}
    _, requests = run(home, "claude-code", calls, "sub-agent")
    assert "Stopped a sub-agent" in requests[-1]
    ends = {line["loopName"]: (line["decision"], line["totalSteps"]) for line in home.journal("loop_end")}
    assert ends == {"general-purpose": ("stop", 5), "claude-code": ("continue", 7)}
