"""What the journal says of a run and its workers, and its advice."""

import shlex
import sys

import pytest

from tests.journal.lines import metrics, objects, run

WORKER = """
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from otel_loopguard import LoopGuardProcessor, loop

provider = TracerProvider()
provider.add_span_processor(LoopGuardProcessor())
trace.set_tracer_provider(provider)
with loop("planner") as run:
    for attempt in run:
        attempt.report(error_signal=0, input_tokens=600)
agent = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": "coder"}
with trace.get_tracer("").start_as_current_span("agent", attributes=agent):
    call = {"gen_ai.operation.name": "chat", "gen_ai.usage.input_tokens": 600}
    trace.get_tracer("").start_span("chat", attributes=call).end()
print('{"usage": {"input_tokens": 1200, "output_tokens": 0}}')
"""
COUNTS = {"error_pattern": r"(\d+) failed"}


def test_workers_join_the_run_and_write_outside_its_worktree(project, monkeypatch):
    monkeypatch.setenv("LOOPGUARD_JOURNAL", "loops.jsonl")
    worker = f"{sys.executable} {project.write('../worker.py', WORKER)}"
    project.loop(worker, "exit 0", agent={"reports_usage": True}, isolation={"mode": "worktree"})
    project.commit_all()
    assert "loops.jsonl" not in project.git("ls-tree", "-r", project.run()["branch"])
    assert [each["orchestratorId"] for each in metrics("loops.jsonl", "job")["innerLoops"]] == ["planner", "coder"]
    assert objects("loops.jsonl", "report")[0]["tokens"] == 1200


def test_the_start_is_the_best_of_a_run_that_never_beat_it(project):
    project.loop(verify="echo $((I ? 5 : 3)) failed; exit 1", iterations=9, check=COUNTS)
    outcome = project.run("--journal", "loops.jsonl")
    assert (outcome["best_iteration"], outcome["message"]) == (0, "No iteration beat the start, whose error was 3.")
    found = metrics("loops.jsonl", "job")
    assert (found["bestIteration"], found["bestValue"], found["status"]) == (0, 3, "completed")
    assert "iteration 1" not in run("loops.jsonl", "metrics", "job").stdout


@pytest.mark.parametrize(("errors", "iterations"), [("50 - I", 2), ("5", 30), ("1 << I", 30)])
def test_the_advice_lets_the_run_go_on(project, errors, iterations):
    project.loop(verify=f"echo $(({errors})) failed; exit 1", iterations=iterations, check=COUNTS)
    before = project.run("--journal", "loops.jsonl")["iterations"]
    _, *arguments = shlex.split(metrics("loops.jsonl", "job")["verdicts"][-1]["change"]["text"])
    assert project.cli(*arguments).exit_code == 0
    assert project.run()["iterations"] >= 1.5 * before
