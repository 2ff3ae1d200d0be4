"""Loops whose iterations run in several processes."""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

import pytest
from opentelemetry import baggage, context

from otel_loopguard import Budget, Convergence, Policy, loop
from tests.integrations.redis.tasks import hand_out, headers, task, verdicts
from tests.support.rig import trace_id

NO_LIMITS = Budget(max_iterations=None, max_steps=None)


def test_a_worker_who_sees_only_flat_errors_neither_warns_nor_stops(make_process):
    flat, falling, coordinator = make_process(), make_process(), make_process()
    with coordinator.span() as root:
        for number in range(10):
            hand_out(flat, 100)
            hand_out(falling, 90 / 4**number)
            hand_out(falling, 45 / 4**number)
            assert not coordinator.guard.should_stop(trace_id(root))
        decision = coordinator.guard.decision(trace_id(root))
    assert (decision.totals.iterations, decision.best_value, decision.action) == (30, 45 / 4**9, "continue")
    assert verdicts(flat, falling, coordinator) == []
    assert flat.events("loopguard.decision") == flat.exported("loopguard.decision") == []


@pytest.mark.parametrize(
    "errors",
    [[9, 5, 2, 0], [5] * 9, [5, 7, 10, 15, 30], [4, 9, 4, 9, 4, 9, 4, 9], list(range(80, 0, -1))],
    ids=["target", "stalled", "diverging", "oscillating", "limit"],
)
def test_a_loop_dealt_to_workers_is_judged_as_it_would_be_in_one_process(make_process, rig, errors):
    expected = rig.run_errors(errors)
    workers, coordinator = [make_process() for _ in range(3)], make_process()
    with coordinator.span() as root:
        for worker, error in zip(cycle(workers), errors):
            hand_out(worker, error)
            if coordinator.guard.should_stop(trace_id(root)):
                break
    for each in (*workers, coordinator, make_process()):
        decision = each.guard.decision(trace_id(root))
        assert (decision.action, decision.reason, decision.state) == ("stop", expected.reason, expected.state)
        assert (decision.trend, decision.message) == (expected.trend, expected.message)
        assert decision.totals.iterations == expected.totals.iterations
    assert sorted(verdicts(*workers, coordinator)) == sorted(verdicts(rig))
    assert sum(len(each.exported("loopguard.decision")) for each in (*workers, coordinator)) == len(rig.decisions)


def test_the_coordinators_root_span_gets_the_outcome_and_gives_the_target(make_process):
    worker, coordinator = make_process(), make_process()
    with coordinator.span(attributes={"loopguard.target": 3}) as root:
        errors = iter([9, 6, 3, 1])
        while not coordinator.guard.should_stop(trace_id(root)):
            hand_out(worker, next(errors))
    decision = worker.guard.decision(trace_id(root))
    assert (decision.reason, decision.totals.iterations) == ("target_met", 3)


@pytest.mark.parametrize("is_direct_child", [True, False])
def test_a_named_loops_policy_and_target_apply_to_its_workers(make_process, is_direct_child):
    worker = make_process(Policy(budget=Budget(max_iterations=2)))
    coordinator = make_process(Policy(loops={"tune": Policy(convergence=Convergence(patience=9))}))
    with coordinator.span() as root, coordinator.named("tune", target=1):
        for error in [5] * 8 + [1, 0]:
            if coordinator.guard.should_stop():
                break
            if is_direct_child:
                hand_out(worker, error)
            else:
                with coordinator.span("send"):
                    hand_out(worker, error)
        decision = coordinator.guard.decision()
        with task(worker, headers()):
            assert worker.guard.should_stop()
    assert (decision.reason, decision.totals.iterations, decision.loop_name) == ("target_met", 9, "tune")
    assert make_process().guard.decision(trace_id(root)).reason == "target_met"
    assert verdicts(worker, coordinator) == [("warn", "stalled"), ("stop", "target_met")]
    assert coordinator.exported("tune")[0].attributes["loopguard.reason"] == "target_met"


def test_loop_ends_on_what_its_workers_report(make_process):
    worker, coordinator = make_process(), make_process()
    errors = iter([8, 4, 2, 1])
    with loop("fix", target=2) as run:
        for _ in run:
            hand_out(worker, next(errors), output_ref="commit")
    assert (run.decision.reason, run.decision.best_value, run.decision.best_output_ref) == ("target_met", 2, "commit")
    assert verdicts(coordinator, worker) == [("stop", "target_met")]


def test_a_worker_goes_on_to_the_coordinators_next_loop(make_process):
    worker, coordinator = make_process(), make_process()
    with coordinator.span():
        for name in ("first", "second"):
            with coordinator.named(name):
                assert not coordinator.guard.should_stop()
                for error in (3, 0):
                    with task(worker, headers()), worker.span("task"):
                        assert not worker.guard.should_stop()
                        worker.iteration(error)
                assert coordinator.guard.decision().totals.iterations == 2
    assert [each.loop_name for each in worker.decisions] == ["first", "second"]


