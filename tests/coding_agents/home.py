"""A user's home of the test's own, in which `loopguard` runs as a process with an empty environment."""

import json
import subprocess
import sys

SETTINGS = {"claude-code": ".claude/settings.json", "codex": ".codex/hooks.json", "gemini": ".gemini/settings.json"}
SHELL = {"claude-code": "Bash", "codex": "Bash", "gemini": "run_shell_command"}


class Home:
    def __init__(self, path):
        self.path, self.work, self.state = path, path / "work", path / ".local/state/loopguard"
        self.environment = {"HOME": str(path)}
        self.work.mkdir()

    def loopguard(self, *arguments, stdin=""):
        command = [sys.executable, "-I", "-m", "otel_loopguard", *arguments]
        return subprocess.run(command, input=stdin, cwd=self.work, env=self.environment, capture_output=True, text=True)

    def hook(self, agent, event):
        """The answer, or {} for none."""
        done = self.loopguard("hook", agent, stdin=json.dumps({"session_id": "s1", "cwd": str(self.work), **event}))
        assert (done.returncode, done.stderr) == (0, "")
        return json.loads(done.stdout or "{}")

    def write(self, name, text):
        (path := self.path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text if isinstance(text, str) else json.dumps(text), encoding="utf-8")
        return path

    def journal(self, *events):
        lines = map(json.loads, (self.state / "journal.jsonl").read_text().splitlines())
        return [line for line in lines if line["event"] in events]

    def verdicts(self):
        return [(line["decision"], line.get("reason")) for line in self.journal("decision")]

    def log(self):
        return path.read_text() if (path := self.state / "hook.log").exists() else ""
