"""The dashboard of a journal. This module can be imported without the `server` extra."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._core.budget import Grant
from .._guard.core import Verb
from .._journal.journal import Journal
from .hosting import bind, require_extra, serving

if TYPE_CHECKING:
    from starlette.applications import Starlette

    from .actions import Control


def dashboard_app(
    journal: Path, *, redis_url: str | None = None, control: Control | None = None, **options: Any
) -> Starlette:
    """`options` are those of `create_app`."""
    require_extra()
    from .app import create_app

    control = _control_through(redis_url) if redis_url else control
    return create_app(Journal(journal, missing_ok=True), control=control, **options)


@contextlib.contextmanager
def running_dashboard(journal: Path, *, host: str, port: int) -> Iterator[str]:
    """Serve on a background thread, and yield the URL. The token and the trace link come from the environment.

    Raises:
        ServerError: The `server` extra is missing, the port is in use, or the host needs a token.
    """
    token, trace_url = os.environ.get("LOOPGUARD_TOKEN"), os.environ.get("LOOPGUARD_TRACE_URL")
    app = dashboard_app(journal, host=host, token=token, trace_url=trace_url)
    with serving(app, bind(host, port)) as url:
        yield url


def _control_through(redis_url: str) -> Control:
    """Raises `PolicyError` if the URL is wrong. The server itself is not needed until the first command."""
    from .._guard.redis_commands import send_command
    from .._stores.redis.connection import Connection

    def control(verb: Verb, loop_id: str, trace_id: str | None, grant: Grant) -> dict[str, Any] | None:
        trace = int(trace_id, 16) if trace_id else None
        outcome = send_command(redis_url, verb, trace_id=trace, loop_id=loop_id, grant=grant)
        return outcome.decision.to_dict() if outcome.is_known else None

    Connection(redis_url).disconnect()
    return control
