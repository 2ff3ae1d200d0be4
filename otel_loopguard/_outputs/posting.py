"""One POST, and what became of it."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import requests
from requests.adapters import Retry

from .._system.untraced import untraced


class Reply(NamedTuple):
    """Holds nothing that the server or the HTTP library wrote, as either might quote a key or a secret address."""

    status: int = 0
    retry_after_seconds: float = 0.0
    error: str | None = None
    """The kind of exception, if there was no answer."""

    @property
    def is_success(self) -> bool:
        return 200 <= self.status < 300

    @property
    def is_transient(self) -> bool:
        return self.status in (0, 408, 429) or self.status >= 500


@untraced()
def post(
    send: Callable[..., requests.Response], url: str, body: bytes, headers: dict[str, str], timeout_seconds: float
) -> Reply:
    try:
        # A redirect would turn the POST into a GET, which looks like a success.
        response = send(url, body, headers=headers, timeout=timeout_seconds, allow_redirects=False)
    except Exception as error:
        return Reply(error=type(error).__name__)
    with response, contextlib.suppress(Exception):  # the header may be missing, or be neither seconds nor a date
        return Reply(response.status_code, Retry().parse_retry_after(response.headers["Retry-After"]))
    return Reply(response.status_code)
