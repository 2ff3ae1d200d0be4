"""The dashboard's buttons, for the loops that `loopguard serve` has."""

from __future__ import annotations

from typing import Any

from .._core.budget import Grant
from .._guard.redis_commands import CommandError
from .actions import ControlError
from .ingest.operations import Operations, Target, Verb


class PageControl:
    def __init__(self, operations: Operations) -> None:
        self._operations = operations

    def stop(self, loop_id: str, trace_id: str | None) -> bool:
        return self._command("stop", Target(int(trace_id or "0", 16), loop_id))

    def resume(self, loop_id: str, trace_id: str | None, **extra: Any) -> bool:
        target = Target(int(trace_id or "0", 16), loop_id)
        grant = Grant.of_extras(extra)
        is_reached = self._command("resume", target, grant)
        if is_reached and (decision := self._operations.decision(target))["should_stop"]:
            raise ControlError(f"It is still stopped. {decision['message']}")
        return is_reached

    def _command(self, verb: Verb, target: Target, grant: Grant | None = None) -> bool:
        try:
            return self._operations.command(verb, target, grant)
        except CommandError as error:
            raise ControlError(str(error)) from None
