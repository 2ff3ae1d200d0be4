"""What the guard writes into a run: advice, the request for a final answer, and the closing message."""

import inspect
from collections.abc import Callable
from typing import Any, Literal

from .._core.decision import ADVICE_PREFIX, Action, Decision, Reason
from ._host import warn

OnStop = Literal["answer", "ask", "raise"] | Callable[[Decision], str] | None
"""How a stopped run ends: with the model's answer, a question to a person, `LoopStopped`, or your own words."""

NOT_RUN = ADVICE_PREFIX + "Not run: the loop was stopped."
_ANSWER_NOW = (
    "Call no more tools until the user writes again. Give your final answer now, in their language: "
    "what was done, what was not done, and why."
)


def check_on_stop(on_stop: object, *, can_pause: bool) -> None:
    if inspect.iscoroutinefunction(on_stop) or not (callable(on_stop) or on_stop in (None, "answer", "ask", "raise")):
        raise ValueError(f'on_stop is "raise", "answer", "ask" or a plain function that gives text, not {on_stop!r}')
    if on_stop == "ask" and not can_pause:
        raise ValueError('This hook cannot pause a run, so on_stop="ask" cannot work. Use on_stop="answer".')


def warning_note(decision: Decision) -> str | None:
    is_warning = decision.enforced and decision.action is Action.WARN and decision.advice
    return paragraph(decision.advice) if is_warning else None


def last_call_note(stop: Decision) -> str:
    return paragraph(f"This run has been stopped. {_why_for_the_user(stop)} {_ANSWER_NOW}")


def closing_message(stop: Decision, on_stop: OnStop = None) -> str:
    """Stands in for the answer of a run that was stopped. If `on_stop` is a function, it gives the words."""
    if callable(on_stop):
        try:
            if isinstance(words := on_stop(stop), str) and words:
                return words
            warn("on_stop returned no text, so the run ends with the closing message.")
        except Exception as error:
            warn(f"on_stop raised {type(error).__name__}, so the run ends with the closing message.")
    if not is_limit(stop):
        return ADVICE_PREFIX + stop._stop_text()
    return f"{ADVICE_PREFIX}Stopped ({'quota' if stop.reason == Reason.QUOTA else 'budget'}). {_why_for_the_user(stop)}"


def is_limit(stop: Decision) -> bool:
    """Whether a budget or a quota is used up."""
    return stop.reason == Reason.QUOTA or str(stop.reason).startswith("max_")


def paragraph(text: str) -> str:
    """The detectors pass over one last paragraph that starts with the prefix."""
    return ADVICE_PREFIX + " ".join(text.removeprefix(ADVICE_PREFIX).split())


def with_note(content: Any, note: str, *, block_type: str = "text") -> Any:
    """A message's text, or its list of blocks, with the note as the last paragraph."""
    if isinstance(content, list):
        return [*content, {"type": block_type, "text": f"\n\n{note}"}]
    return f"{content}\n\n{note}" if content else note


def _why_for_the_user(stop: Decision) -> str:
    """The operator's settings and sums are not the end user's business."""
    if stop.reason == Reason.QUOTA:
        return "The usage limit has been reached." + " Please try again later." * ("renews_at" in stop.evidence)
    return "This request needed more work than is allowed." if is_limit(stop) else stop.message
