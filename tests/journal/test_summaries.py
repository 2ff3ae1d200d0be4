"""What the records of a loop add up to."""

import gc
import os
import tracemalloc

import pytest

from otel_loopguard import Budget, Policy
from otel_loopguard._journal.processes import this_process
from tests.journal.lines import finished, fresh, line, metrics, objects
from tests.support.rig import trace_id

COST = {"gen_ai.usage.cost": 0.5}


def test_a_file_with_only_the_plain_fields(journal):
    journal.write_text(
        line("loop_start", ago=120, orchestratorId="planner", pattern="research", metadata={"topic": "tides"})
        + line("iteration", ago=90, iterationNum=1, workerId="reader", status="success", tokensUsed=1000)
        + line("iteration", ago=60, iterationNum=2, workerId="reader", status="failed", error="no such page")
        + line("iteration", ago=30, iterationNum=3, workerId="writer", status="timeout", tokensUsed=200)
        + line("iteration", ago=10, iterationNum=4, workerId="writer", status="success", tokensUsed=800)
        + line("loop_end", status="completed", totalIterations=4, reason="all answered")
    )
    found = metrics(journal)
    counts = {"totalIterations": 4, "successCount": 2, "failureCount": 1, "timeoutCount": 1, "successRate": 50}
    usage = {"totalTokens": 2000, "avgTokensPerIteration": 500, "costUsd": None, "duration": 120_000, "throughput": 2}
    assert (counts | usage | {"status": "completed", "reason": "all answered"}).items() <= found.items()
    assert found["trajectory"][1]["error"] == "no such page"


def test_the_trajectory_best_iteration_and_verdicts_are_the_guards(rig, journal):
    decision = rig.run_errors([0.2, 0.6, *[0.5] * 20], key="score")
    rig.guard.force_flush()
    found = metrics(journal, "work")
    assert [point["value"] for point in found["trajectory"]] == [0.2, 0.6, *[0.5] * (decision.totals.iterations - 2)]
    assert (found["bestIteration"], found["bestValue"], found["reason"]) == (2, 0.6, decision.reason)
    assert [verdict["decision"] for verdict in found["verdicts"]] == ["warn", "stop"]
    assert found["verdicts"][-1]["evidence"] == decision.evidence
    assert found["verdicts"][-1]["iterationNum"] == decision.totals.iterations


def test_an_agents_steps_stand_for_iterations(rig, journal):
    with rig.agent():
        rig.step("read", result="text")
        rig.step("write", result="denied", is_error=True)
    rig.guard.force_flush()
    found = metrics(journal, "helper")
    assert (found["totalIterations"], found["failureCount"], found["totalTokens"]) == (2, 1, 220)
    assert [point["tools"] for point in found["trajectory"]] == [["read"], ["write"]]


@pytest.mark.parametrize("worker", [None, "coder"])
def test_usage_is_counted_once_in_nested_loops_with_steps_and_iterations(rig, journal, worker):
    def usage(name):
        rig.guard.force_flush()
        found = metrics(journal, name)
        return found["totalIterations"], found["totalTokens"], found["costUsd"]

    with rig.named("outer"):
        for error in (2, 1):
            rig.chat(tokens=90, **COST)
            with rig.agent("coder"):
                rig.chat(tokens=990, **COST)
            rig.iteration(error, worker=worker)
        assert usage("outer") == (2, 2200, 2.0)
        with rig.agent("coder"):
            rig.chat(tokens=990, **COST)
        assert usage("outer") == (2, 3200, 2.5)
    assert usage("outer") == (2, 3200, 2.5)
    assert usage("coder") == (1, 1000, 0.5)
    (edge,) = objects(journal, "graph")[0]["workers"]
    assert (edge["workerId"], edge["totalTokens"]) == ("coder", 2200 if worker else 3000)


def test_a_trace_that_becomes_a_loop_late_takes_in_its_agents(make_rig, journal):
    rig = make_rig(Policy(budget=Budget(max_tokens=300)), journal=journal)
    with rig.span("request"):
        for name in ("first", "second", "third"):
            with rig.agent(name):
                rig.chat()
    rig.guard.force_flush()
    found = metrics(journal, "request")
    assert (found["reason"], found["totalTokens"]) == ("max_tokens", 330)
    assert metrics(journal, "first")["parentLoopId"] == found["loopId"]


def test_a_loop_that_starts_again_runs_again(rig, journal):
    with rig.named("chat", id="ticket-7"):
        rig.iteration(5)
    with rig.named("chat", id="ticket-7"):
        rig.iteration(3)
        rig.guard.force_flush()
        assert [(loop["status"], loop["totalIterations"]) for loop in objects(journal, "status")] == [("running", 2)]
    rig.guard.force_flush()
    assert objects(journal, "status") == []


def test_a_reset_clears_the_verdict_and_keeps_what_was_spent(rig, journal):
    with rig.named("work") as root:
        rig.chat()
        rig.iteration(5)
        rig.guard.stop(trace_id(root))
        rig.guard.reset(trace_id(root))
        rig.chat()
        rig.iteration(4)
    rig.guard.force_flush()
    found = metrics(journal, "work")
    assert (found["decision"], found["totalTokens"]) == ("continue", 220)
    assert [point["iterationNum"] for point in found["trajectory"]] == [1, 2]


