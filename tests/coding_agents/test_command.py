"""`loopguard hook` as a process, on the events that tests/integrations/coding_agents recorded from the real agents."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from tests.coding_agents.home import SETTINGS, SHELL

each_agent = pytest.mark.parametrize("agent", SETTINGS)
CALL = {"hook_event_name": "PreToolUse", "tool_name": "refund", "tool_input": {"order": 1042}}


def replay(home, agent, name):
    """What each answer does, for the events that get one."""
    lines = (Path(__file__).parent / "recorded" / f"{agent}-{name}.jsonl").read_text()
    answers = [home.hook(agent, json.loads(line)) for line in lines.replace('"~', f'"{home.path}').splitlines()]
    assert home.log() == ""
    effects = {"additionalContext": "advise", '"deny"': "refuse", '"continue": false': "end", "systemMessage": "tell"}
    return [" ".join(word for key, word in effects.items() if key in json.dumps(each)) for each in answers if each]


@each_agent
def test_a_stuck_agent_is_advised_and_then_stopped(home, agent):
    stop = ["advise tell", *["refuse tell"] * 3] if agent == "codex" else ["end tell"]
    assert replay(home, agent, "stuck") == ["advise", *stop]
    assert [(line["decision"], line["totalSteps"]) for line in home.journal("loop_end")] == [("stop", 5)]
    for file in home.state.iterdir():
        assert b"ls missing" not in file.read_bytes()
        assert b"Find it" not in file.read_bytes()
        assert file.stat().st_mode & 0o077 == 0


@each_agent
def test_a_healthy_agent_is_left_alone(home, agent):
    assert replay(home, agent, "healthy") == []
    assert [(line["decision"], line["totalSteps"]) for line in home.journal("loop_end")] == [("continue", 5)]


@each_agent
def test_a_limited_call_is_refused(home, agent):
    home.write("work/loopguard.toml", f"[tools.{SHELL[agent]}]\nmax_identical_calls = 1")
    assert replay(home, agent, "limited") == ["refuse"]


def test_a_sub_agent_is_a_loop_of_its_own(home):
    assert replay(home, "claude-code", "sub-agent") == ["advise", "end tell", "advise"]
    ends = {line["loopName"]: line["decision"] for line in home.journal("loop_end")}
    assert ends == {"general-purpose": "stop", "claude-code": "continue"}


def test_of_parallel_limited_calls_one_runs(home):
    home.write("work/loopguard.toml", "max_refusals = false\n[tools.refund]\nmax_identical_calls = 1")
    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(lambda number: home.hook("codex", CALL | {"tool_use_id": f"c{number}"}), range(6)))
    assert (answers.count({}), len(home.journal("refusal"))) == (1, 5)


@pytest.mark.parametrize(
    ("arguments", "stdin"), [(["codex"], ""), (["codex"], "[1]"), (["codex"], "{}"), ([], "{}"), (["a", "--b"], "{}")]
)
def test_bad_input_blocks_nothing(home, arguments, stdin):
    done = home.loopguard("hook", *arguments, stdin=stdin)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    assert "unguarded" in home.log()


def test_a_state_folder_that_cannot_be_made_blocks_nothing(home):
    home.write(".local", "a file")
    assert home.hook("codex", CALL) == {}


def test_a_damaged_store_starts_again_and_the_doctor_says_so(home):
    home.write("work/loopguard.toml", "[tools.refund]\nmax_identical_calls = 1")
    home.write(".local/state/loopguard/loops.sqlite", "not a database" * 100)
    assert [bool(home.hook("codex", CALL)) for _ in range(3)] == [False, False, True]
    home.loopguard("install", "codex")
    done = home.loopguard("doctor", "--json", "--fail-on-blind-spot")
    checks = json.loads(done.stdout)["checks"]
    assert (done.returncode, checks["hook"]["ok"], "not a database" in checks["log"]["detail"]) == (1, True, True)


def test_the_dashboard_needs_no_arguments(home):
    home.hook("codex", CALL | {"hook_event_name": "PostToolUse", "tool_response": "done"})
    (loop,) = home.journal("loop_start")
    command = [sys.executable, "-I", "-m", "otel_loopguard", "dashboard", "--port", "0", "--allow-writes"]
    with subprocess.Popen(command, env=home.environment, stderr=subprocess.PIPE, text=True) as dashboard:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+", dashboard.stderr.readline())[0]
            reply = httpx.post(f"{url}/actions/stop", json={"loopId": loop["loopId"]}, timeout=60, trust_env=False)
        finally:
            dashboard.terminate()
    assert reply.status_code == 200, reply.text
    assert "by hand" in home.hook("codex", CALL)["systemMessage"]


def test_the_commands_that_read_a_journal_need_no_arguments(home):
    assert "No journal was given" in home.loopguard("status").stderr
    replay(home, "claude-code", "stuck")
    (stop,) = [line for line in home.journal("decision") if line["decision"] == "stop"]
    assert stop["loopId"] in home.loopguard("status", "--all", "--json").stdout
    assert home.loopguard("feedback", stop["loopId"], "--wrong").returncode == 0
    assert "known to be wrong: 1" in home.loopguard("report").stdout
    assert "No journal was given" in home.loopguard("prune").stderr


def test_it_imports_nothing_heavy(home):
    home.write("work/loopguard.toml", "budget.max_tokens = 9000\ntools.refund.max_identical_calls = 1")
    command = [sys.executable, "-I", "-X", "importtime", "-m", "otel_loopguard", "hook", "codex"]
    event = CALL | {"session_id": "s1", "hook_event_name": "PostToolUse", "tool_response": "done"}
    done = subprocess.run(
        command, input=json.dumps(event), env=home.environment, cwd=home.work, capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert home.journal("loop_start")
    assert not imported & {"typer", "rich", "opentelemetry", "requests", "genai_prices"}
