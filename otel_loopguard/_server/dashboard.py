"""The dashboard of a journal. This module can be imported without the `server` extra."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from .feeds import Feed
from .hosting import bind, require_extra, serving

if TYPE_CHECKING:
    from starlette.applications import Starlette

    from .actions import Control


def dashboard_app(
    journal: Path,
    *,
    host: str,
    token: str | None,
    trace_url: str | None,
    allow_writes: bool = False,
    redis_url: str | None = None,
    control: Control | None = None,
) -> Starlette:
    require_extra()
    from .app import create_app
    from .redis_control import RedisControl

    control = RedisControl(redis_url) if redis_url else control
    feed = Feed(journal, takes_spans=False)
    return create_app(feed, host=host, token=token, trace_url=trace_url, control=control, allow_writes=allow_writes)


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
