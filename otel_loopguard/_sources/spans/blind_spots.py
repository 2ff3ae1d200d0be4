"""Each thing that the guard can fail to see, with its cure."""

from ..._core import names
from ..._core.loops.blind_spots import BlindSpot
from . import cures

NOT_SAMPLED = BlindSpot(
    "not_sampled",
    "The guard was asked about a trace that is not recorded, so it cannot stop it. If you sample, wrap your "
    "sampler in otel_loopguard.LoopGuardSampler. Otherwise check that the SDK is set up and not disabled.",
)
NO_PROCESSOR = BlindSpot(
    "no_processor",
    "The guard was asked about a span that no LoopGuardProcessor has seen. Call "
    "LoopGuardInstrumentor().instrument(), with tracer_provider= if the span's provider is not the global one.",
)
NO_ENCLOSING_SPAN = BlindSpot(
    "no_enclosing_span",
    "An iteration or a call has no parent span, so it is a trace of its own and no loop can be seen. Open one "
    "span around the loop, or give its spans the same loopguard.id.",
)
ATTRIBUTES_DROPPED = BlindSpot(
    "attributes_dropped",
    "A model span reached the attribute limit and lost its token counts, so they are missing, or under a limit "
    "estimated. Set OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT=10000.",
)
CONTENT_CUT = BlindSpot(
    "content_cut",
    "Tool arguments or results are cut short, so they cannot be compared and repeats go unseen. Raise or unset "
    "OTEL_SPAN_ATTRIBUTE_VALUE_LENGTH_LIMIT.",
)
UNMATCHED_RESULT = BlindSpot(
    "no_content",
    "The model's next request does not show a result for each of its tool calls, so repeats go unseen. Give each tool "
    "call a span, with gen_ai.tool.name, gen_ai.tool.call.arguments and gen_ai.tool.call.result.",
)

_REPORT_LACKS_CONTENT = BlindSpot(
    "no_content",
    "attempt.report() was given a tool without its arguments or result, so repeats go unseen. Pass both, and {} "
    "for no arguments.",
)


def no_content(scope: str) -> BlindSpot:
    if scope == names.SCOPE:
        return _REPORT_LACKS_CONTENT
    return BlindSpot(
        "no_content",
        f"Spans from {scope!r} carry no tool arguments or results, so repeats go unseen and only the budgets "
        f"apply. {cures.for_content(scope)}",
    )


def no_usage(scope: str) -> BlindSpot:
    return BlindSpot(
        "no_usage",
        f"A token or cost limit is set, but a step from {scope!r} has no token counts, so they are estimated. "
        f"{cures.for_usage(scope)}",
    )


def bad_value(attribute: str) -> BlindSpot:
    wanted = "a finite number of 0 or more" if attribute.endswith("error_signal") else "a finite number"
    return BlindSpot(
        "bad_value",
        f"{attribute} was skipped, and its iteration still counts towards the limit. Give {wanted}, or a list, "
        "which counts as its length.",
    )
