import re

import pytest
from typer.testing import CliRunner

from otel_loopguard._commands.app import app
from tests.journal.lines import finished, fresh, line, metrics, objects, run
from tests.support.rig import trace_id

COMMANDS = [["status"], ["metrics", "a"], ["graph"], ["history"], ["prune"]]
NASTY = '[red]x[/] \x1b[2J\n"]-->evil<b>#1;`%%{init}'


def test_status_lists_active_loops_and_all_lists_the_rest(journal):
    journal.write_text(finished("done-1", orchestratorId="old") + fresh("loop_start", "f" * 32, orchestratorId="new"))
    assert [loop["orchestratorId"] for loop in objects(journal, "status")] == ["new"]
    table = run(journal, "status").stdout
    assert re.search(r"new +running", table)
    assert "f" * 32 in table
    assert "done-1" not in table
    assert "done-1" in run(journal, "status", "--all").stdout


def test_a_long_list_has_each_loop_once(journal):
    ids = [f"job-{number}" for number in range(501)]
    journal.write_text(finished("done") + "".join(fresh("loop_start", each, orchestratorId="x") for each in ids))
    table = run(journal, "status").stdout
    assert re.findall(r"job-\d+", table) == ids
    assert table.endswith("--all also lists the 1 loop that ended.\n")


def test_the_file_comes_from_the_environment(journal):
    journal.write_text(finished("a"))
    result = CliRunner().invoke(app, ["history"], env={"LOOPGUARD_JOURNAL": str(journal)})
    assert "loop_end" in result.stdout


@pytest.mark.parametrize("command", COMMANDS)
def test_bad_input_exits_2_and_names_the_cause(journal, command):
    results = {"LOOPGUARD_JOURNAL": CliRunner().invoke(app, command), "No such file": run(journal, *command)}
    results["Is a directory"] = run(journal.parent, *command)
    journal.write_text("name,tokens\nwork,5\n")
    results["is not a journal"] = run(journal, *command)
    for cause, result in results.items():
        assert (result.exit_code, result.stdout) == (2, "")
        assert cause in result.stderr
    assert journal.read_text() == "name,tokens\nwork,5\n"


@pytest.mark.parametrize("command", ["status", "graph", "history"])
def test_an_empty_journal_is_fine(journal, command):
    journal.touch()
    assert objects(journal, command) == []
    assert "yet" in run(journal, command).stdout


def test_metrics_for_people(rig, journal):
    with rig.named("fix-tests"):
        for error in (4, 2, 0):
            rig.chat(tokens=990, **{"gen_ai.usage.cost": 0.5})
            rig.iteration(error)
    rig.guard.force_flush()
    text = run(journal, "metrics", "fix-tests").stdout
    for fact in ("3 succeeded, 0 failed, 0 timed out", "100%", "3,000 (1,000 per iteration)", "$1.50", "a minute"):
        assert fact in text
    assert re.search(r"3 +0 +TARGET_MET .* best, stop: target_met", text)


def test_metrics_finds_a_loop_by_prefix_name_or_trace(journal):
    journal.write_text(finished("abc1", 9, orchestratorId="job", traceId="t1") + finished("abd2", orchestratorId="job"))
    assert [metrics(journal, each)["loopId"] for each in ("abc", "t1", "job")] == ["abc1", "abc1", "abd2"]
    assert len(metrics(journal, "abc")["trajectory"]) == 1
    assert "fits 2 loops" in run(journal, "metrics", "ab").stderr
    assert run(journal, "metrics", "zzz").exit_code == 2


def test_history_gives_the_latest_lines_as_written(journal):
    journal.write_text("".join(line("iteration", iterationNum=number, metadata={"k": 1}) for number in range(30)))
    assert [record["iterationNum"] for record in objects(journal, "history", "2")] == [28, 29]
    assert [record["metadata"] for record in objects(journal, "history")] == [{"k": 1}] * 20
    assert run(journal, "history", "0").exit_code == 2


def test_graph_as_a_tree_and_as_mermaid(journal):
    journal.write_text(
        line("loop_start", orchestratorId="lead")
        + line("iteration", workerId="coder", tokensUsed=5) * 2
        + line("loop_start", "b", orchestratorId="review_all", parentLoopId="a")
        + line("iteration", "b", workerId="lead", status="failed")
    )
    assert run(journal, "graph").stdout.splitlines() == [
        "lead  1 loop, 2 iterations, 10 tokens",
        "├── coder  2 iterations, 10 tokens",
        "└── review_all  1 iteration, 1 unsuccessful",
        "    └── lead  1 iteration, 1 unsuccessful, its workers are listed elsewhere",
    ]
    assert run(journal, "graph", "--mermaid").stdout.splitlines() == [
        "flowchart LR",
        '    n0["lead"]',
        '    n1["review_all"]',
        '    n2["coder"]',
        "    n0 -->|2| n2",
        "    n0 -->|1| n1",
        "    n1 -->|1| n0",
    ]


@pytest.mark.parametrize("command", [["status", "--all"], ["metrics", "a"], ["graph"], ["history"]])
def test_users_text_stays_text_in_the_terminal(journal, command):
    fields = dict.fromkeys(["orchestratorId", "workerId", "reason", "message", "state", "error", "outputRef"], NASTY)
    fields |= {"evidence": {NASTY: NASTY}, "tools": [NASTY], "value": 1, "traceId": NASTY}
    journal.write_text("".join(line(event, **fields) for event in ("loop_start", "iteration", "loop_end")))
    output = run(journal, *command).stdout
    assert "[red]x[/]" in output
    assert "\x1b" not in output


def test_users_text_stays_text_in_mermaid(journal):
    journal.write_text(line("loop_start", orchestratorId=NASTY) + line("iteration", workerId="_direction TB_"))
    _, orchestrator, worker, _ = run(journal, "graph", "--mermaid").stdout.splitlines()
    label = re.fullmatch(r' +n0\["((?:[\w /-]|#\d+;)+)"\]', orchestrator)[1]
    assert re.sub(r"#(\d+);", lambda code: chr(int(code[1])), label) == re.sub("[\x1b\n]", "\ufffd", NASTY)
    assert worker == '    n1["#95;direction#32;TB#95;"]'


def test_an_agents_rows_show_its_steps_and_no_trend(rig, journal):
    with rig.agent() as span:
        for _ in range(6):
            rig.step("search", result="nothing", is_error=True)
    rig.guard.force_flush()
    listed, shown = run(journal, "status", "--all").stdout, run(journal, "metrics", "helper").stdout
    assert all(fact in listed for fact in ("6 steps", "6 failed, last search", f"{trace_id(span):032x}"))
    assert re.search(r"Tool calls +6", shown)
    assert not re.search("INIT|Success rate|teration", listed + shown)


def test_numbers_are_not_rounded_into_others(journal):
    values = [0.5, 1500.1004, 0.9999997]
    journal.write_text("".join(line("iteration", value=each, costUsd=0.000008, status="success") for each in values))
    shown = run(journal, "metrics", "a").stdout + run(journal, "history").stdout
    assert [shown.count(text) for text in ("1500.1004", "0.9999997", "$0.000024")] == [2, 2, 1]
