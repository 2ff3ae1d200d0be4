"""What the guard can fail to see of a loop, whatever the source. Each message has its cure."""

from typing import NamedTuple


class BlindSpot(NamedTuple):
    code: str
    message: str


NO_TRACE = BlindSpot(
    "no_trace",
    "The guard was asked outside any trace, so it cannot stop anything. Open a span around the loop, after "
    "LoopGuardInstrumentor().instrument(), or use otel_loopguard.loop().",
)
NO_USAGE = BlindSpot(
    "no_usage",
    "A token or cost limit is set, but a model call has no token counts, so they are estimated. When streaming, ask "
    "the client for usage (stream_usage=True, or include_usage).",
)
NO_MODEL_CALLS = BlindSpot(
    "no_usage",
    "A token or cost limit is set, but tools run and no usage is seen, so the limit cannot hold. Instrument the "
    "model client, or report its usage.",
)
MIXED_SIGNALS = BlindSpot(
    "bad_value",
    "One loop has both loopguard.error_signal and loopguard.score. The kind that came first is used; the other "
    "is skipped, and its iteration still counts towards the limit. Report only one of them.",
)
EVICTED = BlindSpot(
    "evicted",
    "A loop that had not ended was forgotten to make room, so if it goes on, its budget starts again. Raise max_loops.",
)
