"""What every framework's hook does: ask the guard before each model call and each tool call."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from enum import Enum, auto
from functools import partial
from typing import Any, Literal

from .._core.budget import Grant
from .._core.decision import ADVICE_PREFIX, Action, Decision, LoopStopped, Reason
from .._core.loops.claims import Turn
from .._guard.call_checks import check_call, note_turn
from .._guard.guard import Guard
from .._sources.call_keys import limits_calls
from ._host import contained, current_processor, warn
from ._limits import schema_of
from ._memory import ByLoop
from ._verdict import NOT_RUN, Ending, Permit, Verdict, closing_message, stop_in, words_for_user

OnStop = Literal["answer", "ask", "raise"] | Callable[[Decision], str] | None
"""How a stopped run ends: with the model's answer, a question to a person, `LoopStopped`, or your own words."""

Read = Callable[[], Any]
ReadTurn = Callable[[], Turn | None]

_NO_PROCESSOR = (
    "A loopguard hook is installed, but there is no LoopGuardProcessor, so the agent is not guarded. Call "
    "LoopGuardInstrumentor().instrument() before the run, or start it with opentelemetry-instrument."
)
_NO_SPANS = "The agent has made calls, but the guard has seen no span of them, so the agent is not guarded. "
_ANSWER_NOW = (
    "Call no more tools until the user writes again. Give your final answer now, in their language: "
    "what was done, what was not done, and why."
)
_GRANTS = ("extra_cost_usd", "extra_tokens", "extra_steps", "extra_iterations", "extra_seconds")

_advised, _stopped, _unseen = ByLoop(), ByLoop(), ByLoop()


class Pause(Enum):
    """Where a framework can wait for a person."""

    BEFORE_MODEL = auto()
    BEFORE_TOOL = auto()


class Hook:
    """The part of a hook that no framework changes. Its methods find the loop by the current span. They raise only
    `LoopStopped`.

    Args:
        cure: How to instrument the framework, should no span come.
        pause: None if the framework has no way to wait for a person.
    """

    def __init__(self, on_stop: OnStop, cure: str = "", pause: Pause | None = None, guard: Guard | None = None) -> None:
        if inspect.iscoroutinefunction(on_stop) or not (
            callable(on_stop) or on_stop in (None, "answer", "ask", "raise")
        ):
            raise ValueError(
                f'on_stop is "raise", "answer", "ask" or a plain function that gives text, not {on_stop!r}'
            )
        if on_stop == "ask" and pause is None:
            raise ValueError('This framework cannot pause a run, so on_stop="ask" cannot work. Use on_stop="answer".')
        self.on_stop, self._cure, self._pause, self.guard = on_stop, cure, pause, guard
        self.raise_stop: Callable[[Decision], None] = _raise
        """If it returns, the run ends with the closing message, and the hook raises after that."""

    def before_model(self, *, has_called: bool, expects_spans: bool = True, has_replies: bool = False) -> Verdict:
        """Each warning gives its advice once, so the hook must store the note where later requests find it.

        Args:
            has_called: False before a run's first call. A stopped run then closes, or a quota would never hold.
                Advice waits for the first result.
            has_replies: Advise without a result too, for an agent that can loop without tools.
        """
        with contained():
            decision = _decision()
            if has_called and decision.should_stop and _stopped.has(decision, "paused"):
                decision = _resume(decision)  # a person has turned the call down, with guidance as its result
            if decision.should_stop:
                return self._ending(decision, has_called)
            if not (has_called or has_replies):
                _advised.forget(decision)  # this run may not have the history that holds it
                return Verdict()
            # The first time may be a run that was handed a history.
            is_unseen = has_called and expects_spans and not (decision.totals.steps or decision.totals.iterations)
            if is_unseen and current_processor() and not _unseen.add(decision, None):
                warn(_NO_SPANS + self._cure)
            is_warning = decision.enforced and decision.action is Action.WARN and decision.advice
            # The judge's advice is new each time, where a rule's differs only in its counts.
            said = decision.advice if decision.reason == Reason.JUDGED_STUCK else decision.reason
            if is_warning and _advised.add(decision, said):
                return Verdict(paragraph(decision.advice), decision=decision)
        return Verdict()

    def before_tool(
        self, name: str, arguments: object, parameters: Read, turn: ReadTurn, *, is_approved: bool = False
    ) -> Permit:
        pause = self.pause_before_tool(is_approved=is_approved)
        return Permit(pause=pause) if pause else check_tool(name, arguments, parameters, turn)

    def pause_before_tool(self, *, is_approved: bool = False) -> Verdict | None:
        """The question to put to a person before any further tool runs."""
        with contained():
            if self.on_stop != "ask" or self._pause is not Pause.BEFORE_TOOL:
                return None
            decision = _decision()
            if decision.should_stop and is_approved:
                _resume(decision)
            elif decision.should_stop and not _stopped.has(decision, "answered"):
                _stopped.add(decision, "paused")
                return Verdict(ending=Ending.ASK, decision=decision)
        return None

    def after_reply(self, question: object, reply: object) -> Verdict:
        """Go on after True, guidance, or a mapping of `guidance` and `resume`'s grants. End after False.

        It raises for any other reply.
        """
        guidance, grants = read_reply(reply)
        with contained():
            if reply is False and (stop := stop_in(question)):
                return last_call(stop)
            # A run that goes on in another trace is a new loop, with nothing to lift.
            if (decision := _decision()).should_stop and (decision := _resume(decision, **grants)).should_stop:
                return last_call(decision)
        return Verdict(paragraph(f"A person has reviewed this run, and says: {guidance}") if guidance else None)

    def _ending(self, stop: Decision, has_called: bool) -> Verdict:
        if self.on_stop == "raise":
            self.raise_stop(stop)
        if has_called and self.on_stop == "ask":
            if self._pause is Pause.BEFORE_MODEL:
                return Verdict(ending=Ending.ASK, decision=stop, closing=closing_message(stop))
            if _stopped.add(stop, "asked"):  # only a tool call can wait, so the model gets to make one
                return Verdict(paragraph(stop.advice) if stop.advice else None)
        if has_called and self.on_stop in ("answer", "ask") and _stopped.add(stop, "answered"):
            return last_call(stop)
        words = words_of(self.on_stop, stop) if callable(self.on_stop) else None
        return Verdict(ending=Ending.CLOSE, decision=stop, closing=words or closing_message(stop))


