"""Threads, forks, leaks and odd values: none may raise, deadlock or grow without bound."""

import gc
import json
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from opentelemetry.sdk.trace import ConcurrentMultiSpanProcessor, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import set_span_in_context, use_span

from otel_loopguard import Budget, LoopGuardProcessor, Policy, Quota, decision, should_stop
from otel_loopguard._sources.spans.open_spans import process_spans
from otel_loopguard._stores.memory import process_store
from tests.support.rig import ROOT, trace_id, wait_for

seeded = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))


@pytest.fixture
def short_wait_in_hooks(monkeypatch):
    """As in production."""
    monkeypatch.setattr("otel_loopguard._outputs.decision_spans._HOOK_WAIT_SECONDS", 0.1)


def test_threads_lose_no_iteration(make_rig):
    rig = make_rig(Policy(mode="observe"))
    with rig.named("work") as root:

        def work(_):
            with use_span(root):
                for _ in range(50):
                    rig.iteration(3)
                    rig.chat()

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(work, range(8)))
        assert (decision().totals.iterations, decision().totals.input_tokens) == (400, 40_000)


@pytest.mark.usefixtures("short_wait_in_hooks")
def test_the_concurrent_processor_with_one_worker_does_not_deadlock(make_rig):
    rig = make_rig(provider_options={"active_span_processor": ConcurrentMultiSpanProcessor(1)})
    with ThreadPoolExecutor(2) as pool:
        assert [each.reason for each in pool.map(rig.run_errors, [[3] * 9] * 2)] == ["stalled"] * 2
    wait_for(lambda: len(rig.exported("loopguard.decision")) == 4)


@pytest.mark.usefixtures("short_wait_in_hooks")
def test_a_decisions_span_that_is_held_up_is_exported_when_the_flush_returns():
    is_flushing = threading.Event()

    class HoldsUpDecisions(SpanProcessor):
        def on_start(self, span, parent_context=None):
            if span.name == "loopguard.decision":
                is_flushing.wait()

        def force_flush(self, timeout_millis=0):
            is_flushing.set()
            return True

    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=600_000))
    provider.add_span_processor(HoldsUpDecisions())
    provider.add_span_processor(LoopGuardProcessor(tracer_provider=provider))
    with provider.get_tracer("tests").start_as_current_span("run", attributes={"loopguard.name": "fix"}):
        provider.get_tracer("tests").start_span("attempt", attributes={"loopguard.error_signal": 0}).end()
    assert provider.force_flush()
    assert "loopguard.decision" in [span.name for span in exporter.get_finished_spans()]
    provider.shutdown()


def test_a_callback_may_ask_the_guard_and_start_spans(make_rig):
    answers = []

    def callback(verdict):
        with rig.span("alert"):
            answers.append(should_stop(verdict.trace_id))

    rig = make_rig(on_decision=callback)
    rig.run_errors([3] * 9)
    assert answers == [False, True]


