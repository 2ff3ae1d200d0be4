"""The dashboard's own files. They are all that the page may load."""

from pathlib import Path

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

_FOLDER = Path(__file__).parent / "page"
# Spelled out, because the system's table can give scripts a type that browsers refuse.
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_FILES = {path.name: path for path in _FOLDER.iterdir() if path.suffix in _MEDIA_TYPES}

PAGE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


def page_text(name: str) -> str:
    return _FILES[name].read_text(encoding="utf-8")


def page_file(request: Request) -> Response:
    name = request.path_params.get("name", "index.html")
    if name not in _FILES:
        return PlainTextResponse("Not Found", 404)
    return Response(page_text(name), headers=PAGE_HEADERS, media_type=_MEDIA_TYPES[_FILES[name].suffix])
