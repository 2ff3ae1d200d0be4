"""`loopguard install` and `uninstall`, over a user's own settings."""

import json
import subprocess

import pytest

from tests.coding_agents.home import SETTINGS

OWN_HOOK = {"type": "command", "command": "notify-send fertig"}
OWN = {"theme": "grün", "hooks": {"Stop": [{"matcher": "", "hooks": [OWN_HOOK]}], "Notification": []}}


@pytest.mark.parametrize("agent", SETTINGS)
def test_it_keeps_the_users_settings_and_adds_the_hook_once(home, agent):
    path = home.write(SETTINGS[agent], OWN)
    assert ("approve" in home.loopguard("install", agent).stdout) == (agent == "codex")
    installed = path.read_text(encoding="utf-8")
    assert "already" in home.loopguard("install", agent).stdout
    assert path.read_text(encoding="utf-8") == installed
    assert "Removed" in home.loopguard("uninstall", agent).stdout
    assert json.loads(path.read_bytes()) == OWN


def test_the_command_needs_no_environment_and_ignores_the_projects_modules(home):
    home.loopguard("install", "codex", "--project")
    assert not (home.path / ".codex").exists()
    home.write("work/json.py", "raise SystemExit(2)")
    (group,) = json.loads((home.work / SETTINGS["codex"]).read_text())["hooks"]["PostToolUse"]
    event = json.dumps({"hook_event_name": "PostToolUse", "session_id": "s1", "tool_name": "Bash"}).encode()
    subprocess.run(
        group["hooks"][0]["command"], shell=True, input=event, env=home.environment, cwd=home.work, check=True
    )
    assert home.journal("loop_start")


def test_it_replaces_an_older_command_in_a_linked_file(home):
    older = {"type": "command", "command": "/old/bin/loopguard hook codex"}
    target = home.write(
        "dotfiles/hooks.json", "\ufeff" + json.dumps({"hooks": {"Stop": [{"hooks": [older, OWN_HOOK]}]}})
    )
    target.chmod(0o640)
    home.environment["CODEX_HOME"] = str(home.work)
    (home.work / "hooks.json").symlink_to(target)
    home.loopguard("install", "codex")
    own, ours = json.loads(target.read_text())["hooks"]["Stop"]
    assert (own, "/old" in str(ours), target.stat().st_mode & 0o777) == ({"hooks": [OWN_HOOK]}, False, 0o640)


@pytest.mark.parametrize("text", ['{"a": 1} // mine', "[]", '{"hooks": {"BeforeTool": "mine"}}'])
def test_a_file_that_cannot_be_parsed_stays_as_it_is(home, text):
    path = home.write(SETTINGS["gemini"], text)
    done = home.loopguard("install", "gemini")
    assert (done.returncode, f"{path} is unchanged" in done.stderr, path.read_text()) == (2, True, text)


def test_a_dry_run_only_prints(home):
    (group,) = json.loads(home.loopguard("install", "gemini", "--dry-run").stdout)["hooks"]["BeforeTool"]
    assert (group["hooks"][0]["timeout"], (home.path / ".gemini").exists()) == (30_000, False)
