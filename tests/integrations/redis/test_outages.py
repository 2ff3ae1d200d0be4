"""A server that is frozen, gone, restarted or refusing neither hangs nor crashes the agent."""

import logging
import socket
import threading

import pytest

from otel_loopguard import Budget, Policy, loop
from otel_loopguard._stores.redis import connection, store
from tests.integrations.redis.tasks import store_of
from tests.support.ports import free_port
from tests.support.redis_server import RedisServer, wait_until
from tests.support.rig import trace_id


def notices(caplog):
    return [each.getMessage() for each in caplog.records if each.name == "otel_loopguard" and "Redis" in each.message]


def totals(rig):
    return rig.guard.decision(loop_id="job").totals


def work(rig, *errors):
    with rig.span("request"):
        for error in errors:
            rig.iteration(error, id="job")


@pytest.mark.parametrize("outage", ["freeze", "kill"])
def test_the_guard_goes_on_alone_says_so_once_and_waits_once(make_process, redis_server, caplog, monkeypatch, outage):
    rig = make_process(is_hasty=True)
    getattr(redis_server, outage)()
    waits, ask = [], store_of(rig).syncer._ask
    monkeypatch.setattr(store_of(rig).syncer, "_ask", lambda *arguments: waits.append(1) or ask(*arguments))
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
    wait_until(lambda: "Timeout" in store_of(rig).syncer.failure)
    work(rig, 12)
    redis_server.thaw()
    wait_until(lambda: totals(other).iterations >= 4)
    wait_until(rig.guard.force_flush)
    assert totals(other).iterations == totals(rig).iterations == 4


def test_a_write_whose_reply_was_lost_counts_once_although_others_have_written_since(make_process, monkeypatch):
    rig, other = make_process(), make_process()
    assert totals(rig).iterations == 0
    link = store_of(rig).syncer.connection

    def lose_reply(calls):
        monkeypatch.delattr(link, "run")
        link.run(calls)
        work(other, 50)
        assert other.guard.force_flush()
        raise TimeoutError

    monkeypatch.setitem(vars(link), "run", lose_reply)
    work(rig, 100)
    wait_until(rig.guard.force_flush)
    assert totals(rig).iterations == totals(other).iterations == 2


def test_after_a_loss_of_data_the_first_writers_copy_stands(make_process, redis_server):
    first, second = make_process(), make_process()
    for rig, error in ((first, 100), (second, 50), (first, 25)):
        work(rig, error)
        assert rig.guard.force_flush()
    redis_server.client.flushall()
    for rig, error in ((first, 12), (second, 6)):
        work(rig, error)
        assert rig.guard.force_flush()
    assert [totals(each).iterations for each in (first, second, make_process())] == [5] * 3


def test_a_later_failure_of_another_kind_is_logged_too(make_process, tmp_path, caplog):
    with RedisServer(tmp_path, password="right") as server:
        server.freeze()
        make_process(url=server.url.replace("right", "wrong"), is_hasty=True).guard.should_stop(loop_id="job")
        server.thaw()
        wait_until(lambda: len(notices(caplog)) == 2)
    assert ["password" in each for each in notices(caplog)] == [False, True]


def test_a_reset_after_a_restart_is_not_undone_by_a_process_that_remembers_the_stop(make_process, redis_server):
    rig = make_process()
    work(rig, 0)
    assert rig.guard.should_stop(loop_id="job")
    redis_server.client.flushall()
    make_process().guard.reset(loop_id="job")
    assert not rig.guard.should_stop(loop_id="job")
    assert not make_process().guard.should_stop(loop_id="job")


def test_the_backlog_is_bounded_and_limits_still_hold(make_process, redis_server, monkeypatch, caplog):
    monkeypatch.setattr(store, "MAX_BACKLOG", 20)
    rig = make_process(Policy(budget=Budget(max_iterations=60)))
    redis_server.kill()
    with loop("fix", loop_id="job") as run:
        for attempt in run:
            attempt.report(error_signal=0.9**attempt.number)
    assert (run.decision.reason, run.decision.totals.iterations) == ("max_iterations", 60)
    assert sum(len(each._waiting) for each in store_of(rig).unsent) < 20
    assert sum("waiting for Redis" in each for each in notices(caplog)) == 1
    redis_server.start()
    wait_until(rig.guard.force_flush)
    assert make_process().guard.should_stop(loop_id="job")


def test_a_name_lookup_that_hangs_does_not_hold_up_the_agent(make_process, redis_server, monkeypatch):
    may_answer, look_up = threading.Event(), socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args: may_answer.wait() and look_up(*args))
    monkeypatch.setattr(connection, "CONNECT_SECONDS", 0.3)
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


@pytest.mark.parametrize("damage", ["type", "tree", "format 1"])
def test_a_key_that_holds_something_else_costs_that_loop_only(make_process, redis_server, caplog, damage):
    key = "loopguard:v2:{id:job}"
    if damage == "type":
        redis_server.client.set(key, "not ours")
    elif damage == "tree":
        redis_server.client.hset(key, mapping={"writes": "a" * 24, "tree": "not ours"})
    else:
        redis_server.client.hset(key.replace("v2", "v1"), mapping={"last": 1, "1": '["open","x",1,"w","",7]'})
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
        assert server.key_names() == ["loopguard:v2:{id:job}"]
        assert not make_process(url=server.url.replace("right", "wrong")).guard.should_stop(loop_id="job")
    assert "password" in notices(caplog)[0]
    assert "secret" not in caplog.text


def test_a_connection_that_the_server_has_closed_is_no_outage(make_process, redis_server, caplog):
    rig = make_process()
    assert not rig.guard.should_stop(loop_id="job")
    make_process().guard.stop(loop_id="job")
    redis_server.client.client_kill_filter(_type="normal", skipme=True)
    assert (rig.guard.should_stop(loop_id="job"), notices(caplog)) == (True, [])
