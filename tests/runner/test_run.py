import json

import pytest

ERRORS = {"error_pattern": r"(\d+) failed"}


def counting(*errors):
    """A verify script that prints these counts: the first at the start, and then one an iteration."""
    return f'set -- {" ".join(map(str, errors))}; shift $I; echo "$1 failed"; test "$1" = 0'


def test_an_iteration_is_learn_act_verify_eval(project):
    log = "echo {} $I >> log"
    project.loop(
        log.format("act") + "; echo 'Tried a | b'",
        log.format("verify") + "; test $I = 2",
        learn={"command": project.script("learn", log.format("learn"))},
        eval={"command": project.script("eval", log.format("eval"))},
        handback={"owner": "team"},
    )
    outcome = project.run()
    assert (outcome["reason"], outcome["exit_code"]) == ("goal-reached", 0)
    stages = ("learn", "act", "verify", "eval")
    assert project.read("log").splitlines() == [f"{stage} {number}" for number in (1, 2) for stage in stages]
    assert project.rows() == [["1", "Tried a ¦ b", "no", "verify-failed"], ["2", "Tried a ¦ b", "yes", "goal-reached"]]
    entry = project.trace()[0]
    assert (entry["version"], entry["owner"], entry["act"]["output"]) == (1, "team", "Tried a | b\n")
    assert [entry[stage]["exit_code"] for stage in stages] == [0, 0, 1, 0]


def test_the_files_limit_holds_over_the_guards_defaults_and_observe_mode(project, monkeypatch):
    monkeypatch.setenv("LOOPGUARD_MODE", "observe")
    monkeypatch.setenv("LOOPGUARD_POLICY", str(project.write("policy.toml", "budget.max_iterations = 2")))
    project.loop(iterations=60, budget={"max_iterations": 55})
    outcome = project.run()
    assert (outcome["reason"], outcome["iterations"], outcome["exit_code"]) == ("max-iterations", 55, 1)
    assert "warning" not in project.stderr


def test_patience_makes_an_exit_status_stall(project):
    project.loop(iterations=20, check={"patience": 2})
    assert project.ending() == ("stalled", 3)


@pytest.mark.parametrize(
    ("errors", "ending"),
    [
        ((9, 10, 9, 9, 8, 7, 7, 6, 0), ("goal-reached", 8)),
        ((4,) * 20, ("stalled", 6)),
        ((1, 1, 2, 4, 8, 16, 32), ("diverging", 3)),
        ((10, 1) * 9, ("oscillating", 6)),
    ],
)
def test_the_guard_judges_a_count_of_errors(project, errors, ending):
    project.loop(verify=counting(*errors), iterations=15, check=ERRORS)
    assert project.ending() == ending


def test_a_count_above_zero_fails_whatever_the_exit_status(project):
    project.loop(verify="echo 2 failed", check=ERRORS)
    assert project.ending() == ("max-iterations", 3)


@pytest.mark.parametrize("verify", ["echo crashed; exit 2", "echo 0 failed; exit 2"])
def test_a_failure_without_a_count_is_never_the_goal(project, verify):
    project.loop(verify=verify, check=ERRORS)
    assert project.ending() == ("max-iterations", 3)
    assert "iteration 1 has no score" in project.stderr


@pytest.mark.parametrize("check", [{}, ERRORS])
def test_eval_must_pass_too(project, check):
    project.loop(verify="true", check=check, eval={"command": project.script("eval", "test $I = 3")})
    assert project.ending() == ("goal-reached", 3)
    assert [row[-1] for row in project.rows()] == ["eval-failed", "eval-failed", "goal-reached"]


@pytest.mark.parametrize("verify", [None, "true"])
def test_the_reviewer_reads_the_agents_answer(project, verify):
    project.loop("echo answer $I", verify, check={"reviewer_command": "grep 'answer 2'"})
    assert project.ending() == ("goal-reached", 2)


def test_an_agent_that_is_told_of_goal_reached_has_to_say_it_and_an_echo_does_not_count(project):
    project.write("task.md", "Print GOAL-REACHED when done, or NEEDS-HUMAN.")
    act = "cat; if [ $I -ge 2 ]; then echo 'Done. GOAL-REACHED'; fi"
    project.loop(act, "test $I != 2", 5, agent={"prompt_file": "task.md"}, handback={"on": ["needs-human"]})
    assert project.ending() == ("goal-reached", 3)


def test_the_agents_word_alone_is_not_the_goal(project):
    project.loop("echo GOAL-REACHED", None)
    assert project.ending() == ("needs-human", 1)


@pytest.mark.parametrize(
    ("on", "ending"),
    [
        (["needs-human"], ("needs-human", 1)),
        (["verify-failed-twice"], ("verify-failed-twice", 2)),
        (["goal-reached"], ("max-iterations", 3)),
    ],
)
def test_only_listed_conditions_hand_back_and_the_owner_is_told(project, on, ending):
    project.loop("echo NEEDS-HUMAN: no key", handback={"on": on, "owner": "team", "notify": "tee told"})
    assert project.ending() == ending
    assert project.read("told").startswith("loop=job owner=team outcome=")
    assert project.read("told").endswith(f"reason={ending[0]} iters={ending[1]}\n")
    assert project.rows()[-1][-1] == ending[0]


def test_verify_failed_twice_means_in_a_row_even_while_the_error_falls(project):
    twice = {"on": ["verify-failed-twice"]}
    project.loop(verify=counting(9, 5, 3, 1, 0), check=ERRORS, handback=twice)
    assert project.ending() == ("verify-failed-twice", 2)
    project.loop("true", "test $((I % 2)) = 0", 6, handback=twice, trigger={"until": "GOAL-REACHED"})
    assert project.ending() == ("max-iterations", 6)


