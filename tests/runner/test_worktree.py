import pytest

WORKTREE = {"mode": "worktree"}


def errors_by_iteration(project, start, *errors, **tables):
    project.write("errors", f"{start}\n")
    act = f'set -- x {" ".join(map(str, errors))}; shift $I; echo "$1" > errors; echo Set $1'
    verify = 'echo "$(cat errors) failed"; grep -qx 0 errors'
    project.loop(act, verify, len(errors), isolation=WORKTREE, check={"error_pattern": r"(\d+) failed"}, **tables)
    project.commit_all()


def test_the_branch_is_at_the_best_commit_and_the_users_tree_is_as_it_was(project):
    errors_by_iteration(project, 5, 4, 2, 3)
    project.write("errors", "staged")
    project.git("add", "errors")
    project.write("errors", "mine")
    project.write("untracked", "mine")
    outcome = project.run()
    assert project.git("show", f"{outcome['branch']}:errors") == "2"
    assert project.git("rev-parse", outcome["branch"]) == outcome["best_commit"] == project.trace()[1]["commit"]
    subjects = project.git("log", "--format=%s", outcome["last_branch"]).splitlines()
    assert subjects == ["job, iteration 3: Set 3", "job, iteration 2: Set 2", "job, iteration 1: Set 4", "start"]
    assert (project.read("errors"), project.read("untracked"), project.git("show", ":errors")) == (
        "mine",
        "mine",
        "staged",
    )
    assert project.git("log", "--format=%s%d", "HEAD") == "start (HEAD -> main)"
    assert len(project.git("worktree", "list").splitlines()) == 1
    assert "uncommitted" in project.stderr


def test_the_start_wins_when_every_iteration_is_worse(project):
    errors_by_iteration(project, 1, 3, 2)
    outcome = project.run()
    assert (outcome["best_iteration"], project.git("show", f"{outcome['branch']}:errors")) == (0, "1")
    assert "uncommitted" not in project.stderr


@pytest.mark.parametrize(("verify", "best"), [("false", 3), ("test $I != 3", 2)])
def test_without_a_count_the_best_is_the_latest_to_pass_or_else_the_latest(project, verify, best):
    project.loop("echo $I > work", verify, isolation=WORKTREE, trigger={"until": "GOAL-REACHED"})
    project.commit_all()
    assert project.git("show", f"{project.run()['branch']}:work") == str(best)


def test_an_agent_that_uses_git_loses_nothing_and_hooks_do_not_run(project):
    git = "git -c user.name=a -c user.email=a@localhost"
    act = f"""case $I in
        1) echo 1 > one; git add one; {git} commit --no-gpg-sign -qnm mine;;
        2) git checkout -q other;;
        3) rm .git; echo 3 > three;;
    esac"""
    project.loop(act, isolation=WORKTREE)
    project.commit_all()
    project.git("branch", "other")
    project.git("config", "commit.gpgsign", "true")
    project.write(".git/hooks/pre-commit", "#!/bin/sh\nexit 1").chmod(0o755)
    outcome = project.run()
    assert outcome["reason"] == "max-iterations"
    assert project.git("show", f"{outcome['branch']}:three") == "3"
    assert "mine" in project.git("log", "--format=%s", outcome["branch"]).splitlines()
    assert project.git("rev-parse", "other") == project.git("rev-parse", "main")


def test_a_git_hooks_variables_do_not_lead_back_to_the_users_tree(project, monkeypatch):
    project.loop("touch new; git add new", "true", isolation=WORKTREE)
    project.commit_all()
    with monkeypatch.context() as patch:
        patch.setenv("GIT_DIR", str(project.folder / ".git"))
        patch.setenv("GIT_INDEX_FILE", str(project.folder / ".git/index"))
        assert project.ending() == ("goal-reached", 1)
    assert project.git("ls-files") == "loop.toml"


