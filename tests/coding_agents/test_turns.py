"""The hook's rules, with its work done in this process and on a clock of the test's own."""

import itertools
import json
import os
import sqlite3
import threading
import time
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from otel_loopguard._commands.hook.guard import control_hooked_loop
from otel_loopguard._commands.hook.run import answer_event
from otel_loopguard._core.budget import Grant
from otel_loopguard._stores import sqlite
from tests.journal.lines import objects

USERS_POLICY = ".config/loopguard/policy.toml"


class Agent:
    def __init__(self, home):
        self.home, self.name, self.now_ns, self._ids = home, "claude-code", time.time_ns(), itertools.count()

    def send(self, event, after_seconds=0.1, **fields):
        self.now_ns += int(after_seconds * 1e9)
        fields = {"hook_event_name": event, "session_id": "s1", "cwd": str(self.home.work), **fields}
        fields["transcript_path"] = str(self.home.path / "s1.jsonl")
        return json.loads(answer_event(self.name, json.dumps(fields).encode(), self.now_ns) or "{}")

    def call(self, command="ls", result="a.py", thinks=1, takes=0.1, **fields):
        """The answer before the call if there is one, or else that after it."""
        call = {"tool_name": "Bash", "tool_input": {"command": command}, "tool_use_id": f"c{next(self._ids)}"}
        batch = [call | {"tool_response": result}]
        return self.send("PreToolUse", thinks, **call, **fields) or self.send(
            "PostToolBatch", takes, tool_calls=batch, **fields
        )

    def calls_until_stopped(self, most=12, **call):
        return next((number for number in range(1, most) if "stopReason" in self.call(**call)), None)

    def use(self, tokens, file="s1.jsonl", **line):
        message = {"id": f"m{next(self._ids)}", "model": "m", "usage": {"input_tokens": tokens}}
        (path := self.home.path / file).parent.mkdir(parents=True, exist_ok=True)
        with path.open("a") as transcript:
            transcript.write(json.dumps({"type": "assistant", "message": message, **line}) + "\n")


@pytest.fixture
def agent(home, monkeypatch):
    monkeypatch.setattr(os, "environ", home.environment)
    return Agent(home)


def test_a_stop_holds_until_a_person_prompts(agent):
    assert agent.calls_until_stopped() == 5
    agent.send("UserPromptSubmit", prompt="<task-notification>\n<status>completed</status>")
    assert agent.call("pwd")["hookSpecificOutput"]["permissionDecision"] == "deny"
    assert agent.call("pwd", session_id="another") == {}
    agent.send("UserPromptSubmit", prompt="Try again.")
    assert agent.calls_until_stopped() == 5


def test_counting_goes_on_when_another_hook_sends_the_agent_back(agent):
    for _ in range(4):
        agent.call()
        agent.send("Stop", stop_hook_active=True)
    assert agent.calls_until_stopped() == 1


def test_gemini_passing_on_another_hooks_words_is_no_new_turn(agent):
    agent.name = "gemini"
    for _ in range(4):
        agent.send("BeforeAgent", prompt="The tests still fail.")
        agent.call()
        agent.send("AfterAgent", stop_hook_active=True)
    assert agent.calls_until_stopped() == 1


def test_an_interrupted_turn_ends_at_the_next_prompt(agent, home):
    agent.call()
    agent.call(agent_id="a1", agent_type="Explore")
    agent.send("UserPromptSubmit", prompt="Not that.")
    assert [line["loopName"] for line in home.journal("loop_end")] == ["Explore", "claude-code"]


def test_a_slow_model_is_not_patient_but_a_sleep_is(agent):
    assert agent.calls_until_stopped(thinks=60) == 5
    agent.send("UserPromptSubmit", prompt="Wait for the build.")
    assert agent.calls_until_stopped(command="sleep 30; ci status", result="still running", takes=30) is None


def test_parallel_calls_are_one_step(agent, home):
    calls = [{"tool_name": "Read", "tool_input": {"path": name}, "tool_use_id": name} for name in "abc"]
    for event in ("PreToolUse", "PostToolUse"):
        for call in calls:
            agent.send(event, **call, tool_response=call["tool_use_id"])
    agent.send("Stop")
    assert [line["tools"] for line in home.journal("step")] == [["Read"] * 3]


def test_a_hook_that_runs_twice_counts_once(agent, home):
    home.write(USERS_POLICY, "[tools.refund]\nmax_identical_calls = 1")
    call = {"tool_name": "refund", "tool_input": {}, "tool_use_id": "c1", "tool_response": "done"}
    assert [agent.send(event, **call) for event in ("PreToolUse",) * 2 + ("PostToolUse",) * 2] == [{}] * 4
    agent.send("Stop")
    assert [line["tools"] for line in home.journal("step")] == [["refund"]]