def check_tool(name: str, arguments: object, parameters: Read = lambda: None, turn: ReadTurn = lambda: None) -> Permit:
    """Whether this call may run. It does not raise. `parameters` gives what `schema_of` takes."""
    with contained():
        if processor := current_processor():
            if _stopped.has(_decision(), "answered"):
                return Permit(NOT_RUN)
            read_schema, read_turn = partial(_or_none, lambda: schema_of(parameters())), partial(_or_none, turn)
            core, question = processor._ask(None, None, "call")
            check = check_call(core, question, name, arguments, read_schema=read_schema, read_turn=read_turn)
            return Permit(check=check) if check.allowed else Permit(check.message)
    return Permit()


def tell_turn(turn: ReadTurn) -> None:
    """Before a model call, in a framework that does not show the messages to a tool's hook."""
    with contained():
        if (processor := current_processor()) and limits_calls(processor.policy):
            core, question = processor._ask(None, None, "call")
            if question.loop is not None:
                note_turn(core, question, question.loop, turn())


def _or_none(read: Read) -> Any:
    """The limit must hold even if a framework does not have what is read."""
    with contained():
        return read()


def current_stop() -> Decision | None:
    with contained():
        decision = _decision()
        return decision if decision.should_stop else None
    return None


def _decision() -> Decision:
    processor = current_processor()
    if processor is None:
        warn(_NO_PROCESSOR)
        return Decision()
    decision = processor.decision()
    if not decision.should_stop:
        _stopped.forget(decision)
    if decision.action is not Action.WARN:
        _advised.forget(decision)
    return decision


def _raise(stop: Decision) -> None:
    raise LoopStopped(stop)


def _resume(stop: Decision, **grants: Any) -> Decision:
    if processor := current_processor():
        processor.resume(**grants)
    # A budget that is still used up must not lead to a second question.
    _stopped.forget(stop)
    _stopped.add(stop, "asked")
    return _decision()


def words_of(on_stop: Callable[[Decision], str], stop: Decision) -> str | None:
    try:
        if isinstance(words := on_stop(stop), str) and words:
            return words
        failure = "returned no text"
    except Exception as error:
        failure = f"raised {type(error).__name__}"
    warn(f"on_stop {failure}, so the run ends with the closing message.")
    return None


def last_call(stop: Decision) -> Verdict:
    note = paragraph(f"This run has been stopped. {words_for_user(stop)} {_ANSWER_NOW}")
    return Verdict(note, Ending.ANSWER, stop, closing_message(stop))


def paragraph(text: str) -> str:
    """The detectors pass over one last paragraph that starts with the prefix."""
    return ADVICE_PREFIX + " ".join(text.removeprefix(ADVICE_PREFIX).split())


def read_reply(reply: object) -> tuple[str, dict[str, Any]]:
    """The guidance and the grants. Raises `ValueError` for a reply that cannot be used."""
    if isinstance(reply, bool | str):
        return (reply.strip() if isinstance(reply, str) else ""), {}
    if isinstance(reply, Mapping) and reply.keys() <= {"guidance", *_GRANTS}:
        grants = {name: reply[name] for name in _GRANTS if name in reply}
        Grant.of_extras(grants)  # refuses a wrong amount
        return str(reply.get("guidance") or ""), grants
    raise ValueError(f"Reply to loopguard with True, False, text, or a dict of guidance, {', '.join(_GRANTS)}.")