def test_workers_own_named_loops_stay_apart(make_process):
    first, second, coordinator = make_process(), make_process(), make_process()
    with coordinator.span():
        carriers = []
        for _ in range(2):
            with coordinator.span("send"):
                carriers.append(headers())
    with task(first, carriers[0]), first.named("inner"):
        first.iteration(0)
        assert first.guard.should_stop()
        with task(second, carriers[1]), second.named("inner"):
            second.iteration(4)
            assert not second.guard.should_stop()


@pytest.mark.parametrize("how", ["attribute", "baggage"])
def test_an_id_joins_iterations_of_different_traces(make_process, how):
    workers = [make_process(), make_process()]
    carrier = {"baggage": "loopguard.id=job-7"} if how == "baggage" else {}
    for worker, error in zip(cycle(workers), [5] * 6):
        assert not worker.guard.should_stop(loop_id="job-7")
        with task(worker, carrier), worker.span("request") as request:
            worker.iteration(error, id="job-7" if how == "attribute" else None)
    outsider = make_process()
    for each in (*workers, outsider):
        decision = each.guard.decision(loop_id="job-7")
        assert (decision.reason, decision.totals.iterations, decision.loop_id) == ("stalled", 6, "job-7")
    assert make_process().guard.should_stop(trace_id(request))
    assert sorted(verdicts(*workers)) == [("stop", "stalled"), ("warn", "stalled")]
    with task(make_process(), {"baggage": "loopguard.id=job-7"}) as newcomer:
        assert newcomer.guard.should_stop()
        with newcomer.span("request"):
            assert newcomer.guard.should_stop()


def test_loop_with_an_id_goes_on_where_another_process_left_off(make_process):
    numbers = []
    for errors in ([9, 8], [7, 6, 5, 4]):
        rig = make_process()
        with loop("fix", loop_id="job", policy=Policy(budget=Budget(max_iterations=4))) as run:
            for error, attempt in zip(errors, run, strict=False):
                numbers.append(attempt.number)
                attempt.report(error_signal=error, output=error)
        assert rig.guard.force_flush()
    assert (numbers, run.decision.reason, run.best_output) == ([1, 2, 3, 4], "max_iterations", 6)


def test_a_worker_who_asks_first_writes_the_true_state_on_its_span(make_process):
    for error in (9, 8, 7):
        with task(make_process(), {}) as worker:
            worker.guard.should_stop(loop_id="job")
            with worker.named("work", id="job"):
                worker.guard.should_stop()
                worker.iteration(error)
    (event,) = worker.events("loopguard.state")
    assert event.attributes["loopguard.state"] == "CONVERGING"


@pytest.mark.parametrize("is_in_agent", [True, False])
@pytest.mark.parametrize("shape", ["root", "named", "baggage"])
def test_a_token_budget_holds_across_workers(make_process, shape, is_in_agent):
    policy = Policy(budget=Budget(max_tokens=500))
    workers, coordinator = [make_process(policy) for _ in range(3)], make_process(policy)
    token = context.attach(baggage.set_baggage("loopguard.id", "job") if shape == "baggage" else context.get_current())
    with coordinator.named("plan") if shape == "named" else coordinator.span():
        for calls, worker in enumerate(cycle(workers)):
            if coordinator.guard.should_stop() or calls > 9:
                break
            with task(worker, headers()), worker.agent() if is_in_agent else worker.span("task"):
                worker.chat(tokens=100)
        decision = coordinator.guard.decision()
        with task(workers[0], headers()), workers[0].agent():
            assert workers[0].guard.should_stop()
    context.detach(token)
    assert (calls, decision.reason, decision.totals.tokens) == (5, "max_tokens", 550)
    assert verdicts(*workers, coordinator) == [("stop", "max_tokens")]


def test_a_met_target_outranks_the_limit_that_the_same_span_reaches(make_process):
    make_process(Policy(budget=Budget(max_tokens=100)))
    with loop("fix", loop_id="job") as run:
        for attempt in run:
            attempt.report(error_signal=0, input_tokens=500)
    assert run.decision.reason == "target_met"


def test_a_detectors_warning_and_stop_reach_other_processes(make_process):
    worker, coordinator = make_process(), make_process()
    seen = []
    with coordinator.named("plan"):
        while not coordinator.guard.should_stop():
            with task(worker, headers()), worker.span("task"):
                worker.step("search", {"q": "secret query"}, "secret result", thought="secret thought")
            seen.append(coordinator.guard.decision().action)
        assert coordinator.guard.decision().reason == "tool_repeat"
    assert seen[-2:] == ["warn", "stop"]
    assert verdicts(worker, coordinator) == [("warn", "tool_repeat"), ("stop", "tool_repeat")]


def test_observe_mode_is_the_loops_and_stops_nobody(make_process):
    worker, coordinator = make_process(), make_process(Policy(mode="observe"))
    with coordinator.span() as root:
        for _ in range(8):
            assert not coordinator.guard.should_stop()
            hand_out(worker, 5)
        for each in (worker, coordinator):
            decision = each.guard.decision(trace_id(root))
            assert (decision.action, decision.enforced, decision.should_stop) == ("stop", False, False)
        assert sorted(verdicts(worker, coordinator)) == [("stop", "stalled"), ("warn", "stalled")]
        make_process().guard.stop(trace_id(root))
        assert coordinator.guard.should_stop()
        assert worker.guard.decision(trace_id(root)).reason == "manual"