def test_lines_of_a_shared_count_may_come_in_any_order(journal):
    def iteration(number, process):
        totals = {"countId": "c", "totalIterations": number, "totalTokens": 10 * number}
        return line("iteration", iterationNum=number, value=-number, process=process, **totals)

    journal.write_text(iteration(1, "p") + iteration(3, "p") + iteration(2, "q"))
    found = metrics(journal)
    assert (found["totalIterations"], found["totalTokens"], found["bestIteration"], found["restarts"]) == (3, 30, 3, [])
    assert [point["value"] for point in found["trajectory"]] == [-1, -2, -3]


def test_a_loop_that_has_lost_its_first_lines_keeps_its_totals(rig, journal):
    with rig.named("work"):
        for error in range(9, 0, -1):
            rig.chat(**COST)
            rig.iteration(error)
        rig.guard.force_flush()
        journal.write_text("".join(journal.read_text().splitlines(keepends=True)[-4:]))
        found = metrics(journal, "work")
    assert [found[key] for key in ("totalIterations", "totalSteps", "totalTokens", "costUsd")] == [9, 9, 990, 4.5]


def test_a_loop_that_an_earlier_release_began_goes_on(rig, journal):
    journal.write_text(line("iteration", "upgraded", 60, iterationNum=1, tokensUsed=5))
    with rig.named("work", id="upgraded"):
        rig.chat()
        rig.iteration(1)
    rig.guard.force_flush()
    found = metrics(journal, "upgraded")
    assert (found["totalIterations"], found["totalTokens"], found["restarts"]) == (2, 115, [2])


def test_a_later_run_under_the_same_id_does_not_inherit_the_stop(journal):
    stopped = line("loop_end", ago=50, decision="stop", reason="stalled", process="p")
    journal.write_text(line("loop_start", ago=60, process="p") + stopped + fresh("loop_start", process="q"))
    found = metrics(journal)
    assert (found["status"], found["decision"], found["verdicts"][0]["reason"]) == ("running", "continue", "stalled")


def test_a_loop_without_its_start(journal):
    journal.write_text(fresh("iteration", loopName="late", iterationNum=7, tokensUsed=5))
    (loop,) = objects(journal, "status")
    assert (loop["orchestratorId"], loop["status"], loop["totalTokens"]) == ("late", "running", 5)


# Each step is the event, how many seconds ago, and the process. "p" and "q" are on another machine.
@pytest.mark.parametrize(
    ("steps", "status"),
    [
        ([("loop_start", 30, None)], "running"),
        ([("loop_start", 4000, None)], "abandoned"),
        ([("loop_start", 30, "p")], "running"),
        ([("loop_start", 400, "p")], "abandoned"),
        ([("loop_start", 9000, "p"), ("heartbeat", 30, "p")], "running"),
        ([("loop_start", 9000, "p"), ("heartbeat", 30, "q")], "abandoned"),
        ([("loop_start", 9000, "this")], "running"),
        ([("loop_start", 9000, "p"), ("loop_start", 30, "q")], "running"),
        ([("loop_start", 9, "p"), ("loop_start", 8, "q"), ("loop_end", 7, "p")], "completed"),
        ([("loop_start", 9, "p"), ("loop_end", 7, "p"), ("iteration", 6, "q")], "running"),
        ([("loop_start", 9, "p"), ("loop_end", 7, "p"), ("iteration", 6, "p")], "completed"),
        ([("loop_start", 9, "p"), ("loop_end", 6, "p"), ("loop_start", 8, "q"), ("iteration", 7, "q")], "completed"),
        ([("loop_start", 9, "p"), ("loop_start", 8, "q"), ("expired", 7, "p")], "running"),
        ([("loop_start", 9, "p"), ("loop_start", 8, "q"), ("loop_end", 7, "p"), ("expired", 6, "q")], "completed"),
        ([("loop_start", 9, "p"), ("expired", 7, "p")], "abandoned"),
    ],
)
def test_status_follows_the_processes_that_have_the_loop_open(journal, steps, status):
    with journal.open("w") as file:
        for event, ago, process in steps:
            fields = {"process": this_process() if process == "this" else process}
            fields |= {"status": "abandoned"} if event == "expired" else {}
            file.write(fresh(event.replace("expired", "loop_end"), ago=ago, **fields))
    assert metrics(journal)["status"] == status


@pytest.mark.skipif(not os.access("/proc/self/stat", os.R_OK), reason="start times come from /proc")
def test_a_later_process_with_the_same_id_does_not_keep_a_loop_running(journal):
    journal.write_text(fresh("loop_start", process=this_process() + "0"))
    assert metrics(journal)["status"] == "abandoned"


def test_loops_that_name_each_other_as_parents(journal):
    pairs = [("a", "b"), ("b", "a"), ("c", "c")]
    journal.write_text("".join(line("step", loop, parentLoopId=parent, tokensUsed=1) for loop, parent in pairs))
    assert sorted(loop["totalTokens"] for loop in objects(journal, "status", "--all")) == [1, 1, 2]


def test_memory_does_not_follow_the_number_of_events(journal, monkeypatch):
    monkeypatch.setattr("otel_loopguard._journal.index._BATCH_BYTES", 1 << 16)  # so that both files need several

    def peak(events):
        journal.write_text(finished("b") + line("iteration", value=1, workerId="w", process="p") * events)
        gc.collect()
        tracemalloc.start()
        for command in (["status"], ["metrics", "a"], ["graph"], ["history"], ["prune", "0"]):
            objects(journal, *command)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    peak(1)
    limit = peak(1000) + 300_000
    # Now and then Python rebuilds its table of interned strings, which takes megabytes, but never twice in a row.
    assert any(peak(4000) < limit for _ in range(2))
