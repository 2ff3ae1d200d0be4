"""The routes of `loopguard serve` that take OTLP over HTTP."""

import asyncio
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTracePartialSuccess,
    ExportTraceServiceResponse,
)
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from .._sources.recordings.errors import RecordingError, TooLargeError
from .._sources.recordings.files import gunzip
from .._sources.recordings.otlp_json import spans_from_json
from .._sources.recordings.otlp_logs import events_from_json, events_from_protobuf
from .._sources.recordings.otlp_protobuf import spans_from_protobuf
from .bodies import JSON, PROTOBUF, BodyReader, media_type_of
from .ingest.ingester import SpanIngester

# One can wait for Redis while the other works. More would only take the interpreter from questions.
_WORKERS = 2

_Parse = Callable[[bytes], Any]
_Take = Callable[[Any], tuple[int, str]]


class Receiver:
    def __init__(self, ingester: SpanIngester, bodies: BodyReader) -> None:
        self._bodies, self._workers = bodies, ThreadPoolExecutor(_WORKERS, "loopguard-receiver")
        traces = partial(self._export, {PROTOBUF: spans_from_protobuf, JSON: spans_from_json}, ingester.take)
        logs = partial(self._export, {PROTOBUF: events_from_protobuf, JSON: events_from_json}, ingester.take_logs)
        self.routes = [Route("/v1/traces", traces, methods=["POST"]), Route("/v1/logs", logs, methods=["POST"])]

    async def _export(self, parsers: Mapping[str, _Parse], take: _Take, request: Request) -> Response:
        media_type = media_type_of(request)
        encoding = request.headers.get("content-encoding", "").strip().lower() or "identity"
        if media_type not in parsers:
            raise HTTPException(415, f"Content-Type must be {PROTOBUF} or {JSON}, not {media_type[:80]!r}.")
        if encoding not in ("identity", "gzip"):
            raise HTTPException(415, f"Content-Encoding must be gzip or none, not {encoding[:80]!r}.")
        async with self._bodies.read(request) as body:
            work = partial(self._take, parsers[media_type], take, body, is_packed=encoding == "gzip")
            rejected, cause = await asyncio.get_running_loop().run_in_executor(self._workers, work)
        if media_type == JSON:
            reply = {"partialSuccess": {"rejectedSpans": str(rejected), "errorMessage": cause}} if rejected else {}
            return JSONResponse(reply)
        partly = ExportTracePartialSuccess(rejected_spans=rejected, error_message=cause) if rejected else None
        return Response(ExportTraceServiceResponse(partial_success=partly).SerializeToString(), media_type=PROTOBUF)

    def _take(self, parse: _Parse, take: _Take, body: bytes, *, is_packed: bool) -> tuple[int, str]:
        try:
            items = parse(gunzip(body, self._bodies.max_bytes) if is_packed else body)
        except TooLargeError:
            raise HTTPException(413, self._bodies.too_large) from None
        except RecordingError as error:
            raise HTTPException(400, f"The body cannot be read, so none of it was taken: {error}") from None
        return take(items)
