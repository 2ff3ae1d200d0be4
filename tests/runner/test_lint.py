import json
import re

import pytest

COMPLETE = {
    "name": "job",
    "goal": "Make the tests pass.",
    "trigger.type": "schedule",
    "trigger.cron": "*/30 * * * *",
    "trigger.max_iterations": 5,
    "isolation.mode": "worktree",
    "skills.files": ["notes.md"],
    "act.command": "agent --model big {prompt}",
    "act.prompt_file": "notes.md",
    "act.parallel": False,
    "verify.command": "pytest -q",
    "verify.require": "exit-zero",
    "memory.file": "notes.md",
    "budget.max_seconds": 60,
    "handback.owner": "team",
    "handback.on": ["goal-reached"],
}
MARKERS = {"progress.markers": ["BETTER"]}


@pytest.fixture
def lint(project):
    project.write("notes.md", "notes")

    def lint(changes, *options):
        project.define({**COMPLETE, **changes})
        return project.cli("lint", "loop.toml", *options)

    return lint


CASES = [
    ({}, ""),
    ({"trigger.type": "manual"}, "L001 major"),
    ({"trigger.type": None}, "L001 major"),
    ({"trigger.type": " Schedule "}, ""),
    ({"trigger.max_iterations": None, "budget.max_seconds": None}, "L002 critical"),
    ({"trigger.max_iterations": None, "budget.max_seconds": None, "budget.max_cost_usd": 1.5}, ""),
    ({"memory.file": ""}, "L003 major"),
    ({"verify.command": None}, "L004 major"),
    ({"verify.command": None, "verify.reviewer_command": "agent --model small"}, ""),
    ({"verify.command": "agent  --model big  {prompt}"}, "L005 major"),
    ({"verify.reviewer_command": "agent review --model=big"}, "L005 major"),
    ({"isolation.mode": "none"}, "L006 minor"),
    ({"isolation.mode": "worktre"}, "L006 minor"),
    ({"isolation.mode": None, "act.parallel": True}, "L006 major"),
    ({"skills.files": []}, "L007 minor"),
    ({"budget.max_seconds": None}, "L008 major"),
    ({"handback.on": []}, "L009 major"),
    ({"act.command": " "}, "L010 major"),
    ({"trigger.cron": None}, "L011 major"),
    ({"trigger.cron": "61 * * * *"}, "L011 major"),
    ({"trigger.type": "event"}, "L011 major"),
    ({"trigger.type": "event", "trigger.on": "push"}, ""),
    ({"trigger.type": "until-goal"}, "L011 major"),
    ({"trigger.type": "scheduled"}, "L011 minor"),
    ({"goal": None}, "L012 minor"),
    ({"skills.files": ["gone.md", "x" * 5000]}, "L013 major"),
    ({"act.prompt_file": "gone.md"}, "L013 major"),
    ({"handback.owner": None}, "L014 major"),
    ({"goal": "Keep improving the docs"}, "L015 major"),
    ({"goal": "Improve the docs", "verify.error_pattern": r"(\d+) typos"}, ""),
    ({"goal": "Improve it", **MARKERS, "progress.no_progress_limit": 2, "handback.on": ["no-progress"]}, ""),
    ({"progress.no_progress_limit": 2}, "L016 major"),
    ({**MARKERS, "progress.require_eval_progress": True}, "L016 major"),
    ({**MARKERS, "progress.fallback_command": "search"}, "L016 major"),
    ({**MARKERS, "progress.no_progress_limit": 2}, "L016 minor"),
    ({"eval.command": ""}, "L017 major"),
    ({"learn": {}}, "L018 major"),
]


def test_list_rules_has_exactly_what_lint_finds(project):
    rules = [json.loads(line) for line in project.cli("list-rules", "--json").stdout.splitlines()]
    listed = {f"{rule['code']} {severity}" for rule in rules for severity in rule["severities"]}
    assert listed == {expected for _, expected in CASES if expected}
    assert [line.split()[0] for line in project.cli("list-rules").stdout.splitlines()] == [r["code"] for r in rules]


@pytest.mark.parametrize(("changes", "expected"), CASES)
def test_each_rule_fires_alone_with_a_fix(lint, changes, expected):
    result = lint(changes, "--json")
    findings = json.loads(result.stdout)["findings"]
    assert ", ".join(f"{each['code']} {each['severity']}" for each in findings) == expected
    assert all(each["fix"] and each["message"] for each in findings)
    assert result.exit_code == int(expected.endswith(("major", "critical")))
    assert not result.stderr


@pytest.mark.parametrize(
    ("left_out", "shown"),
    [
        ([], "A (100/100)"),
        (["goal", "skills.files"], "A (90/100)"),
        (["handback.owner"], "B (85/100)"),
        (["handback.owner", "handback.on"], "C (70/100)"),
        (["handback.owner", "handback.on", "goal"], "D (65/100)"),
        (["trigger.max_iterations", "budget.max_seconds"], "F (55/100)"),
        (list(COMPLETE), "F (0/100)"),
    ],
)
def test_score(lint, left_out, shown):
    assert shown in lint(dict.fromkeys(left_out), "--score").stdout


def test_fail_at(lint):
    assert lint({"goal": None}, "--fail-at", "minor").exit_code == 1
    assert lint({"handback.owner": None}, "--fail-at", "critical").exit_code == 0
    assert lint({}, "--fail-at", "severe").exit_code == 2


