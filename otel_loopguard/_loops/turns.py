"""Tells a user's new turn from whatever else can follow a reply."""

from __future__ import annotations

from .._engine.decision import ADVICE_PREFIX
from .facts import ModelReply

_ECHO_LENGTH = 60


class TurnWatcher:
    def __init__(self) -> None:
        self._last_request: tuple[int, str] | None = None

    def starts_a_turn(self, call: ModelReply, reply: ModelReply) -> bool:
        """Whether a user has answered `reply`, as opposed to our advice, an echo of the reply, or nothing."""
        said, request = (reply.thought or "").strip()[:_ECHO_LENGTH], call.request
        if not said:
            return False
        if request is None:
            # A conversation only grows, so a shorter request is about something else.
            return bool(call.usage and reply.usage and call.usage.input_tokens < reply.usage.input_tokens)
        if not (text := request.user_text):
            return False
        before, self._last_request = self._last_request, (request.messages, text)
        is_echo = text.strip().endswith(said) if len(said) < _ECHO_LENGTH else said in text
        return before != self._last_request and not is_echo and ADVICE_PREFIX not in text