def test_a_coordinator_who_takes_turns_with_a_worker_is_not_judged_on_its_own_part(make_process):
    worker, coordinator = make_process(), make_process()
    with coordinator.named("work"):
        assert not coordinator.guard.should_stop()
        for number in range(10):
            coordinator.iteration(100 + number)
            assert coordinator.guard.force_flush()
            for error in (90, 45):
                hand_out(worker, error / 4**number)
            assert not coordinator.guard.should_stop()
        assert coordinator.guard.decision().totals.iterations == 30
    assert verdicts(worker, coordinator) == []


def test_threads_that_share_a_loop_lose_nothing(make_process):
    rig = make_process(Policy(budget=Budget(max_iterations=400), convergence=Convergence(patience=1000)))

    def work(_):
        for _ in range(50):
            rig.iteration(5, id="job")
            rig.guard.should_stop(loop_id="job")

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert rig.guard.decision(loop_id="job").totals.iterations == 400
    assert [each.reason for each in rig.decisions if each.should_stop] == ["max_iterations"]


def test_a_long_loop_stays_small_and_a_newcomer_reads_it_exactly(make_process, make_rig, redis_server):
    errors = [1000 * 0.999**number + number % 3 * 0.1 for number in range(300)]
    policy = Policy(budget=NO_LIMITS)
    rig, workers = make_rig(policy), [make_process(policy), make_process(policy)]
    with rig.span():
        for worker, error in zip(cycle(workers), errors):
            with task(worker, {"baggage": "loopguard.id=job", "traceparent": f"00-{'a' * 32}-{'b' * 16}-01"}):
                worker.iteration(error)
            rig.iteration(error)
        reference = rig.guard.decision()
    decision = make_process().guard.decision(loop_id="job")
    assert (decision.totals.iterations, decision.trend, decision.state) == (300, reference.trend, reference.state)
    assert redis_server.client.hstrlen("loopguard:v2:{id:job}", "tree") < 2000


@pytest.mark.parametrize("seconds_in_the_queue", [0, 60])
@pytest.mark.parametrize("how", ["id", "trace", "named"])
def test_an_agent_whose_steps_run_in_turn_in_workers_is_stopped_for_repeating(make_process, how, seconds_in_the_queue):
    workers, coordinator = [make_process() for _ in range(7)], make_process()
    with coordinator.named("plan") if how == "named" else coordinator.span():
        coordinator.guard.should_stop()
        carrier, answers = {"baggage": "loopguard.id=job"} if how == "id" else headers(), []
        for number, worker in enumerate(workers):
            worker.clock = coordinator.clock + number * (5 + seconds_in_the_queue) * 10**9
            with task(worker, carrier), worker.span("task", start_time=worker.clock):
                worker.step("search")
                answers.append(worker.guard.should_stop())
    assert answers.index(True) == 4
    assert verdicts(*workers, coordinator) == [("warn", "tool_repeat"), ("stop", "tool_repeat")]


def test_the_journals_of_the_workers_have_each_iteration_once_with_its_shared_number(make_process, tmp_path):
    workers = [make_process(journal=tmp_path / f"{number}.jsonl") for number in range(2)]
    for number in range(6):
        with task(workers[number % 2], {"baggage": "loopguard.id=job"}) as worker:
            worker.iteration(100 / 2**number)
    journals = [map(json.loads, path.read_text().splitlines()) for path in sorted(tmp_path.glob("*.jsonl"))]
    numbers = [[line["iterationNum"] for line in lines if line["event"] == "iteration"] for lines in journals]
    assert numbers == [[1, 3, 5], [2, 4, 6]]


def test_a_workers_task_does_not_end_the_coordinators_trace(make_process):
    worker, coordinator = make_process(), make_process()
    with coordinator.span("job") as root:
        coordinator.guard.should_stop()
        with task(worker, headers()), worker.span("task"):
            worker.iteration(0)
        assert coordinator.guard.should_stop()
    assert coordinator.exported("job")[0].attributes["loopguard.reason"] == "target_met"
    assert coordinator.guard.force_flush()
    assert make_process().guard.decision(trace_id(root)).totals.iterations == 1


@pytest.mark.parametrize("loop_id", [None, "job"])
def test_a_workers_unknown_model_is_estimated_under_the_coordinators_cost_limit(make_process, loop_id):
    worker, _ = make_process(), make_process()
    with loop("fix", policy=Policy(budget=Budget(max_cost_usd=1)), loop_id=loop_id) as run:
        assert not run.decision.should_stop
        with task(worker, headers() | ({"baggage": "loopguard.id=job"} if loop_id else {})):
            worker.chat(tokens=100_000, **{"gen_ai.request.model": "our-own"})
        assert (run.decision.reason, run.decision.totals.estimated_cost_usd) == ("max_cost_usd", 1.50075)
