import os
import signal
import subprocess
import sys
import time

import pytest

# The agent waits for a child of its own, as real ones do.
HANGS = "echo Started; sleep 100 & echo $! > pid.new; mv pid.new pid; wait"


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def state_of(pid):
    state = subprocess.run(
        ["sh", "-c", "cat /proc/$0/stat || ps -o state= -p $0", str(pid).strip()],
        capture_output=True,
        text=True,
    ).stdout
    return state.rpartition(")")[2].strip()[:1]


def has_ended(project):
    return state_of(project.read("pid")) in ("", "Z")


def test_the_time_limit_goes_by_the_clock(project):
    project.loop("exec sleep 1000", budget={"max_seconds": 0.3})
    assert project.run()["reason"] == "budget-exceeded"


@pytest.mark.usefixtures("an_hour_passes")
def test_the_time_limit_ends_a_whole_group_that_ignores_sigterm(project):
    project.loop(f"trap '' TERM; {HANGS}", iterations=None, budget={"max_seconds": 600})
    outcome = project.run()
    assert (outcome["reason"], outcome["exit_code"]) == ("budget-exceeded", 1)
    wait_until(lambda: has_ended(project))
    assert project.rows() == [["1", "Started", "not checked", "budget-exceeded"]]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_group_and_leaves_the_records_whole_and_no_run_overlaps(project, number):
    project.loop(f"if [ $I = 2 ]; then {HANGS}; fi", handback={"notify": "tee told"})
    with project.start() as process:
        try:
            wait_until((project.folder / "pid").exists)
            second = project.cli("run", ".")
        finally:
            process.send_signal(number)
        _, stderr = process.communicate(timeout=60)
    assert (process.returncode, "Traceback" in stderr) == (128 + number, False)
    assert (second.exit_code, "already running" in second.stderr) == (2, True)
    wait_until(lambda: has_ended(project))
    assert [row[-1] for row in project.rows()] == ["verify-failed", "interrupted"]
    assert [entry["outcome"] for entry in project.trace()] == ["verify-failed", "interrupted"]
    assert "reason=interrupted" in project.read("told")


@pytest.mark.parametrize("wrapper", ["", "timeout 100"], ids=["in its group", "in another group"])
def test_the_agent_dies_with_a_killed_runner_and_the_next_run_starts(project, wrapper):
    project.loop(f"trap '' TERM HUP; test -f pid || {wrapper} {project.script('inner', HANGS)}", "true")
    with project.start() as process:
        try:
            wait_until((project.folder / "pid").exists)
        finally:
            process.kill()
    wait_until(lambda: has_ended(project))
    wait_until(lambda: project.cli("run", ".").exit_code == 0)


@pytest.mark.usefixtures("an_hour_passes")
def test_the_time_limit_ends_a_child_in_another_group(project):
    project.loop(f"timeout 100 {project.script('inner', HANGS)}; true", budget={"max_seconds": 600})
    assert project.ending() == ("budget-exceeded", 1)
    wait_until(lambda: has_ended(project))


@pytest.mark.parametrize("tidying", ["git stash -uq", "git clean -fdxq", "rm -rf .git .loop*"])
def test_the_agent_cannot_tidy_the_lock_away(project, monkeypatch, tidying):
    project.loop(f"test -f pid && exit; {tidying}; {HANGS}")
    project.commit_all()
    with project.start() as process:
        try:
            wait_until((project.folder / "pid").exists)
            monkeypatch.setenv("TMPDIR", str(project.folder))
            second = project.cli("run", ".")
        finally:
            process.terminate()
    assert (second.exit_code, "already running" in second.stderr) == (2, True)


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_a_closed_terminal_exits_129(project, options):
    project.loop(HANGS)
    window, terminal = os.openpty()
    # The first terminal that a session's leader opens becomes its own.
    attach = f'exec "$@" <>{os.ttyname(terminal)} >&0 2>&0'
    command = ["sh", "-c", attach, "sh", sys.executable, "-m", "otel_loopguard", "run", ".", *options]
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup, the child would ignore it
    with subprocess.Popen(command, start_new_session=True) as process:
        try:
            wait_until((project.folder / "pid").exists)
        finally:
            signal.signal(signal.SIGHUP, before)
            os.close(terminal)
            os.close(window)
    assert (process.returncode, project.rows()[0][-1]) == (129, "interrupted")


@pytest.mark.parametrize("wrapper", ["", "timeout 100"], ids=["in its group", "in another group"])
def test_ctrl_z_suspends_the_agent_too(project, wrapper):
    project.loop(f"{wrapper} {project.script('inner', HANGS)}; true")
    # As in a shell, the job has a process group of its own, and SIGTSTP is not ignored.
    job = "import os, runpy, signal; os.setpgrp(); signal.signal(signal.SIGTSTP, signal.SIG_DFL); runpy.run_module"
    with subprocess.Popen(
        [sys.executable, "-c", f"{job}('otel_loopguard', run_name='__main__')", "run", "."]
    ) as runner:
        try:
            wait_until((project.folder / "pid").exists)
            pids = runner.pid, project.read("pid")
            for _ in range(2):
                runner.send_signal(signal.SIGTSTP)
                wait_until(lambda: {*map(state_of, pids)} == {"T"})
                runner.send_signal(signal.SIGCONT)
                wait_until(lambda: {*map(state_of, pids)} <= {"R", "S"})
        finally:
            runner.kill()
    wait_until(lambda: has_ended(project))


def test_a_child_left_in_the_background_does_not_hold_the_loop(project):
    project.loop(HANGS.removesuffix("; wait"), "true")
    assert project.ending() == ("goal-reached", 1)
    wait_until(lambda: has_ended(project))


def test_endless_or_binary_output_is_bounded_and_stays_text(project):
    project.loop(
        r"printf '\377\033]0;x\007first\n'; yes | head -c 20000000; echo NEEDS-HUMAN", handback={"on": ["needs-human"]}
    )
    assert project.ending() == ("needs-human", 1)
    assert len(project.trace()[0]["act"]["output"]) < 1_200_000
    assert "first" in project.stderr
    assert "\x1b" not in project.stderr + project.read("ledger.md")


DIES_AS_THE_AGENT_STARTS = """
import os, pathlib, subprocess, time
from otel_loopguard._commands.app import main

class Popen(subprocess.Popen):
    def __init__(self, words, **options):
        super().__init__(words, **options)
        if os.fsdecode(words[-1]).endswith("act.sh"):
            while not pathlib.Path("pid").exists():
                time.sleep(0.01)
            os.kill(os.getpid(), 9)

subprocess.Popen = Popen
main()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_the_agent_dies_with_a_runner_that_has_not_yet_learnt_its_id(project):
    project.loop(HANGS)
    assert subprocess.run([sys.executable, "-c", DIES_AS_THE_AGENT_STARTS, "run", "."]).returncode == -signal.SIGKILL
    wait_until(lambda: has_ended(project))
