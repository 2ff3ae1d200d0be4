"""The Redis side: one hash for each log, and the one script that appends to it and reads what is new."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from ..._engine.checks import PolicyError
from .entries import Key, redis_key

DEFAULT_PREFIX = "loopguard"
# Only the I/O thread waits this long. Callers give up on it much sooner.
SOCKET_TIMEOUT_SECONDS = 1.0

_SCRIPT = """
local key, IDS_IN_A_FIELD, ID_FIELDS = KEYS[1], 64, 64
local known_life, cursor, last_id, seconds, checkpoint = ARGV[1], tonumber(ARGV[2]), ARGV[3], ARGV[4], ARGV[5]
local head = redis.call('HMGET', key, 'life', 'last', 'checkpoint_at')
local life, last, checkpoint_at = head[1], tonumber(head[2]) or 0, tonumber(head[3]) or 0

local function ids_field(number) return 'ids:' .. math.floor((number - 1) / IDS_IN_A_FIELD) % ID_FIELDS end

-- A restart makes a new life. A failover can lose the end of the log, which others then write over.
if cursor > 0 then
  if life ~= known_life or cursor > last then return {'lost'} end
  if last - cursor < IDS_IN_A_FIELD * (ID_FIELDS - 1) then
    local at = (cursor - 1) % IDS_IN_A_FIELD * (#last_id + 1)
    if string.sub(redis.call('HGET', key, ids_field(cursor)) or '', at + 1, at + #last_id) ~= last_id then
      return {'lost'}
    end
  end
end

local writes = {}
local function write(field, value) writes[#writes + 1] = field; writes[#writes + 1] = value end

if #ARGV > 5 then
  local fields, ids, changed, before = {}, {}, {}, last
  for index = 0, math.min(math.floor(last / IDS_IN_A_FIELD), ID_FIELDS - 1) do fields[index + 1] = 'ids:' .. index end
  for index, value in ipairs(redis.call('HMGET', key, unpack(fields))) do ids[fields[index]] = value or '' end
  -- Searching the text is cheaper for a few entries, and a set for many.
  local seen, has_many = {}, #ARGV > 5 + 2 * 24
  for _, value in pairs(has_many and ids or {}) do
    for id in string.gmatch(value, '%x+ ') do seen[id] = true end
  end
  local function is_known(id)
    if has_many then return seen[id] end
    for _, value in pairs(ids) do
      if string.find(value, id, 1, true) then return true end
    end
  end
  for index = 6, #ARGV, 2 do
    local id = ARGV[index] .. ' '
    if not is_known(id) then
      last = last + 1
      local field = ids_field(last)
      ids[field], changed[field] = ((last - 1) % IDS_IN_A_FIELD > 0 and ids[field] or '') .. id, true
      write(tostring(last), ARGV[index + 1])
    end
  end
  for field in pairs(changed) do write(field, ids[field]) end
  if last > before then write('last', last) end
  if not life then
    life = table.concat(redis.call('TIME'), '.')
    write('life', life)
  end
end

local trims = checkpoint ~= '' and cursor > checkpoint_at
if trims then
  write('checkpoint', checkpoint)
  write('checkpoint_at', cursor)
end
if #writes > 0 then
  redis.call('HSET', key, unpack(writes))
  redis.call('EXPIRE', key, seconds)
end
if trims then
  for number = checkpoint_at + 1, cursor do redis.call('HDEL', key, tostring(number)) end
  checkpoint_at = cursor
end

local entries = {}
for number = math.max(cursor, checkpoint_at) + 1, last do
  entries[#entries + 1] = redis.call('HGET', key, tostring(number))
end
if cursor == last then return {} end
local state = cursor < checkpoint_at and redis.call('HGET', key, 'checkpoint') or ''
return {life, last, checkpoint_at, state, table.concat(entries, '\\n'), redis.call('PTTL', key)}
"""
_SCRIPT_SHA = hashlib.sha1(_SCRIPT.encode(), usedforsecurity=False).hexdigest()


class Exchange(NamedTuple):
    """What to append to one log, and how much of it the process has read."""

    key: Key
    life: bytes
    cursor: int
    last_id: str
    expiry_seconds: int
    checkpoint: str
    ids_and_entries: list[str]


class Store:
    """Used by one thread. It connects when it is first used, so a server that is down is no error here."""

    def __init__(self, url: str) -> None:
        try:
            import redis
            from redis.backoff import NoBackoff
            from redis.retry import Retry
        except ImportError as error:
            raise PolicyError('sharing loops needs redis-py: pip install "otel-loopguard[redis]"') from error
        self._redis, self._url = redis, url
        self._prefix = os.environ.get("LOOPGUARD_REDIS_PREFIX") or DEFAULT_PREFIX
        if not re.fullmatch(r"[!-z|~]{1,100}", self._prefix):
            raise PolicyError("LOOPGUARD_REDIS_PREFIX must be up to 100 ASCII characters, with no spaces or braces")
        self._options: dict[str, Any] = {
            "socket_timeout": SOCKET_TIMEOUT_SECONDS,
            "socket_connect_timeout": SOCKET_TIMEOUT_SECONDS,
            "retry": Retry(NoBackoff(), 0),
        }
        self.address, self._secrets = _check_url(url, self._options)
        """Without the user and the password."""
        self._client: Any = None
        self._is_cluster = False

    def exchange(self, exchanges: Sequence[Exchange]) -> list[Any]:
        """A reply or an error for each. Raises when the server was not reached."""
        calls = [(1, redis_key(self._prefix, each.key), *each[1:-1], *each.ids_and_entries) for each in exchanges]
        replies = self._run("EVALSHA", _SCRIPT_SHA, calls)
        if not self._is_cluster and any(self._is_error(reply, "MovedError", "MOVED") for reply in replies):
            self.disconnect()
            self._is_cluster = True
            replies = self._run("EVALSHA", _SCRIPT_SHA, calls)
        missed = [index for index, reply in enumerate(replies) if self._is_error(reply, "NoScriptError", "NOSCRIPT")]
        for index, reply in zip(missed, self._run("EVAL", _SCRIPT, [calls[index] for index in missed]), strict=True):
            replies[index] = reply
        return replies

    def describe(self, error: BaseException) -> str:
        text = f"{type(error).__name__}: {str(error).rpartition('caused error: ')[2]}"
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text[:200].rstrip(". ")

    def disconnect(self) -> None:
        client, self._client = self._client, None
        if client is not None:
            with contextlib.suppress(Exception):
                client.close()

    def forget_connection(self) -> None:
        """After a fork, when the socket is the parent's."""
        self._client = None

    def _run(self, command: str, script: str, calls: Sequence[tuple[Any, ...]]) -> list[Any]:
        if not calls:
            return []
        if self._client is None:
            kind: Any = self._redis.RedisCluster if self._is_cluster else self._redis.Redis
            self._client = kind.from_url(self._url, **self._options)
        if len(calls) == 1:
            try:
                return [self._client.execute_command(command, script, *calls[0])]
            except self._redis.ResponseError as error:
                return [error]
        pipeline = self._client.pipeline(transaction=False)
        for call in calls:
            pipeline.execute_command(command, script, *call)
        return list(pipeline.execute(raise_on_error=False))

    @staticmethod
    def _is_error(reply: object, class_name: str, code: str) -> bool:
        """Which errors have a class of their own depends on the version of redis-py."""
        return isinstance(reply, Exception) and (type(reply).__name__ == class_name or str(reply).startswith(code))


def _check_url(url: object, options: dict[str, Any]) -> tuple[str, list[str]]:
    """The address, and the secrets in the URL. No error repeats any part of it."""
    from redis import ConnectionPool
    from redis.connection import parse_url

    wrong = PolicyError(
        "redis_url or LOOPGUARD_REDIS_URL must look like redis://[user:password@]host[:port][/database], rediss://... "
        "or unix:///path, with options that redis-py knows. Percent-encode any / ? # or @ in a password."
    )
    try:
        if not isinstance(url, str):
            raise TypeError
        parts, settings = urlsplit(url), parse_url(url)  # type: ignore[no-untyped-call]
        is_local = parts.scheme == "unix"
        is_usable = parts.path if is_local else parts.hostname and re.fullmatch(r"/?\d*/?", parts.path)
        if not is_usable or parts.fragment or "decode_responses" in settings:
            raise ValueError
        ConnectionPool.from_url(url, **options).make_connection()  # checks the options, and does not connect
    except Exception:
        raise wrong from None
    secrets = [str(value) for name, value in settings.items() if "password" in name and value]
    return parts.path if is_local else f"{parts.hostname}:{parts.port or 6379}", secrets
