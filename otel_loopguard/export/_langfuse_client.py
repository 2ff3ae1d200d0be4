"""Requests to Langfuse: only our own headers, a deadline, and one log line for each outage."""

from __future__ import annotations

import logging
import random
import threading
import time
from collections.abc import Container, Mapping
from email.utils import mktime_tz, parsedate_tz
from typing import Any

import requests

from .._system.untraced import untraced

_logger = logging.getLogger("otel_loopguard")
_jitter = random.Random()  # not the global generator, which the host may have seeded

_FIRST_RETRY_SECONDS = 0.25
_OTLP_HEADERS = {
    "Content-Type": "application/x-protobuf",
    "Content-Encoding": "gzip",
    "x-langfuse-ingestion-version": "4",
}
_CHECK_URL = "Check that LANGFUSE_BASE_URL is the server's own address, with https if it needs that."
_CURES = {
    401: "Check the keys, and that LANGFUSE_BASE_URL is the region of their project.",
    403: "Check the keys' permissions and the project's usage limit.",
    404: _CHECK_URL,
    413: "Lower OTEL_BSP_MAX_EXPORT_BATCH_SIZE.",
    429: "Sample fewer traces, or raise OTEL_BSP_SCHEDULE_DELAY.",
}


class DeliveryError(Exception):
    """Holds nothing that the server or the HTTP library wrote, as either might quote the keys."""

    def __init__(self, problem: str, status: int | None = None, retry_after_seconds: float = 0.0) -> None:
        super().__init__(problem)
        self.is_transient = status is None or status in (408, 429) or status >= 500
        self.status = status
        self.retry_after_seconds = retry_after_seconds


class Client:
    def __init__(self, keys: tuple[str, str], timeout_seconds: float) -> None:
        self._session = requests.Session()
        self._session.auth = keys  # not a header, which ~/.netrc would override
        self._timeout_seconds = timeout_seconds
        self._closed = threading.Event()
        self._problems: dict[str, str] = {}
        """By URL, until a request to it succeeds."""

    def post(
        self, url: str, body: bytes, headers: Mapping[str, str], *, expects: Container[int] = ()
    ) -> requests.Response:
        """A status in `expects` is the caller's to handle: it is raised at once, and not logged."""
        deadline, pause = time.monotonic() + self._timeout_seconds, _FIRST_RETRY_SECONDS
        while True:
            try:
                response = self._post_once(url, body, headers, max(deadline - time.monotonic(), 0.01))
            except DeliveryError as error:
                if error.status in expects:
                    raise
                wait = max(pause * _jitter.uniform(0.8, 1.2), error.retry_after_seconds)
                # No retries during an outage, so that a backlog does not hold up the end of the process.
                may_retry = error.is_transient and url not in self._problems and time.monotonic() + wait < deadline
                if not may_retry or self._closed.wait(wait):
                    self.report(url, str(error))
                    raise
                pause *= 2
            else:
                self._problems.pop(url, None)
                return response

    def close(self) -> None:
        self._closed.set()
        self._session.close()

    @untraced()
    def _post_once(self, url: str, body: bytes, headers: Mapping[str, str], seconds: float) -> requests.Response:
        try:
            # A redirect would turn the POST into a GET, which looks like a success.
            response = self._session.post(url, body, headers=dict(headers), timeout=seconds, allow_redirects=False)
        except (OSError, ValueError) as error:
            raise DeliveryError(f"no answer from Langfuse ({type(error).__name__}). {_CHECK_URL}") from None
        if (status := response.status_code) < 300:
            return response
        cure = _CHECK_URL if status < 400 else _CURES.get(status, "See the server's log.")
        raise DeliveryError(f"Langfuse answered {status}. {cure}", status, _retry_after_seconds(response))

    def report(self, url: str, problem: str) -> None:
        if self._problems.get(url) != problem:
            self._problems[url] = problem
            _logger.warning("What was sent to %s is lost: %s", url, problem)


def _retry_after_seconds(response: requests.Response) -> float:
    """The header holds a number of seconds, or a date."""
    value = response.headers.get("Retry-After", "").strip()
    if value.isdecimal():
        return float(value)
    try:
        date = parsedate_tz(value)
        return max(0.0, mktime_tz(date) - time.time()) if date else 0.0
    except (ValueError, OverflowError):
        return 0.0


class OtlpSession(requests.Session):
    """Hands the OTLP exporter's requests to the client, which makes them the same on every version.

    Newer exporters would add OTEL_EXPORTER_OTLP_HEADERS, which holds another back end's key. Older ones would
    retry for a minute, and log the server's reply.
    """

    def __init__(self, client: Client) -> None:
        super().__init__()
        self._client = client

    def request(self, method: str, url: str, *, data: bytes, **_: Any) -> requests.Response:  # type: ignore[override]
        return self._client.post(url, data, _OTLP_HEADERS)
