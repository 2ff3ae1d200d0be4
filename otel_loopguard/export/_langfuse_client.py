"""Requests to Langfuse: only our own headers, a deadline, and one log line for each outage."""

import random
import threading
import time
from collections.abc import Container

import requests

from .._outputs.posting import Reply, post
from .._system.faults import logger

_jitter = random.Random()  # not the global generator, which the host may have seeded

_FIRST_RETRY_SECONDS = 0.25
_CHECK_URL = "Check that LANGFUSE_BASE_URL is the server's own address, with https if it needs that."
_CURES = {
    401: "Check the keys, and that LANGFUSE_BASE_URL is the region of their project.",
    403: "Check the keys' permissions and the project's usage limit.",
    404: _CHECK_URL,
    413: "Lower OTEL_BSP_MAX_EXPORT_BATCH_SIZE.",
    429: "Sample fewer traces, or raise OTEL_BSP_SCHEDULE_DELAY.",
}


class Client:
    def __init__(self, keys: tuple[str, str], timeout_seconds: float) -> None:
        self._session = requests.Session()
        self._session.auth = keys  # not a header, which ~/.netrc would override
        self._timeout_seconds = timeout_seconds
        self._closed = threading.Event()
        self._problems: dict[str, str] = {}
        """By URL, until a request to it succeeds."""

    def post(self, url: str, body: bytes, headers: dict[str, str], *, expects: Container[int] = ()) -> Reply:
        """A status in `expects` is the caller's to handle: it is neither retried nor logged."""
        deadline, pause = time.monotonic() + self._timeout_seconds, _FIRST_RETRY_SECONDS
        while True:
            reply = post(self._session.post, url, body, headers, max(deadline - time.monotonic(), 0.01))
            if reply.is_success:
                self._problems.pop(url, None)
            if reply.is_success or reply.status in expects:
                return reply
            wait = max(pause * _jitter.uniform(0.8, 1.2), reply.retry_after_seconds)
            # No retries during an outage, so that a backlog does not hold up the end of the process.
            may_retry = reply.is_transient and url not in self._problems and time.monotonic() + wait < deadline
            if not may_retry or self._closed.wait(wait):
                self.report(url, _problem_of(reply))
                return reply
            pause *= 2

    def report(self, url: str, problem: str) -> None:
        if self._problems.get(url) != problem:
            self._problems[url] = problem
            logger.warning("What was sent to %s is lost: %s", url, problem)

    def close(self) -> None:
        self._closed.set()
        self._session.close()


def _problem_of(reply: Reply) -> str:
    if reply.error:
        return f"no answer from Langfuse ({reply.error}). {_CHECK_URL}"
    cure = _CHECK_URL if reply.status < 400 else _CURES.get(reply.status, "See the server's log.")
    return f"Langfuse answered {reply.status}. {cure}"
