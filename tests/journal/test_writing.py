import fcntl
import os
import subprocess
import threading
from collections import Counter

import pytest

from otel_loopguard import LoopGuardProcessor, Policy, PolicyError, ToolPolicy, check_call, feedback
from otel_loopguard._outputs import journal as writer
from otel_loopguard._outputs import queued
from tests.journal.lines import metrics, objects, program, run, written
from tests.support.rig import wait_for


def test_a_loop_is_written_with_the_documented_fields(rig, journal):
    with rig.named("fix-tests") as root:
        rig.chat(tokens=90, **{"gen_ai.usage.cost": 0.25})
        rig.iteration(3, worker="coder", output_ref="abc123")
        rig.iteration(0)
    assert rig.guard.force_flush()

    start, step, first, second, decision, end = records = written(journal)
    context = root.get_span_context()
    common = {"v": 1, "loopId": f"{context.span_id:016x}", "traceId": f"{context.trace_id:032x}"}
    assert all(common.items() <= record.items() for record in records)
    assert (start["event"], start["orchestratorId"], start["pattern"]) == ("loop_start", "fix-tests", "named")
    assert (step["event"], step["stepNum"], step["tokensUsed"]) == ("step", 1, 100)
    expected = {"event": "iteration", "iterationNum": 1, "workerId": "coder", "status": "success", "tokensUsed": 100}
    expected |= {"costUsd": 0.25, "value": 3, "higherIsBetter": False, "target": 0, "outputRef": "abc123"}
    assert expected.items() <= first.items()
    assert (second["state"], second["decision"], second["tokensUsed"]) == ("TARGET_MET", "stop", 0)
    assert (decision["event"], decision["evidence"]["target"]) == ("decision", 0)
    expected = {"event": "loop_end", "status": "completed", "totalIterations": 2, "reason": "target_met"}
    assert (expected | {"enforced": True, "totalTokens": 100}).items() <= end.items()


def test_the_environment_turns_it_on_and_shutdown_flushes(make_rig, journal, monkeypatch):
    monkeypatch.setenv("LOOPGUARD_JOURNAL", str(journal))
    rig = make_rig(Policy(mode="observe"))
    rig.run_errors([1, 0])
    rig.provider.shutdown()
    assert written(journal)[-1]["enforced"] is False
    assert "would stop: target_met" in run(journal, "metrics", "work").stdout


def test_a_step_keeps_its_features_when_a_calls_check_begins_the_next_turn(make_rig, journal):
    rig = make_rig(Policy(tools={"refund": ToolPolicy(max_identical_calls=1)}), journal=journal)
    with rig.agent():
        rig.step("search")
        with rig.span("turn", {"loopguard.turn": "second"}):
            assert check_call("refund", {"order": 7})
    assert rig.guard.force_flush()
    assert [record["features"]["calls"] for record in written(journal) if record["event"] == "step"] == [1]


def test_no_content_is_written(rig, journal):
    with rig.agent():
        for _ in range(8):
            rig.step("search", {"q": "SECRET"}, "SECRET result", thought="SECRET thought")
    rig.guard.force_flush()
    assert "tool_repeat" in journal.read_text()
    assert "SECRET" not in journal.read_text()


