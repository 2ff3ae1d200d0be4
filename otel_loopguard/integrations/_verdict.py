"""What a hook is told to do about a model call, and the metadata that it leaves in a run."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from .._core.decision import Action, Decision, Excerpt, State, Totals, Trend, reason_named
from ._host import warn

METADATA_KEY = "loopguard"
"""Where a framework's result holds the decision."""

NOTES_KEY = "loopguard_notes"
"""Where a model's reply holds the notes on results that the framework had already stored, by the id of their call."""

_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class Verdict:
    """In observe mode it is empty."""

    note: str | None = None
    """A paragraph for the end of the last tool result, where it stays. Providers refuse a history that changes."""
    ending: Literal["close", "answer", "ask"] | None = None
    """What a stopped run does in place of its next model call.

    "close": give `closing` as the answer.
    "answer": make one call with the `note`, in which no tool may be used. If it gives no answer, close.
    "ask": pause with the `question`, and pass the reply to `Hook.after_reply`.
    """
    decision: Decision | None = None
    closing: str = ""

    @property
    def calls_model(self) -> bool:
        return self.ending in (None, "answer")

    @property
    def stop(self) -> Decision | None:
        return self.decision if self.ending else None

    @property
    def metadata(self) -> dict[str, Any]:
        """For `stop_in` to read back."""
        return {METADATA_KEY: self.decision and self.decision.to_dict()}

    @property
    def question(self) -> dict[str, Any]:
        return {"question": f"{self.decision and self.decision.message} Should the agent go on?", **self.metadata}

    @contextmanager
    def model_call(self) -> Iterator[None]:
        """If the call for a final answer fails, the code that follows the block runs. Any other call's error passes."""
        try:
            yield
        except Exception as error:
            if not self.ending:
                raise
            report_failed_answer(error)


def report_failed_answer(error: Exception) -> None:
    # Not its text, which may quote the request.
    warn(f"The call for a final answer raised {type(error).__name__}, so the run ends with the closing message.")


def stop_in(*metadata: object) -> Decision | None:
    """The first stop that `Decision.to_dict` put in a framework's metadata, which may have been stored since."""
    stored = (each.get(METADATA_KEY) for each in metadata if isinstance(each, Mapping))
    if not (fields := next((each for each in stored if isinstance(each, Mapping) and each.get("should_stop")), None)):
        return None
    typed = {
        "action": Action(fields["action"]),
        "state": State(fields["state"]),
        "reason": reason_named(fields["reason"]),
        "excerpt": fields.get("excerpt") and _made_from(Excerpt, fields["excerpt"]),
        "totals": _made_from(Totals, fields["totals"]),
        "trend": _made_from(Trend, fields["trend"]),
        "blind_spots": tuple(fields["blind_spots"]),
    }
    return _made_from(Decision, {**fields, **typed})


def _made_from(kind: type[_T], fields: Mapping[str, Any]) -> _T:
    """Another version of this package may have written them."""
    return kind(**{name: value for name, value in fields.items() if name in kind.__annotations__})
