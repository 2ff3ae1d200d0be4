"""`max_identical_calls` holds across processes."""

import random

import pytest

from otel_loopguard import Policy, ToolPolicy, check_call, loop, should_stop
from tests.integrations.redis.tasks import headers, in_parallel, task
from tests.support import limited_turns
from tests.support.redis_server import wait_until
from tests.support.rig import trace_id

POLICY = Policy(tools={"refund": ToolPolicy(max_identical_calls=1)})
JOB = {"baggage": "loopguard.id=job"}


def check(worker, carrier=JOB, order="secret-7"):
    with task(worker, carrier), worker.span("task"):
        return worker.guard.check_call("refund", {"order": order})


def test_a_call_that_one_worker_made_is_refused_in_another(make_process, redis_server):
    first, second, coordinator = (make_process(POLICY) for _ in range(3))
    with coordinator.span() as root:
        assert [check(each, headers()).allowed for each in (first, second, first)] == [True, False, False]
        assert check(second, headers(), order=8)
        assert coordinator.guard.decision(trace_id(root)).totals.refused_calls == 2
    with coordinator.span():
        assert check(second, headers())
    assert not any(b"secret" in each for key in redis_server.key_names() for each in redis_server.client.hvals(key))


@pytest.mark.parametrize("how", ["span", "release"])
def test_a_call_that_failed_does_not_count(make_process, how):
    first, second = make_process(POLICY), make_process(POLICY)
    with task(first, JOB), first.span("task"):
        allowed = first.guard.check_call("refund", {"order": "secret-7"})
        allowed.release() if how == "release" else first.tool("refund", {"order": "secret-7"}, "no", is_error=True)
    assert [check(second).allowed, check(first).allowed] == [True, False]


@pytest.mark.parametrize("loop_id", [None, "job"])
def test_a_loops_own_limit_holds_after_another_process_has_saved_it(make_process, loop_id):
    other, _ = make_process(), make_process()
    with loop("support", policy=POLICY, loop_id=loop_id) as run:
        assert check_call("refund", {"order": 7})
        other.guard.resume(run.trace_id)
        assert not should_stop()
        assert not check_call("refund", {"order": 7})
        assert not check_call("refund", {"order": 7}, loop_id=run.decision.loop_id)


@pytest.mark.parametrize("kind", ["agent", "named"])
def test_a_coordinators_loop_and_its_worker_refuse_each_others_calls(make_process, kind):
    coordinator, worker = make_process(POLICY), make_process(POLICY)
    with getattr(coordinator, kind)("support"):
        coordinator.chat()
        assert coordinator.guard.check_call("refund", {"order": 7})
        assert not check(worker, headers(), order=7)
        workers = check(worker, headers(), order=8)
        assert workers
        assert not coordinator.guard.check_call("refund", {"order": 8})
        workers.release()
        assert worker.guard.force_flush()
        assert coordinator.guard.check_call("refund", {"order": 8})


def test_an_overrides_limit_holds_in_a_process_that_does_not_know_the_loops_name(make_process):
    coordinator, worker, other = (make_process(Policy(loops={"support": POLICY})) for _ in range(3))
    with coordinator.named("support"):
        assert not coordinator.guard.should_stop()
        assert check(worker, headers())
        with task(worker, headers()), worker.agent():
            assert not worker.guard.check_call("refund", {"order": "secret-7"})
    with coordinator.named("support", id="job"):
        assert coordinator.guard.check_call("refund", {"order": 7})
    assert not other.guard.check_call("refund", {"order": 7}, loop_id="job")


def test_of_parallel_duplicates_in_four_processes_one_is_allowed(redis_server):
    allowed = in_parallel(redis_server, "claim", "40")
    assert sorted(order for each in allowed for order in each) == list(range(40))


def test_claims_outlast_many_others_and_a_restart_but_not_a_reset(make_process, redis_server):
    first = make_process(POLICY)
    assert all(check(first, order=order) for order in range(600))
    assert not check(make_process(POLICY), order=0)
    redis_server.client.flushall()
    assert not check(first, order=1)
    assert not check(make_process(POLICY), order=2)
    make_process().guard.reset(loop_id="job")
    assert [check(each, order=2).allowed for each in (make_process(POLICY), first)] == [True, False]


def test_with_the_server_frozen_only_a_loop_of_this_process_alone_makes_a_limited_call(make_process, redis_server):
    rig = make_process(POLICY, is_hasty=True)
    redis_server.freeze()
    assert "Check first" in rig.guard.check_call("refund", {"order": 7}, loop_id="job").message
    with rig.span():
        assert [rig.guard.check_call("refund", {"order": 7}).allowed for _ in range(2)] == [True, False]
    redis_server.thaw()
    wait_until(rig.guard.force_flush)
    assert make_process(POLICY).guard.check_call("refund", {"order": 7}, loop_id="job")


@pytest.mark.parametrize("seed", range(4))
def test_a_limit_holds_whatever_happens_in_a_turn_and_to_the_processes(make_process, seed):
    dice, processes = random.Random(seed), [make_process(limited_turns.POLICY) for _ in range(2)]

    def next_process():
        if dice.random() < 0.3:
            processes.pop(0).guard.shutdown()
            processes.append(make_process(limited_turns.POLICY))
        return dice.choice(processes)

    limited_turns.play(seed, next_process)


@pytest.mark.parametrize(("loops", "workers"), [("enforce", "observe"), ("observe", "enforce")])
def test_a_refusal_goes_by_the_mode_of_the_shared_loop(make_process, loops, workers):
    coordinator, worker = (make_process(Policy(mode=mode, tools=POLICY.tools)) for mode in (loops, workers))
    with coordinator.named("support"):
        coordinator.guard.should_stop()
        assert [check(worker, headers()).allowed for _ in range(2)] == [True, loops == "observe"]
