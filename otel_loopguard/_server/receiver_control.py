"""The routes of `loopguard serve` that answer questions and take commands."""

from __future__ import annotations

import json
import math
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import fields
from functools import partial
from time import time_ns
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from .._core.budget import Grant
from .._core.checks import PolicyError
from .._guard.core import CommandError, Verb
from .._guard.ids import parse_trace_id
from .._sources.recordings.errors import RecordingError
from .._sources.recordings.json_fields import decode_object
from .._sources.values import to_label, to_loop_id
from .._stores.quota_rows import quota_rows
from .ingest.operations import Operations, Target
from .receiver_http import JSON, BodyReader, RefusalError, failure, media_type_of

_IDS = ("trace_id", "loop_id")
_EXTRAS = tuple(f"extra_{each.name}" for each in fields(Grant))


class ControlRoutes:
    def __init__(self, operations: Operations, bodies: BodyReader) -> None:
        self._operations, self._bodies = operations, bodies
        verbs: tuple[Verb, ...] = ("stop", "reset", "resume")
        self.routes = [
            Route("/v1/decisions", _answering(self._decide)),
            Route("/v1/decisions/{trace_id}", _answering(self._decide)),
            Route("/v1/check", _answering(self._check), methods=["POST"]),
            Route("/v1/quotas", _answering(self._list_quotas)),
            *(Route(f"/v1/{verb}", _answering(partial(self._command, verb)), methods=["POST"]) for verb in verbs),
        ]

    async def _decide(self, request: Request) -> object:
        attributes = dict(request.query_params)
        given = {"trace_id": request.path_params.get("trace_id"), "loop_id": attributes.pop("loop_id", None)}
        target = _target_in(given, "Ask /v1/decisions/TRACE_ID, or /v1/decisions?loop_id=ID for a loopguard.id.")
        return await run_in_threadpool(self._operations.decision, target, attributes)

    async def _command(self, verb: Verb, request: Request) -> object:
        given = await self._read(request, (*_IDS, *_EXTRAS, "quota", "key") if verb == "resume" else _IDS)
        try:
            grant = Grant.of_extras(given)
        except PolicyError as error:
            raise RefusalError(400, f"{error}.") from None
        if "quota" in given:
            return await self._grant_to_quota(str(given["quota"]), str(given.get("key") or ""), grant)
        target = _target_in(given, 'Send {"trace_id": "32 hex digits"} or {"loop_id": "ID"}.')
        if not await run_in_threadpool(self._operations.command, verb, target, grant):
            name = f"the id {target.loop_id!r}" if target.loop_id else f"trace {target.trace_id:032x}"
            raise RefusalError(404, f"No loop is known for {name}. It has sent no spans yet, or has expired.")
        return await run_in_threadpool(self._operations.decision, target)

    async def _check(self, request: Request) -> object:
        given = await self._read(request, (*_IDS, "tool", "arguments", "conversation_id", "turn"))
        usage = 'Send {"trace_id": "32 hex digits", "tool": "refund", "arguments": {...}}.'
        target, tool = _target_in(given, usage), given.get("tool")
        if not isinstance(tool, str) or not tool:
            raise RefusalError(400, f"The tool's name is missing. {usage}")
        turn = to_label(given.get("conversation_id")), to_label(given.get("turn"))
        check = await run_in_threadpool(self._operations.check_call, target, tool, given.get("arguments"), *turn)
        return {"allowed": check.allowed, "reason": check.reason, "message": check.message}

    async def _list_quotas(self, _: Request) -> object:
        return {"quotas": quota_rows(await run_in_threadpool(self._operations.balances), time_ns())}

    async def _grant_to_quota(self, label: str, key: str, grant: Grant) -> object:
        balances = await run_in_threadpool(self._operations.grant_to_quota, label, key, grant)
        if not balances:
            raise RefusalError(404, f"{key!r} has used nothing of a quota named {label!r}. /v1/quotas lists them.")
        return {"quotas": quota_rows(balances, time_ns())}

    async def _read(self, request: Request, known: tuple[str, ...]) -> dict[str, Any]:
        # A form on another site cannot send this type, so it is a second guard beside the check of the origin.
        if media_type_of(request) != JSON:
            raise RefusalError(415, f"Send JSON, with 'Content-Type: {JSON}'.")
        try:
            async with self._bodies.read(request) as body:
                given = decode_object(body)
        except RecordingError as error:
            raise RefusalError(400, f"The body cannot be read: {error}") from None
        if unknown := [key for key in given if key not in known]:
            raise RefusalError(400, f"{unknown[0][:80]!r} is not one of this route's keys: {', '.join(known)}.")
        return {key: value for key, value in given.items() if value is not None}


def _answering(handler: Callable[[Request], Awaitable[object]]) -> Callable[[Request], Awaitable[Response]]:
    async def answer(request: Request) -> Response:
        try:
            text = json.dumps(_finite(await handler(request)), default=str)
        except RefusalError as refusal:
            return failure(JSON, refusal)
        except CommandError as error:
            return failure(JSON, RefusalError(503, str(error)))
        return Response(text, 200, {"Cache-Control": "no-store"}, JSON)

    return answer


def _target_in(given: Mapping[str, Any], usage: str) -> Target:
    text, loop_id = given.get("trace_id"), to_loop_id(given.get("loop_id"))
    try:
        trace_id = None if text is None else parse_trace_id(text if isinstance(text, str) else "")
    except ValueError:
        trace_id = 0
    if trace_id == 0:
        raise RefusalError(
            400, f"{str(text)[:80]!r} is not a trace id, which is up to 32 hex digits and not all zeros. {usage}"
        )
    if not (trace_id or loop_id):
        raise RefusalError(400, usage)
    return Target(trace_id or 0, loop_id)


def _finite(value: Any) -> Any:
    """JSON has no infinity, and JavaScript refuses the word that Python writes for it."""
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_finite(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