def test_a_new_loop_works_before_it_is_committed_and_its_report_stays_out(project, monkeypatch):
    project.write("code", "broken")
    project.commit_all()
    agent = """echo fixed > code; echo '{"type": "result", "result": "Fixed", "total_cost_usd": 0.1}'"""
    tests = """grep -q fixed code || bad='<failure/>'
        echo "<testsuite><testcase>$bad</testcase></testsuite>" > junit.xml; test -z "$bad" """
    for name, body in (("claude", agent), ("pytest", tests)):
        project.write(f"../bin/{name}", f"#!/bin/sh\n{body}").chmod(0o755)
    monkeypatch.setenv("PATH", str(project.folder.parent / "bin"), prepend=":")
    project.cli("init", "fix tests..lock")
    result = project.cli("run", "fix tests..lock")
    assert (result.exit_code, "warning" in result.stderr) == (0, False)
    branch = project.git("branch", "--list", "loopguard/*")
    assert f"Branch {branch} is at the best iteration, 1." in result.stdout
    assert project.git("diff", "--name-only", "main", branch) == "code"


def test_work_is_kept_when_a_command_cannot_start(project):
    project.loop("echo paid for > work", isolation=WORKTREE, check={"command": "./gone.sh"})
    project.commit_all()
    assert project.git("show", f"{project.run()['last_branch']}:work") == "paid for"


def test_the_worktree_stays_when_git_cannot_commit(project):
    project.loop('echo paid for > work; touch "$(git rev-parse --git-dir)/index.lock"', isolation=WORKTREE)
    project.commit_all()
    outcome = project.run()
    assert outcome["exit_code"] == 2
    assert project.read(outcome["message"].rpartition("The work is still in ")[2] + "/work") == "paid for\n"
    assert project.rows() == [["1", "(no output)", "no", "error"]]


def test_the_worktree_stays_when_it_holds_another_repository(project):
    act = "git init -q inner; git -C inner -c user.name=a -c user.email=a@localhost commit -q --allow-empty -m mine"
    project.loop(act, "true", isolation=WORKTREE)
    project.commit_all()
    assert project.ending() == ("goal-reached", 1)
    assert "inner is a repository of its own" in project.stderr
    assert (project.folder / project.trace()[0]["worktree"] / "inner").is_dir()


def test_an_ascii_locale_does_not_fail_a_command_or_a_commit(project, monkeypatch):
    project.loop(verify="true", isolation=WORKTREE, agent={"command": "echo Geändert ✓"})
    project.commit_all()
    with monkeypatch.context() as patch:
        patch.setenv("LC_ALL", "C")
        patch.setenv("PYTHONUTF8", "0")
        with project.start() as process:
            _, stderr = process.communicate(timeout=60)
    assert process.returncode == 0, stderr
    assert "Geändert ✓" in project.git("log", "--all", "--format=%s")


XML_CHECK = """mkdir -p out; echo '<coverage/>' > out/coverage.xml; touch pom.xml
grep -q fixed pom.xml || bad='<failure/>'
echo "<testsuite><testcase>$bad</testcase></testsuite>" > 'out/[r].xml'; test -z "$bad" """


def test_only_the_reports_that_verify_wrote_stay_out_of_the_commit(project):
    project.write("pom.xml", "<project>old</project>")
    act = "echo '<project>fixed</project>' > pom.xml; echo '<testsuite/>' > sample.xml"
    project.loop(act, XML_CHECK, isolation=WORKTREE, check={"junit_file": "**/*.xml"})
    project.commit_all()
    outcome = project.run()
    assert (outcome["reason"], outcome["worktree"], "warning" in project.stderr) == ("goal-reached", None, False)
    changed = project.git("diff", "--name-only", "main", outcome["branch"]).split()
    assert changed == ["out/coverage.xml", "pom.xml", "sample.xml"]


@pytest.mark.parametrize("flag", ["--assume-unchanged", "--skip-worktree"])
def test_a_change_that_the_index_hides_is_committed(project, flag):
    project.write("code", "old")
    project.loop(f"git update-index {flag} code; echo fixed > code", "true", isolation=WORKTREE)
    project.commit_all()
    assert project.git("show", f"{project.run()['branch']}:code") == "fixed"


