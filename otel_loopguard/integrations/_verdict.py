"""What every framework's hook does before a model call: ask the guard, and never fail for its own sake."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from opentelemetry import context as otel_context
from opentelemetry.trace import Span, set_span_in_context

from .._engine.decision import ADVICE_PREFIX, Action, Decision, Reason, State, Totals, Trend
from .._faults import Problems
from .._processor import newest_processor

METADATA_KEY = "loopguard"
"""Where a framework's result holds the decision."""

_MAX_REMEMBERED = 10_000
_NO_PROCESSOR = (
    "A loopguard hook is installed, but there is no LoopGuardProcessor, so the agent is not guarded. Call "
    "provider.add_span_processor(LoopGuardProcessor()) before the run, or start it with opentelemetry-instrument."
)
_NO_SPANS = "The agent has made calls, but the guard has seen no span of them, so the agent is not guarded. "
_REASONS = {reason.value: reason for reason in Reason}


@dataclass(frozen=True, slots=True)
class Verdict:
    """At most one of `advice` and `stop` is set. In observe mode neither is."""

    advice: str | None = None
    stop: Decision | None = None
    decision: Decision | None = None


class _Said:
    """What has been said in each loop. Kept outside the hooks, so that a hook added twice still speaks once."""

    def __init__(self) -> None:
        self._by_loop: OrderedDict[object, set[object]] = OrderedDict()

    # No lock: each call on the table is atomic, and a lock could be inherited by a fork while it is held.
    def is_new(self, loop: object, thing: object) -> bool:
        said = self._by_loop.setdefault(loop, set())
        if len(self._by_loop) > _MAX_REMEMBERED:
            self._by_loop.popitem(last=False)
        if thing in said:
            return False
        said.add(thing)
        return True

    def forget(self, loop: object) -> None:
        self._by_loop.pop(loop, None)


_advised, _unseen = _Said(), _Said()
_problems = Problems()


def ask(span: Span | None = None, *, may_advise: bool = True, if_unseen: str | None = None) -> Verdict:
    """What to do in the loop that `span`, or else the current span, is in. It does not raise.

    Args:
        may_advise: False where advice cannot be given. It is then kept for the next time.
        if_unseen: Given once the run has made a call: how to instrument the framework, should no span have come.
    """
    with contained():
        processor = newest_processor()
        if processor is None:
            warn(_NO_PROCESSOR)
            return Verdict()
        with attached(None if span is None else set_span_in_context(span)):
            decision = processor.decision()
        loop = decision.trace_id, decision.loop_id
        if decision.action is not Action.WARN:
            _advised.forget(loop)
        if decision.should_stop:
            return Verdict(stop=decision, decision=decision)
        # The first time may be a run that was handed a history.
        if if_unseen and not (decision.totals.steps or decision.totals.iterations) and not _unseen.is_new(loop, None):
            warn(_NO_SPANS + if_unseen)
        is_warning = decision.enforced and decision.action is Action.WARN
        if is_warning and may_advise and decision.advice and _advised.is_new(loop, decision.reason):
            return Verdict(advice=decision.advice, decision=decision)
    return Verdict()


def closing_message(stop: Decision) -> str:
    """Stands in for the answer of a run that was stopped."""
    return f"{ADVICE_PREFIX}Stopped ({stop.reason}). {stop.message}"


def stop_in(metadata: object) -> Decision | None:
    """The stop that `Decision.to_dict` put in a framework's metadata, which may have been stored since."""
    fields: Any = metadata.get(METADATA_KEY) if isinstance(metadata, Mapping) else None
    if not isinstance(fields, Mapping) or not fields.get("should_stop"):
        return None
    typed = {
        "action": Action(fields["action"]),
        "state": State(fields["state"]),
        "reason": _REASONS.get(fields["reason"], fields["reason"]),
        "totals": Totals(**_known(Totals, fields["totals"])),
        "trend": Trend(**_known(Trend, fields["trend"])),
        "blind_spots": tuple(fields["blind_spots"]),
    }
    return Decision(**_known(Decision, {**fields, **typed}))


def warn(message: str) -> None:
    """Log it once."""
    processor = newest_processor()
    (processor._problems if processor else _problems).warn(message)


@contextmanager
def contained() -> Iterator[None]:
    """A fault in the block is logged once and counted, and the host's run goes on."""
    try:
        yield
    except Exception as error:
        if processor := newest_processor():
            processor._problems.fault("framework hook", error)
        else:
            _problems.fault("framework hook", error)


@contextmanager
def attached(context: otel_context.Context | None) -> Iterator[None]:
    token = None if context is None else otel_context.attach(context)
    try:
        yield
    finally:
        if token is not None:
            otel_context.detach(token)


def _known(kind: Any, fields: Mapping[str, Any]) -> dict[str, Any]:
    """Another version of this package may have written them."""
    return {name: value for name, value in fields.items() if name in kind.__dataclass_fields__}
