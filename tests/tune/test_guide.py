"""Runs the commands of docs/observe-to-enforce.md, and looks for each line that it shows them printing."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.rig import ROOT

GUIDE = (ROOT / "docs" / "observe-to-enforce.md").read_text(encoding="utf-8")


@pytest.mark.timeout(600)
def test_the_guide(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    variables = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

    def run(command):
        done = subprocess.run(["sh", "-c", command], cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return " ".join(done.stdout.split())

    printed = {}
    for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ |```).*\n)*)", GUIDE, re.MULTILINE):
        printed[command] = run(command)
        for line in shown.splitlines():
            # Figures move a little with the detectors, and with the runs that are drawn to go on.
            pattern = re.sub(r"\d(?:[\d,]|\\\.\d)*", lambda _: r"[\d,.]+", re.escape(" ".join(line.split())))
            assert line.strip() == "..." or re.search(pattern, printed[command]), (line, printed[command])

    guarded = next(output for command, output in printed.items() if "--seed 2" in command)
    unguarded = run("LOOPGUARD_MODE=observe python examples/observe_to_enforce/run.py --seed 2")
    (_, answered, _, steps), (_, all_answered, _, all_steps) = (
        map(int, re.findall(r"\d+", output.replace(",", ""))) for output in (guarded, unguarded)
    )
    assert answered >= 0.97 * all_answered
    assert steps <= 0.75 * all_steps