def test_a_sub_agent_cannot_repeat_its_parents_limited_call(agent, home):
    home.write(USERS_POLICY, "[tools.Bash]\nmax_identical_calls = 1")
    assert agent.call("deploy") == {}
    assert agent.call("deploy", agent_id="a1")["hookSpecificOutput"]["permissionDecision"] == "deny"


def test_a_limited_call_runs_again_after_a_clear_failure_or_a_new_prompt(agent, home):
    home.write(USERS_POLICY, "[tools.Bash]\nmax_identical_calls = 1")
    results = ["Exit code 1\nno such host", "Exit code 2\nno such user", "Exit code 143\nCommand timed out", ""]
    for _ in range(2):
        agent.send("UserPromptSubmit", prompt="Deploy it.")
        assert ["deny" in str(agent.call("deploy", result)) for result in results] == [False, False, False, True]


def mcp_result(text, is_error):
    return {"result": {"content": [{"type": "text", "text": text}], "isError": is_error}}


@pytest.mark.parametrize("who", [{}, {"agent_id": "a1"}], ids=["main agent", "sub-agent"])
@pytest.mark.parametrize(
    ("item", "may_run_again"),
    [
        ({"exit_code": 2, "aggregated_output": "no such host"}, True),
        ({"exit_code": 1, "aggregated_output": ""}, True),
        (mcp_result("no such order", True), True),
        ({"exit_code": 0, "aggregated_output": "failed", "status": "completed"}, False),
        ({"exit_code": 28, "aggregated_output": "curl: Operation timed out"}, False),
        ({"exit_code": 124}, False),
        ({"exit_code": 137}, False),
        ({"exit_code": 2, "id": "another call"}, False),
        (mcp_result("the bank timed out", True), False),
        ({"error": {"message": "Transport closed"}}, False),
    ],
)
def test_codexs_transcript_shows_whether_a_limited_call_clearly_failed(agent, home, item, may_run_again, who):
    home.write(USERS_POLICY, "[tools.Bash]\nmax_identical_calls = 1")
    agent.name = "codex"
    assert agent.call("deploy", **who) == {}
    payload = {"type": "item_completed", "item": {"id": "c0", "status": "failed", **item}}
    home.write("s1.jsonl", f'"failed" half a line\n{json.dumps({"type": "event_msg", "payload": payload})}\n')
    assert ["deny" not in str(agent.call("deploy", **who)) for _ in range(2)] == [may_run_again, False]


def test_half_a_surrogate_pair_is_read(agent):
    assert agent.calls_until_stopped(command="cat \ud83d", result="cut short \ud83d") == 5


def test_observe_mode_says_nothing(agent, home):
    home.environment["LOOPGUARD_MODE"] = "observe"
    assert [agent.call() for _ in range(6)] == [{}] * 6
    assert home.verdicts() == [("warn", "tool_repeat"), ("stop", "tool_repeat")]


def test_the_projects_policy_goes_over_the_users(agent, home):
    home.write(USERS_POLICY, "[budget]\nmax_steps = 2")
    home.write("work/loopguard.toml", "[budget]\nmax_seconds = 3600")
    assert agent.calls_until_stopped() == 2
    home.write("work/loopguard.toml", "[budget]\nmax_steps = 3")
    agent.send("UserPromptSubmit", prompt="Go on.", cwd=str(home.work / "src"))
    assert agent.calls_until_stopped(cwd=str(home.work / "src")) == 3


def test_a_wrong_policy_is_logged_and_the_rest_holds(agent, home):
    home.write("work/loopguard.toml", "[budget]\nmax_stesp = 2")
    assert agent.calls_until_stopped() == 5
    assert "Did you mean 'max_steps'?" in home.log()