def test_folders_are_searched_and_a_broken_file_hides_no_other(project):
    for name in ("a/loop.toml", "b/c/night.loop.toml", "b/other.toml", "node_modules/x/loop.toml"):
        project.write(name, "")
    project.write("a/bad.loop.toml", "name = ")
    result = project.cli("lint", ".", "a", "--json")
    reports = [json.loads(line) for line in result.stdout.splitlines()]
    assert [(each["path"], each.get("loop")) for each in reports] == [
        ("a/bad.loop.toml", None),
        ("a/loop.toml", "a"),
        ("b/c/night.loop.toml", "night"),
    ]
    assert "a/bad.loop.toml: not valid TOML" in reports[0]["error"]
    assert result.exit_code == 2


@pytest.mark.parametrize(("path", "cause"), [(".", "holds no loop.toml"), ("gone.toml", "No such file")])
def test_nothing_to_lint_is_an_error(project, path, cause):
    result = project.cli("lint", path)
    assert result.exit_code == 2
    assert cause in result.stderr


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("trigger.max_iterations", "10", "without quotes, not '10'"),
        ("trigger.max_iterations", True, "whole number"),
        ("trigger.max_iterations", 0, "at least 1"),
        ("trigger.max_iterations", 2.5, "whole number"),
        ("budget.max_seconds", -1, "above 0"),
        ("budget.max_tokens", 10**400, "at most 10^15"),
        ("skills.files", "notes.md", "list of texts"),
        ("act.command", ["agent"], "text in quotes"),
        ("act.command", "agent 'oops", "no closing quotation"),
        ("act.command", "agent \0", "NUL"),
        ("act.command", "env X=1 bash -lc 'agent {prompt}'", "inside a script"),
        ("act.command", "bash -c -o pipefail 'agent {prompt}'", "inside a script"),
        ("act.command", "python3.12 -c 'ask(\"{prompt}\")'", "inside a script"),
        ("act.command", "python -c{prompt}", "inside a script"),
        ("act.command", "node --eval={prompt}", "inside a script"),
        ("act.command", "ssh builder agent {prompt}", "inside a script"),
        ("act.reports_usage", "yes", "true or false"),
        ("verify.error_pattern", "(", "not a regular expression"),
        ("verify.error_pattern", "a{99999999999999999999}", "not a regular expression"),
        ("eval", "pytest", "must be a table"),
    ],
    ids=lambda value: str(value)[:20].replace("\0", ""),
)
def test_a_wrong_value_gets_the_file_the_key_and_the_cause(lint, key, value, cause):
    result = lint({key: value})
    assert result.exit_code == 2
    assert f"loop.toml: {key} " in result.stderr
    assert cause in result.stderr


def test_a_number_too_long_to_print_is_still_a_clear_error(project):
    project.write("loop.toml", "name = 0x" + "f" * 5000)
    assert "name must be text" in project.cli("lint").stderr


@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        ({"budget.max_token": 5}, "Did you mean budget.max_tokens?"),
        ({"trigger.max_seconds": 5}, "Did you mean budget.max_seconds?"),
        ({"handback.on": ["needs_human"]}, "Did you mean needs-human?"),
        ({"verify.command": "pytest && ruff check"}, "without a shell"),
    ],
)
def test_what_would_be_ignored_gets_a_warning(lint, changes, warning):
    result = lint(changes)
    assert warning in result.stderr
    assert result.exit_code == 0


def test_the_files_text_cannot_steer_the_terminal(lint):
    output = lint({"skills.files": ["\x1b[2J[red]x"]}).stdout
    assert r"\x1b[2J[red]x" in output


@pytest.mark.parametrize("name", ["fix-tests", "loops/nächte 'x\" {y} \\ 😀"])
def test_init_writes_a_loop_with_no_findings(project, name):
    assert project.cli("init", name).exit_code == 0
    result = project.cli("lint", name, "--json")
    report = json.loads(result.stdout)
    assert (report["loop"], report["findings"], result.stderr) == (name.rpartition("/")[2], [], "")
    assert project.cli("run", name, "--dry-run").exit_code == 0
    assert project.cli("schedule", name).exit_code == 0


def test_the_trace_file_of_a_new_loop_is_private_and_out_of_git(project):
    project.write("README", "A project")
    project.commit_all()
    project.cli("init", "job")
    text = re.sub(r"(?m)^command = .*", 'command = "echo a secret"', project.read("job/loop.toml"))
    project.write("job/loop.toml", text)
    assert "uncommitted" not in project.cli("run", "job").stderr
    assert "a secret" in project.read("job/memory/trace.jsonl")
    assert (project.folder / "job/memory/trace.jsonl").stat().st_mode & 0o777 == 0o600
    assert "trace.jsonl" not in project.git("status", "--porcelain", "--untracked-files=all")


def test_init_overwrites_nothing(project):
    project.write("job/memory/ledger.md", "mine")
    result = project.cli("init", "job")
    assert (result.exit_code, project.read("job/memory/ledger.md")) == (2, "mine")
    assert not (project.folder / "job/loop.toml").exists()
    assert project.cli("init", "job/memory/ledger.md").exit_code == 2


@pytest.mark.parametrize("name", [".", "job", "loops/nightly/job"])
def test_a_new_loop_works_in_the_folder_where_it_was_made(project, name):
    project.cli("init", name)
    plan = json.loads(project.cli("run", name, "--dry-run", "--json").stdout)
    assert plan["folder"] == f"{project.folder}, in a new worktree"


def test_setting_a_misspelt_key_gets_a_warning(project):
    project.loop()
    assert "Did you mean budget.max_seconds?" in project.cli("set", "loop.toml", "budget.max_second=5").stderr
