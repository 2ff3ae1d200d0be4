"""`loopguard scan`, on transcripts of the real agents with a scripted model. Each reply used 900 and 40 tokens."""

import gzip
import json
import os
import shutil
from pathlib import Path

import pytest

from otel_loopguard._core.detectors.defaults import DETECTORS_BY_NAME
from tests.judge.agents import STUCK, WORDS, completion, endpoint
from tests.replay.recordings import command, json_of

RUNS = Path(__file__).parent / "transcripts"
FOLDERS = {"claude-code": ".claude/projects/-work", "codex": ".codex/sessions/2027", "gemini": ".gemini/tmp/w/chats"}
each_agent = pytest.mark.parametrize("agent", FOLDERS)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for name in ("CLAUDE_CONFIG_DIR", "CODEX_HOME", "GEMINI_CLI_HOME", "XDG_STATE_HOME", "XDG_CONFIG_HOME"):
        monkeypatch.delenv(name, raising=False)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    return tmp_path


def scanned(*arguments):
    return json_of(command("scan", "--json", *arguments))[0]


def test_it_finds_the_agents_folders_and_lists_the_costliest_loop_first(home):
    for agent, folder in FOLDERS.items():
        (home / folder).mkdir(parents=True)
        for kind in ("stuck", "healthy"):
            shutil.copy(RUNS / f"{agent}-{kind}.jsonl", home / folder)
    (home / ".gemini/tmp/w/.project_root").write_text("/work")
    before = sorted(home.rglob("*"))
    found = scanned()
    assert (found["turns"], found["steps"], found["tool_calls"], found["input_tokens"]) == (6, 45, 39, 45 * 900)
    costs = [loop["after_stop"]["cost_usd"] for loop in found["loops"]]
    assert costs == sorted(costs, reverse=True)
    assert costs[0] == pytest.approx(4 * (900 * 3 + 40 * 15) / 1e6)
    assert {(loop["agent"], loop["project"]) for loop in found["loops"]} == {(agent, "/work") for agent in FOLDERS}
    assert (found["warnings"], sorted(home.rglob("*"))) == ([], before)


@each_agent
def test_it_shows_the_call_and_what_came_after_the_stop(agent):
    text = command("scan", RUNS / f"{agent}-stuck.jsonl").stdout
    assert '"echo invoice 1042 is in the archive"}' in text
    assert "invoice 1042 is in the archive\n  Spent after a stop at step 5: 4 steps, 3 tool calls, 3,760 tokens" in text


@each_agent
def test_replay_and_report_read_a_transcript_as_scan_does(agent):
    path = RUNS / f"{agent}-stuck.jsonl"
    (trace,) = json_of(command("replay", "--json", "-", stdin=gzip.compress(path.read_bytes())))
    assert (trace["reason"], trace["steps"], trace["tool_calls"], trace["output_tokens"]) == ("tool_repeat", 9, 8, 360)
    assert trace["loops"][0]["after_stop"] == scanned(path)["after_stop"]
    assert "they spent 4 steps, 3,760 tokens" in " ".join(command("report", path).stdout.split())


@each_agent
def test_a_failed_command_is_a_failed_step(agent):
    (trace,) = json_of(command("replay", "--json", RUNS / f"{agent}-healthy.jsonl"))
    assert [step["status"] == "failed" for step in trace["loops"][0]["timeline"]] == [0, 0, 1, 0, 0, 0]


def test_without_loops_it_says_what_it_read(home):
    assert str(home / ".codex") in command("scan").stdout
    text = command("scan", RUNS / "codex-healthy.jsonl").stdout
    assert text == "Read 1 transcript of Codex: 1 turn, 6 steps, 5,640 tokens.\nFound no loops.\n"
    assert command("scan", home / "missing").exit_code == 2


def test_a_sub_agent_is_a_loop_of_its_own():
    traces = json_of(
        command("replay", "--json", RUNS / "claude-code-parent.jsonl", RUNS / "agent-of-claude-code.jsonl")
    )
    assert [trace["loops"][0]["title"] for trace in traces] == ["claude-code sub-agent", "claude-code"]


@each_agent
def test_a_copy_counts_once(home, agent):
    shutil.copy(RUNS / f"{agent}-stuck.jsonl", home / "copy.jsonl")
    assert scanned(home, RUNS / f"{agent}-stuck.jsonl")["steps"] == 9


def test_what_is_damaged_is_named_and_the_rest_is_read(home):
    whole = (RUNS / "codex-stuck.jsonl").read_bytes()
    (home / "cut.jsonl").write_bytes(b"\xef\xbb\xbf" + whole.replace(b"\n", b'\r\n\n[1]\n{"type":"new"}\n') + b'{"ti')
    (home / "noise.jsonl").write_bytes(bytes(range(256)))
    (home / "packed.jsonl.gz").write_bytes(gzip.compress(whole)[:100])
    (home / "empty.jsonl").touch()
    found = scanned(home)
    assert (found["steps"], len(found["loops"])) == (9, 1)
    assert sorted(Path(each.split()[0]).name.split(".")[0] for each in found["warnings"]) == ["cut", "noise", "packed"]