@pytest.mark.parametrize(("file", "posts"), [(USERS_POLICY, 1), ("work/loopguard.toml", 0)])
def test_only_the_user_can_name_a_webhook(agent, home, file, posts):
    received = []

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(self.rfile.read(int(self.headers["content-length"])))
            self.send_response(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        home.write(file, f'budget.max_steps = 2\nwebhook.url = "http://127.0.0.1:{server.server_port}"')
        assert agent.calls_until_stopped() == 2
        server.shutdown()
    assert (len(received), "webhook is not used" in home.log()) == (posts, not posts)


@pytest.mark.parametrize("limit", ["max_tokens = 2500", "max_cost_usd = 2.5"])
def test_a_limit_counts_this_turns_lines_with_its_sub_agents(agent, home, limit):
    home.write(USERS_POLICY, f"budget.{limit}\nprices.m = {{input = 1000, output = 0}}")
    agent.use(50_000)
    agent.send("UserPromptSubmit", prompt="Go on with yesterday's work.")
    agent.use(1000)
    assert agent.call("ls") == {}
    agent.use(1000, "s1/subagents/agent-a1.jsonl", isSidechain=True)
    assert agent.call("pwd", agent_id="a1") == {}
    agent.use(1000)
    assert "stopReason" in agent.call("date")
    assert [line["totalTokens"] for line in home.journal("decision")] == [3000]


def test_a_token_limit_holds_without_a_transcript(agent, home):
    home.write(USERS_POLICY, "budget.max_tokens = 5000")
    assert agent.calls_until_stopped() == 2
    assert "estimate" in home.log()


def test_a_quota_spans_sessions_and_renews(agent, home):
    home.write(USERS_POLICY, '[[quotas]]\nwindow = "day"\nmax_steps = 3')
    agent.now_ns -= agent.now_ns % (86_400 * 10**9)
    assert ["stopReason" in agent.call(session_id=session) for session in "abcd"] == [False, False, True, True]
    home.write(USERS_POLICY, '[[quotas]]\nwindow = "day"\nmax_steps = 3\ntimezone = "Asia/Tokyo"')
    assert "stopReason" in agent.call(session_id="in another time zone")
    assert agent.call(session_id="e", thinks=86_400) == {}


def test_a_quota_that_is_removed_no_longer_stops_the_turn(agent, home):
    home.write(USERS_POLICY, "[[quotas]]\nmax_steps = 1")
    assert "stopReason" in agent.call()
    home.write(USERS_POLICY, "")
    assert agent.call("pwd") == {}


def test_a_session_that_was_left_yesterday_does_not_renew_todays_quota(agent, home):
    home.write(USERS_POLICY, '[[quotas]]\nwindow = "day"\nmax_tokens = 1000')
    agent.now_ns -= agent.now_ns % (86_400 * 10**9)
    agent.use(10)
    agent.call()
    agent.use(10)
    assert "stopReason" in agent.call(session_id="today", thinks=86_400, agent_transcript_path="none")
    agent.send("UserPromptSubmit", prompt="Go on.")
    assert "stopReason" in agent.call()


@pytest.mark.parametrize("fields", [{}, {"agent_id": "a1"}], ids=["turn", "sub-agent"])
def test_the_dashboard_stops_and_resumes(agent, home, fields):
    agent.call("ls", **fields)
    loop = next(line for line in home.journal("loop_start") if (line["pattern"] == "agent") == bool(fields))
    assert control_hooked_loop("stop", loop["loopId"], loop["traceId"], Grant())["should_stop"]
    assert "by hand" in agent.call("pwd", **fields)["stopReason"]
    assert not control_hooked_loop("resume", loop["loopId"], loop["traceId"], Grant())["should_stop"]
    assert agent.call("pwd", **fields) == {}
    assert control_hooked_loop("stop", "unknown", None, Grant()) is None


def test_the_store_is_bounded(agent, home, monkeypatch):
    monkeypatch.setattr(sqlite, "MAX_ROWS", 6)
    for number in range(5):
        agent.call(session_id=f"other{number}")
        last = agent.call()
    assert "stopReason" in last
    with closing(sqlite3.connect(home.state / "loops.sqlite")) as database:
        assert [database.execute(f"SELECT count(*) FROM {each}").fetchone() for each in ("trees", "notes")] == [
            (6,)
        ] * 2


@pytest.mark.parametrize("is_stuck", [False, True])
def test_tokens_are_counted_without_a_limit(agent, home, is_stuck):
    agent.use(50_000)
    agent.send("UserPromptSubmit", prompt="Go on with yesterday's work.")
    for command in ["ls"] * 5 if is_stuck else ["ls", "pwd"]:
        agent.use(1000)
        agent.call(command)
    if not is_stuck:
        agent.send("Stop")
        agent.use(3000)  # the answer, which is written late
    agent.send("UserPromptSubmit", after_seconds=3600, prompt="Thanks.")
    (loop,) = objects(home.state / "journal.jsonl", "status", "--all")
    assert (loop["totalTokens"], home.log()) == (5000, "")


def test_only_the_end_of_a_long_transcript_is_read_at_first(agent, home, monkeypatch):
    monkeypatch.setattr("otel_loopguard.integrations._coding_agents.usage._FIRST_READ_BYTES", 120)
    for tokens in (50_000, 50_000, 1000):
        agent.use(tokens)
    agent.call()
    agent.send("Stop")
    assert [line["totalTokens"] for line in home.journal("loop_end")] == [1000]
