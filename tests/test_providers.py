"""The instrumentor on a global provider that is set before it, after it, or never. Each needs a process of its own."""

import subprocess
import sys

import pytest

START = """
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from otel_loopguard import decision, should_stop
from otel_loopguard.integrations.instrumentor import LoopGuardInstrumentor

exporter, tracer = InMemorySpanExporter(), trace.get_tracer("app")
provider = TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(exporter))

@tracer.start_as_current_span("agent")
def agent():
    search = {"gen_ai.tool.name": "search", "gen_ai.tool.call.arguments": "{}", "gen_ai.tool.call.result": "None."}
    for _ in range(20):
        if not should_stop():
            tracer.start_span("search", attributes=search).end()
    print(decision().reason, sum(span.name == "search" for span in exporter.get_finished_spans()))
"""
GUARD, SET, RUN = "LoopGuardInstrumentor().instrument()\n", "trace.set_tracer_provider(provider)\n", "agent()\n"


def launch(*parts):
    done = subprocess.run([sys.executable, "-c", START + "".join(parts)], capture_output=True, text=True, check=True)
    return done.stdout, done.stderr


def test_a_provider_that_is_there_keeps_its_export():
    assert launch(SET, GUARD, RUN) == ("tool_repeat 5\n", "")


def test_it_needs_no_provider_and_gives_way_to_one_that_is_set_later():
    assert launch(GUARD, RUN, SET, RUN) == ("tool_repeat 0\ntool_repeat 5\n", "")


@pytest.mark.parametrize(
    ("before", "notice"),
    [
        ("trace.set_tracer_provider(trace.NoOpTracerProvider())\n", "a NoOpTracerProvider takes no span processors"),
        (
            "trace.set_tracer_provider = lambda it, set_it=vars(trace).pop('_set_tracer_provider'): set_it(it, True)\n",
            "set it up before the guard",
        ),
    ],
)
def test_it_says_what_it_cannot_do(before, notice):
    assert notice in launch(before, GUARD)[1]
