"""One global provider, as frameworks expect, with a new guard on it for each test."""

import logging
import os

import pytest
import sitecustomize
from opentelemetry import trace
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.sampling import ParentBased, TraceIdRatioBased

from otel_loopguard import LoopGuardProcessor, LoopGuardSampler
from otel_loopguard._system.faults import Problems
from otel_loopguard.integrations import _host
from tests.integrations.frameworks.model_server import ModelServer

pytest.register_assert_rewrite("tests.integrations.frameworks.contract")


class Telemetry(SpanProcessor):
    """Passes the running test's spans to its guard. The collector may end an earlier test's span at any time."""

    def __init__(self):
        self.guard, self.started, self.spans, self.decisions = None, set(), [], []
        self.sampler = LoopGuardSampler(ParentBased(TraceIdRatioBased(1)))

    def use(self, policy=None):
        self.remove_guard()
        self.guard = LoopGuardProcessor(policy, on_decision=self.decisions.append)

    def remove_guard(self):
        guard, self.guard = self.guard, None
        if guard:
            guard.shutdown()

    def export_share(self, share):
        self.sampler._sampler = ParentBased(TraceIdRatioBased(share))

    def on_start(self, span, parent_context=None):
        self.started.add(span.context.span_id)
        if self.guard:
            self.guard.on_start(span, parent_context)

    def _on_ending(self, span):
        if self.guard and span.context.span_id in self.started:
            self.guard._on_ending(span)

    def on_end(self, span):
        if span.context.span_id not in self.started:
            return
        if span.context.trace_flags.sampled:
            self.spans.append(span)
        if self.guard:
            self.guard.on_end(span)


@pytest.fixture(scope="session", autouse=True)
def _telemetry():
    telemetry = Telemetry()
    provider = TracerProvider(sampler=telemetry.sampler)
    provider.add_span_processor(telemetry)
    trace.set_tracer_provider(provider)
    return telemetry


@pytest.fixture(scope="session", autouse=True)
def server():
    with ModelServer() as server:
        os.environ.update(
            OPENAI_BASE_URL=f"{server.url}/v1",
            OPENAI_API_BASE=f"{server.url}/v1",
            OPENAI_API_KEY="scripted",
            ANTHROPIC_BASE_URL=server.url,
            ANTHROPIC_API_KEY="scripted",
        )
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def telemetry(_telemetry, _clean_environment, server, monkeypatch, caplog):
    _telemetry.started.clear()
    _telemetry.spans.clear()
    _telemetry.decisions.clear()
    _telemetry.export_share(1)
    _telemetry.use()
    server.refusals.clear()
    server.untagged = server.begin("stuck")
    monkeypatch.setattr(_host, "_problems", Problems())
    before = trace.get_current_span()
    yield _telemetry
    _telemetry.remove_guard()
    assert trace.get_current_span() is before
    assert not server.refusals
    assert not sitecustomize.refused
    # The context API only logs a token that is detached in the wrong place, and LangChain a callback's error.
    logged = caplog.get_records("call")
    assert not [each for each in logged if each.name == "opentelemetry.context" or "_Follower" in each.getMessage()]


@pytest.fixture
def notices(caplog):
    """What the guard has logged."""
    caplog.set_level(logging.WARNING)
    return lambda: [record.getMessage() for record in caplog.records if record.name == "otel_loopguard"]
