"""What the guard writes: events, attributes, decision spans and metrics."""

import json
import time
from importlib.metadata import version

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF
from opentelemetry.trace import set_span_in_context

from otel_loopguard import Budget, LoopGuardProcessor, Policy, should_stop
from tests.support.rig import AGENT, trace_id

WRITES_WHILE_ENDING = tuple(map(int, version("opentelemetry-sdk").split(".")[:3])) >= (1, 46, 1)


@pytest.mark.skipif(not WRITES_WHILE_ENDING, reason="older SDKs discard what is written as a span ends")
def test_the_state_is_on_each_iterations_own_span(rig):
    rig.run_errors([8, 4, 0])
    attempts = rig.exported("attempt")
    assert [span.attributes["loopguard.state"] for span in attempts] == ["INIT", "CONVERGING", "TARGET_MET"]
    assert dict(attempts[1].events[0].attributes) == {"loopguard.state": "CONVERGING", "loopguard.gain": 0.5}
    assert [event.name for event in attempts[2].events] == ["loopguard.state", "loopguard.decision"]
    assert attempts[2].attributes["loopguard.reason"] == "target_met"


@pytest.mark.skipif(WRITES_WHILE_ENDING, reason="newer SDKs get the state on the iteration's span")
def test_the_state_is_on_the_loops_span_when_it_changes(rig):
    rig.run_errors([8, 6, 4, 3, 0])
    states = [event.attributes for event in rig.exported("work")[0].events if event.name == "loopguard.state"]
    assert [(each["loopguard.iteration"], each["loopguard.state"]) for each in states] == [
        (1, "INIT"),
        (2, "CONVERGING"),
        (5, "TARGET_MET"),
    ]


def test_a_stop_is_on_the_loops_span(rig):
    rig.run_errors([3] * 9)
    attributes = rig.exported("work")[0].attributes
    assert [attributes[f"loopguard.{key}"] for key in ("state", "action", "reason")] == ["STALLING", "stop", "stalled"]


def test_each_warning_and_stop_has_an_event_a_child_span_and_a_callback(rig):
    rig.run_errors([3] * 9)
    spans, attempts = rig.exported("loopguard.decision"), rig.exported("attempt")
    assert [span.attributes["loopguard.action"] for span in spans] == ["warn", "stop"]
    assert [span.parent.span_id for span in spans] == [attempts[3].context.span_id, attempts[5].context.span_id]
    assert spans[1].attributes["loopguard.evidence.iterations_without_progress"] == 5
    assert [event.attributes["loopguard.action"] for event in rig.events("loopguard.decision")] == ["warn", "stop"]
    assert [decision.action for decision in rig.decisions] == ["warn", "stop"]


def test_a_counter_does_not_fall_when_a_call_moves_to_an_inner_loop(rig):
    chat = {"gen_ai.operation.name": "chat", "gen_ai.usage.input_tokens": 100}
    client = rig.provider.get_tracer("client")
    with rig.span():
        agent = rig.tracer.start_span("agent", attributes={**AGENT, "gen_ai.agent.name": "helper"})
        outer = rig.tracer.start_span("chat", set_span_in_context(agent), attributes=chat)
        client.start_span("chat", attributes=chat).end()
        assert rig.total("loopguard.tokens", **{"loop.name": "unnamed"}) == 100
        outer.end()
        agent.end()
    assert [rig.total("loopguard.tokens", **{"loop.name": name}) for name in ("unnamed", "helper")] == [100, 100]


def test_a_flood_of_one_warning_is_paused_and_hides_no_fault(contained_faults, make_rig, caplog, monkeypatch):
    def ask_unpriced(number):
        with rig.span():
            rig.chat(**{"gen_ai.request.model": f"tenant-{number}"})

    rig = make_rig(Policy(budget=Budget(max_cost_usd=5), loops={"faulty": Policy(detectors=[lambda history: 1 / 0])}))
    for number in range(300):
        ask_unpriced(number)
    assert (caplog.text.count("for an hour"), "tenant-299" in caplog.text) == (1, False)
    with rig.named("faulty"):
        rig.step("search")
    assert "ZeroDivisionError" in caplog.text
    monkeypatch.setattr(time, "monotonic", lambda monotonic=time.monotonic: monotonic() + 3600)
    ask_unpriced(300)
    assert "tenant-300" in caplog.text


def test_metrics(rig):
    rig.run_errors([8, 4, 2, 0])
    rig.run_errors([3] * 9)
    with rig.agent():
        rig.step("search")
        assert rig.total("loopguard.loops.active", **{"loop.name": "helper"}) == 1
    assert rig.total("loopguard.iterations", **{"loop.name": "work"}) == 10
    assert rig.total("loopguard.iterations", state="CONVERGING") == 2
    assert rig.total("loopguard.decisions", action="stop", reason="stalled") == 1
    assert rig.total("loopguard.tokens", **{"token.type": "input"}) == 100
    assert [rig.total(f"loopguard.{name}") for name in ("steps", "loops.active", "loops.ended", "faults")] == [
        1,
        0,
        3,
        0,
    ]
    assert sorted(point.sum for point in rig.points("loopguard.loop.length")) == [1, 10]
    [gain] = rig.points("loopguard.loop.gain")
    assert (gain.count, gain.max, 1.0 in gain.explicit_bounds) == (2, 1.0, True)


def test_metric_labels_are_bounded(rig):
    for number in range(130):
        rig.run_errors([0], name=f"job-{number}")
    assert len(rig.points("loopguard.iterations")) == 101
    assert rig.total("loopguard.iterations", **{"loop.name": "other"}) == 30


def test_two_processors_can_share_a_meter_provider(rig):
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(LoopGuardProcessor(tracer_provider=provider, meter_provider=rig.meters))
    rig.run_errors([0])
    provider.get_tracer("other").start_span("attempt", attributes={"loopguard.error_signal": 0}).end()
    assert rig.total("loopguard.iterations") == 2


def test_no_content_reaches_events_metrics_or_decisions(rig):
    with rig.agent():
        for _ in range(6):
            rig.step("search", {"query": "secret"}, "secret result", thought="secret plan")
    written = [span.to_json() for span in rig.exported("loopguard.decision")]
    written += [dict(event.attributes) for event in rig.events("loopguard.decision")]
    written += [decision.to_dict() for decision in rig.decisions]
    assert len(written) == 6
    assert "secret" not in json.dumps(written) + rig.reader.get_metrics_data().to_json()


def test_an_unsampled_trace_gets_one_warning_with_the_cure(make_rig, caplog):
    rig = make_rig(provider_options={"sampler": ALWAYS_OFF})
    with rig.span() as root:
        for _ in range(9):
            rig.iteration(3)
            assert not should_stop(trace_id(root))
    assert caplog.text.count("LoopGuardSampler") == 1


def test_iterations_with_no_span_around_them_get_one_warning(rig, caplog):
    for _ in range(3):
        rig.iteration(3)
    assert caplog.text.count("Open one span around the loop") == 1


@pytest.mark.usefixtures("contained_faults")
def test_a_fault_is_logged_once_and_counted_and_the_limits_still_hold(make_rig, caplog):
    def broken(_):
        raise ZeroDivisionError

    rig = make_rig(Policy(detectors=[broken], budget=Budget(max_steps=4)), on_decision=broken)
    with rig.agent():
        for _ in range(4):
            rig.step("search")
        assert rig.guard.decision().reason == "max_steps"
    assert caplog.text.count("A fault in the detector") == caplog.text.count("A fault in the callback") == 1
    assert rig.total("loopguard.faults", component="detector") >= 4
    assert rig.total("loopguard.faults", component="callback") == 1
