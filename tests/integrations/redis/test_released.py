"""Keys that the last release wrote still open, and its processes share loops with today's."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from otel_loopguard import Budget, Convergence, Policy
from tests.integrations.redis.tasks import headers, verdicts
from tests.support.redis_server import wait_until
from tests.support.rig import ROOT, trace_id

HERE = Path(__file__).parent
STORED = json.loads((HERE / "released_keys.json").read_text())
POLICY = Policy(budget=Budget(max_iterations=None, max_tokens=10_000), convergence=Convergence(patience=7))
COMPARED = ("action", "reason", "state", "trend", "best_iteration", "best_output_ref", "loop_name", "loop_id")


def gist(decision):
    totals = [decision["totals"][name] for name in ("iterations", "steps", "input_tokens")]
    return [decision[name] for name in COMPARED], totals


@pytest.fixture
def stored_keys(redis_server):
    for key, fields in STORED["keys"].items():
        redis_server.client.hset(key, mapping=fields)


@pytest.fixture
def released(redis_server, tmp_path):
    """Calls a process of the release, and returns its result."""
    commit = (ROOT / ".ci" / "released").read_text().strip()
    archive = subprocess.run(["git", "archive", commit, "otel_loopguard"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("this copy has no git history")
    subprocess.run(["tar", "-x", "-C", tmp_path], input=archive.stdout, check=True)
    # A loaded machine can miss the real deadline.
    (syncer,) = tmp_path.rglob("syncer.py")
    syncer.write_text(syncer.read_text().replace("WAIT_SECONDS = 0.08", "WAIT_SECONDS = 20"))
    environment = {**os.environ, "LOOPGUARD_REDIS_URL": redis_server.url, "PYTHONPATH": str(tmp_path)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen([sys.executable, HERE / "released_agent.py", "obey"], env=environment, **pipes) as process:

        def call(name, **options):
            process.stdin.write(json.dumps([name, options]) + "\n")
            call.announced, result = json.loads(process.stdout.readline())
            return result

        yield call


@pytest.mark.usefixtures("stored_keys")
def test_stored_keys_give_the_decisions_that_they_gave(make_process):
    guard = make_process().guard
    assert sum("checkpoint" in fields for fields in STORED["keys"].values()) == 2
    for question, decision in STORED["decisions"]:
        assert gist(guard.decision(**question).to_dict()) == gist(decision)


@pytest.mark.usefixtures("stored_keys")
def test_a_stored_loop_goes_on_under_its_own_settings(make_process):
    rig = make_process()
    while not rig.guard.should_stop(loop_id="long"):
        rig.iteration(1, id="long")
    decision = rig.guard.decision(loop_id="long")
    assert (decision.best_output_ref, decision.totals.iterations > 70) == ("patch-69", True)


def test_old_and_new_processes_take_turns_in_one_loop(make_process, released):
    rig = make_process(POLICY)
    for number, error in enumerate([*(0.97**number for number in range(200)), *[0.97**199] * 30]):
        if rig.guard.should_stop(loop_id="job"):
            break
        if number % 2:
            released("iterate", error=error, id="job")
        else:
            rig.iteration(error, id="job")
    decision = rig.guard.decision(loop_id="job")
    assert (decision.reason, decision.best_iteration, decision.totals.iterations) == ("stalled", 200, 207)
    assert gist(released("decision", loop_id="job")) == gist(decision.to_dict())
    assert sorted(released.announced + [each.action for each in rig.decisions]) == ["stop", "warn"]

    released("reset", loop_id="job")
    assert not rig.guard.should_stop(loop_id="job")
    rig.guard.stop(loop_id="job")
    assert released("decision", loop_id="job")["reason"] == "manual"


def test_an_old_worker_reports_to_a_new_coordinator_and_reads_its_checkpoints(make_process, released, redis_server):
    rig = make_process(POLICY)
    with rig.span() as root, rig.named("fix", target=1):
        for error in range(200, 1, -1):
            rig.iteration(error)
        assert not rig.guard.should_stop()
        wait_until(
            lambda: not rig.guard.should_stop() and redis_server.client.hexists(*redis_server.key_names(), "checkpoint")
        )
        released("iterate", error=1, headers=headers())
        decision = rig.guard.decision()
        assert gist(released("decision", trace_id=trace_id(root))) == gist(decision.to_dict())
    assert (decision.reason, decision.totals.iterations) == ("target_met", 200)
    assert (verdicts(rig), released.announced) == ([("stop", "target_met")], [])