FORKS = """
import os, threading
from otel_loopguard import Policy
from tests.support.rig import Rig

inside, leave = threading.Event(), threading.Event()

def slow_detector(_):
    inside.set()
    leave.wait()

rig = Rig(Policy(detectors=[slow_detector]))
threading.Thread(target=rig.chat).start()
inside.wait()
if not os.fork():
    print(rig.run_errors([3] * 9).reason, flush=True)
    os._exit(0)
leave.set()
os.wait()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork here")
def test_a_forked_child_works_though_another_thread_was_inside_the_guard():
    """Not in this process, where other tests' threads, such as gRPC's, may hold locks of their own."""
    assert subprocess.check_output([sys.executable, "-c", FORKS], cwd=ROOT, text=True) == "stalled\n"


def test_spans_that_never_end_are_not_kept_alive(rig):
    root = rig.tracer.start_span("root", attributes={"loopguard.name": "work"})
    child = rig.tracer.start_span("child", set_span_in_context(root))
    with use_span(root):
        rig.iteration(3)
    references = weakref.ref(root), weakref.ref(child)
    del root, child
    gc.collect()
    assert [each() for each in references] == [None, None]


def test_a_trace_whose_spans_were_lost_is_forgotten_but_for_its_verdict(rig):
    def lose_a_root(*errors):
        root = rig.tracer.start_span("lost")
        with use_span(root):
            for error in errors:
                rig.iteration(error)
        return trace_id(root)

    plain, stopped = lose_a_root(), lose_a_root(0)
    gc.collect()
    for _ in range(20_000):
        rig.tracer.start_span("request").end()
        if not decision(plain).observed:
            break
    assert (decision(plain).observed, should_stop(stopped)) == (False, True)


def test_a_chain_of_iterations_each_the_child_of_the_last_is_one_loop(make_rig):
    rig = make_rig(Policy(budget=Budget(max_iterations=None)))
    with rig.span() as span:
        for error in range(2000, 0, -1):
            span = rig.tracer.start_span(
                "attempt", set_span_in_context(span), attributes={"loopguard.error_signal": error}
            )
            span.end()
        assert decision().totals.iterations == 2000


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"loopguard.name": "retry"},
        {"loopguard.name": "retry", "loopguard.error_signal": 1},
        {"loopguard.id": "retry", "loopguard.error_signal": 1},
    ],
)
def test_a_chain_of_spans_is_not_remembered_whole(rig, attributes, overlaps):
    span = rig.tracer.start_span("first", attributes={"user.id": "ada"})
    for _ in range(300):
        if not overlaps:
            span.end()
        last, span = span, rig.tracer.start_span("next", set_span_in_context(span), attributes=attributes)
        if overlaps:
            last.end()
    with use_span(span, end_on_exit=True):
        rig.chat()
        assert decision().user_id == "ada"
        assert len(list(process_spans.find(span.context).outwards())) < 40
        assert len(process_store.get(trace_id(span)).loops) < 200


def test_finished_loops_are_evicted_before_a_live_stop(make_rig):
    rig = make_rig(max_loops=20)
    live = rig.tracer.start_span("live")
    with use_span(live):
        rig.iteration(0)
    finished = [rig.run_errors([0]).trace_id for _ in range(100)]
    assert should_stop(trace_id(live))
    assert [decision(finished[0]).observed, decision(finished[-1]).observed] == [False, True]


def test_loops_that_never_end_are_bounded_too(make_rig):
    rig = make_rig(max_loops=20)
    roots = [rig.tracer.start_span("live", attributes={"loopguard.name": "work"}) for _ in range(100)]
    assert sum(decision(trace_id(root)).loop_name == "work" for root in roots) <= 20
    assert rig.total("loopguard.blind_spots", blind_spot="evicted") >= 80
    assert rig.total("loopguard.loops.active") <= 20


def test_a_finished_loop_expires(make_rig):
    rig = make_rig(expiry_seconds=1e-9)
    first = rig.run_errors([0]).trace_id
    for _ in range(10_000):
        rig.run_errors([0])
        if not decision(first).observed:
            break
    assert not decision(first).observed


def test_idle_joined_loops_leave_room_for_fresh_verdicts(make_rig):
    rig = make_rig(max_loops=20)
    for number in range(60):
        rig.iteration(5, id=f"idle-{number}")
    first = rig.run_errors([0]).trace_id
    rig.run_errors([0])
    assert should_stop(first)


KEYS = [
    *(f"loopguard.{key}" for key in ("error_signal", "score", "target", "name", "id", "output_ref", "turn")),
    *(f"loopguard.{key}" for key in ("finding", "confidence", "progress", "worker", "attempt")),
    *(f"gen_ai.{key}" for key in ("operation.name", "tool.name", "tool.call.arguments", "tool.call.result")),
    *(f"gen_ai.{key}" for key in ("input.messages", "output.messages", "request.model", "agent.name")),
    *(f"gen_ai.usage.{key}" for key in ("input_tokens", "output_tokens", "cache_read.input_tokens", "cost")),
    *(f"langfuse.observation.{key}" for key in ("type", "input", "output", "usage_details", "cost_details")),
    *("openinference.span.kind", "tool.name", "input.value", "output.value", "llm.token_count.prompt"),
    *("llm.output_messages.0.message.tool_calls.0.tool_call.id", "traceloop.span.kind", "traceloop.entity.input"),
]
KINDS = [
    {},
    *({"gen_ai.operation.name": kind} for kind in ("chat", "execute_tool", "invoke_agent")),
    *({"openinference.span.kind": kind} for kind in ("LLM", "TOOL")),
    *({"langfuse.observation.type": kind} for kind in ("generation", "tool")),
]
JSON_KEYS = st.sampled_from(
    ["role", "parts", "type", "content", "text", "tool_calls", "function", "messages", "kwargs", "output", "id"]
)
SCALARS = st.one_of(
    st.booleans(),
    st.integers(),
    st.floats(),
    st.text(st.characters(), max_size=12),
    st.sampled_from(["tool", "tool_call", "tool_call_response", "user", "text", "{", '{"input_str"', "1e999", 10**400]),
)
STRUCTURES = st.recursive(
    SCALARS | st.none(), lambda inner: st.lists(inner, max_size=3) | st.dictionaries(JSON_KEYS, inner, max_size=4)
)
VALUES = SCALARS | st.binary(max_size=4) | st.lists(st.integers(), max_size=3) | STRUCTURES.map(json.dumps)
SPANS = st.tuples(st.sampled_from(KINDS), st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=5), st.booleans())


@settings(seeded, max_examples=200)
@given(st.lists(SPANS, min_size=1, max_size=6))
def test_no_attribute_value_makes_a_hook_raise(rig, caplog, spans):
    with rig.span() as parent:
        opened = []
        for kind, attributes, holds_the_rest in spans:
            span = rig.tracer.start_span("odd", set_span_in_context(parent), attributes={**kind, **attributes})
            if holds_the_rest:
                opened.append(parent := span)
            else:
                span.end()
        for span in reversed(opened):
            span.end()
        assert decision().to_dict()["observed"]
    assert not [record for record in caplog.records if record.exc_info]


@settings(seeded, max_examples=60)
@given(st.lists(st.floats(0, 1e12) | st.integers(0, 4), max_size=30))
def test_a_stop_holds(rig, errors):
    with rig.span():
        verdicts = []
        for error in errors:
            rig.iteration(error)
            verdicts.append(decision().reason if should_stop() else None)
    stops = [verdict for verdict in verdicts if verdict]
    assert verdicts == [None] * (len(verdicts) - len(stops)) + stops[:1] * len(stops)


@settings(seeded, max_examples=80)
@given(st.sets(st.floats(0, allow_infinity=False) | st.floats(1, 1.0001), min_size=1, max_size=60))
def test_a_strictly_falling_error_is_stopped_only_by_its_target_or_a_budget(rig, errors):
    assert rig.run_errors(sorted(errors, reverse=True)).reason in (None, "target_met", "max_iterations")


def test_one_long_trace_keeps_a_bounded_number_of_replies(rig, monkeypatch):
    monkeypatch.setattr("otel_loopguard._sources.spans.requested_calls._MAX_REPLIES", 10)
    with rig.tracer.start_as_current_span("worker") as worker:
        for job in range(50):
            rig.tracer.start_span("chat", attributes={"gen_ai.operation.name": "chat", "loopguard.id": job + 1}).end()
        assert 0 < len(rig.guard._tracker.spans.find(worker.context).trace.replies) <= 10


class Stream:
    """As an instrumentor's is: left unread, it ends its span when it is collected."""

    def __init__(self, tracer, attributes, finish=None):
        self.cycle, self.span, self.finish = self, tracer.start_span("chat", attributes=attributes), finish

    def end(self):
        self.span.set_attribute("gen_ai.usage.input_tokens", 5)
        self.span.set_attributes({"gen_ai.usage.output_tokens": 2})
        self.span.end()

    def __del__(self):
        (self.finish or Stream.end)(self)


