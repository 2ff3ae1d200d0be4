"""The LiteLLM proxy: under `guardrails:`, `guardrail: otel_loopguard.integrations.litellm.LoopGuardGuardrail`."""

import hashlib
import re
import secrets
from collections.abc import AsyncGenerator, AsyncIterable
from dataclasses import replace
from typing import Any

from fastapi import HTTPException
from litellm.exceptions import ModifyResponseException
from litellm.integrations.custom_guardrail import CustomGuardrail
from litellm.types.llms.base import BaseLiteLLMOpenAIResponseObject
from litellm.types.utils import ModelResponseStream

from .._core.checks import PolicyError
from .._guard.guard import Guard
from .._guard.policy_file import PolicySource
from .._guard.reporter import Caller
from .._sources.messages.history import as_mapping
from .._sources.values import to_loop_id
from .._system.latest import Latest
from ._clients.exchange import Exchange, passing_on
from ._clients.formats import CHAT, MESSAGES, RESPONSES, Api, Json
from ._clients.requests import BINDING_BETA, dropping_stale_thinking
from ._clients.streams import ReplyStream, encoded
from ._host import off_the_event_loop
from ._verdict import METADATA_KEY
from ._words import OnStop

__all__ = ["LoopGuardGuardrail"]

_APIS: dict[str, Api] = {
    "completion": CHAT,
    "acompletion": CHAT,
    "aresponses": RESPONSES,
    "anthropic_messages": MESSAGES,
}
_KEPT_BY_THE_PROVIDER = ("previous_response_id", "conversation", "thread")
_READ = ("model", "messages", "input", "system", "instructions", "tools", "n", *_KEPT_BY_THE_PROVIDER)
_REQUEST, _REQUEST_ID = "proxy_server_request", "loopguard_id"
_CODEX_SUMMARY = re.compile(r'"request_kind":\s*"[^"]*compact')


