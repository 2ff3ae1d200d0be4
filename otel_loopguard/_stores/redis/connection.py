"""The connection to a server or a cluster, through redis-py."""

import contextlib
import functools
import hashlib
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from ..._core.checks import PolicyError
from ..._system.untraced import untraced

DEFAULT_PREFIX = "loopguard"
REPLY_SECONDS = 0.25
CONNECT_SECONDS = 2.0
_CLUSTER_PROBES = 32


class Call(NamedTuple):
    script: str
    name: str
    """The key, without its prefix and format."""
    arguments: tuple[Any, ...] = ()
    formats: tuple[int, ...] = (1,)
    """The script is given the key in each of these."""


class Connection:
    """Used by one thread at a time. It connects when it is first used, so a server that is down is no error here."""

    def __init__(self, url: str, reply_seconds: float | None = None) -> None:
        """The URL's own `socket_timeout` and `socket_connect_timeout` overrule the deadlines."""
        try:
            import redis
            from redis.backoff import NoBackoff
            from redis.retry import Retry
        except ImportError as error:
            raise PolicyError(
                "sharing loops needs redis-py, which is in the extra otel-loopguard[redis]. "
                'In your clone of otel-loopguard, run: pip install ".[redis]"'
            ) from error
        self._redis, self._url = redis, url
        self._prefix = os.environ.get("LOOPGUARD_REDIS_PREFIX") or DEFAULT_PREFIX
        if not re.fullmatch(r"[!-z|~]{1,100}", self._prefix):
            raise PolicyError("LOOPGUARD_REDIS_PREFIX must be up to 100 ASCII characters, with no spaces or braces")
        self._options: dict[str, Any] = {
            "socket_timeout": reply_seconds or REPLY_SECONDS,
            "socket_connect_timeout": CONNECT_SECONDS,
            "retry": Retry(NoBackoff(), 0),
        }
        self.address, settings = _check_url(url, self._options)
        """Without the user and the password."""
        self._secrets = [str(value) for name, value in settings.items() if "password" in name and value]
        self.reply_seconds: float = settings["socket_timeout"]
        self.connect_seconds: float = max(settings["socket_connect_timeout"], self.reply_seconds)
        self.is_open = False
        self._client: Any = None
        self._link: Any = None
        self._is_cluster = False

    def open(self) -> None:
        if not self.is_open:
            self.run([Call("return 1", "probe")])
            self.is_open = True

    def run(self, calls: Sequence[Call]) -> list[Any]:
        """A reply for each, or an error that concerns its key alone. Any other error is raised."""
        replies = self._send(calls, by_hash=True)
        if not any(isinstance(reply, Exception) for reply in replies):
            return replies
        if not self._is_cluster and any(_is_error(reply, "MovedError", "MOVED") for reply in replies):
            self._close_client()
            self._is_cluster = True
            replies = self._send(calls, by_hash=True)
        if missed := [index for index, reply in enumerate(replies) if _is_error(reply, "NoScriptError", "NOSCRIPT")]:
            for index, reply in zip(missed, self._send([calls[each] for each in missed], by_hash=False), strict=True):
                replies[index] = reply
        for reply in replies:
            if isinstance(reply, Exception) and "WRONGTYPE" not in str(reply):
                raise reply
        return replies

    def scan(self, start: str) -> list[str]:
        """The names that start so, in any format. It goes through every key of the server."""
        pattern = re.sub(r"[\\*?\[\]]", r"\\\g<0>", self._prefix) + ":v?:{" + start + "*}"
        # A node of a cluster shows that it is one by passing on a key that is not its own.
        self.run([Call("return 1", f"{start}{number}") for number in range(_CLUSTER_PROBES)])
        with untraced():
            keys = [key.decode(errors="replace") for key in self._connect().scan_iter(match=pattern, count=1000)]
        return list(dict.fromkeys(key.partition("{")[2][:-1] for key in keys))

    def describe(self, error: BaseException) -> str:
        text = f"{type(error).__name__}: {str(error).rpartition('caused error: ')[2]}"
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text[:200].rstrip(". ")

    def disconnect(self) -> None:
        self.is_open = False
        self._close_client()

    def forget_socket(self) -> None:
        """After a fork, when the socket is the parent's."""
        self._client, self._link, self.is_open = None, None, False

    def _close_client(self) -> None:
        client, link, self._client, self._link = self._client, self._link, None, None
        with contextlib.suppress(Exception):
            if link is not None:
                link.disconnect()
            if client is not None:
                client.close()

    def _keys(self, call: Call) -> list[str]:
        return [f"{self._prefix}:v{number}:{{{call.name}}}" for number in call.formats]

    def _connect(self) -> Any:
        if self._client is None:
            kind: Any = self._redis.RedisCluster if self._is_cluster else self._redis.Redis
            self._client = kind.from_url(self._url, **self._options)
        return self._client

    def _send(self, calls: Sequence[Call], *, by_hash: bool) -> list[Any]:
        commands = []
        for call in calls:
            script = ("EVALSHA", _sha1(call.script)) if by_hash else ("EVAL", call.script)
            commands.append((*script, len(call.formats), *self._keys(call), *call.arguments))
        if self._is_cluster:
            return self._send_to_cluster(commands)
        try:
            return self._send_to_server(commands)
        except self._redis.ConnectionError:
            if not self.is_open:
                raise
            self._close_client()  # servers close idle connections, and any script may be sent twice
            return self._send_to_server(commands)

    def _send_to_server(self, commands: list[tuple[Any, ...]]) -> list[Any]:
        """On a connection of our own, which takes less CPU time than the client's pool, and is never traced."""
        link = self._link = self._link or self._connect().connection_pool.make_connection()
        replies = []
        try:
            link.send_packed_command([b"".join(link.pack_commands(commands))])
            for _ in commands:
                try:
                    replies.append(link.read_response())
                except self._redis.ResponseError as error:
                    replies.append(error)
        except BaseException:
            link.disconnect()  # or the next call would read these replies
            raise
        return replies

    @untraced()
    def _send_to_cluster(self, commands: list[tuple[Any, ...]]) -> list[Any]:
        pipeline = self._connect().pipeline(transaction=False)
        for command in commands:
            pipeline.execute_command(*command)
        return list(pipeline.execute(raise_on_error=False))


