"""`schedule install`, `list` and `remove`, on a stand-in for crontab. tests/integrations/cron uses the real one."""

import json

import pytest

LOOP = 'name = "{}"\nact.command = "true"\n[trigger]\ntype = "schedule"\nmax_iterations = 1\ncron = "{}"\n'
MINE = b"MAILTO=me\n# caf\xe9\n\n#@daily old # loopguard:job\n@daily backup # loopguard:job-2\n"
CRONTAB = """#!/bin/sh
if [ "$1" = - ]; then cat > "$0.spool"
elif [ -f "$0.fault" ]; then cat "$0.fault" >&2; exit 1
elif [ -f "$0.spool" ]; then cat "$0.spool"
else echo "no crontab for you" >&2; exit 1; fi
"""


@pytest.fixture(autouse=True)
def spool(project, monkeypatch):
    project.write("../bin/crontab", CRONTAB).chmod(0o755)
    monkeypatch.setenv("PATH", f"{project.folder.parent / 'bin'}:/usr/bin:/bin")
    project.write("loop.toml", LOOP.format("job", "@daily"))
    return project.folder.parent / "bin/crontab.spool"


def listed(project):
    entries = map(json.loads, project.cli("schedule", "list", "--json").stdout.splitlines())
    return [(each["name"], each["cron"]) for each in entries]


def test_a_line_is_replaced_in_its_place_and_others_keep_every_byte(project, spool):
    spool.write_bytes(MINE.rstrip())
    project.cli("schedule", "install", ".")
    line = spool.read_bytes().removeprefix(MINE)
    spool.write_bytes(line + MINE + line)
    project.write("loop.toml", LOOP.format("job", "5 4 * * *"))
    assert project.cli("schedule", "install", "loop.toml").stdout == "Rescheduled job: 5 4 * * *\n"
    assert spool.read_bytes() == project.cli("schedule", "loop.toml").stdout_bytes + MINE
    assert project.cli("schedule", "remove", "job").exit_code == 0
    assert spool.read_bytes() == MINE


def test_a_dry_run_prints_the_crontab_and_writes_nothing(project, spool):
    spool.write_bytes(MINE)
    preview = project.cli("schedule", "install", ".", "--dry-run").stdout_bytes
    assert spool.read_bytes() == MINE
    project.cli("schedule", "install", ".")
    assert spool.read_bytes() == preview


def test_a_renamed_or_moved_loop_is_not_doubled(project):
    project.cli("schedule", "install", ".")
    project.write("loop.toml", LOOP.format("new", "@daily"))
    project.cli("schedule", "install", ".")
    (project.folder / "loop.toml").rename("moved.loop.toml")
    assert "is gone" in project.cli("schedule", "list").stderr
    project.cli("schedule", "install", ".")
    assert project.cli("schedule", "list").stdout == f"new  @daily  {project.folder}/moved.loop.toml\n"


def test_another_loop_of_the_same_name_is_not_replaced(project):
    project.cli("schedule", "install", "loop.toml")
    result = project.cli("schedule", "install", project.write("other/loop.toml", LOOP.format("job", "@hourly")))
    assert (result.exit_code, "another loop" in result.stderr, listed(project)) == (2, True, [("job", "@daily")])


@pytest.mark.parametrize("name", ["my job", "my-job", "it's 100% \\ odd", "it's 100% \\ odd/loop.toml"])
def test_remove_takes_a_name_a_folder_or_a_file(project, name):
    project.cli("schedule", "install", project.write("it's 100% \\ odd/loop.toml", LOOP.format("my job", "@daily")))
    assert listed(project) == [("my-job", "@daily")]
    assert project.cli("schedule", "remove", name).exit_code == 0
    assert project.cli("schedule", "list").stdout == "No loop is scheduled.\n"
    assert project.cli("schedule", "remove", name).exit_code == 2


@pytest.mark.parametrize("fault", ["", "crontabs/you: Permission denied", "crontabs: No such file or directory"])
@pytest.mark.parametrize("command", [("install", "."), ("remove", "job-2"), ("list",)])
def test_nothing_is_written_if_the_crontab_cannot_be_read(project, spool, fault, command):
    spool.write_bytes(MINE)
    spool.with_suffix(".fault").write_text(fault)
    result = project.cli("schedule", *command)
    assert (result.exit_code, "cannot read your crontab" in result.stderr, spool.read_bytes()) == (2, True, MINE)


def test_a_line_of_loopforges_is_pointed_out(project, spool):
    spool.write_text("@daily loopforge run x # loopforge:job\n")
    assert "will run twice" in project.cli("schedule", "install", ".").stderr


def test_without_cron(project, monkeypatch):
    monkeypatch.setenv("PATH", str(project.folder))
    assert "Install cron" in project.cli("schedule", "list").stderr
