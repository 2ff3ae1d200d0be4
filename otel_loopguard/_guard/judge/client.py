"""One call of the judge, to an endpoint or to the user's function."""

import asyncio
import functools
import inspect
import os
import threading
from collections.abc import Awaitable
from typing import Any
from urllib.parse import urlsplit

import requests
from opentelemetry import trace

from ..._core.judge.settings import KEY_VARIABLE, Judge
from ..._core.steps import Usage
from ..._system.untraced import untraced

_CHARACTERS_IN_A_TOKEN = 4
_FIELDS = {"reason": {"type": "string"}, "stuck": {"type": "number"}, "advice": {"type": "string"}}
_SCHEMA = {"type": "object", "properties": _FIELDS, "required": [*_FIELDS], "additionalProperties": False}
_OPTIONS = {
    "max_completion_tokens": 4000,  # a reasoning model's thinking counts too
    "response_format": {"type": "json_schema", "json_schema": {"name": "opinion", "strict": True, "schema": _SCHEMA}},
}
_CURES = {401: f"Set {KEY_VARIABLE}", 403: f"Check {KEY_VARIABLE}", 429: "Lower max_calls_per_minute"}
# A sampler that follows the parent drops the spans of libraries that ignore `untraced`.
_UNSAMPLED = trace.NonRecordingSpan(trace.SpanContext(1, 1, is_remote=False))


class JudgeError(Exception):
    """The message has the cause and the cure. It holds nothing that the judge wrote."""


def call_judge(judge: Judge, prompt: str) -> tuple[str, Usage]:
    """The reply, and its tokens, which are estimated unless an endpoint gives them. Raises `JudgeError`."""
    try:
        with untraced(), trace.use_span(_UNSAMPLED):
            reply, usage = _post(judge, prompt) if judge.ask is None else (judge.ask(prompt), None)
            if inspect.isawaitable(reply):
                reply = _awaited(reply, _patience(judge))
    except JudgeError:
        raise
    except (Exception, asyncio.CancelledError) as error:
        raise JudgeError(f"{type(error).__name__}. Check {'base_url' if judge.base_url else 'its function'}") from error
    if not isinstance(reply, str):
        raise JudgeError(f"its reply was a {type(reply).__name__}, and must be text")
    return reply, usage or Usage(len(prompt) // _CHARACTERS_IN_A_TOKEN, len(reply) // _CHARACTERS_IN_A_TOKEN)


def _patience(judge: Judge) -> float:
    """The caller gives up first, and says so. This only frees the thread."""
    return judge.timeout_seconds + 5


def _post(judge: Judge, prompt: str) -> tuple[Any, Usage | None]:
    url = f"{str(judge.base_url).rstrip('/')}/chat/completions"
    is_openai = urlsplit(url)[:2] == ("https", "api.openai.com")
    key = os.environ.get(KEY_VARIABLE, os.environ.get("OPENAI_API_KEY", "") if is_openai else "").strip()
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    for options in (_OPTIONS, {}):  # some servers refuse the options
        body = {"model": judge.model, "messages": [{"role": "user", "content": prompt}], **options}
        response = requests.post(url, json=body, headers=headers, timeout=_patience(judge), allow_redirects=False)
        if response.status_code not in (400, 422):
            break
    if (status := response.status_code) != 200:
        raise JudgeError(f"it answered {status}. {_CURES.get(status, 'Check base_url, model and prompt_characters')}")
    completion = response.json()
    counts: list[Any] = [(completion.get("usage") or {}).get(name) for name in ("prompt_tokens", "completion_tokens")]
    usage = Usage(counts[0], counts[1]) if all(type(count) is int and 0 <= count < 10**9 for count in counts) else None
    return completion["choices"][0]["message"]["content"] or "", usage


def _awaited(reply: Awaitable[Any], timeout_seconds: float) -> Any:
    waiting = asyncio.wait_for(reply, timeout_seconds)
    return asyncio.run_coroutine_threadsafe(waiting, _event_loop(os.getpid())).result()


@functools.cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    """One that lasts, because a client's connections are bound to it. The host's may be waiting for the opinion."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="loopguard-judge-async", daemon=True).start()
    return loop