@pytest.mark.parametrize(
    ("verify", "reason"),
    [("test -f src/lib/util.js", "needs-human"), ("true", "goal-reached"), ("false", "max-iterations")],
)
def test_an_ignored_source_file_keeps_the_worktree_and_cannot_reach_the_goal(project, verify, reason):
    project.write(".gitignore", "lib/\n")
    project.loop("mkdir -p src/lib; echo code > src/lib/util.js", verify, 1, isolation=WORKTREE)
    project.commit_all()
    outcome = project.run()
    assert outcome["reason"] == reason
    assert project.read(f"{outcome['worktree']}/src/lib/util.js") == "code\n"
    assert "no commit holds them: src/lib/util.js" in project.stderr
    assert ("no commit holds" in outcome["message"]) == (reason == "needs-human")


@pytest.mark.parametrize(
    ("act", "verify"),
    [
        ("mkdir __pycache__ node_modules; touch __pycache__/a.pyc node_modules/b.js", "test -f node_modules/b.js"),
        ("mkdir out; touch out/pyvenv.cfg out/python", "test -f out/python"),
        ("true", "mkdir out; date > out/log"),
        ("mkdir out; echo built > out/program", "echo built > out/program"),
        ("mkdir out; echo code > out/source; git add -f out", "test -f out/source"),
    ],
    ids=["caches", "a virtual environment", "verify's own", "built again", "added by force"],
)
def test_ignored_files_that_are_no_loss_do_not_keep_the_worktree(project, act, verify):
    project.write(".gitignore", "out\n__pycache__\nnode_modules\n")
    project.loop(act, verify, isolation=WORKTREE)
    project.commit_all()
    outcome = project.run()
    assert (outcome["reason"], outcome["worktree"]) == ("goal-reached", None)
    assert not list(project.folder.parent.glob("loopguard-*"))


@pytest.mark.parametrize(("edit", "reason"), [("broken", "max-iterations"), ("fixed, and tidied", "goal-reached")])
def test_files_that_a_reviewer_changes_are_verified_again(project, edit, reason):
    reviewer = {"reviewer_command": project.script("review", f"echo {edit} > code")}
    project.loop("echo fixed > code", "grep -q fixed code", 1, isolation=WORKTREE, check=reviewer)
    project.commit_all()
    assert project.ending() == (reason, 1)


def test_a_file_that_a_reviewer_adds_is_verified_too(project):
    reviewer = {"reviewer_command": "touch broken"}
    project.loop("true", "test ! -e broken", 1, isolation=WORKTREE, check=reviewer)
    project.commit_all()
    assert project.ending() == ("max-iterations", 1)


def test_an_iteration_whose_eval_was_interrupted_has_not_passed(project):
    evaluate = {"command": project.script("eval", "test $I = 1 && exit; kill -TERM $PPID; sleep 100")}
    project.loop("echo $I > work", "true", isolation=WORKTREE, eval=evaluate, trigger={"until": "GOAL-REACHED"})
    project.commit_all()
    outcome = project.run()
    assert (outcome["reason"], project.git("show", f"{outcome['branch']}:work")) == ("interrupted", "1")
    assert [row[2] for row in project.rows()] == ["yes", "not checked"]


def test_work_outside_a_sparse_checkout_is_committed(project):
    project.write("inside/code", "old")
    project.write("outside/code", "old")
    project.write("untouched/code", "old")
    project.loop("mkdir outside; echo new | tee outside/code outside/more", "true", isolation=WORKTREE)
    project.commit_all()
    project.git("sparse-checkout", "set", "--cone", "inside")
    outcome = project.run()
    assert outcome["reason"] == "goal-reached"
    assert project.git("diff", "--name-only", "main", outcome["branch"]).split() == ["outside/code", "outside/more"]
