"""A server that is frozen, gone, restarted or refusing neither hangs nor crashes the agent."""

import logging
import socket
import threading

import pytest

from otel_loopguard import Budget, Policy, loop
from otel_loopguard._stores.redis import client, syncer
from tests.integrations.redis.tasks import client_of
from tests.support.redis_server import RedisServer, free_port, wait_until
from tests.support.rig import trace_id


def notices(caplog):
    return [each.getMessage() for each in caplog.records if each.name == "otel_loopguard" and "Redis" in each.message]


def totals(rig):
    return rig.guard.decision(loop_id="job").totals


def work(rig, *errors):
    with rig.span("request"):
        for error in errors:
            rig.iteration(error, id="job")


def count_waits(monkeypatch):
    """How long a call waits is measured in benchmarks/redis_latency.py. Here: how many calls wait at all."""
    waits, wait = [], syncer._Request.wait
    monkeypatch.setattr(syncer._Request, "wait", lambda *args: waits.append(1) or wait(*args))
    return waits


@pytest.mark.parametrize("outage", ["freeze", "kill"])
def test_the_guard_goes_on_alone_says_so_once_and_waits_once(make_process, redis_server, caplog, monkeypatch, outage):
    rig = make_process(is_hasty=True)
    getattr(redis_server, outage)()
    waits = count_waits(monkeypatch)
    assert rig.run_errors([5] * 20).reason == "stalled"
    with loop("fix", loop_id="job", policy=Policy(budget=Budget(max_iterations=30))) as run:
        for attempt in run:
            attempt.report(error_signal=0.5**attempt.number)
    assert (run.decision.reason, run.decision.totals.iterations) == ("max_iterations", 30)
    assert len(waits) <= 1
    assert not rig.guard.force_flush()
    assert len(notices(caplog)) == 1
    assert f"127.0.0.1:{redis_server.port}" in notices(caplog)[0]
    assert rig.total("loopguard.faults", component="redis") >= 1
    assert [each.reason for each in rig.decisions if each.should_stop] == ["stalled", "max_iterations"]


def test_with_the_server_gone_a_joined_loop_is_judged_on_what_the_process_knows(make_process, redis_server):
    other, rig = make_process(), make_process()
    work(other, 5, 5, 5)
    assert other.guard.force_flush()
    assert totals(rig).iterations == 3
    redis_server.kill()
    work(rig, 5, 5, 5)
    assert rig.guard.decision(loop_id="job").reason == "stalled"
    wait_until(lambda: rig.decisions and rig.decisions[-1].should_stop)


def test_a_late_reply_is_no_reason_to_judge_a_part_of_a_loop(make_process, redis_server, monkeypatch):
    monkeypatch.setattr("otel_loopguard._stores.redis.connection.SOCKET_TIMEOUT_SECONDS", 100)
    other, rig = make_process(Policy(budget=Budget(max_iterations=12))), make_process()
    work(other, 5)
    assert other.guard.force_flush()
    assert totals(rig).iterations == 1
    client_of(rig).syncer.wait_seconds = syncer.WAIT_SECONDS
    redis_server.freeze()
    while not rig.guard.should_stop(loop_id="job"):
        work(rig, 5)
    assert [(each.reason, each.totals.iterations) for each in rig.decisions] == [("max_iterations", 12)]


def test_the_brake_works_locally_in_an_outage_and_is_shared_afterwards(make_process, redis_server):
    rig = make_process(is_hasty=True)
    redis_server.kill()
    with rig.named("work") as root:
        rig.iteration(5)
        rig.guard.stop(trace_id(root))
        assert rig.guard.should_stop()
        redis_server.start()
        outsider = make_process()
        wait_until(lambda: outsider.guard.should_stop(trace_id(root)))
    assert [each.reason for each in rig.decisions] == ["manual"]


def test_after_a_freeze_writes_that_timed_out_count_once(make_process, redis_server):
    rig, other = make_process(is_hasty=True), make_process()
    work(rig, 100)
    wait_until(rig.guard.force_flush)
    redis_server.freeze()
    work(rig, 50, 25)
    assert totals(rig).iterations == 3
    wait_until(lambda: "Timeout" in client_of(rig).syncer.failure)
    work(rig, 12)
    redis_server.thaw()
    wait_until(lambda: totals(other).iterations >= 4)
    wait_until(rig.guard.force_flush)
    assert totals(other).iterations == totals(rig).iterations == 4


@pytest.mark.parametrize("each_before", [2, 150])
def test_after_a_restart_the_processes_put_back_what_they_knew(make_process, redis_server, each_before):
    policy = Policy(budget=Budget(max_iterations=None))
    first, second = make_process(policy), make_process(policy)
    errors = (0.9**number for number in range(1000))
    for _ in range(each_before):
        for rig in (first, second):
            work(rig, next(errors))
            assert rig.guard.force_flush()
    redis_server.kill()
    for rig in (second, first):
        work(rig, next(errors))
    redis_server.start()
    for rig in (first, second):
        wait_until(rig.guard.force_flush)
    for rig in (make_process(), first, second):
        decision = rig.guard.decision(loop_id="job")
        assert (decision.totals.iterations, decision.action) == (2 * each_before + 2, "continue")
        assert decision.trend.fitted_gain == pytest.approx(0.9)


