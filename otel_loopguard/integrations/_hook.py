"""What every framework's hook does: ask the guard before each model call, and pause a stopped run for a person."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

from .._core.budget import Grant
from .._core.decision import Action, Decision, LoopStopped, Reason
from ._host import contained, current_processor, warn
from ._memory import ByLoop
from ._verdict import Verdict, stop_in
from ._words import OnStop, check_on_stop, closing_message, is_limit, last_call_note, paragraph, warning_note

_NO_PROCESSOR = (
    "A loopguard hook is installed, but there is no LoopGuardProcessor, so the agent is not guarded. Call "
    "LoopGuardInstrumentor().instrument() before the run, or start it with opentelemetry-instrument."
)
_NO_SPANS = "The agent has made calls, but the guard has seen no span of them, so the agent is not guarded. "
_GRANTS = ("extra_cost_usd", "extra_tokens", "extra_steps", "extra_iterations", "extra_seconds")

_advised, _stopped, _unseen = ByLoop(), ByLoop(), ByLoop()


def _raise(stop: Decision) -> None:
    raise LoopStopped(stop)


class Hook:
    """The part of a hook that no framework changes. It finds the loop by the current span.

    Args:
        cure: How to instrument the framework, should no span come.
        pauses_before: Where the framework can wait for a person, if it can.
        raise_stop: For `on_stop="raise"`. If it returns, the run closes, and the hook must raise after that.
    """

    def __init__(
        self,
        on_stop: OnStop,
        cure: str = "",
        pauses_before: Literal["model", "tool"] | None = None,
        raise_stop: Callable[[Decision], None] = _raise,
    ) -> None:
        check_on_stop(on_stop, can_pause=pauses_before is not None)
        self.on_stop, self._cure, self._pauses_before, self._raise_stop = on_stop, cure, pauses_before, raise_stop

    def before_model(
        self, *, has_called: bool, expects_spans: bool = True, has_replies: bool = False, is_denied: bool | None = None
    ) -> Verdict:
        """Each warning gives its advice once, so the hook must store the note where later requests find it.

        Args:
            has_called: False before a run's first call. A stopped run then closes, or a quota would never hold.
                Advice waits for the first result.
            has_replies: Advise without a result too, for an agent that can loop without tools.
            is_denied: A person has turned the last call down. If the hook cannot tell, a result after a pause says so.
        """
        with contained():
            decision = _decision()
            if is_denied is None:
                is_denied = has_called and _stopped.has(decision, "paused")
            if is_denied and decision.should_stop and self.on_stop == "ask":
                decision = _resume(decision)
            if decision.should_stop:
                return self._ending(decision, has_called)
            if not (has_called or has_replies):
                _advised.forget(decision)  # this run may not have the history that holds it
                return Verdict()
            # The first time may be a run that was handed a history.
            is_unseen = has_called and expects_spans and not (decision.totals.steps or decision.totals.iterations)
            if is_unseen and current_processor() and not _unseen.add(decision, None):
                warn(_NO_SPANS + self._cure)
            # The judge's advice is new each time, where a rule's differs only in its counts.
            said = decision.advice if decision.reason == Reason.JUDGED_STUCK else decision.reason
            if (note := warning_note(decision)) and _advised.add(decision, said):
                return Verdict(note, decision=decision)
        return Verdict()

    def pause_before_tool(self, *, is_approved: bool = False) -> Verdict | None:
        """The question to put to a person before any further tool runs."""
        if self.on_stop == "ask" and (stop := current_stop()):
            if is_approved:
                with contained():
                    _resume(stop)
            elif not _stopped.has(stop, "answered"):
                _stopped.add(stop, "paused")
                return Verdict(ending="ask", decision=stop)
        return None

    def after_reply(self, question: object, reply: object) -> Verdict:
        """Go on after True, guidance, or a mapping of `guidance` and `resume`'s grants. End after False."""
        guidance, grants = read_reply(reply)
        with contained():
            if reply is False and (stop := stop_in(question)):
                return _last_call(stop)
            # A run that goes on in another trace is a new loop, with nothing to lift.
            if (decision := _decision()).should_stop and (decision := _resume(decision, **grants)).should_stop:
                return _last_call(decision)
        return Verdict(paragraph(f"A person has reviewed this run, and says: {guidance}") if guidance else None)

    def _ending(self, stop: Decision, has_called: bool) -> Verdict:
        if self.on_stop == "raise":
            self._raise_stop(stop)
        if has_called and self.on_stop == "ask":
            if self._pauses_before == "model":
                return Verdict(None, "ask", stop, closing_message(stop))
            if _stopped.add(stop, "asked"):  # only a tool call can wait, so the model gets to make one
                _stopped.add(stop, ("asked at", stop.totals.steps))
                return Verdict(paragraph(stop.advice) if stop.advice else None)
            if _stopped.has(stop, ("asked at", stop.totals.steps)):  # that call failed, and is made again
                return Verdict()
        if has_called and self.on_stop in ("answer", "ask") and _stopped.add(stop, "answered"):
            return _last_call(stop)
        return Verdict(None, "close", stop, closing_message(stop, self.on_stop))


def current_stop() -> Decision | None:
    with contained():
        decision = _decision()
        return decision if decision.should_stop else None
    return None


def may_run_tools() -> bool:
    """A stop can come while the model is called. The reply that uses up a limit has been paid for, so its calls run."""
    stop = current_stop()
    return stop is None or (is_limit(stop) and not _stopped.has(stop, "answered"))


def read_reply(reply: object) -> tuple[str, dict[str, Any]]:
    """The guidance and the grants. Raises `ValueError` for a reply that cannot be used."""
    if isinstance(reply, bool | str):
        return (reply.strip() if isinstance(reply, str) else ""), {}
    if isinstance(reply, Mapping) and reply.keys() <= {"guidance", *_GRANTS}:
        grants = {name: reply[name] for name in _GRANTS if name in reply}
        Grant.of_extras(grants)  # refuses a wrong amount
        return str(reply.get("guidance") or ""), grants
    raise ValueError(f"Reply to loopguard with True, False, text, or a dict of guidance, {', '.join(_GRANTS)}.")


def _decision() -> Decision:
    if (processor := current_processor()) is None:
        warn(_NO_PROCESSOR)
        return Decision()
    decision = processor.decision()
    if not decision.should_stop:
        _stopped.forget(decision)
    if decision.action is not Action.WARN:
        _advised.forget(decision)
    return decision


def _resume(stop: Decision, **grants: Any) -> Decision:
    if processor := current_processor():
        processor.resume(**grants)
    # A budget that is still used up must not lead to a second question.
    _stopped.forget(stop)
    _stopped.add(stop, "asked")
    return _decision()


def _last_call(stop: Decision) -> Verdict:
    return Verdict(last_call_note(stop), "answer", stop, closing_message(stop))