CHAT = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "gpt-4o"}


@pytest.mark.parametrize("scope", ["tests", "openinference.instrumentation.openai"])
def test_a_span_that_a_finaliser_ends_is_exported_whole_and_counts_once_in_its_loop(rig, scope):
    with rig.span(), rig.named("work"):
        ids = Stream(rig.provider.get_tracer(scope), CHAT).span.context[:2]
        gc.collect()
        rig.tracer.start_span("next").end()
        totals = decision().totals
    assert (totals.steps, totals.input_tokens, totals.output_tokens) == (1, 5, 2)
    assert rig.exported("chat")[0].attributes.items() >= {
        ("gen_ai.usage.input_tokens", 5),
        ("gen_ai.usage.output_tokens", 2),
    }
    assert ids not in process_spans.spans


def test_a_call_that_was_counted_as_cancelled_does_not_count_again_when_it_ends_after_all(rig):
    to_close = []  # as an event loop closes a collected async generator later
    with rig.named("work"):
        Stream(rig.tracer, CHAT | {"gen_ai.usage.input_tokens": 5}, to_close.append)
        gc.collect()
        rig.tracer.start_span("next").end()
        to_close.pop().end()
        assert decision().totals.input_tokens == 5


def test_a_stream_that_is_dropped_under_no_other_span_is_charged(make_rig):
    rig = make_rig(Policy(quotas=[Quota(max_tokens=50, window="day")]))
    rig.tracer.start_span("chat", attributes=CHAT | {"gen_ai.prompt": "Tell me all. " * 100})
    gc.collect()
    with rig.span():
        assert decision().reason == "quota"
