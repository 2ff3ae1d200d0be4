"""What Langfuse shows of a guarded loop."""

import pytest
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import SpanLimits, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExportResult
from opentelemetry.trace import Link

from otel_loopguard import LoopGuardProcessor, Policy
from otel_loopguard.export import LangfuseExporter

STALLS, CONVERGES = [9, 4, 4, 4, 4, 4, 4, 4], [9, 3, 0]


def send(rig, batch_size=512, **options):
    exporter, spans = LangfuseExporter(**options), rig.exporter.get_finished_spans()
    for start in range(0, len(spans), batch_size):
        assert exporter.export(spans[start : start + batch_size]) is SpanExportResult.SUCCESS
    exporter.shutdown()


def needs_writable_spans(rig):
    if "loopguard.state" not in rig.exported("attempt")[0].attributes:
        pytest.skip("this SDK does not let a processor write to a span as it ends")


def verdicts(langfuse):
    return [(each.level, each.status_message.partition(":")[0]) for each in langfuse.guardrails]


@pytest.mark.parametrize("batch_size", [1, 512])
def test_a_warning_and_a_stop_become_one_guardrail_each(rig, langfuse, batch_size):
    decision = rig.run_errors(STALLS)
    send(rig, batch_size)
    assert verdicts(langfuse) == [("WARNING", "warn (stalled)"), ("ERROR", "stop (stalled)")]
    stop = langfuse.guardrails[-1]
    assert stop.status_message.endswith(decision.message)
    assert stop.metadata["loopguard_state"] == "STALLING"
    assert stop.metadata["loopguard_best_iteration"] == 2
    assert stop.metadata["loopguard_evidence_iterations_without_progress"] == 5
    assert len(langfuse.observations) == len(rig.exporter.get_finished_spans())
    assert langfuse.scores == {}


def test_meeting_the_target_is_no_error(rig, langfuse):
    rig.run_errors(CONVERGES)
    send(rig)
    assert verdicts(langfuse) == [("DEFAULT", "stop (target_met)")]


def test_a_stop_that_is_only_observed_is_no_error(make_rig, langfuse):
    rig = make_rig(Policy(mode="observe"))
    rig.run_errors(STALLS)
    send(rig)
    assert verdicts(langfuse)[-1] == ("WARNING", "would stop (stalled)")
    assert langfuse.root.trace_metadata["loopguard_outcome_mode"] == "observe"


def test_states_become_metadata_on_any_sdk(rig, langfuse):
    rig.run_errors([8, 4, 0])
    send(rig)
    attempts = [each.metadata for each in langfuse.observations if each.name == "attempt"]
    assert [each["loopguard_error_signal"] for each in attempts] == [8, 4, 0]
    assert langfuse.root.metadata["loopguard_state"] == "TARGET_MET"
    if "loopguard_state" in attempts[0]:
        assert [each["loopguard_state"] for each in attempts] == ["INIT", "CONVERGING", "TARGET_MET"]
        assert attempts[1]["loopguard_gain"] == pytest.approx(0.5)
    else:
        assert langfuse.root.metadata["loopguard_states"].endswith("2: CONVERGING, 3: TARGET_MET")


@pytest.mark.parametrize("batch_size", [1, 512])
def test_the_outcome_reaches_a_root_that_is_no_loop_and_a_healthy_sibling_does_not_hide_it(rig, langfuse, batch_size):
    with rig.span("GET /report"):
        rig.run_errors(STALLS, name="draft")
        rig.run_errors([5, 4], name="polish")
    send(rig, batch_size)
    assert langfuse.root.trace_metadata == {
        "loopguard_outcome": "stalled",
        "loopguard_outcome_loop_name": "draft",
        "loopguard_outcome_mode": "enforce",
    }
    assert {each.trace_metadata.get("loopguard_outcome") for each in langfuse.observations} == {None, "stalled"}


def test_an_outer_loop_has_the_last_word(rig, langfuse):
    with rig.named("outer"):
        rig.iteration(3)
        rig.iteration(0)
        rig.run_errors(STALLS, name="inner")
    send(rig)
    assert langfuse.root.trace_metadata["loopguard_outcome"] == "target_met"


