"""Who may talk to the server. Every route is behind these checks."""

import hmac
import ipaddress
import re
from functools import lru_cache
from urllib.parse import urlsplit

from starlette.requests import HTTPConnection
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from .bodies import CHALLENGE, refusal
from .hosting import ServerError
from .page_files import PAGE_HEADERS, page_text

# A probe has no token, and the form that asks for one needs its own files.
_OPEN_PATHS = frozenset({"/healthz", "/page/style.css", "/page/icon.svg", "/page/sign-in.js"})


def check_settings(host: str, token: str | None) -> None:
    if token and not re.fullmatch(r"[!-~]+", token):
        raise ServerError("The token must be printable ASCII without spaces, so that it fits an HTTP header.")
    if not token and not _is_loopback(host):
        raise ServerError(
            f"Other machines can reach --host {host!r}, so it needs a token. Set LOOPGUARD_TOKEN or give --token."
        )


class Gate:
    """ASGI middleware. Without a token it answers only to loopback names, which defeats DNS rebinding."""

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app, self._token = app, token or ""
        # Browsers send a cookie to every port of a host, so it is not the token, and it can only read.
        self._cookie = hmac.new(self._token.encode(), b"loopguard dashboard", "sha256").hexdigest()
        self._cookie_name = f"loopguard-{self._cookie[:6]}"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = None if scope["type"] == "lifespan" else self._turn_away(HTTPConnection(scope))
        if answer is None:
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close", "code": 1008})
        else:
            await answer(scope, receive, send)

    def _turn_away(self, request: HTTPConnection) -> Response | None:
        host, origin = request.headers.get("host", "").lower(), request.headers.get("origin")
        if not self._token and not _names_loopback(host):
            return refusal(request, 403, "Without a token, this server answers only to localhost and 127.0.0.1.")
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
            return refusal(request, 403, "This server does not answer pages from other origins.")
        path = request.scope["path"]
        if not self._token or path in _OPEN_PATHS or self._is_known(request):
            return None
        if path != "/":
            return refusal(request, 401, "Send the server's token as 'Authorization: Bearer TOKEN'.")
        return self._sign_in(request)

    def _is_known(self, request: HTTPConnection) -> bool:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and _is_same(given.strip(), self._token):
            return True
        only_reads = request.scope.get("method", "GET") in ("GET", "HEAD") and "token" not in request.query_params
        return only_reads and _is_same(request.cookies.get(self._cookie_name, ""), self._cookie)

    def _sign_in(self, request: HTTPConnection) -> Response:
        given = request.query_params.get("token")
        # A token has no spaces, so each is a plus sign that was pasted into the address.
        if given is None or not _is_same(given.strip().replace(" ", "+"), self._token):
            form = page_text("sign-in.html")
            return HTMLResponse(form if given is None else form.replace(" hidden>", ">"), 401, PAGE_HEADERS | CHALLENGE)
        response = RedirectResponse("./", 303, PAGE_HEADERS)
        response.set_cookie(self._cookie_name, self._cookie, httponly=True, secure=request.scope["scheme"] == "https")
        return response


def _is_same(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), secret.encode())


@lru_cache(maxsize=16)
def _names_loopback(host_header: str) -> bool:
    try:
        return "@" not in host_header and _is_loopback(urlsplit(f"//{host_header}").hostname or "")
    except ValueError:
        return False


def _is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False
