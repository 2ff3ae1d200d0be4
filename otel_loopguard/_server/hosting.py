"""Puts an application on a port. This module can be imported without the `server` extra."""

from __future__ import annotations

import contextlib
import errno
import importlib.util
import socket
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from .._core.checks import InputError

if TYPE_CHECKING:
    import uvicorn
    from starlette.types import ASGIApp

_SHUTDOWN_SECONDS = 3
_MAX_MESSAGE_BYTES = 16_384


class ServerError(InputError):
    """The server cannot start. The message says why, and what to do."""


def require_extra() -> None:
    """Call this before importing `app`."""
    for package in ("starlette", "uvicorn", "websockets"):
        if importlib.util.find_spec(package) is None:
            raise ServerError(f'This needs {package}. In your clone of otel-loopguard, run: pip install ".[server]"')


def bind(host: str, port: int) -> socket.socket:
    """A socket that already accepts connections. Port 0 takes a free one."""
    if not 0 <= port <= 65535:
        raise ServerError(f"--port must be from 0 to 65535, not {port}.")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host.strip("[]"), port), family=family, backlog=2048)
    except (OSError, TypeError, ValueError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise ServerError(f"Port {port} on {host} is in use. Stop what uses it, or give another --port.") from None
        cause = getattr(error, "strerror", None) or error
        raise ServerError(f"Cannot listen on {host}, port {port}: {cause}. Check --host and --port.") from None
    # Connections inherit this. asyncio sets it only on sockets that it made, and without it each reply waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    """Without a slash at the end."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def serve(app: ASGIApp, listener: socket.socket) -> None:
    """Until Ctrl-C or SIGTERM. After SIGTERM it does not return, so clean up in the application's lifespan."""
    with listener, contextlib.suppress(KeyboardInterrupt):
        _server(app).run([listener])


@contextlib.contextmanager
def serving(app: ASGIApp, listener: socket.socket) -> Iterator[str]:
    """Serve on a background thread. Yields the URL."""
    server = _server(app)
    thread = threading.Thread(target=server.run, args=([listener],), name="loopguard-server", daemon=True)
    with listener:
        url = url_of(listener)
        thread.start()
        try:
            while not server.started:
                if not thread.is_alive():
                    raise ServerError("The server failed as it started. Its log, above, says why.")
                time.sleep(0.01)
            yield url
        finally:
            server.should_exit = True
            thread.join(2 * _SHUTDOWN_SECONDS)


def _server(app: ASGIApp) -> uvicorn.Server:
    import uvicorn

    return uvicorn.Server(
        uvicorn.Config(
            app,
            log_config=None,
            log_level="warning",
            access_log=False,  # a URL can hold the token
            server_header=False,
            ws_max_size=_MAX_MESSAGE_BYTES,
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
    )
