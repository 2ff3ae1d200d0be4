"""Posts scores in few requests, because they count towards Langfuse's limit on its public API."""

import json
import threading
import time
from itertools import islice
from typing import Any

from .._system.latest import Latest
from ._langfuse_client import Client

_BATCH_SIZE = 100
_MAX_WAITING = 10_000
_PAUSE_SECONDS = 5.0
_PARTLY_TAKEN, _BAD_BODY, _RATE_LIMITED = 207, 400, 429
_OVER_THE_LIMIT = "scores came faster than Langfuse's rate limit allows. Raise OTEL_BSP_SCHEDULE_DELAY."


class ScoreQueue:
    """Scores that meet the rate limit wait for a later call, so that they hold up no spans."""

    def __init__(self, client: Client, url: str) -> None:
        self._client, self._url = client, url
        self._lock = threading.Lock()
        self._waiting: dict[str, dict[str, Any]] = {}
        self._timestamps: Latest[str, str] = Latest()
        """Each score's first. Langfuse replaces a score only with one of the same id and timestamp."""
        self._not_before = 0.0
        self._takes_lists = True
        """Until one is refused: older servers take one score a request."""

    def send(self, scores: list[dict[str, Any]]) -> bool:
        """Whether none is left waiting."""
        with self._lock:
            for score in scores:
                if len(self._waiting) < _MAX_WAITING:
                    timestamp = self._timestamps.setdefault(score["id"], score["timestamp"])
                    self._waiting.setdefault(score["id"], {}).update(score, timestamp=timestamp)
                else:
                    self._client.report(self._url, _OVER_THE_LIMIT)
            while self._waiting and time.monotonic() >= self._not_before:
                self._post_some()
            return not self._waiting

    def close(self) -> None:
        self._not_before = 0.0
        if not self.send([]):
            self._client.report(self._url, _OVER_THE_LIMIT)

    def _post_some(self) -> None:
        batch = list(islice(self._waiting.values(), _BATCH_SIZE if self._takes_lists else 1))
        is_list = len(batch) > 1
        body = json.dumps(batch if is_list else batch[0]).encode()
        expects = (_RATE_LIMITED, _BAD_BODY) if is_list else (_RATE_LIMITED,)
        reply = self._client.post(self._url, body, {"Content-Type": "application/json"}, expects=expects)
        if reply.status == _RATE_LIMITED:
            self._not_before = time.monotonic() + (reply.retry_after_seconds or _PAUSE_SECONDS)
        elif reply.status in expects:
            self._takes_lists = False
        elif reply.is_success or reply.status == _BAD_BODY:
            for score in batch:
                del self._waiting[score["id"]]
        else:
            self._waiting.clear()  # the rest would fare no better
        if reply.status == _PARTLY_TAKEN:
            self._client.report(self._url, "Langfuse refused some of the scores. See the server's log.")
