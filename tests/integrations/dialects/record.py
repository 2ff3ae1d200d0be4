"""Runs one set-up under the guard, on a stuck task and a healthy one, and writes what happened.

python -m tests.integrations.dialects.record NAME FILE
"""

import base64
import json
import logging
import os
import re
import sys
from importlib.metadata import entry_points
from logging.handlers import BufferingHandler
from pathlib import Path

from google.protobuf.json_format import MessageToDict
from opentelemetry import _logs, trace
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk._logs import LoggerProvider
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from otel_loopguard import LoopGuardLogProcessor, LoopGuardProcessor
from tests.dialects.setups import SETUPS
from tests.integrations.dialects import agents
from tests.integrations.frameworks.model_server import ModelServer

_ID = re.compile(r'"(traceId|spanId|parentSpanId)": "([^"]*)"')


def instrument(name):
    """`openinference.openai` is the package openinference.instrumentation.openai."""
    package = name.replace(".", ".instrumentation.", 1)
    points = entry_points(group="opentelemetry_instrumentor")
    next(point for point in points if point.module == package).load()().instrument()


def to_otlp_json(spans):
    text = json.dumps(MessageToDict(encode_spans(spans), use_integers_for_enums=True))
    return json.loads(_ID.sub(lambda match: f'"{match[1]}": "{base64.b64decode(match[2]).hex()}"', text))


def main(name, path):
    setup, server, exporter = SETUPS[name], ModelServer(), InMemorySpanExporter()
    os.environ.update(setup.variables, OPENAI_API_KEY="scripted", ANTHROPIC_API_KEY="scripted")
    os.environ.update(OPENAI_BASE_URL=f"{server.url}/v1", OPENAI_API_BASE=f"{server.url}/v1")
    os.environ.update(ANTHROPIC_BASE_URL=server.url, LOOPGUARD_RAISE_FAULTS="1")
    provider, guard = TracerProvider(resource=Resource({"service.name": name})), LoopGuardProcessor()
    provider.add_span_processor(guard)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    if setup.has_log_events:
        _logs.set_logger_provider(logs := LoggerProvider())
        logs.add_log_record_processor(LoopGuardLogProcessor())
    logging.getLogger("otel_loopguard").addHandler(notices := BufferingHandler(1000))
    if setup.agent == "haystack":
        agents.haystack()  # its instrumentor wraps only the components that have been imported
    for each in setup.instrumentors:
        instrument(each)
    run, runs = getattr(agents, setup.agent)(), {}
    for script in ("stuck", "polls"):
        exporter.clear()
        talk = server.begin(script)
        run(talk.task)
        spans = [span for span in exporter.get_finished_spans() if span.instrumentation_scope.name != "otel_loopguard"]
        runs[script] = {
            "asked": {"steps": len(talk.requests), "tool_calls": talk.tool_calls, "input_tokens": talk.input_tokens},
            "live": [guard.decision(each).to_dict() for each in {span.context.trace_id for span in spans}],
            "otlp": to_otlp_json(spans),
        }
    record = {"runs": runs, "notices": [each.getMessage() for each in notices.buffer]}
    Path(path).write_text(json.dumps(record))


if __name__ == "__main__":
    main(*sys.argv[1:])
