"""`wrap`, which puts the guard between an OpenAI or Anthropic client and its own HTTP client."""

from __future__ import annotations

import functools
import inspect
import json
import re
import sys
from collections.abc import AsyncIterator, Iterator
from datetime import timedelta
from types import ModuleType
from typing import Any, TypeVar

from ..._core.decision import LoopStopped
from ..._guard.guard import Guard
from ..._guard.judge.asker import is_judge_at_work
from ..._guard.policy_file import PolicySource
from ..._guard.reporter import Caller
from ..._processor import default_processor
from ..._sources.spans.first_hand import current_call
from .._host import guard_for
from .._verdict import METADATA_KEY
from .exchange import Exchange, OnStop, off_the_event_loop, passing_on, say_unreadable
from .formats import CHAT, MESSAGES, RESPONSES, Api, Json
from .requests import BINDING_BETA, dropping_stale_thinking
from .streams import ReplyStream, encoded

_Client = TypeVar("_Client")

_APIS: dict[str, Api] = {"chat/completions": CHAT, "responses": RESPONSES, "messages": MESSAGES, "Predict": MESSAGES}
_MODEL_CALL = re.compile(r"(?!.*/threads/).*(chat/completions|responses|messages|Predict|invoke[\w-]*)/?")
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
    if inspect.iscoroutinefunction(on_stop) or not (callable(on_stop) or on_stop in (None, "answer", "raise")):
        raise ValueError(f'on_stop is "answer", "raise" or a plain function from a Decision to text, not {on_stop!r}')
    sender = getattr(client, "_client", None)  # the clients have no public name for it
    sender = getattr(sender, "_unguarded", sender)
    kind = next((each for each in type(sender).__mro__ if each.__module__ in ("httpx", "httpx2")), None)
    if kind is None or not hasattr(client, "with_options"):
        raise TypeError(f"wrap() takes a client of the package openai or anthropic, not a {type(client).__name__}")
    http, guard = sys.modules[kind.__module__], guard_for(policy, guard)
    stopped = _stopped_in_anthropic() if hasattr(client, "messages") else LoopStopped

    def begin(request: Any) -> _Call:
        return _Call(guard or default_processor(), on_stop, http, request, stopped)

    guarded = _mixed(_AsyncSender if kind is http.AsyncClient else _Sender, kind)(sender, begin)
    return client.with_options(http_client=guarded)  # type: ignore[no-any-return]


@functools.cache
def _stopped_in_anthropic() -> type[LoopStopped]:
    """Its client takes any other exception for a failed connection, and tries again."""
    members = {"__reduce__": lambda error: (LoopStopped, (error.decision,)), "__module__": "otel_loopguard"}
    return type("LoopStopped", (LoopStopped, sys.modules["anthropic"].AnthropicError), members)


@functools.cache
def _mixed(ours: type, theirs: type) -> Any:
    """The clients check types, and may use either httpx or httpx2, on neither of which this package depends."""
    return type(ours.__name__, (ours, theirs), {})


