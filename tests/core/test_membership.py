"""Which loop a span belongs to, and which loop an answer is about."""

import contextvars
import gc
import random

import pytest
from opentelemetry import baggage, context
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.trace import NonRecordingSpan, SpanContext, TraceFlags, set_span_in_context, use_span

import otel_loopguard
from otel_loopguard import Budget, Convergence, LoopGuardProcessor, Policy, decision, reset, should_stop, stop
from tests.support.rig import trace_id


def elsewhere(function, *arguments):
    return contextvars.Context().run(function, *arguments)


def stall(rig):
    for _ in range(6):
        rig.iteration(3)


def remote_parent(trace):
    return set_span_in_context(NonRecordingSpan(SpanContext(trace, 7, True, TraceFlags(1))))


def test_the_trace_is_the_loop_and_its_id_may_be_hex(rig):
    with rig.span() as root:
        stall(rig)
    hex_id = f"{trace_id(root):032x}"
    assert [should_stop(each) for each in (trace_id(root), hex_id, hex_id.upper(), f"0x{hex_id}")] == [True] * 4
    assert decision(hex_id).trace_id == hex_id


@pytest.mark.parametrize(("bad", "error"), [("nope", ValueError), (-1, ValueError), (1.5, TypeError)])
def test_what_is_no_trace_id_is_refused(bad, error):
    with pytest.raises(error, match="trace id"):
        should_stop(bad)


def test_an_unknown_trace_is_not_observed(rig):
    assert (should_stop(12345), decision(12345).observed, decision(12345).action) == (False, False, "continue")


def test_an_inner_stop_leaves_the_outer_loop_and_its_siblings_running(rig):
    with rig.named("outer") as root:
        with rig.named("first"):
            stall(rig)
            assert should_stop()
            assert elsewhere(should_stop, trace_id(root))
        assert not should_stop()
        with rig.named("second"):
            assert not should_stop()
            assert not elsewhere(should_stop, trace_id(root))
            rig.iteration(9)
            assert (decision().loop_name, decision().totals.iterations) == ("second", 1)


def test_with_no_loop_open_the_last_to_end_answers(rig):
    with rig.span() as root:
        with rig.named("first"):
            stall(rig)
        assert should_stop()
        with rig.named("second"):
            assert not elsewhere(should_stop, trace_id(root))
            rig.iteration(9)
        assert not should_stop()
    assert decision(trace_id(root)).loop_name == "second"


def test_parallel_loops_are_judged_apart(rig):
    with rig.span():
        good, bad = (rig.tracer.start_span(name, attributes={"loopguard.name": name}) for name in ("good", "bad"))
        for error in range(20, 10, -1):
            for span, value in ((good, error), (bad, 3)):
                with use_span(span):
                    rig.iteration(value)
        with use_span(good):
            assert not should_stop()
        with use_span(bad):
            assert should_stop()


def test_a_name_set_after_the_start_counts(rig):
    with rig.span(), rig.span("inner") as inner:
        inner.set_attribute("loopguard.name", "late")
        with rig.span("between"):
            rig.iteration(3)
        assert decision().loop_name == "late"


def test_usage_rolls_up_and_an_outer_stop_stops_what_is_inside(make_rig):
    rig = make_rig(Policy(loops={"outer": Policy(budget=Budget(max_tokens=300))}))
    with rig.named("outer"):
        with rig.named("inner"):
            rig.chat()
            rig.chat()
        with rig.named("inner"), rig.agent():
            assert not should_stop()
            rig.chat()
            assert (decision().reason, decision().totals.tokens) == ("max_tokens", 110)
        assert decision().totals.tokens == 330


def test_named_siblings_each_get_their_own_budget(make_rig):
    rig = make_rig(Policy(budget=Budget(max_tokens=200)))
    with rig.span():
        for _ in range(3):
            with rig.named("task"):
                rig.chat()
                assert not should_stop()


def test_agents_that_follow_one_another_share_the_traces_budget(make_rig):
    rig = make_rig(Policy(budget=Budget(max_tokens=300)))
    runs = 0
    with rig.span():
        while not should_stop():
            runs += 1
            with rig.agent():
                rig.chat()
    assert (runs, rig.decisions[0].reason) == (3, "max_tokens")