def test_a_stop_outlives_a_restart_that_nobody_saw(make_process, redis_server):
    rig = make_process()
    rig.guard.stop(loop_id="idle")
    work(rig, 5)
    assert rig.guard.force_flush()
    redis_server.kill()
    redis_server.start()
    work(rig, 4)
    outsider = make_process()
    wait_until(lambda: outsider.guard.should_stop(loop_id="idle") and totals(outsider).iterations == 2)


def test_a_reset_after_a_restart_is_not_undone_by_a_process_that_remembers_the_stop(make_process, redis_server):
    rig = make_process()
    work(rig, 0)
    assert rig.guard.should_stop(loop_id="job")
    redis_server.client.flushall()
    make_process().guard.reset(loop_id="job")
    assert not rig.guard.should_stop(loop_id="job")
    assert not make_process().guard.should_stop(loop_id="job")


def test_a_failover_that_loses_the_end_of_a_log_is_made_good(make_process, redis_server):
    rig, other, key = make_process(), make_process(), "loopguard:v1:{id:job}"
    work(rig, 100)
    assert rig.guard.force_flush()
    replica = redis_server.client.dump(key)
    work(rig, 50)
    assert rig.guard.force_flush()
    redis_server.client.restore(key, 0, replica, replace=True)
    work(other, 25, 12)
    assert other.guard.force_flush()
    assert totals(rig).iterations == totals(other).iterations == 4


def test_a_large_backlog_that_is_sent_twice_counts_once(make_process, redis_server):
    rig = make_process(Policy(budget=Budget(max_iterations=None)))
    work(rig, 1000)
    assert rig.guard.force_flush()
    redis_server.kill()
    work(rig, *range(999, 499, -1))
    assert not rig.guard.force_flush()
    backlog = list(client_of(rig).logs["job"].pending.values())
    redis_server.start()
    wait_until(rig.guard.force_flush)
    with client_of(rig).lock:
        for entry in backlog:
            client_of(rig).add("job", entry)
    assert rig.guard.force_flush()
    assert totals(make_process()).iterations == 501


def test_the_backlog_is_bounded_and_limits_still_hold(make_process, redis_server, monkeypatch, caplog):
    monkeypatch.setattr(client, "MAX_BACKLOG", 20)
    rig = make_process(Policy(budget=Budget(max_iterations=60)))
    redis_server.kill()
    with loop("fix", loop_id="job") as run:
        for attempt in run:
            attempt.report(error_signal=0.9**attempt.number)
    assert (run.decision.reason, run.decision.totals.iterations) == ("max_iterations", 60)
    assert sum(len(each.pending) for each in client_of(rig).logs.values()) < 30
    assert sum("waiting for Redis" in each for each in notices(caplog)) == 1
    redis_server.start()
    wait_until(rig.guard.force_flush)
    assert make_process().guard.should_stop(loop_id="job")


def test_a_name_lookup_that_hangs_does_not_hold_up_the_agent(make_process, redis_server, monkeypatch):
    may_answer, look_up = threading.Event(), socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args: may_answer.wait() and look_up(*args))
    rig = make_process(is_hasty=True)
    assert rig.run_errors([3, 0]).reason == "target_met"
    assert not rig.guard.force_flush()
    may_answer.set()
    wait_until(rig.guard.force_flush)


def test_a_server_that_is_down_at_the_start_is_no_error(make_process):
    rig = make_process(url=f"redis://127.0.0.1:{free_port()}")
    assert rig.run_errors([3, 0]).reason == "target_met"


def test_a_full_server_is_an_outage(make_process, redis_server, caplog):
    rig = make_process()
    redis_server.client.config_set("maxmemory", 1)
    work(rig, 3, 0)
    assert rig.guard.should_stop(loop_id="job")
    assert "maxmemory" in notices(caplog)[0]
    redis_server.client.config_set("maxmemory", 0)
    wait_until(rig.guard.force_flush)
    assert totals(make_process()).iterations == 2


@pytest.mark.parametrize("damage", ["type", "entry"])
def test_a_key_that_holds_something_else_costs_that_loop_only(make_process, redis_server, caplog, damage):
    key = "loopguard:v1:{id:job}"
    if damage == "type":
        redis_server.client.set(key, "not ours")
    else:
        redis_server.client.hset(key, mapping={"life": "1", "last": 1, "1": '["open","x",1,"w","",7]'})
    rig = make_process()
    for _ in range(6):
        work(rig, 5)
        rig.guard.should_stop(loop_id="job")
    assert rig.guard.decision(loop_id="job").reason == rig.decisions[-1].reason == "stalled"
    assert rig.decisions[-1].should_stop
    rig.guard.stop(loop_id="another")
    assert make_process().guard.should_stop(loop_id="another")
    assert ["LOOPGUARD_REDIS_PREFIX" in each for each in notices(caplog)] == [True]


def test_a_password_is_used_and_never_logged(make_process, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    with RedisServer(tmp_path, password="right-secret") as server:
        make_process(url=server.url).guard.stop(loop_id="job")
        assert server.key_names() == ["loopguard:v1:{id:job}"]
        assert not make_process(url=server.url.replace("right", "wrong")).guard.should_stop(loop_id="job")
    assert "password" in notices(caplog)[0]
    assert "secret" not in caplog.text
