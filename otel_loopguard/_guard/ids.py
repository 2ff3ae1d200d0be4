"""What a caller is asking about, from the ids that it gives."""

import re
from time import time_ns

from .._core.loops.answers import Question
from .._core.loops.blind_spots import NO_TRACE
from .._core.loops.store import Store
from .._sources.values import to_loop_id

TraceId = int | str | None

_PRINTED_ID = re.compile(r"(?:[0-9a-f]{16}){1,2}", re.IGNORECASE)
_HEX_ID = re.compile(r"(?:0x)?[0-9a-f]{1,32}", re.IGNORECASE)


def question_about(store: Store, trace_id: TraceId = None, loop_id: str | None = None) -> Question:
    """A `loop_id` is a `loopguard.id`, or else any id that a decision gives: that of a trace, or of a loop's span."""
    if loop_id is None:
        if trace_id is None:
            return Question(0, time_ns(), if_unknown=NO_TRACE)
        return Question(parse_trace_id(trace_id), time_ns(), named="trace")
    loop_id = to_loop_id(loop_id) or ""
    if not store.get(loop_id) and _PRINTED_ID.fullmatch(loop_id):
        if len(loop_id) == 32:
            store.catch_up([loop_id, number := int(loop_id, 16)])
            if store.get(number) and not store.get(loop_id):
                return Question(number, time_ns(), named="loop")
        if loop := store.find_inner(loop_id.lower()):
            return Question(loop.key, time_ns(), loop, is_inside=True, named="loop")
    return Question(loop_id, time_ns(), named="loop")


def parse_trace_id(trace_id: int | str) -> int:
    if isinstance(trace_id, str):
        if not _HEX_ID.fullmatch(trace_id.strip()):
            raise ValueError(
                f"{trace_id[:80]!r} is not a trace id, which is up to 32 hex digits. "
                "For a loopguard.id, pass loop_id=..."
            )
        return int(trace_id, 16)
    if isinstance(trace_id, bool) or not isinstance(trace_id, int):
        raise TypeError(
            f"a trace id is an int or a hex string, not a {type(trace_id).__name__}. "
            "Pass span.get_span_context().trace_id."
        )
    if not 0 <= trace_id < 1 << 128:
        raise ValueError(f"{trace_id} is not a trace id, which is a whole number of at most 128 bits")
    return trace_id