def test_a_new_agent_does_not_inherit_the_last_ones_stop(rig):
    with rig.span():
        with rig.agent("stuck"):
            for _ in range(5):
                rig.step("search")
        assert should_stop()
        with rig.agent("next"):
            assert not should_stop()


def test_iterations_inside_an_agents_span_are_the_traces(rig):
    with rig.agent() as root:
        for error in range(30, 10, -1):
            rig.step("check")
            rig.iteration(error)
        assert (decision().action, decision().best_iteration) == ("continue", 20)
    assert decision(trace_id(root)).state == "CONVERGING"


def test_overrides_by_name_inherit_what_they_leave_out(make_rig):
    quick = Policy(convergence=Convergence(patience=2))
    rig = make_rig(Policy(budget=Budget(max_iterations=4), loops={"quick": quick}))
    assert rig.run_errors([3] * 9, name="quick").totals.iterations == 3
    assert rig.run_errors(range(9, 0, -1), name="quick").reason == "max_iterations"
    assert rig.run_errors([3] * 9, name="other").totals.iterations == 4


def test_an_agents_own_step_limit_is_not_undercut_by_the_traces(make_rig):
    rig = make_rig(Policy(budget=Budget(max_steps=3), loops={"long": Policy(budget=Budget(max_steps=50))}))
    with rig.span():
        rig.chat()
        with rig.agent("long"):
            for page in range(10):
                rig.step("read", {"page": page}, f"text {page}")
            assert not should_stop()


def test_an_id_joins_traces(rig):
    for _ in range(6):
        with rig.span(attributes={"loopguard.id": "job-1"}) as root:
            assert not should_stop()
            rig.iteration(3)
    assert should_stop(trace_id(root))
    assert decision(loop_id="job-1").totals.iterations == 6
    with rig.span(attributes={"loopguard.id": "job-1"}):
        assert should_stop()
    reset(loop_id="job-1")
    assert not should_stop(loop_id="job-1")


def test_an_id_in_baggage_joins_iterations_that_have_no_parent(rig):
    token = context.attach(baggage.set_baggage("loopguard.id", "job-2"))
    try:
        stall(rig)
        assert decision().reason == "stalled"
    finally:
        context.detach(token)
    reset(loop_id="job-2")


def test_a_joined_loop_belongs_to_the_loop_that_is_around_it_now(rig):
    for _ in range(3):
        with rig.named("request"):
            with rig.named("chat", id="chat-1"):
                assert not should_stop()
                rig.chat()
            rig.iteration(0)
            assert decision().totals.tokens == 110
    assert decision(loop_id="chat-1").totals.tokens == 330


def test_a_loop_of_another_name_is_inside_the_one_that_baggage_joins(rig):
    token = context.attach(baggage.set_baggage("loopguard.id", "job-3"))
    try:
        with rig.named("fix"):
            assert rig.run_errors([0], name="lint").reason == "target_met"
            assert not should_stop()
    finally:
        context.detach(token)


def test_tasks_that_outlive_the_spans_they_began_in_keep_their_loop(rig):
    with rig.named("outer"):
        with rig.named("done"):
            in_done = contextvars.copy_context()
        with rig.named("busy"), rig.span("parent"), rig.span("child"):
            in_busy = contextvars.copy_context()
        in_done.run(rig.iteration, 0)
        in_busy.run(rig.iteration, 9)
        answers = [each.run(decision) for each in (in_done, in_busy)]
    assert [(each.loop_name, each.action, each.best_value) for each in answers] == [
        ("done", "stop", 0),
        ("busy", "continue", 9),
    ]


def test_a_loop_goes_on_across_requests_with_a_remote_parent(rig):
    trace = random.getrandbits(128)
    for _ in range(6):
        assert not should_stop(trace)
        with rig.span("handler", context=remote_parent(trace)):
            rig.iteration(3)
    assert should_stop(trace)


def test_a_lost_span_under_a_remote_parent_ends_its_loop(rig):
    parent = remote_parent(random.getrandbits(128))
    rig.tracer.start_span("lost", parent, attributes={"loopguard.name": "lost-work"})
    gc.collect()
    rig.tracer.start_span("next request", parent).end()
    assert rig.total("loopguard.loops.ended", **{"loop.name": "lost-work"}) == 1


