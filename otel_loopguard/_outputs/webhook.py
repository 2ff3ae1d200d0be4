"""Posts warnings and stops to a webhook, from a thread of its own."""

from __future__ import annotations

import base64
import contextlib
import hmac
import json
import os
import secrets
import threading
import time
from collections import OrderedDict, deque
from datetime import datetime, timezone
from functools import partial
from http import HTTPStatus
from queue import SimpleQueue
from typing import Any

from .._core.decision import Action, Decision, Reason
from .._core.loops.events import Decided, Event, ReportProblem, Resumed
from .._core.webhook import Webhook
from .._system.at_exit import finish_at_exit
from .._system.locks import Serialiser
from .._system.untraced import untraced

_MAX_QUEUED = 100
_RETRY_SECONDS = (0.5, 2, 8, 30)
_TIMEOUT_SECONDS = _CLOSE_SECONDS = 5
_FLUSH_SECONDS = 1
_MAX_RETRY_AFTER_SECONDS = 60
_QUIET_SECONDS = 600
_MAX_REMEMBERED = 1000
_GONE = "it answered 410, so nothing more is posted to it"
_SLACK_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})

_Alert = tuple[Webhook, dict[str, Any]]


class WebhookSender:
    """An `Output`. It does nothing until it is configured."""

    def __init__(self, report_problem: ReportProblem) -> None:
        self._report_problem = report_problem
        self._webhook: Webhook | None = None
        self._limiter, self._limiting = _Limiter(), Serialiser()
        self._queue: SimpleQueue[_Alert | threading.Event | None] = SimpleQueue()
        self._process: int | None = None
        self._closed = threading.Event()
        self._closed_at: float | None = None
        self._sending_since: float | None = None
        self._gone_url: str | None = None

    def configure(self, webhook: Webhook | None) -> None:
        self._webhook = webhook

    def listen(self, event: Event) -> None:
        if (webhook := self._webhook) is None:
            return
        if type(event) is Resumed:
            self._limiting.run(partial(self._limiter.forget, event.loop.key))
        elif type(event) is Decided and event.decision.reason not in (None, Reason.TARGET_MET):
            self._limiting.run(partial(self._admit, webhook, event), self._report_if_full)

    def flush(self, timeout_seconds: float) -> bool:
        """A serverless host is frozen after its flush, so an alert has a second to leave. A late one is passed over.

        It is always True, because after a False older SDKs flush none of the host's later processors.
        """
        now = time.monotonic()
        self._wait_until(min(now + timeout_seconds, (self._sending_since or now) + _FLUSH_SECONDS))
        return True

    def finish(self) -> None:
        self._closed.set()  # what is queued gets one try
        self._closed_at = self._closed_at or time.monotonic()
        if not self._wait_until(self._closed_at + _CLOSE_SECONDS) and self._sending_since:
            self._report_problem("webhook", "The webhook did not answer before shutdown, so alerts may be lost.")

    def close(self) -> None:
        self._webhook = None
        self.finish()
        self._queue.put(None)
        self._process = None

    def _wait_until(self, deadline: float) -> bool:
        """Whether all that was queued has been dealt with."""
        if self._process != os.getpid():
            return True
        if (seconds := deadline - time.monotonic()) <= 0:
            return False
        reached = threading.Event()
        self._queue.put(reached)
        return reached.wait(seconds)

    def _admit(self, webhook: Webhook, event: Decided) -> bool:
        """Returns whether the queue was full."""
        held_back = self._limiter.admit(event, webhook.max_per_minute)
        if held_back is None:
            return False
        if self._process != os.getpid():  # the first alert, here or in a forked child
            self._process, self._queue, self._sending_since = os.getpid(), SimpleQueue(), None
            threading.Thread(target=self._run, name="loopguard-webhook", daemon=True).start()
            finish_at_exit(self)
        is_full = self._queue.qsize() >= _MAX_QUEUED
        if not is_full:
            self._queue.put((webhook, _payload(webhook, event, held_back)))
        return is_full

    def _report_if_full(self, was_full: bool) -> None:
        if was_full:
            self._report_problem("webhook", "The webhook cannot keep up, so alerts are being dropped.")

    def _run(self) -> None:
        while (item := self._queue.get()) is not None:
            if isinstance(item, threading.Event):
                item.set()
                continue
            self._sending_since = time.monotonic()
            if cause := self._deliver(*item):
                with contextlib.suppress(Exception):  # a host's log handler must not end this thread
                    self._report_problem("webhook", f"An alert did not reach the webhook: {cause}. Check its address.")
            self._sending_since = None

    @untraced()
    def _deliver(self, webhook: Webhook, payload: dict[str, Any]) -> str | None:
        """Returns why it failed. That never holds the address, which is often a secret."""
        import requests

        if webhook.url == self._gone_url:
            return _GONE
        body, message_id = json.dumps(payload, default=str).encode(), f"msg_{secrets.token_hex(16)}"
        for pause in (*_RETRY_SECONDS, None):
            headers, retry_after = _headers(webhook, message_id, body), ""
            try:
                with requests.post(
                    webhook.url, body, headers=headers, timeout=_TIMEOUT_SECONDS, allow_redirects=False, stream=True
                ) as reply:
                    status, retry_after = reply.status_code, reply.headers.get("Retry-After", "")
                if status == HTTPStatus.GONE:
                    self._gone_url = webhook.url
                    return _GONE
                cause = None if 200 <= status < 300 else f"it answered {status}"
                if status < 500 and status not in (408, 429):
                    break
            except Exception as error:
                cause = type(error).__name__
            asked = min(int(retry_after), _MAX_RETRY_AFTER_SECONDS) if retry_after.isdecimal() else 0
            if pause is None or self._closed.wait(max(pause, asked)):
                break
        return cause


class _Limiter:
    """One alert for each run, name, action and reason, and no more than so many a minute."""

    def __init__(self) -> None:
        self._said: OrderedDict[tuple[object, ...], float] = OrderedDict()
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
        if len(self._said) > _MAX_REMEMBERED:
            self._said.popitem(last=False)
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
