"""What the guard says when it is blind must be true of that set-up."""

import pytest

from otel_loopguard import decision

CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
OPT_IN = "OTEL_SEMCONV_STABILITY_OPT_IN"


def notice(rig, caplog, scope):
    rig.tracer = rig.provider.get_tracer(scope)
    with rig.agent():
        for _ in range(3):
            rig.step("search", None, None)
        assert decision().blind_spots == ("no_content",)
    (message,) = caplog.messages
    return message


@pytest.mark.parametrize(
    ("scope", "cure"),
    [
        ("agent_framework", "ENABLE_SENSITIVE_DATA=true"),
        ("ai", "recordInputs"),
        ("com.anthropic.sdk.python", "ANTHROPIC_OPEN_TELEMETRY_TRACES_CONTENT_MODE=content"),
        ("opentelemetry.instrumentation.anthropic", "TRACELOOP_TRACE_CONTENT"),
    ],
)
def test_no_variable_is_named_that_the_library_does_not_read(rig, caplog, scope, cure):
    message = notice(rig, caplog, scope)
    assert cure in message
    assert CAPTURE not in message


def test_an_unknown_scope_is_told_which_attributes_to_set(rig, caplog):
    assert "gen_ai.tool.call.arguments" in notice(rig, caplog, "aiohttp_agent")


def test_content_in_log_events_needs_the_log_processor(rig, caplog, monkeypatch):
    monkeypatch.setenv(CAPTURE, "EVENT_ONLY")
    assert "LoopGuardLogProcessor" in notice(rig, caplog, "opentelemetry.instrumentation.genai.openai")


def test_a_variable_that_is_set_is_not_asked_for(rig, caplog, monkeypatch):
    monkeypatch.setenv(OPT_IN, "http, gen_ai_latest_experimental")
    assert notice(rig, caplog, "gcp.vertex.agent").endswith(f"Set {CAPTURE}=SPAN_ONLY.")


def test_when_the_switch_is_on_the_cure_looks_further(rig, caplog, monkeypatch):
    monkeypatch.setenv(CAPTURE, "span_and_event")
    assert "before the library is imported" in notice(rig, caplog, "opentelemetry.instrumentation.genai.openai")
