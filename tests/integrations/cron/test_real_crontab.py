"""Every call goes to the crontab of a user that the test makes and removes."""

import json
import os
import secrets
import shutil
import subprocess
import sys

import pytest

LOOP = 'name = "{}"\nact.command = "true"\nverify.command = "true"\n[trigger]\ntype = "schedule"\nmax_iterations = 1\n'
# No day has this date, so a cron daemon on this machine runs nothing.
NEVER = "0 3 31 2 *"
MINE = f'MAILTO=""\n# Backups\n{NEVER} echo 100\\% mine\n'

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can make a user")


@pytest.fixture(autouse=True)
def own_user(tmp_path, monkeypatch):
    user, real = f"loopguard-{secrets.token_hex(4)}", shutil.which("crontab")
    subprocess.run(["/usr/sbin/useradd", "--no-create-home", "--shell", "/usr/sbin/nologin", user], check=True)
    try:
        (tmp_path / "crontab").write_text(f'#!/bin/sh\nexec {real} -u {user} "$@"\n')
        (tmp_path / "crontab").chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}:/usr/bin:/bin")
        yield
    finally:
        subprocess.run([real, "-u", user, "-r"], capture_output=True)
        subprocess.run(["/usr/sbin/userdel", user], check=True)


def write_loop(folder, name, cron=NEVER):
    folder.mkdir(exist_ok=True, parents=True)
    (folder / "loop.toml").write_text(f'{LOOP.format(name)}cron = "{cron}"\n')
    return folder


def command(*arguments):
    return [sys.executable, "-m", "otel_loopguard", "schedule", *arguments]


def schedule(*arguments):
    return subprocess.check_output(command(*arguments), text=True)


def crontab():
    return subprocess.check_output(["crontab", "-l"], text=True)


def test_a_user_with_no_crontab(tmp_path):
    assert schedule("list") == "No loop is scheduled.\n"
    schedule("install", write_loop(tmp_path / "job", "job"))
    output = subprocess.check_output(["/bin/sh", "-c", crontab().removeprefix(NEVER)], text=True, env={}, cwd="/")
    assert "goal reached" in output
    schedule("remove", "job")
    assert crontab() == ""


def test_other_lines_stay_and_none_is_doubled(tmp_path):
    subprocess.run(["crontab", "-"], input=MINE, text=True, check=True)
    folder = write_loop(tmp_path / "it's 100% né", "job")
    schedule("install", folder, "--dry-run")
    assert crontab() == MINE
    schedule("install", folder)
    schedule("install", write_loop(folder, "job", "*/5 1-3 30 feb *"))
    assert crontab() == MINE + schedule(folder)
    assert json.loads(schedule("list", "--json"))["path"] == str(folder / "loop.toml")
    schedule("remove", "job")
    assert crontab() == MINE


def test_installs_at_once_lose_no_line(tmp_path):
    installs = [subprocess.Popen(command("install", write_loop(tmp_path / name, name))) for name in "abcd"]
    assert [each.wait() for each in installs] == [0] * 4
    assert sorted(line[0] for line in schedule("list").splitlines()) == list("abcd")


def test_a_line_that_crontab_refuses_changes_nothing(tmp_path):
    subprocess.run(["crontab", "-"], input=MINE, text=True, check=True)
    folder = write_loop(tmp_path.joinpath(*["x" * 200] * 6), "job")
    refused = subprocess.run(command("install", folder), capture_output=True, text=True)
    assert (refused.returncode, "crontab refused" in refused.stderr, crontab()) == (2, True, MINE)
