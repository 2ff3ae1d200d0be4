"""`wrap`, which puts the guard between an OpenAI or Anthropic client and its own HTTP client."""

import functools
import json
import re
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

from ..._core.decision import LoopStopped
from ..._guard.guard import Guard
from ..._guard.judge.asker import is_judge_at_work
from ..._guard.policy_file import PolicySource
from ..._guard.reporter import Caller
from ..._processor import default_processor
from ..._sources.spans.first_hand import current_call
from .._host import guard_for, off_the_event_loop
from .._verdict import METADATA_KEY
from .._words import OnStop, check_on_stop
from .exchange import Exchange, passing_on, say_unreadable
from .formats import CHAT, MESSAGES, RESPONSES, Api, Json
from .requests import BINDING_BETA, dropping_stale_thinking
from .streams import ReplyStream, encoded

_Client = TypeVar("_Client")

_APIS: dict[str, Api] = {"chat/completions": CHAT, "responses": RESPONSES, "messages": MESSAGES, "Predict": MESSAGES}
_MODEL_CALL = re.compile(r"(?!.*/(?:threads/|count-)).*(chat/completions|responses|messages|Predict|invoke[\w-]*)/?")
_STALE_THINKING = re.compile("thinking|signature|bound|prefix", re.IGNORECASE)
_ABOUT_THE_BODY = ("content-length", "content-encoding", "transfer-encoding")


def wrap(
    client: _Client, *, policy: PolicySource = None, on_stop: OnStop = None, guard: Guard | None = None
) -> _Client:
    """A copy of an OpenAI or Anthropic client, plain or async, that advises a stuck loop and then ends it.

    A stopped loop gets a normal reply with no tool call, which `stop_decision` tells from an answer.

    Args:
        policy: A `Policy` or the path of one. With neither this nor `guard`, the processor's applies, if there is one.
        on_stop: "answer" for one last call to the model, "raise" for `LoopStopped`, or a function from the decision
            to the reply's text.
    """
    check_on_stop(on_stop, can_pause=False)
    sender = getattr(client, "_client", None)  # the clients have no public name for it
    sender = getattr(sender, "_unguarded", sender)
    kind = next((each for each in type(sender).__mro__ if each.__module__ in ("httpx", "httpx2")), None)
    if kind is None or not hasattr(client, "with_options"):
        raise TypeError(f"wrap() takes a client of the package openai or anthropic, not a {type(client).__name__}")
    http, guard = sys.modules[kind.__module__], guard_for(policy, guard)
    stopped = _stopped_in_anthropic() if hasattr(client, "messages") else LoopStopped

    def begin(request: Any, stream: bool) -> _Call:
        return _Call(guard or default_processor(), on_stop, http, stopped, request, stream)

    guarded = _mixed(_AsyncSender if kind is http.AsyncClient else _Sender, kind)(sender, begin)
    return client.with_options(http_client=guarded)  # type: ignore[no-any-return]


@functools.cache
def _stopped_in_anthropic() -> type[LoopStopped]:
    """Its client takes any other exception for a failed connection, and tries again."""
    members = {"__reduce__": lambda error: (LoopStopped, (error.decision,)), "__module__": "otel_loopguard"}
    return type("LoopStopped", (LoopStopped, sys.modules["anthropic"].AnthropicError), members)


@functools.cache
def _mixed(ours: type, *theirs: type) -> Any:
    """The clients check types, and may use either httpx or httpx2, on neither of which this package depends."""
    return type(ours.__name__, (ours, *theirs), {})


