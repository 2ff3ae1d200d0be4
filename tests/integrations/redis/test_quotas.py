"""Quotas that several processes share."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from otel_loopguard import Policy, Quota
from otel_loopguard._guard.redis_commands import read_quotas
from otel_loopguard._stores.redis import quotas
from otel_loopguard._stores.redis.connection import Call, Connection
from otel_loopguard._stores.redis.scripts import CHARGE
from tests.integrations.redis.tasks import in_parallel, store_of, verdicts
from tests.support.redis_server import wait_until
from tests.support.rig import SECOND, trace_id
from tests.support.spending import check_spending

TEN_STEPS = Policy(quotas=[Quota(per="user.id", max_steps=10)], detectors=[])


def request(rig, calls=1, user="ada"):
    """How many of the calls it was let make."""
    with rig.span("request", {"user.id": user}), rig.agent():
        for made in range(calls):
            if rig.guard.should_stop():
                return made
            rig.chat()
        rig.guard.should_stop()
    return calls


def steps(redis_server):
    return {account.key: balance.used.steps for account, balance in read_quotas(redis_server.url)}


def test_it_warns_once_and_stops_every_process_before_its_first_call(make_process, caplog):
    workers = [make_process(TEN_STEPS) for _ in range(3)]
    assert [request(worker, 2) for worker in workers * 2] == [2, 2, 2, 2, 2, 0]
    assert sorted(verdicts(*workers)) == [("stop", "quota"), ("stop", "quota"), ("warn", "quota")]
    assert [request(make_process(TEN_STEPS), user=user) for user in ("ada", "a {b}:c ✓")] == [0, 1]
    assert "this process alone" not in caplog.text


def test_four_processes_count_exactly_and_one_warns(redis_server):
    warnings = in_parallel(redis_server, "charge", "100")
    ((_, balance),) = read_quotas(redis_server.url)
    assert (balance.used.steps, balance.used.tokens, sum(warnings)) == (400, 2800, 1)
    assert balance.used.cost_usd == pytest.approx(0.4)


def test_charges_that_timed_out_count_once(make_process, redis_server):
    rig = make_process(TEN_STEPS, is_hasty=True)
    request(rig)
    wait_until(rig.guard.force_flush)
    redis_server.freeze()
    with rig.span("request", {"user.id": "ada"}):
        rig.chat()
    wait_until(lambda: "Timeout" in store_of(rig).syncer.failure)
    assert request(rig, 3) == 3
    redis_server.thaw()
    wait_until(rig.guard.force_flush)
    assert steps(redis_server) == {"ada": 5}


@pytest.mark.parametrize("outage", ["freeze", "kill"])
def test_in_an_outage_it_holds_on_local_counts(make_process, redis_server, outage):
    assert request(make_process(TEN_STEPS), 4) == 4
    rig = make_process(TEN_STEPS, is_hasty=True)
    assert request(rig) == 1
    wait_until(rig.guard.force_flush)
    getattr(redis_server, outage)()
    assert request(rig, 20) == 5
    assert verdicts(rig) == [("warn", "quota"), ("stop", "quota")]


def test_after_a_restart_the_processes_put_the_counts_back(make_process, redis_server):
    first, second = make_process(TEN_STEPS), make_process(TEN_STEPS)
    request(first, 3), request(second, 2), request(first, 4, user="idle")
    redis_server.kill()
    request(first), request(second)
    redis_server.start()
    for rig in (first, second):
        wait_until(rig.guard.force_flush)
    wait_until(lambda: steps(redis_server) == {"ada": 7, "idle": 4})


def test_it_lasts_for_its_window_whatever_the_expiry(make_process, redis_server):
    policy = Policy(quotas=[Quota(window="month", max_steps=9), Quota(per="user.id", max_steps=9)])
    rig = make_process(policy, expiry_seconds=1)
    request(rig)
    monthly, for_life = (key for key in redis_server.key_names() if "{quota:" in key)
    end = policy.quotas[0]._window(time.time_ns()).end
    assert redis_server.client.ttl(monthly) >= end - time.time()
    assert redis_server.client.ttl(for_life) == -1


def test_it_renews_at_the_turn_of_its_window(make_process, redis_server, monkeypatch):
    policy = Policy(quotas=[Quota(per="user.id", window="hour", max_steps=2)], detectors=[])
    rig, outsider = make_process(policy), make_process()
    for module in ("_sources.spans.questions", "_guard.ids", "_stores.redis.quotas", "_guard.redis_commands"):
        monkeypatch.setattr(f"otel_loopguard.{module}.time_ns", lambda: rig.clock)
    rig.clock = (rig.clock // (3600 * SECOND) + 2) * 3600 * SECOND - SECOND
    with rig.span("request", {"user.id": "ada"}) as root, rig.agent():
        rig.chat(), rig.chat()
        assert rig.guard.decision().reason == outsider.guard.decision(trace_id(root)).reason == "quota"
        rig.clock += SECOND
        assert not rig.guard.should_stop()
        assert not outsider.guard.should_stop(trace_id(root))
    assert request(rig, 5) == 2
    assert steps(redis_server) == {"ada": 2}


def test_a_resume_in_another_process_grants_more_of_it(make_process):
    rig = make_process(TEN_STEPS)
    with rig.span("request", {"user.id": "ada"}) as root, rig.agent():
        while not rig.guard.should_stop():
            rig.chat()
        assert not make_process().guard.resume(trace_id(root), extra_steps=3).should_stop
        assert not rig.guard.should_stop()
    assert request(make_process(TEN_STEPS), 5) == 3


def test_counts_that_are_dropped_from_memory_are_read_again(make_process, monkeypatch):
    monkeypatch.setattr(quotas, "MAX_CACHED_KEYS", 3)
    rig = make_process(TEN_STEPS)
    assert [request(rig, 6, user=str(number % 6)) for number in range(12)] == [6] * 6 + [4] * 6
    assert len(list(store_of(rig).quotas.balances(time.time_ns()))) <= 4


def test_a_hash_stays_small_however_many_processes_come_and_go(redis_server):
    def charge(writer, batch):
        return Call(CHARGE, "quota:service", (writer, batch, 0, "[]", "", "", "1 0 0 0 0 0"))

    calls = [charge("steady", 1)]
    for number in range(3000):
        calls += [charge("steady", number + 2), charge(f"brief-{number}", 1), charge("steady", number + 2)]
    connection = Connection(redis_server.patient_url)
    replies = [connection.run(calls[start : start + 500]) for start in range(0, len(calls), 500)]
    connection.disconnect()
    assert replies[-1][-1][1] == b"6001 0 0 0 0 0"
    assert redis_server.client.hlen("loopguard:v1:{quota:service}") < 2100


def test_strange_values_do_not_cut_the_process_off(make_process, redis_server, caplog):
    rig = make_process(Policy(quotas=[Quota(per="user.id", max_tokens=10)]))
    for _ in range(3):
        with rig.span("request", {"user.id": "\ud800\n}" * 200, "loopguard.id": "\ud800\n}"}):
            rig.chat(tokens=1e308, **{"gen_ai.usage.cost": 1e308})
            rig.chat(tokens=2**63 - 1, **{"gen_ai.usage.cost": float("nan")})
            rig.guard.should_stop()
    assert request(rig) == 1
    assert steps(redis_server)["ada"] == 1
    assert "Redis" not in caplog.text


def test_a_key_that_holds_something_else_costs_that_quota_its_sharing(make_process, redis_server, caplog):
    redis_server.client.set("loopguard:v1:{quota:user.id:ada:0-}", "not ours")
    rig = make_process(TEN_STEPS)
    assert [request(rig, 20), request(rig, user="bob")] == [10, 1]
    assert steps(redis_server) == {"bob": 1}
    assert caplog.text.count("LOOPGUARD_REDIS_PREFIX") == 1


@pytest.mark.parametrize(("eviction", "notices"), [("noeviction", 0), ("volatile-lru", 1), ("allkeys-lru", 1)])
def test_it_says_once_if_the_server_can_drop_a_count(make_process, redis_server, caplog, eviction, notices):
    redis_server.client.config_set("maxmemory-policy", eviction)
    assert request(make_process(TEN_STEPS), 3) == 3
    assert caplog.text.count(f"maxmemory-policy {eviction}") == notices


def test_another_time_zone_keeps_the_spend(make_process, redis_server):
    def in_zone(name):
        return make_process(Policy(quotas=[Quota(per="user.id", window="month", max_steps=10, timezone=name)]))

    assert request(in_zone("UTC"), 4) == 4
    unasked = in_zone("Asia/Tokyo")
    with unasked.span("request", {"user.id": "ada"}):
        unasked.chat()
    unasked.guard.force_flush()
    assert request(in_zone("America/Lima"), 10) == 5
    assert steps(redis_server) == {"ada": 10}


@pytest.mark.parametrize("seed", range(4))
def test_spend_passes_a_limit_only_by_the_calls_that_were_running(make_process, seed):
    check_spending(make_process, seed, has_processes=True)


def test_more_keys_than_one_round_trip_takes_are_all_sent_after_an_outage(make_process, redis_server):
    rig = make_process(Policy(quotas=[Quota(per="user.id", window="month", max_steps=10)], detectors=[]))
    redis_server.kill()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: request(rig, user=str(number % 150)), range(300)))
    redis_server.start()
    wait_until(rig.guard.force_flush)
    assert steps(redis_server) == {str(user): 2 for user in range(150)}


def test_a_quota_that_a_deploy_removes_no_longer_stops_a_joined_loop(make_process):
    before, after = make_process(TEN_STEPS), make_process(Policy(detectors=[]))
    for rig, is_stopped in ((before, True), (after, False)):
        with rig.span("request", {"user.id": "ada", "loopguard.id": "job"}):
            for _ in range(10 * is_stopped):
                rig.chat()
            assert rig.guard.should_stop() is is_stopped
