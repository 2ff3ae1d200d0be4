"""Tells a user's new turn from whatever else can follow a reply."""

from __future__ import annotations

import re
from collections import deque

from .._engine.decision import ADVICE_PREFIX
from .._engine.text import excerpt, stable_key
from .facts import ModelReply

_ECHO_LENGTH = 60
_REMEMBERED_MESSAGES = 3
_SHORTEST_NUDGE = 20
# Without the look-behind, a long number would be read again from each of its digits.
_COUNT = re.compile(r"(?<!\d)\d+ ?(?:/|of) ?\d+")


class TurnWatcher:
    def __init__(self, long_wait_seconds: float) -> None:
        self._long_wait_ns = long_wait_seconds * 1e9
        self._last_request: tuple[int, int] | None = None
        self._recent: deque[int] = deque(maxlen=_REMEMBERED_MESSAGES)

    def starts_a_turn(self, call: ModelReply, reply: ModelReply, *, may_be_unrelated: bool) -> bool:
        """Whether a user has answered `reply`, as opposed to our advice, an echo, a harness's nudge, or nothing.

        `may_be_unrelated` is for a loop of plain model calls. In an agent's, a shorter request is a compaction.
        """
        said, request = (reply.thought or "").strip()[:_ECHO_LENGTH], call.request
        if not said:
            return False
        if request is None:
            # A conversation only grows, so a shorter request is about something else.
            is_shorter = call.usage and reply.usage and call.usage.input_tokens < reply.usage.input_tokens
            return may_be_unrelated and bool(is_shorter)
        if not (text := request.user_text):
            return False
        before, self._last_request = self._last_request, (request.messages, stable_key(excerpt(text)))
        is_echo = text.strip().endswith(said) if len(said) < _ECHO_LENGTH else said in text
        if before == self._last_request or is_echo or ADVICE_PREFIX in text:
            return False
        return not self._is_a_nudge(text, waited_ns=call.started_ns - reply.ended_ns)

    def _is_a_nudge(self, text: str, *, waited_ns: int) -> bool:
        """The same sentence again, at once. A person takes time, and what a person repeats is a word such as "yes"."""
        key = stable_key(_COUNT.sub("", excerpt(text)))
        is_repeat = key in self._recent
        self._recent.append(key)
        return is_repeat and waited_ns < self._long_wait_ns and len(text.encode(errors="replace")) >= _SHORTEST_NUDGE