class LoopGuardGuardrail(CustomGuardrail):
    """Advises and stops the loops of every agent that calls the proxy. Its arguments are keys of `litellm_params`.

    Args:
        policy: The path of a policy file. It, `redis_url` and `journal` default to their environment variables.
        on_stop: "answer" for one last call to the model, or "raise" for a 400. Otherwise the closing message.
    """

    def __init__(
        self,
        *,
        policy: PolicySource = None,
        on_stop: OnStop = None,
        redis_url: str | None = None,
        journal: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if on_stop not in (None, "answer", "raise"):
            raise PolicyError(f'on_stop is "answer" or "raise", or is left out, not {on_stop!r}')
        if self.event_hook is not None and not all(mode in str(self.event_hook) for mode in ("pre_call", "post_call")):
            raise PolicyError("LoopGuardGuardrail reads both requests and replies. Set mode: [pre_call, post_call].")
        self._guard, self._on_stop = Guard(policy, redis_url=redis_url, journal=journal), on_stop
        self._exchanges: Latest[object, Exchange] = Latest()

    async def async_pre_call_hook(self, user_api_key_dict: Any, cache: Any, data: Json, call_type: str) -> Json:
        if (api := _APIS.get(call_type)) is None:
            return data
        exchange = await off_the_event_loop(self._begin, api, data, user_api_key_dict, guard=self._guard)
        if exchange is None:
            return data
        if exchange.closing and (self._on_stop == "raise" or _is_summary(data)):
            raise HTTPException(400, {"error": exchange.closing}, {"x-should-retry": "false"})
        if exchange.closing is None or data.get("stream"):
            # Not by LiteLLM's id of the call, which a client can choose, and give to several requests.
            self._exchanges[data[_REQUEST].setdefault(_REQUEST_ID, secrets.token_hex(12))] = exchange
        if exchange.closing:
            raise ModifyResponseException(exchange.closing, data.get("model", ""), data, self.guardrail_name)
        return data

    async def async_post_call_success_hook(self, data: Json, user_api_key_dict: Any, response: Any) -> Any:
        if data.get("stream") or (exchange := self._take(data)) is None:
            return response
        return await off_the_event_loop(self._finish, exchange, data, response, guard=self._guard)

    async def async_post_call_failure_hook(
        self, request_data: Json, original_exception: Exception, *_: Any, **__: Any
    ) -> None:
        is_closing_stream = isinstance(original_exception, ModifyResponseException) and request_data.get("stream")
        if not is_closing_stream and (exchange := self._take(request_data)):
            with passing_on(self._guard):
                exchange.take_failure(original_exception, _model_of(exchange, request_data))

    async def async_post_call_streaming_iterator_hook(
        self, user_api_key_dict: Any, response: AsyncIterable[Any], request_data: Json
    ) -> AsyncGenerator[Any, None]:
        exchange = self._take(request_data)
        if exchange is not None and exchange.closing and exchange.api is MESSAGES:
            # LiteLLM's own stream for such a reply is one that Anthropic's clients cannot read.
            yield encoded(exchange, MESSAGES.events(exchange.closing_reply()))
            return
        if exchange is None or exchange.closing:
            async for piece in response:
                yield piece
            return
        reader, model = ReplyStream(exchange), _model_of(exchange, request_data)
        try:
            async for piece in response:
                for passed in reader.add_bytes(piece) if isinstance(piece, bytes) else reader.add(piece, _fields):
                    yield _as_chunk(passed, exchange.api)
        except BaseException:
            await off_the_event_loop(reader.finish, is_read=False, model=model, guard=self._guard)
            raise
        for passed in await off_the_event_loop(reader.finish, model=model, guard=self._guard):
            yield _as_chunk(passed, exchange.api)

    def _take(self, data: Json) -> Exchange | None:
        return self._exchanges.pop((data.get(_REQUEST) or {}).get(_REQUEST_ID), None)

    def _begin(self, api: Api, data: Json, key: Any) -> Exchange | None:
        with passing_on(self._guard):
            headers, attributes = data[_REQUEST]["headers"], _attributes(data, key)
            caller = Caller(self._guard._core, attributes, ignores_spans=True)
            if session := attributes.get("session.id"):
                # Clients choose their sessions' ids, so one key must not reach the session of another.
                is_trusted = key.user_role == "proxy_admin" or not key.api_key
                _enter_session(caller, session if is_trusted else f"{session}@{_key_id(key)}")
            scope = f"{attributes} {headers.get('x-claude-code-agent-id') or headers.get('thread-id')}"
            request = {name: data[name] for name in _READ if name in data}
            exchange = Exchange(self._guard, caller, api, request, self._on_stop, scope, _is_summary(data))
            data.update(exchange.request)
            if api is MESSAGES and exchange.may_lack_notes:
                _allow_stale_thinking(data, headers.get("anthropic-beta"))
            return exchange
        return None

    def _finish(self, exchange: Exchange, data: Json, response: Any) -> Any:
        with passing_on(self._guard):
            reply = _fields(response)
            if exchange.take_reply(reply, _model_of(exchange, data)) or exchange.stop:
                reply = exchange.marked(reply)
                if isinstance(response, dict):
                    return {**response, **reply}
                edited = type(response)(**reply)
                for name in filter(reply.__contains__, ("choices", "output", METADATA_KEY)):
                    setattr(response, name, reply[name] if name == METADATA_KEY else getattr(edited, name))
        return response


def _is_summary(data: Json) -> bool:
    return bool(_CODEX_SUMMARY.search(data[_REQUEST]["headers"].get("x-codex-turn-metadata", "")))


def _allow_stale_thinking(data: Json, betas: str | None) -> None:
    """No hook can try a refused request again, so this is set beforehand. Not all of Claude's hosts know of it."""
    from litellm.proxy.proxy_server import llm_router

    deployments = (llm_router and llm_router.get_model_list(model_name=data["model"])) or ()
    is_anthropic = all(each["litellm_params"]["model"].startswith(("anthropic/", "claude")) for each in deployments)
    if is_anthropic and "thinking" in data and (request := dropping_stale_thinking(data)):
        header = {"anthropic-beta": ",".join(filter(None, (betas, BINDING_BETA)))}
        given = data.get("provider_specific_header") or []
        ours = {"custom_llm_provider": "anthropic", "extra_headers": header}
        data["provider_specific_header"] = [given, ours] if isinstance(given, dict) else [*given, ours]
        data["thinking"] = request["thinking"]


def _as_chunk(piece: object, api: Api) -> object:
    """The proxy would write one of our own events out as a Python dict."""
    if not isinstance(piece, dict) or api is MESSAGES:
        return piece
    return ModelResponseStream(**piece) if api is CHAT else BaseLiteLLMOpenAIResponseObject(**piece)


def _fields(value: object) -> Json:
    return dict(as_mapping(value))


def _attributes(data: Json, key: Any) -> dict[str, str]:
    """What `Quota(per=...)` can name. Claude Code's end user is JSON that differs in each session, so is nobody."""
    end_user = None if str(key.end_user_id).startswith("{") else key.end_user_id
    is_made_up = (data.get("litellm_metadata") or data.get("metadata") or {}).get("litellm_session_id_generated")
    known = {
        "litellm.key": key.api_key and (key.key_alias or _key_id(key)),
        "litellm.team": key.team_id,
        "litellm.user": key.user_id,
        "user.id": end_user or key.user_id,
        "session.id": None if is_made_up else to_loop_id(data.get("litellm_session_id")),
    }
    return {name: value for name, value in known.items() if value}


def _key_id(key: Any) -> str:
    return hashlib.sha256(key.api_key.encode()).hexdigest()[:12]


def _enter_session(caller: Caller, loop_id: str) -> None:
    """The session is a loop around its turns and sub-agents. The default limit on steps is meant for one of those."""
    policy = caller.policy
    if policy.budget._has_default_steps:
        policy = replace(policy, budget=replace(policy.budget, max_steps=None))
    caller.loop = caller.joined_loop(loop_id, "session", policy)


def _model_of(exchange: Exchange, data: Json) -> str | None:
    """The provider's name for it, unless the policy has a price under the proxy's own name."""
    asked = exchange.request.get("model")
    return asked if asked in exchange.loop.policy.prices else getattr(data.get("litellm_logging_obj"), "model", None)
