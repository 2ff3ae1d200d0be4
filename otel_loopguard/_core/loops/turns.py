"""Tells a person's new turn from whatever else can follow a reply."""

from __future__ import annotations

from msgspec import Struct

from .facts import ModelReply

_REMEMBERED_MESSAGES = 3


class TurnWatcher(Struct, array_like=True):
    last_request: tuple[int, int] | None = None
    recent: tuple[int, ...] = ()

    def is_new_message(self, call: ModelReply, reply: ModelReply) -> bool:
        """Whether a user has answered `reply`, as opposed to our advice, an echo, or the same request again."""
        request = call.request
        if request is None or (message := request.message) is None:
            return False
        before, self.last_request = self.last_request, (request.messages, message.key)
        is_echo = reply.thought is not None and reply.thought.ending_key == message.ending_key
        return before != self.last_request and not is_echo and not message.is_advice

    def is_automatic(self, call: ModelReply, since_ns: int, long_wait_seconds: float) -> bool:
        """Whether a program sent the message: it is the same one again, at once. A person takes time."""
        if call.request is None or (message := call.request.message) is None:
            return False
        is_repeat = message.form_key in self.recent
        self.recent = (*self.recent[1 - _REMEMBERED_MESSAGES :], message.form_key)
        return is_repeat and message.may_be_automatic and call.started_ns - since_ns < long_wait_seconds * 1e9
