import subprocess
import sys

import pytest

from otel_loopguard import Budget, Policy, PolicyError, feedback
from otel_loopguard._journal.journal import Journal
from otel_loopguard._journal.runs import finished_runs
from tests.journal.lines import finished, line, metrics, objects, run
from tests.support.rig import trace_id

STOP = {"decision": "stop", "reason": "stalled"}


@pytest.fixture
def loops(journal):
    journal.write_text(finished("a1", traceId="t") + finished("a2", traceId="t") + line("loop_end", "b 1", **STOP))


def outcomes(journal):
    return {loop["loopId"]: (loop["success"], loop["markedRight"]) for loop in objects(journal, "status", "--all")}


def test_the_latest_wins_whether_it_names_the_trace_or_the_loop(journal, loops):
    for arguments in (["a1", "--success"], ["t", "--failure"], ["a2", "--success"], ["b", "--wrong", "--failure"]):
        assert run(journal, "feedback", *arguments).exit_code == 0
    assert outcomes(journal) == {"a1": (False, None), "a2": (True, None), "b 1": (False, False)}
    assert "the run failed, and the stop was wrong" in run(journal, "metrics", "b").stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["zz", "--success"], "no loop or trace 'zz'"),
        (["a1", "zz", "--success"], "no loop or trace 'zz'"),
        (["a", "--success"], "fits several"),
        (["a1", "--wrong"], "has no stop"),
        (["a1"], "Give --success"),
        (["--success"], "Give the id"),
        (["a1", "--success", "--failure"], "only one"),
        (["--file", "missing", "--success"], "Cannot read missing"),
    ],
)
def test_a_mistake_is_named_and_adds_nothing(journal, loops, arguments, cause):
    before, result = journal.read_text(), run(journal, "feedback", *arguments)
    assert (result.exit_code, cause in result.stderr, journal.read_text()) == (2, True, before)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "a1\na2 failure\n\n# a comment\nb 1 failure WRONG\ngone\n",
        'a1,success\r\n"a2", failure\r\nb 1,failure,wrong\r\ngone,\r\n',
        "note;Loop ID;success;right\nfine, really;a1;TRUE;\n;a2;0;\n;b 1;no;no\n;gone;1;\n",
        "Runs, by outcome\n\nid;outcome;stop\n;;\na1;success\na2;failure\nb 1;failure;wrong\ngone\n",
        "trace_id\toutcome\tstop\na1\tsuccess\na2\tfailure\nb 1\tfailure\twrong\ngone\n",
    ],
)
def test_many_ids_from_a_file(journal, loops, tmp_path, text, encoding):
    (file := tmp_path / "ids").write_bytes(text.encode(encoding))
    assert objects(journal, "feedback", "--file", str(file), "--success") == [{"added": 3, "skipped": 1}]
    assert outcomes(journal) == {"a1": (True, None), "a2": (False, None), "b 1": (False, False)}


@pytest.mark.parametrize("second", ["a2,sucess", "a2", "a2 success failure"])
def test_a_line_that_is_unclear_is_named(journal, loops, tmp_path, second):
    (file := tmp_path / "ids").write_text(f"a1,success\n{second}\n")
    assert "line 2: " in run(journal, "feedback", "--file", str(file)).stderr
    assert "feedback" not in journal.read_text()


def test_the_function_uses_the_processors_journal_even_before_the_run_is_written(rig, journal):
    with rig.span() as request:
        feedback(trace_id(request), success=True)
        with rig.agent():
            rig.step("read")
    rig.guard.force_flush()
    assert metrics(journal, "helper")["success"] is True


@pytest.mark.parametrize(
    ("about", "options"),
    [
        ("a", {}),
        ("", {"success": True}),
        (None, {"success": True}),
        ("a", {"right": "no"}),
        ("a", {"right": True, "journal": "."}),
    ],
)
def test_the_function_refuses_what_makes_no_sense(journal, about, options):
    with pytest.raises(PolicyError):
        feedback(about, **{"journal": journal} | options)
    assert not journal.exists()


def test_finished_runs_have_their_steps_outcomes_and_whether_they_were_cut_short(make_rig, journal):
    limited = Policy(budget=Budget(max_tokens=200))
    rig = make_rig(
        Policy(loops={"cut": limited, "watched": Policy(mode="observe", budget=limited.budget)}), journal=journal
    )
    for name in ("free", "cut", "watched"):
        with rig.agent(name) as span:
            for number in range(3):
                rig.step("read", {"page": number}, f"page {number}")
    feedback(f"{trace_id(span):032X}", success=False)
    with rig.agent("unfinished"), Journal(journal) as opened:
        rig.step("read")
        rig.guard.force_flush()
        runs = list(finished_runs(opened))
    assert [(each.name, each.was_cut_short, each.was_enforced, each.success) for each in runs] == [
        ("free", False, True, None),
        ("cut", True, True, None),
        ("watched", False, False, False),
    ]
    assert all(each.is_whole and [step.tokens for step in each.steps] == [110] * 3 for each in runs)


def test_a_run_that_was_let_go_on_is_not_an_enforced_one(make_rig, journal):
    rig = make_rig(Policy(unenforced_share=1), journal=journal)
    with rig.agent():
        rig.step("read")
    rig.guard.force_flush()
    with Journal(journal) as opened:
        assert [each.was_enforced for each in finished_runs(opened)] == [False]


def test_a_pipe_takes_no_feedback():
    command = [sys.executable, "-m", "otel_loopguard", "feedback", "a", "--success", "--journal", "/dev/stdin"]
    result = subprocess.run(command, input=finished("a"), capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (2, "")
    assert "must be a file" in result.stderr