@functools.cache
def _sha1(script: str) -> str:
    return hashlib.sha1(script.encode(), usedforsecurity=False).hexdigest()


def _is_error(reply: object, class_name: str, code: str) -> bool:
    """Which errors have a class of their own depends on the version of redis-py."""
    return isinstance(reply, Exception) and (type(reply).__name__ == class_name or str(reply).startswith(code))


def _check_url(url: object, options: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The address, and the options with the URL's own. No error repeats any part of it."""
    from redis import ConnectionPool
    from redis.connection import parse_url

    wrong = PolicyError(
        "redis_url or LOOPGUARD_REDIS_URL must look like redis://[user:password@]host[:port][/database], rediss://... "
        "or unix:///path, with options that redis-py knows. Percent-encode any / ? # or @ in a password."
    )
    try:
        if not isinstance(url, str):
            raise TypeError
        parts, settings = urlsplit(url), {**options, **parse_url(url)}  # type: ignore[no-untyped-call]
        is_local = parts.scheme == "unix"
        is_usable = parts.path if is_local else parts.hostname and re.fullmatch(r"/?\d*/?", parts.path)
        has_deadlines = all(0 < settings[name] <= 3600 for name in ("socket_timeout", "socket_connect_timeout"))
        if not (is_usable and has_deadlines) or parts.fragment or "decode_responses" in settings:
            raise ValueError
        ConnectionPool.from_url(url, **options).make_connection()  # checks the options, and does not connect
    except Exception:
        raise wrong from None
    return parts.path if is_local else f"{parts.hostname}:{parts.port or 6379}", settings
