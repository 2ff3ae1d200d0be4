"""How the routes of `loopguard serve` read a body, and refuse a request."""

from __future__ import annotations

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from time import monotonic

from google.rpc import code_pb2  # type: ignore[import-untyped]
from google.rpc.status_pb2 import Status  # type: ignore[import-untyped]
from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.responses import Response

PROTOBUF, JSON = "application/x-protobuf", "application/json"

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 503: {"Retry-After": "1"}}
_RPC_CODES = {
    401: code_pb2.UNAUTHENTICATED,
    403: code_pb2.PERMISSION_DENIED,
    404: code_pb2.NOT_FOUND,
    408: code_pb2.DEADLINE_EXCEEDED,
    413: code_pb2.RESOURCE_EXHAUSTED,
    503: code_pb2.UNAVAILABLE,
}
_WAITING_BODIES = 8
# A sender that vanishes in mid-upload would hold its share of that room until its connection closes.
_SILENCE_SECONDS = 8.0
_BODY_SECONDS = 60.0


class RefusalError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class BodyReader:
    """Bounds each body, and all that are held at once."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._held_bytes = 0

    @asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[bytes]:
        chunks: list[bytes] = []
        try:
            await self._fill(chunks, request.stream())
            chunks[:] = [b"".join(chunks)]
            yield chunks[0]
        finally:
            self._held_bytes -= sum(map(len, chunks))

    def too_large(self) -> RefusalError:
        return RefusalError(
            413,
            f"The body, unpacked, is over the limit of {self.max_bytes / 2**20:g} MiB. "
            "Send smaller batches, or raise --max-body-mb.",
        )

    async def _fill(self, chunks: list[bytes], stream: AsyncIterator[bytes]) -> None:
        size, deadline = 0, monotonic() + _BODY_SECONDS
        try:
            while chunk := await asyncio.wait_for(anext(stream, b""), min(_SILENCE_SECONDS, deadline - monotonic())):
                if (size := size + len(chunk)) > self.max_bytes:
                    raise self.too_large()
                if self._held_bytes + len(chunk) > _WAITING_BODIES * self.max_bytes:
                    raise RefusalError(503, "Too many spans are waiting to be judged. Send these again.")
                chunks.append(chunk)
                self._held_bytes += len(chunk)
        except ClientDisconnect:
            raise RefusalError(400, "The body is cut short.") from None
        except asyncio.TimeoutError:
            limits = f"within {_BODY_SECONDS:g} seconds, with no pause over {_SILENCE_SECONDS:g}"
            raise RefusalError(408, f"The body must come {limits}. Send it again, or send smaller batches.") from None


def media_type_of(request: HTTPConnection) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


def failure(media_type: str, refusal: RefusalError) -> Response:
    """A `google.rpc.Status`, as OTLP wants."""
    code = _RPC_CODES.get(refusal.status, code_pb2.INVALID_ARGUMENT)
    message, headers = str(refusal).encode(errors="replace").decode(), _HEADERS.get(refusal.status)
    if media_type == PROTOBUF:
        return Response(Status(code=code, message=message).SerializeToString(), refusal.status, headers, PROTOBUF)
    return Response(json.dumps({"code": code, "message": message}), refusal.status, headers, JSON)
