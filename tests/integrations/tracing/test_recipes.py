"""Each recipe of docs/compatibility.md, in a process of its own, with the agents of `agents.py` after it."""

import functools
import itertools
import json
import os
import re
import subprocess
import sys

import pytest

from tests.integrations.tracing.server import Server
from tests.support.rig import ROOT

PAGE = (ROOT / "docs" / "compatibility.md").read_text(encoding="utf-8")
RECIPES = dict(re.findall(r"^### ([^\n]+)\n\n```python\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL))
EXPORTING = ["Logfire", "Phoenix", "Traceloop"]
GUARD = "from otel_loopguard.integrations.instrumentor import LoopGuardInstrumentor\n"
GUARD += "LoopGuardInstrumentor().instrument()\n"
CASES = [
    *itertools.product(
        ["chat", "responses", "stored_responses", "claude"],
        ["whole", "streamed"],
        ["stuck", "healthy", "long", "retried"],
    )
]
# The fifth identical result shows in the sixth request.
STOPPED = {"calls": 6, "reason": "tool_repeat", "steps": 6, "tokens": 6000, "blind_spots": []}
LEFT_ALONE = {"calls": 8, "reason": None, "steps": 8, "tokens": 8000, "blind_spots": []}


def launch(set_up, expression):
    """Returns the value of an expression over `agents`, and all that was exported."""
    with Server() as server:
        variables = {
            **dict.fromkeys(["OPENAI_BASE_URL", "ANTHROPIC_BASE_URL", "TRACELOOP_BASE_URL"], server.url),
            **dict.fromkeys(["OPENAI_API_KEY", "ANTHROPIC_API_KEY"], "unused"),
            **dict.fromkeys(["LOGFIRE_SEND_TO_LOGFIRE", "LOGFIRE_CONSOLE", "TRACELOOP_TELEMETRY"], "false"),
            "PHOENIX_COLLECTOR_ENDPOINT": server.url,
            "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"{server.url}/v1/traces",
        }
        program = f"{set_up}\nfrom tests.integrations.tracing import agents\nagents.show({expression})"
        done = subprocess.run(
            [sys.executable, "-c", program], cwd=ROOT, env=os.environ | variables, capture_output=True, text=True
        )
        server.shutdown()
    assert done.returncode == 0, done.stderr
    assert "Overriding of current TracerProvider" not in done.stderr
    return json.loads(done.stdout.splitlines()[-1].removeprefix("\x1b[39m")), server.exported


@functools.cache
def outcomes(recipe):
    (*runs, in_loop), exported = launch(
        RECIPES[recipe], f"[*(agents.run(*case) for case in {CASES}), agents.in_loop()]"
    )
    return dict(zip(CASES, runs, strict=True)), in_loop, exported


@pytest.mark.parametrize("case", CASES, ids="-".join)
@pytest.mark.parametrize("recipe", [*EXPORTING, "No tracing yet"])
def test_each_call_is_seen_once(recipe, case):
    assert outcomes(recipe)[0][case] == (LEFT_ALONE if "healthy" in case else STOPPED)


@pytest.mark.parametrize("recipe", [*EXPORTING, "No tracing yet"])
def test_the_policy_of_a_loop_holds_for_the_calls_inside_it(recipe):
    assert outcomes(recipe)[1] == {**STOPPED, "calls": 3, "reason": "max_tokens", "steps": 3, "tokens": 3000}


@pytest.mark.parametrize("recipe", EXPORTING)
def test_the_export_goes_on_and_has_the_decision(recipe):
    exported = outcomes(recipe)[2]
    assert b"support-agent" in exported
    assert b"loopguard.decision" in exported


@pytest.mark.parametrize("recipe", EXPORTING)
def test_the_guard_may_come_first(recipe):
    set_up = GUARD + RECIPES[recipe].replace("LoopGuardInstrumentor().instrument()", "")
    outcome, exported = launch(set_up, "agents.run('chat', 'whole', 'stuck')")
    assert outcome == STOPPED
    assert b"support-agent" in exported


def test_the_guard_can_be_added_again_after_logfire_is_configured_again():
    assert launch(RECIPES["Logfire"] * 2, "agents.run('chat', 'streamed', 'stuck')")[0] == STOPPED


def test_the_processor_may_be_one_of_logfires_own():
    set_up = """
import logfire
from otel_loopguard import LoopGuardProcessor

logfire.configure(additional_span_processors=[LoopGuardProcessor()])
logfire.instrument_openai()
"""
    assert launch(set_up, "agents.run('chat', 'streamed', 'stuck')")[0] == STOPPED
