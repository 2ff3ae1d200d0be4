"""What is in the server: keys, expiry, repeats, and a cluster."""

import pytest

from otel_loopguard import Budget, Policy, Quota, loop
from otel_loopguard._guard.redis_commands import read_quotas, send_command
from tests.integrations.redis.tasks import store_of
from tests.support.redis_server import redis_cluster, wait_until
from tests.support.rig import trace_id

HOUR = 3600


def test_traces_with_no_loop_cause_no_traffic(make_process, redis_server):
    rig = make_process()
    before = redis_server.client.info("stats")["total_connections_received"]
    for _ in range(20):
        with rig.span("GET /"), rig.span("SELECT"):
            pass
    assert rig.guard.force_flush()
    assert redis_server.client.info("stats")["total_connections_received"] == before


def test_asking_about_an_unknown_loop_stores_nothing(make_process, redis_server):
    guard = make_process().guard
    assert not guard.decision("a" * 32).observed
    assert not guard.decision(loop_id="job").observed
    assert redis_server.key_names() == []


def test_a_loop_in_one_process_is_written_on_its_spans_as_without_redis(make_process, rig):
    def written(each):
        decision = each.run_errors([9, 5, 5, 5, 5, 5, 5, 5])
        spans = [[event.name for event in span.events] for span in each.exporter.get_finished_spans()]
        return spans, decision.message, decision.trend, [one.action for one in each.decisions]

    assert written(rig) == written(make_process())


def test_keys_are_prefixed_versioned_and_expire(make_process, redis_server, monkeypatch):
    monkeypatch.setenv("LOOPGUARD_REDIS_PREFIX", "team:staging")
    rig = make_process()
    with rig.named("work") as root:
        rig.iteration(3)
        assert rig.guard.force_flush()
        (key,) = redis_server.key_names()
        assert key == f"team:staging:v2:{{trace:{trace_id(root):032x}}}"
        assert 23 * HOUR < redis_server.client.ttl(key) <= 24 * HOUR
    assert rig.guard.force_flush()
    assert 0 < redis_server.client.ttl(key) <= HOUR
    monkeypatch.delenv("LOOPGUARD_REDIS_PREFIX")
    assert not make_process().guard.decision(trace_id(root)).observed


@pytest.mark.parametrize("shape", ["root", "loop with an id", "iteration with an id"])
def test_a_finished_loops_keys_expire_sooner(make_process, redis_server, shape):
    rig = make_process()
    with loop("fix", loop_id="job") if shape == "loop with an id" else rig.span():
        rig.iteration(0, id="job" if shape == "iteration with an id" else None)
        assert rig.guard.should_stop()
    assert rig.guard.force_flush()
    assert {0 < redis_server.client.ttl(key) <= HOUR for key in redis_server.key_names()} == {True}


def test_only_the_loop_that_requests_pass_through_and_a_brake_are_kept_for_long(make_process, redis_server):
    rig = make_process()
    for error in (3, 2):
        with rig.span("request"):
            rig.guard.should_stop()
            rig.iteration(error, id="job")
    rig.guard.stop(loop_id="queued")
    assert rig.guard.force_flush()
    kept = [key for key in redis_server.key_names() if redis_server.client.ttl(key) > HOUR]
    assert kept == ["loopguard:v2:{id:job}", "loopguard:v2:{id:queued}"]


def test_an_expired_loop_is_not_brought_back(make_process, redis_server):
    reader, writer = make_process(expiry_seconds=2), make_process(expiry_seconds=2)
    for _ in range(2):
        with loop("fix", loop_id="nightly") as run:
            for attempt in run:
                attempt.report(error_signal=2 - attempt.number)
            assert reader.guard.should_stop(loop_id="nightly")
        assert run.decision.totals.iterations == attempt.number == 2
        attempt = None
        assert writer.guard.force_flush()
        wait_until(lambda: not redis_server.key_names())
        assert not reader.guard.decision(loop_id="nightly").observed


def test_no_content_is_stored(make_process, redis_server):
    rig = make_process()
    with loop("fix") as run:
        for attempt in run:
            attempt.report(thought="secret", tool="search", arguments="secret", result="secret", output="secret")
    assert run.decision.reason == "tool_repeat"
    assert rig.guard.force_flush()
    stored = b" ".join(value for key in redis_server.key_names() for value in redis_server.client.hvals(key))
    assert b"tool_repeat" in stored
    assert b"secret" not in stored


def test_a_callback_may_ask_the_guard(make_process):
    answers = []
    rig = make_process(on_decision=lambda decision: answers.append(rig.guard.should_stop(loop_id="job")))
    rig.iteration(0, id="job")
    assert rig.guard.force_flush()
    assert answers == [True]


def test_loops_that_are_dropped_from_memory_are_read_again(make_process):
    rig = make_process(max_loops=10)
    for _ in range(6):
        for job in range(30):
            rig.iteration(5, id=f"job-{job}")
            assert rig.guard.force_flush()
    assert {rig.guard.decision(loop_id=f"job-{job}").reason for job in range(30)} == {"stalled"}


def test_a_trace_with_very_many_agents_keeps_its_budget(make_process):
    rig = make_process(Policy(budget=Budget(max_tokens=300 * 110)))
    with rig.span() as root:
        for _ in range(300):
            with rig.agent():
                rig.chat(tokens=100)
        assert rig.guard.force_flush()
        decision = make_process().guard.decision(trace_id(root))
    assert (decision.reason, decision.totals.tokens) == ("max_tokens", 300 * 110)


def test_a_cluster_is_found_from_one_of_its_nodes(make_process, tmp_path, caplog):
    with redis_cluster(tmp_path) as nodes:
        policy = Policy(quotas=[Quota(per="user.id", max_steps=9)])
        workers = [make_process(policy, url=node.url) for node in nodes]
        for number, worker in enumerate(workers * 4):
            with worker.span("request", {"user.id": str(number % 6)}), worker.agent():
                worker.chat()
                agent = worker.guard.decision().loop_id
            assert worker.guard.force_flush()
        assert [balance.used.steps for _, balance in read_quotas(nodes[0].url)] == [2] * 6
        assert send_command(nodes[1].url, "stop", loop_id=agent).is_known

        for worker in workers * 2:
            for job in range(20):
                worker.iteration(5, id=f"job-{job}")
            assert worker.guard.force_flush()
        reader = make_process(url=nodes[0].url)
        decisions = [reader.guard.decision(loop_id=f"job-{job}") for job in range(20)]
        assert {(each.reason, each.should_stop, each.totals.iterations) for each in decisions} == {("stalled", True, 6)}
        assert all(node.key_names() for node in nodes)
        assert "Redis" not in caplog.text


def test_a_span_that_ends_while_its_loop_is_first_read_counts_once(make_process, monkeypatch):
    writer, rig = make_process(), make_process()
    writer.iteration(9, id="job")
    assert writer.guard.force_flush()
    memory = store_of(rig)._memory
    entry_of = memory.entry

    def make_entry_and_work(key, new_tree):
        vars(memory)["entry"] = entry_of
        entry = entry_of(key, new_tree)
        rig.iteration(5, id="job")
        return entry

    monkeypatch.setitem(vars(memory), "entry", make_entry_and_work)
    assert rig.guard.decision(loop_id="job").totals.iterations == 2


def test_an_expiry_that_stands_for_never_is_no_outage(make_process, caplog):
    rig = make_process(expiry_seconds=1e30)
    rig.iteration(5, id="job")
    assert (rig.guard.force_flush(), "Redis" in caplog.text) == (True, False)
