"""Real processes: writers, forks, and the operator's commands."""

import json
import os
import shlex
import subprocess
import sys

import pytest

from otel_loopguard._guard.redis_commands import read_quotas
from tests.integrations.redis.tasks import AGENTS, in_parallel
from tests.support.rig import trace_id


@pytest.fixture
def python(redis_server, tmp_path):
    def run(*arguments, url=redis_server.patient_url):
        environment = {**os.environ, "LOOPGUARD_REDIS_URL": url}
        return subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    return run


@pytest.mark.parametrize("how", ["trace", "id"])
def test_four_processes_lose_and_repeat_nothing_and_agree(redis_server, how):
    reports = in_parallel(redis_server, "write", how, "250")
    first, *others = [{**each["decision"], "trace_id": None} for each in reports]
    assert [{key: value for key, value in each.items() if value != first[key]} for each in others] == [{}] * 3
    assert (first["reason"], first["should_stop"]) == ("max_iterations", True)
    assert (first["totals"]["iterations"], first["totals"]["input_tokens"]) == (1000, 7000)
    assert [reason for each in reports for reason in each["stops"]] == ["max_iterations"]


def test_forked_children_share_their_parents_loop(python):
    result = python(AGENTS, "fork")
    assert result.returncode == 0, result.stderr
    decision = json.loads(result.stdout)
    assert (decision["totals"]["iterations"], decision["best_value"], decision["loop_name"]) == (6, 3, "work")


@pytest.mark.parametrize(("printed", "counted"), [(5, 7), (10, 10)])
def test_usage_that_a_runs_agent_both_shares_and_prints_counts_once(python, tmp_path, printed, counted):
    act = shlex.join([sys.executable, str(AGENTS), "spend", str(printed)])
    (tmp_path / "loop.toml").write_text(
        f'name = "job"\ntrigger.max_iterations = 2\nact.command = {json.dumps(act)}\nact.reports_usage = true\n'
        'verify.command = "false"\n'
    )
    result = python(AGENTS, "run_command", "run", "loop.toml", "--json")
    assert result.stdout, result.stderr
    outcome = json.loads(result.stdout)
    assert (outcome["iterations"], outcome["tokens"], outcome["cost_usd"]) == (2, 2 * counted, 0.5), result.stderr


def test_what_is_pending_is_sent_at_exit(python, make_process):
    assert python(AGENTS, "leave").stderr == ""
    assert make_process().guard.decision(loop_id="job").reason == "target_met"


def test_a_process_with_no_provider_can_ask_and_stop(python, make_process):
    rig = make_process()
    with rig.span() as root:
        rig.iteration(5)
        assert not rig.guard.should_stop()
        script = (
            "import time, otel_loopguard as guard\n"
            f"while not guard.decision({trace_id(root)}).observed: time.sleep(0.01)\n"
            f"guard.stop({trace_id(root)})\n"
            f"print(guard.decision({trace_id(root)}).totals.iterations)"
        )
        assert python("-c", script).stdout == "1\n"
        assert rig.guard.decision().reason == "manual"


def test_the_stop_and_reset_commands(python, make_process):
    rig = make_process()
    with rig.named("work") as root:
        rig.iteration(5)
        assert not rig.guard.should_stop()
        hex_id = f"{trace_id(root):032x}"
        result = python("-m", "otel_loopguard", "stop", hex_id)
        assert (result.returncode, result.stdout, result.stderr) == (0, f"Stopped trace {hex_id}.\n", "")
        assert rig.guard.decision().reason == "manual"
        result = python("-m", "otel_loopguard", "reset", hex_id, "--json")
        assert json.loads(result.stdout)["should_stop"] is False
        assert not rig.guard.should_stop()
    assert [each.reason for each in rig.decisions] == ["manual"]


def test_a_forked_child_sends_its_own_charges_as_it_exits_and_not_its_parents(python, redis_server):
    result = python(AGENTS, "fork_with_quota")
    assert result.returncode == 0, result.stderr
    assert [balance.used.steps for _, balance in read_quotas(redis_server.url)] == [20]


def test_spans_that_the_collector_ends_never_deadlock_the_host(python):
    result = python(AGENTS, "collect")
    assert (result.returncode, result.stdout) == (0, "120\n"), result.stderr


@pytest.mark.parametrize("trouble", ["frozen", "full"])
def test_the_stop_command_fails_unless_the_server_confirms(python, redis_server, trouble):
    redis_server.freeze() if trouble == "frozen" else redis_server.client.config_set("maxmemory", 1)
    result = python("-m", "otel_loopguard", "stop", "a" * 32, url=redis_server.url)
    assert (result.returncode, result.stdout) == (2, "")
    assert f"127.0.0.1:{redis_server.port}" in result.stderr
