"""The fixture `loopguard`, in a project of its own."""

import re
import subprocess
import sys

PROJECT = """
import sys
from opentelemetry import trace

tracer = trace.get_tracer("app")


def agent(queries):
    with tracer.start_as_current_span("request"):
        with tracer.start_as_current_span("agent", attributes={"gen_ai.operation.name": "invoke_agent"}):
            for query in queries:
                call = {"gen_ai.tool.call.arguments": query, "gen_ai.tool.call.result": f"all about {query}"}
                tracer.start_span("tool", attributes={"gen_ai.tool.name": "search", **call}).end()


def test_without_the_fixture():
    assert "otel_loopguard" not in sys.modules


def test_stuck(loopguard):
    agent(["tides"] * 8)
    assert [each.action for each in loopguard.decisions] == ["warn", "stop"]
    loopguard.assert_no_loops()


def test_healthy(loopguard):
    agent(["tides", "bees", "glass"])
    assert loopguard.decisions == []
    loopguard.assert_no_loops()


def test_unseen(loopguard):
    loopguard.assert_no_loops()


def test_own_policy(loopguard):
    from otel_loopguard import Budget, LoopGuardProcessor, Policy

    trace.get_tracer_provider().add_span_processor(LoopGuardProcessor(Policy(budget=Budget(max_steps=2))))
    agent(["tides", "bees", "glass"])
    assert [each.reason for each in loopguard.decisions] == ["max_steps"]
"""


def test_the_fixture(tmp_path):
    (tmp_path / "test_agent.py").write_text(PROJECT)
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:hypothesispytest", "--tb=short"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False).stdout
    assert "2 failed, 3 passed" in output
    assert "stop (tool_repeat)" in output
    assert "step 5: search" in output
    assert re.search("Call: search tides\n.*Result: all about tides", output)
    assert "saw no model call" in output
