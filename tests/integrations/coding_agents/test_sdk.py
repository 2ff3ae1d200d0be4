"""The manual's program for the Claude Agent SDK, which brings its own Claude Code."""

import re
import subprocess
import sys
import uuid
from pathlib import Path

import anyio
import pytest

from otel_loopguard import Budget, Guard, Policy
from otel_loopguard.integrations.claude_agent_sdk import loopguard_hooks
from tests.integrations.coding_agents.agent_clis import claude_environment
from tests.integrations.coding_agents.scripted_model import scripted_model

PAGE = (Path(__file__).parents[3] / "docs" / "coding-agents.md").read_text(encoding="utf-8")
(PROGRAM,) = re.findall(r"^```python\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)


def run(home, calls, **variables):
    with scripted_model(calls) as model:
        environment = claude_environment(home, model.url) | {"LOOPGUARD_RAISE_FAULTS": "1", **variables}
        done = subprocess.run(
            [sys.executable, "-c", PROGRAM], cwd=home, env=environment, capture_output=True, text=True
        )
    assert done.returncode == 0, done.stderr
    return done.stdout, model.requests


def test_a_stuck_agent_is_advised_and_then_stopped(tmp_path):
    printed, requests = run(tmp_path, ["ls missing"] * 8)
    assert ["[loopguard]" in each for each in requests] == [False, False, False, True, True]
    assert "[loopguard] Stopped" in printed


def test_a_limited_call_is_refused_and_the_agent_goes_on(tmp_path):
    (policy := tmp_path / "policy.toml").write_text("[tools.Bash]\nmax_identical_calls = 1")
    printed, requests = run(tmp_path, ["ls", "ls", "ls -a"], LOOPGUARD_POLICY=str(policy))
    assert ["has already been called" in each for each in requests] == [False, False, True, True]
    assert "result='Done.'" in printed


@pytest.mark.parametrize(("budget", "is_stopped"), [("", False), ("max_steps = 500", True), (Budget(), True)])
def test_a_turn_may_be_long_unless_the_policy_sets_its_steps(tmp_path, budget, is_stopped):
    (path := tmp_path / "policy.toml").write_text(f"[budget]\n{budget}")
    guard = Guard(path if isinstance(budget, str) else Policy(budget=budget))
    (hook,) = loopguard_hooks(guard=guard)["PostToolBatch"][0].hooks

    async def last_answer():
        for _ in range(501):
            call = {"tool_name": "Read", "tool_input": {"path": uuid.uuid4().hex}}
            answer = await hook({"hook_event_name": "PostToolBatch", "session_id": "s1", **call}, None, None)
        return answer

    assert ("500" in anyio.run(last_answer).get("stopReason", "")) == is_stopped