def test_calls_right_under_a_remote_parent_still_form_steps(rig):
    trace = random.getrandbits(128)
    token = context.attach(remote_parent(trace))
    try:
        for _ in range(5):
            rig.step("search")
    finally:
        context.detach(token)
    assert (decision(trace).reason, decision(trace).totals.steps) == ("tool_repeat", 5)


def test_a_reused_trace_id_starts_afresh_unless_the_parent_is_remote(rig):
    state = random.getstate()
    try:
        for _ in range(2):
            random.seed(42)
            with rig.span() as root:
                assert not should_stop()
                stall(rig)
    finally:
        random.setstate(state)
    with rig.span(context=remote_parent(trace_id(root))):
        assert should_stop()


def test_a_stop_holds_until_reset(rig):
    with rig.span() as root:
        stall(rig)
        rig.iteration(1)
        assert decision().reason == "stalled"
        reset(trace_id(root))
        assert (should_stop(), decision().totals.iterations) == (False, 0)
        stall(rig)
        assert should_stop()
    assert [each.action for each in rig.decisions] == ["warn", "stop"] * 2


@pytest.mark.parametrize("mode", ["enforce", "observe"])
def test_the_brake_stops_every_loop_of_the_trace(make_rig, mode):
    rig = make_rig(Policy(mode=mode))
    with rig.span() as root:
        with rig.named("running"):
            rig.iteration(3)
            elsewhere(stop, trace_id(root))
            assert decision().reason == "manual"
        with rig.named("later"):
            assert should_stop()
    assert [(each.reason, each.loop_name) for each in rig.decisions] == [("manual", "running")]


def test_the_brake_works_before_the_trace_is_seen(rig):
    trace = random.getrandbits(128)
    stop(trace)
    with rig.span(context=remote_parent(trace)):
        assert should_stop()


def test_a_child_that_outlives_its_root_still_counts(rig):
    with rig.named("work") as root:
        rig.iteration(5)
        late = rig.tracer.start_span("late", attributes={"loopguard.error_signal": 0})
    late.end()
    assert decision(trace_id(root)).reason == "target_met"
    assert rig.total("loopguard.loops.active") == 0


def test_a_processor_added_in_mid_loop_picks_it_up():
    provider = TracerProvider(shutdown_on_exit=False)
    tracer = provider.get_tracer("tests")
    with tracer.start_as_current_span("root", attributes={"loopguard.name": "work"}):
        with tracer.start_as_current_span("attempt", attributes={"loopguard.error_signal": 5}):
            provider.add_span_processor(LoopGuardProcessor(tracer_provider=provider))
        with tracer.start_as_current_span("attempt", attributes={"loopguard.error_signal": 0}):
            pass
        assert (decision().reason, decision().loop_name) == ("target_met", "work")


@pytest.mark.parametrize("same", [True, False])
def test_a_second_processor_does_not_count_twice_or_replace_the_policy(make_rig, same):
    rig = make_rig(Policy(budget=Budget(max_iterations=4)))
    rig.provider.add_span_processor(rig.guard if same else LoopGuardProcessor())
    assert rig.run_errors(range(9, 0, -1)).best_value == 6
    assert rig.total("loopguard.iterations") == len(rig.exported("attempt")) == 4


def test_a_configured_processor_takes_over_from_a_default_one(rig):
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(LoopGuardProcessor())
    provider.add_span_processor(LoopGuardProcessor(Policy(budget=Budget(max_iterations=2)), tracer_provider=provider))
    rig.tracer = provider.get_tracer("tests")
    assert rig.run_errors(range(9, 0, -1)).totals.iterations == 2


def test_the_public_names_are_all_there():
    assert all(hasattr(otel_loopguard, name) for name in otel_loopguard.__all__)


def test_a_long_id_keeps_the_form_that_is_stored(rig):
    rig.iteration(3, id="long-" + "x" * 300)
    assert decision(loop_id="long-" + "x" * 300).loop_id == ("long-" + "x" * 300)[:200]
