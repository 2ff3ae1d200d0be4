"""What a hook is told to do, and the words and metadata that it leaves in a run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from .._core.decision import ADVICE_PREFIX, Action, Decision, Reason, State, Totals, Trend
from .._guard.call_checks import CallCheck
from ._host import contained

METADATA_KEY = "loopguard"
"""Where a framework's result holds the decision."""

NOTES_KEY = "loopguard_notes"
"""Where a model's reply holds the notes on results that the framework had already stored, by the id of their call."""

NOT_RUN = ADVICE_PREFIX + "Not run: the loop was stopped."

_REASONS = {reason.value: reason for reason in Reason}


class Ending(Enum):
    """What a stopped run does in place of its next model call."""

    CLOSE = auto()
    """Give the verdict's `closing` as the answer."""
    ANSWER = auto()
    """Make one call with the verdict's `note`, in which no tool may be used. If it fails, close."""
    ASK = auto()
    """Pause with the verdict's `question`, and pass the reply to `Hook.after_reply`."""


@dataclass(frozen=True, slots=True)
class Verdict:
    """What to do about one model call. In observe mode it is empty."""

    note: str | None = None
    """A paragraph for the end of the last tool result, where it stays. Providers refuse a history that changes."""
    ending: Ending | None = None
    decision: Decision | None = None
    closing: str = ""

    @property
    def stop(self) -> Decision | None:
        return self.decision if self.ending else None

    @property
    def metadata(self) -> dict[str, Any]:
        """For `stop_in` to read back."""
        return {METADATA_KEY: self.decision and self.decision.to_dict()}

    @property
    def question(self) -> dict[str, Any]:
        message = self.decision.message if self.decision else ""
        return {"question": f"{message} Should the agent go on?", **self.metadata}


@dataclass(frozen=True, slots=True)
class Permit:
    """What to do about one tool call. Run the tool inside `with permit:`, so that one that raises does not count."""

    refusal: str | None = None
    """Give this as the result, and do not run the tool."""
    pause: Verdict | None = None
    """Have a person approve the call first."""
    check: CallCheck = CallCheck()  # noqa: RUF009

    def release(self) -> None:
        """The call did not run."""
        with contained():
            self.check.release()

    def fail(self, failure: object) -> None:
        """The call failed with this exception or text. It still counts if it may have had its effect."""
        with contained():
            self.check._fail(failure)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self.fail(error)


def closing_message(stop: Decision) -> str:
    """Stands in for the answer of a run that was stopped."""
    if stop.reason != Reason.QUOTA and not _is_budget(stop):
        return ADVICE_PREFIX + stop._stop_text()
    return f"{ADVICE_PREFIX}Stopped ({'budget' if _is_budget(stop) else stop.reason}). {words_for_user(stop)}"


def words_for_user(stop: Decision) -> str:
    """Why the run has ended. The operator's settings and sums are not the end user's business."""
    if stop.reason == Reason.QUOTA:
        return "The usage limit has been reached." + " Please try again later." * ("renews_at" in stop.evidence)
    return "This request needed more work than is allowed." if _is_budget(stop) else stop.message


def _is_budget(stop: Decision) -> bool:
    return str(stop.reason).startswith("max_")


def with_note(content: Any, note: str, *, block_type: str = "text") -> Any:
    """A message's text, or its list of blocks, with the note as the last paragraph."""
    if isinstance(content, list):
        return [*content, {"type": block_type, "text": f"\n\n{note}"}]
    return f"{content}\n\n{note}" if content else note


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


def _known(kind: Any, fields: Mapping[str, Any]) -> dict[str, Any]:
    """Another version of this package may have written them."""
    return {name: value for name, value in fields.items() if name in kind.__dataclass_fields__}
