"""The routes of `loopguard serve`: OTLP/HTTP in, decisions out."""

from __future__ import annotations

import asyncio
import json
import math
from time import monotonic
from typing import Any

from google.rpc import code_pb2  # type: ignore[import-untyped]
from google.rpc.status_pb2 import Status  # type: ignore[import-untyped]
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTracePartialSuccess,
    ExportTraceServiceResponse,
)
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from .._recordings.compression import gunzip
from .._recordings.errors import RecordingError, TooLargeError
from .._recordings.otlp_json import spans_from_json
from .._recordings.otlp_protobuf import spans_from_protobuf
from .._sources.questions import parse_trace_id
from .._sources.values import to_label
from .ingest.ingester import SpanIngester

_PROTOBUF, _JSON = "application/x-protobuf", "application/json"
_PARSERS = {_PROTOBUF: spans_from_protobuf, _JSON: spans_from_json}
_HEADERS = {408: {"Connection": "close"}, 503: {"Retry-After": "1"}}
_RPC_CODES = {408: code_pb2.DEADLINE_EXCEEDED, 413: code_pb2.RESOURCE_EXHAUSTED, 503: code_pb2.UNAVAILABLE}
# One can wait for Redis while the other works. More would only take the interpreter from questions.
_WORKERS = 2
_WAITING_BODIES = 8
# A sender that vanishes in mid-upload would hold its share of that room until its connection closes.
_SILENCE_SECONDS = 8.0
_BODY_SECONDS = 60.0


class _RefusalError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Receiver:
    def __init__(self, ingester: SpanIngester, max_body_bytes: int) -> None:
        self._ingester, self._max_body_bytes = ingester, max_body_bytes
        self._workers = asyncio.Semaphore(_WORKERS)
        self._waiting_bytes = 0
        self.routes = [
            Route("/v1/traces", self._export, methods=["POST"]),
            Route("/v1/decisions", self._decide),
            Route("/v1/decisions/{trace_id}", self._decide),
        ]

    async def _export(self, request: Request) -> Response:
        media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        encoding = request.headers.get("content-encoding", "").strip().lower() or "identity"
        body = bytearray()
        try:
            if media_type not in _PARSERS:
                raise _RefusalError(415, f"Content-Type must be {_PROTOBUF} or {_JSON}, not {media_type[:80]!r}.")
            if encoding not in ("identity", "gzip"):
                raise _RefusalError(415, f"Content-Encoding must be gzip or none, not {encoding[:80]!r}.")
            await self._read(request, body)
            async with self._workers:
                rejected, cause = await run_in_threadpool(self._take, body, media_type, is_packed=encoding == "gzip")
        except _RefusalError as refusal:
            return _failure(media_type, refusal)
        finally:
            self._waiting_bytes -= len(body)
        return _success(media_type, rejected, cause)

    async def _read(self, request: Request, body: bytearray) -> None:
        chunks, deadline = request.stream(), monotonic() + _BODY_SECONDS
        try:
            while chunk := await asyncio.wait_for(anext(chunks, b""), min(_SILENCE_SECONDS, deadline - monotonic())):
                if len(body) + len(chunk) > self._max_body_bytes:
                    raise self._too_large()
                if self._waiting_bytes + len(chunk) > _WAITING_BODIES * self._max_body_bytes:
                    raise _RefusalError(503, "Too many spans are waiting to be judged. Send these again.")
                body += chunk
                self._waiting_bytes += len(chunk)
        except ClientDisconnect:
            raise _RefusalError(400, "The body is cut short.") from None
        except asyncio.TimeoutError:
            limits = f"within {_BODY_SECONDS:g} seconds, with no pause over {_SILENCE_SECONDS:g}"
            raise _RefusalError(408, f"The body must come {limits}. Send it again, or send smaller batches.") from None

    def _take(self, body: bytearray, media_type: str, *, is_packed: bool) -> tuple[int, str]:
        try:
            data = gunzip(bytes(body), self._max_body_bytes) if is_packed else bytes(body)
            spans = _PARSERS[media_type](data)
        except TooLargeError:
            raise self._too_large() from None
        except RecordingError as error:
            raise _RefusalError(400, f"The body cannot be read, so none of its spans was taken: {error}") from None
        return self._ingester.take(spans)

    def _too_large(self) -> _RefusalError:
        return _RefusalError(
            413,
            f"The body, unpacked, is over the limit of {self._max_body_bytes / 2**20:g} MiB. "
            "Send smaller batches, or raise --max-body-mb.",
        )

    async def _decide(self, request: Request) -> Response:
        try:
            key = _key_in(request)
        except _RefusalError as refusal:
            return _failure(_JSON, refusal)
        return _json(_finite(await run_in_threadpool(self._ingester.decision, key)), 200, {"Cache-Control": "no-store"})


def _key_in(request: Request) -> int | str:
    given, loop_id = request.path_params.get("trace_id"), to_label(request.query_params.get("loop_id"))
    try:
        trace_id = None if given is None else parse_trace_id(given)
    except ValueError:
        trace_id = 0
    if trace_id == 0:
        raise _RefusalError(
            400,
            f"{str(given)[:80]!r} is not a trace id, which is up to 32 hex digits and not all zeros. "
            "For a loopguard.id, ask /v1/decisions?loop_id=ID.",
        )
    if key := loop_id or trace_id:
        return key
    raise _RefusalError(400, "Ask /v1/decisions/TRACE_ID, or /v1/decisions?loop_id=ID for a loopguard.id.")


def _success(media_type: str, rejected: int, cause: str) -> Response:
    if media_type == _JSON:
        return _json({"partialSuccess": {"rejectedSpans": str(rejected), "errorMessage": cause}} if rejected else {})
    partial = ExportTracePartialSuccess(rejected_spans=rejected, error_message=cause) if rejected else None
    return Response(ExportTraceServiceResponse(partial_success=partial).SerializeToString(), media_type=_PROTOBUF)


def _failure(media_type: str, refusal: _RefusalError) -> Response:
    code = _RPC_CODES.get(refusal.status, code_pb2.INVALID_ARGUMENT)
    message = str(refusal).encode(errors="replace").decode()
    headers = _HEADERS.get(refusal.status)
    if media_type == _PROTOBUF:
        return Response(Status(code=code, message=message).SerializeToString(), refusal.status, headers, _PROTOBUF)
    return _json({"code": code, "message": message}, refusal.status, headers)


def _json(value: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(value, default=str), status, headers, _JSON)


def _finite(value: Any) -> Any:
    """JSON has no infinity, and JavaScript refuses the word that Python writes for it."""
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
