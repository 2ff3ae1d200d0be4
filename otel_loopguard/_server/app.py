"""The application: the dashboard, a health route, and any further routes, all behind one gate."""

from __future__ import annotations

import asyncio
import contextlib
import json
import re
from collections.abc import AsyncIterator, Sequence
from typing import Any

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Route, WebSocketRoute
from starlette.types import Lifespan
from starlette.websockets import WebSocket, WebSocketDisconnect

from .._journal.journal import Journal
from .access import Gate, check_settings
from .actions import Actions, Control
from .bodies import refusal
from .hosting import ServerError
from .page_files import page_file
from .panels import Address, Panels
from .updates import Updates

_TICK_SECONDS = 0.2


def create_app(
    journal: Journal,
    *,
    host: str,
    token: str | None = None,
    trace_url: str | None = None,
    control: Control | None = None,
    allow_writes: bool = False,
    routes: Sequence[BaseRoute] = (),
    lifespan: Lifespan[Starlette] | None = None,
) -> Starlette:
    """`host` is the address that will be bound. `trace_url` is a link with `{trace_id}` in it.

    The page can change something only with `allow_writes` or a token, and stop or resume a loop only with `control`.

    Raises:
        ServerError: A setting is wrong, or the host is beyond loopback and there is no token.
    """
    check_settings(host, token)
    if trace_url and not re.match(r"https?://[^/{]+/.*\{trace_id\}", trace_url):
        raise ServerError("--trace-url must be like http://localhost:16686/trace/{trace_id}, with {trace_id} in it.")

    actions = Actions(journal, control, is_allowed=allow_writes or bool(token))
    panels = Panels(journal, actions, trace_url, takes_spans=bool(routes))

    async def live(socket: WebSocket) -> None:
        await socket.accept()
        # Sending to a page that has just gone raises either, by the versions of Starlette and uvicorn.
        with contextlib.suppress(WebSocketDisconnect, RuntimeError):
            await _keep_up_to_date(socket, Updates(panels))

    @contextlib.asynccontextmanager
    async def whole_life(app: Starlette) -> AsyncIterator[None]:
        with journal:
            async with lifespan(app) if lifespan else contextlib.nullcontext():
                yield

    own = [
        Route("/", page_file),
        Route("/page/{name}", page_file),
        Route("/healthz", _health),
        Route("/actions/{action}", actions.answer, methods=["POST"]),
        WebSocketRoute("/ws", live),
    ]
    gate, handlers = Middleware(Gate, token=token), {HTTPException: _refuse}
    return Starlette(routes=[*routes, *own], middleware=[gate], exception_handlers=handlers, lifespan=whole_life)


async def _refuse(request: Request, error: Any) -> Response:
    return refusal(request, error.status_code, error.detail, error.headers)


async def _health(_: Request) -> JSONResponse:
    return JSONResponse({"status": "ok"})


async def _keep_up_to_date(socket: WebSocket, updates: Updates) -> None:
    """All that a page says is its address. Nothing that comes over the socket changes a loop."""
    incoming = asyncio.ensure_future(socket.receive())
    try:
        while True:
            if message := await run_in_threadpool(updates.next):
                await socket.send_text(json.dumps(message))
            await asyncio.wait([incoming], timeout=0.01 if updates.is_behind else _TICK_SECONDS)
            if incoming.done():
                if incoming.result()["type"] == "websocket.disconnect":
                    return
                updates.address = Address.parse(incoming.result().get("text") or "") or updates.address
                incoming = asyncio.ensure_future(socket.receive())
    finally:
        incoming.cancel()
