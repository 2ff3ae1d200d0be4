"""Posts warnings and stops to a webhook, from a thread of its own."""

import base64
import hmac
import secrets
import threading
import time
from collections import deque
from datetime import datetime, timezone
from functools import partial
from http import HTTPStatus
from typing import Any

import msgspec

from .._core.decision import Action, Decision, Reason
from .._core.loops.events import Decided, Event, ReportProblem, Resumed
from .._core.webhook import Webhook
from .._system.latest import Latest
from .._system.locks import Serialiser
from .queued import QueuedOutput

_MAX_QUEUED = 100
_RETRY_SECONDS = (0.5, 2, 8, 30)
_TIMEOUT_SECONDS = _CLOSE_SECONDS = 5
_FLUSH_SECONDS = 1
_MAX_RETRY_AFTER_SECONDS = 60
_QUIET_SECONDS = 600
_MAX_REMEMBERED = 1000
_GONE = "it answered 410, so nothing more is posted to it"
_SLACK_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


class WebhookSender(QueuedOutput[tuple[Webhook, dict[str, Any]]]):
    """It does nothing until it is configured."""

    def __init__(self, report_problem: ReportProblem) -> None:
        super().__init__("webhook", report_problem, batch_size=1)
        self._webhook: Webhook | None = None
        self._limiter, self._limiting = _Limiter(), Serialiser()
        self._closed = threading.Event()
        self._closed_at: float | None = None
        self._gone_url: str | None = None

    def configure(self, webhook: Webhook | None) -> None:
        self._webhook = webhook

    def listen(self, event: Event) -> None:
        if (webhook := self._webhook) is None:
            return
        if type(event) is Resumed:
            self._limiting.run(partial(self._limiter.forget, event.loop.key))
        elif type(event) is Decided and event.decision.reason not in (None, Reason.TARGET_MET):
            admit = partial(self._limiter.admit, event, webhook.max_per_minute)
            self._limiting.run(admit, then=partial(self._queue_alert, webhook, event))

    def flush(self, timeout_seconds: float) -> bool:
        """A serverless host is frozen after its flush, so an alert has a second to leave. A late one is passed over.

        It is always True, because after a False older SDKs flush none of the host's later processors.
        """
        now = time.monotonic()
        self._wait(min(timeout_seconds, (self._sending_since or now) + _FLUSH_SECONDS - now))
        return True

    def finish(self) -> None:
        self._closed.set()  # what is queued gets one try
        self._closed_at = self._closed_at or time.monotonic()
        if not self._wait(self._closed_at + _CLOSE_SECONDS - time.monotonic()) and self._sending_since:
            self._report("The webhook did not answer before shutdown, so alerts may be lost.")

    def close(self) -> None:
        self._webhook = None
        self.finish()

    def _start_afresh(self) -> None:
        super()._start_afresh()
        self._sending_since: float | None = None

    def _queue_alert(self, webhook: Webhook, event: Decided, held_back: int | None) -> None:
        if held_back is None:
            return
        if self._queue.qsize() >= _MAX_QUEUED:
            self._report("The webhook cannot keep up, so alerts are being dropped.")
        else:
            self._queue.put((webhook, _payload(webhook, event, held_back)))
            self._start_thread()

    def _work(self, items: list[tuple[Webhook, dict[str, Any]]]) -> None:
        for webhook, payload in items:
            self._sending_since = time.monotonic()
            if cause := self._deliver(webhook, msgspec.json.encode(payload, enc_hook=str)):
                self._report(f"An alert did not reach the webhook: {cause}. Check its address.")
            self._sending_since = None

    def _deliver(self, webhook: Webhook, body: bytes) -> str | None:
        """Returns why it failed."""
        import requests

        from .posting import post

        if webhook.url == self._gone_url:
            return _GONE
        send, message_id = partial(requests.post, stream=True), f"msg_{secrets.token_hex(16)}"
        for pause in (*_RETRY_SECONDS, None):
            reply = post(send, webhook.url, body, _headers(webhook, message_id, body), _TIMEOUT_SECONDS)
            if reply.status == HTTPStatus.GONE:
                self._gone_url = webhook.url
                return _GONE
            asked = min(reply.retry_after_seconds, _MAX_RETRY_AFTER_SECONDS)
            if not reply.is_transient or pause is None or self._closed.wait(max(pause, asked)):
                break
        return None if reply.is_success else reply.error or f"it answered {reply.status}"


class _Limiter:
    """One alert for each run, name, action and reason, and no more than so many a minute."""

    def __init__(self) -> None:
        self._said: Latest[tuple[object, ...], float] = Latest(_MAX_REMEMBERED)
        self._sent: deque[float] = deque()
        self._held_back = 0

    def admit(self, event: Decided, max_per_minute: int | None) -> int | None:
        """None to hold it back; otherwise how many were held back since the last that was sent."""
        now, decision = time.monotonic(), event.decision
        while self._sent and now - self._sent[0] > 60:
            self._sent.popleft()
        key = event.loop.key, decision.loop_name, decision.action, decision.reason
        is_repeat = now - self._said.get(key, -_QUIET_SECONDS) < _QUIET_SECONDS
        # Warnings leave half of the room for stops.
        room = max_per_minute and (max_per_minute if decision.action is Action.STOP else (max_per_minute + 1) // 2)
        if is_repeat or (room and len(self._sent) >= room):
            self._held_back += 1
            return None
        self._said[key] = now
        self._sent.append(now)
        held_back, self._held_back = self._held_back, 0
        return held_back

    def forget(self, tree: object) -> None:
        for key in [key for key in self._said if key[0] == tree]:
            del self._said[key]


def _payload(webhook: Webhook, event: Decided, held_back: int) -> dict[str, Any]:
    decision = event.decision
    link = (
        webhook.trace_url.replace("{trace_id}", decision.trace_id) if webhook.trace_url and decision.trace_id else None
    )
    lines = [_headline(decision, event.loop.title), link or (decision.trace_id and f"Trace {decision.trace_id}")]
    if decision.excerpt:
        lines[1:1] = decision.excerpt._lines()
    if held_back:
        lines.append(f"Alerts held back since the last one: {held_back}.")
    unscored = {"state": None, "trend": None} if decision.best_iteration is None else {}
    return {
        "type": f"loop.{'stopped' if decision.action is Action.STOP else 'warned'}",
        "timestamp": datetime.fromtimestamp(event.time_ns / 1e9, timezone.utc).isoformat(),
        "text": "\n".join(filter(None, lines)).translate(_SLACK_ESCAPES),
        "data": {**decision.to_dict(), **unscored, "trace_url": link, "held_back": held_back},
    }


def _headline(decision: Decision, title: str) -> str:
    if decision.action is Action.STOP:
        verb = "stopped" if decision.enforced else "would have stopped"
    else:
        verb = "warned" if decision.enforced else "would have warned"
    user = f" for {decision.user_id}" if decision.user_id else ""
    return " ".join(f"loopguard {verb} {title}{user} ({decision.reason}). {decision.message}".split())


def _headers(webhook: Webhook, message_id: str, body: bytes) -> dict[str, str]:
    timestamp = str(int(time.time()))
    headers = {"Content-Type": "application/json", "webhook-id": message_id, "webhook-timestamp": timestamp}
    if key := webhook._key():
        signature = hmac.digest(key, f"{message_id}.{timestamp}.".encode() + body, "sha256")
        headers["webhook-signature"] = f"v1,{base64.b64encode(signature).decode()}"
    return headers
