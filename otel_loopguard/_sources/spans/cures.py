"""How to make each instrumentation show its content and its token counts, by its instrumentation scope."""

import os
from collections.abc import Mapping

_CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
_IN_SPANS = {_CAPTURE: "SPAN_ONLY"}
_IN_SPANS_OPT_IN = {"OTEL_SEMCONV_STABILITY_OPT_IN": "gen_ai_latest_experimental", **_IN_SPANS}
_OR_LOG_EVENTS = " Or keep the content in log events, and add a LoopGuardLogProcessor to the logger provider."
_HAYSTACK = {"HAYSTACK_CONTENT_TRACING_ENABLED": "true"}
_USE_OPENINFERENCE = "LlamaIndex's own spans do not have them: use openinference-instrumentation-llama-index."
_VERCEL = "Leave recordInputs and recordOutputs on in the call's telemetry settings."

# A cure is a sentence, or the variables to set. The first scope that fits is taken.
_Cure = str | Mapping[str, str]
_FOR_CONTENT: dict[str, _Cure] = {
    "agent_framework": {"ENABLE_SENSITIVE_DATA": "true"},
    "ai": _VERCEL,
    "autogen-core": "AutoGen has no switch for them: add the hook in otel_loopguard.integrations.autogen.",
    "com.anthropic.claude_code": "Start Claude Code with OTEL_LOG_TOOL_DETAILS=1 and OTEL_LOG_TOOL_CONTENT=1. Even "
    "then, it records them for only some of its tools.",
    "com.anthropic.sdk.python": {"ANTHROPIC_OPEN_TELEMETRY_TRACES_CONTENT_MODE": "content"},
    "fastmcp": "FastMCP records none: turn content on in the instrumentation of the agent that calls it.",
    "gcp.vertex.agent": _IN_SPANS_OPT_IN,
    "gemini-cli": "Start Gemini CLI with GEMINI_TELEMETRY_TRACES_ENABLED=true.",
    "gen_ai": _VERCEL,
    "haystack": _HAYSTACK,
    "langfuse-download": "Langfuse's download can lack them: ask /api/public/v2/observations for the field io.",
    "langfuse-sdk": "Leave capture_input and capture_output on in @observe, and let no mask function hide them.",
    "llamaindex": _USE_OPENINFERENCE,
    "logfire": "Leave version=2 in Logfire's instrument_openai() and instrument_anthropic(). Logfire scrubs what "
    "additional_span_processors see, so add the guard with LoopGuardInstrumentor().instrument().",
    "openinference": "OpenInference records them unless OPENINFERENCE_HIDE_INPUTS, OPENINFERENCE_HIDE_OUTPUTS, "
    "another variable of that family or a TraceConfig hides them.",
    "opentelemetry.instrumentation.genai": _IN_SPANS,
    "opentelemetry.instrumentation.google_genai": _IN_SPANS_OPT_IN,
    "opentelemetry.instrumentation.openai_v2": _IN_SPANS_OPT_IN,
    "opentelemetry.instrumentation": "OpenLLMetry records them unless TRACELOOP_TRACE_CONTENT is false.",
    "opentelemetry.util.genai": _IN_SPANS_OPT_IN,
    "pydantic-ai": "Instrument the agent with InstrumentationSettings(include_content=True).",
    "strands": "Strands records them unless OTEL_SEMCONV_STABILITY_OPT_IN has gen_ai_unredacted_attributes.",
}
_CONTENT_BY_HAND = (
    "In spans of your own, set gen_ai.tool.call.arguments and gen_ai.tool.call.result on each tool call, or "
    "gen_ai.input.messages and gen_ai.output.messages on each model call. In a library's, turn its content capture "
    f"on: those built on OpenTelemetry's GenAI utilities read {_CAPTURE}=SPAN_ONLY."
)

_FOR_USAGE: dict[str, _Cure] = {
    "autogen-core": "AutoGen's spans have none: add the hook in otel_loopguard.integrations.autogen.",
    "haystack": _HAYSTACK,
    "llamaindex": _USE_OPENINFERENCE,
    "openinference.instrumentation.crewai": "Its spans have none: also instrument the model's client, as with "
    "openinference-instrumentation-openai.",
    "openinference.instrumentation.dspy": "Its spans have none: also instrument the client that calls the model.",
    "openinference.instrumentation.langchain": "When the model streams, build it with stream_usage=True.",
}
_USAGE_IN_GENERAL = (
    "Instrument the model client, and when streaming ask it for usage (stream_usage=True, or include_usage)."
)


def for_content(scope: str) -> str:
    return _cure(_FOR_CONTENT, scope) or _CONTENT_BY_HAND


def for_usage(scope: str) -> str:
    return _cure(_FOR_USAGE, scope) or _USAGE_IN_GENERAL


def _cure(cures: Mapping[str, _Cure], scope: str) -> str | None:
    cure = next((cure for name, cure in cures.items() if f"{scope}.".startswith(f"{name}.")), None)
    if cure is None or isinstance(cure, str):
        return cure
    missing = [f"{name}={value}" for name, value in cure.items() if not _is_set(name, value)]
    if missing:
        return f"Set {' and '.join(missing)}.{_OR_LOG_EVENTS if _sends_log_events(cure) else ''}"
    return (
        f"The switch is on here ({', '.join(cure)}). See that it is on before the library is imported, in the "
        "process that makes the spans, and that nothing redacts them."
    )


def _sends_log_events(variables: Mapping[str, str]) -> bool:
    return _CAPTURE in variables and os.environ.get(_CAPTURE, "").lower() in ("event_only", "true")


def _is_set(name: str, wanted: str) -> bool:
    given = os.environ.get(name, "").lower().replace("span_and_event", "span_only")
    return wanted.lower() in map(str.strip, given.split(","))
