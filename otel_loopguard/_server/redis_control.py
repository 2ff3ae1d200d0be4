"""The dashboard's Stop and Resume, for loops that are shared through Redis."""

from __future__ import annotations

import re
from typing import Any

from .._core.budget import Grant
from .._guard.redis_commands import CommandError, Outcome, Verb, send_command
from .._stores.redis.connection import Connection
from .actions import ControlError


class RedisControl:
    def __init__(self, url: str) -> None:
        """Raises `PolicyError` if the URL is wrong. The server itself is not needed until the first command."""
        Connection(url).disconnect()
        self._url = url

    def stop(self, loop_id: str, trace_id: str | None) -> bool:
        return self._send("stop", loop_id, trace_id).is_known

    def resume(self, loop_id: str, trace_id: str | None, **extra: Any) -> bool:
        grant = Grant.of_extras(extra)
        outcome = self._send("resume", loop_id, trace_id, grant)
        if outcome.decision.should_stop:
            raise ControlError(f"It is still stopped. {outcome.decision.message}")
        return outcome.is_known

    def _send(self, verb: Verb, loop_id: str, trace_id: str | None, grant: Grant | None = None) -> Outcome:
        # Any program can write a journal, so its trace id may be any text.
        trace = int(trace_id, 16) if trace_id and re.fullmatch(r"[0-9a-fA-F]{32}", trace_id) else None
        try:
            return send_command(self._url, verb, trace_id=trace, loop_id=loop_id, grant=grant)
        except CommandError as error:
            raise ControlError(str(error)) from error