def test_since_goes_by_the_time_of_the_turn(home):
    path = Path(shutil.copy(RUNS / "codex-stuck.jsonl", home))
    os.utime(path, (2e9, 2e9))
    assert [len(scanned(path, "--since", day)["loops"]) for day in ("2026-12-30", "2027-01-03")] == [1, 0]


def test_a_policy_is_used_only_when_it_is_given(home, monkeypatch):
    (policy := home / "policy.toml").write_text("[loops.codex.budget]\nmax_cost_usd = 0.004")
    monkeypatch.setenv("LOOPGUARD_POLICY", str(policy))
    assert scanned(RUNS / "codex-healthy.jsonl")["loops"] == []
    (loop,) = scanned(RUNS / "codex-healthy.jsonl", "--policy", policy)["loops"]
    assert (loop["reason"], loop["step"]) == ("max_cost_usd", 3)


@pytest.mark.parametrize(
    ("policy", "step"),
    [
        ("budget.max_cost_usd = 99", 2000),
        ("loops.codex.budget.max_cost_usd = 99", 2000),
        ("budget.max_steps = 500", 500),
    ],
)
def test_a_turn_has_the_hooks_step_limit_unless_the_policy_sets_one(home, policy, step):
    def reply(number):
        used = {"total_token_usage": {"input_tokens": number}, "last_token_usage": {"input_tokens": 1}}
        return json.dumps({"type": "event_msg", "payload": {"type": "token_count", "info": used}}) + "\n"

    (home / "run.jsonl").write_text("".join(map(reply, range(1, 2002))))
    off = "".join(f"\ndetectors.{name}.enabled = false" for name in DETECTORS_BY_NAME)
    (home / "policy.toml").write_text(policy + off)
    (loop,) = scanned(home, "--policy", home / "policy.toml")["loops"]
    assert (loop["reason"], loop["step"]) == ("max_steps", step)


def test_it_suggests_the_hook_only_for_an_agent_that_lacks_it(home, monkeypatch):
    monkeypatch.chdir(home)
    stuck = RUNS / "claude-code-stuck.jsonl", RUNS / "codex-stuck.jsonl"
    command("install", "claude-code")
    assert command("scan", *stuck).stdout.endswith("loopguard install codex\n")
    command("install", "codex")
    assert "loopguard install" not in command("scan", *stuck).stdout


def test_content_stays_text(home):
    hostile = json.dumps("<script>[red]\x1b[2J\ud83d")[1:-1]
    text = (RUNS / "claude-code-stuck.jsonl").read_text().replace("invoice", hostile).replace("/work", hostile)
    (home / "run.jsonl").write_text(text)
    printed = command("scan", home).stdout
    command("scan", home, "--html", home / "page.html")
    page = (home / "page.html").read_text(encoding="utf-8")
    assert ("Result: <script>[red]" in printed, "\x1b" in printed) == (True, False)
    assert ("Result: &lt;script&gt;" in page, "<script" in page) == (True, False)


def test_a_judge_is_shown_the_prompt_and_can_stop_a_doubtful_turn(home):
    lines = (RUNS / "claude-code-stuck.jsonl").read_text().splitlines(keepends=True)
    step = "".join([line for line in lines if "tool_use" in line][:2]).replace(':"invoice 1042', ':"Error: nothing')
    guesses = [
        step.replace("echo invoice 1042", word).replace('"msg_', f'"{word}').replace("toolu", word) for word in WORDS
    ]
    (home / "run.jsonl").write_text("".join([*(line for line in lines if "Find it." in line), *guesses]))
    assert scanned(home)["loops"] == []
    with endpoint(lambda _: completion(STUCK)) as (url, requests):
        (home / "policy.toml").write_text(f'[judge]\nmodel = "small"\nbase_url = "{url}"\n')
        (trace,) = json_of(command("replay", "--json", home / "run.jsonl", "--policy", home / "policy.toml"))
        assert scanned(home, "--policy", home / "policy.toml")["loops"] != []
    assert (trace["reason"], "Find it." in str(requests[0])) == ("judged_stuck", True)


def test_a_folder_that_cannot_be_read_is_named(home, monkeypatch):
    def scandir(path, real=os.scandir):  # a mode does not keep root out
        if os.fspath(path) == str(private):
            raise PermissionError(13, "Permission denied", path)
        return real(path)

    (private := home / "private").mkdir()
    shutil.copy(RUNS / "codex-stuck.jsonl", home)
    monkeypatch.setattr(os, "scandir", scandir)
    found = scanned(home)
    assert (found["steps"], found["warnings"]) == (9, [f"{private}: Permission denied. It was skipped"])


@pytest.mark.parametrize("count", ["900.0", '"900"'])
def test_a_count_reads_the_same_however_it_is_written(home, count):
    original = RUNS / "codex-stuck.jsonl"
    (home / "copy.jsonl").write_bytes(original.read_bytes().replace(b'tokens":900,', f'tokens":{count},'.encode()))
    assert scanned(home)["input_tokens"] == 9 * 900


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_named_pipe_in_a_folder_is_passed_over(home):
    shutil.copy(RUNS / "codex-stuck.jsonl", home)
    os.mkfifo(home / "pipe.jsonl")
    assert scanned(home)["steps"] == 9
