"""The dashboard's Stop and Resume, for loops that are shared through Redis."""

from __future__ import annotations

import re
from typing import Any

from .._core.budget import Grant
from .._guard.core import Verb
from .._guard.redis_commands import send_command
from .._stores.redis.connection import Connection


class RedisControl:
    def __init__(self, url: str) -> None:
        """Raises `PolicyError` if the URL is wrong. The server itself is not needed until the first command."""
        Connection(url).disconnect()
        self._url = url

    def __call__(self, verb: Verb, loop_id: str, trace_id: str | None, grant: Grant) -> dict[str, Any] | None:
        # Any program can write a journal, so its trace id may be any text.
        trace = int(trace_id, 16) if trace_id and re.fullmatch(r"[0-9a-fA-F]{32}", trace_id) else None
        outcome = send_command(self._url, verb, trace_id=trace, loop_id=loop_id, grant=grant)
        return outcome.decision.to_dict() if outcome.is_known else None
