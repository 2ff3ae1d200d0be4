"""Finds a hook's guard, and keeps the hook's faults and contexts from reaching the run that it guards."""

import copy
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

from opentelemetry import context as otel_context
from opentelemetry.trace import Span

from .._core.decision import LoopStopped
from .._guard.guard import Guard
from .._guard.policy_file import PolicySource
from .._processor import LoopGuardProcessor, newest_processor
from .._sources.spans.dialects import genai
from .._sources.spans.open_spans import process_spans
from .._sources.spans.questions import current_span
from .._system.event_loop import in_a_thread
from .._system.faults import Problems

PROCESSOR_KEY = otel_context.create_key("loopguard-processor")

_T = TypeVar("_T")

_problems = Problems()
# A guard's loops keep it alive, so a copy that shares its parts is given out, and shows when it is no longer used.
_made: dict[weakref.ref[Guard], tuple[PolicySource, Guard]] = {}
_latest: deque[Guard] = deque(maxlen=64)


def guard_for(policy: PolicySource, guard: Guard | None) -> Guard | None:
    """A hook or a client may be made anew for each request, and must still find its loops and its quotas."""
    if policy is None:
        return guard
    if guard is not None:
        raise TypeError("Pass a policy or a guard, not both. Give the policy to the Guard.")
    for reference, (its_policy, original) in list(_made.items()):
        if (guard := reference()) is not None and its_policy == policy:
            return guard
        if guard is None and _made.pop(reference, None) is not None:
            original.close()
    _latest.append(guard := copy.copy(original := Guard(policy)))
    _made[weakref.ref(guard)] = policy, original
    return guard


def current_processor() -> LoopGuardProcessor | None:
    """That of the run which is asking, or else the newest."""
    return cast("LoopGuardProcessor | None", otel_context.get_value(PROCESSOR_KEY)) or newest_processor()


def warn(message: str) -> None:
    """Log it once."""
    _current_problems().warn(message)


@contextmanager
def contained() -> Iterator[None]:
    """A fault in the block is logged once and counted, and the host's run goes on."""
    try:
        yield
    except LoopStopped:
        raise
    except Exception as error:
        _current_problems().fault("framework hook", error)


@contextmanager
def attached(context: otel_context.Context | None) -> Iterator[None]:
    token = None if context is None else otel_context.attach(context)
    try:
        yield
    finally:
        if token is not None:
            otel_context.detach(token)


async def off_the_event_loop(work: Callable[..., _T], *args: Any, guard: Guard | None = None, **kwargs: Any) -> _T:
    """In a thread, if it may wait for Redis or a judge, so that the host's other tasks go on."""
    if not _may_wait(guard or current_processor()):
        return work(*args, **kwargs)
    return await in_a_thread(lambda: work(*args, **kwargs))


def mark_as_agent(span: Span) -> None:
    """Make a run's span an agent's, so that each run is a loop of its own, even under one outer span."""
    if span.is_recording():
        span.set_attributes({genai.OPERATION: "invoke_agent", "gen_ai.agent.name": getattr(span, "name", "agent")})


def _may_wait(guard: Guard | None) -> bool:
    if guard is None or guard._core.store.is_shared:
        return guard is not None
    policies = [guard.policy, *guard.policy.loops.values()]
    if span := current_span(process_spans):
        policies += [each.report.policy for each in span.outwards() if each.report and each.report.policy]
    return any(policy.judge and policy.judge.wait_seconds for policy in policies)


def _current_problems() -> Problems:
    processor = current_processor()
    return processor._problems if processor else _problems
