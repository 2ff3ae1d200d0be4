"""How the routes read a request's body, and refuse a request."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

import anyio
from google.rpc import code_pb2  # type: ignore[import-untyped]
from google.rpc.status_pb2 import Status  # type: ignore[import-untyped]
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response

PROTOBUF, JSON = "application/x-protobuf", "application/json"
CHALLENGE = {"WWW-Authenticate": "Bearer"}

_RPC_CODES = {
    401: code_pb2.UNAUTHENTICATED,
    403: code_pb2.PERMISSION_DENIED,
    404: code_pb2.NOT_FOUND,
    408: code_pb2.DEADLINE_EXCEEDED,
    413: code_pb2.RESOURCE_EXHAUSTED,
    503: code_pb2.UNAVAILABLE,
}
_HEADERS = {401: CHALLENGE, 408: {"Connection": "close"}, 503: {"Retry-After": "1"}}
_WAITING_BODIES = 8
# A sender that vanishes in mid-upload would hold its share of that room until its connection closes.
_SILENCE_SECONDS = 8.0
_BODY_SECONDS = 60.0


class BodyReader:
    """Bounds each body, and all that are held at once. `too_large` is the message for a body over `max_bytes`."""

    def __init__(self, max_bytes: int, too_large: str) -> None:
        self.max_bytes, self.too_large = max_bytes, too_large
        self._held_bytes = 0

    @asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[bytes]:
        chunks: list[bytes] = []
        try:
            await self._fill(chunks, request)
            chunks[:] = [b"".join(chunks)]
            yield chunks[0]
        finally:
            self._held_bytes -= sum(map(len, chunks))

    async def read_json(self, request: Request) -> bytes:
        # A form on another site cannot send this type, so it is a second guard beside the check of the origin.
        if media_type_of(request) != JSON:
            raise HTTPException(415, f"Send JSON, with 'Content-Type: {JSON}'.")
        async with self.read(request) as body:
            return body

    async def _fill(self, chunks: list[bytes], request: Request) -> None:
        size, deadline = 0, anyio.current_time() + _BODY_SECONDS
        try:
            with anyio.move_on_after(min(_SILENCE_SECONDS, _BODY_SECONDS)) as waiting:
                async for chunk in request.stream():
                    if (size := size + len(chunk)) > self.max_bytes:
                        raise HTTPException(413, self.too_large)
                    if self._held_bytes + len(chunk) > _WAITING_BODIES * self.max_bytes:
                        raise HTTPException(503, "Too many requests are waiting. Send this one again.")
                    chunks.append(chunk)
                    self._held_bytes += len(chunk)
                    waiting.deadline = min(deadline, anyio.current_time() + _SILENCE_SECONDS)
        except ClientDisconnect:
            raise HTTPException(400, "The body is cut short.") from None
        if waiting.cancelled_caught:
            limits = f"within {_BODY_SECONDS:g} seconds, with no pause over {_SILENCE_SECONDS:g}"
            raise HTTPException(408, f"The body must come {limits}. Send it again, or send smaller batches.")


def media_type_of(request: HTTPConnection) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


def refusal(request: HTTPConnection, status: int, message: str, headers: Mapping[str, str] | None = None) -> Response:
    """Under /v1/ it is a `google.rpc.Status`, as OTLP wants."""
    message, headers = message.encode(errors="replace").decode(), headers or _HEADERS.get(status)
    if not request.scope["path"].startswith("/v1/"):
        return PlainTextResponse(f"{message}\n", status, headers)
    code = _RPC_CODES.get(status, code_pb2.INVALID_ARGUMENT)
    if media_type_of(request) == PROTOBUF:
        return Response(Status(code=code, message=message).SerializeToString(), status, headers, PROTOBUF)
    return JSONResponse({"code": code, "message": message}, status, headers)