class _Call:
    """One HTTP request, without its I/O: `prepare` it, and then send `request` and `take` until it has a `response`."""

    def __init__(
        self, guard: Guard, on_stop: OnStop, http: Any, stopped: type[LoopStopped], request: Any, is_stream: bool
    ) -> None:
        self.guard, self._on_stop, self._http, self._stopped = guard, on_stop, http, stopped
        self.request, self.is_stream = request, is_stream
        self.response: Any = None
        self.exchange: Exchange | None = None
        """None if the request is none of the guard's business."""
        self._adds_usage, self._may_try_again = False, True

    def prepare(self) -> None:
        path = _MODEL_CALL.fullmatch(self.request.url.path)
        is_hooked = (hooked := current_call.get()) is not None and hooked.ended_ns is None
        if self.request.method != "POST" or path is None or is_hooked or is_judge_at_work.get():
            return
        if path[1] not in _APIS or self.request.headers.get("authorization", "").startswith("AWS4"):
            say_unreadable(self.guard, "Bedrock's requests are not supported")
            return
        with passing_on(self.guard):
            asked = json.loads(self.request.read())
            exchange = Exchange(self.guard, Caller(self.guard._core), _APIS[path[1]], asked, self._on_stop)
            body, is_stream = exchange.request, bool(asked.get("stream"))
            if exchange.api is CHAT and is_stream and exchange.loop.limits_usage and "stream_options" not in body:
                body, self._adds_usage = {**body, "stream_options": {"include_usage": True}}, True
            if body is not asked:
                self._set_body(body)
            self.exchange, self.is_stream = exchange, is_stream
        if self.exchange and self.exchange.closing:
            self.response = self._closing_response(self.exchange)

    def take(self, response: Any) -> None:
        """It has been read, unless it is the stream of a reply."""
        exchange = self.exchange
        if exchange is None:
            self.response = response
        elif response.is_success and self.is_stream:
            kind = _mixed(_Body, self._http.SyncByteStream, self._http.AsyncByteStream)
            self.response = self._like(response, kind(self, response, ReplyStream(exchange, self._adds_usage)))
        elif response.is_success:
            self.response = self._whole_response(exchange, response)
        elif self._may_try_again and self._undo_cause_of_refusal(exchange, response):
            self._may_try_again = False
        elif exchange.stop:  # the call for a final answer has failed
            exchange.close()
            self.response = self._closing_response(exchange)
        else:
            exchange.end_call()
            self.response = response

    @contextmanager
    def sending(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if self.exchange:
                with passing_on(self.guard):
                    self.exchange.take_failure(error)
            raise

    def raise_if_asked(self) -> None:
        if self.exchange and self.exchange.stop and self._on_stop == "raise":
            raise self._stopped(self.exchange.stop)

    def _undo_cause_of_refusal(self, exchange: Exchange, refusal: Any) -> bool:
        """Change the request, if an edit of ours may be why it was refused."""
        with passing_on(self.guard):
            if refusal.status_code in (400, 422) and self._adds_usage:
                self._adds_usage = False
                self._set_body(exchange.request)
                return True
            is_stale = refusal.status_code == 400 and _STALE_THINKING.search(refusal.text)
            if is_stale and exchange.api is MESSAGES and (body := dropping_stale_thinking(exchange.request)):
                self._set_body(body)
                betas = self.request.headers.get_list("anthropic-beta")
                self.request.headers["anthropic-beta"] = ",".join([*betas, BINDING_BETA])
                return True
        return False

    def _closing_response(self, exchange: Exchange) -> Any:
        self.raise_if_asked()
        reply = exchange.closing_reply()
        content = encoded(exchange, exchange.api.events(reply)) if self.is_stream else json.dumps(reply).encode()
        headers = {"content-type": "text/event-stream" if self.is_stream else "application/json"}
        return self._like(self._http.Response(200, headers=headers), self._http.ByteStream(content))

    def _whole_response(self, exchange: Exchange, response: Any) -> Any:
        with passing_on(self.guard):
            reply = response.json()
            if exchange.take_reply(reply) or exchange.stop:
                response = self._like(response, self._http.ByteStream(json.dumps(exchange.marked(reply)).encode()))
        self.raise_if_asked()
        return response

    def _set_body(self, body: Json) -> None:
        old = self.request
        others = {"headers": _headers_for_a_new_body(old), "extensions": old.extensions}
        self.request = self._http.Request(old.method, old.url, content=json.dumps(body), **others)

    def _like(self, old: Any, stream: object) -> Any:
        others = {"headers": _headers_for_a_new_body(old), "extensions": old.extensions, "request": self.request}
        response = self._http.Response(old.status_code, stream=stream, **others)
        response.extensions[METADATA_KEY], response.elapsed = self.exchange, timedelta()
        return response


def _headers_for_a_new_body(message: Any) -> list[tuple[str, str]]:
    return [(name, value) for name, value in message.headers.multi_items() if name not in _ABOUT_THE_BODY]


class _Delegate:
    """Stands in for the user's HTTP client, whose transport, proxy, time-outs and hooks all stay in use."""

    def __init__(self, unguarded: Any, begin: Any) -> None:
        self._unguarded, self._begin = unguarded, begin
        for name in ("build_request", "close", "aclose"):
            if hasattr(unguarded, name):
                setattr(self, name, getattr(unguarded, name))

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_unguarded"), name)


class _Sender(_Delegate):
    def send(self, request: Any, *, stream: bool = False, **options: Any) -> Any:
        call: _Call = self._begin(request, stream)
        with call.sending():
            call.prepare()
            while call.response is None:
                response = self._unguarded.send(call.request, stream=call.is_stream, **options)
                if not response.is_success:
                    response.read()
                call.take(response)
        if not stream:
            call.response.read()
        return call.response


class _AsyncSender(_Delegate):
    async def send(self, request: Any, *, stream: bool = False, **options: Any) -> Any:
        call: _Call = self._begin(request, stream)
        with call.sending():
            await off_the_event_loop(call.prepare, guard=call.guard)
            while call.response is None:
                response = await self._unguarded.send(call.request, stream=call.is_stream, **options)
                if not response.is_success:
                    await response.aread()
                await off_the_event_loop(call.take, response, guard=call.guard)
        if not stream:
            await call.response.aread()
        return call.response


class _Body:
    """A streamed reply, for a plain client or an async one."""

    def __init__(self, call: _Call, response: Any, reader: ReplyStream) -> None:
        self._call, self._response, self._reader = call, response, reader

    def __iter__(self) -> Iterator[bytes]:
        for chunk in self._response.iter_bytes():
            yield b"".join(self._reader.add_bytes(chunk))
            if self._reader.is_whole:
                yield self._rest()
        yield self._rest()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for chunk in self._response.aiter_bytes():
            yield b"".join(self._reader.add_bytes(chunk))
            if self._reader.is_whole:
                yield await off_the_event_loop(self._rest, guard=self._call.guard)
        yield await off_the_event_loop(self._rest, guard=self._call.guard)

    def close(self) -> None:
        self._reader.finish(is_read=False)
        self._response.close()

    async def aclose(self) -> None:
        try:
            await self._response.aclose()
        finally:
            await off_the_event_loop(self._reader.finish, is_read=False, guard=self._call.guard)

    def _rest(self) -> bytes:
        rest = b"".join(self._reader.finish())
        self._call.raise_if_asked()
        return rest
