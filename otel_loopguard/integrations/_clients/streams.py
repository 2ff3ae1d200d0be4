"""Reads a streamed reply while it is passed on. Only a call that may have to be refused waits for the end."""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any

from .exchange import Exchange, passing_on
from .formats import CHAT, Json, finish_reason

DONE = b"data: [DONE]\n\n"
_END_OF_EVENT = re.compile(rb"(?<=\n\n)|(?<=\r\n\r\n)")
_LAST_EVENTS = ("message_stop", "response.completed", "response.incomplete")


class ReplyStream:
    """Give it each piece of the stream, and pass on what it returns. Then call `finish`, and pass that on too.

    Args:
        hides_usage: The client has not asked for the chunk that has only the usage.
    """

    def __init__(self, exchange: Exchange, hides_usage: bool = False) -> None:
        self._exchange, self._hides_usage = exchange, hides_usage
        self._reply = {**exchange.api.empty_reply(exchange.request.get("model", "")), "usage": None}
        self._held: list[Any] = []
        self._deltas: list[str] = []
        self._has_choices = exchange.request.get("n") not in (None, 1)
        # The pieces of several choices come in any order, so no part of such a stream could be sent apart.
        holds_all = self._has_choices and exchange.request.get("tools") and exchange.may_refuse("")
        self._first_held_part = 0 if holds_all else None
        self._unread = b""
        self._is_bytes = self._is_finished = self._has_a_call = False
        self.is_whole = False
        """The last event has come, and waits for `finish`, so that the next request finds the reply counted."""

    def add_bytes(self, chunk: bytes) -> list[Any]:
        if self._is_finished:
            return [chunk]
        *events, self._unread = _END_OF_EVENT.split(self._unread + chunk)
        self._is_bytes = True
        return [passed for event in events for passed in self.add(event, _data_of)]

    def add(self, piece: Any, read: Callable[[Any], Json | None]) -> list[Any]:
        exchange = self._exchange
        with passing_on(exchange.guard):
            event = read(piece) or {}
            self.is_whole |= event.get("type") in (*_LAST_EVENTS, "[DONE]")
            begun = exchange.api.gather(self._reply, event)
            if isinstance(delta := event.get("delta"), str):
                self._deltas.append(delta)
            if begun and not (self._has_a_call or self._has_choices):  # what has been passed on cannot be taken back
                self._has_a_call = True
                exchange.look_for_a_stop()
            if begun and self._first_held_part is None and exchange.may_refuse(begun[0]):
                self._first_held_part = begun[1]
            if self._hides_usage and event.get("usage") and not event.get("choices"):
                return []
            if exchange.stop and event.keys() & {"choices", "message", "response"}:
                piece = _marked(event, exchange)
                piece = _event_bytes(piece) if self._is_bytes else piece
        if self._first_held_part is None and not self.is_whole:
            return [piece]
        self._held.append(piece)
        return []

    def finish(self, *, is_read: bool = True, model: str | None = None) -> list[Any]:
        """`is_read` is false when the client has gone, so that it never gets the calls that were held."""
        if self._is_finished:
            return []
        self._is_finished, exchange = True, self._exchange
        with passing_on(exchange.guard):
            parts_sent = None if self._has_choices else self._first_held_part
            if self._first_held_part is None:
                parts_sent = len(self._reply.get("content") or self._reply.get("output") or ())
            has_ended = self.is_whole or finish_reason(self._reply)
            if not (has_ended if self._first_held_part is None else is_read):
                exchange.take_broken_reply(self._reply, model, "".join(self._deltas))
            elif exchange.take_reply(self._reply, model, is_streamed=parts_sent is not None):
                events = [_marked(each, exchange) for each in exchange.api.events(self._reply, parts_sent)]
                return [encoded(exchange, events)] if self._is_bytes else events
        return [*self._held, self._unread] if self._unread else self._held


def encoded(exchange: Exchange, events: Iterable[Json]) -> bytes:
    """A stream, to its end."""
    return b"".join(map(_event_bytes, events)) + (DONE if exchange.api is CHAT else b"")


def _event_bytes(event: Json) -> bytes:
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n".encode()


def _data_of(event: bytes) -> Json | None:
    data = b"\n".join(line[5:] for line in event.splitlines() if line.startswith(b"data:")).strip()
    return {"type": "[DONE]"} if data == b"[DONE]" else json.loads(data or b"{}")


def _marked(event: Json, exchange: Exchange) -> Json:
    """The clients' helpers build the final reply from the first event or the last, so the stop goes there."""
    key = next((key for key in ("message", "response") if isinstance(event.get(key), dict)), None)
    return {**event, key: exchange.marked(event[key])} if key else exchange.marked(event)
