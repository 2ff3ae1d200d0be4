import pytest

VARIABLES = "echo $LOOPFORGE_NO_PROGRESS_ROUNDS/$LOOPFORGE_NO_PROGRESS_LIMIT/$LOOPFORGE_FALLBACK_DUE_NEXT >> seen"


@pytest.fixture
def open_ended(project):
    def define(act="true", on=("no-progress",), fallback=None, evaluate=None, iterations=8, **progress):
        progress = {"markers": ["BETTER"], "no_progress_limit": 3, **progress}
        progress["fallback_command"] = fallback and project.script("fallback", f"echo $I >> fell-back; {fallback}")
        evaluation = {"command": evaluate and project.script("eval", evaluate)}
        project.loop(act, "true", iterations, progress=progress, handback={"on": on}, eval=evaluation)
        return project.ending()

    return define


@pytest.mark.parametrize("limit", [1, 2, 3, 7])
def test_the_limit_is_exact(open_ended, limit):
    assert open_ended(no_progress_limit=limit) == ("no-progress", limit)


@pytest.mark.parametrize(
    ("line", "iterations"),
    [("BETTER: by 3", 5), ("  BETTER", 5), ("NO-BETTER", 3), ("BETTERMENT", 3), ("it is BETTER", 3), ("BETTER-NOT", 3)],
)
def test_a_marker_starts_a_line_and_starts_the_count_again(open_ended, line, iterations):
    assert open_ended(f"if [ $I = 2 ]; then echo Well; echo '{line}'; fi") == ("no-progress", iterations)


def test_the_fallback_runs_once_a_window_and_commands_see_it_coming(open_ended, project):
    assert open_ended(VARIABLES, fallback="true", iterations=7) == ("max-iterations", 7)
    assert project.read("fell-back").split() == ["3", "6"]
    assert project.read("seen").split() == ["0/3/0", "1/3/0", "2/3/1"] * 2 + ["0/3/0"]


def test_a_fallback_that_finds_nothing_hands_back(open_ended):
    fallback = "if [ $I = 3 ]; then echo BETTER; fi"
    assert open_ended(fallback=fallback, stop_after_fallback_no_progress=True) == ("no-progress", 6)


def test_no_progress_is_only_recorded_unless_it_is_listed(open_ended, project):
    assert open_ended(on=[], fallback="true", stop_after_fallback_no_progress=True) == ("max-iterations", 8)
    assert [row[0] for row in project.rows() if row[-1] == "no-progress"] == ["3", "6"]


def test_eval_may_be_the_only_judge_of_progress(open_ended):
    evaluate = "if [ $I = 1 ]; then echo BETTER; fi"
    assert open_ended("echo BETTER", evaluate=evaluate, require_eval_progress=True) == ("no-progress", 4)


def test_needs_human_may_have_to_wait_for_progress(open_ended):
    act = "echo NEEDS-HUMAN; if [ $I = 2 ]; then echo BETTER; fi"
    assert open_ended(act, on=["needs-human"], require_before_handback=True) == ("needs-human", 2)


def test_the_agent_can_end_it(open_ended):
    assert open_ended("if [ $I = 3 ]; then echo GOAL-REACHED; fi") == ("goal-reached", 3)


def test_a_falling_count_is_progress(project):
    project.loop(
        verify="echo $((I < 3 ? 9 - I : 6)) failed; exit 1",
        iterations=20,
        check={"error_pattern": r"(\d+) failed"},
        progress={"no_progress_limit": 2},
        handback={"on": ["no-progress"]},
    )
    assert project.ending() == ("no-progress", 5)


def test_the_agents_own_marker_does_not_let_it_hand_back_where_only_eval_counts(open_ended):
    keys = {"require_eval_progress": True, "require_before_handback": True}
    evaluate = "if [ $I = 2 ]; then echo BETTER; fi"
    assert open_ended("echo BETTER; echo NEEDS-HUMAN", ["needs-human"], evaluate=evaluate, **keys) == ("needs-human", 2)
