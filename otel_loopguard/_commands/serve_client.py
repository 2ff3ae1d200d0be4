"""Sends an operator's commands to `loopguard serve`."""

from __future__ import annotations

import contextlib
from typing import Any
from urllib.parse import urlsplit

import requests

from .._system.untraced import untraced
from .output import fail

_WAIT_SECONDS = 10
_MAX_QUOTED = 300


@untraced()
def call_serve(url: str, token: str | None, route: str, body: dict[str, Any] | None, wanted: str) -> dict[str, Any]:
    """POST `body`, or GET if there is none. The reply has the key `wanted`, or else the command fails."""
    address = _address(url) or fail("--serve-url or LOOPGUARD_SERVE_URL must look like http://host:4318")
    if token and not (token.isascii() and token.isprintable()):
        fail("The token has a character that cannot be sent. Use printable ASCII.")
    try:
        response = requests.request(
            "GET" if body is None else "POST",
            f"{url.rstrip('/')}/v1/{route}",
            json=body,
            headers={"Authorization": f"Bearer {token.strip()}"} if token else {},
            timeout=_WAIT_SECONDS,
            allow_redirects=False,
        )
    except requests.RequestException as error:
        fail(f"loopguard serve at {address} did not answer ({type(error).__name__}). Check --serve-url.")
    if response.status_code == requests.codes.unauthorized:
        fail(f"loopguard serve at {address} wants its token. Set LOOPGUARD_TOKEN to the one it was started with.")
    try:
        reply = response.json()
    except ValueError:
        reply = None
    if not isinstance(reply, dict):
        reply = {}
    if not response.ok or wanted not in reply:
        cause = str(reply.get("message") or response.text).strip()[:_MAX_QUOTED]
        fail(f"Nothing was done. The server at {address} answered {response.status_code} to /v1/{route}: {cause}")
    return dict(reply)


def _address(url: str) -> str | None:
    """Without any user and password. None if the URL is wrong."""
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and not (parts.query or parts.fragment):
            return f"{parts.hostname}:{parts.port}" if parts.port else parts.hostname
    return None
