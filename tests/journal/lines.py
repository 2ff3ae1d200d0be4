"""Short ways to write journals by hand, and to run the commands on them."""

import json
import subprocess
import sys
import time
from datetime import datetime, timezone

from typer.testing import CliRunner

from otel_loopguard._commands.app import app
from tests.support.rig import ROOT

DAY = 86_400
_NOW = time.time()

_PRELUDE = """
import os, sys, time
from tests.support.rig import Rig
rig = Rig(journal=sys.argv[1])
"""


def line(event, loop_id="a", ago=0.0, **fields):
    timestamp = datetime.fromtimestamp(_NOW - ago, timezone.utc).isoformat().replace("+00:00", "Z")
    return json.dumps({"timestamp": timestamp, "event": event, "loopId": loop_id, **fields}) + "\n"


def fresh(event, loop_id="a", ago=0.0, **fields):
    """Counts back from this moment, and not from the start of the test run."""
    return line(event, loop_id, _NOW - time.time() + ago, **fields)


def finished(loop_id, ago=0.0, **start):
    return line("loop_start", loop_id, ago, **start) + line("iteration", loop_id, ago) + line("loop_end", loop_id, ago)


def run(journal, *arguments):
    return CliRunner().invoke(app, [*arguments, "--journal", str(journal)])


def objects(journal, *arguments):
    result = run(journal, *arguments, "--json")
    assert result.exit_code == 0, (result.output, result.exception)
    return [json.loads(each, parse_constant=_refuse) for each in result.stdout.splitlines()]


def metrics(journal, loop="a"):
    return objects(journal, "metrics", loop)[0]


def written(journal):
    return [json.loads(each) for each in journal.read_text().splitlines()]


def program(journal, code, **options):
    """Another process, with a `rig` that writes to the journal."""
    return subprocess.Popen([sys.executable, "-c", _PRELUDE + code, str(journal)], cwd=ROOT, text=True, **options)


def _refuse(constant):
    raise AssertionError(f"{constant} is not JSON")