@pytest.mark.parametrize("path", ["missing/loops.jsonl", ".", "nul\0", "~no-such-user/loops.jsonl", 7])
def test_a_path_that_cannot_be_written_raises_at_once(tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(PolicyError, match=r"Cannot write the journal .* a folder that exists"):
        LoopGuardProcessor(journal=path)
    with pytest.raises(PolicyError, match=r"Cannot write the journal .* a folder that exists"):
        feedback("loop", success=True, journal=path)


def test_a_relative_path_survives_a_change_of_folder(make_rig, journal, monkeypatch, tmp_path_factory):
    monkeypatch.chdir(journal.parent)
    rig = make_rig(journal=journal.name)
    monkeypatch.chdir(tmp_path_factory.mktemp("elsewhere"))
    rig.run_errors([0])
    rig.guard.force_flush()
    assert written(journal)[-1]["event"] == "loop_end"


def test_a_journal_that_was_rotated_is_made_again(rig, journal):
    rig.run_errors([0], name="before")
    rig.guard.force_flush()
    journal.rename(journal.with_suffix(".1"))
    rig.run_errors([0], name="after")
    rig.guard.force_flush()
    assert {record["loopName"] for record in written(journal)} == {"after"}


def test_a_torn_last_line_costs_no_other_record(rig, journal):
    rig.run_errors([0], name="before")
    rig.guard.force_flush()
    with journal.open("a") as file:
        file.write('{"v":1,"timestamp":"2026-0')
    rig.run_errors([0], name="after")
    rig.guard.force_flush()
    assert Counter(record["loopName"] for record in objects(journal, "history")) == {"before": 4, "after": 4}
    assert "line 5: skipped" in run(journal, "status").stderr


def test_a_stuck_disk_does_not_hold_up_spans_and_drops_are_counted(make_rig, journal, monkeypatch, caplog):
    monkeypatch.setattr(writer, "MAX_QUEUED", 20)
    monkeypatch.setattr(writer, "_KEPT_FOR_VERDICTS", 10)
    monkeypatch.setattr(writer, "_BATCH", 5)
    rig = make_rig(journal=journal)
    with journal.open("a") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        rig.run_errors(range(40, -1, -1))
        assert not rig.guard.force_flush(10)
    assert rig.guard.force_flush()

    records = written(journal)
    dropped = sum(record["count"] for record in records if record["event"] == "dropped")
    assert dropped >= 25
    assert dropped + sum(record["event"] == "iteration" for record in records) == 41
    assert metrics(journal, "work")["status"] == "completed"
    assert caplog.text.count("its queue is full") == 1
    assert f"{dropped} events were dropped" in run(journal, "status").stderr


def test_writing_goes_on_after_a_full_disk(journal):
    code = """
import resource
limits = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
assert rig.run_errors(range(9, -1, -1), name="during").should_stop
assert not rig.guard.force_flush()
resource.setrlimit(resource.RLIMIT_FSIZE, limits)
rig.run_errors([1, 0], name="after")
assert rig.guard.force_flush()
"""
    process = program(journal, code, stderr=subprocess.PIPE)
    log = process.communicate()[1]
    assert process.returncode == 0, log
    assert "dropping events" in log
    records = objects(journal, "history", "100")
    names = Counter(record.get("loopName") for record in records)
    assert names["after"] == 5
    assert names["during"] >= 2
    assert names["during"] + sum(record.get("count", 0) for record in records) == 13


def test_forked_processes_append_at_once_while_the_journal_is_pruned(journal):
    """Nobody flushes here: the children end by os._exit, and the parent by running out of code."""
    code = """
import multiprocessing
def work():
    for _ in range(25):
        rig.run_errors([2, 1, 0], name="child")
        rig.tracer.start_span("old", attributes={"loopguard.name": "old"}, start_time=10**9).end(2 * 10**9)
        time.sleep(0.01)
rig.run_errors([0], name="parent")
children = [multiprocessing.get_context("fork").Process(target=work) for _ in range(3)]
[child.start() for child in children]
[child.join() for child in children]
rig.run_errors([0], name="parent")
"""
    journal.touch()
    process, removed = program(journal, code), 0
    while process.poll() is None:
        removed += objects(journal, "prune", "1")[0]["removedLoops"]
    removed += objects(journal, "prune", "1")[0]["removedLoops"]
    assert (process.returncode, removed) == (0, 75)
    records = written(journal)
    assert Counter(record["loopName"] for record in records) == {"child": 75 * 6, "parent": 2 * 4}
    assert len({record["process"] for record in records}) == 4


def test_a_killed_process_leaves_its_loop_abandoned(journal):
    code = """
with rig.named("overnight"):
    rig.iteration(5)
    rig.guard.force_flush()
    print("ready", flush=True)
    sys.stdin.read()
"""
    with program(journal, code, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        assert [loop["status"] for loop in objects(journal, "status")] == ["running"]
        process.kill()
        if hasattr(os, "waitid"):
            os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
            assert metrics(journal, "overnight")["status"] == "abandoned", "even before its parent has reaped it"
    assert [(loop["status"], loop["totalIterations"]) for loop in objects(journal, "status")] == [("abandoned", 1)]


def test_heartbeats_are_written_only_while_a_loop_is_open(make_rig, journal, monkeypatch):
    monkeypatch.setattr(writer, "HEARTBEAT_SECONDS", 0.0)
    rig = make_rig(journal=journal)
    with rig.named("slow"):
        rig.guard.force_flush()
        assert "heartbeat" in journal.read_text()
    rig.guard.force_flush()
    size = journal.stat().st_size
    rig.guard.force_flush()
    assert journal.stat().st_size == size
    assert [record["event"] for record in objects(journal, "history")] == ["loop_start", "loop_end"]


def test_of_many_idle_guards_one_keeps_a_thread_for_the_heartbeat(make_rig, journal, monkeypatch):
    def threads():
        return [each for each in set(threading.enumerate()) - before if each.name == "loopguard-journal"]

    monkeypatch.setattr(queued, "_IDLE_SECONDS", 0.01)
    monkeypatch.setattr(writer, "HEARTBEAT_SECONDS", 0.0)
    before, rigs = set(threading.enumerate()), [make_rig(journal=journal) for _ in range(5)]
    assert not threads()
    *first, last = [rig.tracer.start_span("job", attributes={"loopguard.name": "job"}) for rig in rigs]
    wait_for(lambda: len(threads()) == 1)
    for span in first:
        span.end()
    wait_for(lambda: len(threads()) == 1)
    beats = journal.read_text().count("heartbeat")
    wait_for(lambda: journal.read_text().count("heartbeat") > beats + 1)
    last.end()
    wait_for(lambda: not threads())
    assert journal.read_text().count("loop_end") == 5


def test_a_flush_writes_the_journal_where_no_thread_can_start(make_rig, journal, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    rig = make_rig(journal=journal)
    monkeypatch.setattr(threading.Thread, "start", refuse)
    rig.run_errors([0], name="late")
    assert rig.guard.force_flush()
    assert metrics(journal, "late")["outcome"] == "target_met"


def test_a_fault_does_not_end_the_writers_thread(rig, journal, monkeypatch, caplog):
    with monkeypatch.context() as broken:
        broken.setattr(writer, "append_lines", lambda path, lines: 1 / 0)
        rig.run_errors([0], name="lost")
        rig.guard.force_flush()
    rig.run_errors([0], name="kept")
    assert rig.guard.force_flush()
    assert ("ZeroDivisionError" in caplog.text, metrics(journal, "kept")["outcome"]) == (True, "target_met")