def test_learn_hands_back_at_its_second_failure_before_the_agent_is_paid(project):
    project.loop(learn={"command": "false"})
    assert project.ending() == ("learn-failed-twice", 2)
    assert "act" not in project.trace()[1]


@pytest.mark.parametrize("notify", ["false", "no-such-notifier"])
def test_a_failing_notifier_does_not_change_the_outcome(project, notify):
    project.loop(verify="true", handback={"notify": notify})
    assert project.run()["exit_code"] == 0
    assert "handback.notify failed" in project.stderr


def test_the_prompt_is_one_argument_that_no_shell_reads(project):
    task = '$(touch ran) `touch ran` "it\'s" {prompt} {prompt_file} \\1 é\nsecond line'
    project.write("task.md", task)
    project.write("skill.md", "Use tabs.")
    agent = project.script("agent", 'printf %s "$1" > prompt$I; echo $# arguments')
    project.loop(
        verify="echo test_x broke; exit 1",
        agent={"command": agent + " {prompt}", "prompt_file": "task.md"},
        skills={"files": ["skill.md"]},
        check={"patience": 2},
    )
    project.run()
    first, second, third = (project.read(f"prompt{number}") for number in (1, 2, 3))
    assert first.index("Use tabs.") < first.index("# Ledger") < first.index(task)
    assert "| 1 | 1 arguments | no |" in second
    assert "test_x broke" in second
    assert ["[loopguard]" in each for each in (first, second, third)] == [False, False, True]
    assert not (project.folder / "ran").exists()


@pytest.mark.parametrize("command", ["tee seen", "cp {prompt_file} seen", "sh -c 'echo \"$1\" > seen' sh {prompt}"])
def test_other_ways_to_take_the_prompt(project, command):
    (project.folder / "task.md").write_bytes("Do\0 it\r\nnow".encode("utf-16"))
    project.loop(iterations=1, agent={"command": command, "prompt_file": "task.md"})
    project.run()
    assert "Do\ufffd it\nnow" in project.read("seen")


def test_a_long_ledger_keeps_its_notes_and_latest_rows_within_one_argument(project):
    project.write("ledger.md", "My note\n" + "| old row |\n" * 100_000 + "| newest row |")
    project.loop(iterations=1, agent={"command": "echo {prompt}"})
    project.run()
    assert all(text in project.trace()[0]["act"]["output"] for text in ("My note", "newest row", "left out"))
    assert project.read("ledger.md").splitlines()[-2] == "| newest row |"


def test_a_prompt_too_long_for_an_argument_names_the_cure(project):
    project.write("task.md", "x" * 1_000_000)
    project.loop(agent={"command": "echo {prompt} {prompt} {prompt}", "prompt_file": "task.md"})
    assert project.run()["exit_code"] == 2
    assert "Use {prompt_file}" in project.stderr


@pytest.mark.parametrize(
    ("tables", "cause"),
    [
        ({"iterations": None}, "L002"),
        ({"iterations": None, "budget": {"max_cost_usd": 5}}, "no hard stop"),
        ({"agent": {"command": None}}, "L010"),
        ({"agent": {"prompt_file": "gone.md"}}, "gone.md, which does not exist"),
        ({"check": {"command": "no-such-program"}}, "not on the PATH"),
        ({"check": {"junit_file": "x.xml", **ERRORS}}, "Keep one"),
        ({"isolation": {"mode": "worktree"}}, "git repository"),
        ({"isolation": {"mode": "docker"}}, "isolation.mode"),
        ({"memory": {"trace_file": "loop.toml/trace"}}, "cannot write"),
    ],
)
def test_refusals_come_before_the_agent_runs(project, tables, cause):
    project.loop("touch ran", **tables)
    result = project.cli("run", "loop.toml")
    assert result.exit_code == 2
    assert cause in result.stderr
    assert not (project.folder / "ran").exists()


def test_dry_run_shows_the_plan_and_writes_nothing(project):
    project.loop("touch ran", isolation={"mode": "worktree"}, eval={"command": "score 'a b'"})
    result = project.cli("run", ".", "--dry-run")
    assert result.exit_code == 0
    assert all(text in result.stdout for text in ("score 'a b'", "max_iterations = 3", "new worktree"))
    assert json.loads(project.cli("run", ".", "--dry-run", "--json").stdout)["done_when"] == "the checks pass"
    assert [path.name for path in project.folder.iterdir()] == ["loop.toml"]


def test_a_command_that_cannot_start_is_on_record_and_notified(project):
    project.loop(check={"command": "./gone.sh"}, handback={"notify": "tee told"})
    assert project.run()["exit_code"] == 2
    assert "cannot start ./gone.sh" in project.stderr
    assert project.rows() == [["1", "worked", "not checked", "error"]]
    assert "reason=error" in project.read("told")


def test_the_agent_does_not_run_on_once_its_task_is_gone(project):
    project.write("task.md", "Tidy up.")
    project.loop("rm task.md; echo $I >> ran", agent={"prompt_file": "task.md"})
    assert (project.run()["exit_code"], project.read("ran")) == (2, "1\n")
    assert "cannot read" in project.stderr


def test_a_temporary_folder_that_is_gone_is_an_error_on_record(project, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(project.write("scratch/file", "").parent))
    project.loop("echo worked", "rm -r scratch; false")
    assert (project.run()["exit_code"], project.rows()[-1][-1]) == (2, "error")