class _Call:
    """One HTTP request. It has no `exchange` if it is none of the guard's business."""

    def __init__(
        self, guard: Guard, on_stop: OnStop, http: ModuleType, request: Any, stopped: type[LoopStopped]
    ) -> None:
        self.guard, self.request, self._on_stop, self._http, self._stopped = guard, request, on_stop, http, stopped
        self.exchange: Exchange | None = None
        self._adds_usage = self.is_stream = False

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
            body, self.is_stream = exchange.request, bool(asked.get("stream"))
            self._adds_usage = exchange.api is CHAT and self.is_stream and exchange.loop.limits_usage
            self._adds_usage &= "stream_options" not in body
            if self._adds_usage:
                body = {**body, "stream_options": {"include_usage": True}}
            if body is not asked:
                self.request = self._with_body(body)
            self.exchange = exchange

    def second_try(self, exchange: Exchange, refusal: Any) -> Any:
        """Another request, if an edit of ours may be why this one was refused."""
        with passing_on(self.guard):
            if refusal.status_code in (400, 422) and self._adds_usage:
                self._adds_usage = False
                return self._with_body(exchange.request)
            is_stale = refusal.status_code == 400 and _STALE_THINKING.search(refusal.text)
            if is_stale and exchange.api is MESSAGES and (body := dropping_stale_thinking(exchange.request)):
                request = self._with_body(body)
                request.headers["anthropic-beta"] = ",".join(
                    [*request.headers.get_list("anthropic-beta"), BINDING_BETA]
                )
                return request
        return None

    def closing_response(self, exchange: Exchange) -> Any:
        self.raise_if_asked(exchange)
        reply = exchange.closing_reply()
        content = encoded(exchange, exchange.api.events(reply)) if self.is_stream else json.dumps(reply).encode()
        headers = {"content-type": "text/event-stream" if self.is_stream else "application/json"}
        return self._response(exchange, 200, headers, self._http.ByteStream(content))

    def whole_response(self, exchange: Exchange, response: Any) -> Any:
        """For one that has been read."""
        with passing_on(self.guard):
            reply = response.json()
            if exchange.take_reply(reply) or exchange.stop:
                response = self._like(
                    exchange, response, self._http.ByteStream(json.dumps(exchange.marked(reply)).encode())
                )
        self.raise_if_asked(exchange)
        return response

    def streamed_response(self, exchange: Exchange, response: Any, ours: type, theirs: str) -> Any:
        reader = ReplyStream(exchange, hides_usage=self._adds_usage)
        return self._like(exchange, response, _mixed(ours, getattr(self._http, theirs))(self, response, reader))

    def raise_if_asked(self, exchange: Exchange | None) -> None:
        if exchange and exchange.stop and self._on_stop == "raise":
            raise self._stopped(exchange.stop)

    def _with_body(self, body: Json) -> Any:
        old = self.request
        headers = [each for each in old.headers.multi_items() if each[0] not in _ABOUT_THE_BODY]
        return self._http.Request(
            old.method, old.url, headers=headers, content=json.dumps(body), extensions=old.extensions
        )

    def _like(self, exchange: Exchange, response: Any, stream: object) -> Any:
        headers = [each for each in response.headers.multi_items() if each[0] not in _ABOUT_THE_BODY]
        return self._response(exchange, response.status_code, headers, stream, response.extensions)

    def _response(
        self, exchange: Exchange, status: int, headers: object, stream: object, extensions: Json | None = None
    ) -> Any:
        response = self._http.Response(
            status, headers=headers, stream=stream, request=self.request, extensions=extensions
        )
        response.extensions[METADATA_KEY], response.elapsed = exchange, timedelta()
        return response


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
        call: _Call = self._begin(request)
        call.prepare()
        if (exchange := call.exchange) is None:
            return self._unguarded.send(request, stream=stream, **options)
        try:
            response = call.closing_response(exchange) if exchange.closing else self._ask(call, exchange, options)
        except BaseException:
            exchange.fail()
            raise
        if not stream:
            response.read()
        return response

    def _ask(self, call: _Call, exchange: Exchange, options: Json) -> Any:
        send = functools.partial(self._unguarded.send, stream=call.is_stream, **options)
        response = send(call.request)
        if response.is_client_error and response.read() and (again := call.second_try(exchange, response)):
            response = send(again)
        if response.is_success and call.is_stream:
            return call.streamed_response(exchange, response, _Body, "SyncByteStream")
        if response.is_success:
            return call.whole_response(exchange, response)
        exchange.fail()
        if exchange.stop is None:
            return response
        response.close()
        exchange.close()
        return call.closing_response(exchange)


class _AsyncSender(_Delegate):
    async def send(self, request: Any, *, stream: bool = False, **options: Any) -> Any:
        call: _Call = self._begin(request)
        await off_the_event_loop(call.guard, call.prepare)
        if (exchange := call.exchange) is None:
            return await self._unguarded.send(request, stream=stream, **options)
        try:
            response = call.closing_response(exchange) if exchange.closing else await self._ask(call, exchange, options)
        except BaseException:
            exchange.fail()
            raise
        if not stream:
            await response.aread()
        return response

    async def _ask(self, call: _Call, exchange: Exchange, options: Json) -> Any:
        send = functools.partial(self._unguarded.send, stream=call.is_stream, **options)
        response = await send(call.request)
        if response.is_client_error and await response.aread() and (again := call.second_try(exchange, response)):
            response = await send(again)
        if response.is_success and call.is_stream:
            return call.streamed_response(exchange, response, _AsyncBody, "AsyncByteStream")
        if response.is_success:
            return await off_the_event_loop(call.guard, lambda: call.whole_response(exchange, response))
        exchange.fail()
        if exchange.stop is None:
            return response
        await response.aclose()
        exchange.close()
        return call.closing_response(exchange)


class _StreamedBody:
    def __init__(self, call: _Call, response: Any, reader: ReplyStream) -> None:
        self._call, self._response, self._reader = call, response, reader

    def _rest(self) -> bytes:
        rest = b"".join(self._reader.finish())
        self._call.raise_if_asked(self._call.exchange)
        return rest


class _Body(_StreamedBody):
    def __iter__(self) -> Iterator[bytes]:
        for chunk in self._response.iter_bytes():
            yield b"".join(self._reader.add_bytes(chunk))
            if self._reader.is_whole:
                yield self._rest()
        yield self._rest()

    def close(self) -> None:
        self._reader.finish(is_read=False)
        self._response.close()


class _AsyncBody(_StreamedBody):
    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for chunk in self._response.aiter_bytes():
            yield b"".join(self._reader.add_bytes(chunk))
            if self._reader.is_whole:
                yield await off_the_event_loop(self._call.guard, self._rest)
        yield await off_the_event_loop(self._call.guard, self._rest)

    async def aclose(self) -> None:
        await self._response.aclose()
        await off_the_event_loop(self._call.guard, lambda: self._reader.finish(is_read=False))
