"""The page's writes: marking a stop right or wrong, and stopping or resuming a loop."""

import re
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any

import msgspec
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse

from .._core.budget import Grant
from .._core.checks import PolicyError
from .._guard.core import CommandError, Verb
from .._journal.format import JournalError
from .._journal.journal import Journal
from .._journal.loop_views import View
from .bodies import BodyReader

EXTRAS = tuple(f"extra_{each.name}" for each in fields(Grant))
_MAX_BODY_BYTES = 16_384
_EXAMPLE = '{"loopId": "9accf0dd6dad7083", "extra": {"extra_steps": 20}}'

Control = Callable[[Verb, str, str | None, Grant], dict[str, Any] | None]
"""Sends a command to a running loop, given the loop id and the trace id that the journal has.

It returns the decision afterwards, or None if it reached no loop. It can raise `CommandError`.
"""


class _Write(msgspec.Struct, rename="camel"):
    loop_id: str
    stop: object = None
    extra: dict[str, Any] = {}


class Actions:
    """The gate has checked the origin, and the token if there is one: its cookie does not pass a POST."""

    def __init__(self, journal: Journal, control: Control | None, *, is_allowed: bool) -> None:
        self._journal, self._control, self._is_allowed = journal, control, is_allowed
        self._bodies = BodyReader(_MAX_BODY_BYTES, f"The body may have {_MAX_BODY_BYTES:,} bytes at most.")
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
            may_go_on = loop is not None and (loop["canResume"] if action == "resume" else loop["status"] == "running")
            if not may_go_on or is_stopped == (action == "stop"):
                self._asked.pop(loop_id, None)
        return dict(self._asked)

    async def answer(self, request: Request) -> PlainTextResponse:
        action = request.path_params["action"]
        if action not in ("right", "wrong", "stop", "resume"):
            raise HTTPException(404, "The actions are right, wrong, stop and resume.")
        if not self._is_allowed:
            raise HTTPException(403, "The dashboard's buttons are off. Start it with --allow-writes, or a token.")
        try:
            write = msgspec.json.decode(await self._bodies.read_json(request), type=_Write)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            raise HTTPException(400, f"The body must be like {_EXAMPLE}.") from None
        if write.extra.keys() - EXTRAS:
            raise HTTPException(400, f"extra takes {', '.join(EXTRAS)}.")
        try:
            return PlainTextResponse(await run_in_threadpool(self._do, action, write, grant_in(write.extra)))
        except JournalError as error:
            raise HTTPException(503, str(error)) from None
        except CommandError as error:
            raise HTTPException(409, str(error)) from None

    def _do(self, action: str, write: _Write, grant: Grant) -> str:
        self._journal.refresh()
        loop = self._journal.detail(write.loop_id, limit=1)
        if loop is None:
            raise HTTPException(404, "No loop has that id.")
        if action in ("right", "wrong"):
            return self._mark(loop, write.stop, action)
        if self._control is None:
            raise HTTPException(409, "This server cannot reach running loops. Start it with --redis-url.")
        if action == "resume" and not loop["canResume"]:
            raise HTTPException(409, "Its program has ended, so there is nothing to resume. Run it again.")
        # Any program can write a journal, so its trace id may be any text.
        trace_id = loop["traceId"] if re.fullmatch(r"[0-9a-fA-F]{32}", loop["traceId"] or "") else None
        decision = self._control("stop" if action == "stop" else "resume", write.loop_id, trace_id, grant)
        if decision is None:
            raise HTTPException(409, "That reached no loop. It is over, or its program does not share it.")
        if action == "resume" and decision["should_stop"]:
            raise HTTPException(409, f"It is still stopped. {decision['message']}")
        self._asked[write.loop_id] = action
        return f"{'Stopped' if action == 'stop' else 'Resumed'}. Its program hears of it when it next asks the guard."

    def _mark(self, loop: View, stop: object, mark: str) -> str:
        if self._journal.path is None:
            raise HTTPException(409, "A mark is kept in the journal. Start this server with --journal.")
        stops = [each["key"] for each in loop["verdicts"] if each["decision"] == "stop"]
        if (key := next((each for each in stops if stop in (each, None)), None)) is None:
            raise HTTPException(404, "The loop has no such stop.")
        self._journal.mark_stop(loop["loopId"], key, right=mark == "right")
        return f"The stop is marked as {mark}."


def grant_in(given: Mapping[str, Any]) -> Grant:
    try:
        return Grant.of_extras(given)
    except PolicyError as error:
        raise HTTPException(400, f"{error}.") from None
