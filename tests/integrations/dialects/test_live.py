"""Each set-up in a process of its own, with the guard in that process."""

import gzip
import json
import os
import subprocess

import pytest

from tests.dialects.setups import ASKED, CAPTURES, SETUPS, assert_read_rightly
from tests.dialects.test_captures import assert_replays_rightly
from tests.integrations.frameworks.model_server import ModelServer
from tests.support.rig import ROOT

ENVIRONMENTS = ROOT / ".envs"
# Here something differs between a live span and a recorded one, or a library's own spans lie inside another's.
ALWAYS = {
    "anthropic-openinference",
    "haystack-openinference",
    "langchain-openinference-and-openai",
    "openai-otel-events",
    "pydantic-ai-mcp-prefixed",
}
NAMES = sorted(SETUPS if os.environ.get("ALL") else ALWAYS)


def keep(folder, name, script, otlp):
    path = (CAPTURES if os.environ.get("RECORD") else folder) / f"{name}-{script}.json.gz"
    text = json.dumps(otlp, separators=(",", ":")).replace(f"{ROOT}/", "")  # stack traces name files
    path.write_bytes(gzip.compress(text.encode(), mtime=0))
    return path


@pytest.mark.parametrize("name", [name for name in NAMES if SETUPS[name].environment != "node"])
def test_a_python_set_up(tmp_path, name):
    setup, record = SETUPS[name], tmp_path / "record.json"
    python = ENVIRONMENTS / f"dialects-{setup.environment}" / "bin" / "python"
    command = [python, "-m", "tests.integrations.dialects.record", name, record]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert (done.returncode, "refused a connection" in done.stderr) == (0, False), done.stderr
    found = json.loads(record.read_text())
    for script, run in found["runs"].items():
        assert run["asked"] == setup.asked(script)._asdict()
        (live,) = (each for each in run["live"] if each["totals"]["steps"])
        assert_read_rightly(setup, script, live["action"], live["totals"], found["notices"])
        if not setup.has_log_events:
            assert_replays_rightly(name, script, keep(tmp_path, name, script, run["otlp"]))


@pytest.mark.parametrize("script", ASKED)
@pytest.mark.parametrize("name", [name for name in NAMES if SETUPS[name].environment == "node"])
def test_a_node_set_up(tmp_path, name, script):
    with ModelServer() as server:
        node = ENVIRONMENTS / "dialects-node" / "bin" / "node"
        command = [node, "agent.js", SETUPS[name].agent, server.begin(script).task]
        variables = {"OPENAI_BASE_URL": f"{server.url}/v1", "OPENAI_API_KEY": "scripted"}
        spans = subprocess.check_output(command, cwd=ENVIRONMENTS / "dialects-vercel", env=variables)
        server.shutdown()
    otlp = json.loads(spans)
    otlp["resourceSpans"][0].pop("resource")  # it names the path of Node
    assert_replays_rightly(name, script, keep(tmp_path, name, script, otlp))
