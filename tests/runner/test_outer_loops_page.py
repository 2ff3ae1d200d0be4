"""Runs the blocks of docs/outer-loops.md."""

import json
import re
import shlex

import pytest

from otel_loopguard._commands.runner.loop_file import _FIELDS
from tests.support.rig import ROOT

PAGE = (ROOT / "docs" / "outer-loops.md").read_text(encoding="utf-8")


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def test_the_commands(project):
    (block,) = blocks("sh")
    for line in block.splitlines():
        program, *arguments = shlex.split(line, comments=True)
        assert (program, project.cli(*arguments).exit_code) == ("loopguard", 0)


@pytest.mark.parametrize(("count", "ending"), [(1, ("goal-reached", 1)), (2, ("no-progress", 4))])
def test_the_loops_pass_lint_and_run(project, monkeypatch, count, ending):
    text = "\n".join(blocks("toml")[:count])
    if count == 2:  # an open-ended loop counts no errors, and hands back without progress
        text = re.sub("error_pattern.*", "", text).replace('on = ["', 'on = ["no-progress", "')
    project.write("loop.toml", text)
    for name in ("conventions.md", "task.md", "ledger.md", "find-ideas.sh"):
        project.write(name, "")
    project.write("benchmark.sh", "if [ $LOOPFORGE_ITERATION = 1 ]; then echo FASTER: by half; fi")
    project.write("../bin/my-agent", "#!/bin/sh\ntouch fixed").chmod(0o755)
    project.write("../bin/pytest", "#!/bin/sh\ntest -f fixed || ! echo 1 failed").chmod(0o755)
    monkeypatch.setenv("PATH", str(project.folder.parent / "bin"), prepend=":")
    project.commit_all()
    assert project.cli("lint").output == "loop.toml: no findings\n"
    assert project.ending() == ending


def test_the_usage_line(project):
    (line,) = blocks("json")
    project.loop(f"echo '{line}'", iterations=1, agent={"reports_usage": True})
    outcome, report = project.run(), json.loads(line)
    assert (outcome["tokens"], outcome["cost_usd"]) == (sum(report["usage"].values()), report["cost_usd"])


def test_every_key_is_on_the_page():
    assert [key for key in _FIELDS if not re.search(rf"[`.\n]{key.rpartition('.')[2]}[` ]", PAGE)] == []


def test_the_predictions(project):
    project.write("predictions.csv", *blocks("csv"))
    command, _, output = blocks("console")[0].partition("\n")
    result = project.cli(*command.split()[2:])
    assert (result.exit_code, result.stdout) == (0, output)
