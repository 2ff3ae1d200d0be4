"""With the real `opentelemetry-instrument`, and applications that do not mention the processor."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.integrations.frameworks.snippets import SNIPPETS

APPLICATION = """
from opentelemetry import trace
from otel_loopguard import decision, should_stop

tracer = trace.get_tracer("application")
with tracer.start_as_current_span("fix-tests"):
    for error in range(20, 0, -1):
        tracer.start_span("attempt", attributes={"loopguard.error_signal": 2.0**error}).end()
        if should_stop():
            break
    print("result:", decision().reason, decision().totals.iterations)
"""
ADDS_ITS_OWN = """
from opentelemetry import trace
from otel_loopguard import Budget, LoopGuardProcessor, Policy

trace.get_tracer_provider().add_span_processor(LoopGuardProcessor(Policy(budget=Budget(max_iterations=6))))
"""
INSTRUMENTS = """
from otel_loopguard.integrations.instrumentor import LoopGuardInstrumentor

LoopGuardInstrumentor().instrument()
"""
SETS_A_PROVIDER = """
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider

trace.set_tracer_provider(TracerProvider())
"""
OTHERS = "anthropic,langchain,openai,openai_agents,smolagents"


@pytest.fixture
def launch(tmp_path):
    (tmp_path / "policy.toml").write_text("[budget]\nmax_iterations = 4\n")

    def launch(program, *, by_hand=False, **variables):
        (tmp_path / "app.py").write_text(program)
        launcher = [] if by_hand else [Path(sys.executable).with_name("opentelemetry-instrument")]
        usual = {
            "OTEL_TRACES_EXPORTER": "console",
            "OTEL_METRICS_EXPORTER": "none",
            "OTEL_LOGS_EXPORTER": "none",
            "OTEL_PYTHON_DISABLED_INSTRUMENTATIONS": OTHERS,
            "LOOPGUARD_POLICY": "policy.toml",
        }
        done = subprocess.run(
            [*launcher, sys.executable, "app.py"],
            cwd=tmp_path,
            env={**os.environ, **usual, **variables},
            capture_output=True,
            text=True,
            check=False,
        )
        assert done.returncode == 0, done.stderr
        return done

    return launch


@pytest.mark.parametrize(
    ("before", "limit"), [("", 4), (INSTRUMENTS, 4), (ADDS_ITS_OWN, 6)], ids=["once", "twice", "own"]
)
def test_each_span_counts_once(launch, before, limit):
    done = launch(before + APPLICATION)
    assert f"result: max_iterations {limit}\n" in done.stdout
    assert done.stdout.count('"name": "attempt"') == limit
    assert done.stdout.count('\n    "name": "loopguard.decision"') == 1
    assert done.stderr == ""


def test_the_sampler_keeps_the_guard_on_while_nothing_is_exported(launch):
    done = launch(APPLICATION, OTEL_TRACES_SAMPLER="loopguard", OTEL_TRACES_SAMPLER_ARG="0")
    assert done.stdout == "result: max_iterations 4\n"


def test_an_agent_needs_only_its_hook(launch, server):
    tools = SNIPPETS["Set-up"][SNIPPETS["Set-up"].index("def search") :]
    done = launch(tools + SNIPPETS["Pydantic AI"], LOOPGUARD_POLICY="")
    assert "tool_repeat 1600\n" in done.stdout


def test_it_can_be_turned_off(launch):
    done = launch(APPLICATION, OTEL_PYTHON_DISABLED_INSTRUMENTATIONS=f"{OTHERS},loopguard")
    assert "result: None 0\n" in done.stdout


def test_a_wrong_policy_is_reported_and_leaves_tracing_on(launch):
    done = launch(
        'from opentelemetry import trace\ntrace.get_tracer("a").start_span("work").end()', LOOPGUARD_POLICY="x"
    )
    assert '"name": "work"' in done.stdout
    assert done.stderr.startswith("A setting is wrong, so the guard uses its default: ")
    assert "Traceback" not in done.stderr


def test_in_code_it_needs_no_other_package_and_can_be_undone(launch):
    absent = "import sys\nsys.modules['opentelemetry.instrumentation'] = None\n"
    undo = "LoopGuardInstrumentor().uninstrument()\n"
    done = launch(
        absent + SETS_A_PROVIDER + INSTRUMENTS + APPLICATION + undo + APPLICATION + INSTRUMENTS + APPLICATION,
        by_hand=True,
    )
    assert done.stdout == "result: max_iterations 4\nresult: None 0\nresult: max_iterations 4\n"


WITHOUT_TRACING = """
from pydantic_ai import Agent
from otel_loopguard import Policy, Quota
from otel_loopguard.integrations.pydantic_ai import LoopGuardCapability, stop_decision

hook = LoopGuardCapability(policy=Policy(quotas=[Quota(window="day", max_tokens=1)]))
for _ in range(2):
    result = Agent("test", capabilities=[hook]).run_sync("Hello")
print(stop_decision(result).reason)
"""


def test_a_hook_without_tracing_does_not_ask_for_a_provider(launch):
    done = launch(WITHOUT_TRACING, by_hand=True)
    assert (done.stdout.strip(), "provider" in done.stderr) == ("quota", False)