def test_a_loop_that_ends_by_itself_is_completed(rig, langfuse):
    with rig.span("request"):
        rig.run_errors([5, 4])
        rig.run_errors([7, 6])
    needs_writable_spans(rig)
    send(rig, scores=True)
    assert langfuse.root.trace_metadata["loopguard_outcome"] == "completed"
    assert [score["value"] for score in langfuse.scores.values()] == ["completed", 4, "completed", 6]


def test_a_guard_that_was_given_no_provider_still_shows_its_verdicts(langfuse):
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(LoopGuardProcessor())
    provider.add_span_processor(BatchSpanProcessor(LangfuseExporter()))
    tracer = provider.get_tracer("tests")
    with tracer.start_as_current_span("fix-tests"):
        for error in STALLS[:7]:
            tracer.start_span("attempt", attributes={"loopguard.error_signal": error}).end()
    provider.shutdown()
    assert verdicts(langfuse) == [("WARNING", "warn (stalled)"), ("ERROR", "stop (stalled)")]
    ids = [each.id for each in langfuse.observations]
    assert len(set(ids)) == len(ids)
    assert all(each.parent_id in ids for each in langfuse.guardrails)
    assert langfuse.root.trace_metadata["loopguard_outcome"] == "stalled"


def test_scores_are_two_a_loop_however_often_they_are_sent(make_rig, langfuse):
    rig = make_rig(provider_options={"resource": Resource({"deployment.environment.name": "staging"})})
    with rig.span("request"):
        stalled = rig.run_errors(STALLS, name="draft")
        rig.run_errors(CONVERGES, name="polish")
    send(rig, batch_size=1, scores=True)
    send(rig, scores=True)
    scores = list(langfuse.scores.values())
    assert [(each["metadata"]["loopguard_loop_name"], each["name"], each["value"]) for each in scores] == [
        ("draft", "loopguard_outcome", "stalled"),
        ("draft", "loopguard_best_value", 4),
        ("polish", "loopguard_outcome", "target_met"),
        ("polish", "loopguard_best_value", 0),
    ]
    assert {(each["traceId"], each["environment"]) for each in scores} == {(stalled.trace_id, "staging")}
    assert scores[0]["comment"] == stalled.message


@pytest.mark.parametrize(
    ("given", "stored"), [("Production", "production"), ("Langfuse-EU", "eu"), ("x" * 50, "x" * 40), ("a b", None)]
)
def test_a_scores_environment_is_spelled_as_its_traces_will_be(make_rig, langfuse, given, stored):
    rig = make_rig(provider_options={"resource": Resource({"deployment.environment.name": given})})
    rig.run_errors(CONVERGES)
    send(rig, scores=True)
    assert {each.get("environment") for each in langfuse.scores.values()} == {stored}


def test_a_copy_keeps_the_dropped_counts_and_other_exporters_see_no_change(make_rig, langfuse):
    rig = make_rig(provider_options={"span_limits": SpanLimits(max_span_attributes=2, max_events=1, max_links=1)})
    with rig.span("other") as other:
        links = [Link(other.get_span_context())] * 3
    with rig.span("full", links=links) as span:
        span.set_attributes({f"loopguard.note{number}": number for number in range(6)})
        for _ in range(4):
            span.add_event("tick")
    before = [each.to_json() for each in rig.exporter.get_finished_spans()]
    send(rig)
    assert [each.to_json() for each in rig.exporter.get_finished_spans()] == before
    plain, full = langfuse.observations
    assert not plain.span.attributes
    assert len(full.metadata) == 2
    sent = full.span
    assert (sent.dropped_attributes_count, sent.dropped_events_count, sent.dropped_links_count) == (4, 3, 2)
    assert (len(sent.events), len(sent.links), sent.end_time_unix_nano) == (1, 1, span.end_time)


def test_what_the_application_set_for_langfuse_is_kept(rig, langfuse):
    with rig.span("work", {"loopguard.name": "work", "langfuse.observation.metadata.loopguard_name": "mine"}):
        rig.iteration(0)
    send(rig)
    assert langfuse.root.metadata["loopguard_name"] == "mine"
