"""The functions that ask the newest processor."""

from ._core.decision import Decision
from ._guard.call_checks import CallCheck
from ._guard.ids import TraceId
from ._processor import default_processor


def should_stop(trace_id: TraceId = None, *, loop_id: str | None = None) -> bool:
    """Whether the loop should end now. Cheap enough to ask before every step, and it changes nothing.

    Inside a loop of the trace, it answers for that loop. From anywhere else it is true when an open loop of the
    trace is stopped or, with none open, when the last one to end was.

    Args:
        trace_id: An int or a hex string. Defaults to the current span's.
        loop_id: Ask about this loop instead: a `loopguard.id`, or the `loop_id` of a decision.
    """
    return default_processor().should_stop(trace_id, loop_id=loop_id)


def decision(trace_id: TraceId = None, *, loop_id: str | None = None) -> Decision:
    """The verdict behind `should_stop`, with its reason, advice, evidence, totals and best iteration."""
    return default_processor().decision(trace_id, loop_id=loop_id)


def stop(trace_id: TraceId = None, *, loop_id: str | None = None) -> None:
    """A person's brake: stop every loop of the trace, now and until `reset`, in observe mode too."""
    default_processor().stop(trace_id, loop_id=loop_id)


def reset(trace_id: TraceId = None, *, loop_id: str | None = None) -> None:
    """Lift any stop, and start the trace's loops afresh: history, best iteration and budgets."""
    default_processor().reset(trace_id, loop_id=loop_id)


def resume(
    trace_id: TraceId = None,
    *,
    loop_id: str | None = None,
    extra_cost_usd: float = 0,
    extra_tokens: int = 0,
    extra_steps: int = 0,
    extra_iterations: int = 0,
    extra_seconds: float = 0,
) -> Decision:
    """Lift a stop and start the detectors again. Totals and the best iteration stay.

    With no id, it is for the caller's loop and any stopped one around it. The extras are added to the limits that are
    set, and to a quota that is used up. Returns the decision afterwards: a budget that is still used up still stops.
    """
    return default_processor().resume(
        trace_id,
        loop_id=loop_id,
        extra_cost_usd=extra_cost_usd,
        extra_tokens=extra_tokens,
        extra_steps=extra_steps,
        extra_iterations=extra_iterations,
        extra_seconds=extra_seconds,
    )


def check_call(
    tool: str, arguments: object = None, trace_id: TraceId = None, *, loop_id: str | None = None
) -> CallCheck:
    """Whether a tool may be called with these arguments. Ask once, just before it runs: an allowed call counts.

    If it may not, give the model the answer's `message` in place of the tool's result.
    """
    return default_processor().check_call(tool, arguments, trace_id, loop_id=loop_id)
