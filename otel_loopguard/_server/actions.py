"""The page's writes: marking a stop right or wrong, and stopping or resuming a loop."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse

from .._core.budget import Grant
from .._guard.core import CommandError, Verb
from .._journal.format import JournalError
from .._journal.journal import Journal
from .._journal.loop_views import View

_MAX_BODY_BYTES = 16_384
_MAX_GRANT = 1e15
_GRANTS = {
    "extra_cost_usd": (int, float),
    "extra_seconds": (int, float),
    "extra_tokens": (int,),
    "extra_steps": (int,),
    "extra_iterations": (int,),
}

Control = Callable[[Verb, str, str | None, Grant], dict[str, Any] | None]
"""Sends a command to a running loop, given the loop id and the trace id that the journal has.

It returns the decision afterwards, or None if it reached no loop. It can raise `CommandError`.
"""


class Actions:
    """The gate has checked the origin, and the token if there is one: its cookie does not pass a POST."""

    def __init__(self, journal: Journal, control: Control | None, *, is_allowed: bool) -> None:
        self._journal, self._control, self._is_allowed = journal, control, is_allowed
        self._asked: dict[str, str] = {}
        """By loop: the stop or resume that its program has yet to hear of."""

    def offer(self) -> View:
        """Which buttons the page should show."""
        return {
            "isAllowed": self._is_allowed,
            "canMark": self._journal.path is not None,
            "canControl": self._control is not None,
            "pending": self._pending(),
        }

    def _pending(self) -> dict[str, str]:
        for loop_id, action in list(self._asked.items()):
            loop = self._journal.detail(loop_id, limit=1)
            is_stopped = loop is not None and loop["decision"] == "stop" and loop["enforced"]
            if loop is None or loop["status"] != "running" or is_stopped == (action == "stop"):
                self._asked.pop(loop_id, None)
        return dict(self._asked)

    async def answer(self, request: Request) -> PlainTextResponse:
        action = request.path_params["action"]
        if action not in ("right", "wrong", "stop", "resume"):
            raise HTTPException(404, "The actions are right, wrong, stop and resume.")
        if not self._is_allowed:
            raise HTTPException(403, "The dashboard's buttons are off. Start it with --allow-writes, or a token.")
        loop_id, stop, grant = await _read(request)
        try:
            return PlainTextResponse(await run_in_threadpool(self._do, action, loop_id, stop, grant))
        except JournalError as error:
            raise HTTPException(503, str(error)) from None
        except CommandError as error:
            raise HTTPException(409, str(error)) from None

    def _do(self, action: str, loop_id: str, stop: object, grant: Grant) -> str:
        self._journal.refresh()
        loop = self._journal.detail(loop_id, limit=1)
        if loop is None:
            raise HTTPException(404, "No loop has that id.")
        if action in ("right", "wrong"):
            return self._mark(loop, stop, action)
        if self._control is None:
            raise HTTPException(409, "This server cannot reach running loops. Start it with --redis-url.")
        if action == "resume" and not loop["canResume"]:
            raise HTTPException(409, "Its program has ended, so there is nothing to resume. Run it again.")
        decision = self._control("stop" if action == "stop" else "resume", loop_id, loop["traceId"], grant)
        if decision is None:
            raise HTTPException(409, "That reached no loop. It is over, or its program does not share it.")
        if action == "resume" and decision["should_stop"]:
            raise HTTPException(409, f"It is still stopped. {decision['message']}")
        self._asked[loop_id] = action
        return f"{'Stopped' if action == 'stop' else 'Resumed'}. Its program hears of it when it next asks the guard."

    def _mark(self, loop: View, stop: object, mark: str) -> str:
        if self._journal.path is None:
            raise HTTPException(409, "A mark is kept in the journal. Start this server with --journal.")
        stops = [each["key"] for each in loop["verdicts"] if each["decision"] == "stop"]
        if (key := next((each for each in stops if stop in (each, None)), None)) is None:
            raise HTTPException(404, "The loop has no such stop.")
        self._journal.mark_stop(loop["loopId"], key, right=mark == "right")
        return f"The stop is marked as {mark}."


async def _read(request: Request) -> tuple[str, object, Grant]:
    # A form on another site cannot send this type, so it is a second guard beside the check of the origin.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise HTTPException(415, "Send JSON, with 'Content-Type: application/json'.")
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > _MAX_BODY_BYTES:
            raise HTTPException(413, f"The body may have {_MAX_BODY_BYTES:,} bytes at most.")
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError):
        fields = None
    match fields:
        case {"loopId": str(loop_id)} if isinstance(extra := fields.get("extra", {}), dict):
            return loop_id, fields.get("stop"), _grant_of(extra)
    raise HTTPException(400, 'The body must be like {"loopId": "9accf0dd6dad7083", "extra": {"extra_steps": 20}}.')


def _grant_of(extra: Mapping[str, Any]) -> Grant:
    for name, amount in extra.items():
        if name not in _GRANTS:
            raise HTTPException(400, f"extra takes {', '.join(_GRANTS)}.")
        if type(amount) not in _GRANTS[name] or not 0 <= amount <= _MAX_GRANT:
            raise HTTPException(400, f"{name} must be a {'' if float in _GRANTS[name] else 'whole '}number from 0 up.")
    return Grant.of_extras(extra)
