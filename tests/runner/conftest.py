import json
import os
import subprocess
import sys
import time

import pytest
from typer.testing import CliRunner

from otel_loopguard._commands.app import app


class Project:
    """A folder with a loop.toml, and the commands that a user would type in it."""

    def __init__(self, folder):
        self.folder = folder

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
        return path

    def read(self, name):
        return (self.folder / name).read_text(encoding="utf-8")

    def script(self, name, body):
        """A command that runs the shell script, in which $I is the iteration."""
        return f"sh {self.write(f'../{name}.sh', f'I=$LOOPFORGE_ITERATION{os.linesep}{body}')}"

    def define(self, keys):
        """Write loop.toml from dotted keys. None leaves a key out."""
        lines = [f"{key} = {json.dumps(value)}\n" for key, value in keys.items() if value is not None]
        return self.write("loop.toml", "".join(lines))

    def loop(self, act="echo worked", verify="exit 1", iterations=3, **tables):
        """A loop of two shell scripts. Other keys come as `table={"key": value}`, and verify's as `check`."""
        keys = {
            "name": "job",
            "trigger.max_iterations": iterations,
            "act.command": self.script("act", act),
            "verify.command": verify and self.script("verify", verify),
            "memory.file": "ledger.md",
            "memory.trace_file": "trace.jsonl",
        }
        for table, values in tables.items():
            table = {"check": "verify", "agent": "act"}.get(table, table)
            keys.update({f"{table}.{key}": value for key, value in values.items()})
        return self.define(keys)

    def cli(self, *arguments):
        return CliRunner().invoke(app, [str(each) for each in arguments], catch_exceptions=False)

    def run(self, *arguments):
        """The outcome. What was said on the way is in `self.stderr`."""
        result = self.cli("run", "loop.toml", "--json", *arguments)
        self.stderr = result.stderr
        assert result.stdout, result.stderr
        outcome = json.loads(result.stdout)
        assert outcome["exit_code"] == result.exit_code
        return outcome

    def ending(self):
        outcome = self.run()
        return outcome["reason"], outcome["iterations"]

    def start(self):
        command = [sys.executable, "-m", "otel_loopguard", "run", "loop.toml", "--json"]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    def trace(self):
        return [json.loads(line) for line in self.read("trace.jsonl").splitlines()]

    def rows(self):
        rows = [line.strip("| ").split(" | ") for line in self.read("ledger.md").splitlines() if line[2:4] == "20"]
        return [row[1:] for row in rows]

    def git(self, *arguments):
        command = ["git", "-c", "user.name=t", "-c", "user.email=t@localhost", *arguments]
        return subprocess.run(command, cwd=self.folder, check=True, capture_output=True, text=True).stdout.strip()

    def commit_all(self):
        self.git("init", "--quiet", "--initial-branch=main")
        self.git("add", "--all")
        self.git("commit", "--quiet", "--message=start")


@pytest.fixture
def project(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("GIT_", "TRACEPARENT"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    return Project(tmp_path / "project")


@pytest.fixture
def an_hour_passes(project, monkeypatch):
    """When the agent makes the file `pid`. A short limit on the real clock could be reached before the agent starts."""

    def time_ns():
        return time.time_ns() + 3600 * 10**9 * (project.folder / "pid").exists()

    monkeypatch.setattr("otel_loopguard._sources.spans.questions.time_ns", time_ns)
