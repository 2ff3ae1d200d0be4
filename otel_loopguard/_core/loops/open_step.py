"""What a loop's state keeps of the step that may still gain calls."""

from msgspec import Struct
from msgspec.structs import replace

from ..fingerprints import CallPrint
from .blind_spots import BlindSpot
from .facts import ModelReply

MAX_CALLS_IN_A_STEP = 64


class MadeCall(Struct, array_like=True, gc=False):
    name: str
    call_key: int | None
    is_error: bool
    has_content: bool


class OpenStep(Struct, array_like=True):
    started_ns: int = 0
    ended_ns: int = 0
    waited_seconds: float = 0.0
    model: ModelReply | None = None
    expected_calls: int = 0
    is_open: bool = False
    calls: list[MadeCall] = []
    answered_calls: int = 0
    """Those that its model call may have asked for."""
    lacks_content: BlindSpot | None = None

    @property
    def awaits_tools(self) -> bool:
        model = self.model
        return not self.answered_calls and model is not None and bool(model.requested_calls or model.wants_tools)

    def expect_unrequested(self, count: int) -> None:
        """Calls that no reply waits for join the step, whatever it has had."""
        if self.is_open and self.model is not None and len(self.calls) + count <= MAX_CALLS_IN_A_STEP:
            self.answered_calls -= count
            self.expected_calls += count

    def has_room_for(self, call: CallPrint) -> bool:
        if not self.is_open or len(self.calls) >= MAX_CALLS_IN_A_STEP:
            return False
        requested = self.model.requested_calls if self.model else 0
        if self.answered_calls < (requested or 1) or call.started_ns < self.ended_ns:
            return True
        # With no model span to part them, calls that follow one another are steps of their own.
        is_repeat = call.has_content and any(call.call_key == each.call_key for each in self.calls)
        return self.model is not None and not is_repeat


def call_to_keep(call: CallPrint) -> CallPrint:
    return call if call.text is None and call.fault is None else replace(call, text=None, fault=None)


def reply_to_keep(model: ModelReply, *, with_request: bool = False) -> ModelReply:
    """Without any text."""
    thought, request = model.thought, model.request if with_request else None
    if thought is not None and thought.text is not None:
        thought = replace(thought, text=None)
    if request is not None:
        message = request.message and replace(request.message, text=None)
        request = replace(request, message=message, unreported_calls=tuple(map(call_to_keep, request.unreported_calls)))
    return replace(model, thought=thought, request=request)
