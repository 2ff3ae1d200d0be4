"""The two servers through which an operator reaches running loops: Redis, and `loopguard serve`."""

import contextlib
from dataclasses import asdict
from time import time_ns
from typing import Any
from urllib.parse import urlsplit

import requests

from .._core.budget import Grant
from .._core.webhook import is_http
from .._guard import redis_commands
from .._guard.core import Verb
from .._stores.quota_rows import quota_rows
from .._system.untraced import untraced
from .output import fail, warn

_WAIT_SECONDS = 10
_MAX_QUOTED = 300
_DONE = {"stop": "Stopped", "reset": "Reset", "resume": "Resumed"}

Json = dict[str, Any]


class Redis:
    def __init__(self, url: str) -> None:
        self._url = url

    def command(self, verb: Verb, key: int | str, grant: Grant) -> tuple[str, Json]:
        """A sentence on what was done, and the decision afterwards. A key that is a number is a trace's."""
        trace_id, loop_id = (key, None) if isinstance(key, int) else (None, key)
        outcome = redis_commands.send_command(self._url, verb, trace_id=trace_id, loop_id=loop_id, grant=grant)
        subject, decision = outcome.subject, outcome.decision.to_dict()
        if outcome.is_known:
            return _done(verb, subject, decision, was_running=outcome.was_running), decision
        holds = " The stop holds for whatever uses that id later." if verb == "stop" else ""
        warn(f"Redis knows nothing of {subject}. Check the id, the database and LOOPGUARD_REDIS_PREFIX.{holds}")
        return f"No loop was {_DONE[verb].lower()}: {subject} was not found.", decision

    def quotas(self) -> list[Json]:
        return quota_rows(redis_commands.read_quotas(self._url), time_ns())

    def grant_to_quota(self, quota: str, key: str, grant: Grant) -> list[Json]:
        return quota_rows([redis_commands.grant_to_quota(self._url, quota, key, grant)], time_ns())


class Serve:
    def __init__(self, url: str, token: str | None) -> None:
        if not is_http(url) or "?" in url or "#" in url:
            fail("--serve-url or LOOPGUARD_SERVE_URL must look like http://host:4318")
        if token and not (token.isascii() and token.isprintable()):
            fail("The token has a character that cannot be sent. Use printable ASCII.")
        self._url, self._name = url.rstrip("/"), f"loopguard serve at {urlsplit(url).netloc.rpartition('@')[2]}"
        self._headers = {"Authorization": f"Bearer {token.strip()}"} if token else {}

    def command(self, verb: Verb, key: int | str, grant: Grant) -> tuple[str, Json]:
        kind, text = ("trace", f"{key:032x}") if isinstance(key, int) else ("loop", key)
        decision = self._call("POST", verb, {f"{kind}_id": text, **_extras(grant)}, "should_stop")
        return _done(verb, f"{kind} {text}", decision, was_running=True), decision

    def quotas(self) -> list[Json]:
        return list(self._call("GET", "quotas", None, "quotas")["quotas"])

    def grant_to_quota(self, quota: str, key: str, grant: Grant) -> list[Json]:
        return list(self._call("POST", "resume", {"quota": quota, "key": key, **_extras(grant)}, "quotas")["quotas"])

    @untraced()
    def _call(self, method: str, route: str, body: Json | None, wanted: str) -> Json:
        """The reply has the key `wanted`, or else the command fails."""
        url = f"{self._url}/v1/{route}"
        try:
            response = requests.request(
                method, url, json=body, headers=self._headers, timeout=_WAIT_SECONDS, allow_redirects=False
            )
        except requests.RequestException as error:
            fail(f"{self._name} did not answer ({type(error).__name__}). Check --serve-url.")
        if response.status_code == requests.codes.unauthorized:
            fail(f"{self._name} wants its token. Set LOOPGUARD_TOKEN to the one it was started with.")
        reply = {}
        with contextlib.suppress(ValueError, TypeError):  # it is not a JSON object
            reply = {**response.json()}
        if not response.ok or wanted not in reply:
            cause = str(reply.get("message") or response.text).strip()[:_MAX_QUOTED]
            fail(f"Nothing was done: {self._name} answered {response.status_code} to /v1/{route}: {cause}")
        return reply


def _done(verb: Verb, subject: str, decision: Json, *, was_running: bool) -> str:
    if verb == "stop" and not was_running:
        return f"No loop was running in {subject}. Later work in it is stopped."
    if verb == "resume" and decision["should_stop"]:
        still = f"{subject[0].upper()}{subject[1:]} is still stopped. {decision['message']}"
        return f"{still} To go on, grant more with an --extra option."
    if verb == "resume" and not was_running:
        return f"Resumed {subject}, but nothing runs in it. Only later work gains."
    return f"{_DONE[verb]} {subject}."


def _extras(grant: Grant) -> dict[str, float]:
    return {f"extra_{name}": value for name, value in asdict(grant).items() if value}
