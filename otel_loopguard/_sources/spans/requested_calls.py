"""Tool calls as the model's messages show them: asked for in one reply, and answered in the next request."""

from collections.abc import Sequence
from dataclasses import replace

from msgspec import Struct

from ..._core.loops.open_step import MAX_CALLS_IN_A_STEP
from ..._core.loops.reference import LoopRef
from ..._core.steps import ToolCall
from ..messages.parsing import Message, RequestedCall
from ..messages.request_tail import results_of
from .calls import ModelCall
from .duplicates import has_content, merged
from .open_spans import OpenTrace

# A worker may run all its jobs in one trace, and a loop with a `loopguard.id` has no end that would free its reply.
_MAX_REPLIES = 2000


class LastReply(Struct):
    """A loop's last model call, and what tool spans have said since."""

    requested: Sequence[RequestedCall]
    wants_tools: bool
    ended_ns: int
    tool_before_ns: int
    """When the trace's last tool span had ended, by then."""
    has_tool_spans: bool = False
    incomplete: list[ToolCall] = []
    """Calls whose spans lacked their arguments or result."""

    def add_tool_span(self, call: ToolCall, *, is_first_report: bool) -> None:
        self.has_tool_spans = True
        if not is_first_report:
            self._take_incomplete(call.name)
        if not has_content(call) and len(self.incomplete) < len(self.requested):
            self.incomplete.append(call)

    def answered_calls(self, request: Sequence[Message], request_ns: int) -> list[ToolCall]:
        return [
            ToolCall(each.name, each.arguments, result, False, self.ended_ns, request_ns)
            for each, result in zip(self.requested, results_of(self.requested, request), strict=True)
        ]

    def completed(self, answered: Sequence[ToolCall]) -> list[ToolCall]:
        """The incomplete calls, with what the messages add to them."""
        return [
            replace(merged(call, known), started_ns=known.started_ns, ended_ns=known.ended_ns)
            for call in answered
            if (known := self._take_incomplete(call.name))
        ]

    def _take_incomplete(self, name: str) -> ToolCall | None:
        index = next((index for index, call in enumerate(self.incomplete) if name.endswith(call.name)), None)
        return None if index is None else self.incomplete.pop(index)


def keep_reply(trace: OpenTrace, loop: LoopRef, model: ModelCall, ended_ns: int) -> None:
    replies, requested = trace.replies, model.requested[:MAX_CALLS_IN_A_STEP]
    replies[loop.address] = LastReply(requested, model.wants_tools, ended_ns, trace.last_tool_ns)
    if len(replies) > _MAX_REPLIES:
        for address, _ in sorted(replies.copy().items(), key=lambda item: item[1].ended_ns)[: _MAX_REPLIES // 2]:
            replies.pop(address, None)


def quoted_calls(request: Sequence[Message], request_ns: int) -> list[ToolCall]:
    """The calls of the reply that a request quotes. For a loop whose last model call was in another trace."""
    requested = request[0].calls[:MAX_CALLS_IN_A_STEP] if request else []
    return LastReply(requested, True, request_ns, 0).answered_calls(request, request_ns)
